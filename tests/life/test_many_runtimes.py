"""Runtimes beside each other, one after another, and used from where they do not belong."""

import contextvars
import gc
import os
import threading
from functools import partial

import anyio
import numpy as np
import pytest

import opstage
from tests.device import scripts as s
from tests.support import NEG, X, model_of, until

LOOPS = {
    "asyncio": {},
    "uvloop": {"backend_options": {"use_uvloop": True}},
    "trio": {"backend": "trio"},
}
SQUARE = model_of("g (float[n, n] x) => (float[n, n] y) { y = MatMul(x, x) }")


async def on_another_loop(loop, function):
    return await anyio.to_thread.run_sync(partial(_run_in_fresh_context, loop, function))


def _run_in_fresh_context(loop, function):
    return contextvars.Context().run(anyio.run, function, **LOOPS[loop])


async def exercise(runtime):
    """Use ONNX Runtime's threads, a library, and streams."""
    square, script = await runtime.load(SQUARE), await s.load(runtime)
    assert ((await square.run({"x": np.ones((128, 128), np.float32)}))["y"] == 128).all()
    cells = await s.play(script, s.launch("a", s.stream_id("a")), s.parallel(4), s.background("b"))
    assert cells[0] != 0
    return square, script


@pytest.mark.parametrize("loop", LOOPS)
async def test_another_loop_gets_a_clear_error_and_changes_nothing(loop):
    async def trespass():
        for call in (
            lambda: model.run({"x": X}),
            lambda: model.swap(NEG),
            lambda: model.pin().__aenter__(),
            lambda: runtime.load(NEG),
            lambda: runtime.events().__aenter__(),
            *(model.unload, model.stats, model.memory_stats, runtime.libraries),
            *(runtime.memory_stats, runtime.empty_cache, runtime.reset_peak_memory_stats),
        ):
            with pytest.raises(opstage.ClosedError, match="another event loop"):
                await call()

    async with opstage.open_runtime() as runtime:
        model = await runtime.load(NEG)
        await on_another_loop(loop, trespass)
        assert ((await model.run({"x": X}))["y"][1], list(runtime)) == (-1, [model.name])


async def test_a_closed_runtime_says_so():
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(NEG)
    for call in partial(model.run, {"x": X}), partial(runtime.load, NEG), runtime.memory_stats:
        with pytest.raises(opstage.ClosedError, match="closed"):
            await call()


@pytest.mark.parametrize("threads", [(2, 2), (1, 3), (3, 1)], ids=str)
async def test_a_runtime_carries_on_after_the_one_that_opened_before_it_has_closed(threads):
    opened, close = anyio.Event(), anyio.Event()

    async def first():
        async with opstage.open_runtime(threads=threads[0]) as runtime:
            await exercise(runtime)
            opened.set()
            await close.wait()
        opened.set()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(first)
        await opened.wait()
        opened = anyio.Event()
        async with opstage.open_runtime(threads=threads[1]) as runtime:
            square, script = await exercise(runtime)
            close.set()
            await opened.wait()
            assert (await square.run({"x": np.ones((128, 128), np.float32)}))["y"][0, 0] == 128
            assert (await s.play(script, s.stream_id("a")))[0] != 0
            await exercise(runtime)
            assert [library.leases for library in await runtime.libraries()] == [2]


async def test_runtimes_on_three_threads_run_at_the_same_time():
    met = s.Flag()

    async def meet():
        for round in 1, 2:
            async with opstage.open_runtime(threads=2) as runtime:
                _, script = await exercise(runtime)
                await s.play(script, s.signal(met), s.hold(met, round * len(LOOPS)))

    async with anyio.create_task_group() as tasks:
        for loop in LOOPS:
            tasks.start_soon(on_another_loop, loop, meet)
    assert met.value == 6


async def test_runtimes_one_after_another_leave_no_thread_or_descriptor():
    def held():
        return {*os.listdir("/proc/self/task")}, len(os.listdir("/proc/self/fd"))

    def all_gone():
        now = held()
        return now[0] <= threads and now[1] <= descriptors

    async def cycle():
        async with opstage.open_runtime(threads=3) as runtime:
            kept.append((runtime, *await exercise(runtime)))

    kept = []
    await cycle()
    await until(lambda: not any(thread.name == "opstage" for thread in threading.enumerate()))
    gc.collect()
    threads, descriptors = held()
    for _ in range(5):
        await cycle()
    # A thread that has handed over its result takes a moment to end; an idle one would take longer.
    # The second is counted in looks, so that a stall of the machine does not use it up.
    looks = iter(range(500))
    await until(lambda: all_gone() or next(looks, None) is None)
    assert all_gone()
