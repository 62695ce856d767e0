"""Inputs, outputs and model files as users really have them, from `load` to the answer."""

import io
import os
import tempfile
import zipfile

import anyio
import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import opstage
from tests.ops.compiled import adding
from tests.support import NEG, X, model_of

pytestmark = pytest.mark.trio_only

PAIR = model_of("""g (float[n, 2] pixels, int64[n] labels) => (float[n, 2] a, int64[n] b) {
  a = Neg(pixels)  b = Neg(labels) }""")
PIXELS = np.arange(6, dtype=np.float32).reshape(3, 2)
LABELS = np.arange(3)


def identity(type):
    return model_of(f"g ({type} x) => ({type} y) {{ y = Identity(x) }}")


async def run(model, inputs, **options):
    async with opstage.open_runtime() as runtime:
        return await (await runtime.load(model, **options)).run(inputs)


class Foreign:
    """A tensor of another library, which offers nothing but DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


async def test_untidy_values_give_the_answer_of_a_clean_array():
    unaligned = np.frombuffer(b"\0" + PIXELS.tobytes(), np.float32, offset=1).reshape(3, 2)
    untidy = [
        PIXELS.tolist(),
        PIXELS.astype(int).tolist(),
        np.repeat(PIXELS, 2, axis=1)[:, ::2],
        PIXELS[::-1].copy()[::-1],
        np.asfortranarray(PIXELS),
        np.frombuffer(PIXELS.tobytes(), np.float32).reshape(3, 2),
        PIXELS.astype(">f4"),
        unaligned,
        Foreign(PIXELS),
    ]
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(PAIR)
        for pixels in untidy:
            outputs = await model.run({"pixels": pixels, "labels": LABELS})
            np.testing.assert_array_equal(outputs["a"], -PIXELS, strict=True)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"pixels": PIXELS.astype(float)}, r"'pixels' wants float32\[n, 2\], got float64"),
        ({"labels": [1.9, 2.9]}, r"'labels' wants int64\[n\], got 1\.9"),
        ({"labels": ...}, r"'labels' is missing.*pixels: float32\[n, 2\], labels: int64\[n\]"),
        ({"labels": ..., "lables": LABELS}, r"'lables' \(did you mean 'labels'\?\).*pixels: f"),
        ({"extra": LABELS}, "no input 'extra'"),
        ({"pixels": X}, r"rank 1 and not 2.*pixels: float32\[n, 2\]"),
        ({"pixels": PIXELS.T.copy()}, r"axis 1 is 3 and not 2.*pixels: float32\[n, 2\]"),
        ({"pixels": np.ma.masked_array(PIXELS, PIXELS > 1)}, "masked"),
    ],
)
async def test_inputs_that_do_not_fit_are_refused_and_the_model_carries_on(changes, words):
    good = {"pixels": PIXELS, "labels": LABELS}
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(PAIR)
        with pytest.raises(opstage.InvalidInputError, match=words):
            await model.run({k: v for k, v in (good | changes).items() if v is not ...})
        assert (await model.run(good))["b"].tolist() == [0, -1, -2]


async def test_inputs_may_disagree_on_a_dimension_unless_it_is_batched_or_fixed():
    inputs = {"pixels": PIXELS, "labels": LABELS[:2]}
    assert (await run(PAIR, inputs))["b"].tolist() == [0, -1]
    for options in {"batching": opstage.Batching(4)}, {"static_shapes": {"pixels": (3, 2)}}:
        with pytest.raises(opstage.InvalidInputError) as caught:
            await run(PAIR, inputs, **options)
        assert all(name in str(caught.value) for name in inputs)


async def test_strings_of_every_kind_come_back_exactly():
    texts = ["", "crème brûlée", "日本語 🙂", "a\0b", " padded "]
    kinds = [texts, np.array([text.encode() for text in texts], "S")]
    kinds += [np.array(texts, dtype) for dtype in (object, "U", np.dtypes.StringDType())]
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(identity("string[]"))
        for x in kinds:
            assert (await model.run({"x": x}))["y"].tolist() == texts
        assert (await model.run({"x": "alone"}))["y"].tolist() == "alone"
        assert (await model.run({"x": np.empty((0, 2), object)}))["y"].shape == (0, 2)
        for x in (["a", None], np.array(["a", None], object)):
            with pytest.raises(opstage.InvalidInputError, match="got None"):
                await model.run({"x": x})


@pytest.mark.parametrize(
    ("type", "x"),
    [
        ("float16[n]", np.arange(1 << 16).astype(np.uint16).view(np.float16)),
        ("bfloat16[n]", np.arange(1 << 16).astype(np.uint16).view(ml_dtypes.bfloat16)),
        ("bool[n]", np.array([True, False])),
        ("double", np.array(-0.0)),
        ("int64", np.int64(2**63 - 1)),
        ("float[n, 3]", np.empty((0, 3), np.float32)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_unusual_tensors_come_back_bit_for_bit(type, x):
    y = (await run(identity(type), {"x": x}))["y"]
    assert (y.dtype, y.shape, y.tobytes()) == (x.dtype, x.shape, x.tobytes())


async def test_an_input_with_a_default_may_be_given_or_left_out():
    graph = "g (float[n] x, float[1] bias = {10}) => (float[n] y) { y = Add(x, bias) }"
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(model_of(graph))
        for extra, bias in ({}, 10), ({"bias": X[1:2]}, 1), ({}, 10):
            assert (await model.run({"x": X, **extra}))["y"].tolist() == (X + bias).tolist()


@pytest.mark.parametrize(
    ("key", "labels", "keys"),
    [("string", 'strings = ["no", "sí"]', ["no", "sí"]), ("int64", "int64s = [3, 7]", [3, 7])],
)
async def test_a_sequence_value_of_maps_is_a_list_of_dicts(key, labels, keys):
    graph = f"""g (float[n, 2] x) => (seq(map({key}, float)) y) {{
      y = ai.onnx.ml.ZipMap<classlabels_{labels}>(x) }}"""
    y = (await run(model_of(graph), {"x": PIXELS}))["y"]
    assert y == [dict(zip(keys, row, strict=True)) for row in PIXELS.tolist()]


async def test_sequence_values_and_maps_go_in():
    graph = """g (seq(float[n]) rows, map(string, float) features)
      => (seq(float[n]) y, float[1, 2] z) {
      y = Identity(rows)
      z = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(features) }"""
    outputs = await run(model_of(graph), {"rows": [X, [5]], "features": {"b": 2}})
    assert [row.tolist() for row in outputs["y"]] == [X.tolist(), [5]]
    assert not np.shares_memory(outputs["y"][0], X)
    assert outputs["z"].tolist() == [[0, 2]]


@pytest.mark.parametrize(
    "graph",
    [
        "g (float[n] x) => (float[n] x) {}",
        "g (float[n] x) => (float[n] y) { y = Identity(x) }",
        "g (float[n] x) => (float[4] y) <float[4] y = {0, 1, 2, 3}> {}",
        "g (float[n] x) => (float[4] y) { y = Constant<value_floats = [0.0, 1.0, 2.0, 3.0]>() }",
    ],
)
async def test_an_output_is_the_callers_own_array(graph):
    x = X.copy()
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(model_of(graph))
        for _ in range(2):
            (y,) = (await model.run({"x": x})).values()
            assert y.tolist() == x.tolist() == X.tolist()
            y += 1


def checkpoint():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("model/data.pkl", b"\x80\x02}q\x00.")
    return file.getvalue()


@pytest.mark.parametrize(
    ("words", "content"),
    {
        "is empty": b"",
        "truncated": PAIR[: len(PAIR) // 2],
        "not UTF-8": PAIR.replace(b"pixels", b"pix\xe9ls"),
        "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
        "PyTorch": checkpoint(),
    }.items(),
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_file_that_is_no_model_says_what_it_is(tmp_path, words, content):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(opstage.LoadError, match=rf"m\.onnx.*{words}"):
        await run(tmp_path / "m.onnx", {})


async def test_a_model_in_the_ort_format_loads(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path := tmp_path / "neg.ort")
    options.log_severity_level = 3
    onnxruntime.InferenceSession(NEG, options)
    for source in (path, path.read_bytes()):
        assert (await run(source, {"x": X}))["y"].tolist() == (-X).tolist()
    with pytest.raises(opstage.LoadError, match="truncated"):
        await run(path.read_bytes()[:200], {"x": X})


async def test_a_model_that_an_optimisation_breaks_loads_with_it_off():
    # Once `axes` is folded, the branch that is never taken fails its shape inference.
    graph = """g (bool c, float[2] x) => (float[] y) <int64[1] at = {5}> {
      y = If(c) <then_branch = a () => (float[] p) { p = Identity(x) },
                 else_branch = b () => (float[] q) { axes = Abs(at)  q = Squeeze(x, axes) }> }"""
    inputs = {"c": True, "x": [1, 2]}
    with pytest.raises(opstage.LoadError, match="Squeeze"):
        await run(model_of(graph), inputs)
    session = opstage.SessionOptions(optimization="none")
    assert (await run(model_of(graph), inputs, session=session))["y"].tolist() == [1, 2]


async def test_external_data_is_found_from_elsewhere_and_through_links(tmp_path, monkeypatch):
    weights = np.arange(4096, dtype=np.float32)
    proto = onnx.load_model_from_string(
        model_of("g (float[1] x) => (float[n] y) { y = Add(x, w) }")
    )
    proto.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    for name in ("blobs", "snapshot", "elsewhere"):
        (tmp_path / name).mkdir()
    onnx.save(proto, tmp_path / "blobs/m.onnx", save_as_external_data=True, location="m.data")
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert (await run("../blobs/m.onnx", {"x": [1]}))["y"].tolist() == (weights + 1).tolist()
    for number, name in enumerate(("m.onnx", "m.data")):
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / str(number))
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{number}")
    assert (await run("../snapshot/m.onnx", {"x": [1]}))["y"].tolist() == (weights + 1).tolist()


@pytest.mark.parametrize("external", [True, False], ids=["external", "inline"])
@pytest.mark.parametrize("columns", [8, 4096], ids=["small", "shared by two sessions"])
async def test_a_loaded_model_does_not_depend_on_its_files(
    external, columns, tmp_path, monkeypatch
):
    weights = np.arange(600 * columns, dtype=np.float32).reshape(600, -1) % 7
    graph = f"""g (float[1, 600] x) => (float[1, {columns}] y) {{
      a = MatMul(x, w)  b = Gather(w, first)  c = Add(a, b)  y = demo.Scale(c) }}"""
    proto = onnx.load_model_from_string(model_of(graph))
    for name, value in ("w", weights), ("first", np.array(0)):
        proto.graph.initializer.append(numpy_helper.from_array(value, name))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=external, location="m.data")
    files, library = list(tmp_path.iterdir()), adding(1)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    async def ask():
        y = (await model.run({"x": np.ones((1, 600), np.float32)}))["y"]
        np.testing.assert_array_equal(y[0], weights.sum(0) + weights[0] + 1)

    def overwrite(path):
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))

    async with opstage.open_runtime(threads=2) as runtime:
        model = await runtime.load(tmp_path / "m.onnx", ops=[library])
        for spoil in (overwrite, lambda path: os.truncate(path, 0), os.remove):
            for path in files:
                spoil(path)
            async with anyio.create_task_group() as group:
                for _ in range(4):
                    group.start_soon(ask)
        await model.unload()
        assert not list(tmp_path.iterdir()), "the copy for a swap outlasts the model"
