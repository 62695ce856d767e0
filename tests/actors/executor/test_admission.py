"""Whatever a caller sends is that caller's trouble, and holds up nobody else."""

import asyncio
import threading
from collections.abc import Mapping

import numpy as np
import pytest

import opstage
from opstage.actors.base.actor import MAX_RESTARTS
from opstage.events import ActorFailed
from tests.crowd import ROWS, Spy, batching, open_crowd, queued, row, value_of
from tests.support import model_of, until

NEGATE = model_of("g (float[n, m] x) => (float[n, m] y) { y = Neg(x) }")
every_way = pytest.mark.parametrize(
    "options",
    [{}, {"batching": batching()}, pytest.param({"isolate": True}, marks=pytest.mark.trio_only)],
    ids=["plain", "batched", "isolated"],
)


class Shut(Mapping):
    def __init__(self, error):
        self.error = error

    def __getitem__(self, name):
        raise self.error

    def __iter__(self):
        return iter(["x"])

    def __len__(self):
        return 1


class Large:
    """An array-like that says that it is large, and is read only when the test allows."""

    shape = 1 << 20, 1

    def __init__(self, value):
        self.value, self.readers, self.go = value, [], threading.Event()

    def __array__(self, *_, **__):
        self.readers.append(threading.get_ident())
        assert self.go.wait(20)
        return row(self.value)["x"]


@every_way
async def test_inputs_that_raise_as_they_are_read_fail_alone(options):
    bad = [
        (Shut(ZeroDivisionError()), opstage.InvalidInputError),
        (Shut(MemoryError()), opstage.OutOfMemoryError),
        ({"x": [range(1 << 70)]}, opstage.InvalidInputError),
        ({"x": np.broadcast_to(np.float32(0), (1 << 28, 1 << 28))}, opstage.OutOfMemoryError),
    ]
    async with opstage.open_runtime() as runtime, runtime.events() as events:
        model = await runtime.load(NEGATE, **options)
        for inputs, error in bad * (MAX_RESTARTS + 1):
            with pytest.raises(error):
                await model.run(inputs)
        assert value_of(await model.run(row(1))) == -1
    assert [event async for event in events if isinstance(event, ActorFailed)] == []


@every_way
async def test_a_large_input_is_converted_off_the_loop_while_others_are_answered(options):
    kept, dropped = Large(7), Large(8)
    async with opstage.open_runtime() as runtime, open_crowd() as crowd:
        model = await runtime.load(NEGATE, **options)
        calls = [await crowd.start(model.run, {"x": x}) for x in (kept, dropped)]
        await until(lambda: kept.readers and dropped.readers)
        assert value_of(await model.run(row(1))) == -1
        await calls[1].cancel()
        stats = await model.stats()
        unloading = await crowd.start(model.unload)
        kept.go.set(), dropped.go.set()
    assert (value_of(calls[0].outcome), calls[1].outcome, unloading.outcome) == (-7, None, None)
    assert (stats.completed, stats.cancelled, stats.queue_depth) == (1, 1, 1)
    assert threading.get_ident() not in kept.readers


async def test_large_inputs_count_against_max_queue_before_they_are_converted():
    large = Large(1)
    async with opstage.open_runtime() as runtime, open_crowd() as crowd:
        model = await runtime.load(NEGATE, max_queue=3)
        calls = [await crowd.start(model.run, {"x": large}, wait=False) for _ in range(4)]
        await queued(model, 3)
        large.go.set()
    assert isinstance(calls.pop().outcome, opstage.OverloadedError)
    assert [value_of(call.outcome) for call in calls] == [-1] * 3


@pytest.mark.parametrize("batched", [None, batching(1 << 14)], ids=["plain", "batched"])
async def test_many_strings_come_back_whole(batched):
    words = [f"wörd {n}" for n in range(40_000)]
    async with opstage.open_runtime() as runtime:
        echo = model_of("g (string[n] x) => (string[n] y) { y = Identity(x) }")
        model = await runtime.load(echo, batching=batched)
        assert (await model.run({"x": words}))["y"].tolist() == words


async def test_a_request_with_no_values_is_one_run_however_many_rows_it_has():
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(NEGATE, batching=batching())
        assert (await model.run({"x": np.empty((1 << 40, 0), "f")}))["y"].shape == (1 << 40, 0)
        assert (await model.stats()).batch_sizes == {1 << 40: 1}


@pytest.mark.trio_only
def test_answers_are_checked_under_plain_asyncio_where_callbacks_have_no_task():
    async def main():
        async with opstage.open_runtime(threads=1) as runtime:
            warmup = {"x": [[1], [2], [3], [4]]}
            model = await runtime.load(ROWS, ops=[spy.op], batching=batching(), warmup=warmup)
            spy.seen.clear()
            return await asyncio.gather(*(model.run(row(n)) for n in (5, 6)))

    spy = Spy()
    assert [*map(value_of, asyncio.run(main()))] == [5, 6]
    assert spy.shapes == [(2, 1), (1, 1), (1, 1)]
