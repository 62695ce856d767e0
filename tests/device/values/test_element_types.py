"""Every element type keeps its name and its values, on its way into a model and out of it."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import opstage
from opstage.loader.ops.signature import OP_TYPES
from opstage.values import DTYPES, TYPE_CODES
from tests.ops.compiled import ops
from tests.support import model_of, one_op

pytestmark = pytest.mark.trio_only

PLACES = pytest.mark.parametrize("isolate", [False, True], ids=["in process", "isolated"])


def model(nodes, inputs, outputs, weights=()):
    ends = (
        [helper.make_tensor_value_info(name, code, ["n"]) for name, code in side.items()]
        for side in (inputs, outputs)
    )
    opsets = [helper.make_opsetid("", 25), helper.make_opsetid("demo", 1)]
    graph = helper.make_graph(nodes, "g", *ends, weights)
    return helper.make_model(graph, ir_version=12, opset_imports=opsets).SerializeToString()


def cast(source, target, code):
    return helper.make_node("Cast", [source], [target], to=code)


def installed_types():
    """Those that this ONNX Runtime has tensors of: never complex, and float8_e8m0fnu if recent."""
    found = {}
    for name, code in TYPE_CODES.items():
        try:
            onnxruntime.InferenceSession(model([], {"x": code}, {"x": code}))
        except Exception:
            assert name in ("complex64", "complex128", "float8_e8m0fnu")
        else:
            found[name] = code
    return found


TYPES = installed_types()


def sample(name, size):
    """Values that this type holds exactly, and that would change if read as another."""
    if name == "string":
        return np.resize(np.array(["1", "2", "0.5"], object), size)
    if "int" in name:
        values = [0, 1, 2, 3, 1] if name.startswith("u") else [-2, -1, 0, 1, 1]
    else:
        values = [0, 1, 1] if name == "bool" else [1, 2, 4, 0.5, 2]
    return np.resize(values, size).astype(DTYPES[name])


def same(got, wanted):
    return got.dtype == wanted.dtype and got.tolist() == wanted.tolist()


def test_the_numbers_are_those_of_onnx():
    for name, code in TYPE_CODES.items():
        assert helper.tensor_dtype_to_np_dtype(code).name == DTYPES[name].name


@PLACES
async def test_each_type_is_read_and_written_as_itself(isolate):
    # A round trip would hide two types that were swapped, so ONNX Runtime converts each.
    types = {name: code for name, code in TYPES.items() if name != "float4_e2m1fn"}  # No Cast.
    wide = dict.fromkeys(types, TensorProto.FLOAT)
    graph = model(
        [cast(f"x {name}", f"from {name}", TensorProto.FLOAT) for name in types]
        + [cast(f"wide {name}", f"to {name}", code) for name, code in types.items()],
        {f"x {n}": c for n, c in types.items()} | {f"wide {n}": c for n, c in wide.items()},
        {f"from {n}": c for n, c in wide.items()} | {f"to {n}": c for n, c in types.items()},
    )
    async with opstage.open_runtime() as runtime:
        loaded = await runtime.load(graph, isolate=isolate)
        assert [info.element for info in loaded.outputs[len(types) :]] == list(types)
        for size in 0, 1, 7, 70_001:
            given = {name: sample(name, size) for name in types}
            outputs = await loaded.run(
                {f"x {name}": x for name, x in given.items()}
                | {f"wide {name}": x.astype(np.float32) for name, x in given.items()}
            )
            for name, x in given.items():
                assert same(outputs[f"from {name}"], x.astype(np.float32)), name
                assert same(outputs[f"to {name}"], x), name


@PLACES
async def test_each_type_passes_straight_through_and_comes_out_of_a_weight(isolate):
    weights = {f"w {name}": sample(name, 20_001) for name in TYPES}
    inputs = {f"x {name}": sample(name, 7) for name in TYPES}
    declared = {f"x {name}": code for name, code in TYPES.items()}
    outputs = declared | {f"w {name}": code for name, code in TYPES.items()}
    graph = model(
        [], declared, outputs, [numpy_helper.from_array(w, n) for n, w in weights.items()]
    )
    assert len(graph) > 1 << 20, "its weights would stay in the graph"
    async with opstage.open_runtime() as runtime:
        got = await (await runtime.load(graph, isolate=isolate)).run(inputs)
    assert [name for name, x in (inputs | weights).items() if not same(got[name], x)] == []


async def test_each_type_of_a_byte_or_more_is_written_into_the_callers_array():
    names = [name for name in TYPES if name.startswith(("float8", "bfloat"))]
    async with opstage.open_runtime() as runtime:
        for name in names:
            graph = model([cast("x", "y", TYPES[name])], {"x": 1}, {"y": TYPES[name]})
            x, y = sample(name, 7), np.ones(7, DTYPES[name])
            await (await runtime.load(graph)).run({"x": x.astype(np.float32)}, into={"y": y})
            assert same(y, x), name


@PLACES
async def test_each_type_that_ops_take_crosses_one(isolate):
    types = {name: code for name, code in OP_TYPES.items() if name != "string"}
    graph = model(
        [helper.make_node("Copy", [f"x {n}"], [f"y {n}"], domain="demo") for n in types],
        {f"x {name}": code for name, code in types.items()},
        {f"y {name}": code for name, code in types.items()},
    )
    async with opstage.open_runtime() as runtime:
        loaded = await runtime.load(graph, ops=[ops()], isolate=isolate)
        got = await loaded.run({f"x {name}": sample(name, 7) for name in types})
    assert [name for name in types if not same(got[f"y {name}"], sample(name, 7))] == []


@pytest.mark.parametrize("name", [name for name in TYPES if name not in OP_TYPES])
async def test_any_other_type_is_refused_for_an_op(name):
    with pytest.raises(ValueError, match=f"'{name}' is not a type that an op can use"):
        one_op("Copy", f"{name} -> {name}")
    copy = helper.make_node("Copy", ["x"], ["y"], domain="demo")
    async with opstage.open_runtime() as runtime:
        with pytest.raises(opstage.LoadError, match="demo::Copy is declared as"):
            await runtime.load(model([copy], {"x": TYPES[name]}, {"y": TYPES[name]}), ops=[ops()])


@PLACES
async def test_a_session_describes_its_values_as_onnx_runtime_does(isolate, tmp_path):
    graph = model_of("""g (optional(float[n, 2]) a, optional(seq(int64[m])) b, seq(float) c,
                           map(string, float) d, float[1] e = {1})
      => (optional(float[n, 2]) p, optional(seq(int64[m])) q, seq(float) r, float[1] s) {
      p = Identity(a)  q = Identity(b)  r = Identity(c)  s = Neg(e) }""")
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "m.ort"), 3
    default = model_of("g (float[n] x, float[1] e = {1}) => (float[n] y) { y = Add(x, e) }")
    onnxruntime.InferenceSession(default, options)  # That format has no optional types.

    def described(session):
        sides = session.get_inputs(), session.get_overridable_initializers(), session.get_outputs()
        return [[(value.name, value.type, value.shape) for value in side] for side in sides]

    async with opstage.open_runtime() as runtime:
        for source in graph, str(tmp_path / "m.ort"), model([], TYPES, TYPES):
            ours = (await runtime.load(source, isolate=isolate)).as_session()
            assert described(ours) == described(onnxruntime.InferenceSession(source))
