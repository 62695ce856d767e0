import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import anyio
import numpy as np
import pytest

import opstage
from tests.crowd import ROWS, Spy, batching, open_crowd, queued, row, together, value_of
from tests.support import NEG, X, build, model_of, one_op, until

pytestmark = pytest.mark.usefixtures("past_trial")

NEGATE = model_of("g (float[n, 1] x) => (float[n, 1] y) { y = Neg(x) }")
both_ways = pytest.mark.parametrize("batched", [None, batching(2)], ids=["plain", "batched"])


async def test_a_lone_run_gets_every_thread():
    barrier = threading.Barrier(3, timeout=20)

    @opstage.op("demo", "Meet", "float32 -> float32")
    class Meet:
        def execute(self, ctx):
            y = ctx.output(0, [3])
            ctx.parallel_for(3, lambda index: y.put(index, barrier.wait()))

    async with opstage.open_runtime(threads=3) as runtime:
        model = await runtime.load(one_op("Meet"), ops=[Meet])
        assert sorted((await model.run({"x": X}))["y"]) == [0, 1, 2]


async def test_the_parts_of_a_split_request_go_side_by_side_on_a_thread_each():
    threads = []

    @opstage.op("demo", "Spy", "float32 -> float32", thread_safe=True, row_wise=True)
    class Spread:
        def execute(self, ctx):
            x, used = ctx.input(0), set()
            ctx.output(0, x.shape)[...] = x
            both.wait()
            ctx.parallel_for(8, lambda _: (used.add(threading.get_ident()), time.sleep(0.002)))
            threads.append(len(used))

    both = threading.Barrier(2, timeout=20)
    async with opstage.open_runtime(threads=2) as runtime:
        model = await runtime.load(ROWS, ops=[Spread], batching=batching(1))
        await model.run({"x": [[1], [2]]})
    assert threads == [1, 1]


@both_ways
async def test_runs_go_side_by_side_up_to_threads(batched):
    spy = Spy(held=True)
    async with opstage.open_runtime(threads=3) as runtime, open_crowd(spy) as crowd:
        model = await runtime.load(ROWS, ops=[spy.op], batching=batched)
        calls = [crowd.start_soon(model.run, row(n, rows=2)) for n in range(8)]
        await spy.entered(3)
        await queued(model, 5)
    assert [value_of(call.outcome) for call in calls] == list(range(8))
    assert spy.most_inside == 3


async def test_a_stateful_op_is_never_entered_twice_at_once():
    library = build("""
        #include <thread>
        struct Count {
          volatile int calls = 0;
          void execute(opstage::Context& ctx) {
            int before = calls;
            std::this_thread::sleep_for(std::chrono::microseconds(100));
            calls = before + 1;
            ctx.output<float>(0, ctx.input<float>(0).shape())[0] = before;
          }
        };
        OPSTAGE_OP(Count, "demo", "Count", "float32 -> float32");""")
    async with opstage.open_runtime(threads=4) as runtime:
        model = await runtime.load(one_op("Count"), ops=[library])
        answers = await together(model, [row(0)] * 200)
    assert sorted(map(value_of, answers)) == list(range(200))


async def test_threads_follow_the_affinity_mask():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        async with opstage.open_runtime() as runtime:
            model = await runtime.load(NEG)
            assert runtime.threads == 1
            assert (await model.run({"x": X}))["y"].tolist() == (-X).tolist()
    finally:
        os.sched_setaffinity(0, allowed)


@both_ways
async def test_a_thousand_calls_on_one_thread_are_all_right(batched):
    async with opstage.open_runtime(threads=1) as runtime:
        model = await runtime.load(NEGATE, batching=batched, max_queue=100)
        answers = await together(model, map(row, range(1000)))
    assert [-value_of(answer) for answer in answers] == list(range(1000))


@both_ways
async def test_a_flooded_model_does_not_starve_a_quiet_one(batched):
    spy = Spy(held=True)
    async with opstage.open_runtime(threads=1) as runtime, open_crowd(spy) as crowd:
        flooded, quiet = [await runtime.load(ROWS, ops=[spy.op], batching=batched) for _ in "ab"]
        for _ in range(100):
            crowd.start_soon(flooded.run, row(1, rows=2))
        await spy.entered()
        call = await crowd.start(quiet.run, row(2))
        await anyio.sleep(0.001)
        for _ in range(3):
            spy.permit()
        assert value_of(await call.wait()) == 2


async def leave_500_models_idle():
    def threads():
        return len(os.listdir("/proc/self/task"))

    async with opstage.open_runtime(threads=2) as runtime:
        before = threads()
        for n in range(500):
            model = await runtime.load(NEGATE, batching=batching() if n % 2 else None)
            assert np.all((await model.run(row(n)))["y"] == -n)
        await anyio.sleep(0.2)
        await until(lambda: threads() <= before + 4)
        start = time.process_time()
        await anyio.sleep(1)
        assert (used := time.process_time() - start) < 0.01, used


@pytest.mark.slow
@pytest.mark.trio_only
def test_500_idle_models_hold_no_threads_and_use_no_cpu():
    """In a process of its own, where no thread that another test left can count."""
    code = "import trio, tests.schedule.test_cores as t; trio.run(t.leave_500_models_idle)"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)
