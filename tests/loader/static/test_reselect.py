"""`reselect_static_kernels`"""

import json
import os
import platform
import shutil
import signal
import subprocess
from pathlib import Path

import anyio
import numpy as np
import pytest

import opstage
from opstage import ClosedError, LoadError, LoadTimeoutError
from opstage.loader.static.kernels import MAX_KERNELS, read_manifest
from opstage.loader.static.profile import read_profile
from tests.actors.isolation.worker_ops import next_event
from tests.loader.libraries.samples import helper
from tests.loader.making import (
    FROZEN_KERNEL,
    FROZEN_PACKAGE,
    MARKED,
    added,
    compile_plainly,
    frozen_kernels,
    kernels,
    make_kernels,
    on_x86_64,
    python,
    write_profile,
)
from tests.ops.compiled import adding
from tests.support import Gate, X, model_of, one_op, until

MARK = one_op("Mark")
SELECT_AND_RUN = """
import sys, anyio, numpy, opstage
async def main():
    async with opstage.open_runtime() as runtime:
        graph = opstage.op_model("demo", "Mark", "float32 -> float32")
        model = await runtime.load(graph, ops=[sys.argv[1]])
        await runtime.reselect_static_kernels(sys.argv[2])
        print("selected", flush=True)
        sys.stdin.readline()
        await runtime.reselect_static_kernels()
        print((await model.run({"x": numpy.zeros(4, "float32")}))["y"][0])
anyio.run(main)
"""


def mapped(folder):
    (library,) = folder.glob("*.so")
    return library.name in Path("/proc/self/maps").read_text()


async def leases(runtime):
    return sorted(library.leases for library in await runtime.libraries())


async def test_each_bad_path_has_its_own_error(tmp_path):
    (tmp_path / "file").touch()
    async with opstage.open_runtime() as runtime:
        for path, kind, words in [
            (None, ValueError, "no kernel directory has been selected"),
            (3, TypeError, "string or path-like, got int"),
            (b"kernels", TypeError, "got bytes"),
            ("", ValueError, "is empty"),
            ("a\0b", ValueError, "NUL byte"),
            (tmp_path / "no", FileNotFoundError, "does not exist"),
            (tmp_path / "file/no", FileNotFoundError, "does not exist"),
            (tmp_path / "file", NotADirectoryError, "not a directory"),
            (None, ValueError, "no kernel directory has been selected"),
        ]:
            with pytest.raises(kind, match=words):
                await runtime.reselect_static_kernels(path)
    with pytest.raises(ClosedError):
        await runtime.reselect_static_kernels(tmp_path)


async def test_a_kernel_applies_on_an_exact_match_and_nothing_else():
    async with opstage.open_runtime() as runtime:
        exact = await runtime.load(MARK, name="exact", ops=[MARKED])
        others = [
            await runtime.load(one_op("Mark", k=1), ops=[MARKED]),
            await runtime.load(one_op("Slow"), ops=[MARKED]),
            await runtime.load(MARK, ops=[adding(0, name="Mark")]),
        ]
        two = model_of("g (float[n] x) => (float[n] y) { y = demo.Mark(x, x) }")
        others.append(await runtime.load(two, name="two", ops=[MARKED]))
        report = await runtime.reselect_static_kernels(kernels())
        assert (len(report.selected), report.rejected, report.unused) == (1, [], [])
        assert "exact" in report.selected[0].models
        assert (await added(exact), await added(exact, 5)) == (1, 0)
        assert not (await exact.run({"x": np.zeros((1, 4), np.float32)}))["y"].any()
        assert [await added(model) for model in others] == [0] * 4


async def test_replaced_kernels_unload_and_state_carries_over(tmp_path):
    one, two = kernels(op="Count"), kernels("-DMARK=2", op="Count")
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(one_op("Count"), ops=[MARKED])
        seen = [await added(model)]
        for folder in (one, one, two, tmp_path, one):
            await runtime.reselect_static_kernels(folder)
            seen.append(await added(model))
            assert (mapped(one), mapped(two)) == (folder == one, folder == two)
            assert await leases(runtime) == ([1] if folder == tmp_path else [1, 1])
        assert seen == [100, 201, 301, 402, 500, 601]
        await model.unload()
        assert (mapped(one), await runtime.libraries()) == (False, [])


async def test_a_replaced_kernel_stays_while_an_instance_may_point_into_it(tmp_path):
    folder = kernels(op="Point")
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(one_op("Point"), ops=[MARKED])
        for each in folder, tmp_path, folder, tmp_path:
            await runtime.reselect_static_kernels(each)
            assert await added(model) == 1
        await model.unload()
        assert (mapped(folder), await runtime.libraries()) == (False, [])


async def test_later_and_pinned_versions_follow_the_selection(tmp_path):
    folder = shutil.copytree(kernels(), tmp_path / "k")
    async with opstage.open_runtime() as runtime:
        report = await runtime.reselect_static_kernels(folder)
        assert (report.selected, report.rejected, len(report.unused)) == ([], [], 1)
        shutil.rmtree(folder)
        model = await runtime.load(MARK, ops=[MARKED])
        async with model.pin() as pinned:
            await model.swap(MARK)
            assert [await added(model), await added(pinned), await leases(runtime)] == [
                1,
                1,
                [2, 2],
            ]
            await runtime.reselect_static_kernels(kernels("-DMARK=2"))
            assert [await added(model), await added(pinned)] == [2, 2]


async def test_no_path_scans_the_last_directory_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "current").symlink_to(kernels())
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(MARK, ops=[MARKED])
        await runtime.reselect_static_kernels("current")
        monkeypatch.chdir("/")
        (tmp_path / "current").unlink()
        for path in (None, "elsewhere"):
            with pytest.raises(FileNotFoundError):
                await runtime.reselect_static_kernels(path)
        assert await added(model) == 1
        (tmp_path / "current").symlink_to(kernels("-DMARK=2"))
        await runtime.reselect_static_kernels()
        assert await added(model) == 2


def editing(**changes):
    return lambda so, index: index.write_text(json.dumps(json.loads(index.read_text()) | changes))


def reshape(so, index):
    manifest = json.loads(index.read_text())
    manifest["signature"]["inputs"][0]["shape"] = [5]
    index.write_text(json.dumps(manifest))


DAMAGE = [
    (lambda so, index: so.write_bytes(so.read_bytes()[:-1]), "corrupt", "SHA-256"),
    (lambda so, index: so.unlink(), "corrupt", "missing"),
    (lambda so, index: index.unlink(), "corrupt", "lists it"),
    (lambda so, index: index.write_text("{"), "corrupt", "not valid"),
    (lambda so, index: (index.unlink(), os.mkfifo(index)), "corrupt", "not a regular file"),
    (lambda so, index: os.truncate(so, 2 << 30), "corrupt", "the limit is"),
    (reshape, "corrupt", "changed after it was built"),
    (editing(cpu_features=[]), "corrupt", "changed after it was built"),
    (editing(file="../other.so"), "corrupt", "file"),
    (editing(cpu_features=["avx4096"]), "unsupported", "avx4096"),
    (editing(machine="vax"), "unsupported", "vax"),
    (editing(abi=99), "unsupported", "ABI 99"),
    (editing(format=2), "unsupported", "format 2"),
]


async def test_a_bad_kernel_is_rejected_with_its_reason_and_the_rest_apply(tmp_path):
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(MARK, ops=[MARKED])
        good = await runtime.load(one_op("Slow"), ops=[MARKED])
        for number, (damage, kind, words) in enumerate(DAMAGE):
            folder = shutil.copytree(kernels(), tmp_path / str(number))
            damage(*folder.glob("*.so"), *folder.glob("*.kernel.json"))
            shutil.copytree(kernels(op="Slow"), folder, dirs_exist_ok=True)
            report = await runtime.reselect_static_kernels(folder)
            assert [(each.kind, words in each.reason) for each in report.rejected] == [(kind, True)]
            assert [await added(model), await added(model, 5), await added(good)] == [0, 0, 1]


@pytest.mark.parametrize(
    ("op", "flag", "kind", "words"),
    [
        ("Mark", "-DBIAS=3", "stale", "other code than library"),
        ("Mark", "-DON_LOAD=abort()", "unsupported", "crashed"),
        ("Count", "-DPADDING=4", "unsupported", "size and alignment"),
    ],
)
async def test_a_kernel_that_does_not_fit_its_library_is_rejected(op, flag, kind, words):
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(one_op(op), ops=[MARKED])
        report = await runtime.reselect_static_kernels(kernels(flag, op=op))
        assert [(each.kind, words in each.reason) for each in report.rejected] == [(kind, True)]
        assert (report.selected, await added(model) % 100, await leases(runtime)) == ([], 0, [1])


async def test_a_second_kernel_for_a_call_shape_and_too_many_are_refused(tmp_path):
    for folder in (kernels(), kernels("-DMARK=2")):
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    async with opstage.open_runtime() as runtime:
        await runtime.load(MARK, ops=[MARKED])
        report = await runtime.reselect_static_kernels(tmp_path)
        assert (len(report.selected), [each.kind for each in report.rejected]) == (1, ["duplicate"])
        for number in range(MAX_KERNELS):
            (tmp_path / f"{number}.kernel.json").touch()
        with pytest.raises(LoadError, match="kernels, and the limit"):
            await runtime.reselect_static_kernels()


@pytest.mark.trio_only
async def test_a_kernel_gets_its_librarys_private_dependencies(tmp_path):
    shutil.copy(helper(40), tmp_path / "libhelper.so")
    flags = "-O2", "-DBIAS=help()", f"-L{tmp_path}", "-lhelper", "-Wl,-rpath,$ORIGIN"
    library = compile_plainly(MARKED, tmp_path / "op.so", *flags)
    make_kernels(write_profile(tmp_path / "p", "Mark"), tmp_path / "k", *flags)
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(MARK, ops=[library])
        (tmp_path / "libhelper.so").unlink()
        await runtime.reselect_static_kernels(tmp_path / "k")
        assert await added(model) == 41


async def test_a_kernels_background_work_outlives_its_replacement(tmp_path, monkeypatch):
    monkeypatch.setenv("MARKED_GO", str(tmp_path / "go"))
    folder = kernels(op="Behind")
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(one_op("Behind"), ops=[MARKED])
        await runtime.reselect_static_kernels(folder)
        assert await added(model) == 1
        try:
            await runtime.reselect_static_kernels(tmp_path, timeout=10)
            assert (await added(model), mapped(folder)) == (0, True)
        finally:
            (tmp_path / "go").touch()
        await until(lambda: not mapped(folder))


async def test_a_run_ends_on_the_kernels_that_it_began_with():
    gate, seen = Gate(), []
    graph = "g (float[n] x) => (float[n] y) { a = demo.Mark(x) b = demo.Gate(a) y = demo.Mark(b) }"

    async def run():
        seen.append(await added(model))

    async with opstage.open_runtime() as runtime, anyio.create_task_group() as group:
        model = await runtime.load(model_of(graph), ops=[MARKED, gate.op])
        group.start_soon(run)
        await until(lambda: gate.entered)
        async with anyio.create_task_group() as reselecting:
            reselecting.start_soon(runtime.reselect_static_kernels, kernels())
            await until(lambda: mapped(kernels()))
            gate.open()
        await run()
    assert sorted(seen) == [0, 2]


@pytest.mark.parametrize("ending", ["timeout", "cancel", "hanging kernel"])
async def test_a_reselect_that_cannot_finish_changes_nothing_and_resumes(ending):
    gate, first = Gate(), kernels()
    second = kernels("-DON_LOAD=pause()" if ending == "hanging kernel" else "-DMARK=2")
    async with opstage.open_runtime(threads=2) as runtime, anyio.create_task_group() as group:
        model = await runtime.load(MARK, ops=[MARKED])
        stuck = await runtime.load(gate.model, ops=[gate.op])
        await runtime.reselect_static_kernels(first)
        group.start_soon(stuck.run, {"x": X})
        await until(lambda: gate.entered)
        if ending == "cancel":
            with anyio.move_on_after(0.2) as scope:
                await runtime.reselect_static_kernels(second)
            assert scope.cancelled_caught
        else:
            with pytest.raises(LoadTimeoutError, match="raise timeout="):
                await runtime.reselect_static_kernels(second, timeout=0.2)
        assert await added(model) == 1
        assert await added(await runtime.load(MARK, ops=[MARKED])) == 1
        await until(lambda: not mapped(second))
        gate.open()
        assert (await runtime.reselect_static_kernels()).directory == str(first)


async def test_closing_the_runtime_ends_a_reselect():
    gate = Gate()

    async def reselect():
        with pytest.raises(ClosedError):
            await runtime.reselect_static_kernels(kernels())
        gate.open()

    async with anyio.create_task_group() as group, opstage.open_runtime() as runtime:
        await runtime.load(MARK, ops=[MARKED])
        group.start_soon((await runtime.load(gate.model, ops=[gate.op])).run, {"x": X})
        await until(lambda: gate.entered)
        group.start_soon(reselect)
        await until(lambda: mapped(kernels()))
    assert not mapped(kernels())


async def test_50_reselects_under_load_fail_no_request_and_mix_no_run(tmp_path):
    graph = "g (float[n] x) => (float[n] y) { a = demo.Slow(x) b = demo.Slow(a) y = demo.Slow(b) }"
    folders = [kernels("-DMARK=10", op="Slow"), tmp_path, kernels(op="Slow")]
    seen = set()

    async def call():
        while True:
            seen.add(await added(model))

    async def churn():
        while True:
            await model.swap(model_of(graph))
            other = await runtime.load(model_of(graph), ops=[MARKED])
            await other.unload()

    async def reselect():
        for number in range(25):
            report = await runtime.reselect_static_kernels(folders[number % 3])
            assert report.rejected == []
            seen.add(await added(model))

    async with opstage.open_runtime(threads=2) as runtime:
        model = await runtime.load(model_of(graph), ops=[MARKED])
        async with anyio.create_task_group() as load:
            for task in (churn, *[call] * 8):
                load.start_soon(task)
            async with anyio.create_task_group() as group:
                group.start_soon(reselect)
                group.start_soon(reselect)
            load.cancel_scope.cancel()
        assert (seen, await added(model)) == ({0, 3, 30}, 30)
        await until(lambda: not mapped(folders[2]))  # A version that is unloading may have it.
        assert mapped(folders[0])
    assert not mapped(folders[0])


async def test_two_runtimes_keep_their_own_kernels():
    async with opstage.open_runtime() as one, opstage.open_runtime() as two:
        models = [await runtime.load(MARK, ops=[MARKED]) for runtime in (one, two)]
        await one.reselect_static_kernels(kernels())
        assert [await added(model) for model in models] == [1, 0]
        await two.reselect_static_kernels(kernels("-DMARK=2"))
        await one.reselect_static_kernels()
        assert [await added(model) for model in models] == [1, 2]


@pytest.mark.trio_only
async def test_two_processes_keep_their_own_kernels():
    command = python(SELECT_AND_RUN, MARKED, kernels("-DMARK=2"))
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(MARK, ops=[MARKED])
        with subprocess.Popen(command, stdin=-1, stdout=-1, text=True) as other:
            assert other.stdout.readline() == "selected\n"
            assert await added(model) == 0
            await runtime.reselect_static_kernels(kernels())
            assert (other.communicate("\n")[0], await added(model)) == ("2.0\n", 1)


@pytest.mark.trio_only
async def test_an_isolated_model_is_profiled_and_keeps_its_kernels_after_a_crash(tmp_path):
    async with opstage.open_runtime() as runtime, runtime.events() as events:
        await added(model := await runtime.load(MARK, ops=[MARKED], isolate=True))
        await model.save_shape_profile(tmp_path / "p")
        make_kernels(tmp_path / "p", tmp_path / "k")
        assert len((await runtime.reselect_static_kernels(tmp_path / "k")).selected) == 1
        assert (await added(model), mapped(tmp_path / "k")) == (1, False)
        starts = 0
        async for event in events:
            if isinstance(event, opstage.events.WorkerStarted):
                if (starts := starts + 1) == 2:
                    break
                os.kill(event.pid, 9)
        assert await added(model) == 1


@pytest.mark.trio_only
async def test_a_worker_that_dies_during_a_reselect_comes_back_with_the_new_kernels(tmp_path):
    async with opstage.open_runtime() as runtime, runtime.events() as events:
        await added(model := await runtime.load(MARK, ops=[MARKED], isolate=True))
        await model.save_shape_profile(tmp_path / "p")
        make_kernels(tmp_path / "p", tmp_path / "k")
        await runtime.reselect_static_kernels(tmp_path / "k")
        assert await added(model) == 1
        pid = (await next_event(events, opstage.events.WorkerStarted)).pid
        os.kill(pid, signal.SIGSTOP)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(runtime.reselect_static_kernels, tmp_path)  # It has no kernels.
            await until(lambda: model._executor._connection.calls)
            os.kill(pid, signal.SIGKILL)
        assert await added(model) == 0


async def test_a_format_1_profile_and_manifest_always_open(tmp_path):
    (sample,) = read_profile(str(FROZEN_KERNEL / "profile.json")).signatures
    manifest = read_manifest(str(FROZEN_KERNEL / "shift.kernel.json"))
    assert (str(sample), sample.count) == ("demo::Shift(float32[1024])", 3)
    assert manifest.signature.key() == sample.key()
    assert sample.library.fingerprint in manifest.libraries
    async with opstage.open_runtime() as runtime:
        report = await runtime.reselect_static_kernels(frozen_kernels(tmp_path))
    found = len(report.unused), [each.kind for each in report.rejected]
    assert found == ((1, []) if platform.machine() == "x86_64" else (0, ["unsupported"]))


@on_x86_64
async def test_a_format_1_kernel_always_applies(tmp_path):
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(FROZEN_PACKAGE, trust=True)
        assert (await runtime.reselect_static_kernels(frozen_kernels(tmp_path))).rejected == []
        assert [await added(model, 1024) for _ in range(3)] == [1042] * 3
        await model.save_shape_profile(tmp_path / "p")
    saved, frozen = (read_profile(str(p)) for p in (tmp_path / "p", FROZEN_KERNEL / "profile.json"))
    assert saved.signatures == frozen.signatures
