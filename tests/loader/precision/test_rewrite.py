"""The rewrite finds each spelling, leaves what only looks like one, and computes the same."""

from collections import Counter

import numpy as np
import pytest

import opstage
from opstage import _core
from opstage.loader.graph.traverse import walk
from opstage.loader.graph.weights import is_external, location_of, set_inline
from opstage.loader.precision.rewrite import Rewrite
from opstage.loader.store.cache import Cache
from opstage.loader.store.store import Store, WeightLease
from tests.loader.precision.graphs import (
    ENCODER,
    JOINED,
    MASK,
    MLP,
    QKV,
    block,
    heads,
    noise,
    weighted,
)

MASKED = ", int64[b, s] mask"
INPUTS = {
    "x": noise(2, 5, 32),
    "other": noise(2, 7, 32, seed=2),
    "ids": np.arange(10).reshape(2, 5),
    "mask": np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]]),
    "long": noise(2, 16, 32),
    "places": noise(16, 32, seed=3),
    "flag": np.array(True),
    "w": noise(32, 32),
}
SOFTMAX = "p = Softmax<axis = -1>(scores)"
FUSED = "y = com.microsoft.Attention<num_heads = 4>(x, w_32x96, b_96, m)"
SIZES = "lead = Shape<end = 2>(x) back = Concat<axis = 0>(lead, i_32)"


def feed_forward(activation):
    return block(f"h = MatMul(x, up_32x64) {activation} y = MatMul(a, down_64x32)")


def attention(scores, inputs=""):
    return block(f"{QKV} raw = MatMul(q, k) {scores} {JOINED}", inputs)


CASES = {
    "an encoder's layer": (ENCODER, "Gather LayerNormalization Unsqueeze Cast Where Linear Linear"),
    "relu": (MLP, "Linear"),
    "gelu by its formula": (
        feed_forward("d = Div(h, root2) e = Erf(d) f = Add(e, one) g = Mul(half, f) a = Mul(h, g)"),
        "Linear",
    ),
    "gelu by tanh": (
        feed_forward(
            "c = Pow(h, three) d = Mul(c, cubic) e = Add(h, d) f = Mul(e, slope) t = Tanh(f) "
            "u = Add(one, t) g = Mul(h, half) a = Mul(g, u)"
        ),
        "Linear",
    ),
    "gelu with its bias": (feed_forward("a = com.microsoft.BiasGelu(h, bias_64)"), "Linear"),
    "quick gelu": (feed_forward("a = com.microsoft.QuickGelu(h)"), "Linear"),
    "nearly gelu": (
        feed_forward("d = Div(h, two) e = Erf(d) f = Add(e, one) g = Mul(half, f) a = Mul(h, g)"),
        "Linear Div Erf Add Mul Mul Linear",
    ),
    "relu at all but small numbers": (
        feed_forward(
            "d = Div(h, cubic) e = Mul(d, three) f = Mul(e, two) g = Sigmoid(f) a = Mul(h, g)"
        ),
        "Linear Div Mul Mul Sigmoid Mul Linear",
    ),
    "a gate": (
        feed_forward("t = Sigmoid(h) g = Mul(h, t) u = MatMul(x, gate_32x64) a = Mul(u, g)"),
        "Linear",
    ),
    "an activation whose input is an output": (
        block("h = MatMul(x, w_32x32) y = Relu(h)", outputs=", float[b, s, 32] h"),
        "Linear Relu",
    ),
    "a scale for each column": (
        block("h = MatMul(x, w_32x32) a = Add(h, b_32) m = Mul(g_32, a) y = Div(m, three)"),
        "Linear",
    ),
    "a product as a divisor": (block("h = MatMul(x, w_32x32) y = Div(zero, h)"), "Linear Div"),
    "a flattened Gemm": (
        block(
            f"{SIZES} flat = Reshape(x, i_n1_32) "
            "h = Gemm<transB = 1, alpha = 2.0, beta = 0.5>(flat, w_32x32, b_32) "
            "whole = Reshape(h, back) y = Add(whole, x)"
        ),
        "Linear",
    ),
    "a tied table": (
        "g (int64[b, s] ids) => (float[b, s, 50] y) "
        "{ e = Gather(words_50x32, ids) t = Transpose(words_50x32) y = MatMul(e, t) }",
        "Gather Linear",
    ),
    "a residual that broadcasts": (
        block("m = ReduceMean(x, i_1) h = MatMul(m, w_32x32) y = Add(h, x)"),
        "ReduceMean Linear Add",
    ),
    "a norm by its formula": (
        block(
            "p = Pow(x, two) m = ReduceMean(p, i_n1) e = Add(m, tiny) r = Sqrt(e) "
            "inverse = Reciprocal(r) n = Mul(x, inverse) h = Mul(g_32, n) y = MatMul(h, w_32x32)"
        ),
        "Linear",
    ),
    "a norm over two axes": (
        "g (float[b, 5, 32] x) => (float[b, 5, 32] y) "
        "{ h = LayerNormalization<axis = 1>(x, g_5x32) y = MatMul(h, w_32x32) }",
        "LayerNormalization Linear",
    ),
    "a sum and a norm in one": (
        block(
            'h = MatMul(x, w_32x32) n, "", "", sum = com.microsoft.SkipLayerNormalization'
            "(h, x, g_32, beta_32, bias_32) u = MatMul(n, u_32x32) y = Add(sum, u)"
        ),
        "Linear Linear",
    ),
    "attention with no mask": (attention(f"scores = Mul(raw, half) {SOFTMAX}"), "Linear"),
    "a bias and a mask": (
        attention(f"{MASK} a = Add(bias_4x1x1, raw) scores = Add(a, added) {SOFTMAX}", MASKED),
        "Unsqueeze Cast Where Add Linear",
    ),
    "a mask that replaces scores": (
        attention(
            f"m = Unsqueeze(mask, i_1_2) seen = Cast<to = 9>(m) scores = Where(seen, raw, never) "
            f"{SOFTMAX}",
            MASKED,
        ),
        "Unsqueeze Cast Where Linear",
    ),
    "two masks that replace the same scores": (
        attention(
            "on = Cast<to = 9>(mask) rows = Unsqueeze(on, i_1_3) keys = Unsqueeze(on, i_1_2) "
            f"a = Where(rows, raw, lowest) scores = Where(keys, a, lowest) {SOFTMAX}",
            MASKED,
        ),
        "Cast Unsqueeze Unsqueeze Where Where Linear",
    ),
    "a mask that is a product": (
        "g (float[b, 16, 32] long, float[16, 32] places) => (float[b, 16, 32] y) "
        f"{{ x = Neg(long) bias = MatMul(places, w_32x16) {QKV} raw = MatMul(q, k) "
        f"scores = Add(raw, bias) {SOFTMAX} {JOINED} }}",
        "Neg Linear Linear",
    ),
    "queries that may see nothing": (
        attention(
            "m = Unsqueeze(mask, i_1_3) seen = Cast<to = 9>(m) added = Where(seen, zero, never) "
            "scores = Add(raw, added) soft = Softmax(scores) lost = IsNaN(soft) "
            "p = Where(lost, zero, soft)",
            MASKED,
        ),
        "Unsqueeze Cast Where Linear",
    ),
    "probabilities that are an output": (
        block(f"{QKV} scores = MatMul(q, k) {SOFTMAX} {JOINED}", "", ", float[b, 4, s, s] p"),
        "Linear",
    ),
    "a scale after the mask": (
        attention(f"a = Add(raw, bias_4x1x1) scores = Mul(a, two) {SOFTMAX}"),
        "Linear Reshape Transpose " * 3 + "MatMul Add Mul Softmax MatMul Transpose Reshape Linear",
    ),
    "a softmax over the queries": (
        attention("p = Softmax<axis = 2>(raw)"),
        "Linear Reshape Transpose " * 3 + "MatMul Softmax MatMul Transpose Reshape Linear",
    ),
    "heads that are not put back in order": (
        attention("p = Softmax(raw)").replace("[0, 2, 1, 3]>(mixed)", "[0, 2, 3, 1]>(mixed)"),
        "Linear Reshape Transpose " * 3 + "MatMul Softmax MatMul Transpose Reshape Linear",
    ),
    "heads among the rows": (
        block(
            f"""{heads("q")} {heads("k")} {heads("v")} {SIZES}
            b = Shape<end = 1>(x) s = Shape<start = 1, end = 2>(x) rows = Mul(b, i_4)
            flat = Concat<axis = 0>(rows, i_n1_8) apart = Concat<axis = 0>(b, i_4, s, i_8)
            fq = Reshape(q, flat) fk = Reshape(k, flat) fv = Reshape(v, flat)
            scores = com.microsoft.FusedMatMul<transB = 1, alpha = 0.25>(fq, fk) {SOFTMAX}
            mixed = MatMul(p, fv) whole = Reshape(mixed, apart)
            turned = Transpose<perm = [0, 2, 1, 3]>(whole) y = Reshape(turned, back)"""
        ),
        "Linear",
    ),
    "one product in three": (
        block(
            "all = MatMul(x, w_32x96) q1, k1, v1 = Split<axis = 2, num_outputs = 3>(all)"
            + "\n".join(
                line for line in QKV.splitlines() if "MatMul" not in line and "Add" not in line
            )
            + f" scores = MatMul(q, k) {SOFTMAX} {JOINED}"
        ),
        "Linear",
    ),
    "cross attention": (
        block(
            heads("q")
            + heads("k", "0, 2, 3, 1", "other")
            + heads("v", source="other")
            + f" scores = MatMul(q, k) {SOFTMAX} {JOINED}",
            ", float[b, t, 32] other",
        ),
        "Linear Linear Linear Attention Linear",
    ),
    "queries that change with their heads apart": (
        block(f"{QKV} r = Neg(q) scores = MatMul(r, k) {SOFTMAX} {JOINED}"),
        "Linear Linear Linear Reshape Transpose Neg Transpose Reshape Attention Linear",
    ),
    "ONNX Runtime's attention, with a mask": (
        block(f"m = Cast<to = 6>(mask) {FUSED}", MASKED),
        "Cast Cast Reshape Less Where Linear",
    ),
    "ONNX Runtime's attention, with lengths": (
        block(f"n = ReduceSum<keepdims = 0>(mask, i_1) m = Cast<to = 6>(n) {FUSED}", MASKED),
        "ReduceSum Cast Cast Reshape Shape Gather Range Less Where Linear",
    ),
    "ONNX Runtime's attention, with one set of lengths for two inputs": (
        block(
            f"n = ReduceSum<keepdims = 0>(mask, i_1) m = Cast<to = 6>(n) {FUSED} "
            + FUSED.replace("y =", "z =").replace("(x,", "(other,"),
            f"{MASKED}, float[b, t, 32] other",
            ", float[b, t, 32] z",
        ),
        "ReduceSum Cast" + " Cast Reshape Shape Gather Range Less Where Linear" * 2,
    ),
    "branches": (
        block(
            """y = If(flag) <
                then_branch = a () => (float[b, s, 32] t) { h = MatMul(x, w_32x32) t = Add(h, x) },
                else_branch = b () => (float[b, s, 32] e) { e = MatMul(x, w_32x32) }>""",
            ", bool flag",
        ),
        "If Linear Linear",
    ),
    "weights that a caller gives": (block("y = MatMul(x, w)", ", float[32, 32] w"), "MatMul"),
    "weights that a caller may replace": (
        block("y = MatMul(x, w_32x32)", ", float[32, 32] w_32x32"),
        "MatMul",
    ),
}


@pytest.mark.parametrize("case", CASES)
async def test_a_rewritten_graph_has_these_nodes_and_the_same_answers(case):
    text, ops = CASES[case]
    original, weights = weighted(text), WeightLease(Store(Cache(None)))
    rewrite = Rewrite(original, weights, _core.instruction_sets()[0])
    model = rewrite.model(dict.fromkeys(rewrite.products, "float32"))
    for tensor in filter(is_external, model.graph.initializer):
        set_inline(tensor, weights.read(location_of(tensor)).tobytes())
    weights.release()
    assert Counter(node.op_type for _, node in walk(model.graph.node)) == Counter(ops.split())
    async with opstage.open_runtime(threads=1) as runtime:
        plain, tuned = [await runtime.load(each.SerializeToString()) for each in (original, model)]
        inputs = {info.name: INPUTS[info.name] for info in plain.inputs if not info.optional}
        right, got = await plain.run(inputs), await tuned.run(inputs)
    for name in right:
        np.testing.assert_allclose(got[name], right[name], atol=1e-4)


def test_equal_products_are_packed_once_and_their_floats_are_dropped():
    weights = WeightLease(Store(Cache(None)))
    rewrite = Rewrite(weighted(CASES["branches"][0]), weights, "portable")
    model = rewrite.model(dict.fromkeys(rewrite.products, "int8"))
    weights.release()
    assert [tensor.name for tensor in model.graph.initializer] == ["opstage.tuned.packed.0"]
