import io
import os
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from opstage.errors import LoadError
from opstage.loader.files import Reader
from opstage.loader.graph.copy import ModelSource, external_files, open_graph
from opstage.loader.graph.shapes import fix_shapes, read_signature
from opstage.values import describe
from tests.loader.graphs import minilm, noise, parse, run

X = noise(2, 600, seed=1)


def linear(columns=600):
    text = "g (float[n, 600] x) => (float[n, ?] y) { m = MatMul(x, w) y = Reshape(m, shape) }"
    return parse(text, w=noise(600, columns), shape=np.array([-1, columns]))


def source_of(path):
    return ModelSource("m", str(path))


def save_external(folder, location="w.data"):
    (folder / location).parent.mkdir(parents=True, exist_ok=True)
    path = folder / "m.onnx"
    onnx.save(linear(), path, save_as_external_data=True, location=location, size_threshold=0)
    return path


def answer(source):
    with open_graph(source) as graph:
        model = graph.serialize()
        return run(bytes(model.view()) if hasattr(model, "view") else model, x=X)[0]


def refusal(source):
    with pytest.raises(LoadError) as caught, open_graph(source):
        pass
    return str(caught.value)


@pytest.fixture
def scratch(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("scratch")
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    return folder


def test_a_small_model_stays_in_memory(scratch):
    data = linear(8).SerializeToString()
    with open_graph(ModelSource("m", data)) as graph:
        assert graph.serialize() == data
        assert graph.weight_bytes == 600 * 8 * 4 + 16
        assert not list(scratch.iterdir())


def test_minilm_becomes_a_skeleton_with_the_same_answers(scratch):
    ids = np.array([[101, 7592, 2088, 102]])
    feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    with open_graph(source_of(minilm())) as graph:
        path = graph.serialize()
        assert path.stat().st_size < 500_000
        assert graph.weight_bytes == pytest.approx(os.path.getsize(minilm()), rel=0.01)
        np.testing.assert_array_equal(run(path, **feed)[0], run(minilm(), **feed)[0])
    assert not list(scratch.iterdir())


def test_constants_move_out_of_subgraphs_and_functions():
    model = parse("""
        g (float[n, 600] x, bool c) => (float[n, 600] y) {
            a = local.F(x)
            y = If(c) <
                then_branch = t () => (float[n, 600] o) { k = Constant() o = MatMul(a, k) },
                else_branch = e () => (float[n, 600] p) { p = Identity(a) }>
        }
        <domain: "local", opset_import: ["": 21]> F (p) => (q) { k = Constant() q = MatMul(p, k) }
    """)
    packed = helper.make_tensor("", TensorProto.FLOAT, (600, 600), noise(600 * 600).tolist())
    raw = numpy_helper.from_array(noise(600, 600, seed=2))
    branch = model.graph.node[1].attribute[0].g
    branch.node[0].attribute.append(helper.make_attribute("value", packed))
    model.functions[0].node[0].attribute.append(helper.make_attribute("value", raw))
    with open_graph(ModelSource("m", model.SerializeToString())) as graph:
        assert graph.proto.ByteSize() < 2000
        feed = {"x": X, "c": np.array(True)}
        np.testing.assert_array_equal(run(graph.serialize(), **feed), run(model, **feed))


def test_a_kernels_large_attribute_still_reaches_it():
    model = parse("g (int64[n] x) => (int64[n] y) { y = ai.onnx.ml.LabelEncoder(x) }")
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 4))
    keys = np.arange(100_000)
    model.graph.node[0].attribute.extend(
        helper.make_attribute(name, numpy_helper.from_array(array))
        for name, array in (("keys_tensor", keys), ("values_tensor", keys * 2))
    )
    with open_graph(ModelSource("m", model.SerializeToString())) as graph:
        assert run(graph.serialize(), x=np.array([7, 99_999]))[0].tolist() == [14, 199_998]


@pytest.mark.parametrize("columns", [8, 600])
def test_the_ort_format_is_told_by_content(tmp_path, columns):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "m.ort")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    expected = onnxruntime.InferenceSession(linear(columns).SerializeToString(), options)
    source = source_of((tmp_path / "m.ort").rename(tmp_path / "m.onnx"))
    with open_graph(source) as graph:
        assert graph.proto is None
    assert external_files(source) == {}
    np.testing.assert_allclose(answer(source), expected.run(None, {"x": X})[0], atol=1e-4)


def test_external_data_is_copied_and_then_left_alone(tmp_path, monkeypatch):
    save_external(tmp_path / "a", "sub/w.data")
    monkeypatch.chdir(tmp_path)
    source = source_of("a/m.onnx")
    assert external_files(source) == {"sub/w.data": str(tmp_path / "a/sub/w.data")}
    with open_graph(source) as graph:
        shutil.rmtree(tmp_path / "a")
        np.testing.assert_array_equal(run(graph.serialize(), x=X), run(linear(), x=X))


def test_external_data_is_found_through_links(tmp_path):
    path = save_external(tmp_path / "blobs")
    expected = run(linear(), x=X)[0]
    (tmp_path / "current.onnx").symlink_to(path)
    np.testing.assert_array_equal(answer(source_of(tmp_path / "current.onnx")), expected)

    (tmp_path / "snapshot").mkdir()
    for name, blob in (("m.onnx", "1f"), ("w.data", "2e")):
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob)
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{blob}")
    np.testing.assert_array_equal(answer(source_of(tmp_path / "snapshot/m.onnx")), expected)


def test_a_link_never_picks_between_two_different_data_files(tmp_path):
    target, link = save_external(tmp_path / "v1"), save_external(tmp_path / "v2")
    link.unlink()
    link.symlink_to(target)
    np.testing.assert_array_equal(answer(source_of(link)), run(linear(), x=X)[0])

    data = link.with_name("w.data")
    data.write_bytes(bytes(data.stat().st_size))
    message = refusal(source_of(link))
    assert "v1/w.data" in message
    assert "v2/w.data" in message


def test_bytes_need_to_be_told_where_their_data_is(tmp_path):
    data = save_external(tmp_path).read_bytes()
    assert "given as bytes" in refusal(ModelSource("m", data))
    assert "missing" in refusal(ModelSource("m", data, {}))
    source = ModelSource("m", data, {"w.data": str(tmp_path / "w.data")})
    np.testing.assert_array_equal(answer(source), run(linear(), x=X)[0])


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("location", "../w.data", "outside its folder"),
        ("location", "{folder}/w.data", "outside its folder"),
        ("location", "", "outside its folder"),
        ("location", "other.data", "'other.data' of model 'm' is missing"),
        ("offset", "-1", "bad offset"),
        ("length", "many", "bad offset or length"),
        ("length", "99999999999", "truncated"),
    ],
)
def test_bad_external_references_are_refused(tmp_path, scratch, key, value, words):
    path = save_external(tmp_path)
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[1].external_data:
        if entry.key == key:
            entry.value = value.format(folder=tmp_path)
    path.write_bytes(model.SerializeToString())
    assert words in refusal(source_of(path))
    assert not list(scratch.iterdir())


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


@pytest.mark.parametrize(("content", "words"), [(b"1234", "truncated"), (LFS, "Git LFS")])
def test_a_short_data_file_is_explained(tmp_path, content, words):
    path = save_external(tmp_path)
    (tmp_path / "w.data").write_bytes(content)
    assert words in refusal(source_of(path))


def checkpoint():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("words", "make"),
    [
        ("is empty", lambda: b""),
        ("truncated", lambda: linear(8).SerializeToString()[:-100]),
        ("truncated", lambda: linear().SerializeToString()[:1_200_000]),
        ("truncated", lambda: onnx.ModelProto(ir_version=10).SerializeToString()),
        ("Git LFS pointer", lambda: LFS),
        ("PyTorch checkpoint (zip)", checkpoint),
        ("PyTorch checkpoint", lambda: pickle.dumps({"weight": 1}, protocol=2)),
        ("safetensors", lambda: (2).to_bytes(8, "little") + b"{}"),
        ("HTML", lambda: b"\n<!DOCTYPE html><html>"),
        ("not an ONNX model", lambda: b"some notes"),
    ],
)
def test_a_wrong_file_is_named_for_what_it_is(tmp_path, words, make):
    (tmp_path / "m.onnx").write_bytes(make())
    assert words in refusal(source_of(tmp_path / "m.onnx"))
    assert words in refusal(ModelSource("m", make()))


def test_a_path_that_is_no_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "missing" in refusal(source_of(tmp_path / "m.onnx"))
    assert "directory" in refusal(source_of(tmp_path))
    assert "not a regular file" in refusal(source_of(tmp_path / "pipe"))


@pytest.mark.parametrize("size", [10, 3_000_000])
def test_a_file_that_changes_while_read_is_refused(tmp_path, monkeypatch, size):
    path, blocks = tmp_path / "m.onnx", Reader.blocks
    onnx.save(linear(), path)
    monkeypatch.setattr(Reader, "blocks", lambda *a: os.truncate(path, size) or blocks(*a))
    assert "changed while" in refusal(source_of(path))


def test_an_unwritable_temporary_folder_is_explained(scratch):
    Path(scratch).rmdir()
    assert "TMPDIR" in refusal(ModelSource("m", linear().SerializeToString()))


def test_the_signature_is_read_from_the_graph():
    model = parse(
        """g (float[n, ?, 3] x, float[2] w, int64[] any, optional(bool) o)
           => (seq(map(int64, float)) y) {}""",
        w=noise(2),
    )
    helper.set_model_props(model, {"labels": "a,b"})
    signature = read_signature(model)
    assert describe(signature.inputs) == (
        "x: float32[n, ?, 3], w?: float32[2], any: int64, o?: bool[]"
    )
    assert describe(signature.outputs) == "y: sequence(map(int64, float32[]))"
    assert signature.metadata == {"labels": "a,b"}


def pair():
    return parse("g (float[n, 4] a, float[n, m] b) => (float[n, m] y) { y = Add(a, b) }")


def test_fixing_one_input_fixes_every_use_of_its_dimensions():
    model = pair()
    fix_shapes(model, {"b": (2, 4)})
    signature = read_signature(model)
    assert {info.shape for info in signature.inputs + signature.outputs} == {(2, 4)}
    assert run(model, a=noise(2, 4), b=noise(2, 4))[0].shape == (2, 4)


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        ({"c": (1,)}, "'c', which is not an input"),
        ({"a": (1,)}, "of rank 2"),
        ({"a": (1, 5)}, "axis 1 is fixed at 4"),
        ({"a": (1, 4), "b": (2, 4)}, "'n' 1 in input 'a' and 2 in input 'b'"),
        ({"a": (1, 4)}, "leaves input 'b'"),
    ],
)
def test_static_shapes_that_do_not_fit_change_nothing(shapes, words):
    model = pair()
    with pytest.raises(LoadError, match=words):
        fix_shapes(model, shapes)
    assert model == pair()
