"""Requests over HTTP: `opstage serve` against mosec and LitServe. wrk makes the load.

Every server, and each of its settings, gets the same JSON tensors and gives the same answer. One
that is not being measured is stopped, since some poll while idle. `opstage-workers` has a worker
for each core, and `opstage-fused` loads with `precision="float32"`. `granian` and `uvicorn` serve
opstage's app in place of its own server.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from bench import harness, peers
from bench.harness import CORES, Load

SCRIPT = """
wrk.method = "POST"
wrk.headers["Content-Type"] = "application/json"
wrk.body = [==[%s]==]
function done(summary, latency)
  local e = summary.errors
  print(summary.requests / summary.duration * 1e6, latency:percentile(50) / 1e6,
        latency:percentile(99) / 1e6, e.connect + e.read + e.write + e.status + e.timeout)
end
"""


def one_node():
    text = "g (float[n, 4] x) => (float[n, 4] y) { y = Neg(x) }"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')
    return model, {"x": np.arange(4, dtype=np.float32)[None]}


def minilm():
    """With its tokens averaged into one vector, as an embedding service would answer."""
    model = onnx.load(harness.minilm())
    mean = onnx.helper.make_node("ReduceMean", ["last_hidden_state"], ["y"], axes=[1], keepdims=0)
    model.graph.node.append(mean)
    vector = onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["batch_size", 384])
    model.graph.output[0].CopyFrom(vector)
    return model, harness.tokenize()


HOSTS = {
    "granian": "granian --interface=rsgi --loop=uvloop --http=1 --no-ws bench.http_hosts:rsgi",
    "uvicorn": "uvicorn --http=httptools --loop=uvloop --ws=none --no-access-log "
    "--no-proxy-headers --no-server-header bench.http_hosts:asgi",
}
MODELS = {"one-node": one_node, "minilm": minilm}


def settings(server, model, callers):
    """The settings worth trying. Without `--tune`, the first is used."""
    heavy, busy = model == "minilm", callers > 1
    if server == "opstage":
        return [{"batch": size} for size in ((21, 16, 32, 8, 1) if heavy and busy else (1,))]
    if server == "opstage-fused":
        plain = settings("opstage", model, callers) if heavy else []
        return [setting | {"precision": "float32"} for setting in plain]
    if server in ("opstage-workers", *HOSTS):
        sizes = (16, 21, 32, 8, 1) if heavy else (1,)
        if heavy and server in HOSTS:  # The model's own runs would hide the difference.
            return []
        if not busy:
            return [{"batch": 1}] if server in HOSTS else []
        return [{"batch": size, "workers": CORES} for size in sizes]
    shapes = [(1, CORES if heavy else 1), (CORES, 1)]
    if server == "LitServe":
        sizes = 32, 16, 21, 64, 1
    else:
        sizes = (32, 21, 16, 8, 1) if heavy else (16, 21, 32, 64, 1)
    return [
        {"batch": batch, "workers": workers, "threads": threads, **queue}
        for batch in (sizes if busy else (1,))
        for workers, threads in (shapes[::-1] if busy else shapes)
        for queue in (
            [{"fast_queue": on} for on in (True, False)] if server == "LitServe" else [{}]
        )
    ]


class Server:
    """A server's process, with all that descend from it."""

    def __init__(self, name, setting, model, inputs, stack, others=()):
        self.label = f"{name} ({', '.join(f'{key}={value}' for key, value in setting.items())})"
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        workers = setting.get("workers", 1)
        self.announcements = workers if name in HOSTS else int(name.startswith("opstage"))
        if self.announcements:
            for served, path in ("m", model), *others:
                (folder / f"{served}.onnx").symlink_to(path)
            lines = [f"batching.max_size = {setting['batch']}"] * (setting["batch"] > 1)
            lines += ['precision = "float32"'] * ("precision" in setting)
            (folder / "m.toml").write_text("\n".join(lines))
            program = HOSTS[name].split() if name in HOSTS else ["opstage", "serve", folder]
            command = ["-m", *program, f"--port={port}", f"--workers={workers}"]
            route, body = "v2/models/m/infer", {"inputs": [_tensor(*i) for i in inputs.items()]}
        else:
            spec = {"server": name, "model": str(model), "port": port, **setting}
            command = ["-m", "bench.http_peers", json.dumps(spec)]
            route, body = "predict", {key: array[0].tolist() for key, array in inputs.items()}
        self.port = port
        self.url, self.body = f"http://127.0.0.1:{port}/{route}", json.dumps(body)
        self.script, self.log = folder / "post.lua", folder / "log"
        self.script.write_text(SCRIPT % self.body)
        mosec = {"PORT": port, "ADDRESS": "127.0.0.1", "LOG_LEVEL": "error", "TIMEOUT": 30000}
        environment = {f"MOSEC_{key}": str(value) for key, value in mosec.items()}
        environment |= {"FOLDER": str(folder), "THREADS": str(max(1, CORES // workers))}
        self.process = subprocess.Popen(
            [sys.executable, *command],
            cwd=Path(__file__).parents[1],
            env=os.environ | environment | {"ORT_DISABLE_TELEMETRY": "1", "TMPDIR": str(folder)},
            stdout=stack.enter_context(self.log.open("w")),
            stderr=subprocess.STDOUT,
        )
        stack.enter_context(self.process)
        stack.callback(self.signal, signal.SIGKILL)

    def family(self):
        family = [self.process.pid]
        for pid in family:
            for children in Path(f"/proc/{pid}/task").glob("*/children"):
                with suppress(OSError):
                    family += map(int, children.read_text().split())
        return family

    def signal(self, number):
        for pid in self.family():
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def check(self, expected):
        """Wait for the server to start, and see that it answers rightly."""
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline and self.process.poll() is None:
            if self.log.read_text().count("Serving") >= self.announcements:
                with suppress(OSError):
                    return np.testing.assert_allclose(self.ask(), expected.ravel(), atol=1e-4)
            time.sleep(0.1)
        sys.exit(f"{self.label} did not start:\n{self.log.read_text()}")

    def ask(self):
        post = urllib.request.Request(
            self.url, self.body.encode(), {"Content-Type": "application/json"}
        )
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(post, timeout=60) as response:
            answer = json.load(response)
        return answer["outputs"][0]["data"] if "outputs" in answer else answer["output"]

    def measure(self, callers, seconds):
        self.signal(signal.SIGCONT)
        flags = ["-t1", f"-c{callers}", f"-d{seconds}s", "--timeout=30s", "-s", self.script]
        text = subprocess.check_output(["wrk", *flags, self.url], text=True)
        self.ask()  # So that no work is left for its next turn.
        self.signal(signal.SIGSTOP)
        *load, failures = map(float, text.splitlines()[-1].split())
        if failures:
            sys.exit(f"{self.label} failed {failures:.0f} requests:\n{self.log.read_text()}")
        return Load(*load)


def _tensor(name, array):
    datatype = {"f": "FP32", "i": "INT64"}[array.dtype.kind]
    return {
        "name": name,
        "shape": array.shape,
        "datatype": datatype,
        "data": array.ravel().tolist(),
    }


@contextmanager
def started(chosen, path, inputs, expected, callers):
    with ExitStack() as stack:
        servers = [Server(name, setting, path, inputs, stack) for name, setting in chosen]
        for server in servers:
            server.check(expected)
            server.signal(signal.SIGSTOP)
        for server in servers:
            server.measure(callers, 1)
        yield servers


async def compare(model, options):
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        graph, inputs = MODELS[model]()
        onnx.save(graph, file.name)
        expected = peers.session(file.name).run(None, inputs)[0]
        for callers in options.callers:
            # wrk counts whole seconds, and leaves out the requests that are in flight at the end.
            seconds = max(1, round(options.seconds)) * (
                3 if model == "minilm" and callers > 1 else 1
            )
            start = partial(
                started, path=file.name, inputs=inputs, expected=expected, callers=callers
            )
            chosen = []
            for name in options.servers:
                candidates = settings(name, model, callers)
                if options.tune and len(candidates) > 1:
                    candidates.sort(key=partial(trial, start, name, callers, seconds), reverse=True)
                chosen += [(name, best) for best in candidates[:1]]
            with start(chosen) as servers:
                turns = {s.label: partial(s.measure, callers, seconds) for s in servers}
                loads = await harness.medians(turns, options.rounds)
            base = next((label for label in loads if label.startswith("mosec")), servers[0].label)
            harness.print_loads(f"{model}, {callers} caller{'s' * (callers > 1)}", loads, base)


def trial(start, name, callers, seconds, setting):
    with start([(name, setting)]) as (server,):
        rate = server.measure(callers, seconds).rate
    print(f"  {server.label}: {rate:,.0f} requests/s", flush=True)
    return rate


def main(argv):
    servers = ["opstage", "opstage-fused", "opstage-workers", *HOSTS, "mosec", "LitServe"]
    parser = harness.parser(__doc__, rounds=3, seconds=1)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--callers", nargs="+", type=int, default=[1, 64])
    parser.add_argument("--servers", nargs="+", choices=servers, default=servers)
    parser.add_argument("--tune", action="store_true", help="try every setting first (minutes)")
    options = parser.parse_args(argv)
    if not shutil.which("wrk"):
        return "this benchmark needs wrk; install it with: apt-get install wrk"
    if options.quick:
        options.models, options.callers = options.models[:1], options.callers[-1:]
    for model in options.models:
        harness.run(options.loop, compare, model, options)
