"""A small request's latency while another client sends the largest allowed bodies, one by one.

The small requests are due every 2 ms, and each is timed from when it was due. `granian` and
`uvicorn` serve opstage's app in place of its own server.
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
from bench.http import HOSTS, Server, one_node
from opstage.serving.app import MAX_BODY_SIZE

PERIOD = 0.002
ROUTE = "/v2/models/m/infer"
ECHO = """<ir_version: 10, opset_import: ["": 21]>
    g (string[n] x) => (string[n] y) { y = Identity(x) }"""
ROOM = MAX_BODY_SIZE - 256


def tensor(data, count=4, datatype=b"FP32"):
    head = b'{"inputs":[{"name":"x","datatype":"%b","shape":[%d,4],' % (datatype, count // 4)
    return head + b'"data":[%b]}]}' % data


def repeated(value, datatype=b"FP32"):
    count = ROOM // (len(value) + 1) // 4 * 4
    return tensor(((value + b",") * count)[:-1], count, datatype)


def one_string(end):
    """For a model that gives it back. A last character that is wide makes Python widen them all."""
    head = b'{"inputs":[{"name":"x","datatype":"BYTES","shape":[1],"data":["'
    return head + b"a" * ROOM + end.encode() + b'"]}]}', {}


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
    "one string": (200, lambda: one_string("a")),
    "one string, not ASCII": (200, lambda: one_string("\U0001f600")),
    "a million strings, wrong type": (400, lambda: (repeated(b'"%061d"' % 0, b"BYTES"), {})),
    "wrong at the very end": (400, lambda: (repeated(b"NaN")[:-1] + b"]", {})),
    "no commas": (400, lambda: (tensor(b"NaN " * (ROOM // 4)), {})),
    "an endless shape": (
        400,
        lambda: (b'{"inputs":[{"shape":[%b1]}]}' % (b"1," * (ROOM // 2)), {}),
    ),
}
"""Each with the status that it must get."""


def send_large(port, name, sent, seconds, begun):
    route = "/v2/models/echo/infer" if name.startswith("one string") else ROUTE
    begun.set()
    end = time.monotonic() + seconds
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as link:
        while time.monotonic() < end:
            link.request("POST", route, *sent)
            answer = link.getresponse()
            while answer.read(1 << 20):
                pass
            assert answer.status == BODIES[name][0], answer.status


def latencies(server, name, sent, seconds):
    begun = multiprocessing.Event()
    sender = multiprocessing.Process(
        target=send_large, args=(server.port, name, sent, seconds, begun)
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


def peak(server):
    texts = (Path(f"/proc/{pid}/status").read_text() for pid in server.family())
    return f"{sum(int(re.search(r'VmHWM:(.*)kB', text)[1]) for text in texts) >> 10} MB"


def main(argv):
    parser = harness.parser(__doc__, rounds=1, seconds=3)
    names = ["opstage", *HOSTS]
    parser.add_argument("--servers", nargs="+", choices=names, default=names)
    options = parser.parse_args(argv)
    print(harness.hardware(), flush=True)
    graph, inputs = one_node()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        onnx.save(graph, model := f"{folder}/m")
        onnx.save(onnx.parser.parse_model(ECHO), echo := f"{folder}/echo")
        servers = [
            Server(name, {"batch": 1}, model, inputs, stack, [("echo", echo)])
            for name in options.servers[: 1 if options.quick else None]
        ]
        for server in servers:
            server.check(-inputs["x"])
        rows = []
        for name in list(BODIES)[: 1 if options.quick else None]:
            times, sent = {server: [] for server in servers}, BODIES[name][1]()
            for server in servers * options.rounds:
                times[server] += latencies(server, name, sent, options.seconds)
            rows.append([name, *map(spread, times.values())])
        rows.append(["the server's peak memory", *map(peak, servers)])
    heads = ["the neighbour sends", *options.servers[: len(servers)]]
    harness.print_table("A small request's p50 / p99 / longest, in ms", heads, rows)


def spread(times):
    return " / ".join(f"{harness.percentile(times, p) * 1e3:.1f}" for p in (50, 99, 100))
