import hashlib
import io
import json
import os
import shutil
import stat
import zipfile
from pathlib import Path

import msgspec
import numpy as np
import onnx
import pytest

from opstage.errors import LoadError, UntrustedCodeError
from opstage.loader.files import Reader
from opstage.loader.graph.copy import ModelSource, open_graph
from opstage.loader.graph.weights import to_array
from opstage.loader.libraries.bundle import make_bundle
from opstage.loader.packages.package import (
    NodeState,
    inspect_package,
    is_package,
    open_package,
    write_package,
)
from tests.loader.graphs import parse, run
from tests.loader.libraries.samples import build, helper

FROZEN = Path(__file__).with_name("format1.opstage")
STATES = {"0": NodeState("demo", "Scale", b"\0state")}
NOTED = r"""
    __attribute__((section(".note.opstage"), aligned(4), used)) static const struct {
      int name_size, size, type;
      char name[8];
      int abi;
      char texts[20];
    } note = {8, 24, 1, "opstage", 1, "demo\0Scale\0T -> T"};
    int help(void);
    int answer(void) { return help(); }
"""


def save_model(folder):
    folder.mkdir(exist_ok=True)
    weights = np.arange(1024, dtype=np.float32)
    model = parse("g (float[1024] x) => (float[1024] y) { y = Add(x, w) }", w=weights)
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="w.data")
    return ModelSource("m.onnx", str(folder / "m.onnx"))


def assert_answers(package):
    with open_graph(package.source) as graph:
        (y,) = run(graph.serialize(), x=np.ones(1024, np.float32))
    assert y.tolist() == list(range(1, 1025))


@pytest.fixture(scope="module")
def bundle():
    files = {"libscale.so": build(NOTED, helper(1)), "libhelper.so": helper(1)}
    return make_bundle([(name, path.read_bytes()) for name, path in files.items()])


@pytest.fixture
def packed(tmp_path, bundle):
    write_package(tmp_path / "m.opstage", save_model(tmp_path / "model"), [bundle], STATES)
    shutil.rmtree(tmp_path / "model")
    return tmp_path / "m.opstage"


def rezip(path, edit=lambda manifest, files: None):
    """The package as another zip tool would write it, after an edit."""
    with zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(files.pop("manifest.json"))
    edit(manifest, files)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.mkdir("lib")
        for name, data in ({"manifest.json": json.dumps(manifest)} | files).items():
            archive.writestr(name, data)
    return buffer.getvalue()


def refusal(package, trust=True, kind=LoadError):
    with pytest.raises(kind) as caught, open_package(package, trust):
        pass
    return str(caught.value)


@pytest.mark.parametrize("form", [Path, str, Path.read_bytes, rezip])
def test_a_package_holds_everything(packed, bundle, form):
    assert is_package(form(packed))
    with open_package(form(packed), trust=True) as package:
        packed.unlink()
        assert (package.bundles, package.states) == ((bundle,), STATES)
        assert_answers(package)
    assert not os.path.exists(package.source.graph.path)


def test_format_1_always_opens():
    with inspect_package(FROZEN) as package:
        (bundle,) = package.bundles
        assert [part.name for part in bundle.parts] == ["libshift.so", "libhelper.so"]
        assert [note.name for note in bundle.notes()] == ["Shift"]
        assert package.states == {"0": NodeState("demo", "Shift", np.float32(42).tobytes())}
        with open_graph(package.source) as graph:
            assert to_array(graph.weights, graph.proto.graph.initializer[0])[-1] == 1023


def test_the_same_content_gives_the_same_bytes(tmp_path, bundle):
    plain = make_bundle([("libhelper.so", bundle.parts[1].data)])
    moved = msgspec.structs.replace(bundle, name="elsewhere/libscale.so")
    states = STATES | {"1": STATES["0"]}
    write_package(tmp_path / "1", save_model(tmp_path / "a"), [bundle, plain], states)
    states = dict(reversed(states.items()))
    write_package(tmp_path / "2", save_model(tmp_path / "b"), [plain, moved, plain], states)
    assert (tmp_path / "1").read_bytes() == (tmp_path / "2").read_bytes()
    with zipfile.ZipFile(tmp_path / "1") as archive:
        assert {info.date_time[0] for info in archive.infolist()} == {1980}
        folders = [name.split("/")[0] for name in archive.namelist()]
    assert folders == ["manifest.json", "lib", "lib", "state", "graph", "data"]


def test_other_files_are_not_packages(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.opstage", "w") as archive:
        archive.writestr("archive/data.pkl", "")
    for other in (
        tmp_path / "a.opstage",
        tmp_path,
        tmp_path / "no",
        save_model(tmp_path).graph,
        b"",
    ):
        assert not is_package(other)
    assert "without a manifest.json" in refusal(tmp_path / "a.opstage")
    assert "Git LFS" in refusal(b"version https://git-lfs.github.com/spec/v1")


def test_native_code_needs_trust(packed, bundle):
    for trust in (False, [], ["0" * 64], [bundle.parts[0].digest]):
        assert bundle.digest in refusal(packed, trust, UntrustedCodeError)
    for trust in ([bundle.digest.upper()], {part.digest for part in bundle.parts}):
        with open_package(packed, trust) as package:
            assert package.bundles == (bundle,)
    with inspect_package(packed) as package:
        assert package.manifest.libraries[0].digest == bundle.digest
    assert "list of digests" in refusal(packed, bundle.digest, TypeError)
    assert "64 hex digits" in refusal(packed, ["yes"], ValueError)


def test_a_package_without_code_needs_no_trust(tmp_path):
    write_package(tmp_path / "p", save_model(tmp_path), [], {})
    with open_package(tmp_path / "p", trust=False) as package:
        assert_answers(package)


def test_a_trusted_digest_cannot_be_claimed_for_other_code(packed, bundle):
    def swap(manifest, files):
        part = manifest["libraries"][0]["parts"][1]
        files[part["path"]] = data = helper(2).read_bytes()
        part.update(size=len(data), sha256=hashlib.sha256(data).hexdigest())

    assert "listed digest" in refusal(rezip(packed, swap), [bundle.digest])


def test_another_architecture_can_be_inspected_but_not_opened(tmp_path):
    data = bytearray(helper(1).read_bytes())
    data[18] = 183 if data[18] == 62 else 62
    write_package(tmp_path / "p", save_model(tmp_path), [make_bundle([("a.so", bytes(data))])], {})
    assert "architecture" in refusal(tmp_path / "p")
    with inspect_package(tmp_path / "p") as package:
        assert package.bundles[0].parts[0].data == data


@pytest.mark.parametrize("folder", ["lib", "state", "graph", "data"])
def test_every_part_is_verified(packed, folder):
    def alter(manifest, files):
        name = next(name for name in files if name.startswith(folder))
        files[name] = files[name][:-1] + b"\xaa"

    assert "listed SHA-256" in refusal(rezip(packed, alter))


def link():
    info = zipfile.ZipInfo("link")
    info.external_attr = (stat.S_IFLNK | 0o777) << 16
    return info


def bomb(manifest, files):
    files[manifest["graph"]["path"]] = bytes(100 << 20)
    manifest["graph"]["size"] = 100 << 20


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda m, f: m.update(format=2, graph=None), "format 2, and this opstage reads up to"),
        (lambda m, f: m.pop("graph"), "invalid manifest.json"),
        (lambda m, f: f.update({"manifest.json": "{"}), "invalid manifest.json"),
        (lambda m, f: f.pop(m["graph"]["path"]), "is missing"),
        (lambda m, f: f.update(extra=""), "does not list 'extra'"),
        (lambda m, f: f.update({"../up": ""}), "points outside"),
        (lambda m, f: f.update({"/root": ""}), "points outside"),
        (lambda m, f: f.update({link(): "target"}), "point outside"),
        (lambda m, f: m["graph"].update(path="..\\up"), "points outside"),
        (lambda m, f: m["data"].update({"../w": m["graph"]}), "points outside"),
        (lambda m, f: m["graph"].update(size=3 << 30), "bytes of graph, and the limit"),
        (lambda m, f: m["states"]["0"].update(size=5 << 30), "bytes of state, and the limit"),
        (lambda m, f: m.update(note=" " * (5 << 20)), "bytes of manifest, and the limit"),
        (lambda m, f: f.update({str(n): "" for n in range(10_000)}), "entries, and the limit"),
        (lambda m, f: f.update({f"{n:60000}": "" for n in range(80)}), "bytes of zip directory"),
        (bomb, "bytes when unpacked, and the limit"),
        (lambda m, f: m["states"]["0"].update(name="Other"), "demo::Other (node 0), which none"),
    ],
)
def test_a_bad_package_is_explained(packed, edit, words):
    assert words in refusal(rezip(packed, edit))


def test_a_damaged_package_is_still_known_for_one(packed):
    data = packed.read_bytes()
    for size in (10, 35, 50, len(data) // 2, len(data) - 1):
        assert is_package(data[:size])
        assert "truncated" in refusal(data[:size])
    assert is_package(b"X" + data[1:])
    assert "altered" in refusal(b"X" + data[1:])


def test_what_cannot_be_packed_is_refused_by_name(tmp_path, bundle):
    source, output = save_model(tmp_path), tmp_path / "p"
    in_place = msgspec.structs.replace(bundle, in_place="libscale.so")
    for arguments, words in [
        ((output, source, [bundle], {"0": NodeState("demo", "Scale", b"")}), "Scale.*no bytes"),
        ((output, source, [], STATES), "demo::Scale.*none of its libraries"),
        ((output, source, [in_place], {}), "in place"),
        ((output, ModelSource("m", b"notes"), [], {}), "not an ONNX model"),
        ((tmp_path / "w.data", source, [], {}), "would overwrite"),
        ((tmp_path, source, [], {}), "not a regular file"),
        ((tmp_path / "no/p", source, [], {}), "cannot write"),
    ]:
        with pytest.raises(LoadError, match=words):
            write_package(*arguments)
    assert sorted(os.listdir(tmp_path)) == ["m.onnx", "w.data"]


def test_a_failed_write_leaves_the_old_package(packed, monkeypatch):
    folder, before, blocks = packed.parent, packed.read_bytes(), Reader.blocks

    def changing(*arguments):
        if list(folder.glob(".opstage-*")):
            (folder / "model/w.data").write_bytes(bytes(4096))
        return blocks(*arguments)

    monkeypatch.setattr(Reader, "blocks", changing)
    with pytest.raises(LoadError, match="changed while"):
        write_package(packed, save_model(folder / "model"), [], {})
    assert packed.read_bytes() == before
    assert sorted(os.listdir(folder)) == ["m.opstage", "model"]
