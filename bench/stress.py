"""Mix loads, runs, cancellations, swaps, sleep and more, and look for wrong answers, hangs and
leaks. The seed fixes the operations and their order; the machine decides how they interleave."""

import argparse
import faulthandler
import gc
import math
import os
import tempfile
import time
import traceback
from array import array
from collections import Counter, defaultdict
from pathlib import Path
from random import Random
from unittest.mock import patch

import anyio
import numpy as np

import opstage
from bench import harness
from bench.stress_checks import Order, drains, held_by, held_by_process, logged_errors
from bench.stress_http import endpoint
from bench.stress_models import Pantry
from bench.stress_operations import WrongAnswerError
from bench.stress_sequences import WithSequences
from bench.stress_sleep import WEIGHT_LIMIT

MIX = {
    "cancel": (30_000, 300),
    "pin": (10_000, 100),
    "http": (5_000, 100),
    "fail": (2_000, 50),
    "observe": (1_000, 20),
    "swap": (600, 20),
    "load": (400, 12),
    "unload": (400, 12),
    "reselect": (150, 6),
    "doze": (1_500, 120),
    "doze_in_sequence": (300, 30),
    "converse": (3_000, 150),
    "swap_talker": (50, 9),
    "swap_sleeper": (50, 6),
    "prune": (100, 8),
    "kill": (8, 1),
    "crash": (8, 1),
}
"""How many of each operation in a million, and the fewest in any run. The rest are plain runs."""
QUICK = 5_000
PATIENCE = 60.0
"""Seconds after which an operation has hung."""
LINGER = 30.0
"""Seconds after which something that is still held has leaked."""
MAX_FAULTS = 20


def main(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operations", type=int, default=1_000_000, help="on each loop")
    parser.add_argument("--quick", dest="operations", action="store_const", const=QUICK)
    parser.add_argument("--callers", type=int, default=64)
    parser.add_argument("--threads", type=int, help="run slots; by default, the cores")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--loop", choices=harness.LOOPS, help="only this event loop")
    parser.add_argument("--plot", type=Path, default=Path("build/stress.png"))
    options = parser.parse_args(argv)
    if options.operations < QUICK or options.callers < 1:
        parser.error(f"a run needs at least {QUICK} operations and one caller")
    faulthandler.enable()
    runs = {}
    with tempfile.TemporaryDirectory() as folder:
        pantry = Pantry(folder)
        for loop in [options.loop] if options.loop else harness.LOOPS:
            runs[loop] = run = Stress(pantry, options.seed, options.operations, options.callers)
            harness.run(loop, run.perform, options.threads)
            report(run)
    plot(runs, options.plot)
    if any(run.faults for run in runs.values()):
        return f"the stress run with seed {options.seed} found faults"


def deck(seed, size, mix):
    """Each operation's kind, and the seed of its details."""
    random, kinds = Random(seed), []
    for kind, (share, fewest) in mix.items():
        kinds += [kind] * max(share * size // 1_000_000, fewest)
    kinds += ["run"] * (size - len(kinds))
    random.shuffle(kinds)
    return ((kind, random.getrandbits(32)) for kind in kinds)


class Stress:
    """One run on one loop, and what came of it."""

    def __init__(self, pantry, seed, size, callers=64, mix=MIX):
        self.faults = []
        self.outcomes = defaultdict(Counter)
        self.latencies = defaultdict(lambda: array("f"))
        self.ends = array("f")
        """When each operation ended, in seconds from the start."""
        self.order = Order(self.fault)
        self.kernel_answers = 0
        self._pantry, self._seed, self._callers = pantry, seed, callers
        self._deck = deck(seed, size, mix)

    def fault(self, kind, detail):
        self.faults.append((kind, str(detail)))

    async def perform(self, threads=None):
        async def left_in_runtime():
            return await held_by(runtime) | {"streams": self.order.unfinished()}

        async def left_in_process():
            return {kind: now - before[kind] for kind, now in held_by_process().items()}

        await _wake_the_loop()
        gc.collect()  # An asyncio task that earlier code dropped logs an error as it goes.
        before = held_by_process()
        with (
            logged_errors(self.fault),
            patch.dict(os.environ, OPSTAGE_CACHE=str(self._pantry.cache)),
        ):
            async with (
                opstage.open_runtime(
                    threads=threads, shutdown_timeout=PATIENCE, weight_limit=WEIGHT_LIMIT
                ) as runtime,
                anyio.create_task_group() as tasks,
                runtime.events() as events,
            ):
                tasks.start_soon(self.order.follow, events)
                async with endpoint(runtime) as post:
                    await self._mix(WithSequences(runtime, self._pantry, post, self.order))
                await drains(left_in_runtime, self.fault, LINGER)
            await drains(left_in_process, self.fault, LINGER)

    async def _mix(self, operations):
        await self._caller(operations, [("begin", self._seed)], time.perf_counter())
        start = time.perf_counter()
        async with anyio.create_task_group() as callers:
            for _ in range(self._callers):
                callers.start_soon(self._caller, operations, self._deck, start)
        if not self.faults and next(self._deck, None):
            self.fault("trouble", "every caller ended before the last operation")
        await self._caller(operations, [("end", self._seed)], start)
        self.kernel_answers = operations.kernel_answers
        if (deaths := self.order.seen[opstage.events.WorkerDied]) > operations.deaths:
            self.fault("trouble", f"{deaths} workers died, and we ended {operations.deaths}")

    async def _caller(self, operations, deck, start):
        """One deadline, moved now and then, costs far less than one for each operation."""
        random, moved = Random(), -math.inf
        with anyio.CancelScope() as scope:
            for kind, seed in deck:
                random.seed(seed)
                if (began := time.perf_counter()) > moved + PATIENCE / 100:
                    scope.deadline, moved = anyio.current_time() + PATIENCE, began
                outcome = await self._attempt(getattr(operations, kind), random)
                if deck is self._deck:
                    self.outcomes[kind][outcome] += 1
                    self.latencies[kind].append((ended := time.perf_counter()) - began)
                    self.ends.append(ended - start)
                if len(self.faults) >= MAX_FAULTS:
                    break
        if scope.cancelled_caught:
            self.fault("hang", f"{kind} did not end in {PATIENCE:g} s")

    async def _attempt(self, operation, random):
        try:
            return await operation(random)
        except WrongAnswerError as error:
            self.fault("wrong answer", f"{operation.__name__}: {error}")
        except Exception:
            self.fault("unexpected error", traceback.format_exc())
        return "FAULT"


async def _wake_the_loop():
    """uvloop opens a spare descriptor for its first server, and keeps it."""
    async with opstage.open_runtime(threads=1) as runtime, endpoint(runtime) as post:
        await post("/v2/repository/index", {})


def report(run):
    count, seconds = len(run.ends), max(run.ends, default=math.nan)
    rows = [
        (
            kind,
            f"{len(times):,}",
            *(harness.duration(harness.percentile(times, p)) for p in (50, 99, 99.9, 100)),
            ", ".join(f"{n:,} {outcome}" for outcome, n in run.outcomes[kind].most_common()),
        )
        for kind, times in sorted(run.latencies.items(), key=lambda item: -len(item[1]))
    ]
    title = f"{count:,} operations in {seconds:.1f} s: {count / seconds:,.0f} a second"
    harness.print_table(title, ("", "count", "p50", "p99", "p99.9", "longest", "outcomes"), rows)
    seen, events = run.order.seen, opstage.events
    print(
        f"{seen[events.ModelUnloaded]:,} shutdowns, {seen[events.StreamCreated]:,} streams, "
        f"{seen[events.LibraryLoaded]:,} library loads, {seen[events.WorkerDied]:,} worker deaths, "
        f"{seen[events.ModelSlept]:,} sleeps, "
        f"{run.kernel_answers:,} answers by a static kernel"
    )
    for kind, detail in run.faults[:MAX_FAULTS]:
        print(f"FAULT, {kind}: {detail}")
    print(f"{len(run.faults)} faults\n" if run.faults else "No wrong answer, hang or leak\n")


def plot(runs, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4), layout="constrained")
    rate, tail = figure.subplots(1, 2)
    shares = np.geomspace(0.5, 1e-4, 200)
    for loop, run in runs.items():
        if not run.latencies.get("run"):
            continue
        counts, edges = np.histogram(run.ends, bins=40)
        rate.stairs(counts / np.diff(edges), edges, baseline=None, label=loop, linewidth=1.5)
        tail.loglog(1 / shares, np.quantile(run.latencies["run"], 1 - shares) * 1e3, label=loop)
    rate.set(title="Throughput", xlabel="seconds", ylabel="operations a second", ylim=(0, None))
    tail.set(title="Latency of plain runs", xlabel="percentile", ylabel="ms")
    tail.set_xticks([2, 10, 100, 1000, 10_000], ["50", "90", "99", "99.9", "99.99"])
    tail.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)
    print(f"The plot is in {path}")
