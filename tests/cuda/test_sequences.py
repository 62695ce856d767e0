"""Sequences on a GPU. The simulator's one kernel is Neg, so ops for the CPU do the rest."""

from contextlib import AsyncExitStack

import anyio
import numpy as np
import pytest

import opstage
from tests.cuda import gpu
from tests.cuda.gpu import open_gpu
from tests.support import model_of

pytestmark = pytest.mark.gpu
STATE = opstage.State({"after": "before"})
FLIP = model_of("""g (float[n, 1] x, float[n, 1024] before) => (float[n, 1] y, float[n, 1024] after)
    { y = Neg(x)  after = Neg(before) }""")
X = {"x": np.ones((1, 1), np.float32)}


@opstage.op("demo", "Plus", "float32, float32 -> float32", row_wise=True)
class Plus:
    def execute(self, ctx):
        total = ctx.input(0) + ctx.input(1)
        ctx.output(0, total.shape)[...] = total


@opstage.op("demo", "Append", "float32, float32, float32 -> float32, float32", row_wise=True)
class Append:
    """Each head's cache gains the tokens, and the answer is the sum of what the mask lets in."""

    def execute(self, ctx):
        x, mask, cache = map(ctx.input, range(3))
        cache = np.concatenate([cache, np.stack([x, 2 * x], 1)], 2)
        ctx.output(0, x.shape)[...] = (cache * mask[:, None]).sum((1, 2))[:, None]
        ctx.output(1, cache.shape)[...] = cache


async def crowd(model, step, count=5):
    """Steps meet by chance, so crowds come until enough have met for the trial to end."""

    async def one(number):
        async with model.sequence() as sequence:
            await step(sequence, number)

    with anyio.fail_after(60):
        while True:
            async with anyio.create_task_group() as group:
                for number in range(1, count + 1):
                    group.start_soon(one, number)
            assert (await model.memory_stats()).allocated_bytes == 0
            stats = await model.stats()
            if "trial" not in (stats.batching.state, stats.batching.padding):
                return stats


@pytest.mark.parametrize("isolate", [False, True])
async def test_state_stays_in_the_gpus_memory_and_is_counted_there(isolate):
    first = np.arange(1024, dtype=np.float32)[None]
    async with open_gpu() as runtime:
        model = await runtime.load(FLIP, state=STATE, isolate=isolate)
        async with model.sequence({"before": first}) as sequence:
            for _ in range(2):
                await sequence.run(X)
            assert (await model.memory_stats()).allocated_bytes == 2 * first.nbytes
            outputs = await sequence.run(X, outputs=["after"])
        assert outputs["after"].tolist() == (-first).tolist()
        assert (await model.memory_stats()).allocated_bytes == 0


async def test_rows_on_another_axis_are_gathered_and_scattered_on_the_gpu():
    async def step(sequence, number):
        for count in range(1, 31):
            outputs = await sequence.run({"x": [[number]]}, outputs=["after"])
            assert outputs["after"].tolist() == [[[number * count] * 3]] * 2

    graph = model_of("""g (float[n, 1] x, float[2, n, 3] before) => (float[2, n, 3] after)
        { a = Neg(x)  b = Neg(before)  c = demo.Plus(b, a)  after = Neg(c) }""")
    async with open_gpu() as runtime:
        batching = opstage.Batching(axes={"before": 1})
        stats = await crowd(
            await runtime.load(graph, ops=[Plus], state=STATE, batching=batching), step
        )
    assert stats.batching.state == "passed"


async def test_caches_of_different_lengths_share_a_run():
    async def step(sequence, number):
        await sequence.run({"x": [[number] * number]})
        for count in range(1, 41):
            outputs = await sequence.run({"x": [[number]]})
            assert outputs["y"].tolist() == [[3 * number * (number + count)]]

    graph = model_of("""
        g (float[n, length] x, float[n, total] mask, float[n, 2, past] before)
        => (float[n, length] y, float[n, 2, total] after)
        { y, after = demo.Append(x, mask, before) }""")
    state = opstage.State({"after": "before"}, capacity=60, mask="mask")
    async with open_gpu() as runtime:
        model = await runtime.load(graph, ops=[Append], state=state, batching=opstage.Batching())
        stats = await crowd(model, step)
    assert stats.batching.padding == "passed"


async def test_state_that_the_graph_passes_through_is_its_sequences_own():
    graph = model_of("""g (float[n, 1] x, float[n, 4] before) => (float[n, 1] y, float[n, 4] after)
        { y = Neg(x)  after = Identity(before) }""")
    async with open_gpu() as runtime:
        model = await runtime.load(graph, state=STATE)
        async with model.sequence({"before": [[1, 2, 3, 4]]}) as sequence:
            for _ in range(3):
                outputs = await sequence.run(X, outputs=["after"])
                assert outputs["after"].tolist() == [[1, 2, 3, 4]]


@pytest.mark.skipif(not gpu.SIMULATED, reason="it shrinks the simulated GPU")
async def test_when_the_gpu_is_short_opening_is_refused_and_open_sequences_are_kept():
    async with open_gpu() as runtime, AsyncExitStack() as stack:
        model = await runtime.load(FLIP, state=STATE)
        sequences = [await stack.enter_async_context(model.sequence()) for _ in range(3)]
        with gpu.capacity(7 * 8192), pytest.raises(opstage.OverloadedError):
            await stack.enter_async_context(model.sequence(wait=False))
        for sequence in sequences:
            assert (await sequence.run(X))["y"] == -1
