import gc
import logging
import random
import weakref
from contextlib import asynccontextmanager

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opstage
from opstage.actors.executor.messages import Drain
from tests.crowd import (
    POISON,
    ROWS,
    TOKENS,
    Spy,
    batching,
    open_crowd,
    queued,
    row,
    together,
    value_of,
)
from tests.loader.graphs import piper
from tests.support import minilm, model_of, one_op, until

pytestmark = pytest.mark.usefixtures("past_trial")


def ramp(*shape, start=1):
    return np.arange(start, start + np.prod(shape), dtype=np.float32).reshape(shape)


async def spied(runtime, source, spy, max_size=32, **options):
    return await runtime.load(source, ops=[spy.op], batching=batching(max_size, **options))


@asynccontextmanager
async def paused_crowd(runtime):
    """Nothing runs until the block ends, so all its calls meet in the queue."""
    scheduler = runtime._services.device._scheduler
    async with open_crowd() as crowd:
        scheduler.pause()
        try:
            yield crowd
        finally:
            scheduler.resume()


async def test_a_lone_request_runs_as_it_came():
    async with opstage.open_runtime() as runtime:
        model = await spied(runtime, TOKENS, spy := Spy(), pad="s")
        outputs = await model.run({"x": ramp(2, 5)})
    assert_array_equal(outputs["y"], ramp(2, 5))
    assert (spy.shapes, outputs.version) == ([(2, 5)], 1)


async def test_a_batch_forms_from_what_queued_while_the_device_was_busy():
    async with opstage.open_runtime(threads=1) as runtime:
        model = await spied(runtime, ROWS, spy := Spy(held=True), max_size=4)
        async with open_crowd(spy) as crowd:
            calls = [await crowd.start(model.run, row(0))]
            await spy.entered()
            calls += [await crowd.start(model.run, row(n)) for n in range(1, 11)]
            busy = await model.stats()
        stats = await model.stats()
    assert [value_of(call.outcome) for call in calls] == spy.values == list(range(11))
    assert {call.outcome.version for call in calls} == {1}
    assert (busy.queue_depth, busy.running) == (10, 1)
    assert stats.batch_sizes == {1: 1, 4: 2, 2: 1}
    assert (stats.completed, stats.queue_latency.count, stats.run_latency.count) == (11, 11, 4)
    assert (stats.queue_depth, stats.running) == (0, 0)


async def test_of_lengths_5_7_and_200_the_short_pair_shares_a_batch():
    requests = [{"x": ramp(1, length)} for length in (5, 200, 7)]
    async with opstage.open_runtime() as runtime:
        model = await spied(runtime, TOKENS, spy := Spy(), pad="s")
        answers = await together(model, requests)
    assert sorted(spy.shapes) == [(1, 200), (2, 7)]
    for request, answer in zip(requests, answers, strict=True):
        assert_array_equal(answer["y"], request["x"], strict=True)


async def test_each_input_has_its_own_padding_on_each_of_its_axes():
    source = model_of("""
        g (float[n, s] x, float[n, s, s] mask, string[n, s] words, int64[n] label)
        => (float[n, s] y, float[n, s, s] m, string[n, s] w, int64[n] l)
        { y = demo.Spy(x)  m = demo.Spy(mask)  w = Identity(words)  l = Neg(label) }""")
    requests = [
        {"x": ramp(1, s), "mask": ramp(1, s, s), "words": [["é"] * s], "label": [s]} for s in (2, 3)
    ]
    async with opstage.open_runtime() as runtime:
        model = await spied(runtime, source, spy := Spy(), pad="s", pad_values={"mask": -np.inf})
        answers = await together(model, requests)
    x, mask = sorted(spy.seen, key=np.ndim)
    assert ((x == 0).sum(), np.isneginf(mask).sum()) == (1, 5)
    for request, answer in zip(requests, answers, strict=True):
        assert_array_equal(answer["y"], request["x"], strict=True)
        assert_array_equal(answer["m"], request["mask"], strict=True)
        assert answer["w"].tolist() == request["words"]
        assert answer["l"].tolist() == [-request["label"][0]]


@pytest.mark.trio_only
@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"ids": 0.5}, r"pad_values\['ids'\] wants one uint8, got 0.5"),
        ({"ids": -1}, "out of its range"),
        ({"ids": "pad"}, "got the str 'pad'"),
        ({"ids": [1, 2]}, r"got shape \(2,\)"),
        ({"ids": None}, "got None"),
        ({"idz": 0}, "names 'idz', which is not an input with the dimension 's'.*ids"),
        ({"k": 0}, "names 'k', which is not an input with the dimension 's'"),
    ],
)
async def test_a_pad_value_that_does_not_fit_is_refused_at_load(values, words):
    source = model_of("g (uint8[n, s] ids, uint8[n, 1] k) => (uint8[n, s] y) { y = Add(ids, k) }")
    async with opstage.open_runtime() as runtime:
        with pytest.raises(opstage.LoadError, match=words):
            await runtime.load(source, batching=batching(pad="s", pad_values=values))
        assert not list(runtime)
        await runtime.load(source, batching=batching(pad="s", pad_values={"ids": np.int64(7)}))


async def test_without_pad_only_equal_shapes_are_joined_and_tokens_are_not_counted():
    async with opstage.open_runtime(threads=1) as runtime:
        model = await spied(runtime, TOKENS, spy := Spy())
        answers = await together(model, [row(n, length=5000 + n % 2) for n in range(16)])
    assert sorted(spy.shapes) == [(8, 5000), (8, 5001)]
    assert [value_of(answer) for answer in answers] == list(range(16))


async def test_one_bad_token_id_among_eight_fails_alone():
    source = model_of("""
        g (int64[n, s] ids) => (float[n, s] y) <float[8] table = {0, 10, 20, 30, 40, 50, 60, 70}>
        { y = Gather(table, ids) }""")
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(source, batching=batching(pad="s"))
        answers = await together(model, [{"ids": [[999999 if n == 5 else n]]} for n in range(8)])
        stats = await model.stats()
    assert isinstance(guilty := answers.pop(5), opstage.RunError)
    assert "999999" in str(guilty)
    assert [value_of(answer) for answer in answers] == [0, 10, 20, 30, 40, 60, 70]
    assert (stats.completed, stats.failed, stats.batch_sizes[8]) == (7, 1, 1)


async def test_a_batch_that_passes_the_memory_limit_is_retried_smaller():
    source = model_of("g (float[n, s] x) => (float[n, s] y) { y = Neg(x) }")
    async with opstage.open_runtime(threads=1) as runtime:
        model = await runtime.load(source, batching=batching(), memory_limit=3 << 20)
        answers = await together(model, [row(n, length=1 << 17) for n in range(8)])
    assert [value_of(answer) for answer in answers] == [-n for n in range(8)]


async def test_200_rows_are_split_and_short_requests_do_not_wait_for_them_all():
    async with opstage.open_runtime(threads=1) as runtime:
        model = await spied(runtime, ROWS, spy := Spy(held=True))
        async with open_crowd(spy) as crowd:
            long = await crowd.start(model.run, {"x": ramp(200, 1)})
            await spy.entered()
            short = [await crowd.start(model.run, row(-n)) for n in (1, 2)]
            for _ in range(4):
                spy.permit()
            assert [value_of(await call.wait()) for call in short] == [-1, -2]
            assert not long.ended.is_set()
        assert (await model.stats()).completed == 3
    assert_array_equal(long.outcome["y"], ramp(200, 1))
    assert max(spy.shapes) == (32, 1)


async def test_a_split_request_stops_at_its_first_failure():
    x = ramp(200, 1)
    x[0] = POISON
    async with opstage.open_runtime(threads=1) as runtime:
        model = await spied(runtime, ROWS, spy := Spy(), max_size=4)
        with pytest.raises(opstage.RunError, match="poisoned"):
            await model.run({"x": x})
        assert value_of(await model.run(row(7))) == 7
        assert (await model.stats()).failed == 1
    assert len(spy.seen) <= 3


async def test_requests_that_cannot_be_joined_run_as_they_came():
    source = model_of("g (float[] a, float[] b) => (float[] y) { y = Add(a, b) }")
    shapes = [
        ((), ()),
        ((), ()),
        ((0, 2), (0, 2)),
        ((5, 2), (1, 2)),
        ((5, 2), ()),
        ((1, 0), (1, 0)),
    ]
    requests = [{"a": np.ones(a, "f"), "b": np.ones(b, "f")} for a, b in shapes]
    requests += [{"a": ramp(1, 2), "b": ramp(1, 2)}] * 3
    async with opstage.open_runtime(threads=1) as runtime:
        model = await runtime.load(source, batching=batching(3))
        async with paused_crowd(runtime) as crowd:
            calls = [await crowd.start(model.run, request) for request in requests]
        assert (await model.stats()).batch_sizes[3] == 1
    for request, call in zip(requests, calls, strict=True):
        assert_array_equal(call.outcome["y"], request["a"] + request["b"], strict=True)


async def test_inputs_that_disagree_on_a_named_dimension_are_refused():
    source = model_of("g (float[n, s] a, float[n, s] b) => (float[n, s] y) { y = Add(a, b) }")
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(source, batching=batching(pad="s"))
        with pytest.raises(opstage.InvalidInputError, match=r"'s' is 3 in input 'a'.*input 'b'"):
            await model.run({"a": ramp(1, 3), "b": ramp(1, 1)})


async def test_inputs_that_look_like_earlier_ones_are_still_checked():
    source = model_of("g (float[n, s] a, float[n, s] b) => (float[n, s] y) { y = Sub(a, b) }")
    good = {"a": ramp(2, 2), "b": ramp(2, 2, start=0)}
    odd = ramp(2, 2).T.copy().T, ramp(2, 2).astype(">f4"), ramp(2, 2).tolist()
    bad = ramp(2, 2).astype("f8"), ramp(2, 3), np.ma.masked_equal(ramp(2, 2), 1), None
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(source, batching=batching(pad="s"))
        for a in good["a"], good["a"], *odd:
            assert_array_equal((await model.run(good | {"a": a}))["y"], np.ones((2, 2)))
        for inputs in *(good | {"a": a} for a in bad), good | {"c": good["a"]}, {"a": good["a"]}:
            with pytest.raises(opstage.InvalidInputError):
                await model.run(inputs)


async def test_a_split_request_whose_input_is_reshaped_while_queued_keeps_its_shape():
    x = ramp(12, 1)
    async with opstage.open_runtime(threads=3) as runtime:
        model = await spied(runtime, ROWS, spy := Spy(held=True), max_size=4)
        async with open_crowd(spy) as crowd:
            mates = [await crowd.start(model.run, row(n, rows=4)) for n in range(4)]
            call = await crowd.start(model.run, {"x": x})
            await queued(model, 2)
            x.resize((6, 2), refcheck=False)
    assert_array_equal(call.outcome["y"], ramp(12, 1), strict=True)
    assert [value_of(mate.outcome) for mate in mates] == [0, 1, 2, 3]


async def test_requests_are_joined_when_their_shared_inputs_are_equal():
    source = model_of("""
        g (float[n, 3] x, float[3] scales) => (float[n, 3] y) { t = demo.Spy(x) y = Mul(t, scales) }
    """)
    requests = [row(n, length=3) | {"scales": ramp(3, start=n % 2)} for n in range(6)]
    async with opstage.open_runtime(threads=1) as runtime:
        with pytest.raises(opstage.LoadError, match=r"shared=\['scales'\]"):
            await spied(runtime, source, Spy())
        model = await spied(runtime, source, spy := Spy(), shared=["scales"])
        answers = await together(model, requests)
    assert spy.shapes == [(3, 3), (3, 3)]
    for request, answer in zip(requests, answers, strict=True):
        assert_array_equal(answer["y"], request["x"] * request["scales"])


async def test_an_optional_input_is_joined_only_with_others_that_give_it():
    source = model_of("""
        g (float[n, 1] x, float[m, 1] bias) => (float[n, 1] y) <float[1, 1] bias = {100}>
        { t = demo.Spy(x)  y = Add(t, bias) }""")
    async with opstage.open_runtime(threads=1) as runtime:
        model = await spied(runtime, source, spy := Spy())
        requests = [row(1), row(2) | {"bias": [[10]]}, row(3), row(4) | {"bias": [[20]]}]
        answers = await together(model, requests)
    assert [value_of(answer) for answer in answers] == [101, 12, 103, 24]
    assert spy.shapes == [(2, 1), (2, 1)]


async def test_each_request_gets_the_outputs_that_it_picked_where_it_wants_them():
    source = model_of("g (float[n, s] x) => (float[n, s] y, float[n, s] z) { y=Neg(x) z=Abs(x) }")
    own, wrong, long = ramp(1, 3), np.zeros((1, 4), "f"), np.zeros((9, 2), "f")
    async with opstage.open_runtime(threads=1) as runtime:
        model = await runtime.load(source, batching=batching(4, pad="s"))
        async with paused_crowd(runtime) as crowd:
            picked = await crowd.start(model.run, row(1, length=4), outputs=["z"])
            plain = await crowd.start(model.run, row(2, length=4))
            in_place = await crowd.start(model.run, {"x": own}, into={"y": own})
            misfit = await crowd.start(model.run, row(3, length=3), into={"y": wrong})
        assert 3 in (await model.stats()).batch_sizes
        split = await model.run({"x": ramp(9, 2)}, into={"y": long})
        with pytest.raises(opstage.InvalidInputError, match=r"into.*shape"):
            await model.run(row(3, length=3), into={"y": wrong})
    assert (list(picked.outcome), list(plain.outcome)) == (["z"], ["y", "z"])
    assert in_place.outcome["y"] is own
    assert_array_equal(own, -ramp(1, 3))
    assert_array_equal(in_place.outcome["z"], ramp(1, 3))
    assert isinstance(misfit.outcome, opstage.InvalidInputError)
    assert not wrong.any()
    assert split["y"] is long
    assert_array_equal(long, -ramp(9, 2))


async def test_a_kept_output_holds_nothing_of_its_batch():
    async with opstage.open_runtime(threads=1) as runtime:
        model = await spied(runtime, TOKENS, Spy(), pad="s")
        requests = [row(n, length=4 + n % 2) for n in range(4)]
        inputs = [weakref.ref(request["x"]) for request in requests]
        gc.disable()
        try:
            answers = await together(model, requests)
            del requests
            await until(lambda: not any(ref() is not None for ref in inputs))
        finally:
            gc.enable()
        assert (await model.stats()).batch_sizes == {4: 1}
        assert (await model.memory_stats()).allocated_bytes == 0
    assert len({id(answer["y"].base) for answer in answers}) == 4
    assert all(answer["y"].flags.carray for answer in answers)


@pytest.mark.parametrize("requests", [[ramp(1, 2), ramp(2, 2), ramp(1, 2)], [ramp(9, 2)]])
async def test_an_output_that_turns_out_to_have_no_batch_axis_ends_batching(requests, caplog):
    @opstage.op("demo", "Sum", "float32 -> float32", row_wise=True)
    class Sum:
        def execute(self, ctx):
            ctx.output(0, [1])[...] = ctx.input(0).sum()

    async with opstage.open_runtime() as runtime:
        model = await runtime.load(one_op("Sum"), ops=[Sum], batching=batching(4))
        with caplog.at_level(logging.WARNING, "opstage"):
            for _ in range(2):
                answers = await together(model, [{"x": x} for x in requests])
                assert [answer["y"].tolist() for answer in answers] == [[x.sum()] for x in requests]
    [record] = caplog.records
    assert "not joined: output 'y' had shape (1,) for 4 rows" in record.getMessage()


async def test_an_output_that_turns_out_not_to_have_the_padded_length_is_not_trimmed():
    @opstage.op("demo", "Spy", "float32 -> float32", row_wise=True)
    class Shorten:
        def execute(self, ctx):
            x = ctx.input(0)[:, 1:]
            ctx.output(0, x.shape)[...] = x

    async with opstage.open_runtime() as runtime:
        model = await runtime.load(TOKENS, ops=[Shorten], batching=batching(pad="s"))
        answers = await together(model, [{"x": ramp(1, 3)}, {"x": ramp(1, 4)}])
    assert [answer["y"].tolist() for answer in answers] == [[[2, 3]], [[2, 3, 4]]]


@pytest.mark.trio_only
async def test_any_mix_of_shapes_failures_and_cancellations_gets_the_solo_answers():
    rng = random.Random(5)
    async with opstage.open_runtime(threads=3) as runtime:
        model = await spied(runtime, TOKENS, spy := Spy(), max_size=8, pad="s")
        calls = {}
        async with open_crowd() as crowd:
            for n in range(600):
                x = ramp(rng.choice([0, 1, 1, 1, 2, 7, 30]), rng.randrange(12), start=1000 + n)
                if rng.random() < 0.05:
                    x[-1:] = POISON
                calls[crowd.start_soon(model.run, {"x": x})] = x
                if rng.random() < 0.1:
                    await rng.choice(list(calls)[-20:]).cancel()
        await model._executor.ask(Drain())  # A cancelled request's run may outlast its caller.
        stats = await model.stats()
    for call, x in calls.items():
        if call.outcome is None:
            assert call.scope.cancel_called
        elif (x == POISON).any():
            assert isinstance(call.outcome, opstage.RunError)
        else:
            assert_array_equal(call.outcome["y"], x, strict=True)
    assert all(len(x) <= 8 for x in spy.seen if x.size)
    assert stats.cancelled and stats.failed and not (stats.queue_depth or stats.running)


@pytest.mark.trio_only
async def test_minilm_answers_in_batches_as_it_does_alone_and_a_bad_token_id_fails_alone():
    def tokens(*lengths):
        every = (rng.integers(1000, 20000, (1, length)) for length in lengths)
        return [
            {"input_ids": a, "attention_mask": a * 0 + 1, "token_type_ids": a * 0} for a in every
        ]

    async def check(requests, answers):
        for request, answer in zip(requests, answers, strict=True):
            solo = (await model.run(request))["last_hidden_state"]
            assert_allclose(answer["last_hidden_state"], solo, rtol=0, atol=1e-4, strict=True)

    rng = np.random.default_rng(0)
    async with opstage.open_runtime(threads=1) as runtime:
        model = await runtime.load(minilm(), batching=batching(pad="sequence_length"))
        answers = await together(model, requests := tokens(5, 200, 7))
        assert (await model.stats()).batch_sizes == {2: 1, 1: 1}
        await check(requests, answers)

        requests = tokens(*[9, 10] * 4)
        requests[5]["input_ids"][0, 3] = 999999
        answers = await together(model, requests)
        assert (await model.stats()).batch_sizes[8] == 1
        assert isinstance(answers.pop(5), opstage.RunError)
        await check(requests[:5] + requests[6:], answers)


@pytest.mark.trio_only
async def test_quantized_minilm_is_batched_only_if_that_is_allowed():
    path, pad = minilm("onnx/model_quantized.onnx"), "sequence_length"
    async with opstage.open_runtime(threads=1) as runtime:
        with pytest.raises(opstage.LoadError, match=r"DynamicQuantizeLinear.*allow_inexact=True"):
            await runtime.load(path, batching=batching(pad=pad))
        await runtime.load(path, batching=batching(pad=pad, allow_inexact=True))


@pytest.mark.trio_only
async def test_piper_is_not_batched():
    async with opstage.open_runtime(threads=1) as runtime:
        with pytest.raises(opstage.LoadError, match="size of output 'output' depends on the data"):
            await runtime.load(piper(), batching=batching(pad="phonemes", shared=["scales"]))
