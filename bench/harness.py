"""What the benchmarks share: options, interleaved rounds, closed-loop callers, tables and models.

A typical benchmark::

    def main(argv):
        options = harness.parser(__doc__).parse_args(argv)
        harness.run(options.loop, compare, options)

    async def compare(options):
        calls = {"opstage": ..., "peer": ...}  # Each is called with nothing, and awaited.
        loads = await harness.compare(calls, callers=64, options=options)
        harness.print_loads("One node, 64 callers", loads, base="peer")

The other ways to await ONNX Runtime are in `bench.peers`.
"""

import argparse
import gc
import inspect
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from functools import cache, partial
from importlib.metadata import packages_distributions, version
from pathlib import Path
from typing import NamedTuple

import anyio
import numpy as np
import onnx.parser
from rich import box
from rich.console import Console
from rich.table import Table

CORES = len(os.sched_getaffinity(0))
LOOPS = ("asyncio", "uvloop", "trio")
SETTLE = 0.08
"""The pause before each turn. ONNX Runtime's threads spin for about 45 ms after a run."""


def parser(description, *, rounds=7, seconds=0.2):
    """The options of every benchmark: `--rounds`, `--seconds`, `--loop` and `--quick`."""

    class Quick(argparse.Action):
        def __call__(self, parser, options, *_):
            options.quick, options.rounds, options.seconds = True, 1, 0.02

    result = argparse.ArgumentParser(description=description)
    result.add_argument("--rounds", type=int, default=rounds, help="turns for each contender")
    result.add_argument("--seconds", type=float, default=seconds, help="the length of a turn")
    result.add_argument("--loop", choices=LOOPS, default="asyncio", help="the event loop")
    result.add_argument("--quick", action=Quick, nargs=0, default=False, help="a smoke run")
    return result


def run(loop, function, *args):
    """Print the hardware, and run an async function on the named event loop."""
    print(f"{hardware()}, {loop}", flush=True)
    if loop == "trio":
        return anyio.run(function, *args, backend="trio")
    return anyio.run(function, *args, backend_options={"use_uvloop": loop == "uvloop"})


def hardware():
    found = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)
    engine = version(packages_distributions()["onnxruntime"][0])
    return (
        f"{found[1] if found else platform.machine()}, {CORES} cores, "
        f"Python {platform.python_version()}, ONNX Runtime {engine}"
    )


async def interleave(contenders, rounds, settle=SETTLE):
    """Each contender's results. They take turns, and each round starts with the next of them.

    A contender is a plain or async function of nothing, which returns what it measured.
    """
    names = list(contenders)
    results = {name: [] for name in names}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            gc.collect()
            await anyio.sleep(settle)
            result = contenders[name]()
            results[name].append(await result if inspect.isawaitable(result) else result)
    return results


def median(results):
    """The median of numbers, or of each field of named tuples."""
    if isinstance(results[0], tuple):
        return type(results[0])(*map(statistics.median, zip(*results, strict=True)))
    return statistics.median(results)


async def medians(contenders, rounds, settle=SETTLE):
    """Each contender's median over interleaved rounds."""
    results = await interleave(contenders, rounds, settle)
    return {name: median(values) for name, values in results.items()}


def percentile(values, percent):
    return float(np.percentile(values, percent))


class Load(NamedTuple):
    rate: float
    """Requests a second."""
    p50: float
    """Seconds, as is `p99`."""
    p99: float


async def closed_loop(call, callers, seconds):
    """Have each caller await `call()` again as soon as it is answered, until time is up."""
    clock, latencies = time.perf_counter, []

    async def caller():
        before = clock()
        while True:
            await call()
            after = clock()
            latencies.append(after - before)
            if (before := after) >= end:
                return

    start = clock()
    end = start + seconds
    async with anyio.create_task_group() as group:
        for _ in range(callers):
            group.start_soon(caller)
    rate = len(latencies) / (clock() - start)
    return Load(rate, percentile(latencies, 50), percentile(latencies, 99))


async def compare(calls, callers, options):
    """Warm each call up, and give its median `Load` over interleaved rounds."""
    for call in calls.values():
        await closed_loop(call, callers, options.seconds / 4)
    turns = {n: partial(closed_loop, call, callers, options.seconds) for n, call in calls.items()}
    return await medians(turns, options.rounds)


def duration(seconds):
    for unit, size in ("s", 1), ("ms", 1e-3):
        if seconds >= size:
            return f"{seconds / size:.2f} {unit}"
    return f"{seconds * 1e6:.1f} µs"


def print_table(title, columns, rows):
    """Print a Markdown table. The first column is aligned left, and the others right."""
    table = Table(box=box.MARKDOWN)
    for index, column in enumerate(columns):
        table.add_column(column, justify="right" if index else "left")
    for row in rows:
        table.add_row(*map(str, row))
    console = Console(markup=False, highlight=False, emoji=False, width=200)
    console.print(f"\n{title}", table, sep="\n")
    sys.stdout.flush()


def print_loads(title, loads, base):
    """Print `Load`s, each with the ratio of its rate to that of the one named `base`."""
    rows = [
        (name, f"{rate:,.0f}", f"{rate / loads[base].rate:.2f}", duration(p50), duration(p99))
        for name, (rate, p50, p99) in loads.items()
    ]
    print_table(f"{title} (ratio to {base})", ("", "requests/s", "ratio", "p50", "p99"), rows)


def one_node():
    """The bytes of a model that does next to nothing, and inputs for it."""
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21]> g (float[n] x) => (float[n] y) { y = Neg(x) }'
    )
    return model.SerializeToString(), {"x": np.arange(4, dtype=np.float32)}


SENTENCES = (
    "How do I keep a slow request from holding up all the others in my service?",
    "The night train leaves at ten.",
    "Sourdough needs a long, cool rise before it goes into a very hot oven.",
    "Why is the sky blue?",
    "The council voted on Tuesday to repair the old bridge, which has been closed to lorries "
    "since the floods of last winter damaged two of its piers.",
    "Cheap flights to Lisbon in May",
    "A cache is only as good as the rule that decides what to throw away.",
    "My order arrived with a cracked screen and I would like to have it replaced or refunded.",
)


MINILM = "Xenova/all-MiniLM-L6-v2"


def minilm(file="onnx/model.onnx"):
    """The path of a file of Xenova/all-MiniLM-L6-v2, from Hugging Face."""
    from opstage.loader.hub import local_path

    return local_path(f"hf://{MINILM}/{file}")


def silero():
    """The path of Silero VAD, from its makers' package. Installing that would bring PyTorch."""
    folder = Path(__file__).parents[1] / "build" / "silero"
    if not (path := folder / "silero_vad/data/silero_vad.onnx").exists():
        install = "-m pip install --quiet --disable-pip-version-check --no-deps silero-vad~=6.0"
        subprocess.run(
            [sys.executable, *install.split(), "--upgrade", "--target", folder], check=True
        )
    return str(path)


@cache
def _tokenizer():
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    return Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json")).compile()


def tokenize(text=SENTENCES[0]):
    """MiniLM's inputs for one text, with a batch size of one and no padding."""
    tokens = _tokenizer().encode(text, padding=None)
    return {
        "input_ids": np.array([tokens.ids], np.int64),
        "attention_mask": np.array([tokens.attention_mask], np.int64),
        "token_type_ids": np.array([tokens.type_ids], np.int64),
    }
