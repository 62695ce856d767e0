"""A small request's latency while another client sends the largest allowed bodies, one by one.

The small requests are due every 2 ms, and each is timed from when it was due.
"""

import gzip
import http.client
import json
import multiprocessing
import re
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import onnx

from bench import harness
from bench.http import Server, one_node
from opstage.serving.app import MAX_BODY_SIZE

PERIOD = 0.002
ROUTE = "/v2/models/m/infer"
ROOM = MAX_BODY_SIZE - 256


def tensor(data, count=4, datatype=b"FP32"):
    head = b'{"inputs":[{"name":"x","datatype":"%b","shape":[%d,4],' % (datatype, count // 4)
    return head + b'"data":[%b]}]}' % data


def repeated(value, datatype=b"FP32"):
    count = ROOM // (len(value) + 1) // 4 * 4
    return tensor(((value + b",") * count)[:-1], count, datatype)


def binary():
    x = {"name": "x", "datatype": "FP32", "shape": [ROOM // 16, 4]}
    inputs = [x | {"parameters": {"binary_data_size": ROOM}}]
    text = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    return text + bytes(ROOM), {"Inference-Header-Content-Length": len(text)}


BODIES = {
    "numbers": (200, lambda: (repeated(b"1.23456"), {})),
    "the most numbers": (200, lambda: (repeated(b"1"), {})),
    "gzip": (200, lambda: (gzip.compress(repeated(b"1.23456"), 1), {"Content-Encoding": "gzip"})),
    "binary": (200, binary),
    "a million strings, wrong type": (400, lambda: (repeated(b'"%061d"' % 0, b"BYTES"), {})),
    "wrong at the very end": (400, lambda: (repeated(b"NaN")[:-1] + b"]", {})),
    "no commas": (400, lambda: (tensor(b"NaN " * (ROOM // 4)), {})),
    "an endless shape": (
        400,
        lambda: (b'{"inputs":[{"shape":[%b1]}]}' % (b"1," * (ROOM // 2)), {}),
    ),
}
"""Each with the status that it must get."""


def send_large(port, name, seconds, begun):
    status, make = BODIES[name]
    body, headers = make()
    begun.set()
    end = time.monotonic() + seconds
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as link:
        while time.monotonic() < end:
            link.request("POST", ROUTE, body, headers)
            answer = link.getresponse()
            while answer.read(1 << 20):
                pass
            assert answer.status == status, answer.status


def latencies(server, name, seconds):
    sender = multiprocessing.Process(
        target=send_large, args=(server.port, name, seconds, begun := multiprocessing.Event())
    )
    sender.start()
    begun.wait()
    times, due = [], time.perf_counter()
    with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as link:
        while sender.is_alive():
            time.sleep(max(0, due - time.perf_counter()))
            link.request("POST", ROUTE, server.body.encode())
            answer = link.getresponse()
            assert answer.read() and answer.status == 200
            times.append(time.perf_counter() - due)
            due += PERIOD
    assert sender.exitcode == 0
    return times


def main(argv):
    parser = harness.parser(__doc__, rounds=1, seconds=3)
    options = parser.parse_args(argv)
    print(harness.hardware(), flush=True)
    graph, inputs = one_node()
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file, ExitStack() as stack:
        onnx.save(graph, file.name)
        server = Server("opstage", {"batch": 1}, file.name, inputs, stack)
        server.check(-inputs["x"])
        rows = []
        for name in list(BODIES)[: 1 if options.quick else None]:
            rounds = (latencies(server, name, options.seconds) for _ in range(options.rounds))
            times = [each for turn in rounds for each in turn]
            figures = (harness.duration(harness.percentile(times, p)) for p in (50, 99, 100))
            rows.append([name, *figures])
        status = Path(f"/proc/{server.process.pid}/status").read_text()
    peak = int(re.search(r"VmHWM:\s+(\d+)", status)[1]) >> 10
    title = f"A small request's latency. The server's memory reached {peak} MB"
    harness.print_table(title, ["the neighbour sends", "p50", "p99", "longest"], rows)
