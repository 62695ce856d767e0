"""Opening a sequence when memory is short, and the model has no `memory_limit`."""

from contextlib import AsyncExitStack

import pytest

import opstage
from opstage.device.sequences import room
from tests.crowd import open_crowd
from tests.sequences.models import FUSED, SUM, fused_decoder
from tests.sequences.test_state import WIDE, total
from tests.support import model_of

CLAIM = 2 * 4096
"""What a sequence of `WIDE` claims."""


async def test_all_models_sequences_share_half_of_what_the_system_has_left(monkeypatch):
    async def late():
        async with one.sequence() as sequence:
            return await total(sequence, 5)

    monkeypatch.setattr(room, "free_memory", lambda: 6 * CLAIM)
    async with opstage.open_runtime() as runtime, AsyncExitStack() as stack:
        one, other = [await runtime.load(WIDE, state=SUM, name=name) for name in "ab"]
        running = await stack.enter_async_context(one.sequence())
        async with open_crowd() as crowd:
            async with other.sequence(), other.sequence():
                with pytest.raises(opstage.OverloadedError, match="leave no memory"):
                    await stack.enter_async_context(one.sequence(wait=False))
                waiting = await crowd.start(late)
                assert not waiting.ended.is_set()
            assert await waiting.wait() == 5
        assert await total(running, 2) == 2


async def test_a_models_first_sequence_never_waits(monkeypatch):
    monkeypatch.setattr(room, "free_memory", lambda: 0)
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(WIDE, state=SUM)
        async with model.sequence(wait=False) as sequence:
            assert await total(sequence, 1) == 1


async def test_caches_in_place_leave_the_process_mappings_to_spare(monkeypatch):
    monkeypatch.setattr(room, "most_mappings", lambda: 16)
    async with opstage.open_runtime() as runtime, AsyncExitStack() as stack:
        model = await runtime.load(fused_decoder(), state=FUSED)  # Four mappings a sequence.
        for _ in range(3):
            await stack.enter_async_context(model.sequence(wait=False))
        with pytest.raises(opstage.OverloadedError):
            await stack.enter_async_context(model.sequence(wait=False))


async def test_after_a_failed_allocation_opening_is_refused_and_others_go_on(tmp_path):
    (source := tmp_path / "small.c").write_text("""
        #include <stdlib.h>
        void* take(size_t n, int device, void* stream) { return n > 50000 ? 0 : malloc(n); }
        void give(void* block, size_t size, int device, void* stream) { free(block); }
    """)
    allocator = opstage.PluggableAllocator(source, "take", "give")
    hungry = model_of("g (float[n] x) => (float[n] y) { y = Neg(x) }")
    async with opstage.open_runtime(allocator=allocator) as runtime, AsyncExitStack() as stack:
        model = await runtime.load(WIDE, state=SUM)
        sequences = [await stack.enter_async_context(model.sequence()) for _ in range(4)]
        with pytest.raises(opstage.OutOfMemoryError):
            await (await runtime.load(hungry, name="hungry")).run({"x": [0.0] * 13000})
        with pytest.raises(opstage.OverloadedError):
            await stack.enter_async_context(model.sequence(wait=False))
        assert [await total(sequence, 3) for sequence in sequences] == [3] * 4


@pytest.mark.parametrize(
    ("membership", "files", "free"),
    [
        ("0::/a", {"a/memory.max": "max", "a/memory.stat": "anon 5"}, 1000 * 1024),
        ("0::/a/b", {"a/memory.max": "900", "a/memory.stat": "anon 50\nfile 700\nshmem 9"}, 841),
        (
            "4:memory:/",
            {"memory/memory.limit_in_bytes": "900", "memory/memory.stat": "rss 1\ntotal_rss 30"},
            870,
        ),
    ],
)
def test_free_memory_is_the_least_that_any_limit_leaves(tmp_path, membership, files, free):
    for name, text in (
        files | {"self/cgroup": membership, "meminfo": "MemAvailable: 1000 kB"}
    ).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert room.read_free_memory(tmp_path, tmp_path) == free
