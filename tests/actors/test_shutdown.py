"""What callers see of a shutdown. The order of its steps is in tests/device/test_conformance.py."""

import asyncio
import gc
import logging
import threading
import weakref
from contextlib import AsyncExitStack

import anyio
import pytest
import trio

import opstage
from opstage import events
from opstage.actors.base.actor import Actor
from opstage.actors.base.supervisor import Supervisor
from tests.crowd import ROWS, Spy, row
from tests.device import scripts as s
from tests.device.recording import Recording
from tests.life.test_many_runtimes import LOOPS
from tests.loader.libraries.samples import fresh
from tests.ops.compiled import adding
from tests.support import NEG, X, one_op, until


async def next_event(reader, kind):
    with anyio.fail_after(20):
        return await anext(event async for event in reader if isinstance(event, kind))


@pytest.mark.parametrize("language", s.LANGUAGES)
async def test_unload_waits_for_background_work_before_it_destroys_the_op(language):
    go, count, destroyed = s.Flag(), s.Flag(), s.Flag()
    backend = Recording()
    async with opstage.open_runtime(device=backend) as runtime:
        model = await s.load(runtime, language, destroyed)
        await s.play(model, s.persistent(), s.background("a", s.hold(go), s.bump(count)))
        before = list(backend.calls)
        with anyio.move_on_after(0.03) as waiting:
            await model.unload()
        assert waiting.cancelled_caught
        assert (backend.calls, destroyed.value) == (before, 0)
        go.set()
        await model.unload()
        assert (count.value, destroyed.value, backend.blocks) == (1, 1, {})


async def test_unload_finishes_what_was_admitted_and_refuses_the_rest():
    entered, go, answers = s.Flag(), s.Flag(), []

    async def call():
        answers.append(await s.play(model, s.signal(entered), s.hold(go), s.read(go)))

    async with opstage.open_runtime(threads=1) as runtime:
        model = await s.load(runtime)
        async with anyio.create_task_group() as tasks:
            for _ in range(3):
                tasks.start_soon(call)
            await entered.reached()
            await anyio.wait_all_tasks_blocked()
            tasks.start_soon(model.unload)
            await until(lambda: model.name not in runtime)
            with pytest.raises(opstage.ClosedError, match="unloaded"):
                await s.play(model)
            go.set()
    assert [cells[0] for cells in answers] == [1, 1, 1]


async def test_a_stream_that_is_first_used_during_the_shutdown_is_ended_too():
    entered, go, done = s.Flag(), s.Flag(), s.Flag()
    late = s.background("late", s.linger(10), s.signal(done))
    async with opstage.open_runtime(device=(backend := Recording())) as runtime:
        model = await s.load(runtime)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(s.play, model, s.signal(entered), s.hold(go), s.linger(10), late)
            await entered.reached()
            go.set()
            await model.unload()
        assert (done.value, len(backend.lives), backend.streams) == (1, 2, {})


async def test_unload_may_be_repeated_even_after_the_runtime_has_closed():
    destroyed = s.Flag()
    async with opstage.open_runtime(device=(backend := Recording())) as runtime:
        early, late = [await s.load(runtime, destroyed=destroyed) for _ in range(2)]
        await early.unload()
    for model in early, late:
        await model.unload()
    assert (destroyed.value, backend.count("destroy"), backend.misuse) == (2, 2, [])


@pytest.mark.parametrize("stuck", ["run", "launch", "background"])
async def test_the_deadline_ends_the_wait_and_frees_nothing_until_the_work_ends(stuck, caplog):
    entered, go, count, destroyed = s.Flag(), s.Flag(), s.Flag(), s.Flag()
    work = [s.signal(entered), s.hold(go), s.bump(count)]
    steps = work if stuck == "run" else [getattr(s, stuck)("a", *work)]

    async def call():
        if stuck == "background":
            return await s.play(model, s.persistent(), *steps)
        with pytest.raises(opstage.ClosedError, match="shutdown_timeout"):
            await s.play(model, s.persistent(), *steps)

    backend = Recording()
    async with opstage.open_runtime(device=backend, threads=1, shutdown_timeout=0.05) as runtime:
        model = await runtime.load(s.graph(destroyed), ops=[fresh(*s.ops("c"))])
        other = await runtime.load(NEG)
        async with runtime.events() as seen:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(call)
                await entered.reached()
                await model.unload()
            assert (await next_event(seen, events.ModelQuarantined)).model == model.name
            assert any(record.levelno == logging.WARNING for record in caplog.records)
            assert (backend.count("destroy"), backend.count("free"), destroyed.value) == (0, 0, 0)
            assert [library.leases for library in await runtime.libraries()] == [1]
            assert (await other.run({"x": X}))["y"].tolist() == (-X).tolist()

            go.set()
            await next_event(seen, events.ModelUnloaded)
            assert (count.value, destroyed.value, len(backend.streams)) == (1, 1, 1)
            assert await runtime.libraries() == []


@pytest.mark.parametrize("language", s.LANGUAGES)
async def test_work_that_outlasts_the_runtime_is_released_when_it_ends(language):
    entered, go, count, destroyed = s.Flag(), s.Flag(), s.Flag(), s.Flag()
    inputs = s.script(
        s.signal(entered), s.hold(go), s.persistent(), s.launch("late", s.bump(count))
    )
    borrowed, backend = weakref.ref(inputs["x"]), Recording()
    async with opstage.open_runtime(device=backend, shutdown_timeout=0.05) as runtime:
        model = await s.load(runtime, language, destroyed)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(model.run, inputs)
            await entered.reached()
            tasks.cancel_scope.cancel()
    del inputs, runtime, model, tasks
    gc.collect(1)
    assert borrowed() is not None
    assert (backend.count("destroy"), backend.count("free"), destroyed.value) == (0, 0, 0)
    go.set()
    await until(lambda: destroyed.value and not backend.blocks and not backend.streams)
    assert (count.value, backend.misuse) == (1, [])


@pytest.mark.trio_only
async def test_a_load_that_times_out_inside_an_op_is_released_once_the_op_returns(mock_clock):
    entered, go, destroyed = s.Flag(), s.Flag(), s.Flag()
    warmup, backend = s.script(s.signal(entered), s.hold(go)), Recording()

    async def let_time_pass_once_entered():
        while not entered.value:
            await trio.lowlevel.checkpoint()
        mock_clock.rate = 1

    async with opstage.open_runtime(device=backend) as runtime, trio.open_nursery() as nursery:
        await s.load(runtime, name="keeps the library open")
        async with runtime.events() as seen:
            nursery.start_soon(let_time_pass_once_entered)
            with pytest.raises(opstage.LoadTimeoutError):
                await s.load(runtime, destroyed=destroyed, warmup=warmup, timeout=0.01)
            assert (entered.value, destroyed.value) == (1, 0)
            go.set()
            await until(lambda: destroyed.value)
            await next_event(seen, events.ModelUnloaded)
        assert (len(backend.streams), backend.blocks) == (1, {})


@pytest.mark.trio_only
async def test_a_load_that_times_out_has_released_its_leases_when_it_raises(mock_clock):
    spy = Spy(held=True, polls=True)

    async def pass_the_deadline():
        while not spy.seen:
            await trio.lowlevel.checkpoint()
        mock_clock.jump(5)

    async with opstage.open_runtime() as runtime, trio.open_nursery() as nursery:
        nursery.start_soon(pass_the_deadline)
        with pytest.raises(opstage.LoadTimeoutError):
            await runtime.load(ROWS, ops=[spy.op, fresh(adding(1))], warmup=row(1), timeout=5)
        assert (spy.cancelled, await runtime.libraries()) == (1, [])


@pytest.mark.trio_only
async def test_one_stuck_model_does_not_keep_the_others_from_ending(mock_clock):
    async def pass_time_only_for_the_stuck(reader):
        await next_event(reader, events.ModelUnloaded)
        await anyio.wait_all_tasks_blocked()
        mock_clock.jump(1)
        await next_event(reader, events.ModelUnloaded)
        mock_clock.rate = 1

    go, destroyed = s.Flag(), s.Flag()
    async with (
        AsyncExitStack() as outside,
        anyio.create_task_group() as tasks,
        opstage.open_runtime(shutdown_timeout=0.5) as runtime,
    ):
        seen, paced = [await outside.enter_async_context(runtime.events()) for _ in range(2)]
        tasks.start_soon(pass_time_only_for_the_stuck, paced)
        _, stuck, _ = [await s.load(runtime, destroyed=destroyed, name=name) for name in "abc"]
        await s.play(stuck, s.background("a", s.hold(go)))
    ends = events.ModelUnloaded, events.ModelQuarantined
    outcomes = {event.model: ends.index(type(event)) async for event in seen if type(event) in ends}
    assert (destroyed.value, outcomes) == (2, {"a": 0, "b": 1, "c": 0})
    go.set()
    await destroyed.reached(3)


class Stuck(Actor):
    async def tear_down(self):
        await anyio.sleep_until(self.supervisor.deadline())


@pytest.mark.trio_only
async def test_many_stuck_actors_take_no_longer_than_two(autojump_clock):
    async with Supervisor(shutdown_timeout=10) as supervisor:
        for _ in range(100):
            await supervisor.start(Stuck(supervisor, "stuck"))
    assert 10 <= anyio.current_time() <= 11


async def test_a_wait_for_a_thread_that_outlasts_the_runtime_ends():
    entered, go = s.Flag(), threading.Event()

    async def wait():
        for _ in range(2):
            with anyio.fail_after(10), pytest.raises(opstage.ClosedError, match="closed"):
                await supervisor.offload(lambda: (entered.set(), go.wait(20)))

    async with anyio.create_task_group() as outside, Supervisor() as supervisor:
        outside.start_soon(wait)
        await entered.reached()
    go.set()


async def test_a_runtime_may_be_closed_by_another_task_than_opened_it():
    destroyed, stack = s.Flag(), AsyncExitStack()

    async def start_up():
        await s.load(await stack.enter_async_context(opstage.open_runtime()), destroyed=destroyed)

    async with stack:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(start_up)
        assert destroyed.value == 0
    assert destroyed.value == 1


async def test_an_op_whose_finalizer_raises_does_not_stop_the_shutdown(monkeypatch):
    @opstage.op("demo", "Scale", "float32 -> float32")
    class Sulks:
        def execute(self, ctx):
            pass

        def __del__(self):
            raise RuntimeError("no")

    ignored = []
    monkeypatch.setattr("sys.unraisablehook", lambda report: ignored.append(str(report.exc_value)))
    async with opstage.open_runtime() as runtime:
        await (await runtime.load(one_op(), ops=[Sulks, fresh(*s.ops("c"))])).unload()
        assert (ignored, await runtime.libraries()) == (["no"], [])


@pytest.mark.trio_only
@pytest.mark.parametrize("uvloop", [False, True], ids=["asyncio", "uvloop"])
@pytest.mark.parametrize("cancels", [1, 3])
def test_task_cancel_does_not_cut_the_shutdown_short(uvloop, cancels):
    loaded, go, done, destroyed = s.Flag(), s.Flag(), s.Flag(), s.Flag()
    backend, readers = Recording(), []

    async def serve(outside):
        async with opstage.open_runtime(device=backend) as runtime:
            readers.append(await outside.enter_async_context(runtime.events()))
            model = await s.load(runtime, destroyed=destroyed)
            await s.play(model, s.background("a", s.hold(go), s.signal(done)))
            loaded.set()
            await anyio.sleep_forever()

    async def main():
        async with AsyncExitStack() as outside:
            task = asyncio.create_task(serve(outside))
            await loaded.reached()
            for _ in range(cancels):
                task.cancel()
                await anyio.sleep(0.005)
            go.set()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert (done.value, destroyed.value, backend.streams, backend.blocks) == (1, 1, {}, {})
            assert [type(event) async for event in readers[0]][-1] is events.ModelUnloaded

    anyio.run(main, backend_options={"use_uvloop": uvloop})


@pytest.mark.trio_only
@pytest.mark.parametrize("uvloop", [False, True], ids=["asyncio", "uvloop"])
def test_a_runtime_in_a_task_that_asyncio_run_cancels_at_its_end_shuts_down_in_order(uvloop):
    loaded, done, destroyed = s.Flag(), s.Flag(), s.Flag()
    backend, tasks = Recording(), []

    async def serve():
        async with opstage.open_runtime(device=backend) as runtime:
            model = await s.load(runtime, destroyed=destroyed)
            await s.play(model, s.background("a", s.linger(), s.signal(done)))
            await s.play(model, s.signal(loaded), s.until_cancelled())

    async def main():
        tasks.append(asyncio.create_task(serve()))
        await loaded.reached()

    anyio.run(main, backend_options={"use_uvloop": uvloop})
    assert (done.value, destroyed.value, backend.blocks) == (1, 1, {})
    assert backend.lives == [["create", "synchronize", "destroy"]] * 2


@pytest.mark.trio_only
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("unloading", [False, True], ids=["serving", "unloading"])
def test_a_loop_that_ends_around_an_open_runtime_closes_it_in_order(loop, unloading, caplog):
    done, destroyed = s.Flag(), s.Flag()
    backend, stack = Recording(), AsyncExitStack()

    async def main():
        runtime = await stack.enter_async_context(opstage.open_runtime(device=backend))
        model = await s.load(runtime, destroyed=destroyed)
        await s.play(model, s.background("a", s.linger(), s.signal(done)))
        if unloading:
            with anyio.move_on_after(0):
                await model.unload()

    anyio.run(main, **LOOPS[loop])
    assert (done.value, destroyed.value, backend.blocks, caplog.text) == (1, 1, {}, "")
    assert backend.lives == [["create", "synchronize", "destroy"]] * 2
