"""Loading in a new process, and what a further tenant costs, beside ONNX Runtime at its best."""

import ctypes
import gc
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import anyio
import numpy as np
import onnx
from onnx import helper, numpy_helper

from bench import harness

ROOT = Path(__file__).parent.parent
MIB = 1 << 20
CHANGES = {"its last matrix": 1, "all of its last layer's six matrices": 6}


def main(argv):
    parser = harness.parser(__doc__, rounds=5)
    parser.add_argument("--only", choices=["minilm", "large", "tenants"], help="one part of it")
    options = parser.parse_args(argv)
    for name, part in ("minilm", load_minilm), ("large", load_large), ("tenants", tenants):
        if options.only in (None, name):
            with tempfile.TemporaryDirectory() as folder:
                harness.run(options.loop, part, options, Path(folder))


def in_new_process(function, *arguments, cache="off"):
    command = [sys.executable, "-m", function.__module__, function.__name__, *map(str, arguments)]
    environment = os.environ | {"OPSTAGE_CACHE": str(cache), "ORT_DISABLE_TELEMETRY": "1"}
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))


def session(path, saved=False, save_to=None, packs=False):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    if saved:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if save_to:
        options.optimized_model_filepath = str(save_to)
        for key, value in (
            ("optimized_model_external_initializers_file_name", f"{save_to.stem}.bin"),
            ("optimized_model_external_initializers_min_size_in_bytes", "4096"),
            ("save_external_prepacked_constant_initializers", str(int(packs))),
        ):
            options.add_session_config_entry(f"session.{key}", value)
    return onnxruntime.InferenceSession(str(path), options)


async def time_theirs(path, saved):
    import onnxruntime  # noqa: F401  Neither side's imports are timed.

    began = time.perf_counter()
    loaded = session(path, saved == "True")
    seconds = time.perf_counter() - began
    del loaded
    return seconds


async def time_ours(path, pad):
    import opstage

    async with opstage.open_runtime() as runtime:  # This opens ONNX Runtime, as its import does.
        began = time.perf_counter()
        await runtime.load(path, batching=opstage.Batching(pad=pad) if pad else None)
        return time.perf_counter() - began


async def compare_loads(title, path, pad, options, folder):
    def ours(cache, empty=False):
        if empty:
            shutil.rmtree(cache, ignore_errors=True)
        return in_new_process(time_ours, path, pad, cache=cache)

    session(path, save_to=folder / "saved.onnx")
    ours(folder / "warm")
    os.sync()
    turns = {
        "ONNX Runtime": partial(in_new_process, time_theirs, path, False),
        "ONNX Runtime, from a model that it optimised and saved": partial(
            in_new_process, time_theirs, folder / "saved.onnx", True
        ),
        "opstage, cache warm": partial(ours, folder / "warm"),
        "opstage, cache cold": partial(ours, folder / "cold", empty=True),
    }
    if pad:
        turns["opstage without batching, cache cold"] = lambda: (
            shutil.rmtree(folder / "cold", ignore_errors=True)
            or in_new_process(time_ours, path, "", cache=folder / "cold")
        )
    times = await harness.medians(turns, options.rounds)
    rows = [(n, harness.duration(t), f"{t / times['ONNX Runtime']:.2f}") for n, t in times.items()]
    harness.print_table(title, ("", "time", "ratio"), rows)


async def load_minilm(options, folder):
    title = "Loading MiniLM in a new process, with Batching(pad=...)"
    await compare_loads(title, harness.minilm(), "sequence_length", options, folder)


async def load_large(options, folder):
    width, layers, chance = 512 if options.quick else 2048, 64, np.random.default_rng(0)
    weights = [
        numpy_helper.from_array(chance.random((width, width), np.float32), f"w{n}")
        for n in range(layers)
    ]
    nodes = [helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"x{n + 1}"]) for n in range(layers)]
    ends = [[helper.make_tensor_value_info(f"x{n}", 1, ["n", width])] for n in (0, layers)]
    model = helper.make_model(
        helper.make_graph(nodes, "large", *ends, weights),
        ir_version=10,
        opset_imports=[helper.make_opsetid("", 21)],
    )
    onnx.save(model, path := folder / "large.onnx")
    del model, weights
    title = f"Loading {path.stat().st_size // MIB:,} MiB of matrices in a new process"
    await compare_loads(title, path, "", options, folder)


def write_tenants(path, count, changed):
    """Make this file each tenant in turn: MiniLM, with its last few matrices scaled."""
    graph = onnx.load(harness.minilm()).graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    names = [node.input[1] for node in graph.node if node.op_type == "MatMul"]
    last = [weights[name].raw_data for name in names if name in weights][-changed:]
    starts = list(map(Path(shutil.copyfile(harness.minilm(), path)).read_bytes().index, last))
    del graph, weights
    for number in range(count):
        with open(path, "r+b") as file:
            for start, data in zip(starts, last, strict=True):
                file.seek(start)
                file.write(np.frombuffer(data, np.float32) * np.float32(1 + number / 100))
        yield path


def share_by_hand(folder, count, changed):
    """Optimise and pack each tenant, and point its equal tensors at the first one's file."""
    first = {}
    for number, path in enumerate(write_tenants(folder.with_suffix(".onnx"), count, changed)):
        saved = folder / f"{number}.onnx"
        session(path, save_to=saved, packs=True)
        model, data = onnx.load(saved, load_external_data=False), saved.with_suffix(".bin")
        content = data.read_bytes()
        with open(data, "wb") as own:

            def move(offset, length, content=content):
                own.write(bytes(-own.tell() % 4096))
                own.write(content[int(offset) : int(offset) + int(length)])
                return str(own.tell() - int(length))

            for tensor in filter(lambda tensor: tensor.external_data, model.graph.initializer):
                _, offset, length, *packs = tensor.external_data
                value = content[int(offset.value) : int(offset.value) + int(length.value)]
                if (tensor.name, value) not in first:
                    offset.value = move(offset.value, length.value)
                    for pack in packs:
                        pack.value = re.sub(
                            r"\|(\d+);(\d+)", lambda m: f"|{move(m[1], m[2])};{m[2]}", pack.value
                        )
                    first[tensor.name, value] = tensor.SerializeToString()
                tensor.ParseFromString(first[tensor.name, value])
        saved.write_bytes(model.SerializeToString())


def memory():
    """The proportional set size, which counts a page once however often it is mapped."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(re.search(r"Pss: +(\d+)", Path("/proc/self/smaps_rollup").read_text())[1]) << 10


def disk(folder):
    return sum(path.stat().st_blocks * 512 for path in Path(folder).rglob("*"))


async def weigh_tenants(kind, folder, count, changed):
    """The memory, disk and mappings for each tenant after the first, and its memory once busy."""
    import opstage

    folder, count, inputs, runs = Path(folder), int(count), harness.tokenize(), []

    async def crowd(run):
        async with anyio.create_task_group() as group:
            for _ in range(24):
                group.start_soon(run)

    def mappings():
        return len(Path("/proc/self/maps").read_text().splitlines())

    async with opstage.open_runtime() as runtime:
        stored, marks = 0, []
        for number, path in enumerate(
            sources := write_tenants(folder / "t.onnx", count + 1, int(changed))
        ):
            if kind == "ours":
                runs.append(partial((await runtime.load(path)).run, inputs))
                stored = disk(os.environ["OPSTAGE_CACHE"])
            else:
                if kind == "hand":
                    path = folder / f"hand/{number}.onnx"
                    stored += path.with_suffix(".bin").stat().st_size
                stored += path.stat().st_size
                loaded = session(path, saved=kind == "hand")
                runs.append(partial(anyio.to_thread.run_sync, loaded.run, None, inputs))
            await runs[-1]()
            if number == 0:
                await crowd(runs[0])
            if number in (0, count - 1):
                await anyio.sleep(0.3)  # A narrow session may be in the making.
                await runtime.empty_cache()
                marks.append(np.array([memory(), stored, mappings()]))
            if number == count - 1:
                break
        for run in runs[1:]:
            await crowd(run)
        await anyio.sleep(0.3)
        await runtime.empty_cache()
        each = (marks[1] - marks[0]) / (count - 1)
        busy = (memory() - marks[0][0]) / (count - 1)
        sources.close()
        return [each[0] / MIB, busy / MIB, each[1] / MIB, each[2]]


async def tenants(options, folder):
    count = 2 if options.quick else 24
    kinds = {
        "ONNX Runtime": "plain",
        "ONNX Runtime, optimised, packed and pointed at one file by hand": "hand",
        "opstage": "ours",
    }
    for change, changed in CHANGES.items():
        (place := folder / str(changed) / "hand").mkdir(parents=True)
        share_by_hand(place, count, changed)
        rows = []
        for name, kind in kinds.items():
            arguments = kind, place.parent, count, changed
            figures = in_new_process(weigh_tenants, *arguments, cache=place.with_name("cache"))
            rows.append((name, *(f"{figure:.1f}" for figure in figures)))
        title = f"For each further one of {count} MiniLMs, which differs in {change}"
        columns = "", "memory, MiB", "after runs side by side", "disk, MiB", "mappings"
        harness.print_table(title, columns, rows)


if __name__ == "__main__":
    print(json.dumps(anyio.run(globals()[sys.argv[1]], *sys.argv[2:])))
