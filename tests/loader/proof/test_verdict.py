import msgspec
import pytest
from onnx import helper

from opstage import Batching
from opstage.errors import LoadError
from opstage.loader.graph.copy import ModelSource, read_skeleton
from opstage.loader.graph.shapes import read_signature
from opstage.loader.proof.flow import Flow
from opstage.loader.proof.verdict import CustomOp, Verdict, check_batchable
from tests.loader.graphs import minilm, parse, piper
from tests.loader.proof.cases import graph, keeps_rows_apart, outcome, verdict


def skeleton(path):
    return read_skeleton(ModelSource("m", path))


def ending_in(op, inputs=(), **options):
    model = skeleton(minilm())
    model.graph.node.append(helper.make_node(op, ["last_hidden_state", *inputs], ["y"], **options))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", 1, ["batch_size", 384]))
    return model


def test_minilm_is_proved_without_its_weights():
    proved = Verdict("proved", harmless=True)
    assert verdict(skeleton(minilm()), pad="sequence_length") == proved
    assert verdict(ending_in("ReduceMean", axes=[1], keepdims=0), pad="sequence_length") == proved


def test_the_batch_axis_is_followed_through_a_whole_transformer():
    with pytest.raises(LoadError, match=r"ReduceMean.*across the batch axis.*output 'y'"):
        verdict(ending_in("ReduceMean", axes=[-3], keepdims=0))


def test_quantized_minilm_is_refused_unless_allowed():
    model = skeleton(minilm("model_quantized"))
    with pytest.raises(LoadError, match=r"DynamicQuantizeLinear.*allow_inexact"):
        verdict(model, pad="sequence_length")
    found = verdict(model, pad="sequence_length", allow_inexact=True)
    assert (found.kind, found.inexact) == ("proved", True)


def test_allow_inexact_excuses_nothing_else():
    assert not verdict(graph("y = Neg(x)"), allow_inexact=True).inexact
    assert outcome(graph("y = Softmax<axis = 0>(x)"), allow_inexact=True) == "refused"


def test_piper_is_refused_because_its_length_depends_on_the_data():
    model = skeleton(piper())
    with pytest.raises(LoadError, match=r"shared=\['scales'\]"):
        verdict(model)
    with pytest.raises(LoadError, match="output 'output' depends on the data, through Range"):
        verdict(model, shared=["scales"], allow_inexact=True)


COUNT = "a = Cast<to = 7>(x) k = demo.Count(a) "
SOFTMAX = """<domain: "local", opset_import: ["": 21]>
    F <a> (p) => (q) { q = Softmax<axis: int = @a>(p) }"""


def loop(trips, made="Neg(x)"):
    return f"""y = Loop({trips}, $True) <body = b (int64 i, bool c) => (bool d, float[] o)
        {{ d = Identity(c) o = {made} }}>"""


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (graph("z = NonZero(x) y = Cast<to = 1>(z)"), "depends on the data, through the NonZero"),
        (graph("u = Unique(x) s = Shape(u) y = ConstantOfShape(s)"), "depends on the data"),
        (graph(COUNT + "y = Tile(x, k)"), "depends on the data, through the Tile"),
        (graph(COUNT + loop("k")), "through the Loop"),
        (graph(loop("$3", "Unique(x)")), "the Unique"),
        (graph("y = Transpose(x)"), "axis other than the first"),
        (graph("y = Shape(x)"), "computed from the number of rows"),
        (graph("y = local.F<a = 0>(x)", functions=SOFTMAX), "across the batch"),
        (graph("c = demo.Op(x) m = ReduceMax(c) y = Div(x, m)"), "ReduceMax.*across the batch"),
        (graph("e = Exp(x) y = Softmax<axis = 0>(e)", "float[] x"), "across the batch"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_graph_that_cannot_be_cut_back_is_refused_untouched(model, words):
    before = model.SerializeToString()
    with pytest.raises(LoadError, match=words):
        verdict(model)
    assert model.SerializeToString() == before


def test_a_function_is_proved_by_its_body():
    assert outcome(graph("y = local.F<a = 1>(x)", functions=SOFTMAX)) == "proved"


def test_nodes_may_come_in_any_order():
    model = graph("y = Softmax(e) e = Exp(x)")
    assert (outcome(model), keeps_rows_apart(model)) == ("proved", True)


def test_an_input_of_unknown_rank_is_followed_while_no_axis_can_be_added():
    assert outcome(graph("e = Exp(x) y = Mul(e, $2.0)", "float[] x")) == "proved"
    assert outcome(graph("y = Mul(x, $(2, 2))", "float[] x")) == "trial"
    assert outcome(graph("y = Softmax(x)", "float[] x")) == "trial"


def test_a_trial_names_the_output_and_the_node():
    model = graph("y = Neg(x) z = RandomNormalLike(x)", outputs="float[] y, float[] z")
    model.graph.node[1].name = "noise"
    found = verdict(model)
    assert (found.kind, found.output) == ("trial", "z")
    assert found.cause == "RandomNormalLike node 'noise' draws random numbers"


def test_an_output_that_is_always_empty_needs_no_rows():
    body = "y = Neg(x) z = ConstantOfShape($[0, 4])"
    assert outcome(graph(body, outputs="float[] y, float[] z")) == "proved"
    assert outcome(graph(body.replace("[0", "[1"), outputs="float[] y, float[] z")) == "trial"


@pytest.mark.parametrize("cancel", ["Sub(m, m)", "Mul(m, $0.0)", "Div(m, m)"])
def test_a_float_from_the_whole_batch_does_not_cancel_since_it_may_be_nan(cancel):
    assert outcome(graph(f"m = ReduceMax(x) z = {cancel} y = Add(x, z)")) == "refused"


def test_each_input_may_have_its_own_batch_axis():
    model = graph("y = Add(x, state)", "float[n, 4] x, float[2, n, 4] state")
    ((output,),) = Flow(model, {"x": 0, "state": 1}, {}).outcomes()
    assert (output.axis, output.marks.faulty) == (1, False)


OURS = graph("y = ours.Pool0(x)")


def pool(row_wise):
    return {("ours", "Pool0"): CustomOp("demo::Pool", row_wise)}


@pytest.mark.parametrize(
    ("model", "custom"),
    [
        (OURS, pool(False)),
        (graph("y = demo.Pool(x)"), {}),
        (graph("unused = demo.Pool() y = Neg(x)"), {}),
        (graph(loop("$3", "demo.Pool(x)").replace("y = L", "z = L") + " y = Neg(x)"), {}),
    ],
    ids=["ours", "from an op library", "with no input or reader", "in a subgraph"],
)
def test_a_custom_op_runs_singly_until_someone_says_that_it_is_row_wise(model, custom):
    found = verdict(model, custom)
    assert (found.kind, found.output, found.harmless) == ("single", "y", False)
    assert "Batching(row_wise=['demo::Pool'])" in found.cause
    found = verdict(model, custom, row_wise=["demo::Pool"])
    assert found == Verdict("trial", "y", "op demo::Pool only says that it is row-wise")


def test_an_ops_own_word_puts_it_on_trial():
    assert verdict(OURS, pool(True)).kind == "trial"


def test_the_line_to_add_names_every_op():
    found = verdict(graph("a = demo.A(x) b = demo.B(a) y = Unheard(b)"), row_wise=["demo::B"])
    assert "Batching(row_wise=['demo::B', '::Unheard', 'demo::A'])" in found.cause


def test_the_batch_axis_is_followed_past_a_row_wise_op():
    model = graph("p = ours.Pool0(x) y = Softmax<axis = 0>(p)")
    with pytest.raises(LoadError, match=r"Softmax.*across the batch"):
        verdict(model, pool(True))


def test_an_unknown_name_in_row_wise_is_refused_with_those_that_fit():
    with pytest.raises(LoadError, match=r"'demo::Pol'.*it uses 'demo::Pool'"):
        verdict(OURS, pool(False), row_wise=["demo::Pol"])
    with pytest.raises(LoadError, match="it uses none"):
        verdict(graph("y = Neg(x)"), row_wise=["demo::Pool"])


@pytest.mark.parametrize(
    ("body", "harmless"),
    [
        ("y = Div(x, x)", True),
        ("i = Div(k, $2) y = Gather($(9, 4), i)", True),
        ("s = Shape(x) y = Reshape(x, s)", True),
        (loop("$3").replace("y = L", "z = L") + " y = Neg(x)", True),
        ("i = Div($8, k) y = Gather($(9, 4), i)", False),
        ("i = Mod(k, k) y = Gather($(9, 4), i)", False),
        ("unused = ConstantOfShape(k) y = Neg(x)", False),
        ("y = Tile(x, size)", False),
        ("m = ReduceMax<keepdims = 0>(size) z" + loop("m")[1:] + " y = Neg(x)", False),
        ("z" + loop("")[1:] + " y = Neg(x)", False),
        ("h = com.microsoft.MurmurHash3(x) y = Cast<to = 1>(h)", False),
    ],
)
def test_a_graph_is_harmless_unless_its_inputs_could_hang_or_crash_it(body, harmless):
    model = graph(body.replace("Loop(,", 'Loop("",'), "float[n, 4] x, int64[n] k, int64[2] size")
    assert verdict(model, shared=["size"]).harmless == harmless


@pytest.mark.parametrize(
    ("body", "coarse"),
    [
        ("y = Cast<to = 11>(x)", False),
        ("h = Cast<to = 10>(x) y = Cast<to = 1>(h)", True),
        ("q = QuantizeLinear(x, $0.1) y = DequantizeLinear(q, $0.1)", True),
        ("w = DequantizeLinear($(4, 4):int8, $0.1) y = MatMul(x, w)", False),
    ],
)
def test_a_graph_is_coarse_if_it_rounds_to_few_bits(body, coarse):
    assert verdict(graph(body)).coarse == coarse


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
        verdict(declared(inputs, outputs), **options)


def test_shared_inputs_may_decide_sizes():
    inputs = "float[n, 4] x, int64[1] times"
    model = graph("r = Concat<axis = 0>($[1], times) y = Tile(x, r)", inputs)
    assert outcome(model, shared=["times"]) == "proved"
    model = graph("r = Concat<axis = 0>(times, $[1]) y = Tile(x, r)", inputs)
    assert outcome(model, shared=["times"]) == "trial"
    model = declared("float[n, t, c] x, float[k] s", "float[?, t, t, c, k, 2] y")
    assert outcome(model, pad="t", shared=["s"]) == "single"


def test_an_ort_model_is_put_on_trial():
    signature = read_signature(graph("y = Neg(x)"))
    found = check_batchable(None, signature, Batching(), {})
    assert (found.kind, found.output, found.harmless) == ("trial", "y", False)
    scalar = msgspec.structs.replace(signature.outputs[0], shape=())
    with pytest.raises(LoadError, match="first axis"):
        check_batchable(None, msgspec.structs.replace(signature, outputs=(scalar,)), Batching(), {})
