import shutil
import threading

import anyio
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import opstage
from opstage import events
from tests.crowd import POISON, ROWS, Spy, batching, open_crowd, row, together, value_of
from tests.support import X, model_of, one_op, scale_library, until

pytestmark = pytest.mark.usefixtures("past_trial")

both_ways = pytest.mark.parametrize("batched", [None, batching(8)], ids=["plain", "batched"])


def adding(amount):
    return model_of(f"""
        g (float[n, 1] x) => (float[n, 1] y) <float k = {{{amount}}}> {{ y = Add(x, k) }}""")


@pytest.mark.parametrize(
    "batched", [pytest.param(None, marks=pytest.mark.slow), batching(8)], ids=["plain", "batched"]
)
async def test_100_swaps_under_64_callers_lose_nothing_and_mix_nothing(batched):
    def source(version):
        return model_of(f"""
            g (float[n, 1] x) => (float[n, 1] y) <float k = {{{version}}}>
            {{ t = demo.Scale(x)  y = Add(t, k) }}""")

    libraries, versions, swapping = [scale_library(0), scale_library(1000)], set(), True

    async def caller(number):
        latest = 0
        while swapping:
            outputs = await model.run(row(number, rows=20 if number == 0 else 1))
            assert outputs.version >= latest
            versions.add(latest := outputs.version)
            assert (outputs["y"] == number + latest + 1000 * (latest % 2)).all()
            await anyio.sleep(0.005)  # Loading needs the GIL too.

    async with opstage.open_runtime(threads=2) as runtime:
        model = await runtime.load(source(1), ops=libraries[1:], batching=batched, max_queue=16)
        held = (
            await runtime.load(one_op(), ops=libraries[:1]),
            await runtime.load(one_op(), ops=libraries[1:]),
        )
        async with anyio.create_task_group() as group:
            for number in range(64):
                group.start_soon(caller, number)
            for version in range(2, 102):
                await model.swap(source(version), ops=[libraries[version % 2]])
                if version % 3:  # The other swaps follow one another at once.
                    await until(lambda version=version: version in versions)
            swapping = False
        for other in held:
            await other.unload()
        assert [library.leases for library in await runtime.libraries() if library.leases] == [1]
        stats = await model.stats()
    assert (model.version, stats.failed, stats.cancelled, stats.rejected) == (101, 0, 0, 0)
    assert len(versions) > 50


@both_ways
async def test_the_old_version_answers_all_it_was_asked_while_the_new_one_serves(batched):
    spy = Spy(held=True)
    async with opstage.open_runtime(threads=2) as runtime, runtime.events() as reader:
        model = await runtime.load(ROWS, ops=[spy.op], batching=batched, max_queue=1)
        async with open_crowd(spy) as crowd:
            old = [await crowd.start(model.run, row(n)) for n in range(6)]
            await spy.entered(2)
            swap = await crowd.start(model.swap, adding(100))
            await until(lambda: model.version == 2)
            new = await crowd.start(model.run, row(1))
            assert not swap.ended.is_set()
        assert (await model.stats()).completed == 7
    assert [(value_of(c.outcome), c.outcome.version) for c in old] == [(n, 1) for n in range(6)]
    assert (value_of(new.outcome), new.outcome.version, swap.outcome) == (101, 2, None)
    kinds = events.ModelLoaded, events.MemoryReleased, events.ModelUnloaded
    seen = [(kinds.index(type(e)), e.version) async for e in reader if type(e) in kinds]
    assert seen == [(0, 1), (0, 2), (1, 1), (2, 1)]


@pytest.mark.trio_only
async def test_a_queue_that_outlasts_shutdown_timeout_is_answered_in_full(mock_clock):
    turns, mock_clock.rate = threading.Semaphore(0), 1

    @opstage.op("demo", "Turn", "float32 -> float32")
    class Turn:
        def execute(self, ctx):
            assert turns.acquire(timeout=60)
            ctx.output(0, 1)[0] = 0

    async def ask():
        versions.append((await model.run({"x": X})).version)

    versions = []
    async with opstage.open_runtime(shutdown_timeout=1000) as runtime:
        model = await runtime.load(one_op("Turn"), ops=[Turn], max_queue=1)
        async with anyio.create_task_group() as group:
            for _ in range(5):
                group.start_soon(ask)
            await anyio.wait_all_tasks_blocked()
            group.start_soon(model.swap, one_op("Turn"))
            await until(lambda: model.version == 2)
            for answered in range(5):
                await anyio.wait_all_tasks_blocked()
                mock_clock.jump(600)
                await anyio.wait_all_tasks_blocked()
                turns.release()
                await until(lambda before=answered: len(versions) > before)
    assert versions == [1] * 5


async def test_swaps_to_corrupt_files_under_load_fail_no_request(tmp_path):
    path, answers, swapping = tmp_path / "model.onnx", [], True

    async def caller():
        while swapping:
            answers.append(value_of(await model.run(row(0))))

    async with opstage.open_runtime() as runtime:
        model = await runtime.load(adding(1))
        async with anyio.create_task_group() as group:
            for _ in range(8):
                group.start_soon(caller)
            for content in b"", adding(2)[:-20], b"\xff" * 100:
                path.write_bytes(content)
                with pytest.raises(opstage.LoadError, match=r"model\.onnx"):
                    await model.swap(path)
            swapping = False
        assert (set(answers), model.version) == ({1}, 1)
        await model.swap(adding(2))
        assert (value_of(await model.run(row(0))), model.version) == (2, 2)


@pytest.mark.trio_only
@pytest.mark.parametrize(
    ("graph", "words"),
    [
        ("(float[n, 1] a) => (float[n, 1] y) { y = Neg(a) }", "input 'x' is gone"),
        ("(float[n, 1] x) => (float[n, 1] z) { z = Neg(x) }", "output 'y' is gone"),
        ("(double[n, 1] x) => (float[n, 1] y) { y = Cast<to=1>(x) }", "input 'x' was float32"),
        ("(float[n, 1] x) => (double[n, 1] y) { y = Cast<to=11>(x) }", "output 'y' was float32"),
        ("(float[1, 1] x) => (float[1, 1] y) { y = Neg(x) }", r"is now float32\[1, 1\]"),
        ("(float[n, 1] x) => (float[n, 2] y) { y = Concat<axis=1>(x, x) }", "output 'y' was"),
        ("(float[n, 1] x, float k) => (float[n, 1] y) { y = Add(x, k) }", "'k' is now required"),
    ],
)
async def test_a_swap_that_would_break_callers_must_be_asked_for(graph, words):
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(adding(1))
        with pytest.raises(opstage.LoadError, match=f"{words}.*allow_breaking=True"):
            await model.swap(model_of(f"g {graph}"))
        assert (value_of(await model.run(row(0))), model.version) == (1, 1)
        await model.swap(model_of(f"g {graph}"), allow_breaking=True)
        assert model.version == 2


async def test_a_swap_may_add_outputs_and_optional_inputs_and_rename_dimensions():
    wider = model_of("""
        g (float[rows, 1] x, float k) => (float[rows, 1] y, float[rows, 1] z) <float k = {5}>
        { y = Add(x, k)  z = Neg(x) }""")
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(adding(1))
        await model.swap(wider)
        assert value_of(await model.run(row(0))) == 5
        assert [output.name for output in model.outputs] == ["y", "z"]


async def test_warm_up_runs_before_a_version_goes_live():
    spy = Spy(held=True)
    async with opstage.open_runtime(threads=2) as runtime, open_crowd(spy) as crowd:
        model = await runtime.load(adding(1))
        await crowd.start(model.swap, ROWS, ops=[spy.op], warmup=[row(7), row(8)])
        await spy.entered()
        assert (await model.run(row(0))).version == 1
    assert (spy.values, model.version) == ([7, 8], 2)


@pytest.mark.parametrize(("warmup", "words"), [(row(POISON), "poisoned"), ({"z": X}, "no input")])
async def test_a_failed_warm_up_changes_nothing_not_even_the_options(warmup, words):
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(adding(1))
        with pytest.raises(opstage.LoadError, match=f"warm-up.*{words}"):
            await model.swap(ROWS, ops=[Spy().op, scale_library()], warmup=warmup)
        assert not any(library.leases for library in await runtime.libraries())
        assert (value_of(await model.run(row(0))), model.version) == (1, 1)
        await model.swap(adding(2))


async def test_a_cancelled_swap_changes_nothing():
    spy = Spy(held=True, polls=True)
    async with opstage.open_runtime(threads=2) as runtime, open_crowd(spy) as crowd:
        model = await runtime.load(adding(1))
        swap = await crowd.start(model.swap, ROWS, ops=[spy.op], warmup=row(1))
        await spy.entered()
        await swap.cancel()
        await until(lambda: spy.cancelled)
        assert (value_of(await model.run(row(0))), model.version) == (1, 1)
        await model.swap(adding(2))


async def test_every_step_of_a_pinned_loop_runs_on_the_old_version():
    async with opstage.open_runtime() as runtime, runtime.events() as reader:
        model = await runtime.load(adding(1))
        async with model.pin() as pinned:
            state = row(0)
            for step in range(4):
                if step in (1, 2):
                    await model.swap(adding(100 * step))
                outputs = await pinned.run(state)
                state = {"x": outputs["y"]}
            assert (value_of(outputs), outputs.version, pinned.version) == (4, 1, 1)
            assert value_of(await model.run(row(0))) == 200
        with anyio.fail_after(20):
            async for event in reader:
                if event == events.ModelUnloaded(model.name, 1):
                    break
        with pytest.raises(opstage.ClosedError):
            await pinned.run(state)


async def test_swaps_at_once_take_turns():
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(adding(0))
        async with open_crowd() as crowd:
            swaps = [await crowd.start(model.swap, adding(n)) for n in (1, 2, 3)]
        assert [swap.outcome for swap in swaps] == [None] * 3
        assert (value_of(await model.run(row(0))), model.version) == (3, 4)


async def test_unloading_during_a_swap_leaves_neither_version():
    spy = Spy(held=True)
    async with opstage.open_runtime(threads=2) as runtime:
        model = await runtime.load(adding(1))
        async with open_crowd(spy) as crowd:
            swap = await crowd.start(model.swap, ROWS, ops=[spy.op, scale_library()], warmup=row(1))
            await spy.entered()
            await model.unload()
        assert isinstance(swap.outcome, opstage.ClosedError)
        assert not any(library.leases for library in await runtime.libraries())


async def test_a_swap_keeps_every_option_that_it_is_not_given():
    spy = Spy()
    async with opstage.open_runtime(threads=1) as runtime:
        model = await runtime.load(ROWS, ops=[spy.op], batching=batching(), warmup=row(9, rows=3))
        await model.swap(ROWS)
        await together(model, [row(1), row(2)])
        await model.swap(ROWS, batching=None, warmup=None)
        await together(model, [row(1), row(2)])
    assert [rows for rows, _ in spy.shapes] == [3, 3, 2, 1, 1]


async def test_a_kept_library_is_read_again_unless_its_file_has_gone(tmp_path):
    path = shutil.copy(scale_library(0), tmp_path / "libscale.so")
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(one_op(), ops=[path])
        shutil.copy(scale_library(1000), path)
        assert value_of(await model.run(row(1))) == 1
        await model.swap(one_op(factor=2.0))
        assert value_of(await model.run(row(1))) == 1002
        path.unlink()
        await model.swap(one_op(factor=3.0))
        assert value_of(await model.run(row(1))) == 1003


@pytest.mark.trio_only
@pytest.mark.parametrize("size", [1 << 10, 3 << 20], ids=["small", "shared between sessions"])
@pytest.mark.parametrize("external", [False, True], ids=["inline", "external"])
async def test_a_loaded_model_is_unaffected_by_what_happens_to_its_files(size, external, tmp_path):
    proto = onnx.load_from_string(
        model_of("g (int64[n] x) => (float[n] y) { t = Gather(table, x)  y = demo.Scale(t) }")
    )
    proto.graph.initializer.append(numpy_helper.from_array(np.arange(size, dtype="f"), "table"))
    onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=external, location="weights")
    library = shutil.copy(scale_library(), tmp_path / "libscale.so")

    def overwrite(path):
        with path.open("r+b") as file:
            file.write(b"\xff" * path.stat().st_size)

    async with opstage.open_runtime(threads=2) as runtime:
        model = await runtime.load(tmp_path / "model.onnx", ops=[library])
        for harm in overwrite, lambda path: path.write_bytes(b""), lambda path: path.unlink():
            for path in tmp_path.iterdir():
                harm(path)
            request = {"x": [size - 1]}
            answers = [await model.run(request), *await together(model, [request] * 20)]
            assert set(map(value_of, answers)) == {size - 1}
