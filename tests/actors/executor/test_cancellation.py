import asyncio
import gc
import weakref

import anyio
import numpy as np
import pytest

import opstage
from tests.crowd import ROWS, Spy, batching, open_crowd, queued, row, value_of
from tests.support import model_of, until

pytestmark = pytest.mark.usefixtures("past_trial")

both_ways = pytest.mark.parametrize("batched", [None, batching(2)], ids=["plain", "batched"])


async def cancelled_by(timeout, batched):
    """One request runs and one is queued when `timeout(call)` gives up on each."""
    spy = Spy(held=True)
    async with opstage.open_runtime(threads=1) as runtime, open_crowd(spy):
        model = await runtime.load(ROWS, ops=[spy.op], batching=batched)
        await timeout(model.run(row(1)), spy.entered)
        await timeout(model.run(row(2)), lambda: queued(model, 1))
        assert spy.inside == 1
        spy.release()
        assert value_of(await model.run(row(3))) == 3
        assert (spy.values, spy.cancelled) == ([1, 3], 1)
        assert (await model.stats()).cancelled == 2


async def anyio_scope(call, ready):
    async def wait():
        await call

    async with anyio.create_task_group() as group:
        group.start_soon(wait)
        await ready()
        group.cancel_scope.cancel()


async def trio_deadline(call, ready):
    import trio

    async def expire():
        await ready()
        scope.deadline = trio.current_time()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(expire)
        with trio.CancelScope() as scope:
            await call
    assert scope.cancelled_caught


async def task_cancel(call, ready):
    task = asyncio.create_task(call)
    await ready()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def asyncio_timeout(call, ready):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(None) as timeout:
            task = asyncio.create_task(ready())
            task.add_done_callback(lambda _: timeout.reschedule(0))
            await call


@both_ways
async def test_an_anyio_scope_returns_at_once_and_queued_work_never_runs(batched):
    await cancelled_by(anyio_scope, batched)


@both_ways
@pytest.mark.trio_only
async def test_so_does_a_trio_deadline(batched):
    await cancelled_by(trio_deadline, batched)


@both_ways
@pytest.mark.parametrize("uvloop", [False, True])
@pytest.mark.parametrize("timeout", [task_cancel, asyncio_timeout])
def test_so_do_the_ways_of_asyncio(timeout, batched, uvloop):
    anyio.run(cancelled_by, timeout, batched, backend_options={"use_uvloop": uvloop})


async def test_a_call_in_a_cancelled_scope_runs_nothing():
    spy = Spy()
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(ROWS, ops=[spy.op])
        with anyio.CancelScope() as scope:
            scope.cancel()
            await model.run(row(1))
    assert scope.cancelled_caught and not spy.seen


@both_ways
async def test_running_work_stops_at_the_next_node(batched):
    source = model_of("g (float[n, 1] x) => (float[n, 1] y) { t = demo.Spy(x) y = demo.Spy(t) }")
    spy = Spy(held=True)
    async with opstage.open_runtime(threads=1) as runtime, open_crowd(spy) as crowd:
        model = await runtime.load(source, ops=[spy.op], batching=batched)
        call = await crowd.start(model.run, row(1))
        await spy.entered()
        await call.cancel()
        spy.release()
        await model.run(row(2))
    assert spy.values == [1, 2, 2]


@pytest.mark.parametrize("leaving", [1, 2])
async def test_an_op_that_polls_is_stopped_only_when_no_batch_mate_wants_the_run(leaving):
    spy = Spy(held=True, polls=True)
    async with opstage.open_runtime(threads=1) as runtime, open_crowd(spy) as crowd:
        model = await runtime.load(ROWS, ops=[spy.op], batching=batching())
        calls = [crowd.start_soon(model.run, row(n)) for n in (1, 2)]
        await spy.entered()
        for call in calls[:leaving]:
            await call.cancel()
        if leaving == 2:
            await until(lambda: spy.cancelled)
    assert (spy.shapes, spy.cancelled) == ([(2, 1)], leaving - 1)
    assert [value_of(call.outcome) for call in calls[leaving:]] == [2][leaving - 1 :]


async def test_a_request_leaves_a_batch_that_has_formed_but_not_begun():
    spy = Spy(held=True)
    async with opstage.open_runtime(threads=1) as runtime, open_crowd(spy) as crowd:
        model = await runtime.load(ROWS, ops=[spy.op], batching=batching(3))
        await crowd.start(model.run, row(0))
        await spy.entered()
        calls = [await crowd.start(model.run, row(n)) for n in range(1, 6)]
        await anyio.sleep(0.001)
        await calls.pop(1).cancel()
        assert (await model.stats()).queue_depth == 4
    assert spy.values == [0, 1, 3, 4, 5]
    assert [value_of(call.outcome) for call in calls] == [1, 3, 4, 5]


async def test_the_rest_of_a_split_request_never_runs():
    spy = Spy(held=True)
    async with opstage.open_runtime(threads=1) as runtime, open_crowd(spy) as crowd:
        model = await runtime.load(ROWS, ops=[spy.op], batching=batching(4))
        call = await crowd.start(model.run, row(1, rows=100))
        await spy.entered()
        await call.cancel()
    assert (spy.shapes, spy.cancelled) == ([(4, 1)], 1)


@both_ways
async def test_arrays_stay_alive_until_cancelled_work_has_ended(batched):
    spy = Spy(held=True)
    async with opstage.open_runtime(threads=1) as runtime, open_crowd(spy):
        model = await runtime.load(ROWS, ops=[spy.op], batching=batched)
        x, y = np.ones((1, 1), np.float32), np.zeros((1, 1), np.float32)
        arrays = weakref.ref(x), weakref.ref(y)
        call = model.run({"x": x}, into={"y": y})
        del x, y
        await anyio_scope(call, spy.entered)
        del call
        gc.collect()
        assert all(array() is not None for array in arrays)
        spy.release()
        await model.run(row(2))
        gc.collect()
        assert all(array() is None for array in arrays)
