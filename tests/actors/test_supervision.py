"""A fault is put into a real actor by giving it a handler that has a bug."""

import anyio
import pytest

import opstage
from opstage.actors.base.actor import MAX_RESTARTS, Message
from opstage.actors.events import ActorFailed
from tests.crowd import ROWS, Spy, batching, open_crowd, row, value_of
from tests.support import NEG, build, one_op, scale_library

pytestmark = pytest.mark.usefixtures("past_trial")


class Bug(Message[None], frozen=True):
    """No actor handles it."""


async def failures(reader):
    return [(e.actor, e.restarted) async for e in reader if isinstance(e, ActorFailed)]


@pytest.mark.parametrize("batched", [None, batching(1)], ids=["plain", "batched"])
async def test_an_executor_that_fails_ends_its_own_asks_and_serves_again(batched):
    spy = Spy(held=True)
    async with opstage.open_runtime(threads=1) as runtime, runtime.events() as reader:
        model = await runtime.load(ROWS, name="a", ops=[spy.op], batching=batched, max_queue=2)
        other = await runtime.load(ROWS, name="b", ops=[spy.op])
        async with open_crowd(spy) as crowd:
            calls = [await crowd.start(model.run, row(n)) for n in range(5)]
            await spy.entered()
            bystander = await crowd.start(other.run, row(7))
            model._executor.tell(Bug())
            for call in calls:
                assert isinstance(await call.wait(), opstage.ClosedError)
                assert "was restarted" in str(call.outcome)
        assert (value_of(bystander.outcome), value_of(await model.run(row(8)))) == (7, 8)
    assert spy.values == [0, 7, 8]
    assert await failures(reader) == [("model 'a'", True)]


async def test_past_its_budget_an_executor_stops_and_a_swap_revives_the_model():
    async with opstage.open_runtime() as runtime, runtime.events() as reader:
        model = await runtime.load(one_op(), name="a", ops=[scale_library()])
        other = await runtime.load(one_op(), ops=[scale_library()])
        for _ in range(MAX_RESTARTS + 1):
            assert value_of(await model.run(row(1))) == 1
            model._executor.tell(Bug())
        with pytest.raises(opstage.ClosedError, match="too many restarts"):
            await model.run(row(1))
        assert value_of(await other.run(row(2))) == 2
        await model.swap(one_op())
        assert value_of(await model.run(row(3))) == 3
    assert await failures(reader) == [("model 'a'", True)] * MAX_RESTARTS + [("model 'a'", False)]


@pytest.mark.parametrize("actor", ["loader", "device"])
async def test_models_carry_on_when_a_shared_actor_is_restarted(actor):
    spy = Spy(held=True)
    async with opstage.open_runtime() as runtime, runtime.events() as reader:
        model = await runtime.load(ROWS, ops=[spy.op, scale_library()], batching=batching())
        async with open_crowd(spy) as crowd:
            call = await crowd.start(model.run, row(1))
            await spy.entered()
            with pytest.raises(opstage.ClosedError, match="was restarted"):
                await getattr(runtime._services, actor).ask(Bug())
        assert value_of(call.outcome) == 1
        await model.swap(one_op(), ops=[scale_library(1000)])
        assert value_of(await model.run(row(1))) == 1001
        await model.unload()
        assert not any(library.leases for library in await runtime.libraries())
        assert (await runtime.memory_stats()).weight_bytes == 0
    assert await failures(reader) == [(f"the {actor}", True)]


@pytest.mark.parametrize("actor", ["loader", "device"])
async def test_nobody_hangs_when_a_shared_actor_is_past_its_budget(actor):
    spy, library = Spy(held=True), scale_library()
    with anyio.fail_after(20):
        async with opstage.open_runtime(threads=1) as runtime:
            model = await runtime.load(ROWS, ops=[spy.op, library])
            async with open_crowd(spy) as crowd:
                calls = [await crowd.start(model.run, row(n)) for n in range(3)]
                await spy.entered()
                for _ in range(MAX_RESTARTS + 1):
                    getattr(runtime._services, actor).tell(Bug())
                with pytest.raises(opstage.ClosedError, match="too many restarts"):
                    await runtime.load(one_op(), ops=[library])
                assert "too many restarts" in runtime.why_not_ready
    assert [value_of(call.outcome) for call in calls] == [0, 1, 2]
    assert (runtime.ready, model.ready) == (False, False)


async def test_a_callback_that_raises_is_logged_and_the_next_still_runs(caplog):
    async with opstage.open_runtime() as runtime:
        model, ran = await runtime.load(NEG), anyio.Event()
        runtime._services.supervisor.wakeup.post(lambda: 1 / 0)
        runtime._services.supervisor.wakeup.post(ran.set)
        with anyio.fail_after(20):
            await ran.wait()
            assert value_of(await model.run({"x": [1]})) == -1
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError]


@pytest.mark.trio_only
async def test_an_allocator_library_that_hangs_as_it_loads_times_out():
    hangs = "#include <unistd.h>\n__attribute__((constructor)) static void hang(void) { pause(); }"
    allocator = opstage.PluggableAllocator(build(hangs, suffix=".c"), "malloc", "free", timeout=0.2)
    with pytest.raises(opstage.LoadTimeoutError, match=r"allocator library .* within 0\.2 s"):
        await opstage.open_runtime(allocator=allocator).__aenter__()


async def test_a_loaded_model_has_no_task():
    async with opstage.open_runtime() as runtime:
        await anyio.wait_all_tasks_blocked()
        before = len(anyio.get_running_tasks())
        await runtime.load(NEG)
        await anyio.wait_all_tasks_blocked()
        assert len(anyio.get_running_tasks()) == before
