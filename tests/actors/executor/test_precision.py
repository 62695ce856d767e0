"""`precision=`, from a load to its answers, and with the other options."""

import json
import logging

import anyio
import numpy as np
import onnx
import pytest

import opstage
from bench.load import BATCHING, traffic
from opstage import _core, cli
from opstage.device.precision.choice import FORCING
from opstage.serving.config import read_config
from tests.loader.precision.graphs import ENCODER, MLP, block, noise, weighted
from tests.support import NEG, minilm, scale_library

X = {"x": noise(2, 5, 32)}
PLAIN = weighted(MLP).SerializeToString()
PADDING = opstage.Batching(pad="s")


@pytest.fixture(autouse=True)
def _forced(monkeypatch):
    """So that each precision is used, whichever of them this CPU makes faster."""
    monkeypatch.setenv(FORCING, _core.instruction_sets()[0])


@pytest.fixture
async def runtime():
    async with opstage.open_runtime(threads=2) as opened:
        yield opened


def error(right, got):
    return np.linalg.norm(got - right) / np.linalg.norm(right)


async def status(model):
    return (await model.stats()).precision


async def loaded(runtime, source, inputs=X, precision="int8", **options):
    """Its status, and its true error."""
    source = source if isinstance(source, bytes) else source.SerializeToString()
    plain = await runtime.load(source, **options)
    model = await runtime.load(source, precision=precision, **options)
    (right,), (got,) = (await plain.run(inputs)).values(), (await model.run(inputs)).values()
    assert await status(plain) is None
    return await status(model), error(right, got)


async def together(model, requests):
    async def one(index):
        (answers[index],) = (await model.run(requests[index])).values()

    answers = [None] * len(requests)
    async with anyio.create_task_group() as group:
        for index in range(len(requests)):
            group.start_soon(one, index)
    return answers


@pytest.mark.parametrize(("precision", "most"), [("int8", 0.03), ("bf16", 0.01)])
@pytest.mark.parametrize("instruction_set", _core.instruction_sets())
async def test_the_reported_error_is_that_of_the_answers(
    runtime, monkeypatch, precision, most, instruction_set
):
    monkeypatch.setenv(FORCING, instruction_set)
    found, true = await loaded(runtime, PLAIN, precision=precision)
    assert (found.share, found.kernels) == (1, {f"linear {precision}": 1})
    assert (found.instruction_set, found.checked_on) == (instruction_set, "generated")
    assert 1e-4 < true < most
    assert found.error == pytest.approx(true, rel=0.5)


async def test_float32_fuses_the_products_and_changes_only_their_rounding(runtime, monkeypatch):
    monkeypatch.setenv(FORCING, _core.instruction_sets()[0])
    found, true = await loaded(runtime, PLAIN, precision="float32")
    assert (found.share, found.kernels) == (1, {"linear float32": 1}) and true < 1e-5


async def test_the_share_counts_what_is_not_replaced(runtime):
    text = block("h = MatMul(x, w_32x32) y = MatMul(h, w)", ", float[32, 32] w")
    found, _ = await loaded(runtime, weighted(text), X | {"w": noise(32, 32)})
    assert found.share == 0.5


def with_outlier():
    """Two activations dwarf the others, and cancel out in the second product."""
    bias, down = np.zeros(64, np.float32), noise(64, 32) / 8
    bias[:2], down[0] = 1e4, -down[1]
    body = "h = MatMul(x, up_32x64) a = Add(h, spike) r = Relu(a) y = MatMul(r, blind)"
    return weighted(block(body), spike=bias, blind=down)


async def test_a_product_with_outliers_keeps_more_bits(runtime):
    found, true = await loaded(runtime, with_outlier())
    assert found.kernels["linear int8"] == 0.5
    assert true < 0.1


async def test_the_warm_up_shows_outliers_that_made_up_inputs_lack(runtime):
    blind, spiked = noise(32, 32), {"x": noise(2, 5, 32)}
    blind[0], spiked["x"][..., :2] = -blind[1], 1e4
    model = weighted(block("h = MatMul(x, blind) y = MatMul(h, w_32x32)"), blind=blind)
    assert (await loaded(runtime, model, spiked))[1] > 0.3
    for isolate in False, True:
        found, true = await loaded(runtime, model, spiked, warmup=spiked, isolate=isolate)
        assert (found.checked_on, found.kernels["linear int8"]) == ("warmup", 0.5)
        assert true < 0.11


async def test_products_in_a_branch_that_the_check_may_not_take_are_checked_too(runtime):
    text = block(
        """y = If(flag) <
            then_branch = a () => (float[b, s, 32] t) { t = MatMul(x, both_32x32) },
            else_branch = b () => (float[b, s, 32] e)
                { h = MatMul(x, one_32x32) e = MatMul(h, both_32x32) }>""",
        ", bool flag",
    )
    found, true = await loaded(runtime, weighted(text), X | {"flag": np.array(False)})
    assert sorted(found.kernels) == ["linear int8", "linear int8_wide"]
    assert found.note.startswith("1 of 2 products were checked only one by one")
    assert true < 0.03


async def test_a_model_that_has_tuned_ops_already_runs_as_it_is(runtime):
    packed = _core.pack_weight(noise(32, 32), "int8", "portable")
    text = block("h = opstage.tuned.Linear(x, packed) y = MatMul(h, w_32x32)")
    model = weighted(text, packed=packed)
    model.opset_import.add(domain="opstage.tuned", version=1)
    found, true = await loaded(runtime, model)
    assert found.share == 0 and true < 1e-6
    assert "has opstage.tuned ops already" in found.note


async def test_a_bad_warm_up_is_reported_as_it_always_is(runtime):
    with pytest.raises(opstage.LoadError, match=r"warm-up 0 .* failed"):
        await runtime.load(PLAIN, precision="int8", warmup={"x": noise(3)})


async def test_weights_that_are_not_finite_stay_floats(runtime):
    odd = noise(32, 32)
    odd[0, 0] = np.inf
    text = block("y = MatMul(x, w_32x32) z = MatMul(x, odd)", outputs=", float[b, s, 32] z")
    model = await runtime.load(weighted(text, odd=odd).SerializeToString(), precision="int8")
    assert (await status(model)).kernels == {"linear int8": 0.5, "linear float32": 0.5}
    assert np.isinf((await model.run(X))["z"][..., 0]).all()


async def test_a_model_that_gains_nothing_runs_as_exported_and_says_why(runtime, caplog):
    with caplog.at_level(logging.WARNING, "opstage"):
        found, true = await loaded(runtime, NEG, {"x": noise(4)})
    assert (found.share, found.kernels, true) == (0, {}, 0)
    assert "no MatMul or Gemm" in found.note
    assert f"stays in float32: {found.note}" in caplog.text


async def test_a_precision_that_is_slower_is_not_used(runtime, monkeypatch):
    monkeypatch.delenv(FORCING)
    monkeypatch.setattr(_core, "instruction_sets", lambda: ["portable"])
    found, true = await loaded(runtime, PLAIN, precision="bf16")
    assert (found.share, true) == (0, 0)
    assert "slower on this CPU" in found.note


async def test_bad_choices_are_refused(runtime, monkeypatch):
    for wrong in "fp16", "INT8", 8, np.zeros(2):
        with pytest.raises(ValueError, match="precision is 'bf16', 'int8'"):
            await runtime.load(PLAIN, precision=wrong)
    monkeypatch.setenv(FORCING, "mmx")
    with pytest.raises(opstage.LoadError, match=f"{FORCING} is 'mmx', and this CPU runs only"):
        await runtime.load(PLAIN, precision="int8")


async def test_the_check_runs_no_custom_op(runtime):
    calls = []

    @opstage.op("demo", "Count", "float32 -> float32")
    class Count:
        @staticmethod
        def infer_shapes(attrs, shapes):
            assert shapes[0][2] == 32
            return shapes

        def execute(self, ctx):
            calls.append(x := ctx.input(0).copy())
            ctx.output(0, x.shape)[...] = x

    text = block("h = MatMul(x, a_32x32) c = demo.Count(h) y = MatMul(c, b_32x32)")
    found, true = await loaded(runtime, weighted(text), ops=[Count])
    assert len(calls) == 2
    assert sorted(found.kernels) == ["linear int8", "linear int8_wide"]
    assert found.note == "1 of 2 products were checked only one by one: they follow op Count"
    assert 0 < true < 0.03


async def test_a_package_with_a_native_op(runtime, tmp_path):
    text = block("h = MatMul(x, w_32x32) y = demo.Scale<factor = 2.0>(h)")
    onnx.save(weighted(text), source := tmp_path / "model.onnx")
    await opstage.pack(
        source, output=(package := tmp_path / "model.opstage"), ops=[scale_library()]
    )
    found, true = await loaded(runtime, package.read_bytes(), trust=True)
    assert (found.kernels, found.note) == ({"linear int8": 1}, "")
    assert 0 < true < 0.03


async def test_a_warm_load_neither_packs_nor_checks_and_a_sleeper_keeps_its_status(
    runtime, monkeypatch
):
    source = with_outlier().SerializeToString()
    first = await runtime.load(source, precision="int8")
    monkeypatch.delattr(_core, "pack_weight")
    for lazy in False, True:
        again = await runtime.load(source, precision="int8", lazy=lazy)
        assert await status(again) == await status(first)
        assert np.array_equal((await again.run(X))["y"], (await first.run(X))["y"])


async def test_a_swap_keeps_the_precision_unless_it_is_given_another(runtime):
    model = await runtime.load(PLAIN, precision="int8")
    await model.swap(PLAIN)
    assert (await status(model)).requested == "int8"
    await model.swap(PLAIN, precision=None)
    assert await status(model) is None


async def test_the_floats_of_replaced_weights_are_not_kept(runtime):
    text = "g (float[n, 1024] x) => (float[n, 1024] y) { y = MatMul(x, w_1024x1024) }"
    model = await runtime.load(weighted(text).SerializeToString(), precision="int8")
    assert 1 << 20 <= (await model.memory_stats()).weight_bytes <= runtime.resident_bytes < 1.5e6


async def test_a_sequence_carries_its_state(runtime):
    text = """g (float[b, 32] x, float[b, 32] h) => (float[b, 32] y, float[b, 32] next)
        { a = Add(x, h) next = MatMul(a, w_32x32) y = Neg(next) }"""
    answers, state = [], opstage.State({"next": "h"})
    for precision in None, "int8":
        model = await runtime.load(
            weighted(text).SerializeToString(), state=state, precision=precision
        )
        async with model.sequence() as sequence:
            answers.append([(await sequence.run({"x": noise(1, 32)}))["y"] for _ in range(3)])
    assert 0 < error(*map(np.array, answers)) < 0.03


@pytest.mark.parametrize("precision", ["int8", "bf16"])
async def test_a_padded_batch_gives_each_request_its_own_answer(runtime, precision):
    source = weighted(ENCODER).SerializeToString()
    model = await runtime.load(source, precision=precision, batching=PADDING)
    requests = [
        {"ids": np.arange(n, 2 * n)[None], "mask": np.ones((1, n), int)} for n in range(1, 20)
    ]
    for request, joined in zip(requests, await together(model, requests), strict=True):
        np.testing.assert_allclose(joined, (await model.run(request))["out"], atol=1e-4)
    stats = await model.stats()
    assert (stats.batching.state, stats.batching.padding) == ("proved", "passed")
    assert stats.precision.share == pytest.approx(1)


async def test_batching_is_tried_if_an_op_before_a_product_may_round_differently(runtime):
    text = block("t = Sin(x) y = MatMul(t, w_32x32)", "")
    source, proved = weighted(text).SerializeToString(), {}
    for precision in None, "int8":
        model = await runtime.load(source, precision=precision, batching=opstage.Batching())
        proved[precision] = (await model.stats()).batching.state == "proved"
    assert proved == {None: True, "int8": False}


async def test_products_are_checked_one_by_one_if_no_inputs_can_be_made_up(runtime):
    text = block("y = MatMul(x, w_32x32)", ", string[b] tag")
    found, true = await loaded(runtime, weighted(text), X | {"tag": np.array(["a", "b"])})
    assert found.kernels == {"linear int8_wide": 1}
    assert "give warmup=" in found.note
    assert found.error == pytest.approx(true, rel=0.5)


@pytest.mark.slow
async def test_minilm_in_int8_is_close_to_float32_and_the_same_in_any_batch(runtime):
    requests = traffic(24, 0, 0)
    plain = await runtime.load(minilm())
    model = await runtime.load(minilm(), precision="int8", batching=BATCHING)
    for request, joined in zip(requests, await together(model, requests), strict=True):
        (alone,), (right,) = (
            (await model.run(request)).values(),
            (await plain.run(request)).values(),
        )
        np.testing.assert_allclose(joined, alone, atol=1e-4)
        one, other = alone[0].mean(0), right[0].mean(0)
        assert one @ other / np.linalg.norm(one) / np.linalg.norm(other) > 0.995
    stats = await model.stats()
    assert (stats.batching.state, stats.batching.padding) == ("proved", "passed")
    assert stats.precision.share > 0.99


def test_a_served_model_takes_it_from_its_toml(tmp_path):
    (path := tmp_path / "model.toml").write_text('precision = "int8"')
    assert read_config(path).options.precision == "int8"
    path.write_text('precision = "int4"')
    with pytest.raises(opstage.LoadError, match=r"int4.*precision"):
        read_config(path)


def test_the_commands_report_it(tmp_path, capfd):
    def output(*words):
        assert cli.invoke([*map(str, words)]) == 0
        return capfd.readouterr().out

    (model := tmp_path / "mlp.onnx").write_bytes(PLAIN)
    np.save(request := tmp_path / "x.npy", X["x"])
    assert "linear int8" in output("inspect", model, "--precision", "int8")
    assert (
        json.loads(output("inspect", model, "--precision", "bf16", "--json"))["precision"]["share"]
        == 1
    )
    right, got = (
        np.array(json.loads(output("run", model, request, *more))["y"])
        for more in ([], ["--precision", "int8"])
    )
    results = json.loads(output("compare", model, request, "--seconds", 0, "--json"))
    errors = {result["precision"]: result["errors"]["y"] for result in results}
    assert errors["as exported"] == 0 <= errors["float32"] < errors["bf16"] < errors["int8"]
    assert errors["int8"] == pytest.approx(error(right, got), rel=0.1)
    assert "Lowest cosine" in output("compare", model, request, "--seconds", 0, "--warmup")
