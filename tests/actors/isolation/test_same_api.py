"""An isolated model behaves as one in the caller's process does."""

import math
import os
import signal
import time
from pathlib import Path
from unittest.mock import Mock

import anyio
import numpy as np
import pytest

import opstage
from opstage import _core, events
from opstage.values import DTYPES
from tests.actors.isolation.worker_ops import (
    PickyError,
    counts,
    do,
    entered,
    footprint,
    kill_worker,
    load_do,
    next_event,
)
from tests.loader.making import TABLE, added
from tests.support import NEG, X, build, model_of, one_op, scale_library

TYPES = {"float": "float32", "float16": "float16", "bfloat16": "bfloat16", "bool": "bool"}
TYPES |= {"int64": "int64", "uint8": "uint8", "float8e5m2": "float8_e5m2"}
ECHO = model_of(
    f"""echo ({", ".join(f"{t}[n] x_{t}" for t in TYPES)}, string[a, b] text, double scalar,
              seq(float[m]) parts, map(int64, float) counts)
        => ({", ".join(f"{t}[n] y_{t}" for t in TYPES)}, string[a, b] text_out, double scalar_out,
            seq(float[m]) parts_out, float[1, 2] dense, seq(map(string, float)) classes) {{
        {" ".join(f"y_{t} = Identity(x_{t})" for t in TYPES)}
        text_out = Identity(text)
        scalar_out = Identity(scalar)
        parts_out = Identity(parts)
        dense = ai.onnx.ml.DictVectorizer<int64_vocabulary = [3, 5]>(counts)
        classes = ai.onnx.ml.ZipMap<classlabels_strings = ["né", "b"]>(dense)
    }}"""
)


@pytest.mark.trio_only
async def test_every_kind_of_value_crosses_exactly_at_every_size():
    random = np.random.default_rng(0)
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(ECHO, isolate=True)
        assert model.signature == (await runtime.load(ECHO)).signature
        for size in (0, 3, 11_000, 100_000, 1_200_000):
            bits = random.integers(0, 256, size * 8, np.uint8)
            inputs = {f"x_{t}": bits.view(DTYPES[name])[:size] for t, name in TYPES.items()}
            inputs["x_bool"] = bits[:size] > 127
            text = np.array([["", "é\0漢", "long" * min(size, 50_000)]], object)
            parts = [X, np.ones(size, np.float32)]
            rest = {"text": text, "scalar": 0.1, "parts": parts, "counts": {5: 0.25, 3: 0.1}}
            outputs = await model.run(inputs | rest)
            for kind in TYPES:
                given, got = inputs[f"x_{kind}"], outputs[f"y_{kind}"]
                assert (got.dtype, got.tobytes()) == (given.dtype, given.tobytes())
                assert got.flags.writeable and got.flags.aligned
            assert outputs["text_out"].tolist() == text.tolist()
            assert outputs["scalar_out"].shape == () and outputs["scalar_out"] == 0.1
            np.testing.assert_equal(outputs["parts_out"], parts)
            assert outputs["classes"] == [{"né": float(np.float32(0.1)), "b": 0.25}]


async def test_outputs_into_sessions_and_bad_inputs():
    two = model_of("g (float[n] x) => (float[n] y, float[n] z) { y = Neg(x) z = Abs(x) }")
    async with opstage.open_runtime() as runtime:
        model, local = await runtime.load(two, isolate=True), await runtime.load(two)
        on_gpu = Mock(["__dlpack__", "__dlpack_device__"], __dlpack_device__=lambda: (2, 0))
        with pytest.raises(opstage.InvalidInputError, match=r"'x'.*CPU's memory.*isolation"):
            await model.run({"x": on_gpu})
        assert list(await model.run({"x": [1, 2]}, outputs=["z"])) == ["z"]
        for size in (4, 2_000_000):
            x = np.arange(size, dtype=np.float32)
            outputs = await model.run({"x": x}, into={"y": x})
            assert outputs["y"] is x and outputs.version == 1
            np.testing.assert_array_equal(x, -outputs["z"])
        (y,) = await anyio.to_thread.run_sync(model.as_session().run, ["y"], {"x": X[::-1]})
        np.testing.assert_array_equal(y, -X[::-1])
        for inputs, options in [
            ({"x": X.astype(float)}, {}),
            ({"xx": X}, {}),
            ([X], {}),
            ({"x": X}, {"outputs": ["w"]}),
            ({"x": X}, {"into": {"y": np.empty(3, np.float32)}}),
            ({"x": X}, {"into": {"y": on_gpu}}),
        ]:
            with pytest.raises((opstage.OpstageError, TypeError)) as here:
                await local.run(inputs, **options)
            with pytest.raises(here.type) as there:
                await model.run(inputs, **options)
            assert str(there.value).replace(repr(model.name), repr(local.name)) == str(here.value)
        assert (counts(await model.stats()), counts(await local.stats())) == (
            (4, 1, 0, 5),
            (0, 1, 0, 4),
        )


@pytest.mark.trio_only
async def test_large_outputs_outlive_their_worker_and_hold_no_descriptor():
    x = np.arange(2_000_000, dtype=np.float32)
    async with opstage.open_runtime() as runtime:
        descriptors, children, mappings = footprint()
        model = await runtime.load(NEG, isolate=True)
        kept = [(await model.run({"x": x + index}))["y"] for index in range(3)]
        await model.unload()
        assert footprint() == (descriptors, children, mappings + 3)
    for index in range(3):
        np.testing.assert_array_equal(kept[index], -(x + index))
    kept.clear()
    assert footprint()[2] == mappings


async def test_a_burst_larger_than_the_socket_and_the_queue_is_all_answered():
    async def call(index):
        x = np.full((10, 10_000, 30_000)[index % 3], index, np.float32)
        np.testing.assert_array_equal((await model.run({"x": x}))["y"], -x)

    async with opstage.open_runtime() as runtime:
        model = await runtime.load(NEG, isolate=True, max_queue=100)
        async with anyio.create_task_group() as tasks:
            for index in range(400):
                tasks.start_soon(call, index)
        assert (await model.stats()).completed == 400


@pytest.mark.trio_only
async def test_a_python_ops_exception_is_the_cause():
    async def cause(how):
        with pytest.raises(opstage.RunError, match="demo::Do") as caught:
            await do(model, "fail", how)
        return caught.value.__cause__

    async with opstage.open_runtime() as runtime:
        model = await load_do(runtime)
        key = await cause("key")
        assert repr(key) == "KeyError('k')" and repr(key.__cause__) == "ValueError('deeper')"
        assert "worker_ops.py" in key.__notes__[0]
        file = await cause("file")
        assert type(file) is FileNotFoundError and file.filename == "/no/such/file"
        picky = await cause("picky")
        assert (type(picky), picky.code, str(picky)) == (PickyError, 7, "code 7: d")
        assert str(await cause("local")).endswith("LocalError: l")
        assert await do(model, "pid") != os.getpid()


@pytest.mark.trio_only
async def test_a_full_queue_refuses_only_those_who_will_not_wait(tmp_path):
    outcomes = []

    async def call(wait):
        try:
            outcomes.append(await do(model, "pid", wait=wait))
        except opstage.OverloadedError:
            outcomes.append("overloaded")

    async with opstage.open_runtime(threads=1) as runtime, anyio.create_task_group() as tasks:
        model = await load_do(runtime, max_queue=2)
        pid = await do(model, "pid")
        tasks.start_soon(do, model, "hold", tmp_path)
        await entered(tmp_path)
        for wait in (False, True):
            for _ in range(5):
                tasks.start_soon(call, wait)
            await anyio.wait_all_tasks_blocked()
        stats = await model.stats()
        assert (stats.rejected, stats.queue_depth, stats.running) == (3, 7, 1)
        (tmp_path / "open").touch()
    assert outcomes == ["overloaded"] * 3 + [pid] * 7


@pytest.mark.trio_only
async def test_swaps_pins_and_events_with_a_library_that_the_host_never_loads():
    first, second = scale_library(70), scale_library(71)
    async with opstage.open_runtime() as runtime, runtime.events() as reader:
        model = await runtime.load(one_op(), ops=[first], isolate=True)
        assert await runtime.libraries() == []
        assert first.name not in Path("/proc/self/maps").read_text()
        async with model.pin() as pinned:
            await model.swap(one_op(), ops=[second])
            old, new = await pinned.run({"x": X}), await model.run({"x": X})
        assert (old.version, old["y"][0], new.version, new["y"][0]) == (1, 70, 2, 71)
        await model.swap(one_op(), isolate=False)
        assert (await model.run({"x": X}))["y"][0] == 71
        assert len(await runtime.libraries()) == 1
    seen = [type(e) async for e in reader if getattr(e, "version", 2) == 2]
    order = [events.WorkerStarted, events.ModelLoaded, events.StreamDestroyed]
    order += [events.MemoryReleased, events.ModelUnloaded]
    assert list(dict.fromkeys(kind for kind in seen if kind in order)) == order
    assert (seen.count(events.LibraryLoaded), seen.count(events.LibraryUnloaded)) == (1, 0)
    assert events.WorkerDied not in seen


@pytest.mark.trio_only
async def test_padded_batches_are_trimmed_and_only_the_guilty_request_fails():
    lookup = model_of(
        """g (int64[batch, length] ids) => (float[batch, length] y) <float[3] table = {1, 2, 4}>
        { y = Gather(table, ids) }"""
    )

    async def call(ids):
        if 999 in ids:
            with pytest.raises(opstage.RunError, match="999"):
                await model.run({"ids": [ids]})
        else:
            assert (await model.run({"ids": [ids]}))["y"].tolist() == [[2**n for n in ids]]

    async with opstage.open_runtime(threads=1) as runtime, runtime.events() as reader:
        model = await runtime.load(lookup, batching=opstage.Batching(8, "length"), isolate=True)
        pid = (await next_event(reader, events.WorkerStarted)).pid
        os.kill(pid, signal.SIGSTOP)  # So that they all arrive together.
        async with anyio.create_task_group() as tasks:
            for index in range(8):
                tasks.start_soon(call, [1, 2, 0, 999 if index == 5 else 2, 1][: 5 - index % 2])
            await anyio.wait_all_tasks_blocked()
            os.kill(pid, signal.SIGCONT)
        stats = await model.stats()
    assert counts(stats) == (7, 1, 0, 0) and max(stats.batch_sizes) > 1


@pytest.mark.trio_only
async def test_a_package_restarts_with_its_state_and_options_once_its_file_has_gone(
    tmp_path, monkeypatch
):
    package = tmp_path / "m.opstage"
    await opstage.pack(one_op("Table", seed=3), ops=[TABLE], output=package)
    monkeypatch.setenv("TABLE_LOG", str(steps := tmp_path / "steps"))
    options = {
        "static_shapes": {"x": [4]},
        "session": opstage.SessionOptions("none"),
        "warmup": {"x": X},
    }
    async with opstage.open_runtime() as runtime, runtime.events() as reader:
        with pytest.raises(opstage.UntrustedCodeError):
            await runtime.load(package, isolate=True)
        model = await runtime.load(package, trust=True, isolate=True, **options)
        package.unlink()
        assert (await model.stats()).completed == 1
        await kill_worker(reader)
        assert await added(model) == 9
        with pytest.raises(opstage.InvalidInputError, match="is 5 and not 4"):
            await added(model, 5)
    assert steps.read_text().replace("L", "") == "ddx"  # Deserialized twice, and never prepared.


@pytest.mark.trio_only
async def test_a_device_with_no_name_cannot_be_opened_by_a_worker():
    async with opstage.open_runtime(device=_core.CpuBackend()) as runtime:
        with pytest.raises(opstage.LoadError, match="needs a device that has a name"):
            await runtime.load(NEG, isolate=True)


@pytest.mark.trio_only
async def test_memory_is_limited_and_counted_in_the_runtimes_totals():
    grow = model_of("g (int64[1] n) => (float[m] y) { y = ConstantOfShape(n) }")
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(grow, isolate=True, memory_limit=8 << 20)
        await model.run({"n": [1 << 18]})
        with pytest.raises(opstage.OutOfMemoryError):
            await model.run({"n": [1 << 22]})
        for stats in (await model.memory_stats(), await runtime.memory_stats()):
            assert stats.peak_allocated_bytes >= 1 << 20 > stats.allocated_bytes
        await runtime.reset_peak_memory_stats()
        await runtime.empty_cache()
        stats = await runtime.memory_stats()
        assert max(stats.peak_allocated_bytes, stats.reserved_bytes) < 1 << 20


@pytest.mark.trio_only
async def test_a_worker_uses_the_runtimes_allocator_even_once_its_file_has_gone(tmp_path):
    source = """
        #include <stdio.h>
        #include <stdlib.h>
        #include <unistd.h>
        void* take(size_t size) {
          char path[4096];
          snprintf(path, sizeof path, "%s/%d", getenv("ALLOCATED_IN"), getpid());
          fclose(fopen(path, "w"));
          return aligned_alloc(256, (size + 255) / 256 * 256);
        }
        void give(void* block) { free(block); }
    """
    library = tmp_path / "allocator.so"
    library.write_bytes(build(source, suffix=".c").read_bytes())
    allocator = opstage.PluggableAllocator(library, "take", "give")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ALLOCATED_IN", str(tmp_path))
        async with opstage.open_runtime(allocator=allocator) as runtime:
            library.unlink()
            pid = await do(await load_do(runtime), "pid")
    assert (tmp_path / str(pid)).exists()


@pytest.mark.trio_only
@pytest.mark.slow
async def test_python_ops_must_be_importable_by_name(tmp_path, monkeypatch):
    @opstage.op("demo", "Do", "string -> int64")
    class Local:
        def execute(self, ctx): ...

    (tmp_path / "late_ops.py").write_text(
        "import late_helper\nfrom tests.actors.isolation.worker_ops import Do\nclass Late(Do): pass"
    )
    (tmp_path / "late_helper.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    from late_ops import Late

    async with opstage.open_runtime() as runtime:
        with pytest.raises(opstage.LoadError, match=r"importable by name.*class Local"):
            await load_do(runtime, Local)
        with pytest.raises(opstage.LoadError, match="main script"):
            await load_do(runtime, type("Script", (Local,), {"__module__": "__main__"}))
        assert await do(await load_do(runtime, Late, name="late"), "pid") != os.getpid()
        (tmp_path / "late_helper.py").unlink()
        with pytest.raises(opstage.LoadError, match=r"cannot import late_ops\.Late"):
            await load_do(runtime, Late)


@pytest.mark.trio_only
@pytest.mark.slow
async def test_a_bad_model_fails_as_it_does_in_process(tmp_path):
    async with opstage.open_runtime() as runtime:
        before = footprint()
        for source in (tmp_path / "absent.onnx", b"version https://git-lfs", one_op("Unknown")):
            with pytest.raises(opstage.LoadError) as here:
                await runtime.load(source)
            with pytest.raises(opstage.LoadError) as there:
                await runtime.load(source, isolate=True)
            assert str(there.value) == str(here.value)
        assert footprint() == before


async def test_clean_arrays_are_still_checked_and_cross_with_their_priority_and_deadline():
    add = model_of("g (float[n, 1] a, float[n, 1] b) => (float[n, 1] y) { y = Add(a, b) }")
    one, two = np.ones((1, 1), np.float32), np.ones((2, 1), np.float32)
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(add, isolate=True, batching=opstage.Batching(4), priority="low")
        link = model._executor._ready._link
        link.send = Mock(wraps=link.send)
        for b, fault in (two, "must agree"), (two.T, "axis 1"), (one[0], "rank 1"):
            with pytest.raises(opstage.InvalidInputError, match=fault):
                await model.run({"a": one, "b": b})
        began = time.monotonic()
        await model.run({"a": one, "b": one})
        await model.run({"a": one, "b": one}, priority="high", timeout=1000)
        plain, urgent = (call.args[0] for call in link.send.call_args_list)
        assert (plain.priority, plain.deadline, urgent.priority) == (2, math.inf, 0)
        assert urgent.deadline == pytest.approx(began + 1000, abs=500)
        assert counts(await model.stats()) == (2, 0, 0, 3)
