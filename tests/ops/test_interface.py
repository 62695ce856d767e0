"""The op interface, as a compiled op sees it and a caller gets its answers."""

import shutil
import subprocess

import anyio
import ml_dtypes
import numpy as np
import onnx
import pytest

import opstage
from opstage.loader.libraries.bundle import read_bundle
from opstage.loader.ops.signature import OP_TYPES
from opstage.values import DTYPES
from tests.ops.compiled import HERE, ops
from tests.support import X, model_of, one_op, scale_library

pytestmark = pytest.mark.trio_only

NUMERIC = [name for name in OP_TYPES if name != "string"]
READ = "-> float64, string"


async def run(model, **inputs):
    async with opstage.open_runtime() as runtime:
        return await (await runtime.load(model, ops=[ops()])).run(inputs)


async def test_attributes_of_every_kind_arrive():
    tables = [np.array([[7], [8]], np.int32), np.array(9, np.int32)]
    attrs = {"real": 0.5, "small": -128, "flag": True, "ints": [1, 2], "reals": [0.25]}
    model = one_op("ReadAttributes", READ, **attrs, tables=tables, text="é\0!", texts=["a", ""])
    outputs = await run(model)
    assert outputs["y0"].tolist() == [0.5, -128, 1, 1, 2, 0.25, 7, 8, 9]
    assert outputs["y1"].tolist() == ["a", "", "é\0!"]


async def test_attributes_have_defaults_and_lists_may_be_empty_and_integers_serve_as_floats():
    outputs = await run(one_op("ReadAttributes", READ, real=2, reals=[], texts=[], tables=[]))
    assert outputs["y0"].tolist() == [2, -1, 0]
    assert outputs["y1"].tolist() == ["default"]


async def test_a_tensor_attribute_lasts_as_long_as_the_op():
    table = np.arange(60_000.0).reshape(3, -1)
    np.testing.assert_array_equal(
        (await run(one_op("Table", "-> float64", table=table)))["y"], table
    )


@pytest.mark.parametrize(
    ("attrs", "words"),
    [
        ({}, "'real' is required"),
        ({"real": "1"}, "'real' is string, and the op asked for float64"),
        ({"real": [1.0]}, "'real' is a list"),
        ({"real": 1, "small": 128}, "'small' is out of range for int8"),
        ({"real": 1, "small": 1.5}, "'small' is float32, and the op asked for int8"),
        ({"real": 1, "flag": 2}, "'flag' is out of range for bool"),
        ({"real": 1, "ints": 1}, "'ints' is no list"),
        ({"real": 1, "tables": [X]}, "'tables' is float32, and the op asked for int32"),
    ],
)
async def test_an_attribute_that_does_not_fit_fails_the_load(attrs, words):
    with pytest.raises(opstage.LoadError, match=f"demo::ReadAttributes.*attribute {words}"):
        await run(one_op("ReadAttributes", READ, **attrs))


@pytest.mark.parametrize("name", NUMERIC)
async def test_a_generic_op_takes_every_numeric_type(name):
    x = np.array([[0, 1, 2], [3, 4, 6]]).astype(DTYPES[name])
    y = (await run(one_op("Copy", f"{name} -> {name}"), x=x))["y"]
    assert (y.dtype, y.shape, y.tobytes()) == (x.dtype, x.shape, x.tobytes())
    if not name.startswith("float8"):
        y = (await run(one_op("Sum", f"{name}, {name}, {name} -> {name}"), x0=x, x1=x, x2=x))["y"]
        assert y.tobytes() == (x + x + x).tobytes()


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (1,) * 12])
async def test_scalars_and_empty_tensors_keep_their_shape(shape):
    x = np.ones(shape, np.float32)
    np.testing.assert_array_equal((await run(one_op("Copy"), x=x))["y"], x, strict=True)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
async def test_the_half_types_convert_as_numpy_does(dtype):
    name, every = np.dtype(dtype).name, np.arange(1 << 16).astype(np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        ties = (wide[:-1].astype(np.float64) / 2 + wide[1:] / np.float64(2)).astype(np.float32)
        near = [np.nextafter(ties, np.float32(way)) for way in (-np.inf, np.inf)]
        x = np.concatenate([wide, ties, *near, np.float32([65519.9, 65520, 3.4e38, 1e-40])])
        expected = x.astype(dtype).astype(np.float32)
        widened = (await run(one_op(f"From_{name}", f"{name} -> float32"), x=every))["y"]
        narrowed = (await run(one_op(f"To_{name}", f"float32 -> {name}"), x=x))["y"]
        np.testing.assert_array_equal(widened, wide)
        np.testing.assert_array_equal(narrowed.astype(np.float32), expected)


async def test_strings_go_in_and_out():
    x = np.array([["", "é"], ["a\0b", "long " * 50]], object)
    assert (await run(one_op("Twice", "string -> string"), x=x))["y"].tolist() == (x + x).tolist()


async def test_two_nodes_of_one_generic_op_bind_different_types():
    graph = """g (float[n] a, int32[n] b) => (float[n] x, int32[n] y) {
      x = demo.Sum(a, a)  y = demo.Sum(b) }"""
    outputs = await run(model_of(graph), a=[0.5], b=[3])
    assert (outputs["x"].tolist(), outputs["y"].tolist()) == ([1], [3])


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ("p, q = demo.Slots(a)", {"p": [1, 0], "q": [1, 1]}),
        ("p, q = demo.Slots(a, b)", {"p": [1, 2, 0], "q": [1, 2, 1]}),
        ('"", p, q = demo.Slots(a, "", b)', {"p": [1, -1, 2, 1], "q": [1, -1, 2, 2]}),
    ],
)
async def test_optional_and_variadic_slots_keep_their_positions(node, expected):
    graph = f"g (float a, float b) => (double[i] p, double[j] q) {{ {node} }}"
    outputs = await run(model_of(graph), a=1, b=2)
    assert {name: value.tolist() for name, value in outputs.items()} == expected


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (one_op("Shift", "int64 -> float32", step=1.0), "demo::Shift.*float32 -> float32"),
        (one_op("Shift", "float32, float32 -> float32", step=1.0), "has 2 inputs"),
        (one_op("Sum", "float32, int64 -> float32"), r"demo::Sum.*T\.\.\. -> T"),
    ],
    ids=["type", "count", "binding"],
)
async def test_a_node_that_does_not_fit_the_signature_fails_the_load(model, words):
    with pytest.raises(opstage.LoadError, match=words):
        await run(model)


@pytest.mark.parametrize(
    ("name", "signature", "words"),
    [
        ("WrongInput", "int64 -> float32", "input 0 is int64, and the op asked for float32"),
        ("WrongOutput", "float32 -> float64", "output 0 is float64, and the op asked for float32"),
    ],
)
async def test_asking_for_the_wrong_type_names_both(name, signature, words):
    with pytest.raises(opstage.RunError, match=words):
        await run(one_op(name, signature), x=[1])


async def test_inferred_shapes_keep_their_names():
    graph = "g (float[batch, 2] x) => (float[] y) { y = demo.Spread<copies = 3>(x) }"
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(model_of(graph), ops=[ops()])
        assert model.outputs[0].shape == ("batch", 2, 3)
        assert (await model.run({"x": [[1, 2]]}))["y"].tolist() == [[[1, 1, 1], [2, 2, 2]]]


@pytest.mark.parametrize("node", ["Spread<copies = 3>", "Copy"])
@pytest.mark.parametrize(
    ("declared", "shape"), [("[2, 5]", (2, 5)), ("[n, 5]", (2, 5)), ("[]", (2, 5)), ("", ())]
)
async def test_a_later_shape_node_gets_the_real_shape(node, declared, shape):
    graph = f"g (float{declared} x) => (int64[r] s) {{ y = demo.{node}(x)  s = Shape(y) }}"
    outputs = await run(model_of(graph), x=np.zeros(shape, np.float32))
    assert outputs["s"].tolist() == [*shape, *([] if node == "Copy" else [3])]


async def test_an_error_in_shape_inference_fails_the_load():
    with pytest.raises(opstage.LoadError, match="these shapes will not do"):
        await run(one_op("Spread", copies=1, refuse=1))


async def test_each_node_has_one_instance_which_is_prepared_once_and_destroyed():
    two = "g (float[n] x) => (double[3] a, double[3] b) { a = demo.Life(x)  b = demo.Life(x) }"
    async with opstage.open_runtime(threads=2) as runtime:
        pair = await runtime.load(model_of(two), ops=[ops()])
        for calls in (1, 2):
            assert [y.tolist() for y in (await pair.run({"x": X})).values()] == [[1, calls, 2]] * 2
        single = await runtime.load(one_op("Life", "float32 -> float64"), ops=[ops()])
        with pytest.raises(opstage.LoadError, match=r"demo::Life.*the table is missing"):
            await runtime.load(one_op("Life", "float32 -> float64", refuse=1), ops=[ops()])
        await pair.unload()
        assert (await single.run({"x": X}))["y"].tolist() == [1, 1, 1]


async def test_workspaces_are_separate_and_aligned_and_persistent_memory_lasts():
    async with opstage.open_runtime(threads=2) as runtime:
        model = await runtime.load(one_op("Memory", "float32 -> float64"), ops=[ops()])
        for size, total in ((10_000, 10_000), (0, 10_000), (3, 10_003)):
            y = (await model.run({"x": np.ones(size, np.float32)}))["y"]
            assert y.tolist() == [size, total, 0]


async def test_ops_run_inside_if_and_loop():
    graph = """g (bool c, int64 n, float[k] x) => (float[k] y) {
      y = Loop(n, "", x) <body = body (int64 i, bool go, float[k] v) => (bool on, float[k] w) {
        on = Identity(go)
        w = If(c) <then_branch = a () => (float[k] p) { p = demo.Shift<step = 1.0>(v) },
                   else_branch = b () => (float[k] q) { q = demo.Sum(v, v) }>
      }> }"""
    assert (await run(model_of(graph), c=True, n=3, x=X))["y"].tolist() == (X + 3).tolist()
    assert (await run(model_of(graph), c=False, n=3, x=X))["y"].tolist() == (X * 8).tolist()


async def test_an_op_matches_every_opset_version_of_its_domain():
    proto = onnx.load_model_from_string(one_op("Shift", step=1.0))
    (opset,) = (opset for opset in proto.opset_import if opset.domain == "demo")
    opset.version = 5000
    assert (await run(proto.SerializeToString(), x=[1]))["y"].tolist() == [2]


async def test_a_plain_c_op_runs_and_reports_its_errors():
    assert (await run(one_op("Shift", step=0.5), x=[1]))["y"].tolist() == [1.5]
    with pytest.raises(opstage.RunError, match="nothing to shift"):
        await run(one_op("Shift", step=0.5), x=[])
    with pytest.raises(opstage.LoadError, match="step must be a float"):
        await run(one_op("Shift"))


@pytest.mark.parametrize(("name", "patience", "most"), [("Alone", 5, 1), ("Together", 20_000, 2)])
async def test_an_op_is_entered_twice_at_once_only_if_it_says_that_is_safe(name, patience, most):
    seen = []

    async def call():
        seen.append(int((await model.run({"x": [patience]}))["y"]))

    async with opstage.open_runtime(threads=4) as runtime:
        model = await runtime.load(one_op(name, "float32 -> int64"), ops=[ops()])
        async with anyio.create_task_group() as group:
            for _ in range(12):
                group.start_soon(call)
    assert seen == [most] * 12


FAULTS = [
    "no good: é",
    "not a std::exception",
    "output 0",
    "the node has no input 1",
    "the node has no output 1",
    "-1|negative",
    "more axes than a tensor of rank 1",
    "no memory holds",
    "refused in work",
    "refused in work",
    "stream",
    "input 0 is int64",
    "input 0 is int64",
    "no code for int64",
    "output 0",
]


@pytest.mark.parametrize(("way", "words"), list(enumerate(FAULTS, 1)))
async def test_a_failure_names_the_op_and_node_and_the_next_request_succeeds(way, words):
    graph = "g (int64[1] x) => (int64[] y) { [picky] y = demo.Fault(x) }"
    async with opstage.open_runtime(threads=2) as runtime:
        model = await runtime.load(model_of(graph), ops=[ops()])
        with pytest.raises(opstage.RunError, match=f"demo::Fault.*picky.*({words})"):
            await model.run({"x": [way]})
        assert (await model.run({"x": [0]}))["y"] == 0


async def test_launched_work_ends_before_a_failed_call_unwinds_the_ops_variables():
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(one_op("Unwind", "float32 -> bool"), ops=[ops()])
        with pytest.raises(opstage.RunError):
            await model.run({"x": X})
        assert (await model.run({"x": X}))["y"]


def test_the_notes_list_every_op_of_every_source_file():
    notes = {
        (n.abi, n.domain, n.name, n.signature) for n in read_bundle(opstage.Library(ops())).notes()
    }
    assert {(2, "demo", "Shift", "float32 -> float32"), (2, "demo", "Sum", "T... -> T")} < notes
    assert len(notes) == 1 + (HERE / "ops.cpp").read_text().count("OPSTAGE_OP(")


async def test_ops_survive_a_stripped_build_that_hides_and_drops_all_that_it_can():
    flags = "-fvisibility=hidden -flto -ffunction-sections -fdata-sections -Wl,--gc-sections -s"
    library = opstage.build_ops(HERE / "ops.c", [*flags.split(), "-Wl,--no-undefined"])
    assert [note.name for note in read_bundle(opstage.Library(library)).notes()] == ["Shift"]
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(one_op("Shift", step=1.0), ops=[library])
        assert (await model.run({"x": [1]}))["y"].tolist() == [2]


@pytest.mark.skipif(not shutil.which("nm"), reason="needs nm")
def test_the_wrapper_needs_nothing_of_ours_and_has_no_unique_symbol():
    table = subprocess.check_output(["nm", "-D", scale_library()], text=True)
    symbols = [line.split()[-2:] for line in table.splitlines()]
    assert ["W", "opstage_query"] in symbols
    assert not [s for kind, s in symbols if kind == "u" or (kind == "U" and "opstage" in s)]


async def test_complex_numbers_are_refused_with_the_reason():
    with pytest.raises(ValueError, match="ONNX Runtime has no complex tensors"):
        one_op("Copy", "complex64 -> complex64")
