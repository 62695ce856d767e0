"""`opstage inspect`"""

import hashlib
import json
import subprocess

import numpy as np
import onnx
import pytest

import opstage
from opstage import cli
from tests.loader.graphs import parse
from tests.loader.making import FROZEN_PACKAGE, TABLE
from tests.ops.compiled import ort_library
from tests.support import model_of

pytestmark = pytest.mark.trio_only


@pytest.fixture
def inspect(capfd):
    """Gives the JSON and the table, or the error."""

    def both(path):
        if cli.invoke(["inspect", str(path), "--json"]):
            return capfd.readouterr().err
        facts = json.loads(capfd.readouterr().out)
        assert cli.invoke(["inspect", str(path)]) == 0
        return facts, capfd.readouterr().out

    return both


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def test_a_model_shows_its_signature_ops_and_data(tmp_path, inspect):
    weights = np.ones(1024, np.float32)
    model = parse("g (float[n, 1024] x) => (float[n, 1024] y) { y = Add(x, w) }", w=weights)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="w.data")
    facts, table = inspect(tmp_path / "m.onnx")
    assert (facts["kind"], facts["file"]["sha256"]) == ("model", sha256(tmp_path / "m.onnx"))
    assert [(v["name"], v["dtype"], v["shape"]) for v in facts["model"]["inputs"]] == [
        ("x", "float32", ["n", 1024])
    ]
    assert facts["model"]["ops"] == [{"domain": "", "name": "Add"}]
    for words in ("float32[n, 1024]", "Add", sha256(tmp_path / "w.data")):
        assert words in table


def test_a_library_is_read_from_its_notes_and_never_run(tmp_path, monkeypatch, inspect):
    monkeypatch.setenv("TABLE_LOG", str(tmp_path / "log"))
    library = tmp_path / "stripped"
    subprocess.run(["strip", opstage.build_ops(TABLE), "-o", library], check=True)
    facts, table = inspect(library)
    (found,) = facts["libraries"]
    assert (facts["kind"], found["digest"]) == ("library", sha256(library))
    op = {"abi": 2, "domain": "demo", "name": "Table", "signature": "float32 -> float32"}
    assert (found["ops"], found["unknown_ops"]) == ([op], None)
    assert "demo::Table  float32 -> float32" in table
    assert not (tmp_path / "log").exists()


def test_a_library_for_another_architecture_can_be_read(tmp_path, inspect):
    data = bytearray(opstage.build_ops(TABLE).read_bytes())
    data[18] = 22
    (tmp_path / "a.so").write_bytes(data)
    (found,) = inspect(tmp_path / "a.so")[0]["libraries"]
    assert (found["machine"], found["ops"][0]["name"]) == ("s390x", "Table")


def test_the_ops_of_an_onnx_runtime_library_are_unknown(inspect):
    facts, table = inspect(ort_library())
    assert "ONNX Runtime" in facts["libraries"][0]["unknown_ops"]
    assert "unknown: it is an ONNX Runtime op library" in table


def test_a_package_shows_all_it_holds_without_trust(inspect):
    facts, table = inspect(FROZEN_PACKAGE)
    (library,), (state,) = facts["libraries"], facts["states"]
    assert (facts["kind"], facts["format"], library["name"]) == ("package", 1, "libshift.so")
    assert (state["node"], state["name"], state["size"]) == ("0", "Shift", 4)
    assert {"domain": "demo", "name": "Shift"} in facts["model"]["ops"]
    for words in (library["digest"], state["sha256"], sha256(FROZEN_PACKAGE), "w.data"):
        assert words in table


def test_a_files_text_cannot_drive_the_terminal(tmp_path, inspect):
    model = onnx.load_from_string(model_of("g (float[n] x) => (float[n] y) { y = Neg(x) }"))
    model.graph.input[0].name = "\x1b[2J[bold]\nx"
    model.metadata_props.add(key="note", value="MARK")
    (tmp_path / "m").write_bytes(model.SerializeToString().replace(b"MARK", b"\xff\xfe\x9b\x07"))
    facts, table = inspect(tmp_path / "m")
    assert facts["model"]["inputs"][0]["name"] == "\x1b[2J[bold]\nx"
    assert r"\x1b[2J[bold]\nx" in table
    assert table.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.onnx", b"", "is empty"),
        ("a.so", b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        ("a.so", b"\x7fELF\2\1", "truncated"),
        ("a.opstage", FROZEN_PACKAGE.read_bytes()[:-1], "truncated"),
        ("a.txt", b"notes", "not an ONNX model"),
        ("a.cpp", b"int x;", "opstage build"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_other_file_is_explained(tmp_path, inspect, name, content, words):
    assert "missing" in inspect(tmp_path / name)
    (tmp_path / name).write_bytes(content)
    assert words in inspect(tmp_path / name)
