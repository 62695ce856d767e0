"""Whether requests are joined is decided by evidence, and no caller pays for the experiment."""

import logging
import threading
import time

import anyio
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opstage
from opstage import _core
from opstage.actors.executor.messages import Drain, Run
from opstage.device.stats import core_stats
from opstage.events import BatchingStopped
from tests.crowd import ROWS, TOKENS, Spy, batching, open_crowd, row, together, value_of
from tests.support import minilm, model_of

RANDOM = np.random.default_rng(0)


def rows(*lengths):
    return [{"x": RANDOM.random((1, length), "f") + 1} for length in lengths]


def claims_row_wise(function):
    @opstage.op("demo", "Spy", "float32 -> float32", row_wise=True)
    class Op:
        def execute(self, ctx):
            y = function(ctx.input(0))
            ctx.output(0, y.shape)[...] = y

    return Op


async def status(model):
    return (await model.stats()).batching


async def drive(model, solo, make, done):
    """Send rounds of requests until the status is as wanted. Every answer must be the solo one."""
    with anyio.fail_after(30):
        while not done(await status(model)):
            requests = make()
            for request, answer in zip(requests, await together(model, requests), strict=True):
                assert_allclose(answer["y"], solo(request["x"]), rtol=1e-5, strict=True)


async def stops(events):
    return [event async for event in events if isinstance(event, BatchingStopped)]


async def test_a_model_without_batching_has_no_status():
    async with opstage.open_runtime() as runtime:
        assert await status(await runtime.load(ROWS, ops=[Spy().op])) is None


async def test_an_op_that_says_it_is_row_wise_is_joined_once_traffic_has_shown_it():
    async with opstage.open_runtime(threads=1) as runtime:
        model = await runtime.load(TOKENS, ops=[Spy().op], batching=batching(), name="m")
        on_trial = await status(model)
        await together(model, rows(3, 3, 3))
        assert (await model.stats()).batch_sizes == {1: 3}
        await drive(model, np.copy, lambda: rows(3, 3), lambda now: now.state == "passed")
        await together(model, rows(3, 3, 3, 3, 3))
        stats = await model.stats()
    assert (on_trial.state, on_trial.output) == ("trial", "y")
    assert "demo::Spy" in on_trial.cause
    assert stats.batching == opstage.BatchingStatus("m", "passed", "off")
    assert stats.batch_sizes[5] == 1
    assert stats.run_latency.count == sum(stats.batch_sizes.values())


async def test_equal_rows_are_no_evidence():
    centre = claims_row_wise(lambda x: x - x.mean(0))
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(ROWS, ops=[centre], batching=batching())
        for _ in range(5):
            await together(model, [row(1)] * 8)
        stats = await model.stats()
    assert (stats.batching.state, stats.batch_sizes) == ("trial", {1: 40})


async def test_warm_up_inputs_end_the_trial_before_any_traffic():
    warmup = {"x": RANDOM.random((4, 3), "f")}
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(TOKENS, ops=[Spy().op], batching=batching(), warmup=warmup)
        assert (await status(model)).state == "passed"


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.mean(0),
        lambda x: x * len(x),
        lambda x: np.cumsum(x, 0),
        lambda x: x[::-1],
        lambda x: x + (len(x) > 8),
        lambda x: x.sum(0, keepdims=True),
        lambda x: x.reshape(1, 3),
    ],
    ids=["mean", "count", "earlier rows", "order", "only when large", "one row out", "fails"],
)
async def test_a_false_claim_is_found_out_and_said_once_and_nobody_gets_a_wrong_answer(
    function, caplog
):
    async with opstage.open_runtime() as runtime:
        async with runtime.events() as events:
            ops = [claims_row_wise(function)]
            model = await runtime.load(TOKENS, ops=ops, batching=batching(), name="liar")
            await drive(model, function, lambda: rows(*[3] * 12), lambda now: now.state != "trial")
            await together(model, rows(*[3] * 12))
        stats = await model.stats()
    [event] = await stops(events)
    [record] = [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert (event.model, event.output, event.padding_only) == ("liar", "y", False)
    assert stats.batching == opstage.BatchingStatus("liar", "single", "off", "y", event.cause)
    assert "output 'y'" in event.cause and "demo::Spy" in event.cause
    assert record.getMessage() == f"requests to model 'liar' are not joined: {event.cause}"
    assert set(stats.batch_sizes) == {1}


async def test_answers_are_still_checked_after_the_trial():
    def rare(x):
        return x + (x > 100).any()

    warmup = {"x": RANDOM.random((4, 1), "f")}
    async with opstage.open_runtime(threads=1) as runtime:
        ops = [claims_row_wise(rare)]
        model = await runtime.load(ROWS, ops=ops, batching=batching(), warmup=warmup)
        assert (await status(model)).state == "passed"
        answers = await together(model, [row(1), row(200), row(3)])
        assert (await status(model)).state == "single"
    assert [value_of(answer) for answer in answers] == [1, 201, 3]


@pytest.mark.parametrize("declared", [False, True])
async def test_an_op_with_state_sees_each_row_once_unless_the_user_calls_it_row_wise(declared):
    seen = []

    @opstage.op("demo", "Spy", "float32 -> float32")
    class Tally:
        def execute(self, ctx):
            seen.extend((x := ctx.input(0))[:, 0].tolist())
            if (x < 0).any():
                raise ValueError("negative")
            ctx.output(0, x.shape)[...] = x

    options = batching(4, row_wise=["demo::Spy"] if declared else [])
    async with opstage.open_runtime(threads=1) as runtime:
        async with runtime.events() as events:
            model = await runtime.load(ROWS, ops=[Tally], batching=options)
        answers = await together(model, [row(1), row(2), row(-1), row(3), row(4, rows=9)])
        now = await status(model)
    assert isinstance(answers.pop(2), opstage.RunError)
    assert [value_of(answer) for answer in answers] == [1, 2, 3, 4]
    if declared:
        assert now.state == "trial" and not await stops(events)
    else:
        assert sorted(seen) == [-1, 1, 2, 3, *[4] * 9]
        assert [event.cause for event in await stops(events)] == [now.cause]
        assert "row_wise=['demo::Spy']" in now.cause


@pytest.mark.parametrize("isolate", [False, True])
async def test_a_model_that_counts_its_padding_is_joined_only_at_equal_lengths(isolate):
    mean = model_of("""
        g (float[n, s] x) => (float[n, 1] y) <int64[1] axes = {1}> { y = ReduceMean(x, axes) }""")
    requests = rows(4, 5, 4, 5, 6)
    async with opstage.open_runtime(threads=1) as runtime:
        async with runtime.events() as events:
            model = await runtime.load(mean, batching=batching(pad="s"), isolate=isolate)
        answers = await together(model, requests)
        stats = await model.stats()
    for request, answer in zip(requests, answers, strict=True):
        assert_allclose(answer["y"], request["x"].mean(1, keepdims=True), rtol=1e-6)
    [event] = await stops(events)
    assert event.padding_only and "when 's' was padded" in event.cause
    assert (stats.batching.state, stats.batching.padding) == ("proved", "stopped")
    assert isolate or stats.batch_sizes == {2: 2, 1: 1}


async def test_a_masked_mean_is_padded():
    mean = model_of("""
        g (float[n, s] x, float[n, s] mask) => (float[n, 1] y) <int64[1] axes = {1}>
        { kept = Mul(x, mask)  total = ReduceSum(kept, axes)  count = ReduceSum(mask, axes)
          y = Div(total, count) }""")
    requests = [r | {"mask": np.ones_like(r["x"])} for r in rows(4, 5, 6)]
    async with opstage.open_runtime(threads=1) as runtime:
        model = await runtime.load(mean, batching=batching(pad="s"))
        answers = await together(model, requests)
        stats = await model.stats()
    for request, answer in zip(requests, answers, strict=True):
        assert_allclose(answer["y"], request["x"].mean(1, keepdims=True), rtol=1e-6)
    assert (stats.batching.padding, stats.batch_sizes) == ("passed", {3: 1})


async def test_a_request_that_waits_for_a_check_can_be_cancelled():
    spy = Spy()
    warmup = {"x": RANDOM.random((4, 1), "f")}
    async with opstage.open_runtime(threads=1) as runtime:
        model = await runtime.load(ROWS, ops=[spy.op], batching=batching(), warmup=warmup)
        before = len(spy.seen)
        spy.hold()
        async with open_crowd(spy) as crowd:
            calls = [crowd.start_soon(model.run, row(n)) for n in (1, 2)]
            spy.permit()
            await spy.entered(before + 2)
            await calls[0].cancel()
        stats = await model.stats()
    assert (calls[0].outcome, value_of(calls[1].outcome)) == (None, 2)
    assert (stats.completed, stats.cancelled, stats.running) == (2, 1, 0)


async def test_a_caller_that_leaves_and_reuses_its_input_does_not_stop_the_joining():
    spy, warmup = Spy(), {"x": RANDOM.random((4, 1), "f")}
    async with opstage.open_runtime(threads=1) as runtime:
        model = await runtime.load(ROWS, ops=[spy.op], batching=batching(), warmup=warmup)
        spy.hold()
        executor, requests = model._executor, [row(1), row(2)]
        leaving, staying = replies = [executor.own_reply() for _ in requests]
        for inputs, reply in zip(requests, replies, strict=True):
            reply.will_poll = True
            executor.deliver(Run(inputs), reply)
        leaving.poll(False)
        spy.release()
        # The loop is kept from the answers until the first caller has left.
        while 2 not in core_stats(executor._core).batch_sizes:
            time.sleep(0.001)
        leaving.abandon()
        requests[0]["x"][...] = 7
        assert value_of(await executor.supervisor.wait(staying)) == 2
        await executor.ask(Drain())
        stats = await model.stats()
    assert (stats.batching.state, stats.batch_sizes[2], stats.cancelled) == ("passed", 1, 1)


@pytest.mark.parametrize(("strings", "state"), [(2, "passed"), (20_000, "trial")])
async def test_rows_with_too_many_strings_for_the_loop_are_not_tried(strings, state):
    source = model_of("g (string[n, k] s, float[n, 1] x) => (float[n, 1] y) { y = demo.Spy(x) }")
    warmup = {"s": np.full((4, strings), "a", object), "x": RANDOM.random((4, 1), "f")}
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(source, ops=[Spy().op], batching=batching(), warmup=warmup)
        assert (await status(model)).state == state


@pytest.mark.parametrize(
    "strings", [np.full((3, 20_000), "a", object), [["é" * 400_000]] * 3], ids=["many", "long"]
)
async def test_the_strings_of_a_checked_answer_are_converted_off_the_loop(strings, monkeypatch):
    def noting(function):
        return lambda *args: threads.append(threading.get_ident()) or function(*args)

    source = model_of("""g (string[n, k] s, float[n, 1] x) => (float[n, 1] y, string[n, k] t) {
        y = demo.Spy(x)  t = Identity(s) }""")
    warmup = {"s": np.array([[*"abcd"]], object).T, "x": RANDOM.random((4, 1), "f")}
    threads = []
    async with opstage.open_runtime(threads=1) as runtime:
        model = await runtime.load(source, ops=[Spy().op], batching=batching(2), warmup=warmup)
        for name in "prepare", "measure", "experiment":
            monkeypatch.setattr(_core.Executor, name, noting(getattr(_core.Executor, name)))
        # It has too many rows for one run, so its answer is checked.
        outputs = await model.run({"s": strings, "x": RANDOM.random((3, 1), "f")})
    assert_array_equal(outputs["t"], np.array(strings, object))
    assert len(threads) == 3 and threading.get_ident() not in threads


async def test_an_output_with_no_elements_does_not_stop_the_joining():
    source = model_of("""
        g (float[n, 2] x) => (float[n, 2] y, float[n, 0] none)
        <int64[1] zero = {0}, int64[1] one = {1}>
        { y = Neg(x)  none = Slice(x, zero, zero, one) }""")
    async with opstage.open_runtime(threads=1) as runtime:
        model = await runtime.load(source, batching=batching())
        answers = await together(model, requests := rows(2, 2, 2))
        assert (await model.stats()).batch_sizes == {3: 1}
    for request, answer in zip(requests, answers, strict=True):
        assert_array_equal(answer["y"], -request["x"])
        assert answer["none"].shape == (1, 0)


@pytest.mark.trio_only
async def test_minilm_is_proved_and_its_padding_passes_at_load():
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(minilm(), batching=batching(pad="sequence_length"), name="m")
        assert await status(model) == opstage.BatchingStatus("m", "proved", "passed")
