"""State of a fixed size, and the rules that hold for every sequence."""

import os
import signal
from contextlib import AsyncExitStack

import anyio
import numpy as np
import pytest

import opstage
from tests.crowd import POISON, Spy, open_crowd, queued, row, together, value_of
from tests.sequences.models import PLAIN_SUM, RECURRENT, SPIED_SUM, SUM, Alone, drive
from tests.support import model_of

isolated_or_not = pytest.mark.parametrize("isolate", [False, True])
AXES = opstage.Batching(axes={"state": 1, "stateN": 1})


async def total(sequence, value=0, **options):
    return -value_of(await sequence.run(row(value), **options))


async def spied(runtime, spy, **options):
    return await runtime.load(SPIED_SUM, ops=[spy.op], state=SUM, **options)


@isolated_or_not
@pytest.mark.parametrize("batching", [None, AXES])
async def test_each_stream_gets_the_answers_that_it_would_alone(batching, isolate):
    random = np.random.default_rng(0)
    scripts = [[{"x": x} for x in np.float32(random.random((n, 1, 4)))] for n in range(5, 17)]
    async with opstage.open_runtime(threads=1) as runtime:
        state = opstage.State({"stateN": "state"})
        model = await runtime.load(RECURRENT, state=state, batching=batching, isolate=isolate)
        zeros = np.zeros((1, 1, 8), np.float32)
        stats = await drive(model, scripts, lambda: Alone(RECURRENT, lambda n: n[:-1], state=zeros))
    assert (stats.completed, stats.sequences) == (sum(map(len, scripts)), 0)
    if not isolate:
        assert (max(stats.batch_sizes) > 1) == bool(batching)


async def test_requests_without_sequences_join_on_their_own_axes():
    random = np.random.default_rng(0)
    requests = [
        {"x": np.float32(random.random((n, 4))), "state": np.float32(random.random((1, n, 8)))}
        for n in (1, 2, 3, 40)
    ]
    async with opstage.open_runtime(threads=1) as runtime:
        model = await runtime.load(RECURRENT, batching=AXES)
        answers, stats = await together(model, requests), await model.stats()
    assert (stats.batching.state, stats.batch_sizes) == ("proved", {6: 1, 32: 1, 8: 1})
    session = Alone(RECURRENT).session
    for request, answer in zip(requests, answers, strict=True):
        for got, right in zip(answer.values(), session.run(None, request), strict=True):
            np.testing.assert_allclose(got, right, atol=1e-5, strict=True)


@pytest.mark.parametrize(("axis", "outcome"), [(0, "passed"), (1, "single")])
async def test_the_trial_follows_rows_on_another_axis(axis, outcome):
    @opstage.op("demo", "Sum", "float32 -> float32", row_wise=True)
    class Sum:
        def execute(self, ctx):
            ctx.output(0, ctx.input(0).shape)[...] = ctx.input(0).cumsum(axis)

    graph = model_of("g (float[3, n] x) => (float[3, n] y) { y = demo.Sum(x) }")
    warmup = {"x": np.arange(1, 13, dtype=np.float32).reshape(3, 4)}
    async with opstage.open_runtime() as runtime:
        batching = opstage.Batching(axes={"x": 1, "y": 1})
        model = await runtime.load(graph, ops=[Sum], batching=batching, warmup=warmup)
        assert (await model.stats()).batching.state == outcome


@isolated_or_not
async def test_state_starts_from_initial_and_comes_back_only_if_asked_for(isolate):
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(PLAIN_SUM, state=SUM, isolate=isolate, warmup=row(9))
        async with model.sequence({"total": [[10]]}) as sequence:
            assert [info.name for info in sequence.inputs] == ["x"]
            assert list(await sequence.run({"x": [[1]]})) == ["y"]
            after = (await sequence.run(row(2), outputs=["after"]))["after"]
            assert after == 13
            after[...] = 0  # It is the caller's own copy.
            assert (await total(sequence), sequence.steps) == (13, 3)
        async with model.sequence() as sequence:
            assert await total(sequence) == 0
        with pytest.raises(opstage.ClosedError, match="has ended"):
            await sequence.run(row(1))


async def test_one_sequences_steps_run_in_the_order_of_their_calls():
    async with opstage.open_runtime() as runtime:
        model = await spied(runtime, spy := Spy(held=True))
        async with model.sequence() as sequence, open_crowd(spy) as crowd:
            calls = [await crowd.start(total, sequence, value) for value in (1, 2, 4, 8)]
            await calls[2].cancel()
    assert [call.outcome for call in calls] == [1, 3, None, 11]
    assert spy.most_inside == 1


async def test_a_step_that_fails_changes_nothing_and_harms_no_mate():
    async with opstage.open_runtime(threads=1) as runtime, AsyncExitStack() as stack:
        model = await spied(runtime, spy := Spy(), batching=opstage.Batching())
        sequences = [await stack.enter_async_context(model.sequence()) for _ in range(3)]
        for values in (1, 2, 3), (10, POISON, 30):
            async with open_crowd() as crowd:
                calls = [crowd.start_soon(total, *p) for p in zip(sequences, values, strict=True)]
        assert any(POISON in x and len(x) == 3 for x in spy.seen)
        assert isinstance(calls[1].outcome, opstage.RunError)
        assert [await total(sequence) for sequence in sequences] == [11, 2, 33]


async def test_a_cancelled_step_changes_nothing_and_the_next_waits_for_its_end():
    async with opstage.open_runtime(threads=2) as runtime:
        model = await spied(runtime, spy := Spy(), batching=opstage.Batching())
        async with model.sequence() as sequence:
            await total(sequence, 1)
            spy.hold()
            async with open_crowd(spy) as crowd:
                call = await crowd.start(total, sequence, 10)
                await spy.entered(2)
                await call.cancel()
                with pytest.raises(TimeoutError, match="within its timeout"):
                    await total(sequence, 100, timeout=0.01)
                call = await crowd.start(total, sequence, 2)
                await queued(model, 1)
        assert (call.outcome, spy.values, spy.most_inside) == (3, [1, 10, 2], 1)
        stats = await model.stats()
    assert (stats.completed, stats.cancelled) == (2, 2)


@isolated_or_not
async def test_only_steps_that_return_count_however_late_they_are_cancelled(isolate):
    async def stream(seed):
        random, right = np.random.default_rng(seed), 0
        async with model.sequence() as sequence:
            for value in range(150):
                with anyio.move_on_after(random.random() ** 4 * 2e-3):
                    answer = await total(sequence, value)
                    assert answer == (right := right + value)
            assert await total(sequence) == right

    async with opstage.open_runtime() as runtime:
        options = {"state": SUM, "batching": opstage.Batching(), "isolate": isolate}
        model = await runtime.load(PLAIN_SUM, **options)
        async with anyio.create_task_group() as group:
            for seed in range(4):
                group.start_soon(stream, seed)


async def test_a_lone_caller_of_brief_steps_still_times_out_and_keeps_its_state():
    graph = model_of("""g (float[n, 1] x, int64 turns, float[n, 1] total)
        => (float[n, 1] y, float[n, 1] after) {
        spun = Loop(turns, "", x) <body = same (int64 i, bool on, float[n, 1] a)
            => (bool again, float[n, 1] b) { again = Identity(on)  b = Abs(a) }>
        after = Add(total, spun)  y = Neg(after) }""")
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(graph, state=SUM)
        async with model.sequence() as sequence:
            brief = row(1) | {"turns": np.array(40)}
            for _ in range(300):
                await sequence.run(brief)
            with pytest.raises(TimeoutError):
                await sequence.run(brief | {"turns": np.array(1 << 60)}, timeout=0.01)
            assert value_of(await sequence.run(brief)) == -301


async def test_a_high_step_passes_those_that_queued_before_it():
    async with opstage.open_runtime(threads=1) as runtime, AsyncExitStack() as stack:
        model = await spied(runtime, spy := Spy(held=True), max_concurrency=1)
        first, low, high = [await stack.enter_async_context(model.sequence()) for _ in range(3)]
        async with open_crowd(spy) as crowd:
            await crowd.start(total, first, 1)
            await spy.entered()
            await crowd.start(total, low, 2, priority="low")
            await crowd.start(total, high, 3, priority="high")
    assert spy.values == [1, 3, 2]


async def test_steps_stop_joining_if_an_op_mixes_them_and_no_caller_sees_it():
    @opstage.op("demo", "Spy", "float32 -> float32", row_wise=True)
    class Mixes:
        def execute(self, ctx):
            ctx.output(0, ctx.input(0).shape)[...] = ctx.input(0).cumsum(0)

    async with opstage.open_runtime(threads=1) as runtime:
        model = await runtime.load(SPIED_SUM, ops=[Mixes], state=SUM, batching=opstage.Batching())
        scripts = [[row(value)] * 4 for value in (1, 2, 3)]
        zeros = np.zeros((1, 1), np.float32)
        stats = await drive(model, scripts, lambda: Alone(PLAIN_SUM, SUM.carry.get, total=zeros))
    assert (stats.batching.state, stats.completed) == ("single", 12)
    assert "when steps were joined" in stats.batching.cause


async def test_a_sequence_keeps_its_version_through_a_swap():
    doubling = model_of("""
        g (float[n, 1] x, float[n, 1] total) => (float[n, 1] y, float[n, 1] after)
        { after = Sum(total, x, x) y = Neg(after) }""")
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(PLAIN_SUM, state=SUM)
        async with model.sequence() as old:
            await total(old, 1)
            await model.swap(doubling)
            async with model.sequence() as new:
                assert (await total(old, 2), await total(new, 2)) == (3, 4)
                assert (old.version, new.version, (await model.stats()).sequences) == (1, 2, 2)


WIDE = model_of("""g (float[n, 1] x, float[n, 1024] total) => (float[n, 1] y, float[n, 1024] after)
    { one = Constant<value = int64[1] {1}>()
      after = Add(total, x) m = ReduceMax(after, one) y = Neg(m) }""")


@isolated_or_not
async def test_when_memory_is_short_opening_waits_or_is_refused_and_others_go_on(isolate):
    async def late():
        async with model.sequence() as sequence:
            return await total(sequence, 5)

    async with opstage.open_runtime() as runtime, open_crowd() as crowd:
        options = {"batching": opstage.Batching(), "memory_limit": 3 * 16384, "isolate": isolate}
        model = await runtime.load(WIDE, state=SUM, **options)
        async with AsyncExitStack() as stack:
            sequences = [await stack.enter_async_context(model.sequence()) for _ in range(3)]
            with pytest.raises(opstage.OverloadedError, match="3 open sequences"):
                await stack.enter_async_context(model.sequence(wait=False))
            impatient, waiting = await crowd.start(late), await crowd.start(late)
            await impatient.cancel()
            for right in 1, 2, 3:
                calls = [crowd.start_soon(total, sequence, 1) for sequence in sequences]
                assert [await call.wait() for call in calls] == [right] * 3
            assert (await model.memory_stats()).allocated_bytes >= 3 * 4096
            assert not waiting.ended.is_set()
        assert await waiting.wait() == 5
        assert (await model.memory_stats()).allocated_bytes == 0


async def test_state_that_could_never_fit_is_refused_at_once():
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(WIDE, state=SUM, memory_limit=8192)
        with pytest.raises(opstage.OutOfMemoryError, match="half of memory_limit"):
            await model.sequence().__aenter__()


async def test_an_unload_ends_open_sequences_and_those_that_wait():
    async with opstage.open_runtime() as runtime, open_crowd() as crowd:
        model = await runtime.load(WIDE, state=SUM, memory_limit=16384)
        async with model.sequence() as sequence:
            await total(sequence, 1)
            waiting = await crowd.start(model.sequence().__aenter__)
            await model.unload()
            assert (await runtime.memory_stats()).allocated_bytes == 0
            with pytest.raises(opstage.ClosedError, match="unloaded"):
                await total(sequence)
        assert isinstance(await waiting.wait(), opstage.ClosedError)


async def test_a_dead_workers_sequences_end_and_never_restart_from_zeros():
    async def started():
        async for event in events:
            if isinstance(event, opstage.events.WorkerStarted):
                return event.pid

    async with opstage.open_runtime() as runtime, runtime.events() as events:
        model = await runtime.load(PLAIN_SUM, state=SUM, isolate=True)
        async with model.sequence() as old:
            await total(old, 1)
            os.kill(await started(), signal.SIGKILL)
            await started()
            async with model.sequence() as new:
                for _ in range(2):
                    with pytest.raises(opstage.WorkerDiedError, match="state was lost"):
                        await total(old, 1)
                assert await total(new, 2) == 2


@isolated_or_not
async def test_bad_steps_and_bad_first_values_are_refused(isolate):
    async with opstage.open_runtime() as runtime:
        options = {"state": SUM, "batching": opstage.Batching(), "isolate": isolate}
        model = await runtime.load(PLAIN_SUM, **options)
        for initial, message in (
            (row(1), "'x', which is not a carried input; those are total"),
            ({"total": [[1], [2]]}, r"one sequence's is \(1, 1\)"),
            ({"total": [1]}, "rank 1 and not 2"),
        ):
            with pytest.raises(opstage.InvalidInputError, match=message):
                await model.sequence(initial).__aenter__()
        async with model.sequence() as sequence:
            for inputs, message in (
                (row(1) | {"total": row(1)["x"]}, "'total' is supplied by the sequence"),
                (row(1, rows=2), "a step has one row"),
                ({}, "'x' is missing"),
            ):
                with pytest.raises(opstage.InvalidInputError, match=message):
                    await sequence.run(inputs)
            assert await total(sequence, 1) == 1
        assert (await model.stats()).rejected == 3
        assert value_of(await model.run(row(1) | {"total": [[2]]})) == -3


async def test_a_model_without_state_has_no_sequences():
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(PLAIN_SUM)
        with pytest.raises(ValueError, match="load it with state="):
            await model.sequence().__aenter__()
