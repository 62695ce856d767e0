import hashlib
from contextlib import AsyncExitStack

import anyio
import msgspec
import pytest

import opstage
from opstage import events
from opstage.actors.events import MAX_UNREAD
from tests.device import scripts as s
from tests.loader.libraries.samples import fresh
from tests.support import NEG


async def test_a_life_is_told_in_order_with_what_each_event_is_about(tmp_path):
    (library := tmp_path / "script.so").write_bytes(fresh(*s.ops("c")))
    digest = hashlib.sha256(library.read_bytes()).hexdigest()
    async with opstage.open_runtime(threads=1) as runtime, runtime.events() as reader:
        model = await runtime.load(s.graph(None), ops=[library], name="m", memory_limit=1 << 20)
        kept = (await model.run(s.script(s.stream_id(s.MAIN, 0), s.stream_id("a", 1))))["y"]
        with pytest.raises(opstage.OutOfMemoryError):
            await s.play(model, s.workspace(2 << 20))
        held = (await model.memory_stats()).allocated_bytes
        await model.unload()
    seen, (main, a) = [event async for event in reader], kept[:2].tolist()
    assert "memory_limit" in seen[4].reason
    assert held >= kept.nbytes
    assert seen == [
        events.LibraryLoaded(digest, str(library)),
        events.StreamCreated("m", 1, main, None),
        events.ModelLoaded("m", 1),
        events.StreamCreated("m", 1, a, "a"),
        events.MemoryRefused("m", 1, seen[4].reason),
        events.StreamSynchronized("m", 1, a, "a"),
        events.StreamDestroyed("m", 1, a, "a"),
        events.StreamSynchronized("m", 1, main, None),
        events.StreamDestroyed("m", 1, main, None),
        events.MemoryReleased("m", 1, held),
        events.LibraryUnloaded(digest, str(library), resident=False),
        events.ModelUnloaded("m", 1),
    ]
    assert msgspec.to_builtins(seen[2]) == {"type": "ModelLoaded", "model": "m", "version": 1}


async def test_a_swap_is_told_as_one_version_loading_before_the_other_unloads():
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(NEG, name="m")
        async with runtime.events() as reader:
            await model.swap(NEG)
    kinds = events.ModelLoaded | events.ModelUnloaded
    told = [event async for event in reader if isinstance(event, kinds)]
    assert told == [events.ModelLoaded("m", 2), events.ModelUnloaded("m", 1)]


async def test_an_event_arrives_while_the_run_that_caused_it_goes_on():
    go = s.Flag()
    async with opstage.open_runtime() as runtime:
        model = await s.load(runtime)
        async with runtime.events() as reader, anyio.create_task_group() as tasks:
            tasks.start_soon(s.play, model, s.stream_id("a"), s.hold(go))
            with anyio.fail_after(10):
                assert (await anext(reader)).key == "a"
            go.set()


async def test_a_reader_that_falls_behind_loses_its_oldest_and_holds_up_nobody():
    streams, prompt = MAX_UNREAD + 100, 0
    async with opstage.open_runtime() as runtime:
        model = await s.load(runtime)
        async with runtime.events() as idle, runtime.events() as reader:
            await s.play(model, *(s.stream_id(str(key)) for key in range(200)))
            while prompt < 200:
                prompt += isinstance(await anext(reader), events.StreamCreated)
            await s.play(model, *(s.stream_id(str(key)) for key in range(200, streams)))
    assert await anext(idle) == events.EventsDropped(100)
    assert (await anext(idle)).key == "100"
    assert (await anext(reader)).key == "200"


async def test_a_reader_outside_the_runtime_sees_it_close_and_then_ends():
    seen = []

    async def read(reader):
        seen.extend([event async for event in reader])

    async with (
        AsyncExitStack() as outside,
        anyio.create_task_group() as tasks,
        opstage.open_runtime() as runtime,
    ):
        tasks.start_soon(read, await outside.enter_async_context(runtime.events()))
        await runtime.load(NEG, name="m")
    assert seen[-1] == events.ModelUnloaded("m", 1)
    with pytest.raises(opstage.ClosedError):
        async with runtime.events():
            pass


async def test_a_cancelled_read_loses_no_event():
    async with opstage.open_runtime() as runtime, runtime.events() as reader:
        with anyio.move_on_after(0.001):
            await anext(reader)
        await runtime.load(NEG)
        with anyio.CancelScope() as scope:
            scope.cancel()
            await anext(reader)
        assert isinstance(await anext(reader), events.StreamCreated)
