"""`op_model` names, shapes and weights; and `join_models`."""

import numpy as np
import onnx
import onnxruntime
import pytest

import opstage
from opstage import join_models, joining, op_model
from tests.support import X, model_of, scale_library


def run(model, **inputs):
    session = onnxruntime.InferenceSession(model if isinstance(model, bytes) else str(model))
    names = [output.name for output in session.get_outputs()]
    return {name: y.tolist() for name, y in zip(names, session.run(None, inputs), strict=True)}


def ends(model):
    graph = onnx.load_from_string(model).graph
    return [
        [onnx.helper.printable_value_info(v) for v in side] for side in (graph.input, graph.output)
    ]


def test_an_op_model_has_the_names_and_shapes_that_it_is_given():
    model = op_model("", "Sub", "T, T -> T", inputs={"a": ["n", 2], "b": None}, outputs=["c"])
    assert ends(model) == [["%a[FLOAT, nx2]", "%b[FLOAT]"], ["%c[FLOAT]"]]


@pytest.mark.parametrize(
    ("arguments", "name", "expected"),
    [
        ({"initializers": {"w": [1]}}, "x", 4),
        ({"initializers": {"x0": 1.0}}, "x1", -4),
        ({"initializers": {"w": np.float32([1])}, "inputs": ["w", "a"]}, "a", -4),
    ],
)
def test_an_initializer_follows_the_inputs_or_takes_the_place_of_one(arguments, name, expected):
    model = op_model("", "Sub", "T, T -> T", **arguments)
    assert run(model, **{name: np.float32([5])}) == {"y": [expected]}


def test_an_array_binds_a_type_variable_and_an_optional_input_may_be_left_out():
    model = op_model(
        "", "Clip", "T, T?, T? -> T", inputs=["x", ""], initializers={"top": np.int8(2)}
    )
    assert run(model, x=np.int8([-9, 9])) == {"y": [-9, 2]}


def test_an_initializer_may_hold_text():
    words = {"words": np.array(["a", "é"])}
    model = op_model(
        "", "Gather", "string, int64 -> string", inputs=["words", "i"], initializers=words
    )
    assert run(model, i=np.int64([1])) == {"y": ["é"]}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"inputs": "x"}, "inputs is a list"),
        ({"inputs": ["a"]}, "lacks input 1"),
        ({"inputs": ["a", "b", "c"]}, "has 3 inputs"),
        ({"inputs": ["a", "y"]}, "name of its own; got 'y'"),
        ({"outputs": {"y": [-1]}}, r"each size in outputs\['y'\]"),
        ({"initializers": {"w": np.ones(1)}}, "'w' is float64, and the op takes int8"),
        ({"initializers": {"w": [1.5]}}, "'w' is float64"),
        ({"initializers": {"w": [300]}}, "'w' does not fit int8"),
        ({"initializers": {"x0": [1e60]}}, "'x0' does not fit float32"),
        ({"initializers": {"w": [[1, 2], [3]]}}, "'w' is not an array"),
    ],
)
def test_a_bad_op_model_says_why(arguments, words):
    with pytest.raises((TypeError, ValueError), match=words):
        op_model("demo", "Op", "float32, int8 -> float32", **arguments)


async def test_an_op_goes_in_front_of_an_older_graph_which_keeps_its_opset():
    scale = op_model("demo", "Scale", "float32 -> float32", {"factor": 2.0}, inputs={"x": ["n"]})
    old = onnx.load_from_string(
        model_of(
            """g (float[n] x, float[1] w) => (float[1, n] y) <float[1] w = {1}>
            { t = Add(x, w) y = Unsqueeze<axes = [0]>(t) }""",
            opset=9,
        )
    )
    old.ir_version = 3
    joined = join_models(scale, old.SerializeToString())
    assert ("", 9) in [(o.domain, o.version) for o in onnx.load_from_string(joined).opset_import]
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(joined, ops=[scale_library()])
        assert [value.name for value in (*model.inputs, *model.outputs)] == ["x", "y"]
        assert (await model.run({"x": X}))["y"].tolist() == [[1, 3, 5, 7]]


def test_a_model_joins_a_copy_of_itself_whose_every_name_clashes():
    graph = model_of("""g (float[n] x, bool c) => (float[m] y) <float w = {1}> {
        [plus] t = Add(x, w)
        [branch] y = If(c) <then_branch = a () => (float[m] r) { r = Concat<axis = 0>(t, t) },
            else_branch = b () => (float[m] s) { s = demo.F(t) }> }
        <domain: "demo", opset_import: ["": 21]> F (a) => (b) { b = Neg(a) }""")
    for second, negated in (graph, 1), (graph.replace(b"Neg", b"Exp"), pytest.approx(np.exp(-1))):
        joined = join_models(graph, second, {"y": "x"})
        onnx.checker.check_model(joined, full_check=True)
        assert ends(joined) == [["%x[FLOAT, n]", "%c[BOOL, scalar]"], ["%y[FLOAT, m_1]"]]
        assert run(joined, x=np.float32([1]), c=np.array(True)) == {"y": [3] * 4}
        assert run(joined, x=np.float32([1]), c=np.array(False)) == {"y": [negated]}


def test_what_is_not_connected_stays_an_input_or_an_output():
    first = model_of("g (float[n] x) => (float[n] a, float[n] b) { a = Neg(x) b = Abs(x) }")
    second = model_of("g (float[n] a, float[n] k) => (float[n] y, float[n] a) { y = Mul(a, k) }")
    outputs = run(join_models(first, second), x=np.float32([2]), k=np.float32([3]))
    assert outputs == {"b": [2], "y": [-6], "a": [-2]}


def test_an_input_that_is_not_connected_shares_no_dimension_by_chance():
    first = model_of("g (float[n] x, float[n] both) => (float[n] a) { a = Add(x, both) }")
    second = model_of("""g (float[k] a, float[n] w, float[j] both) => (float[k] y, float[n] v) {
        p = Add(a, both) y = Neg(p) q = Neg(w) r = Abs(q) v = Neg(r) }""")
    joined = join_models(first, second)
    assert ends(joined)[0] == ["%x[FLOAT, n]", "%both[FLOAT, n]", "%w[FLOAT, n_1]"]
    outputs = run(joined, x=np.float32([1, 2]), both=np.float32([1, 1]), w=np.float32([3]))
    assert outputs == {"y": [-3, -4], "v": [-3]}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("one_file", [True, False])
def test_opsets_are_converted_and_external_data_comes_along(tmp_path, monkeypatch, order, one_file):
    def save(opset, unsqueeze):
        graph = (
            f"g (float[] x) => (float[] y) <int64[1] z = {{0}}> {{ t = Add(x, w) y = {unsqueeze} }}"
        )
        model = onnx.load_from_string(model_of(graph, opset))
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(np.full(20_000, opset, "f"), "w")
        )
        (path := tmp_path / f"{opset}/m.onnx").parent.mkdir()
        onnx.save(model, path, save_as_external_data=True, location="data")
        return path

    both = [save(11, "Unsqueeze<axes = [0]>(t)"), save(18, "Unsqueeze(t, z)")][::order]
    if not one_file:
        monkeypatch.setattr(joining, "_ONE_FILE", 0)
        with pytest.raises(ValueError, match="give output="):
            join_models(*both)
    joined = join_models(*both, output=tmp_path / "joined.onnx")
    assert (tmp_path / "joined.onnx.data").exists() != one_file
    assert run(joined, x=np.float32([1])) == {"y": [[[30] * 20_000]]}


@pytest.mark.parametrize(
    ("inputs", "connect", "words"),
    [
        ("float[2] a, float[2] b", None, r"say which.*gives \['y'\].*takes \['a', 'b'\]"),
        ("float[2] a", {"y": "b"}, "cannot connect 'y' to 'b'"),
        ("int64[2] a", None, r"is float32\[2\], and input 'a' of the second is int64\[2\]"),
        ("float[3] a", None, r"float32\[3\]"),
        ("float[2, 2] a", None, r"float32\[2, 2\]"),
        ("float[2] a, int64[2] x", {"y": "a"}, "input 'x' of the second is int64"),
    ],
)
def test_models_that_do_not_fit_are_refused(inputs, connect, words):
    first = model_of("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    second = model_of(f"g ({inputs}) => (int64[n] z) {{ z = Shape(a) }}")
    with pytest.raises(ValueError, match=words):
        join_models(first, second, connect)
