"""Branches and loops, held to what ONNX Runtime does with a batch."""

import numpy as np
import pytest

from tests.loader.proof.cases import graph, keeps_rows_apart, outcome, verdict

COUNT = "s = Shape(x) n = Gather(s, $0) "
LENGTH = "s = Shape(x) t = Gather(s, $1) "
INPUT = "float[n, t] x"


def branch(then, otherwise="p = Neg(x)", output="y"):
    return f"""{output} = If(c) <then_branch = one () => (float[] o) {{ {then} }},
        else_branch = other () => (float[] p) {{ {otherwise} }}>"""


def loop(step, outputs="y, unused", trips="$3", start="x", going="d = Identity(c)"):
    return f"""{outputs} = Loop({trips}, $True, {start}) <body = b (int64 i, bool c, float[] v)
        => (bool d, float[] u, float[] o) {{ {step} {going} }}>"""


def scan(step, start, axis):
    return f"""z, y = Scan({start}, x) <num_scan_inputs = 1, scan_input_axes = [{axis}],
        scan_output_axes = [{axis}], body = b (float[] v, float[] r) => (float[] u, float[] o)
        {{ u = Add(v, r) o = {step} }}>"""


ROW_MAX = "m = ReduceMax<keepdims = 0>(x, $[1]) "
ROW_TURN = "u = Identity(v) r = Gather(x, i) "
CASES = {
    "proved": [
        LENGTH + "c = Greater(t, $2) " + branch("o = Relu(x)"),
        "c = Not($True) " + branch("o = Softmax<axis = 0>(x)"),
        COUNT + "c = Greater(n, $0) " + branch("o = Relu(x)", "p = Softmax<axis = 0>(x)"),
        # The branches differ in rank, as when PyTorch squeezes an axis that may have size 1.
        LENGTH
        + "c = Equal(t, $1) "
        + branch("o = Squeeze(x, $[1])", output="q")
        + " y = Flatten(q)",
        loop("u = Add(v, x) o = Neg(v)"),
        loop("u = Concat<axis = 1>(v, x) o = Neg(x)"),
        loop("u = Add(v, x) o = Neg(v)", "z, w") + " y = Transpose<perm = [1, 0, 2]>(w)",
        LENGTH
        + ROW_MAX
        + loop("g = Gather<axis = 1>(x, i) u = Add(v, g) o = Neg(v)", trips="t", start="m"),
        COUNT + loop(ROW_TURN + "m = ReduceMax(r) o = Div(r, m)", "z, y", "n"),
        """e = SequenceEmpty() l = Loop($3, $True, e) <body = b (int64 i, bool c, seq(float[]) v)
            => (bool d, seq(float[]) u) { d = Identity(c) u = SequenceInsert(v, x) }>
            y = ConcatFromSequence<axis = 1>(l)""",
        scan("Softmax(r)", "$(5,)", 0),
        ROW_MAX + scan("Neg(u)", "m", 1),
    ],
    "refused": [
        LENGTH + "c = Greater(t, $2) " + branch("o = Softmax<axis = 0>(x)"),
        COUNT + "c = Greater(n, $1) " + branch("o = Relu(x)"),
        "m = ReduceMax<keepdims = 0>(x) c = Greater(m, $1.0) " + branch("o = Relu(x)"),
        loop("m = Softmax<axis = 0>(x) u = Add(v, m) o = Neg(v)"),
        loop(
            "u = Add(v, $0.5) o = Neg(v)",
            trips="$9",
            going="m = ReduceMax<keepdims = 0>(u) d = Less(m, $2.5)",
        ),
        scan("Neg(u)", "$(5,)", 0),
    ],
    "trial": [
        COUNT + loop("u = Add(v, x) o = Neg(v)", trips="n"),
        COUNT + loop("r = Gather(x, i) u = Add(v, r) o = Neg(u)", "z, y", "n", "$(5,)"),
        COUNT + loop(ROW_TURN + "f = Cast<to = 1>(i) o = Add(r, f)", "z, y", "n"),
        # Only the second turn puts the rows in another order.
        loop("f = Reshape(v, $[5, -1]) u = Transpose(f) o = Neg(x)"),
    ],
}


@pytest.mark.parametrize(
    ("expected", "body"),
    [(expected, body) for expected, bodies in CASES.items() for body in bodies],
    ids=[f"{expected}{index}" for expected, each in CASES.items() for index in range(len(each))],
)
def test_the_batch_is_followed_into_subgraphs(expected, body):
    model = graph(body, INPUT)
    assert (outcome(model), keeps_rows_apart(model)) == (expected, expected == "proved")


def test_a_branch_on_a_shared_input_is_proved_if_both_sides_are():
    model = graph(branch("o = Relu(x)"), f"{INPUT}, bool c")
    assert outcome(model, shared=["c"]) == "proved"
    assert keeps_rows_apart(model, {"c": np.array(True)})
    mixing = graph(branch("o = Softmax<axis = 0>(x)"), f"{INPUT}, bool c")
    assert outcome(mixing, shared=["c"]) == "refused"


def test_a_branch_for_an_empty_axis_is_followed_too():
    body = LENGTH + "c = Equal(t, $0) " + branch("o = Softmax<axis = 0>(x)")
    assert outcome(graph(body, INPUT)) == "refused"


def test_too_many_forks_end_in_a_trial():
    body = LENGTH + "y = Neg(x) "
    for index in range(40):
        body += f"c{index} = Equal(t, ${index}) " + branch(
            "o = Squeeze(x, $[1])", output=f"q{index}"
        ).replace("If(c)", f"If(c{index})")
    found = verdict(graph(body, INPUT))
    assert (found.kind, found.harmless) == ("trial", False)
    assert "too many" in found.cause
