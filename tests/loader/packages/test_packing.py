"""Packages, from `pack` to an answer."""

import hashlib
import json
import os
import shutil
import subprocess
import threading
import zipfile

import anyio
import numpy as np
import onnx
import pytest

import opstage
from opstage import LoadError, LoadTimeoutError, UntrustedCodeError, cli
from opstage.loader.packages.package import inspect_package
from tests.loader.libraries.samples import helper
from tests.loader.making import FROZEN_PACKAGE, TABLE, added, compile_plainly, on_x86_64, python
from tests.loader.packages.test_package import rezip
from tests.ops.compiled import adding, ort_library
from tests.support import NEG, Gate, model_of, one_op, until

EMPTY, FAILING, WAITING = 1, 2, 3
TWO_TABLES = (
    "g (float[n] x) => (float[n] y) { t = demo.Table<seed=2>(x) y = demo.Table<seed=3>(t) }"
)
LOAD_AND_RUN = """
import sys, anyio, numpy, opstage
async def main():
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(sys.argv[1], trust=True)
        print((await model.run({"x": numpy.zeros(1024, "float32")}))["y"].tolist())
anyio.run(main)
"""


def read_manifest(path):
    with inspect_package(path) as package:
        return package.manifest


@pytest.fixture
def log(tmp_path, monkeypatch):
    """Takes the letters of the steps that demo::Table has gone through."""
    path = tmp_path / "log"
    monkeypatch.setenv("TABLE_LOG", str(path))
    monkeypatch.setenv("TABLE_GO", str(tmp_path / "go"))

    def take(clear=True):
        steps = path.read_text() if path.exists() else ""
        if clear:
            path.unlink(missing_ok=True)
        return steps

    return take


@pytest.mark.trio_only
def test_a_package_answers_in_another_process_without_its_files_or_prepare(tmp_path, log, capfd):
    (work := tmp_path / "work").mkdir()
    shutil.copy(helper(7), work / "libhelper.so")
    link = f"-L{work}", "-lhelper", "-Wl,-rpath,$ORIGIN"
    library = compile_plainly(TABLE, work / "libtable.so", "-DBASE=help()", *link)
    weights = np.arange(1024, dtype=np.float32)
    graph = "g (float[1024] x) => (float[1024] y) { t = demo.Table<seed=5>(x) y = Add(t, w) }"
    model = onnx.load_from_string(model_of(graph))
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, work / "m.onnx", save_as_external_data=True, location="w.data")

    package = tmp_path / "m.opstage"
    words = "pack", work / "m.onnx", "--ops", library, library, "-o", package
    assert cli.invoke([*map(str, words)]) == 0
    assert capfd.readouterr().out == f"{package}\n"
    assert log().lstrip("L") == "psx"
    shutil.rmtree(work)

    answer = subprocess.run(python(LOAD_AND_RUN, package), capture_output=True, check=True)
    assert json.loads(answer.stdout) == (weights + 25 + 7).tolist()
    assert log().lstrip("L") == "dx"
    with zipfile.ZipFile(package) as archive:
        folders = sorted(name.split("/")[0] for name in archive.namelist())
    assert folders == ["data", "graph", "lib", "lib", "manifest.json", "state"]


@pytest.mark.trio_only
def test_a_dependency_from_elsewhere_is_packed_or_warned_of(tmp_path, capfd, caplog):
    (far := tmp_path / "far").mkdir()
    dep = shutil.copy(helper(7, "libelsewhere.so"), far / "libelsewhere.so")
    link = f"-L{far}", "-lelsewhere", f"-Wl,-rpath,{far}"
    library = compile_plainly(TABLE, tmp_path / "libtable.so", "-DBASE=help()", *link)
    (tmp_path / "m.onnx").write_bytes(one_op("Table"))

    def pack(*options):
        caplog.clear()
        words = tmp_path / "m.onnx", "--ops", library, adding(1), "-o", tmp_path / "p", *options
        status = cli.invoke(["pack", *map(str, words)])
        return status, sorted(len(each.parts) for each in read_manifest(tmp_path / "p").libraries)

    assert pack() == (0, [1, 1])
    for said in caplog.text, capfd.readouterr().err:
        assert "needs 'libelsewhere.so', which the package does not hold" in said
    assert (pack("--deps", dep), caplog.text) == ((0, [1, 2]), "")
    assert pack("--deps", dep, "--deps", helper(7))[0] == 1
    assert "no library of --ops needs" in capfd.readouterr().err


async def test_each_node_gets_its_own_state_back(tmp_path, log):
    graph = """
    g (float[n] x) => (float[n] y) {
        a = demo.Table<seed=2>(x)
        b = local.Twice(a)
        yes = Constant<value = bool {1}>()
        y = If(yes) <
            then_branch = t () => (float[n] r) { r = demo.Table<seed=10>(b) },
            else_branch = e () => (float[n] s) { s = demo.Table<seed=20>(b) }
        >
    }
    <domain: "local", opset_import: ["demo": 1]>
    Twice (u) => (w) { v = demo.Table<seed=3>(u) w = demo.Table<seed=4>(v) }
    """
    model = onnx.load_from_string(model_of(graph))
    model.opset_import.add(domain="local", version=1)
    package = await opstage.pack(model.SerializeToString(), ops=[TABLE], output=tmp_path / "p")
    assert log().lstrip("L") == "pppppsssssxxxxx"
    async with opstage.open_runtime() as runtime:
        assert await added(await runtime.load(package, trust=True)) == 4 + 9 + 16 + 100
        assert log().lstrip("L") == "ddddd"


async def test_the_same_inputs_give_the_same_bytes(tmp_path):
    libraries = [opstage.build_ops(TABLE), adding(1)]
    one = await opstage.pack(model_of(TWO_TABLES), ops=libraries, output=tmp_path / "1")
    (tmp_path / "m.onnx").write_bytes(model_of(TWO_TABLES))
    copies = [shutil.copy(library, tmp_path) for library in reversed(libraries)]
    two = await opstage.pack(tmp_path / "m.onnx", ops=copies * 2, output=str(tmp_path / "2"))
    assert one.read_bytes() == two.read_bytes()


async def test_no_code_runs_until_it_is_verified_and_trusted(tmp_path, log):
    package = await opstage.pack(model_of(TWO_TABLES), ops=[TABLE], output=tmp_path / "p")
    (digest,) = (library.digest for library in read_manifest(package).libraries)
    log()

    def alter(manifest, files):
        files[manifest["graph"]["path"]] = model_of(TWO_TABLES.replace("3", "4"))

    async with opstage.open_runtime() as runtime:
        for trust in ({}, {"trust": ["0" * 64]}):
            with pytest.raises(UntrustedCodeError, match=digest):
                await runtime.load(package, **trust)
        for damaged, words in [
            (rezip(package, alter), "altered"),
            (package.read_bytes()[:-30], "truncated"),
            (rezip(package, lambda m, f: m.update(format=2)), "format 2"),
            (rezip(package, lambda m, f: f.update({"../x": ""})), "points outside"),
            (rezip(package, lambda m, f: m["graph"].update(size=1 << 40)), "the limit is"),
        ]:
            with pytest.raises(LoadError, match=words):
                await runtime.load(damaged, trust=True)
        assert (log(), await runtime.libraries()) == ("", [])
        assert await added(await runtime.load(package.read_bytes(), trust=[digest])) == 13


async def test_two_packages_share_one_load_of_a_library(tmp_path):
    for seed in (2, 3):
        await opstage.pack(one_op("Table", seed=seed), ops=[TABLE], output=tmp_path / str(seed))
    async with opstage.open_runtime() as runtime:
        two, three = [await runtime.load(tmp_path / name, trust=True) for name in "23"]
        assert [library.leases for library in await runtime.libraries()] == [2]
        assert await added(two) == 4
        await two.unload()
        assert await added(three) == 9


async def test_a_model_without_code_needs_no_trust(tmp_path):
    package = await opstage.pack(NEG, output=tmp_path / "p")
    async with opstage.open_runtime() as runtime:
        outputs = await (await runtime.load(package)).run({"x": [1.0]})
        assert outputs["y"].tolist() == [-1]


async def test_an_onnx_runtime_library_is_packed_too(tmp_path):
    package = await opstage.pack(one_op(), ops=[ort_library("-DBIAS=5")], output=tmp_path / "p")
    async with opstage.open_runtime() as runtime:
        assert await added(await runtime.load(package, trust=True)) == 5


@pytest.mark.parametrize(
    ("model", "ops", "words"),
    [
        (one_op("Table", mode=EMPTY), [TABLE], r"demo::Table \(node 'Table'\).*state is empty"),
        (one_op("Table", mode=FAILING), [TABLE], "demo::Table.*too shy"),
        (one_op("Other"), [TABLE], "demo::Other.*offer demo::Table"),
        (one_op("Table"), [], "demo::Table.*offer nothing"),
        (one_op("Table", "int64 -> int64"), [TABLE], "demo::Table"),
        (one_op("Gate"), [Gate().op], "Op is in Python"),
        (one_op("Table"), ["missing.so"], "missing.so"),
        (NEG[:-9], [], "truncated"),
        (FROZEN_PACKAGE, [], "a package already"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_what_could_not_load_is_not_written(tmp_path, model, ops, words):
    (output := tmp_path / "p").write_text("before")
    with pytest.raises(LoadError, match=words):
        await opstage.pack(model, ops=ops, output=output)
    assert (os.listdir(tmp_path), output.read_text()) == (["p"], "before")


async def test_a_package_never_replaces_one_of_its_inputs(tmp_path):
    library = shutil.copy(adding(1), tmp_path)
    with pytest.raises(LoadError, match="would overwrite"):
        await opstage.pack(one_op(), ops=[library], output=library)
    with pytest.raises(TypeError, match="output must be a path"):
        await opstage.pack(NEG, output=None)


async def test_state_that_does_not_fit_the_package_is_refused(tmp_path):
    ops = [TABLE, adding(1)]
    package = await opstage.pack(model_of(TWO_TABLES), ops=ops, output=tmp_path / "p")

    def lengthen(manifest, files):
        state = manifest["states"]["1"]
        files[state["path"]] = data = bytes(5)
        state.update(size=5, sha256=hashlib.sha256(data).hexdigest())

    async with opstage.open_runtime() as runtime:
        for edit, words in [
            (lambda m, f: m["states"]["0"].update(name="Gone"), "demo::Gone"),
            (lambda m, f: m["states"]["0"].update(name="Scale"), "demo::Scale.*no such node"),
            (lambda m, f: m["states"].update({"7": m["states"]["0"]}), "node 7"),
            (lengthen, "demo::Table.*not one float"),
        ]:
            with pytest.raises(LoadError, match=words):
                await runtime.load(rezip(package, edit), trust=True)
        assert await runtime.libraries() == []


async def test_everything_else_goes_on_while_state_is_written_or_read(tmp_path, log):
    async def while_held(step, job):
        async with anyio.create_task_group() as group:
            group.start_soon(job)
            await until(lambda: step in log(clear=False))
            other = await opstage.pack(one_op("Table", seed=3), ops=[TABLE], output=tmp_path / "o")
            assert await added(await runtime.load(other, trust=True)) == 9
            (tmp_path / "go").touch()
        (tmp_path / "go").unlink()
        log()

    slow, package = one_op("Table", seed=2, mode=WAITING), tmp_path / "p"
    async with opstage.open_runtime() as runtime:
        await while_held("s", lambda: opstage.pack(slow, ops=[TABLE], output=package))
        await while_held("d", lambda: runtime.load(package, name="slow", trust=True))
        assert await added(runtime["slow"]) == 4


async def test_a_pack_that_timed_out_writes_nothing_later(tmp_path, log):
    library, threads = opstage.build_ops(TABLE), set(threading.enumerate())
    with pytest.raises(LoadTimeoutError, match="raise timeout="):
        model = one_op("Table", mode=WAITING)
        await opstage.pack(model, ops=[library], output=tmp_path / "p", timeout=0.2)
    (tmp_path / "go").touch()
    await until(lambda: set(threading.enumerate()) <= threads)
    assert set(os.listdir(tmp_path)) <= {"go", "log"}


@on_x86_64
async def test_a_format_1_package_always_runs():
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(FROZEN_PACKAGE, trust=True)
        outputs = await model.run({"x": np.ones(1024, np.float32)})
    assert outputs["y"].tolist() == list(range(43, 43 + 1024))
