"""1,000 models and 10,000 callers, against a tenth of each. Growth of 10 is in step with the work.

Each turn has a fresh process, so that memory which an earlier one freed cannot hide growth.
Python collects all its garbage only once the heap has grown by a quarter, which the smaller size
may never reach. So growth is also given without the collector's time.
"""

import gc
import multiprocessing
import os
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, asynccontextmanager, contextmanager, redirect_stdout
from functools import partial
from typing import NamedTuple

import anyio

import opstage
from bench import harness
from bench.memory import MB, rss
from bench.stress_models import BATCHING, SOURCE, graph, rows

CALLERS_A_MODEL = 10


class Cost(NamedTuple):
    """Seconds or bytes."""

    total: float
    collecting: float = 0.0


class Costs(dict):
    """By label."""

    @contextmanager
    def timing(self, label):
        marks = []
        gc.callbacks.append(lambda *_: marks.append(time.perf_counter()))
        start = time.perf_counter()
        yield
        gc.callbacks.pop()
        self[label] = Cost(time.perf_counter() - start, sum(marks[1::2]) - sum(marks[::2]))


def main(argv):
    options = harness.parser(__doc__, rounds=3).parse_args(argv)
    harness.run(options.loop, compare, options)


async def compare(options):
    library, full = opstage.build_ops(SOURCE, ["-DBUILD=1"]), 50 if options.quick else 1000
    turns = {n: partial(in_fresh_process, options.loop, library, n) for n in (full // 10, full)}
    small, large = (await harness.interleave(turns, options.rounds)).values()
    table = []
    for label in small[0]:
        few, many = (harness.median([turn[label] for turn in size]) for size in (small, large))
        spell = (lambda n: f"{n / MB:.1f} MB") if label.startswith("Memory") else harness.duration
        pairs = (many.total, few.total), (many.total - many.collecting, few.total - few.collecting)
        growths = (f"{a / b:.1f}" if b > 0 else "" for a, b in pairs)
        table.append((label, spell(few.total), spell(many.total), *growths))
    title = f"{full:,} models and {full * CALLERS_A_MODEL:,} callers"
    harness.print_table(title, ("", "a tenth", "all", "growth", "without the collector"), table)


def in_fresh_process(*args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(turn, *args).result()


def turn(loop, library, count):
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        return harness.run(loop, measure, library, count)


async def together(calls):
    async with anyio.create_task_group() as tasks:
        for call in calls:
            tasks.start_soon(call)


async def measure(library, count):
    costs, callers = Costs(), count * CALLERS_A_MODEL
    graphs, inputs = [graph(n) for n in range(count)], [{"x": rows(n)} for n in range(callers)]

    async def load(n, **options):
        return await runtime.load(graphs[n], ops=[library], **options)

    async def ask(model, serial, n):
        y = (await model.run(inputs[n]))["y"]
        if y[0, 0] != n or y[0, 2] != serial:
            raise AssertionError(f"model {serial} answered {y} to request {n}")

    async def crowd(label, models):
        with costs.timing(label):
            await together(partial(ask, *models[n % len(models)], n) for n in range(callers))

    closing = ExitStack()
    async with opstage.open_runtime() as runtime:
        plain, batched = await load(0), await load(0, batching=BATCHING)
        await together(partial(ask, model, 0, n) for model in (plain, batched) for n in range(10))
        stuck = await load_stuck(runtime, callers)
        with ExitStack() as cancelling:
            async with waiting_callers(stuck, inputs):
                cancelling.enter_context(costs.timing("Cancel all the callers"))
        await stuck.unload()
        with costs.timing("Callers that do nothing: the event loop alone"):
            await together([anyio.lowlevel.checkpoint] * callers)
        await crowd("Callers of one model", [(plain, 0)])
        await crowd("Callers of one batched model", [(batched, 0)])

        before = rss()
        with costs.timing("Load the models, one by one"):
            models = [(await load(n), n) for n in range(count)]
        for model, n in models:
            await ask(model, n, n)
        costs["Memory of the models, resident"] = Cost(rss() - before)
        await crowd("Callers over all the models", models)
        with costs.timing("Swap them all at once, to batching"):
            await together(partial(m.swap, graphs[n], batching=BATCHING) for m, n in models)
        await crowd("Callers over all the batched models", models)
        with costs.timing("Unload them all at once"):
            await together(model.unload for model, _ in models)
        with costs.timing("Load them all at once"):
            await together(partial(load, n) for n in range(count))
        closing.enter_context(costs.timing("Close the runtime"))
    closing.close()
    costs["Memory of waiting callers, in Python"] = Cost(await memory_of_callers(inputs))
    return costs


async def memory_of_callers(inputs):
    """It is traced, since the few that are a tenth would fit in pages that are resident already.

    Tracing is left on, so this comes last. In older Pythons, stopping it crashes a native
    thread that is just entering the interpreter (CPython's bug 128679).
    """
    async with opstage.open_runtime() as runtime:
        stuck = await load_stuck(runtime, len(inputs))
        tracemalloc.start()
        async with waiting_callers(stuck, inputs):
            return tracemalloc.get_traced_memory()[0]


async def load_stuck(runtime, callers):
    """Its op ends only when it is cancelled."""

    @opstage.op("demo", "Sign", "float32 -> float32")
    class Stuck:
        def execute(self, ctx):
            while not ctx.cancelled():
                time.sleep(0.005)

    return await runtime.load(graph(0), ops=[Stuck], max_queue=callers // 10)


@asynccontextmanager
async def waiting_callers(stuck, inputs):
    """Hold every caller at once, and cancel them all on leaving."""
    async with anyio.create_task_group() as tasks:
        for each in inputs:
            tasks.start_soon(stuck.run, each)
        while (stats := await stuck.stats()).queue_depth + stats.running < len(inputs):
            await anyio.sleep(0.01)
        yield
        tasks.cancel_scope.cancel()
