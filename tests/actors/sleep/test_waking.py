"""A lazy model holds nothing until a request wakes it, and requests wait for that as for a run."""

import errno
import os
import shutil
from functools import partial
from pathlib import Path

import anyio
import pytest

import opstage
from opstage import events
from tests.actors.sleep.tenants import MATRIX, Valve, X, answers, tenant
from tests.crowd import queued
from tests.support import NEG, one_op, scale_library, until


async def load_valve(runtime, valve, **options):
    """Its waking is held up."""
    model = await runtime.load(one_op("Valve"), ops=[valve.op], lazy=True, **options)
    valve.starts.clear()
    return model, model.inputs[0].name


@pytest.mark.parametrize("cache", ["on", "off"])
async def test_it_sleeps_until_its_first_request_and_needs_neither_file_nor_cache(
    cache, tmp_path, monkeypatch
):
    monkeypatch.setenv("OPSTAGE_CACHE", str(tmp_path / "cache") if cache == "on" else "off")
    (path := tmp_path / "m.onnx").write_bytes(tenant(1))
    async with opstage.open_runtime() as runtime:
        cold, warm = [await runtime.load(path, lazy=True) for _ in range(2)]
        path.unlink()
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        assert (runtime.resident_bytes, (await runtime.memory_stats()).weight_bytes) == (0, 0)
        for model in cold, warm:
            assert (model.resident, model.ready, model.inputs[0].name) == (False, True, "x0")
            assert (await model.memory_stats()).weight_bytes == 0
            await answers(model, 1)
            assert model.resident
        assert runtime.resident_bytes // MATRIX == 1
        await cold.unload()
        assert not cold.resident


async def test_a_load_checks_the_model_its_ops_and_its_warm_up():
    async with opstage.open_runtime() as runtime:
        with pytest.raises(opstage.LoadError):
            await runtime.load(b"no model", lazy=True)
        with pytest.raises(opstage.LoadError, match="demo::Scale"):
            await runtime.load(one_op(), lazy=True)
        with pytest.raises(opstage.LoadError, match="warm-up 0"):
            await runtime.load(NEG, lazy=True, warmup={"z": X})
        with pytest.raises(TypeError, match="lazy must be True or False"):
            await runtime.load(NEG, lazy=1)
        model = await runtime.load(NEG, lazy=True, warmup={"x": X[0]})
        assert ([*runtime], model.resident, runtime.resident_bytes) == ([model.name], False, 0)


async def test_waiting_requests_share_one_waking_and_keep_their_inputs_and_priorities():
    valve, got = Valve(), {}

    async def call(inputs, priority):
        (got[priority],) = (await model.run(inputs, priority=priority)).values()

    async with opstage.open_runtime(threads=1) as runtime, anyio.create_task_group() as group:
        model, name = await load_valve(runtime, valve)
        other, inputs = await runtime.load(NEG), {name: [0.0]}
        for depth, priority in enumerate(("low", "normal", "high"), 1):
            inputs[name][0] = depth
            group.start_soon(call, inputs, priority)
            await queued(model, depth)
        inputs.clear()
        assert (await other.run({"x": X[0]}))["y"][0] == 1
        valve.starts.set()
        await until(lambda: len(got) == 3)
        assert (await model.stats()).wake_latency.count == 1
    assert {key: y.tolist() for key, y in got.items()} == {"low": [1], "normal": [2], "high": [3]}
    assert (valve.instances, valve.seen) == (2, [3, 2, 1])


async def test_waiting_requests_obey_the_queue_limit_and_can_give_up():
    valve = Valve()
    async with opstage.open_runtime() as runtime:
        model, name = await load_valve(runtime, valve, max_queue=1)
        with pytest.raises(opstage.InvalidInputError):
            await model.run({"unknown": X})
        assert valve.instances == 1
        with pytest.raises(TimeoutError):
            await model.run({name: [1.0]}, timeout=0.01)
        async with anyio.create_task_group() as group:
            for depth in 1, 2, 3:
                group.start_soon(model.run, {name: [depth + 1.0]})
                await queued(model, depth)
            with pytest.raises(opstage.OverloadedError, match="max_queue"):
                await model.run({name: [5.0]}, wait=False)
            valve.starts.set()
        stats = await model.stats()
    assert (stats.completed, stats.cancelled, stats.rejected, stats.queue_depth) == (3, 1, 2, 0)
    assert sorted(valve.seen) == [2, 3, 4]


@pytest.mark.parametrize(
    ("failure", "answer"),
    [
        (OSError(errno.EMFILE, "Too many open files"), opstage.OverloadedError),
        (ValueError("no table"), opstage.LoadError),
    ],
)
async def test_a_failed_waking_answers_those_that_waited_and_the_next_tries_again(failure, answer):
    async def refused(call):
        with pytest.raises(answer, match="cannot wake model"):
            await call()

    async def pin():
        async with model.pin():
            pass

    valve = Valve()
    async with opstage.open_runtime() as runtime, runtime.events() as reader:
        model, name = await load_valve(runtime, valve)
        valve.failure, run = failure, partial(model.run, {name: [1.0]})
        async with anyio.create_task_group() as group:
            for call in pin, run, run:
                group.start_soon(refused, call)
            await queued(model, 2)
            await until(lambda: valve.instances == 2)
            valve.starts.set()
        assert (model.ready, model.resident) == (True, False)
        valve.failure = None
        await run()
        stats = await model.stats()
        assert (stats.failed, stats.completed) == (2, 1)
    assert sum([isinstance(event, events.ModelWakeFailed) async for event in reader]) == 1


async def test_an_unload_answers_the_requests_that_wait_for_a_waking():
    valve = Valve()
    async with opstage.open_runtime() as runtime:
        model, name = await load_valve(runtime, valve)
        async with anyio.create_task_group() as group:
            group.start_soon(model.run, {name: [7.0]})
            await queued(model, 1)
            group.start_soon(model.unload)
            await until(lambda: not model.ready)
            valve.starts.set()
        assert (valve.seen, runtime.resident_bytes) == ([7], 0)
        with pytest.raises(opstage.ClosedError, match="was unloaded"):
            await model.run({name: [7.0]})


async def test_a_swap_keeps_lazy_or_changes_it_and_a_pin_keeps_its_version():
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(tenant(1), lazy=True)
        async with model.pin() as pinned:
            assert model.resident
            await model.swap(tenant(2))
            assert (model.resident, pinned.resident) == (False, True)
            assert (await answers(pinned, 1)).version == 1
        assert (await answers(model, 2)).version == 2
        await model.swap(tenant(3), lazy=False)
        assert model.resident
        assert (await model.stats()).completed == 2


async def test_a_blocking_session_wakes_it():
    async with opstage.open_runtime() as runtime:
        session = (await runtime.load(NEG, lazy=True)).as_session()
        (y,) = await anyio.to_thread.run_sync(session.run, None, {"x": X[0]})
    assert (y == -X[0]).all()


async def test_threads_descriptors_and_mappings_do_not_grow_with_sleeping_models():
    def held():
        maps = Path("/proc/self/maps").read_text()
        files = sum("opstage-" in line for line in maps.splitlines())
        return files, len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

    async with opstage.open_runtime(threads=1, weight_limit=MATRIX * 3 // 2) as runtime:
        for seed in range(30):
            await answers(await runtime.load(tenant(seed), lazy=True), seed)
            if seed == 4:
                before = held()
        # The threads that run requests come and go.
        await until(lambda: all(now <= was + 2 for now, was in zip(held(), before, strict=True)))


@pytest.mark.trio_only
async def test_a_waking_that_hangs_times_out_and_holds_up_neither_others_nor_the_close(mock_clock):
    async def pass_the_deadline():
        await until(lambda: valve.instances == 2)
        mock_clock.jump(100)

    valve, mock_clock.rate = Valve(), 1
    try:
        async with opstage.open_runtime(shutdown_timeout=0.05) as runtime:
            model, name = await load_valve(runtime, valve, timeout=100)
            async with anyio.create_task_group() as group:
                group.start_soon(pass_the_deadline)
                with pytest.raises(opstage.LoadTimeoutError, match="cannot wake"):
                    await model.run({name: [1.0]})
            await answers(await runtime.load(tenant(1), lazy=True), 1)
            valve.starts.set()
            await model.run({name: [2.0]})
            model, name = await load_valve(runtime, valve)
            before = valve.instances
            async with anyio.create_task_group() as group:
                group.start_soon(model.run, {name: [3.0]})
                await until(lambda: valve.instances > before)
                group.cancel_scope.cancel()
    finally:
        valve.starts.set()
    assert valve.seen == [2]


@pytest.mark.parametrize("isolate", [False, True])
async def test_a_package_wakes_after_it_has_been_deleted(isolate, tmp_path):
    package = await opstage.pack(
        tenant(1, op="Scale"), ops=[scale_library()], output=tmp_path / "m.opstage"
    )
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(package, trust=True, lazy=True, isolate=isolate)
        package.unlink()
        assert not model.resident
        await answers(model, 1)
