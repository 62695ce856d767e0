import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

from opstage.errors import LoadError
from opstage.loader.graph.copy import ModelSource, open_graph
from opstage.loader.graph.nodes import find_nodes, in_place_pairs, used_ops
from opstage.loader.graph.shapes import read_signature
from opstage.loader.ops.op_model import op_model
from opstage.values import describe
from tests.loader.graphs import noise, parse, run, session

SCALE = {("demo", "Scale")}


def opened(model):
    return open_graph(
        ModelSource("m", model if type(model) is bytes else model.SerializeToString())
    )


def test_nodes_are_found_in_subgraphs_and_edited_in_place():
    model = parse("""g (float[n] x, bool c) => (float[n] y) {
        [first] a = demo.Scale(x)
        y = If(c) <then_branch = t () => (float[n] o) { o = demo.Scale(a) },
                   else_branch = e () => (float[n] p) { p = demo.Other(a) }>
    }""")
    with opened(model) as graph:
        nodes = find_nodes(graph, SCALE)
        nested = "1/then_branch/0"
        assert [(n.path, n.label) for n in nodes] == [("0", "first"), (nested, nested)]
        assert [opset.domain for opset in graph.proto.opset_import].count("demo") == 1
        nodes[1].proto.op_type = "Edited"
        edited = onnx.load_from_string(graph.serialize())
    assert used_ops(edited) == {("", "If"), *(("demo", op) for op in ("Scale", "Other", "Edited"))}


def test_attributes_come_back_as_they_were_given():
    plain = {"i": 3, "f": 0.5, "s": "é", "b": b"\xff", "is": [1, 2], "ss": ["a"], "none": []}
    arrays = {
        "large": noise(600, 600),
        "small": np.array(7),
        "words": np.array(["é", ""], object),
        "brain": noise(4000).astype(ml_dtypes.bfloat16),
        "nibbles": (np.arange(9001) % 8).astype(ml_dtypes.int4),
    }
    with opened(op_model("demo", "Scale", "-> int64", plain | arrays)) as graph:
        assert graph.proto.ByteSize() < 2000
        (node,) = find_nodes(graph, SCALE)
    for name, array in arrays.items():
        np.testing.assert_array_equal(node.attributes.pop(name), array, strict=True)
    assert node.attributes == plain


def test_an_attribute_that_no_op_can_read_is_refused():
    model = parse("g () => (float y) { y = demo.Scale<body = b () => () {}>() }")
    with opened(model) as graph, pytest.raises(LoadError, match=r"'body'.*graph"):
        find_nodes(graph, SCALE)


FUNCTIONS = """
    g (float[n] x) => (float[n] y) {
        a = local.Outer(x) b = local.Plain(a) y = local.Outer<k=0.5>(b)
    }
    <domain: "local", opset_import: ["": 21, "local": 1]>
    Outer <k: float = 2.0> (p) => (q) { a = local.Inner<f: float = @k>(p) q = local.Inner(a) }
    <domain: "local", opset_import: ["": 21]>
    Inner <f> (p) => (q) {
        c = Constant<value = bool {1}>()
        q = If(c) <then_branch = t () => (float[] a) { a = LeakyRelu<alpha: float = @f>(p) },
                   else_branch = e () => (float[] b) { b = Neg(p) }>
    }
    <domain: "local", opset_import: ["": 21]> Plain (p) => (q) { q = Add(p, p) }
    <domain: "local", opset_import: ["": 21]> Unused (p) => (q) { q = Abs(p) }
"""


def test_functions_are_inlined_so_that_attributes_are_concrete():
    with opened(parse(FUNCTIONS)) as graph:
        nodes = find_nodes(graph, {("", "LeakyRelu")})
        assert [node.attributes for node in nodes] == [{"alpha": 2.0}, {}, {"alpha": 0.5}, {}]
        assert [function.name for function in graph.proto.functions] == ["Plain", "Unused"]
        (y,) = run(graph.serialize(), x=np.float32([-1, 3]))
    np.testing.assert_allclose(y, [-2 * 0.01 * 2 * 0.5 * 0.01, 6], rtol=1e-6)


def test_used_ops_look_through_the_functions_that_are_called():
    names = {name for _, name in used_ops(parse(FUNCTIONS))}
    assert names == {"Constant", "If", "LeakyRelu", "Neg", "Add"}


def test_a_function_that_calls_itself_is_refused():
    model = parse("""g (float x) => (float y) { y = local.F(x) }
        <domain: "local", opset_import: ["": 21]> F (p) => (q) { a = demo.Scale(p) q = local.F(a) }
    """)
    with opened(model) as graph, pytest.raises(LoadError, match="calls itself"):
        find_nodes(graph, SCALE)


@pytest.mark.parametrize(
    ("body", "safe"),
    [
        ("y = ScatterND(x, i, u) z = Shape(x)", True),
        ("y = ScatterND(x, i, u) z = Neg(x)", False),
        ("y = ScatterND(x, i, x) z = Neg(u)", False),
        ("y = Transpose(x) z = Neg(u)", False),
        ("y = Relu(x) z = If(i) <then_branch = t () => (float[] x) {}>", False),
    ],
)
def test_an_output_may_overwrite_an_input_that_nothing_else_reads(body, safe):
    model = parse(f"g (float[] x, int64[] i, float[] u) => (float[] y, float[] z) {{ {body} }}")
    assert in_place_pairs(model) == ({("y", "x")} if safe else set())


@pytest.mark.parametrize(
    "call",
    [
        *(f"{op}(x)" for op in ("Identity", "Relu", "LeakyRelu", "Sigmoid", "Tanh")),
        "Clip(x, low)",
        "ScatterND(x, row, update)",
        "ScatterElements(x, places, update)",
        "TensorScatter(x, update)",
    ],
)
def test_onnx_runtime_gives_the_same_answer_in_place(call):
    if call.startswith("TensorScatter") and onnxruntime.__version__.startswith("1.24."):
        pytest.skip("ONNX Runtime 1.24 has no TensorScatter for the CPU")
    model = parse(
        f"g (float[1, 9, 70] x) => (float[1, 9, 70] y) {{ y = {call} }}",
        opset=24,
        low=np.array(0, np.float32),
        row=np.array([[0]]),
        places=np.zeros((1, 9, 70), np.int64),
        update=noise(1, 9, 70, seed=1),
    )
    assert in_place_pairs(model) == {("y", "x")}
    x, engine = noise(1, 9, 70), session(model)
    (expected,) = engine.run(None, {"x": x.copy()})
    binding = engine.io_binding()
    binding.bind_input("x", "cpu", 0, x.dtype, x.shape, x.ctypes.data)
    binding.bind_output("y", "cpu", 0, x.dtype, x.shape, x.ctypes.data)
    engine.run_with_iobinding(binding)
    np.testing.assert_array_equal(x, expected)


def test_attention_caches_pair_up():
    model = parse("""g (float[] q, float[] pk, float[] pv) => (float[] y, float[] k, float[] v) {
        y, k, v = com.microsoft.GroupQueryAttention(q, "", "", pk, pv)
    }""")
    assert in_place_pairs(model) == {("k", "pk"), ("v", "pv")}


def test_an_op_model_takes_any_rank():
    model = op_model("", "LeakyRelu", "float32 -> float32", {"alpha": np.float32(0.5)})
    assert run(model, x=np.float32([[-2, 2]]))[0].tolist() == [[-1, 2]]
    assert run(model, x=np.array(-4, np.float32))[0] == -2


def test_an_op_model_numbers_its_slots():
    data = op_model("demo", "Op", "T, int64?, T... -> T, bool; T: float64|float32")
    signature = read_signature(onnx.load_from_string(data))
    assert describe(signature.inputs) == "x0: float64, x1: int64, x2: float64"
    assert describe(signature.outputs) == "y0: float64, y1: bool"


@pytest.mark.parametrize("value", [None, {"a": 1}, [1, "a"], [[1]]])
def test_an_op_model_refuses_what_is_no_attribute(value):
    with pytest.raises(TypeError, match="attribute 'k'"):
        op_model("demo", "Op", "-> int64", {"k": value})
