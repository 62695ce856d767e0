import msgspec
import numpy as np
import pytest
from onnx import helper

from opstage import Batching
from opstage.errors import LoadError
from opstage.loader.graph import ModelSource, read_signature, read_skeleton
from opstage.loader.proof.verdict import check_batchable
from tests.loader.graphs import minilm, noise, parse, piper, run

CONSTANTS = {"zero": np.array(0), "first": np.array([0]), "last": np.array([-1]), "w": noise(4, 4)}


def check(model, pad=None, shared=(), allow_inexact=False):
    signature = read_signature(model)
    check_batchable(
        model, signature, Batching(pad=pad, shared=shared, allow_inexact=allow_inexact), {}
    )


def skeleton(path):
    return read_skeleton(ModelSource("m", path))


def rows(body, opset=21, functions=""):
    return parse(f"g (float[n, 4] x) => (float[] y) {{ {body} }} {functions}", opset, **CONSTANTS)


def ending_in(op, inputs=(), **options):
    model = skeleton(minilm())
    model.graph.node.append(helper.make_node(op, ["last_hidden_state", *inputs], ["y"], **options))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", 1, ["batch_size", 384]))
    return model


def test_minilm_is_accepted_with_or_without_pooling():
    check(skeleton(minilm()), pad="sequence_length")
    check(ending_in("Pool", ["attention_mask"], domain="demo"), pad="sequence_length")
    check(ending_in("ReduceMean", axes=[1], keepdims=0), pad="sequence_length")


def test_the_batch_axis_is_followed_through_a_whole_transformer():
    with pytest.raises(LoadError, match=r"ReduceMean.*across the batch axis"):
        check(ending_in("ReduceMean", axes=[-3], keepdims=0))


def test_quantized_minilm_is_refused_unless_allowed():
    model = skeleton(minilm("model_quantized"))
    with pytest.raises(LoadError, match=r"DynamicQuantizeLinear.*allow_inexact"):
        check(model, pad="sequence_length")
    check(model, pad="sequence_length", allow_inexact=True)


def test_piper_is_refused_because_its_length_depends_on_the_data():
    model = skeleton(piper())
    with pytest.raises(LoadError, match=r"shared=\['scales'\]"):
        check(model)
    with pytest.raises(LoadError, match="size of output 'output' depends on the data"):
        check(model, shared=["scales"], allow_inexact=True)


def loop(step, outputs="y", start="x", trips="three"):
    return f"""three = Constant<value_int = 3>() go = Constant<value = bool {{1}}>()
        {outputs} = Loop({trips}, go, {start}) <body = b (int64 i, bool c, float[] v)
            => (bool d, float[] u, float[] s) {{ d = Identity(c) s = Neg(v) {step} }}>"""


def branch(body):
    return f"""c = Constant<value = bool {{1}}>() y = If(c) <
        then_branch = t () => (float[] o) {{ {body} }},
        else_branch = e () => (float[] p) {{ p = Neg(x) }}>"""


def scan(step):
    return f"""k = Gather(w, zero) z, y = Scan(k, x) <num_scan_inputs = 1, body = b
        (float[4] v, float[4] r) => (float[4] u, float[4] o) {{ u = Add(v, r) o = {step} }}>"""


def recurrent(axis):
    """The input's rows are the network's batch if the new axis is 0, and its time if that is 1."""
    return f"""a = Constant<value_ints = [{axis}]>() t = Unsqueeze(x, a) k = Unsqueeze(w, first)
        h = RNN<hidden_size = 4>(t, k, k) s = Shape(x) y = Reshape(h, s)"""


END = "end = Constant<value_ints = [9223372036854775807]>() "
ROWS = "s = Shape(x) n = Gather(s, zero) f = Cast<to = 1>(n) "
CENTRE = " m = ReduceMean(c) y = Sub(x, m)"
SAFE = [
    ROWS + "i = Cast<to = 7>(f) u = Unsqueeze(i, first) t = Concat<axis = 0>(u, last) "
    "y = Reshape(x, t)",
    'y = Einsum<equation = "bi,bj->bi">(x, x)',
    'y = Einsum<equation = "...i,ij">(x, w)',
    "p = Constant<value_ints = [0, 1, 0, 2]>() y = Pad(x, p)",
    "c = Concat<axis = 1>(x, x) f = Flatten(c) y = Softmax(f)",
    scan("Neg(r)"),
    recurrent(0),
    END + "y = Slice(x, first, end, first)",
    END + "y = Slice(x, last, end, last)",
    "y = Softmax(x)",
    "y = ReduceSum(x, last)",
    "y = ReduceSum<noop_with_empty_axes = 1>(x)",
    "t = Transpose(x) s = Softmax<axis = 0>(t) y = Transpose(s)",
    "s = Softmax<axis = 0>(w) y = MatMul(x, s)",
    "s = Shape(x) y = Reshape(x, s)",
    "m = Softmax<axis = 0>(x) s = Shape(m) y = Expand(x, s)",
    "r = Relu(x) z = NonZero(r) i = Transpose(z) g = GatherND(x, i) y = ScatterND(r, i, g)",
    "q, s, z = DynamicQuantizeLinear(w) y = Mul(x, s)",
    branch("o = Relu(x)"),
    loop("u = Add(v, x)", "y, unused"),
]
MIXING = [
    ROWS + "y = Div(x, f)",
    "n = Size(x) f = Cast<to = 1>(n) y = Div(x, f)",
    'g = Einsum<equation = "bi,bj->ij">(x, x) y = MatMul(x, g)',
    'g = Einsum<equation = "...bi, ...bj">(x, x) y = MatMul(x, g)',
    "y = Trilu(x)",
    "p = Constant<value_ints = [1, 0, -1, 0]>() y = Pad(x, p)",
    "i = Cast<to = 7>(x) z = Sub(i, i) y = GatherElements(x, z)",
    "c = Flatten<axis = 0>(x)" + CENTRE,
    "c = Concat<axis = 0>(x, x)" + CENTRE,
    "r = Constant<value_ints = [2, 1]>() c = Tile(x, r)" + CENTRE,
    "a = Constant<value_ints = [0, 1]>() u = Unsqueeze(x, a) k = Constant<value_floats = [1.0]>() "
    "v = InstanceNormalization(u, k, k) y = Squeeze(v, a)",
    scan("Neg(u)"),
    recurrent(1),
    END + "m = Slice(x, last, end) y = Sub(x, m)",
    "e = Constant<value_ints = [-1000]>() y = Slice(x, last, e, first, last)",
    "t = Transpose(x) u = Unsqueeze(t, first) p = GlobalMaxPool(u) s = Squeeze(p) y = Sub(x, s)",
    "y = Softmax<axis = 0>(x)",
    "y = LogSoftmax<axis = -2>(x)",
    "y = CumSum(x, zero)",
    "m = ReduceMean(x) y = Sub(x, m)",
    "m = ReduceMax(x, first) y = Div(x, m)",
    "m = Gather(x, zero) y = Sub(x, m)",
    "k = Constant<value_ints = [1]>() m, i = TopK<axis = 0>(x, k) y = Sub(x, m)",
    "t = Transpose(x) s = Softmax(t) y = Transpose(s)",
    "t = Transpose(x) m = MatMul(t, x) y = MatMul(x, m)",
    "f = Reshape(x, last) m = Softmax(f) s = Shape(x) y = Reshape(m, s)",
    branch("o = Softmax<axis = 0>(x)"),
    loop("m = Softmax<axis = 0>(x) u = Add(v, m)", "y, unused"),
]


@pytest.mark.parametrize("body", SAFE + MIXING)
def test_the_verdict_matches_what_a_batch_really_does(body):
    model, x = rows(body), noise(3, 4)
    solo = np.concatenate([run(model, x=row[None])[0] for row in x])
    assert np.allclose(run(model, x=x)[0], solo, atol=1e-5) == (body in SAFE)
    if body in SAFE:
        check(model)
    else:
        with pytest.raises(LoadError, match="across the batch axis"):
            check(model, allow_inexact=True)


COUNT = "a = Cast<to = 7>(x) k = demo.Count(a) "


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (rows("z = NonZero(x) y = Cast<to = 1>(z)"), "depends on the data, through the NonZero"),
        (rows("u = Unique(x) s = Shape(u) y = ConstantOfShape(s)"), "depends on the data"),
        (rows(COUNT + "y = Tile(x, k)"), "depends on the data, through the Tile"),
        (rows(COUNT + loop("u = Neg(v)", "z, y", trips="k")), "through the Loop"),
        (rows(loop("u = Neg(x)", "z, y", "w").replace("Neg(v)", "Unique(v)")), "the Unique"),
        (rows("y = Transpose(x)"), "axis other than the first"),
        (rows("y = Softmax<axis = 0>(x)", opset=11), "across the batch"),
        (rows("y = com.microsoft.DynamicQuantizeMatMul(x, w, w)"), "allow_inexact"),
        (
            rows(
                "y = local.F<a = 0>(x)",
                functions="""<domain: "local", opset_import: ["": 21]>
                    F <a> (p) => (q) { q = Softmax<axis: int = @a>(p) }""",
            ),
            "across the batch",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_graph_that_cannot_be_cut_back_is_refused_untouched(model, words):
    before = model.SerializeToString()
    with pytest.raises(LoadError, match=words):
        check(model)
    assert model.SerializeToString() == before


def declared(inputs, outputs):
    return parse(f"g ({inputs}) => ({outputs}) {{ y = demo.Op(x) }}")


@pytest.mark.parametrize(
    ("inputs", "outputs", "options", "words"),
    [
        ("float[1, 4] x", "float[n] y", {}, "input 'x'.*no dynamic first axis"),
        ("float x", "float[n] y", {}, "no dynamic first axis"),
        ("seq(float[n]) x", "float[n] y", {}, "not a tensor"),
        ("float[n] x", "seq(map(int64, float)) y", {}, "output 'y'.*not a tensor"),
        ("float[n] x", "float[3] y", {}, "output 'y'.*no dynamic first axis"),
        ("float[n] x", "float[n, n] y", {}, "axis other than the first"),
        ("float[n, t] x", "float[t] y", {}, "not the batch dimension"),
        ("float[n] x", "float[n] y", {"shared": ["z"]}, "'z', which is not an input"),
        ("float[n] x", "float[n] y", {"shared": ["x"]}, "no input to join"),
        ("float[n] x, float[n] s", "float[n] y", {"shared": ["s"]}, "batch dimension 'n'"),
        ("float[n, t] x", "float[n] y", {"pad": "length"}, "pad='length' is not"),
        ("float[n, t] x", "float[n] y", {"pad": "n"}, "pad='n' is not"),
        ("float[n, t] x, float[t] s", "float[n] y", {"pad": "t", "shared": ["s"]}, "padded"),
        ("float[n, t] x", "float[n, half] y", {"pad": "t"}, "axis 1 of output 'y'"),
        ("float[n, t] x", "float[n, ?] y", {"pad": "t"}, "axis 1 of output 'y'"),
        ("float[n, t] x", "float[] y", {"pad": "t"}, "no declared shape"),
    ],
)
def test_a_signature_that_cannot_be_batched_is_explained(inputs, outputs, options, words):
    with pytest.raises(LoadError, match=words):
        check(declared(inputs, outputs), **options)


def test_shared_inputs_may_decide_sizes():
    model = parse("g (float[n, 4] x, int64[2] times) => (float[n, ?] y) { y = Tile(x, times) }")
    check(model, shared=["times"])
    check(declared("float[n, t, c] x, float[k] s", "float[?, t, t, c, k, 2] y"), "t", ["s"])


def test_an_ort_model_needs_the_callers_word():
    signature = read_signature(rows("y = Neg(x)"))
    with pytest.raises(LoadError, match=r"\.ort.*allow_inexact"):
        check_batchable(None, signature, Batching(allow_inexact=False), {})
    check_batchable(None, signature, Batching(allow_inexact=True), {})
    scalar = msgspec.structs.replace(signature.outputs[0], shape=())
    with pytest.raises(LoadError, match="first axis"):
        signature = msgspec.structs.replace(signature, outputs=(scalar,))
        check_batchable(None, signature, Batching(allow_inexact=True), {})
