"""What happens when a worker crashes, is killed, hangs or talks nonsense."""

import asyncio
import errno
import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

import anyio
import msgspec
import numpy as np
import onnx
import pytest

import opstage
from opstage.actors.isolation.host import budget, remote
from opstage.actors.isolation.wire import protocol
from opstage.actors.isolation.wire.tagged import Tensor
from opstage.events import ActorFailed, BatchingStopped, ModelUnloaded, WorkerDied, WorkerStarted
from tests.actors.isolation.worker_ops import (
    Centre,
    Fussy,
    alive,
    do,
    entered,
    footprint,
    kill_worker,
    load_do,
    next_event,
)
from tests.crowd import open_crowd
from tests.support import NEG, X, build, model_of, one_op, scale_library, until

ROOT = Path(__file__).parents[3]
CRASH = """
struct Crash {
  void execute(opstage::Context& ctx) {
    auto x = ctx.input<float>(0);
    if (x[0] < 0) *static_cast<volatile int*>(nullptr) = 1;
    ctx.output<float>(0, x.shape())[0] = 1;
  }
};
OPSTAGE_OP(Crash, "demo", "Crash", "float32 -> float32");
"""


@pytest.fixture
def orders(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSSY", str(tmp_path / "orders"))
    return tmp_path / "orders"


async def test_a_segfault_fails_its_request_and_no_other_model():
    library = build(CRASH)
    async with opstage.open_runtime() as runtime:
        other = await runtime.load(NEG)
        model = await runtime.load(one_op("Crash"), name="c", ops=[library], isolate=True)
        with pytest.raises(
            opstage.WorkerDiedError, match="model 'c' was killed by SIGSEGV"
        ) as died:
            await model.run({"x": X - 1})
        assert died.value.signal == signal.SIGSEGV
        assert (await other.run({"x": X}))["y"][1] == -1
        outputs = await model.run({"x": X})
        assert (outputs["y"][0], outputs.version) == (1, 1)


@pytest.mark.trio_only
async def test_an_exit_fails_all_in_flight_and_later_requests_wait_within_max_queue(tmp_path):
    async def bystander():
        with pytest.raises(opstage.WorkerDiedError, match="exited with status 3") as died:
            await do(model, "hold", tmp_path)
        assert died.value.signal is None

    async with opstage.open_runtime(threads=2) as runtime, anyio.create_task_group() as tasks:
        model = await load_do(runtime, max_queue=1)
        child = await do(model, "spawn")
        tasks.start_soon(bystander)
        await entered(tmp_path)
        with pytest.raises(opstage.WorkerDiedError):
            await do(model, "exit")
        tasks.start_soon(lambda: do(model, "pid", wait=False))
        await anyio.wait_all_tasks_blocked()
        with pytest.raises(opstage.OverloadedError):
            await do(model, "pid", wait=False)
        await until(lambda: not alive(child))
        await model.unload()  # It still answers the request that it has admitted.


@pytest.mark.trio_only
@pytest.mark.parametrize("status", [0, 3])
async def test_an_exit_during_an_unload_is_reported(tmp_path, status):
    async with opstage.open_runtime() as runtime, runtime.events() as events:
        model = await load_do(runtime)
        async with anyio.create_task_group() as tasks:

            @tasks.start_soon
            async def _():
                await entered(tmp_path)
                tasks.start_soon(model.unload)
                await anyio.wait_all_tasks_blocked()
                (tmp_path / "open").touch()

            with pytest.raises(opstage.WorkerDiedError):
                await do(model, "exit_later", tmp_path, status)
    assert f"exited with status {status}" in (await next_event(events, WorkerDied)).reason


@pytest.mark.parametrize(
    "kills", [2, pytest.param(20, marks=[pytest.mark.trio_only, pytest.mark.slow])]
)
async def test_kills_under_load_leave_nothing_hanging_and_nothing_behind(kills):
    counts = {"answered": 0, "died": 0}

    async def caller(size):
        x = np.arange(size, dtype=np.float32)
        while not finished:
            try:
                assert np.array_equal((await model.run({"x": x}))["y"], -x)
                counts["answered"] += 1
            except opstage.WorkerDiedError as error:
                assert error.signal == signal.SIGKILL
                counts["died"] += 1

    async def bystander(other):
        while not finished:
            assert (await other.run({"x": X}))["y"][1] == -1
            await anyio.sleep(0.005)

    finished, shared = False, set(os.listdir("/dev/shm"))
    async with opstage.open_runtime() as runtime, AsyncExitStack() as stack:
        others = [await runtime.load(NEG, isolate=isolate) for isolate in (False, kills > 2)]
        events = await stack.enter_async_context(runtime.events())
        before = footprint()
        model = await runtime.load(NEG, isolate=True)
        loaded = footprint()
        async with anyio.create_task_group() as tasks:
            for other in others:
                tasks.start_soon(bystander, other)
            for size in (4, 4, 4, 10_000, 100_000, 100_000, 1_100_000):
                tasks.start_soon(caller, size)
            for _ in range(kills):
                pid = (await next_event(events, WorkerStarted)).pid
                goal = counts["answered"] + 10
                await until(lambda goal=goal: counts["answered"] >= goal)
                os.kill(pid, signal.SIGSTOP)  # So that it has a request when it dies.
                await anyio.sleep(0.02)
                os.kill(pid, signal.SIGKILL)
            await next_event(events, WorkerDied)
            finished = True
        assert (await model.run({"x": X}))["y"][1] == -1
        stats = await model.stats()
        assert (stats.completed, stats.failed) == (counts["answered"] + 1, counts["died"])
        assert stats.failed
        descriptors, children, mappings = footprint()
        assert (len(descriptors), len(children), mappings) == (*map(len, loaded[:2]), loaded[2])
        await model.unload()
        assert footprint() == before
    assert not [name for name in set(os.listdir("/dev/shm")) - shared if "opstage" in name]


@pytest.mark.trio_only
async def test_a_restart_uses_the_bytes_first_loaded(tmp_path, monkeypatch):
    proto = onnx.load_from_string(
        model_of("g (float[n] x) => (float[n] y) { s = demo.Scale(x) y = Add(s, w) }")
    )
    weights = np.arange(500_000, dtype=np.float32)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    monkeypatch.chdir(tmp_path)
    onnx.save(proto, "m.onnx", save_as_external_data=True, location="w.bin")
    Path("ops.so").write_bytes(scale_library(70).read_bytes())
    async with opstage.open_runtime() as runtime, runtime.events() as events:
        model = await runtime.load("m.onnx", ops=["ops.so"], isolate=True)
        Path("m.onnx").unlink()
        Path("w.bin").write_bytes(b"")
        Path("ops.so").write_bytes(scale_library(71).read_bytes())
        await kill_worker(events)
        np.testing.assert_array_equal((await model.run({"x": weights}))["y"], 2 * weights + 70)


@pytest.mark.trio_only
@pytest.mark.slow
async def test_a_model_that_cannot_restart_fails_clearly_and_can_be_swapped(orders):
    async with opstage.open_runtime() as runtime, runtime.events() as events:
        model = await load_do(runtime, Fussy)
        orders.write_text("fail key")
        await kill_worker(events)
        for _ in range(2):
            with pytest.raises(opstage.ClosedError, match=r"died 4 times.*KeyError"):
                await do(model, "pid")
        assert not (await next_event(events, ActorFailed)).restarted
        orders.unlink()
        await model.swap(opstage.op_model("demo", "Do", "string -> int64"), allow_breaking=True)
        assert (await model.run({"x": ["pid"]})).version == 2


@pytest.mark.trio_only
@pytest.mark.slow
async def test_a_restart_that_hangs_is_given_up(orders, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "RESTART_TIMEOUT", 1)
    monkeypatch.setattr(budget, "MAX_FAILED_LOADS", 1)
    async with opstage.open_runtime() as runtime, runtime.events() as events:
        model = await load_do(runtime, Fussy)
        orders.write_text(f"hold {tmp_path}")
        await kill_worker(events)
        with pytest.raises(opstage.ClosedError, match="it took over"):
            await do(model, "pid")


@pytest.mark.parametrize(
    ("death", "allowed"),
    [((signal.SIGKILL, False), 30), ((signal.SIGSEGV, False), 10), ((signal.SIGKILL, True), 3)],
)
def test_the_budget_counts_only_deaths_in_a_row(death, allowed):
    spending = budget.Budget()
    for _ in range(3):
        assert all(spending.spend(*death) for _ in range(allowed - 1))
        spending.refill()
    assert [spending.spend(*death) for _ in range(allowed)][-2:] == [True, False]


@pytest.mark.trio_only
async def test_a_crash_while_loading_is_a_load_error(orders):
    orders.write_text("segfault")
    async with opstage.open_runtime() as runtime:
        with pytest.raises(opstage.LoadError, match="killed by SIGSEGV as it loaded"):
            await load_do(runtime, Fussy)


@pytest.mark.trio_only
@pytest.mark.slow
async def test_a_load_that_is_cut_short_leaves_no_worker_and_no_file(
    orders, tmp_path, monkeypatch, mock_clock
):
    async def pass_the_deadline_as_the_worker_starts():
        await until(lambda: footprint()[1] - before[1])
        mock_clock.jump(100)

    mock_clock.rate = 1
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    orders.write_text(f"hog {tmp_path}")
    async with opstage.open_runtime() as runtime, runtime.events() as events:
        before = footprint()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(load_do, runtime, Fussy)
            await entered(tmp_path)
            assert list(temporary.iterdir())
            tasks.cancel_scope.cancel()
        await next_event(events, ModelUnloaded)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(pass_the_deadline_as_the_worker_starts)
            with pytest.raises(opstage.LoadTimeoutError):
                await load_do(runtime, Fussy, timeout=100)
        await next_event(events, ModelUnloaded)
        assert footprint() == before
    assert not list(temporary.iterdir())


async def cancel_once_entered(model, command, folder):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(do, model, command, folder)
        await entered(folder)
        tasks.cancel_scope.cancel()
    (folder / "entered").unlink()


@pytest.mark.trio_only
@pytest.mark.parametrize("deaf", ["hold", pytest.param("hog", marks=pytest.mark.slow)])
async def test_only_an_op_that_ignores_cancellation_is_killed(tmp_path, deaf):
    async with (
        opstage.open_runtime(threads=1, shutdown_timeout=0.5) as runtime,
        runtime.events() as events,
    ):
        model = await load_do(runtime)
        first = await do(model, "pid")
        await cancel_once_entered(model, "heed", tmp_path)
        with anyio.move_on_after(0.7):
            raise AssertionError(await next_event(events, WorkerDied))
        await cancel_once_entered(model, deaf, tmp_path)
        assert await do(model, "pid") != first  # It was queued behind that op, and is not lost.
        assert "ignoring a cancellation" in (await next_event(events, WorkerDied)).reason
        assert not alive(first)


@pytest.mark.trio_only
@pytest.mark.slow
async def test_a_patient_request_gets_longer_after_each_kill_for_another(tmp_path):
    (patient := tmp_path / "patient").mkdir()
    async with (
        opstage.open_runtime(threads=2, shutdown_timeout=0.5) as runtime,
        runtime.events() as events,
        open_crowd() as crowd,
    ):
        model = await load_do(runtime)
        call = await crowd.start(do, model, "hold", patient)
        for grace in 0.5, 2:
            await entered(patient)
            (patient / "entered").unlink()
            await cancel_once_entered(model, "hold", tmp_path)
            assert f"cancellation for {grace} s" in (await next_event(events, WorkerDied)).reason
        (patient / "open").touch()
        assert await call.wait() == await do(model, "pid")


@pytest.mark.trio_only
async def test_a_restart_waits_out_a_shortage_and_spends_nothing_on_it(monkeypatch):
    def refuse():
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    monkeypatch.setattr(budget, "_FIRST_PAUSE", 1e-5)
    monkeypatch.setattr(budget, "_LONGEST_PAUSE", 0.05)
    async with opstage.open_runtime() as runtime, runtime.events() as events:
        model = await load_do(runtime)
        with monkeypatch.context() as patch:
            patch.setattr("opstage.actors.isolation.host.connection.socket_pair", refuse)
            await kill_worker(events)
            for _ in range(3):
                with pytest.raises(opstage.OverloadedError, match="Too many open files"):
                    await do(model, "pid")
        assert model.ready and await do(model, "pid")


def test_restarts_back_off_until_an_answer_comes():
    spending, pauses = budget.Budget(), []
    while spending.spend(signal.SIGSEGV, False):
        pauses.append(spending.pause)
    spending.refill()
    assert [*pauses, spending.pause] == [0, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 2, 2, 0]


@pytest.mark.trio_only
async def test_a_new_worker_knows_that_batching_has_stopped_and_does_not_say_so_again():
    source = model_of("g (float[n, s] x) => (float[n, s] y) { y = demo.Centre(x) }")
    options = {"ops": [Centre], "batching": opstage.Batching(), "isolate": True}
    async with opstage.open_runtime() as runtime, runtime.events() as events:
        model = await runtime.load(source, warmup={"x": np.eye(4, dtype="f")}, **options)
        before = (await model.stats()).batching
        await kill_worker(events)
        await model.run({"x": np.eye(4, dtype="f")})
        assert (before.state, (await model.stats()).batching) == ("single", before)
    assert [event async for event in events if isinstance(event, BatchingStopped)] == []


async def test_shutdown_timeout_kills_a_worker_that_will_not_end(tmp_path):
    async def stuck():
        with pytest.raises(opstage.ClosedError, match="shutdown_timeout"):
            await do(model, "hog", tmp_path)

    async with (
        anyio.create_task_group() as tasks,
        opstage.open_runtime(shutdown_timeout=0.05) as runtime,
    ):
        model = await load_do(runtime)
        pid = await do(model, "pid")
        tasks.start_soon(stuck)
        await entered(tmp_path)
    assert not os.path.exists(f"/proc/{pid}")


@pytest.mark.trio_only
async def test_a_stopped_worker_holds_up_neither_the_loop_nor_the_figures(monkeypatch):
    monkeypatch.setattr(remote, "PATIENCE", 0.05)
    x = np.ones(10_000, np.float32)
    async with opstage.open_runtime() as runtime, runtime.events() as events:
        model = await runtime.load(NEG, isolate=True)
        pid = (await next_event(events, WorkerStarted)).pid
        os.kill(pid, signal.SIGSTOP)
        async with anyio.create_task_group() as tasks:
            for _ in range(100):
                tasks.start_soon(model.run, {"x": x})
            await anyio.wait_all_tasks_blocked()
            assert (await model.stats()).completed == 0
            assert await runtime.memory_stats() is not None
            os.kill(pid, signal.SIGCONT)
        assert (await model.stats()).completed == 100


def answer(tensor):
    return msgspec.msgpack.encode(protocol.Inferred(1, {"pid": tensor})).hex()


@pytest.mark.trio_only
@pytest.mark.slow
async def test_garbage_from_a_worker_ends_only_that_worker():
    garbage = [
        ["c1ff00"],
        [answer(Tensor("int64", (1 << 40,), bytearray(8)))],
        [answer(Tensor("string", (1,), bytearray(b"12345678")))],
        [answer(Tensor("int64", (1,), 0)), "unsealed"],
    ]
    async with opstage.open_runtime() as runtime:
        model = await load_do(runtime)
        for arguments in garbage:
            with pytest.raises(opstage.WorkerDiedError, match="corrupt message"):
                await do(model, "babble", *arguments)
        assert await do(model, "pid")


@pytest.mark.trio_only
def test_a_loop_that_ends_around_an_open_runtime_shuts_its_worker_down_in_order(caplog):
    async def main():
        return await do(await load_do(await unclosed.__aenter__()), "pid")

    unclosed, before = opstage.open_runtime(), footprint()
    with caplog.at_level(logging.DEBUG, "opstage"):
        pid = asyncio.run(main())
    assert not alive(pid) and footprint()[1] == before[1]
    assert re.search("StreamDestroyed.*MemoryReleased.*ModelUnloaded", caplog.text, re.DOTALL)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


FORKING = """
import asyncio, opstage, os, sys
from tests.actors.isolation.worker_ops import do, load_do

async def main():
    async with opstage.open_runtime() as runtime:
        model = await load_do(runtime)
        pid = await do(model, "pid")
        if not (child := os.fork()):
            return
        assert os.waitpid(child, 0)[1] == 0
        assert await do(model, "pid") == pid

asyncio.run(main())
"""


@pytest.mark.trio_only
@pytest.mark.slow
def test_a_forked_child_that_ends_leaves_its_parents_worker_alone():
    subprocess.run([sys.executable, "-c", FORKING], cwd=ROOT, check=True, timeout=60)


@pytest.mark.trio_only
async def test_a_worker_outlives_sigterm_and_restarts_with_the_ops_of_its_load(
    tmp_path, monkeypatch
):
    (tmp_path / "deployed_sign.py").write_text("SIGN = 1")
    (tmp_path / "deployed_ops.py").write_text(
        "import os, deployed_sign, opstage\n"
        "@opstage.op('demo', 'Pid', 'float32 -> int64')\n"
        "class Pid:\n"
        "    def execute(self, ctx): ctx.output(0, 1)[0] = deployed_sign.SIGN * os.getpid()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    from deployed_ops import Pid

    async def pid():
        return int((await model.run({"x": X}))["y"][0])

    async with opstage.open_runtime() as runtime, runtime.events() as events:
        model = await runtime.load(one_op("Pid", "float32 -> int64"), ops=[Pid], isolate=True)
        first = (await next_event(events, WorkerStarted)).pid
        os.kill(first, signal.SIGTERM)
        assert await pid() == first

        (tmp_path / "deployed_sign.py").write_text("SIGN = -1")
        (tmp_path / "deployed_ops.py").unlink()
        os.kill(first, signal.SIGKILL)
        assert (await next_event(events, WorkerDied)).signal == signal.SIGKILL
        assert await pid() == (await next_event(events, WorkerStarted)).pid


HOST = """
import anyio, opstage, os, signal, sys
from tests.actors.isolation.worker_ops import do, load_do

async def main():
    async with opstage.open_runtime() as runtime:
        model = await load_do(runtime)
        with anyio.open_signal_receiver(signal.SIGINT) as signals:
            print(await do(model, "pid"), flush=True)
            await anext(signals)
        print(await do(model, "pid"), flush=True)
        print(await do(model, "spawn"), flush=True)
        if not os.fork():  # It outlives the host, as one of a multiprocessing pool would.
            os._exit(len(sys.stdin.read()))
        await do(model, "hog", sys.argv[1])

anyio.run(main)
"""


@pytest.mark.trio_only
@pytest.mark.slow
async def test_a_worker_ignores_ctrl_c_and_dies_with_its_host_as_do_its_children(tmp_path):
    command = [sys.executable, "-c", HOST, tmp_path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, process_group=0, **pipes) as host:
        try:
            pid = int(host.stdout.readline())
            os.killpg(host.pid, signal.SIGINT)
            assert int(host.stdout.readline()) == pid
            child = int(host.stdout.readline())
            await entered(tmp_path)
        finally:
            host.kill()
        await until(lambda: not alive(pid) and not alive(child))
