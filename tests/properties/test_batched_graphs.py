"""Random graphs under concurrent callers: nobody's answer depends on who else called.

Each step of a graph lays the batch out in some way, works along one axis and lays it back.
It mixes rows if that axis holds the batch.
"""

import itertools
import random

import anyio
import numpy as np
import pytest
from numpy.testing import assert_allclose

import opstage
from tests.loader.graphs import session
from tests.loader.proof.cases import graph

SEEDS = range(40)
CALLERS = 6

# The way in from [n, t, 4], the way back, and the axes that have the batch and that do not.
BACK = "Y = Reshape(B, shape)"
LAYOUTS = [
    ("A = Identity(X)", "Y = Identity(B)", 0, [1, 2]),
    ("A = Transpose<perm = [1, 0, 2]>(X)", "Y = Transpose<perm = [1, 0, 2]>(B)", 1, [0, 2]),
    ("A = Transpose<perm = [2, 1, 0]>(X)", "Y = Transpose<perm = [2, 1, 0]>(B)", 2, [0, 1]),
    ("A = Reshape(X, $[-1, 4])", BACK, 0, [1]),
    ("A = Flatten(X)", BACK, 0, [1]),
    ("S = Concat<axis = 0>($[-1], t, $[2]) A = Reshape(X, S)", BACK, 0, [1, 2]),
    (
        "T = Transpose<perm = [1, 0, 2]>(X) A = Reshape(T, $[-1, 4])",
        "S = Concat<axis = 0>(t, n, $[4]) U = Reshape(B, S) Y = Transpose<perm = [1, 0, 2]>(U)",
        0,
        [1],
    ),
    (
        "T = Neg(X) A = Concat<axis = 0>(X, T)",
        "U, V = Split<num_outputs = 2>(B) Y = Sub(U, V)",
        0,
        [1, 2],
    ),
    (
        "T = Unsqueeze(X, $[1]) A = Resize(T, , $[1.0, 1.0, 2.0, 1.0])",
        "U = AveragePool<kernel_shape = [2, 1], strides = [2, 1]>(B) Y = Squeeze(U, $[1])",
        0,
        [2, 3],
    ),
]
ALONG_AN_AXIS = [
    "B = Softmax<axis = AXIS>(A)",
    "B = CumSum(A, $AXIS)",
    "M = ReduceMean(A, $[AXIS]) B = Sub(A, M)",
    "M = ReduceMax(A, $[AXIS]) B = Add(A, M)",
    "M = Gather<axis = AXIS>(A, $[0]) B = Add(A, M)",
    "M, I = TopK<axis = AXIS>(A, $[1]) B = Mul(A, M)",
    "B = Slice(A, $[-1], $[START], $[AXIS], $[-1])",
    "I = Slice(A, $[0], $[1], $[AXIS]) M = Concat<axis = AXIS>(I, A) "
    "B = Slice(M, $[0], $[-1], $[AXIS])",
    "M = Shape(A) I = Gather(M, $AXIS) F = Cast<to = 1>(I) B = Div(A, F)",
    # Only one caller's data is large enough for this to show.
    "M = ReduceMax(A, $[AXIS]) I = Greater(M, $50.0) F = Neg(A) B = Where(I, F, A)",
]
ROW_WISE = [
    "Y = Tanh(X)",
    "Y = Add(X, Z)",
    "Y = MatMul(X, $(4, 4))",
    "Y = LayerNormalization<epsilon = 0.1>(X, $(4,))",
    "Y = com.microsoft.Gelu(X)",
    'S = Einsum<equation = "bic,bjc->bij">(X, Z) T = Tanh(S) Y = MatMul(T, Z)',
    "S = Squeeze(n) R = Range($0, S, $1) Y = Gather(X, R)",
    "S = Flatten(X) T = ai.onnx.ml.Scaler<offset = [1.0], scale = [0.5]>(S) Y = Reshape(T, shape)",
]
MIXING = [
    "M = ReduceMax(X) Y = Sub(X, M)",
    "T = Transpose<perm = [1, 0, 2]>(X) Y = Reshape(T, shape)",
    "S = Squeeze(n) R = Range($0, S, $1) I = Div(R, $2) Y = Gather(X, I)",
    "S = Squeeze(n) R = Range($0, S, $1) I = Unsqueeze(R, $[1, 2]) F = Cast<to = 1>(I) "
    "Y = Add(X, F)",
    'S = Einsum<equation = "atc,btc->ab">(X, Z) T = Tanh(S) '
    'Y = Einsum<equation = "ab,btc->atc">(T, Z)',
    "I = Greater(n, $[4]) Y = If(I) <then_branch = a () => (float[] U) { U = Neg(X) }, "
    "else_branch = b () => (float[] V) { V = Identity(X) }>",
]
WRAPPERS = [
    "{step}",
    "{step}",
    "C = Greater(t, $[1]) W = If(C) <then_branch = a () => (float[] Y) {{ {step} }}, "
    "else_branch = b () => (float[] E) {{ E = Neg(X) }}>",
    "W = Loop($2, $True, X) <body = b (int64 K, bool C, float[] E) => (bool D, float[] O) "
    "{{ D = Identity(C) {step} O = Add(E, Y) }}>",
]


def random_graph(rng, mixing):
    body = ["shape = Shape(x) n = Shape<end = 1>(x) t = Slice(shape, $[1], $[2])"]
    values, count = ["x"], rng.randint(2, 5)
    guilty = rng.randrange(count) if mixing else None
    for index in range(count):
        if rng.random() < 0.35:
            step = rng.choice(MIXING if index == guilty else ROW_WISE)
        else:
            enter, leave, batch, others = rng.choice(LAYOUTS)
            axis = batch if index == guilty else rng.choice(others)
            step = f"{enter} {rng.choice(ALONG_AN_AXIS).replace('AXIS', str(axis))} {leave}"
        wrapper = rng.choice(WRAPPERS)
        names = {"X": values[-1], "Z": rng.choice(values)}
        words = itertools.groupby(wrapper.format(step=step), str.isalnum)
        for word in ("".join(letters) for _, letters in words):
            body.append(names.get(word, f"{word}{index}") if _is_name(word) else word)
        values.append(f"{'W' if 'W' in wrapper else 'Y'}{index}")
        body.append(" ")
    text = f"{body[0]} {''.join(body[1:])} y = Identity({values[-1]})"
    return graph(text, "float[n, t, 4] x", "float[n, t, 4] y")


def _is_name(word):
    return len(word) == 1 and word.isupper()


async def check_answers(model, proto, seed):
    """Callers of one and two rows come together, round after round."""
    noise, alone = np.random.default_rng(seed), session(proto)

    async def call(x):
        answer = (await model.run({"x": x}))["y"]
        (expected,) = alone.run(None, {"x": x})
        scale = max(1, np.abs(expected).max())
        assert_allclose(answer, expected, rtol=1e-3, atol=1e-3 * scale, strict=True)

    for loud in 1, 1, 100:
        async with anyio.create_task_group() as group:
            for caller in range(CALLERS):
                x = noise.standard_normal((1 + caller % 2, 3, 4), np.float32)
                group.start_soon(call, x * (loud if caller == 2 else 1))


@pytest.mark.trio_only
@pytest.mark.parametrize("seed", SEEDS)
async def test_a_graph_of_row_wise_ops_joins_and_changes_no_answer(seed):
    proto = random_graph(random.Random(seed), mixing=False)
    async with opstage.open_runtime(threads=1) as runtime:
        model = await runtime.load(proto.SerializeToString(), batching=opstage.Batching())
        await check_answers(model, proto, seed)
        stats = await model.stats()
    assert stats.batching.state == "proved"
    assert max(stats.batch_sizes) > 2


@pytest.mark.trio_only
@pytest.mark.parametrize("seed", SEEDS)
async def test_a_graph_that_mixes_rows_is_refused_or_changes_no_answer(seed):
    proto = random_graph(random.Random(seed), mixing=True)
    async with opstage.open_runtime(threads=1) as runtime:
        try:
            model = await runtime.load(proto.SerializeToString(), batching=opstage.Batching())
        except opstage.LoadError as error:
            assert "cannot be batched" in str(error)
            return
        await check_answers(model, proto, seed)
        assert (await model.stats()).batching.state != "proved"
