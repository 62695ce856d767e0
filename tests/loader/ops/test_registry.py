"""Libraries as models list them: whose code answers, and what is left afterwards."""

import gc
import hashlib
import os
import re
import shutil
from pathlib import Path

import anyio
import numpy as np
import onnx
import pytest

import opstage
from tests.loader.libraries import samples as raw
from tests.loader.libraries.samples import copies, fresh, no_new_copies, place
from tests.ops.compiled import HERE, adding, ort_library
from tests.support import NEG, build, model_of, one_op, until

SCALE = one_op()
KINDS = pytest.mark.parametrize(
    "make", [adding, lambda n, *f: ort_library(f"-DBIAS={n}", *f)], ids=["opstage", "ort"]
)
LOGGING = """#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
__attribute__((constructor)) static void begin(void) {
  FILE* log = fopen(getenv("LOAD_LOG"), "a"); fprintf(log, "%d ", getpid()); fclose(log);
}"""
HANGING = "#include <unistd.h>\n__attribute__((constructor)) static void begin(void) { pause(); }"


async def bias_of(model):
    return (await model.run({"x": [0]}))["y"].item()


async def leases(runtime):
    return [info.leases for info in await runtime.libraries()]


@KINDS
async def test_two_models_have_different_ops_under_one_name(make):
    async def ask(model, expected):
        assert await bias_of(model) == expected

    async with opstage.open_runtime(threads=2) as runtime, anyio.create_task_group() as group:
        models = {n: await runtime.load(SCALE, ops=[make(n)]) for n in (1, 2)}
        for n in (1, 2) * 20:
            group.start_soon(ask, models[n], n)


@KINDS
async def test_two_models_share_a_library_and_the_last_unloads_it(make, tmp_path):
    before, library = copies(), tmp_path / "libop.so"
    library.write_bytes(fresh(make(1)))
    async with opstage.open_runtime() as runtime:
        first = await runtime.load(SCALE, ops=[library])
        second = await runtime.load(SCALE, ops=[place(library, tmp_path / "other.so")])
        (info,) = await runtime.libraries()
        assert info.digest == hashlib.sha256(library.read_bytes()).hexdigest()
        assert (info.leases, info.resident, len(copies()[0] - before[0])) == (2, True, 1)
        await first.unload()
        assert (await bias_of(second), await leases(runtime)) == (1, [1])
        await second.unload()
        assert await runtime.libraries() == []
        assert no_new_copies(before)


async def test_two_hundred_concurrent_loads_open_a_library_once(tmp_path, monkeypatch):
    monkeypatch.setenv("LOAD_LOG", str(tmp_path / "log"))
    (path := tmp_path / "libop.so").write_bytes(data := fresh(adding(1, extra=LOGGING)))

    async def load(library):
        assert await bias_of(await runtime.load(SCALE, ops=[library])) == 1

    async with opstage.open_runtime(threads=1) as runtime:
        async with anyio.create_task_group() as group:
            for library in (path, data) * 100:
                group.start_soon(load, library)
        assert await leases(runtime) == [200]
    in_host = [int(pid) == os.getpid() for pid in (tmp_path / "log").read_text().split()]
    assert in_host == [False, True]


async def test_a_constructor_that_never_returns_times_out_and_holds_up_nothing():
    before, hanging, others = copies(), adding(0, extra=HANGING), [fresh(adding(n)) for n in (1, 2)]

    async def carry_on():
        assert await bias_of(await runtime.load(SCALE, ops=[others[1]])) == 2
        assert await bias_of(serving) == 1

    async with opstage.open_runtime() as runtime:
        serving = await runtime.load(SCALE, ops=[others[0]])
        async with anyio.create_task_group() as group:
            group.start_soon(carry_on)
            with anyio.fail_after(20), pytest.raises(opstage.LoadTimeoutError, match="within 1 s"):
                await runtime.load(SCALE, ops=[hanging], timeout=1)
        assert await leases(runtime) == [1, 1]
    assert no_new_copies(before)


def footprint():
    gc.collect()
    opstage._core.trim_heap()  # Or pages that an earlier test freed would count when used again.
    maps = Path("/proc/self/maps").read_text().splitlines()
    return np.array(
        [
            sum("/" in line for line in maps),
            len(os.listdir("/proc/self/fd")),
            len(maps),
            len(os.listdir("/proc/self/task")),
            int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]),
        ]
    )


@KINDS
@pytest.mark.parametrize(
    "cycles", [20, pytest.param(1000, marks=[pytest.mark.slow, pytest.mark.trio_only])]
)
async def test_cycles_of_two_builds_at_one_path_get_the_right_code_and_leave_nothing(
    make, cycles, tmp_path
):
    builds, path = [make(1), make(2)], tmp_path / "libop.so"

    async def cycle(count):
        for number in range(count):
            model = await runtime.load(SCALE, ops=[place(builds[number % 2], path)])
            assert await bias_of(model) == 1 + number % 2
            await model.unload()

    async with opstage.open_runtime(threads=2) as runtime:
        await cycle(6)
        before = footprint()
        await cycle(cycles)
        # Threads that are ending still show, and glibc keeps a few stacks and arenas for reuse.
        await until(lambda: len(os.listdir("/proc/self/task")) <= before[3] + 2)
        allowed = [0, 0, 16, 2, 10 << 10]
        assert (footprint() - before <= allowed).all(), footprint() - before


@pytest.mark.trio_only
class TestOnOneLoop:
    @KINDS
    async def test_a_library_rebuilt_at_its_path_answers_once_swapped_in(self, make, tmp_path):
        path = place(make(1), tmp_path / "libop.so")
        async with opstage.open_runtime() as runtime:
            model = await runtime.load(SCALE, ops=[path])
            shutil.copyfile(make(2), path)
            assert await bias_of(model) == 1
            await model.swap(SCALE)
            assert (await bias_of(model), await leases(runtime)) == (2, [1])

    async def test_a_source_is_built_again_once_it_changes(self, tmp_path):
        source, text = tmp_path / "op.c", (HERE / "ops.c").read_text()
        async with opstage.open_runtime() as runtime:
            for sign, expected in ("+", 1), ("-", -1):
                source.write_text(text.replace("+ *(float*)self", f"{sign} *(float*)self"))
                model = await runtime.load(one_op("Shift", step=1.0), ops=[source])
                assert await bias_of(model) == expected

    @pytest.mark.parametrize("kinds", ["opstage opstage", "opstage ort", "ort opstage", "ort ort"])
    async def test_two_libraries_that_define_one_op_are_both_named(self, kinds, tmp_path):
        made = [
            adding(n) if kind == "opstage" else ort_library(f"-DBIAS={n}")
            for n, kind in enumerate(kinds.split(), 1)
        ]
        one, two = place(made[0], tmp_path / "one.so"), place(made[1], tmp_path / "two.so")
        async with opstage.open_runtime() as runtime:
            with pytest.raises(opstage.LoadError, match="list one") as caught:
                await runtime.load(SCALE, ops=[one, two])
            assert all(str(path) in str(caught.value) for path in (one, two))
            assert await runtime.libraries() == []
            model = await runtime.load(SCALE, ops=[one, made[0], one.read_bytes()])
            assert (await bias_of(model), await leases(runtime)) == (1, [1])

    async def test_both_kinds_of_library_serve_one_graph_and_one_domain(self):
        graph = """g (float[n] x) => (float[n] y) {
          a = demo.Scale(x)  b = demo.Other(a)  y = com.microsoft.Far(b) }"""
        far = ort_library('-DDOMAIN="far"', '-DNAME="Far"', "-DBIAS=4")
        proto = onnx.load_model_from_string(model_of(graph))
        proto.graph.node[2].domain = proto.opset_import[3].domain = "far"
        async with opstage.open_runtime() as runtime:
            ops = [ort_library("-DBIAS=1"), adding(2, name="Other"), far]
            assert await bias_of(await runtime.load(proto.SerializeToString(), ops=ops)) == 7

    @KINDS
    async def test_an_op_that_only_another_model_has_is_not_found(self, make):
        async with opstage.open_runtime() as runtime:
            await runtime.load(SCALE, ops=[make(1)])
            with pytest.raises(opstage.LoadError, match=r"op demo::Scale.*offer demo::Other"):
                await runtime.load(SCALE, ops=[adding(2, name="Other")])
            with pytest.raises(opstage.LoadError, match=r"op demo::Scale.*offer nothing"):
                await runtime.load(SCALE)

    async def test_a_library_for_a_later_abi_is_refused_with_both_versions(self, tmp_path):
        path = place(adding(1, "-DOPSTAGE_ABI_VERSION=99"), tmp_path / "future.so")
        async with opstage.open_runtime() as runtime:
            with pytest.raises(opstage.LoadError, match=r"future\.so.*version 99.*version 2\b"):
                await runtime.load(SCALE, ops=[path])

    @pytest.mark.parametrize(
        ("third", "graph", "words"),
        [
            (lambda: b"version https://git-lfs.github.com/spec/v1\n", SCALE, "Git LFS"),
            (lambda: adding(3).read_bytes()[:9000], SCALE, "truncated"),
            (lambda: adding("gone()", extra="int gone();"), SCALE, "undefined symbol: gone"),
            (lambda: adding("help()", raw.helper(1), extra="int help();"), SCALE, r"libhelper\.so"),
            (lambda: adding(0, extra=HANGING.replace("pause", "__builtin_trap")), SCALE, "crashed"),
            (lambda: raw.answering(1), SCALE, "defines no ops"),
            (lambda: ort_library('-DREFUSAL="no licence"'), NEG, "no licence"),
            (lambda: adding(3), SCALE[:-9], "truncated"),
            (lambda: adding(3), one_op("Unknown"), "demo::Unknown"),
        ],
        ids=lambda value: value if isinstance(value, str) else "",
    )
    async def test_if_any_part_fails_to_load_nothing_is_left(self, third, graph, words):
        before, ops = copies(), [adding(1, name="A"), adding(2, name="B"), third()]
        async with opstage.open_runtime() as runtime:
            with pytest.raises(opstage.LoadError, match=words):
                await runtime.load(graph, ops=ops, name="m")
            assert (list(runtime), any(await leases(runtime))) == ([], False)
            await until(lambda: no_new_copies(before))
            assert await bias_of(await runtime.load(one_op("B"), ops=ops[:2], name="m")) == 2

    @KINDS
    async def test_each_model_has_its_own_helper(self, make, tmp_path):
        before, (one, two) = copies(), (raw.helper(n) for n in (1, 2))
        flags = "-Wl,--no-as-needed", one, raw.ORIGIN, "-Wno-implicit-function-declaration"
        root = place(make("help()", *flags), tmp_path / "libop.so")
        place(one, tmp_path / "libhelper.so")
        async with opstage.open_runtime() as runtime:
            beside = await runtime.load(SCALE, ops=[root])
            listed = await runtime.load(SCALE, ops=[opstage.Library(root, deps=[two])])
            assert (await bias_of(beside), await bias_of(listed)) == (1, 2)
        assert no_new_copies(before)

    async def test_two_builds_of_a_cxx_op_keep_their_own_statics(self):
        text = """inline float& bias() { static float value = BIAS; return value; }
        struct Op { void execute(opstage::Context& c) { c.output<float>(0, {1})[0] = bias()++; } };
        OPSTAGE_OP(Op, "demo", "Scale", "float32 -> float32");"""
        before = copies()
        async with opstage.open_runtime() as runtime:
            libraries = [build(text, "-O0", f"-DBIAS={n}") for n in (10, 20)]
            models = [await runtime.load(SCALE, ops=[library]) for library in libraries]
            assert [await bias_of(model) for model in models * 2] == [10, 20, 11, 21]
        assert no_new_copies(before)

    async def test_a_library_that_stays_is_reported_and_leased_again(self):
        library = fresh(adding("++count", extra="static int count;"))
        async with opstage.open_runtime() as runtime:
            for count, entry in enumerate([opstage.Library(library, keep_loaded=True), library], 1):
                model = await runtime.load(SCALE, ops=[entry])
                assert await bias_of(model) == count
                await model.unload()
                (info,) = await runtime.libraries()
                assert (info.leases, info.resident, info.reason) == (0, True, "keep_loaded=True")

    async def test_two_runtimes_share_one_copy_and_count_their_own_leases(self):
        before, library = copies(), fresh(adding("++count", extra="static int count;"))
        async with opstage.open_runtime() as outer:
            kept = await outer.load(SCALE, ops=[library])
            async with opstage.open_runtime() as inner:
                model = await inner.load(SCALE, ops=[library])
                assert (await bias_of(kept), await bias_of(model)) == (1, 2)
                await model.unload()
                assert [i.reason for i in await inner.libraries()] == ["another runtime leases it"]
            assert (await bias_of(kept), await leases(outer)) == (3, [1])
        assert no_new_copies(before)

    async def test_onnxruntime_extensions_serves_only_the_models_that_list_it(self):
        library = pytest.importorskip("onnxruntime_extensions").get_library_path()
        upper = opstage.op_model("ai.onnx.contrib", "StringUpper", "string -> string")
        rival = opstage.op("ai.onnx.contrib", "StringUpper", "string -> string")(
            type("Rival", (), {"execute": lambda self, ctx: None})
        )
        async with opstage.open_runtime(threads=2) as runtime:
            for _ in range(2):
                first, second = [await runtime.load(upper, ops=[library]) for _ in range(2)]
                assert await leases(runtime) == [2]
                with pytest.raises(opstage.LoadError, match="StringUpper"):
                    await runtime.load(upper)
                with pytest.raises(opstage.LoadError, match=r"defined twice.*extensions.*Rival"):
                    await runtime.load(upper, ops=[library, rival])
                await first.unload()
                assert (await second.run({"x": ["abc", ""]}))["y"].tolist() == ["ABC", ""]
                await second.unload()
                assert await runtime.libraries() == []

    async def test_an_op_of_onnxruntime_extensions_in_python_needs_the_library_in_place(self):
        extensions = pytest.importorskip("onnxruntime_extensions")
        floats, path = [extensions.PyCustomOpDef.dt_float], extensions.get_library_path()
        extensions.onnx_op(op_type="Thrice", inputs=floats, outputs=floats)(lambda x: 3 * x)
        graph = opstage.op_model("ai.onnx.contrib", "Thrice", "float32 -> float32")
        async with opstage.open_runtime() as runtime:
            with pytest.raises(opstage.LoadError, match=r"Thrice.*@onnx_op.*in_place=True"):
                await runtime.load(graph, ops=[path])
            model = await runtime.load(graph, ops=[opstage.Library(path, in_place=True)])
            for _ in range(20):
                assert (await model.run({"x": [1, 2]}))["y"].tolist() == [3, 6]
