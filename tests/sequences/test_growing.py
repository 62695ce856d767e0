"""Caches that grow: in place, by Concat, and in a merged decoder."""

import os
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import anyio
import numpy as np
import pytest
from msgspec.structs import replace
from numpy.testing import assert_allclose

import opstage
from opstage.device.sequences import room
from tests.crowd import Spy, open_crowd
from tests.sequences.models import (
    CACHE,
    CONCAT,
    FUSED,
    MERGED,
    VOCABULARY,
    Alone,
    concat_decoder,
    drive,
    fused_decoder,
    maskless_decoder,
    tokens,
)

DECODERS = {"fused": (fused_decoder(), FUSED), "concat": (concat_decoder(), CONCAT)}
both = pytest.mark.parametrize("kind", DECODERS)
SPIED = fused_decoder("seen = demo.Spy(h2) logits = MatMul(seen, head)")
TOKEN_BYTES = 4 * 16 * 4
"""Of the fused decoder's four caches."""


def chats(count=6, steps=20):
    return [tokens(n, 1 + 7 * n, *[1] * (steps + 3 * n), 3, 1) for n in range(count)]


async def load(runtime, kind, **options):
    graph, state = DECODERS[kind]
    return await runtime.load(graph, **{"state": state, "batching": opstage.Batching()} | options)


def assert_same(outputs, right):
    assert_allclose(outputs["logits"], right["logits"], 1e-4, 1e-4, strict=True)


@both
async def test_sequences_at_different_positions_share_runs(kind):
    async with opstage.open_runtime(threads=1) as runtime:
        model = await load(runtime, kind)
        alone = partial(Alone, DECODERS[kind][0])
        stats = await drive(model, chats(), alone, outputs=["logits"])
        assert (await model.memory_stats()).allocated_bytes == 0
    assert (stats.batching.state, stats.batching.padding) == ("proved", "passed")
    assert stats.completed == sum(map(len, chats()))


@both
@pytest.mark.parametrize("options", [{"batching": None}, {"isolate": True}])
async def test_decoders_work_unbatched_and_isolated(kind, options):
    async with opstage.open_runtime() as runtime:
        model = await load(runtime, kind, **options)
        await drive(model, chats(3, 5), partial(Alone, DECODERS[kind][0]))


async def test_an_output_that_grows_with_the_position_is_never_padded():
    async with opstage.open_runtime(threads=1) as runtime:
        model, alone = await load(runtime, "concat"), partial(Alone, concat_decoder())
        await drive(model, chats(), alone, outputs=["logits"])
        stats = await drive(model, chats(), alone, outputs=["attention", "present.0"])
    assert stats.batching.padding == "passed"


async def test_a_model_that_padding_would_mislead_joins_only_equal_positions():
    graph = concat_decoder(positions=False)
    async with opstage.open_runtime(threads=1) as runtime:
        model = await runtime.load(graph, state=FUSED, batching=opstage.Batching())
        before = await drive(model, chats(), partial(Alone, graph), outputs=["logits"])
        level = [tokens(n, 2, 1, 1) for n in range(7)]
        after = await drive(model, level, partial(Alone, graph), outputs=["logits"])
    assert (after.batching.state, after.batching.padding) == ("proved", "stopped")
    assert "at different positions" in after.batching.cause
    assert max(after.batch_sizes) == 7 > max(before.batch_sizes)


async def test_a_decoder_with_no_mask_joins_at_different_positions_and_is_otherwise_unchanged():
    graph, state = maskless_decoder(), opstage.State(CACHE, capacity=300)
    async with opstage.open_runtime(threads=1) as runtime:
        model = await runtime.load(graph, state=state, batching=opstage.Batching())
        stats = await drive(model, chats(), partial(Alone, graph))
        bare = await runtime.load(graph, name="bare")
        assert model.signature == bare.signature
        caches = np.float32(np.random.default_rng(0).normal(size=(2, 3, 2, 5, 8)))
        inputs = {"ids": [[1, 2]] * 3, "past.key": caches[0], "past.value": caches[1]}
        assert_same(await model.run(inputs), await bare.run(inputs))
    assert stats.batching.padding == "passed"


async def test_a_mask_that_misses_a_use_of_the_length_misleads_no_caller():
    graph = maskless_decoder(
        "at = Cast<to = 1>(end) scaled = Mul(flat, at) logits = MatMul(scaled, head)"
    )
    async with opstage.open_runtime(threads=1) as runtime:
        state = opstage.State(CACHE, capacity=300)
        model = await runtime.load(graph, state=state, batching=opstage.Batching())
        stats = await drive(model, chats(), partial(Alone, graph))
    assert stats.batching.padding == "stopped"


@pytest.mark.parametrize("frames", [3, 1100])
async def test_a_merged_decoder_keeps_what_its_first_step_set(frames):
    random, scripts = np.random.default_rng(0), []
    for n in range(6):
        first, *later = tokens(n, 3 + n // 4, *[1] * (4 + n))
        audio = np.float32(random.normal(-n, 1, (1, frames, 16)))
        scripts.append([first | {"audio": audio}, *(t | {"audio": audio[:, :0]} for t in later)])
    async with opstage.open_runtime(threads=1) as runtime:
        state = opstage.State(CACHE, capacity=20)
        model = await runtime.load(MERGED, state=state, batching=opstage.Batching())
        stats = await drive(model, scripts, partial(Alone, MERGED))
        assert (await model.memory_stats()).allocated_bytes == 0
    assert (stats.batching.state, stats.batching.padding) == ("proved", "off")
    assert max(stats.batch_sizes) > 1


@both
async def test_a_step_past_capacity_or_one_that_fails_leaves_the_cache_as_it_was(kind):
    plain = Alone(DECODERS[kind][0])
    async with opstage.open_runtime() as runtime:
        model = await load(runtime, kind, state=replace(DECODERS[kind][1], capacity=200))
        async with model.sequence() as sequence:
            prompt, long, rest, extra = tokens(0, 10, 191, 190, 1)
            assert_same(await sequence.run(prompt), plain.run(prompt))
            with pytest.raises(opstage.InvalidInputError, match=r"10 tokens, and 191 more.* 200"):
                await sequence.run(long)
            async with model.sequence():  # In company, this prompt fails in its third part.
                with pytest.raises(opstage.RunError):
                    await sequence.run({"ids": [[1] * 150 + [VOCABULARY]]}, outputs=["logits"])
                assert_same(await sequence.run(rest, outputs=["logits"]), plain.run(rest))
            with pytest.raises(opstage.InvalidInputError, match="capacity of 200"):
                await sequence.run(extra)


@both
async def test_a_cache_that_was_asked_for_starts_another_sequence(kind):
    plain = Alone(DECODERS[kind][0])
    prompt, token = tokens(0, 9, 1)
    async with opstage.open_runtime() as runtime:
        model = await load(runtime, kind)
        async with model.sequence() as sequence:
            saved = await sequence.run(prompt, outputs=list(plain.carry))
        initial = {plain.carry[name]: value for name, value in saved.items()}
        async with model.sequence(initial) as sequence:
            plain.run(prompt)
            assert_same(await sequence.run(token), plain.run(token))


@both
async def test_tokens_run_between_the_parts_of_a_long_prompt(kind):
    (prompt, after), (token,) = tokens(0, 200, 1), tokens(1, 1)
    spied = concat_decoder(last="copy = demo.Spy(flat) logits = MatMul(copy, head)")
    graph, plain = SPIED if kind == "fused" else spied, Alone(DECODERS[kind][0])
    async with opstage.open_runtime(threads=1) as runtime:
        model = await runtime.load(graph, ops=[(spy := Spy()).op], state=DECODERS[kind][1])
        tried = len(spy.shapes)
        assert (await model.stats()).completed == 0
        spy.hold()
        async with model.sequence() as long, model.sequence() as short:
            async with open_crowd(spy) as crowd:
                call = await crowd.start(partial(long.run, outputs=["logits"]), prompt)
                await spy.entered(tried + 1)
                await crowd.start(short.run, token)
            lengths = [shape[1] for shape in spy.shapes[tried:]]
            assert_same(call.outcome, plain.run(prompt))
            assert_same(await long.run(after), plain.run(after))
    assert sorted(lengths) == [1, 8, 64, 64, 64]
    assert lengths[1] == 1


@pytest.mark.parametrize(
    "change",
    [
        {"seen": "Identity(spread)"},
        {
            "last": """codes, scale, zero = DynamicQuantizeLinear(flat)
                       rounded = DequantizeLinear(codes, scale, zero)
                       logits = MatMul(rounded, head)"""
        },
    ],
)
async def test_a_prompt_is_run_whole_if_its_tokens_depend_on_later_ones(change):
    graph = concat_decoder(**change)
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(graph, state=CONCAT)
        scripts = [tokens(n, 200, 1) for n in range(2)]
        stats = await drive(model, scripts, partial(Alone, graph), outputs=["logits"])
    assert stats.batch_sizes == {1: 4}


async def test_a_prompt_is_run_whole_if_an_output_is_not_for_each_token():
    last = """minus = Constant<value = int64[1] {-1}>()
              final = Gather<axis = 1>(h2, minus) logits = MatMul(final, head)"""
    for declared in "batch, 1, 50", "batch, length, 50":
        graph = fused_decoder(last, declared)
        async with opstage.open_runtime() as runtime:
            model = await runtime.load(graph, state=FUSED)
            await drive(model, [tokens(n, 200, 1) for n in range(2)], partial(Alone, graph))


async def test_a_cache_in_place_takes_memory_for_its_tokens_and_is_never_copied(monkeypatch):
    monkeypatch.setattr(room, "free_memory", lambda: 1 << 40)

    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")

    async with opstage.open_runtime(threads=1) as runtime, AsyncExitStack() as stack:
        model = await load(runtime, "fused", state=replace(FUSED, capacity=100_000))
        sequences = [await stack.enter_async_context(model.sequence()) for _ in range(40)]
        await sequences[0].run(*tokens(0, 1))
        before = resident()
        for sequence in sequences[1:]:
            await sequence.run(*tokens(0, 1))
        assert resident() - before < 100_000 * TOKEN_BYTES * 4  # A tenth of their capacity.
        assert (await model.memory_stats()).allocated_bytes == 40 * 16 * TOKEN_BYTES

    async with opstage.open_runtime(threads=1) as runtime:
        model = await load(runtime, "fused", state=replace(FUSED, capacity=500))
        async with model.sequence() as one, model.sequence() as other:
            await one.run(*tokens(0, 480))
            await other.run(*tokens(1, 440))
            held = (await model.memory_stats()).allocated_bytes
            await runtime.reset_peak_memory_stats()
            async with anyio.create_task_group() as group:
                for sequence in one, other:
                    group.start_soon(sequence.run, *tokens(2, 1))
            assert 2 in (await model.stats()).batch_sizes
            assert (await model.memory_stats()).peak_allocated_bytes < 1.2 * held


async def test_a_cancelled_step_leaves_no_trace_in_a_cache_in_place():
    plain, (prompt, lost, token) = Alone(fused_decoder()), tokens(0, 5, 4, 1)
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(SPIED, ops=[(spy := Spy()).op], state=FUSED)
        async with model.sequence() as sequence:
            assert_same(await sequence.run(prompt), plain.run(prompt))
            spy.hold()
            async with open_crowd(spy) as crowd:
                call = await crowd.start(sequence.run, lost)
                await spy.entered(2)  # Both layers have written to their caches.
                await call.cancel()
            assert_same(await sequence.run(token), plain.run(token))
