"""What every back end must do, and what the runtime must do with it when any step fails."""

import logging
from contextlib import AsyncExitStack, suppress

import anyio
import pytest

import opstage
from opstage import _core, events
from tests.cuda import gpu
from tests.device import scripts as s
from tests.device.recording import Recording
from tests.support import until

DYNAMIC, STATIC = {}, {"static_shapes": {"x": (1,)}}
MB = 1 << 20
STEPS = {
    events.StreamCreated: "create",
    events.StreamBound: "bind",
    events.StreamSynchronized: "synchronize",
    events.StreamUnbound: "unbind",
    events.StreamDestroyed: "destroy",
}

both_modes = pytest.mark.parametrize("mode", [DYNAMIC, STATIC], ids=["dynamic", "static"])


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request, monkeypatch):
    if request.param == "cpu":
        recording = Recording(_core.CpuBackend())
    else:
        recording = Recording(_core.CudaBackend(gpu.ORDINAL))
        monkeypatch.setattr(s, "ops", lambda _: [gpu.script_op()])
    yield recording
    assert recording.misuse == []


on_the_cpu = pytest.mark.parametrize("backend", ["cpu"], indirect=True)
"""On a GPU a model has one main stream."""

MAIN_LIFE = ["create", "synchronize", "destroy"]


def life(mode):
    """Of an attached stream."""
    if mode is STATIC:
        return ["create", "bind", "synchronize", "unbind", "destroy"]
    return MAIN_LIFE


# The hooks themselves


def test_streams_that_exist_together_have_their_own_handles(backend):
    handles = [backend.create_stream() for _ in range(100)]
    assert len(set(handles)) == 100
    for handle in handles:
        for step in life(STATIC)[1:]:
            getattr(backend, step)(handle)
    assert not backend.gone()


def test_blocks_are_aligned_and_do_not_overlap(backend):
    blocks = sorted((backend.allocate(size), size) for size in (64, 64, 4096, 65600, 3 * MB))
    end = 1
    for address, size in blocks:
        assert address >= end
        assert address % 64 == 0
        end = address + size
        backend.free(address, size)


def test_an_impossible_block_is_refused_and_the_next_is_given(backend):
    assert backend.allocate(1 << 60) == 0
    address = backend.allocate(64)
    assert address
    backend.free(address, 64)


# Making streams


@both_modes
async def test_the_first_main_stream_is_made_at_load_and_others_on_first_use(backend, mode):
    made = life(mode)[: life(mode).index("synchronize")]
    async with opstage.open_runtime(device=backend, threads=1) as runtime:
        model = await s.load(runtime, **mode)
        assert backend.lives == [["create"]]
        for _ in range(3):
            await s.play(model, s.launch("a"), s.launch("b"), s.launch("a"))
        assert backend.lives == [["create"], made, made]
    assert backend.lives == [MAIN_LIFE, life(mode), life(mode)]


@both_modes
async def test_a_failed_create_gives_no_stream_destroys_nothing_and_is_tried_again(backend, mode):
    async with opstage.open_runtime(device=backend) as runtime:
        model = await s.load(runtime, **mode)
        backend.fail("create", 2)
        async with runtime.events() as seen:
            ids = await s.play(model, *(s.stream_id("a", cell) for cell in range(4)))
            await until(lambda: backend.count("create") == 4)
            assert backend.count("destroy") == 0
            await model.unload()
    assert ids[:2] == [0, 0]
    assert ids[2] == ids[3] != 0
    assert backend.lives == [MAIN_LIFE, life(mode)]
    failures = [event async for event in seen if isinstance(event, events.StreamFailed)]
    assert [(f.key, "injected create fault" in f.reason) for f in failures] == [("a", True)] * 2


async def test_a_failed_bind_destroys_the_new_stream_without_a_synchronize(backend):
    async with opstage.open_runtime(device=backend) as runtime:
        model = await s.load(runtime, **STATIC)
        backend.fail("bind", 1)
        assert (await s.play(model, s.stream_id("a")))[0] == 0
        assert backend.lives[1] == ["create", "bind", "destroy"]
        assert (await s.play(model, s.stream_id("a")))[0] != 0
    assert backend.lives == [MAIN_LIFE, ["create", "bind", "destroy"], life(STATIC)]


async def test_a_stream_that_can_be_neither_bound_nor_destroyed_is_still_no_stream(backend):
    async with opstage.open_runtime(device=backend) as runtime:
        model = await s.load(runtime, **STATIC)
        backend.fail("bind", 1)
        backend.fail("destroy", 1)
        ids = await s.play(model, s.stream_id("a", 0), s.stream_id("a", 1))
        assert (ids[0], bool(ids[1])) == (0, True)


@pytest.mark.parametrize("last", ["create", "bind"])
async def test_a_device_that_goes_as_a_stream_is_made_is_called_no_more(backend, last):
    async with opstage.open_runtime(device=backend) as runtime:
        model = await s.load(runtime, **STATIC)
        backend.fail("bind")
        backend.lost_after = last
        with suppress(opstage.RunError):
            assert (await s.play(model, s.stream_id("a")))[0] == 0
    assert backend.calls[-1].step == last


async def test_a_load_that_gets_no_main_stream_fails_and_leaves_nothing(backend):
    destroyed = s.Flag()
    async with opstage.open_runtime(device=backend) as runtime:
        backend.fail("create", 1)
        with pytest.raises(opstage.LoadError, match="injected create fault"):
            await s.load(runtime, destroyed=destroyed, **STATIC)
        made = backend.ordinal is None  # A GPU's stream comes before its ops.
        assert (backend.lives, backend.blocks, destroyed.value) == ([], {}, made)
        assert await runtime.libraries() == []
        assert await s.play(await s.load(runtime, **STATIC)) == [0] * s.CELLS


@on_the_cpu
@both_modes
async def test_runs_side_by_side_each_have_a_main_stream_that_ends_in_order(backend, mode):
    both, ids = s.Flag(), []

    async def meet():
        ids.append((await s.play(model, s.signal(both), s.hold(both, 2), s.stream_id(s.MAIN)))[0])

    async with opstage.open_runtime(device=backend, threads=2) as runtime:
        model = await s.load(runtime, **mode)
        for _ in range(3):
            both = s.Flag()
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(meet)
                tasks.start_soon(meet)
    assert len(set(ids)) == 2
    assert backend.lives == [MAIN_LIFE] * 2


@on_the_cpu
async def test_a_second_main_stream_that_is_refused_loses_no_later_request(backend):
    entered, go = s.Flag(), s.Flag()
    async with opstage.open_runtime(device=backend, threads=2) as runtime:
        model = await s.load(runtime)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(s.play, model, s.signal(entered), s.hold(go))
            await entered.reached()
            backend.fail("create", 1)
            with pytest.raises(opstage.RunError, match="injected create fault"):
                await s.play(model)
            assert await s.play(model) == [0] * s.CELLS
            go.set()
    assert backend.lives == [MAIN_LIFE] * 2


# Memory


async def test_a_refused_block_flushes_the_cache_and_is_asked_for_again(backend):
    async with opstage.open_runtime(device=backend) as runtime:
        first, second = await s.load(runtime), await s.load(runtime)
        backend.capacity = 12 * MB
        await s.play(first, s.workspace(5 * MB))
        assert backend.count("free") == 0
        await s.play(second, s.workspace(9 * MB))
        stats = await runtime.memory_stats()
        assert (stats.num_alloc_retries, stats.num_ooms) == (1, 0)
        assert stats.reserved_bytes == sum(backend.blocks.values())
    assert backend.blocks == {}


@pytest.mark.parametrize("how", ["refuses", "raises"])
@pytest.mark.parametrize(
    "steps", [[], [s.workspace(MB)], [s.persistent(MB)]], ids=["output", "workspace", "persistent"]
)
async def test_a_request_that_gets_no_memory_fails_alone(backend, how, steps):
    async with opstage.open_runtime(device=backend) as runtime:
        model = await s.load(runtime)
        if how == "raises":
            backend.fail("allocate")
        backend.capacity = MB // 2 if steps else 0
        with pytest.raises(
            opstage.RunError, match="injected" if how == "raises" else "no more"
        ) as e:
            await s.play(model, *steps)
        refused = isinstance(e.value, opstage.OutOfMemoryError)
        assert refused == (how == "refuses") == (await model.memory_stats()).num_ooms
        backend.fail("allocate", 0)
        backend.capacity = 100 * MB
        assert await s.play(model, *steps) == [0] * s.CELLS
    assert backend.blocks == {}


async def test_a_failed_free_does_not_stop_the_rest_of_the_cache_from_going(backend):
    async with opstage.open_runtime(device=backend) as runtime:
        model = await s.load(runtime)
        await s.play(model, s.workspace(MB), s.workspace(2 * MB), s.workspace(4 * MB))
        backend.fail("free")
        await runtime.empty_cache()
        assert backend.blocks == {}
        assert await s.play(model, s.workspace(MB)) == [0] * s.CELLS


async def test_steady_static_runs_ask_the_back_end_for_nothing(backend):
    steps = s.persistent(4096), s.workspace(MB), s.launch("a"), s.join("a")
    async with opstage.open_runtime(device=backend) as runtime:
        model = await s.load(runtime, **STATIC)
        for _ in range(3):
            await s.play(model, *steps)
        before = list(backend.calls)
        for _ in range(50):
            await s.play(model, *steps)
        assert backend.calls == before


async def test_persistent_memory_that_is_released_under_background_work_is_reused_later(backend):
    done = s.Flag()
    work = s.background("a", s.linger(10), s.bump(s.Flag()), s.signal(done))
    async with opstage.open_runtime(device=backend) as runtime:
        model = await s.load(runtime)
        await s.play(model, s.persistent(MB), work)
        await s.play(model, s.release(), s.workspace(MB))
        await s.play(model, s.workspace(MB), s.workspace(MB), s.launch("a"))
        assert (done.value, (await model.memory_stats()).allocated_bytes) == (1, 0)


async def test_an_output_that_outlives_the_runtime_goes_back_to_the_back_end(backend):
    async with opstage.open_runtime(device=backend) as runtime:
        model = await s.load(runtime)
        kept = (await model.run(s.script(s.workspace(MB), s.stream_id("a"))))["y"]
    assert kept[0] > 0
    assert sum(backend.blocks.values()) < 4096
    del kept
    assert backend.blocks == {}


async def test_a_device_that_has_gone_is_asked_for_no_stream_and_no_memory(backend):
    async with opstage.open_runtime(device=backend) as runtime:
        model = await s.load(runtime)
        kept = await model.run(s.script(s.workspace(4096)))
        await s.play(model)
        backend.lose()
        before = list(backend.calls)
        with suppress(opstage.RunError):
            assert (await s.play(model, s.stream_id("a")))[0] == 0
        with pytest.raises(opstage.RunError):
            await s.play(model, s.workspace(MB))
        with pytest.raises(opstage.LoadError):
            await s.load(runtime)
        await runtime.empty_cache()
    del kept
    assert backend.calls == before


# Each road to shutdown. `load` takes further steps for the warm-up.


async def unloading(runtime, load):
    model = await load()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(model.unload)
        tasks.start_soon(model.unload)
    await model.unload()


async def leaving(runtime, load):
    await load()


async def raising(runtime, load):
    await load()
    raise ZeroDivisionError


async def cancelling_the_runtime(runtime, load):
    await load()
    raise CancelMe


async def cancelling_the_unload(runtime, load):
    model = await load()
    with anyio.CancelScope() as scope:
        scope.cancel()
        await model.unload()


async def cancelling_the_load(runtime, load):
    entered = s.Flag()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(load, s.signal(entered), s.until_cancelled())
        await entered.reached()
        tasks.cancel_scope.cancel()


async def failing_the_warm_up(runtime, load):
    with pytest.raises(opstage.LoadError, match="too cold"):
        await load(s.fail("too cold"))


class CancelMe(Exception):
    """Has the scope around the runtime cancelled."""


every_road = pytest.mark.parametrize(
    "road",
    [
        unloading,
        leaving,
        raising,
        cancelling_the_runtime,
        cancelling_the_unload,
        cancelling_the_load,
        failing_the_warm_up,
    ],
)


async def travel(road, backend, mode):
    """End a model whose two attached streams have background work left. Gives the events.

    Each back-end call sees how much of that work is done, and whether the op is destroyed.
    """
    done, destroyed = s.Flag(), s.Flag()
    backend.witness = lambda: (done.value, destroyed.value)
    work = (
        s.persistent(4096),
        s.workspace(MB),
        s.background("a", s.linger(10), s.bump(s.Flag()), s.signal(done)),
        s.background("b", s.hold(done), s.signal(done)),
    )

    async def load(*steps):
        return await s.load(runtime, destroyed=destroyed, warmup=s.script(*work, *steps), **mode)

    async with AsyncExitStack() as outside:
        with anyio.CancelScope() as scope, suppress(ZeroDivisionError):
            async with opstage.open_runtime(device=backend) as runtime:
                seen = await outside.enter_async_context(runtime.events())
                try:
                    await road(runtime, load)
                except CancelMe:
                    scope.cancel()
                    await anyio.sleep_forever()
    assert (done.value, destroyed.value) == (2, 1)
    return [event async for event in seen]


def the_end(seen):
    """The shutdown's events, each as a stream's key and step, or an event's type."""
    told = []
    for event in seen:
        if isinstance(event, events.StreamFailed):
            told.append((event.key, event.reason))
        elif isinstance(event, events.StreamEvent):
            if STEPS[type(event)] not in ("create", "bind"):
                told.append((event.key, STEPS[type(event)]))
        elif not isinstance(event, events.LibraryLoaded | events.ModelLoaded):
            told.append(type(event))
    return told


RELEASE = [events.MemoryReleased, events.LibraryUnloaded, events.ModelUnloaded]


@every_road
@pytest.mark.parametrize(
    ("mode", "fault"),
    [
        pytest.param(DYNAMIC, None, id="dynamic"),
        pytest.param(STATIC, None, id="static"),
        *(pytest.param(STATIC, step, id=step) for step in (*life(STATIC)[2:], "free")),
    ],
)
async def test_shutdown_keeps_its_order_whatever_fails(backend, road, mode, fault, caplog):
    backend.fail(fault)
    seen = await travel(road, backend, mode)

    assert backend.lives == [MAIN_LIFE, life(mode), life(mode)]
    assert backend.blocks == {}
    ending = life(mode)[life(mode).index("synchronize") :]
    order = [(key, step) for key in "ab" for step in ending] + [(None, n) for n in MAIN_LIFE[1:]]
    made = (call.subject for call in backend.calls if call.step == "create")
    keys = dict(zip(made, (None, "a", "b"), strict=True))
    calls = [call for call in backend.calls if call.step not in ("create", "bind", "allocate")]
    streams, frees = calls[: len(order)], calls[len(order) :]
    assert [(keys.get(call.subject, "no stream"), call.step) for call in streams] == order
    assert {call.step for call in frees} == {"free"}
    for _, handle, (done, destroyed) in streams:
        assert done >= (1 if keys[handle] == "a" else 2)
        assert not destroyed

    failure = f"{fault} failed: injected {fault} fault"
    told = [(key, failure if step == fault else step) for key, step in order]
    assert the_end(seen) == told + RELEASE
    warnings = [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]
    assert [failure in line for line in warnings] == [True for _, step in order if step == fault]


@every_road
@pytest.mark.parametrize("last", ["synchronize", "unbind", "destroy", "free"])
async def test_shutdown_stops_calling_a_device_that_goes_and_still_ends(backend, road, last):
    backend.lost_after = last
    seen = await travel(road, backend, STATIC)
    assert (backend.calls[-1].step, backend.count(last)) == (last, 1)
    assert the_end(seen)[-3:] == RELEASE


async def test_shutdown_joins_the_work_of_a_device_that_had_gone_before(backend):
    async def losing(runtime, load):
        await load()
        backend.lose()

    assert the_end(await travel(losing, backend, STATIC)) == RELEASE
    assert backend.lives == [["create"], ["create", "bind"], ["create", "bind"]]


async def test_a_load_refused_after_its_stream_was_made_ends_that_stream(backend):
    async with opstage.open_runtime(device=backend) as runtime:
        with pytest.raises(opstage.LoadError, match="batch"):
            await s.load(runtime, batching=opstage.Batching(pad="no_such_dimension"))
        assert (backend.streams, backend.blocks, await runtime.libraries()) == ({}, {}, [])
        assert all(steps == MAIN_LIFE for steps in backend.lives)
