"""`Library(source, flags=...)` is built again by a swap, and a swap may keep the graph."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import anyio
import numpy as np
import onnx
import pytest

import opstage
from opstage import Library, LoadError
from tests.ops.compiled import adding
from tests.support import model_of, one_op

SOURCE = """#include <opstage/op.h>
#include "value.h"
float helper(void);
static opstage_status* run(void* self, opstage_context* ctx) {
  const opstage_tensor* y = opstage_api->output(ctx, 0, (int64_t[]){1}, 1);
  if (y) *(float*)y->data = VALUE + EXTRA;
  return NULL;
}
OPSTAGE_C_OP(op, "demo", "Scale", "float32 -> float32", .execute = run);
"""
FLAGS = ["-Iinclude", "-DEXTRA=10"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project/include").mkdir(parents=True)
    (tmp_path / "tmp").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    Path("op.c").write_text(SOURCE)
    Path("include/value.h").write_text("#define VALUE 1")
    return tmp_path / "project"


async def answer(model):
    return (await model.run({"x": [0.0]}))["y"].max()


def helper(value):
    Path("helper.c").write_text(f"float helper(void) {{ return {value}; }}")
    subprocess.run("cc -shared -fPIC helper.c -o libhelper.so", shell=True, check=True)
    return "libhelper.so"


def save(weight, op="demo.Scale", size=300_000, **how):
    """A model that gives op(x) + weight."""
    graph = f"g (float[1] x) => (float[n] y) {{ t = {op}(x) \n y = Add(t, w) }}"
    proto = onnx.load_from_string(model_of(graph))
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.full(size, weight, "f"), "w"))
    Path("m.data").unlink(missing_ok=True)
    onnx.save(proto, "m.onnx", location="m.data", **how)
    return "m.onnx"


@pytest.mark.parametrize("mode", [{}, {"lazy": True}])
async def test_a_swap_builds_an_edited_source_or_header_from_any_folder(project, mode):
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(one_op(), ops=[Library("op.c", flags=FLAGS)], **mode)
        assert await answer(model) == 11
        os.chdir("..")
        (project / "include/value.h").write_text("#define VALUE 2")
        await model.swap()
        assert await answer(model) == 12
        (project / "op.c").write_text(SOURCE.replace("VALUE +", "VALUE *"))
        await model.swap()
        assert await answer(model) == 20
        shutil.rmtree(project)
        await model.swap()
        assert (await answer(model), model.version) == (20, 4)


@pytest.mark.trio_only
async def test_an_edit_is_not_ignored_because_a_dependency_has_gone():
    library = Library("op.c", [helper(5)], flags=["-Iinclude", "-DEXTRA=helper()"])
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(one_op(), ops=[library])
        os.remove("libhelper.so")
        await model.swap()
        Path("include/value.h").write_text("#define VALUE 2")
        with pytest.raises(LoadError, match="libhelper"):
            await model.swap()
        assert (await answer(model), model.version) == (6, 2)


@pytest.mark.trio_only
async def test_one_recipe_packs_specializes_and_runs_isolated():
    Path("more.c").write_text("float helper(void); float more(void) { return helper(); }")
    Path("include/value.h").write_text("float more(void);\n#define VALUE more()")
    library = Library(["op.c", "more.c"], [helper(5)], flags=[*FLAGS, "-s"])
    await opstage.pack(one_op(), ops=[library], output="m.opstage")
    async with opstage.open_runtime() as runtime:
        packed = await runtime.load("m.opstage", trust=True)
        isolated = await runtime.load(one_op(), ops=[library], isolate=True, name="isolated")
        assert await answer(isolated) == 15
        await isolated.save_shape_profile("profile.json")
        await isolated.unload()
        (kernel,) = await opstage.specialize(library, profile="profile.json", output="kernels")
        (selected,) = (await runtime.reselect_static_kernels("kernels")).selected
        assert (selected.path, selected.models) == (str(kernel.absolute()), ["m"])
        assert await answer(packed) == 15


@pytest.mark.parametrize(
    ("error", "words", "arguments"),
    [
        (ValueError, "op.so is built already", {"path": "op.so", "flags": ["-O3"]}),
        (TypeError, r"write flags=\['-O3', '-g'\]", {"path": "op.c", "flags": "-O3 -g"}),
        (TypeError, "each of flags is a string", {"path": "op.c", "flags": [3]}),
        (TypeError, "list of C, C", {"path": ["op.c", "op.so"]}),
        (TypeError, "list of C, C", {"path": []}),
    ],
)
def test_a_bad_recipe_says_what_to_write(error, words, arguments):
    with pytest.raises(error, match=words):
        Library(**arguments)


@pytest.mark.parametrize(
    "how", [{"size": 1}, {"size": 10_000}, {}, {"save_as_external_data": True}], ids=str
)
async def test_a_swap_of_ops_keeps_a_graph_that_was_overwritten_or_deleted(how, tmp_path):
    one, two, three = map(adding, (1, 2, 3))
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(save(100, **how), ops=[one])
        save(200, **how)
        await model.swap(ops=[two])
        assert await answer(model) == 102
        await model.swap("m.onnx")
        for path in Path().glob("m.*"):
            path.unlink()
        with pytest.raises(LoadError, match="Scale"):
            await model.swap(ops=[])
        await model.swap(ops=[three], lazy=True)
        assert await answer(model) == 203
        await model.unload()
        assert list((tmp_path / "tmp").iterdir()) == []


@pytest.mark.trio_only
async def test_a_small_graph_without_ops_is_kept_whatever_its_names():
    graph = opstage.op_model("", "Neg", "float32 -> float32", outputs=["location"])
    Path("m.onnx").write_bytes(graph)
    async with opstage.open_runtime() as runtime:
        models = [await runtime.load(source) for source in (graph, "m.onnx")]
        os.remove("m.onnx")
        for model in models:
            await model.swap(max_queue=5)
            assert ((await model.run({"x": [1]}))["location"], model.version) == (-1, 2)


@pytest.mark.trio_only
async def test_a_package_that_is_given_more_ops_is_kept_too():
    await opstage.pack(save(100), ops=[adding(1)], output="m.opstage")
    async with opstage.open_runtime() as runtime:
        model = await runtime.load("m.opstage", ops=[adding(1, name="Other")], trust=True)
        os.remove("m.opstage")
        await model.swap(ops=[])
        assert await answer(model) == 101


@pytest.mark.trio_only
@pytest.mark.parametrize("changed", ["m.onnx", "m.data"])
async def test_a_large_model_without_ops_is_kept_only_while_its_files_are(project, changed):
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(save(100, "Neg", save_as_external_data=True))
        os.chdir("..")
        await model.swap(max_queue=5)
        await anyio.sleep(0.02)  # A file's times move in ticks of up to 10 ms.
        shutil.copy(project / changed, "new")
        os.replace("new", project / changed)
        with pytest.raises(LoadError, match=r"changed or gone; pass the graph to swap\(\)"):
            await model.swap(max_queue=6)
        assert (await answer(model), model.version) == (100, 2)
