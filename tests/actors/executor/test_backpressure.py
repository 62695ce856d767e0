import anyio
import numpy as np
import pytest

import opstage
from tests.crowd import ROWS, Spy, batching, open_crowd, queued, row, together, value_of
from tests.support import model_of

pytestmark = pytest.mark.usefixtures("past_trial")

every_way = pytest.mark.parametrize(
    "batched", [None, batching(1), batching(32)], ids=["plain", "batches of 1", "batches of 32"]
)


async def blocked(runtime, crowd, spy, **options):
    """A model with one request in its op."""
    model = await runtime.load(ROWS, ops=[spy.op], **options)
    call = await crowd.start(model.run, row(0))
    await spy.entered()
    return model, call


@every_way
async def test_of_five_that_will_not_wait_for_two_places_three_are_refused(batched):
    spy = Spy(held=True)
    async with opstage.open_runtime(threads=1) as runtime, open_crowd(spy) as crowd:
        model, _ = await blocked(runtime, crowd, spy, max_queue=2, batching=batched)
        calls = [await crowd.start(model.run, row(n), wait=False) for n in range(1, 6)]
        stats = await model.stats()
    assert [value_of(call.outcome) for call in calls[:2]] == [1, 2]
    for call in calls[2:]:
        assert isinstance(call.outcome, opstage.OverloadedError)
        assert "max_queue" in str(call.outcome)
    assert (stats.rejected, stats.queue_depth, spy.values) == (3, 2, [0, 1, 2])


@every_way
async def test_callers_wait_for_room_in_order_and_may_give_up(batched):
    spy = Spy(held=True)
    async with opstage.open_runtime(threads=1) as runtime:
        async with open_crowd(spy) as crowd:
            model, _ = await blocked(runtime, crowd, spy, max_queue=2, batching=batched)
            calls = [await crowd.start(model.run, row(n)) for n in range(1, 8)]
            await calls[4].cancel()
            await calls[0].cancel()
            with pytest.raises(opstage.OverloadedError):
                await model.run(row(9), wait=False)
        assert spy.values == [0, 2, 3, 4, 6, 7]
        assert (await model.stats()).cancelled == 2
        assert value_of(await model.run(row(9), wait=False)) == 9


@pytest.mark.trio_only
async def test_the_queue_is_finite_by_default():
    spy = Spy(held=True)
    async with opstage.open_runtime(threads=1) as runtime, open_crowd(spy) as crowd:
        model, _ = await blocked(runtime, crowd, spy, batching=batching())
        crowd.start_soon(together, model, [row(1)] * 1024)
        await queued(model, 1024)
        with pytest.raises(opstage.OverloadedError):
            await model.run(row(2), wait=False)


@every_way
async def test_unloading_finishes_what_was_admitted_and_refuses_the_rest(batched):
    spy = Spy(held=True)
    async with opstage.open_runtime(threads=1) as runtime, open_crowd(spy) as crowd:
        model, running = await blocked(runtime, crowd, spy, max_queue=1, batching=batched)
        admitted, waiting = [await crowd.start(model.run, row(n)) for n in (1, 2)]
        unloading = await crowd.start(model.unload)
        assert isinstance(await waiting.wait(), opstage.ClosedError)
        with pytest.raises(opstage.ClosedError, match="unloaded"):
            await model.run(row(3))
        assert not unloading.ended.is_set()
    assert (value_of(running.outcome), value_of(admitted.outcome)) == (0, 1)
    assert unloading.outcome is None


@pytest.mark.parametrize(
    "options",
    [{}, {"batching": batching()}, {"isolate": True}],
    ids=["plain", "batched", "isolated"],
)
async def test_a_request_keeps_its_inputs_though_it_waits_and_the_caller_refills_the_dict(options):
    negate = model_of("g (float[n, 1] x) => (float[n, 1] y) { y = Neg(x) }")
    inputs, answers = {}, {}

    async def ask(n):
        inputs.update(row(n))
        answers[n] = value_of(await model.run(inputs))

    async with opstage.open_runtime(threads=1) as runtime:
        model = await runtime.load(negate, max_queue=1, **options)
        async with anyio.create_task_group() as group:
            for n in range(200):
                group.start_soon(ask, n)
    assert answers == {n: -n for n in range(200)}


async def test_a_request_keeps_its_targets_though_the_caller_refills_the_dict_as_the_model_wakes():
    negate = model_of("g (float[n, 1] x) => (float[n, 1] y) { y = Neg(x) }")
    into, targets = {}, np.ones((3, 1, 1), np.float32)

    async def ask(n):
        into["y"] = targets[n]
        await model.run(row(n), into=into)

    async with opstage.open_runtime() as runtime:
        model = await runtime.load(negate, lazy=True)
        async with anyio.create_task_group() as group:
            for n in range(3):
                group.start_soon(ask, n)
    assert targets.ravel().tolist() == [0, -1, -2]
