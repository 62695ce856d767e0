"""Under a weight limit, lazy models take turns in memory."""

import anyio
import pytest

import opstage
from opstage import events
from opstage.actors.sleep import room
from tests.actors.sleep.tenants import MATRIX, Valve, answers, room_for, tenant
from tests.crowd import queued
from tests.support import until


async def load_tenants(runtime, count):
    return [await runtime.load(tenant(n), name=f"t{n}", lazy=True) for n in range(count)]


def resident(models):
    return [number for number, model in enumerate(models) if model.resident]


async def test_the_least_recently_used_sleeps_in_the_usual_order():
    async with opstage.open_runtime(threads=1, weight_limit=room_for(2)) as runtime:
        models = await load_tenants(runtime, 3)
        for number in 0, 1, 0:
            await answers(models[number], number)
        async with runtime.events() as reader:
            await answers(models[2], 2)
        assert resident(models) == [0, 2]
        assert runtime.resident_bytes // MATRIX == 2
        seen = [(type(e), e.model) async for e in reader if not isinstance(e, events.StreamCreated)]
        assert seen == [
            (events.StreamSynchronized, "t1"),
            (events.StreamDestroyed, "t1"),
            (events.MemoryReleased, "t1"),
            (events.ModelSlept, "t1"),
            (events.ModelWoke, "t2"),
        ]
        assert (await answers(models[1], 1)).version == 1
        stats = await models[1].stats()
        assert (stats.completed, stats.sleeps, stats.wake_latency.count) == (2, 1, 2)
        assert resident(models) == [1, 2]


async def test_shared_bytes_count_once():
    async with opstage.open_runtime(weight_limit=room_for(6)) as runtime:
        models = [await runtime.load(tenant(10, 11, 12, n), lazy=True) for n in range(3)]
        for number, model in enumerate(models):
            await answers(model, 10, 11, 12, number)
        assert (resident(models), runtime.resident_bytes // MATRIX) == ([0, 1, 2], 6)


@pytest.mark.parametrize("lazy", [True, False])
async def test_a_model_that_can_never_fit_is_refused_at_load(lazy):
    async with opstage.open_runtime(weight_limit=room_for(2)) as runtime:
        with pytest.raises(opstage.LoadError, match=r"weights take 3,14\d,\d+ bytes"):
            await runtime.load(tenant(1, 2, 3), lazy=lazy)
        fixed = await runtime.load(tenant(1, 2), name="fixed")
        with pytest.raises(opstage.LoadError, match=r"never sleep \(model 'fixed'\)"):
            await runtime.load(tenant(3), lazy=lazy)
        assert [*runtime] == ["fixed"]
        await fixed.swap(tenant(4, 5), lazy=lazy)
        await answers(fixed, 4, 5)


async def test_a_model_that_is_not_lazy_takes_room_from_lazy_ones_and_keeps_it():
    async with opstage.open_runtime(weight_limit=room_for(1)) as runtime:
        (lazy,) = await load_tenants(runtime, 1)
        await answers(lazy, 0)
        fixed = await runtime.load(tenant(1))
        with pytest.raises(opstage.OverloadedError, match="never sleep"):
            await answers(lazy, 0)
        assert resident([lazy, fixed]) == [1]
        await fixed.unload()
        await answers(lazy, 0)


async def test_a_running_model_stays_until_its_run_ends(monkeypatch):
    monkeypatch.setattr(room, "PATIENCE", 0.0)
    valve = Valve()
    async with opstage.open_runtime(weight_limit=room_for(1)) as runtime:
        busy = await runtime.load(tenant(9, op="Valve"), ops=[valve.op], lazy=True)
        (other,) = await load_tenants(runtime, 1)
        valve.runs.clear()
        async with anyio.create_task_group() as group:
            group.start_soon(answers, busy, 9)
            await until(lambda: valve.seen)
            group.start_soon(answers, other, 0)
            await until(lambda: runtime._room._diverted)
            assert resident([busy, other]) == [0]
            valve.runs.set()
        assert resident([busy, other]) == [1]


async def test_models_that_are_never_idle_take_turns(monkeypatch):
    async def call(number):
        while min(turns) < 3:
            await answers(models[number], number)
            assert runtime.resident_bytes <= room_for(1)
            turns[number] = (await models[number].stats()).wake_latency.count

    monkeypatch.setattr(room, "PATIENCE", 0.01)
    turns = [0, 0, 0]
    async with opstage.open_runtime(weight_limit=room_for(1)) as runtime:
        models = await load_tenants(runtime, 3)
        with anyio.fail_after(30):
            async with anyio.create_task_group() as group:
                for number in [0, 1, 2] * 8:
                    group.start_soon(call, number)


async def test_a_pin_keeps_it_awake_and_others_wait_and_then_hear_why(monkeypatch):
    async with opstage.open_runtime(weight_limit=room_for(1)) as runtime:
        models = await load_tenants(runtime, 2)
        async with anyio.create_task_group() as group, models[0].pin() as pinned:
            with monkeypatch.context() as patch:
                patch.setattr(room, "PIN_PATIENCE", 0.02)
                with pytest.raises(opstage.OverloadedError, match="sequences of model 't0'"):
                    await answers(models[1], 1)
            group.start_soon(answers, models[1], 1)
            await queued(models[1], 1)
            await answers(pinned, 0)
            assert resident(models) == [0]
        assert resident(models) == [1]


async def test_a_small_model_passes_a_large_one_that_a_pin_keeps_out():
    async with opstage.open_runtime(weight_limit=room_for(2)) as runtime:
        models = await load_tenants(runtime, 2)
        large = await runtime.load(tenant(8, 9), lazy=True)
        async with anyio.create_task_group() as group, models[0].pin():
            group.start_soon(answers, large, 8, 9)
            await until(lambda: runtime._room._claims)
            await answers(models[1], 1)
        assert resident([*models, large]) == [2]


@pytest.mark.parametrize("limit", [0, -1, 1.5, "1GB"])
async def test_a_bad_limit_is_named(limit):
    with pytest.raises((TypeError, ValueError), match="weight_limit"):
        async with opstage.open_runtime(weight_limit=limit):
            pass
