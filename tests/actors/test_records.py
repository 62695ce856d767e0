"""The record of each request's end."""

import time

import anyio
import numpy as np
import pytest

import opstage
from opstage.actors import events
from opstage.testing import FakeModel
from tests.support import NEG, Gate, X, model_of, until

PICK = model_of("""pick (float[n] x, int64[1] at) => (float[n] y, float[1] z) {
    y = Neg(x)
    z = Gather(x, at)
}""")


@pytest.mark.trio_only
@pytest.mark.parametrize("options", [{}, {"lazy": True}, {"isolate": True}], ids=str)
async def test_each_request_and_step_has_one_record(options):
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(PICK, name="pick", state=opstage.State({"y": "x"}), **options)
        async with runtime.requests() as requests:
            await model.run({"x": X, "at": [1]})
            with pytest.raises(opstage.RunError) as failure:
                await model.run({"x": X, "at": np.array([9])})
            with pytest.raises(opstage.InvalidInputError):
                await model.run({})
            async with model.sequence({"x": X}) as sequence:
                await sequence.run({"at": np.array([0])})
            await anyio.to_thread.run_sync(model.as_session().run, None, {"x": X, "at": [1]})
        await model.run({"x": X, "at": [1]})
        records = [record async for record in requests]
    outcomes = [record.outcome for record in records]
    assert outcomes == ["completed", "failed", "rejected", "completed", "completed"]
    rejected = records.pop(2)
    assert (rejected.queue_time, rejected.run_time, rejected.batch_size) == (None, None, None)
    assert [record.error for record in records] == [None, str(failure.value), None, None]
    for record in records:
        assert (record.model, record.version, record.batch_size) == ("pick", 1, 1)
        assert 0 < record.queue_time < record.queue_time + record.run_time < record.total_time


async def test_time_is_split_where_the_run_begins_even_for_a_cancelled_request():
    async with opstage.open_runtime() as runtime, runtime.requests() as requests:
        model = await runtime.load((gate := Gate()).model, ops=[gate.op], max_concurrency=1)
        async with anyio.create_task_group() as patient:
            async with anyio.create_task_group() as impatient:
                impatient.start_soon(model.run, {"x": X})
                await until(lambda: gate.entered)
                impatient.start_soon(model.run, {"x": X})
                patient.start_soon(model.run, {"x": X})
                await anyio.wait_all_tasks_blocked()
                began = time.monotonic()
                await anyio.sleep(0.01)
                held = time.monotonic() - began
                impatient.cancel_scope.cancel()
            gate.open()
    *cancelled, answered = [record async for record in requests]
    queued, running = sorted(cancelled, key=lambda record: record.run_time or 0)
    assert [r.outcome for r in (queued, running, answered)] == [*["cancelled"] * 2, "completed"]
    assert queued.run_time is None
    assert min(queued.total_time, running.run_time, answered.queue_time) > held


@pytest.mark.parametrize("checked", [False, True], ids=["joined", "checked by the trial"])
async def test_a_record_has_the_rows_of_its_batch(checked):
    fake = FakeModel(abs, inputs={"x": "float32[n]"}, outputs={"y": "float32[n]"}, row_wise=True)
    async with opstage.open_runtime(threads=1) as runtime:
        model = await runtime.load(NEG, batching=opstage.Batching())
        if checked:
            await fake.swap(model, warmup={"x": X})
            assert (await model.stats()).batching.state == "passed"
        runtime._services.device._scheduler.pause()
        async with runtime.requests() as requests, anyio.create_task_group() as group:
            for _ in range(3):
                group.start_soon(model.run, {"x": X})
            await anyio.wait_all_tasks_blocked()
            runtime._services.device._scheduler.resume()
        assert [record.batch_size async for record in requests] == [12] * 3


async def test_a_reader_that_falls_behind_or_raises_harms_no_request(monkeypatch):
    monkeypatch.setattr(events, "MAX_UNREAD", 2)
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(NEG)
        async with runtime.requests() as idle:
            with pytest.raises(ZeroDivisionError):
                async with runtime.requests() as raising:
                    await model.run({"x": X})
                    _ = (await anext(raising)).version / 0
            for _ in range(4):
                assert (await model.run({"x": X}))["y"][1] == -1
        assert (len([record async for record in idle]), idle.dropped) == (2, 3)


async def test_a_reader_ends_with_the_runtime():
    async def read(task_status):
        async with runtime.requests() as requests:
            task_status.started()
            seen.extend([record.outcome async for record in requests])

    seen = []
    async with anyio.create_task_group() as group, opstage.open_runtime() as runtime:
        await group.start(read)
        await (await runtime.load(NEG)).run({"x": X})
    assert seen == ["completed"]
