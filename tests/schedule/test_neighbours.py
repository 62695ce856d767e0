"""Priorities, deadlines and slots, through real models in this process and in a worker."""

import json
import time

import anyio
import pytest

import opstage
from tests.actors.isolation.worker_ops import do, entered, load_do
from tests.crowd import ROWS, Spy, open_crowd, queued, row, value_of
from tests.support import NEG, X, model_of

both = pytest.mark.parametrize("isolate", [False, pytest.param(True, marks=pytest.mark.trio_only)])


async def held(crowd, model, folder, **options):
    """A request that is inside the model's op until the folder has a file called `open`."""
    folder.mkdir(exist_ok=True)
    call = await crowd.start(do, model, "hold", folder, **options)
    await entered(folder)
    return call


async def test_a_short_model_answers_while_another_has_every_slot():
    spy = Spy(held=True)
    async with opstage.open_runtime(threads=2) as runtime, open_crowd(spy) as crowd:
        slow, quick = await runtime.load(ROWS, ops=[spy.op]), await runtime.load(NEG)
        for n in range(6):
            crowd.start_soon(slow.run, row(n))
        await spy.entered(2)
        for _ in range(50):
            assert (await quick.run({"x": X}))["y"][1] == -1
        assert (spy.inside, (await slow.stats()).queue_depth) == (2, 4)


async def test_runs_that_wait_for_an_op_leave_their_slots_to_a_model_that_is_as_slow():
    guarded, other = Spy(held=True, thread_safe=False), Spy(held=True)
    async with opstage.open_runtime(threads=3) as runtime, open_crowd(guarded, other) as crowd:
        first = await runtime.load(ROWS, ops=[guarded.op], priority="high")
        second = await runtime.load(ROWS, ops=[other.op], priority="low")
        calls = [crowd.start_soon(first.run, row(n)) for n in range(20)]
        await guarded.entered()
        calls += [crowd.start_soon(second.run, row(n)) for n in range(20, 24)]
        await other.entered(2)
        await queued(second, 2)
    assert [value_of(call.outcome) for call in calls] == list(range(24))
    assert guarded.most_inside == 1


@both
async def test_max_concurrency_caps_a_models_runs(isolate, tmp_path):
    async with opstage.open_runtime(threads=4) as runtime, open_crowd() as crowd:
        model = await load_do(runtime, isolate=isolate, max_concurrency=1)
        await held(crowd, model, tmp_path)
        await crowd.start(do, model, "pid", priority="high")
        stats = await model.stats()
        (tmp_path / "open").touch()
    assert (stats.running, stats.queue_depth) == (1, 1)


@both
async def test_a_high_request_passes_a_full_queue_of_low_ones(isolate, tmp_path):
    async with opstage.open_runtime(threads=1) as runtime, open_crowd() as crowd:
        model = await load_do(runtime, isolate=isolate, priority="low", max_queue=2)
        await held(crowd, model, tmp_path)
        low = [await crowd.start(do, model, "pid") for _ in range(4)]
        with pytest.raises(opstage.OverloadedError):
            await do(model, "pid", wait=False)
        assert await do(model, "pid", priority="high", wait=False)
        assert not any(call.ended.is_set() for call in low)
        (tmp_path / "open").touch()
        for call in low:
            await call.wait()
        stats = await model.stats()
    counts = {name: latency.count for name, latency in stats.queue_latency_by_priority.items()}
    assert (counts, stats.queue_latency.count) == ({"high": 1, "normal": 0, "low": 5}, 6)


@both
async def test_timeout_raises_and_cancels_the_request(isolate, tmp_path):
    async with opstage.open_runtime(threads=1) as runtime, open_crowd() as crowd:
        model = await load_do(runtime, isolate=isolate)
        await held(crowd, model, tmp_path)
        with pytest.raises(TimeoutError, match=r"model 'do' gave no answer within .* 0\.01 s"):
            await do(model, "pid", timeout=0.01)
        stats = await model.stats()
        (tmp_path / "open").touch()
        assert await do(model, "pid", timeout=30)
    assert (stats.cancelled, stats.queue_depth) == (1, 0)


async def take_a_while(crowd, model, folder, seconds):
    """So that the scheduler expects every request to take this long."""
    call = await held(crowd, model, folder)
    await anyio.sleep(seconds)
    (folder / "open").touch()
    await call.wait()


@both
@pytest.mark.parametrize("how", ["scope", "timeout"])
async def test_what_cannot_finish_in_time_is_not_started_while_others_wait(isolate, how, tmp_path):
    async def hurried():
        timeout = 30 if how == "timeout" else None
        with anyio.fail_after(30 if how == "scope" else None):
            await do(model, "hold", tmp_path / "late", *ballast, timeout=timeout)

    ballast = [""] * 10_000  # Cost is taken to grow with size, so this would take minutes.
    (tmp_path / "late").mkdir()
    (tmp_path / "patient").mkdir()
    async with opstage.open_runtime(threads=1) as runtime, open_crowd() as crowd:
        model = await load_do(runtime, isolate=isolate)
        await take_a_while(crowd, model, tmp_path / "first", 0.3)
        async with runtime.trace(tmp_path / "trace.json"):
            await held(crowd, model, tmp_path / "second")
            late, patient = (
                await crowd.start(hurried),
                await crowd.start(do, model, "hold", tmp_path / "patient", *ballast),
            )
            await model.stats()  # A worker has seen both once it answers this.
            (tmp_path / "second" / "open").touch()
            await entered(tmp_path / "patient")
            assert not late.ended.is_set()
            await late.cancel()
            await model.stats()
            (tmp_path / "patient" / "open").touch()
            await patient.wait()
            stats = await model.stats()
    assert not (tmp_path / "late" / "entered").exists()
    assert (stats.completed, stats.dropped, stats.cancelled) == (3, 1, 0)
    events = json.loads((tmp_path / "trace.json").read_bytes())["traceEvents"]
    waits = sorted(event["name"] for event in events if event["ph"] == "b")
    assert waits == ["do: dropped for its deadline", *["do: queued: normal"] * 2]


async def test_a_request_whose_deadline_is_put_off_is_answered(tmp_path):
    async def hurried():
        with scope:
            return await do(model, "hold", tmp_path / "first")

    async with opstage.open_runtime(threads=1) as runtime, open_crowd() as crowd:
        model = await load_do(runtime, isolate=False)
        await take_a_while(crowd, model, tmp_path / "first", 0.4)
        await held(crowd, model, tmp_path / "second")
        scope = anyio.move_on_after(0.15)
        late = await crowd.start(hurried)
        scope.deadline += 60
        await crowd.start(do, model, "hold", tmp_path / "first")
        (tmp_path / "second" / "open").touch()
    assert isinstance(late.outcome, int) and not scope.cancelled_caught


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"priority": "urgent"}, ValueError),
        ({"priority": 0}, ValueError),
        ({"timeout": "1"}, TypeError),
    ],
)
async def test_a_bad_priority_or_timeout_is_named(options, error):
    async with opstage.open_runtime() as runtime:
        with pytest.raises(error, match=next(iter(options))):
            await runtime.load(NEG, **options)
        with pytest.raises(error, match=next(iter(options))):
            await (await runtime.load(NEG)).run({"x": X}, **options)


async def test_a_low_run_yields_to_a_high_one_between_nodes_and_still_gets_to_its_end():
    nodes = " ".join(f"t{n + 1} = Sin(t{n})" for n in range(3))
    chain = model_of(f"""g (float[n, 1] x) => (float[n, 1] y, float[n, 1] t3)
        {{ t0 = demo.Spy(x) {nodes} y = Identity(t1) }}""")
    low, high = Spy(held=True), Spy(held=True)
    async with opstage.open_runtime(threads=1) as runtime, open_crowd(low, high) as crowd:
        bulk = await runtime.load(chain, ops=[low.op], priority="low")
        urgent = await runtime.load(ROWS, ops=[high.op], priority="high")
        call = await crowd.start(bulk.run, row(0))
        await low.entered()
        await crowd.start(urgent.run, row(1))
        await high.entered()
        released = time.monotonic()
        low.release()
        assert (value_of(await call.wait()), high.inside) == (0, 1)
        assert time.monotonic() - released >= 0.04
