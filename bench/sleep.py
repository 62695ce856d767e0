"""Lazy models: random calls under a limit, Zipf traffic, waking times and a large folder."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import OrderedDict
from functools import partial
from pathlib import Path
from unittest.mock import patch

import anyio
import numpy as np
import onnx
from onnx import helper, numpy_helper

import opstage
from bench import harness
from bench.cache import in_new_process, session, share_by_hand, write_tenants

MB = 1_000_000
WIDTH, LAYERS = 500, 16
"""Each matrix takes 1 MB."""
X = np.linspace(-1, 1, WIDTH, dtype=np.float32)[None]
LIMITS = 50, 100, 200
"""In MB, for the Zipf traffic."""
CALLERS = 4


def main(argv):
    parts = {"limit": limit, "zipf": zipf, "waking": waking, "beside": beside, "serve": serve}
    parser = harness.parser(__doc__)
    parser.add_argument("--only", choices=parts, help="one part of it")
    parser.add_argument("--plot", type=Path, default=Path("build/tenants.png"))
    options = parser.parse_args(argv)
    for name in [options.only] if options.only else parts:
        with (
            tempfile.TemporaryDirectory() as folder,
            patch.dict(os.environ, OPSTAGE_CACHE=f"{folder}/cache"),
        ):
            harness.run(options.loop, parts[name], options, Path(folder))


def matrix(seed):
    return (np.random.default_rng(seed).random((WIDTH, WIDTH), np.float32) - 0.5) * np.float32(
        0.155
    )


def chain(weights):
    """A model that multiplies by each of these tensors in turn."""
    nodes = [
        helper.make_node("MatMul", [f"x{n}", w.name], [f"x{n + 1}"]) for n, w in enumerate(weights)
    ]
    ends = [[helper.make_tensor_value_info(f"x{n}", 1, ["n", WIDTH])] for n in (0, len(nodes))]
    graph = helper.make_graph(nodes, "tenant", *ends, weights)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def tensors(seeds):
    return [numpy_helper.from_array(matrix(seed), f"w{seed}") for seed in seeds]


def through(x, weights):
    for weight in weights:
        x = x @ numpy_helper.to_array(weight)
    return x


def write_family(folder, count):
    """Tenants that differ in their last matrix, and name one file for the rest. Gives answers."""
    shared = tensors(range(LAYERS - 1))
    x, answers = through(X, shared), []
    with open(folder / "base.bin", "wb") as file:
        for tensor in shared:
            file.write(bytes(-file.tell() % 4096))
            onnx.external_data_helper.set_external_data(tensor, "base.bin", file.tell(), MB)
            file.write(tensor.raw_data)
            tensor.ClearField("raw_data")
    for number in range(count):
        own = tensors([LAYERS + number])
        (folder / f"{number}.onnx").write_bytes(chain(shared + own).SerializeToString())
        answers.append(through(x, own))
    return answers


async def traffic(call, numbers, answers):
    """Each request's latency, and the requests a second. Any wrong answer is an error."""
    latencies, left = [], iter(numbers)

    async def caller():
        for number in left:
            began = time.perf_counter()
            y = await call(number)
            latencies.append(time.perf_counter() - began)
            if not np.allclose(y, answers[number], atol=1e-3):
                raise AssertionError(f"model {number} gave a wrong answer")

    start = time.perf_counter()
    async with anyio.create_task_group() as group:
        for _ in range(CALLERS):
            group.start_soon(caller)
    return latencies, len(latencies) / (time.perf_counter() - start)


class Ours:
    def __init__(self, models):
        self.models, self.hits = models, []

    async def __call__(self, number):
        self.hits.append((model := self.models[number]).resident)
        (y,) = (await model.run({"x0": X})).values()
        return y


class Theirs:
    """As many sessions as fit in the limit, of which the least recently used is dropped.

    If they do not pack their matrices, they share the pages of the family's file.
    """

    def __init__(self, folder, limit, packs=True):
        self.hits, self.wakings = [], []
        self._most = limit // (LAYERS * MB) if packs else limit // MB - (LAYERS - 1)
        self._folder, self._packs, self._open, self._loading = folder, packs, OrderedDict(), {}

    async def __call__(self, number):
        self.hits.append(number in self._open)
        async with self._loading.setdefault(number, anyio.Lock(fast_acquire=True)):
            if (loaded := self._open.pop(number, None)) is None:
                began = time.perf_counter()
                loaded = await anyio.to_thread.run_sync(self._load, number)
                self.wakings.append(time.perf_counter() - began)
            self._open[number] = loaded
            while len(self._open) > self._most:
                self._open.popitem(last=False)
        return (await anyio.to_thread.run_sync(loaded.run, None, {"x0": X}))[0]

    def _load(self, number):
        """These graphs need no optimising, and a pool for each session would only spin."""
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        options.add_session_config_entry("session.disable_prepacking", str(int(not self._packs)))
        return onnxruntime.InferenceSession(str(self._folder / f"{number}.onnx"), options)


def status(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


async def call_at_random(kind, folder, requests):
    """In a new process: how far it grew at its peak, loads included, and requests a second."""
    import onnxruntime  # noqa: F401  Neither side's imports count.

    answers = np.load((folder := Path(folder)) / "answers.npy")
    numbers = np.random.default_rng(0).integers(len(answers), size=int(requests)).tolist()
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts afresh.
    before = status("VmRSS")
    if kind == "theirs":
        _, rate = await traffic(Theirs(folder, 100 * MB), numbers, answers)
    else:
        async with opstage.open_runtime(weight_limit=100 * MB) as runtime:
            paths = (folder / f"{number}.onnx" for number in range(len(answers)))
            models = [await runtime.load(path, lazy=True) for path in paths]
            _, rate = await traffic(Ours(models), numbers, answers)
    return status("VmHWM") - before, rate


async def limit(options, folder):
    count, requests, answers, rows = *((8, 20) if options.quick else (100, 1000)), [], []
    for number in range(count):
        weights = tensors(range(number * LAYERS, (number + 1) * LAYERS))
        onnx.save(chain(weights), folder / f"{number}.onnx")
        answers.append(through(X, weights))
    np.save(folder / "answers.npy", answers)
    for name, kind in ("ONNX Runtime, six sessions kept", "theirs"), ("opstage", "ours"):
        grew, rate = in_new_process(call_at_random, kind, folder, requests, cache=folder / "cache")
        rows.append((name, f"{grew / MB:.0f}", f"{rate:.0f}"))
    title = f"{count} different models of 16 MB under 100 MB: {requests} requests, all right"
    harness.print_table(title, ("", "peak growth, MB", "requests/s"), rows)


async def zipf(options, folder):
    count, requests = (20, 40) if options.quick else (1000, 1000)
    answers, shares = write_family(folder, count), 1 / np.arange(1, count + 1)
    chance = np.random.default_rng(0)
    warm, numbers = chance.choice(count, (2, requests), p=shares / shares.sum()).tolist()
    peers = {"ONNX Runtime": True, "ONNX Runtime, unpacked": False}
    results = {name: [] for name in ("opstage", *peers)}

    async def measure(name, call, wakings):
        await traffic(call, warm[-100:] if peers.get(name) else warm, answers)
        call.hits.clear()
        wakings.clear()
        latencies, rate = await traffic(call, numbers, answers)
        wake, p99 = np.median(wakings or [np.nan]), harness.percentile(latencies, 99)
        results[name].append((np.mean(call.hits), wake, np.median(latencies), p99, rate))

    async def follow(reader, wakings):
        async for event in reader:
            if isinstance(event, opstage.events.ModelWoke):
                wakings.append(event.seconds)

    for size in LIMITS:
        async with opstage.open_runtime(weight_limit=size * MB) as runtime:
            paths = (folder / f"{number}.onnx" for number in range(count))
            ours = Ours([await runtime.load(path, lazy=True) for path in paths])
            async with anyio.create_task_group() as group, runtime.events() as reader:
                group.start_soon(follow, reader, wakings := [])
                await measure("opstage", ours, wakings)
        for name, packs in peers.items():
            await measure(name, theirs := Theirs(folder, size * MB, packs), theirs.wakings)
    rows = [
        (name, size, f"{hits:.0%}", *map(harness.duration, times), f"{rate:.0f}")
        for name, figures in results.items()
        for size, (hits, *times, rate) in zip(LIMITS, figures, strict=True)
    ]
    columns = "", "limit, MB", "hit rate", "median waking", "p50", "p99", "requests/s"
    harness.print_table(f"{count:,} tenants with Zipf traffic", columns, rows)
    plot(results, options.plot)


def plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.4), layout="constrained")
    panels = ("Hit rate", "%", 0, 100), ("Median waking", "ms", 1, 1e3), ("p99", "ms", 3, 1e3)
    for axes, (title, unit, column, scale) in zip(figure.subplots(1, 3), panels, strict=True):
        for name, figures in results.items():
            axes.plot(LIMITS, np.array(figures)[:, column] * scale, "o-", label=name)
        axes.set(title=title, xlabel="limit, MB", ylabel=unit, xticks=LIMITS, ylim=(0, None))
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)
    print(f"The plot is in {path}")


async def minilm_tenants(runtime, folder, count):
    paths = write_tenants(folder / "tenant.onnx", count, 1)
    return [await runtime.load(path, lazy=True) for path in paths]


async def waking(options, folder):
    """From nothing in memory to the first answer."""

    async def ours(models):
        model = next(model for model in models if not model.resident)
        models.append(models.pop(models.index(model)))
        began = time.perf_counter()
        await model.run(inputs)
        return time.perf_counter() - began

    async def alone():
        await crowd.run({"x0": X})
        return await ours(lone)

    def theirs(path, saved):
        began = time.perf_counter()
        (loaded := session(path, saved)).run(None, inputs)
        seconds = time.perf_counter() - began
        del loaded
        return seconds

    inputs = harness.tokenize()
    session(harness.minilm(), save_to=folder / "saved.onnx")
    (folder / "hand").mkdir()
    share_by_hand(folder / "hand", 2, 1)
    async with (
        opstage.open_runtime(weight_limit=97 * MB) as runtime,
        opstage.open_runtime(weight_limit=93 * MB) as tight,
    ):
        family = await minilm_tenants(runtime, folder, 6)
        lone = [await tight.load(harness.minilm(), lazy=True)]
        crowd = await tight.load(chain(tensors(range(4))).SerializeToString(), lazy=True)
        turns = {
            "ONNX Runtime": partial(theirs, harness.minilm(), False),
            "ONNX Runtime, optimised and saved": partial(theirs, folder / "saved.onnx", True),
            "ONNX Runtime, packed and saved too": partial(theirs, folder / "hand/1.onnx", True),
            "opstage, with a related model awake": partial(ours, family),
        }
        await ours(family)
        times = await harness.medians(turns, options.rounds)
        if sum(model.resident for model in family) < 2:
            raise AssertionError("the limit has no room for two related models")
        for model in family:
            await model.unload()
        times |= await harness.medians({"opstage, with none": alone}, options.rounds)
    rows = [(n, harness.duration(t), f"{t / times['ONNX Runtime']:.2f}") for n, t in times.items()]
    harness.print_table("MiniLM, from asleep to its first answer", ("", "time", "ratio"), rows)


async def beside(options, folder):
    """What being lazy, and others' wakings, cost a model that is awake."""
    source, inputs = harness.one_node()
    async with opstage.open_runtime(weight_limit=97 * MB) as runtime:
        plain, lazy = [await runtime.load(source, lazy=lazy) for lazy in (False, True)]
        calls = {"not lazy": partial(plain.run, inputs), "lazy": partial(lazy.run, inputs)}
        loads = await harness.compare(calls, 1, options)
        harness.print_loads("One node, one caller", loads, base="not lazy")
        tenants = await minilm_tenants(runtime, folder, 2 if options.quick else 6)

        async def wake_for_ever():
            while True:
                for tenant in tenants:
                    async with tenant.pin():
                        pass

        async def latencies(disturb):
            async with anyio.create_task_group() as group:
                if disturb:
                    group.start_soon(wake_for_ever)
                times, due = [], time.perf_counter()
                for _ in range(20 if options.quick else 2000):
                    await anyio.sleep((due := time.perf_counter() + 0.001) - time.perf_counter())
                    await lazy.run(inputs)
                    times.append(time.perf_counter() - due)
                group.cancel_scope.cancel()
            return [harness.duration(harness.percentile(times, p)) for p in (50, 99, 100)]

        rows = [("alone", *await latencies(False)), ("MiniLMs waking", *await latencies(True))]
        title = "A request each millisecond, from when it was due"
        harness.print_table(title, ("", "p50", "p99", "longest"), rows)


async def serve(options, folder):
    count, rows = 20 if options.quick else 2000, []
    (models := folder / "models").mkdir()
    for number in range(count):
        weights = np.full((WIDTH, 8), number, np.float32), np.ones((8, WIDTH), np.float32)
        model = chain([numpy_helper.from_array(w, f"w{n}") for n, w in enumerate(weights)])
        onnx.save(model, models / f"{number}.onnx")
    command = sys.executable, "-m", "opstage", "serve", models, "--port", "0", "--lazy"
    for cache in "cold", "warm":
        began = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
            if not server.stdout.readline().startswith(b"Serving %d " % count):
                raise AssertionError("not every model loaded")
            seconds, own = time.perf_counter() - began, Path(f"/proc/{server.pid}")
            held = [len(os.listdir(own / part)) for part in ("task", "fd")]
            mappings = len((own / "maps").read_text().splitlines())
            server.terminate()
        rows.append((cache, f"{seconds:.1f}", *held, mappings))
    title = f"`opstage serve --lazy` on {count:,} models of 32 kB"
    harness.print_table(
        title, ("cache", "seconds to ready", "threads", "descriptors", "mappings"), rows
    )


if __name__ == "__main__":
    print(json.dumps(anyio.run(globals()[sys.argv[1]], *sys.argv[2:])))
