"""A model's figures and the library's logging, in this process and in a worker."""

import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

import anyio
import numpy as np
import pytest

import opstage
from opstage.events import WorkerDied
from tests.actors.isolation.worker_ops import DO, counts, do, entered, load_do, next_event
from tests.support import model_of, until

both = pytest.mark.parametrize("isolate", [False, pytest.param(True, marks=pytest.mark.trio_only)])


@both
async def test_each_request_is_counted_once_across_swaps(isolate, tmp_path):
    async with opstage.open_runtime(threads=1) as runtime:
        model = await load_do(runtime, isolate=isolate)
        assert await model.stats() == opstage.ModelStats()
        with pytest.raises(opstage.RunError):
            await do(model, "fail", "key")
        with pytest.raises(opstage.InvalidInputError):
            await model.run({})
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(do, model, "hold", tmp_path)
            await entered(tmp_path)
            tasks.start_soon(do, model, "pid")
            async with anyio.create_task_group() as doomed:
                doomed.start_soon(do, model, "pid")
                await anyio.wait_all_tasks_blocked()
                stats = await model.stats()
                assert (stats.running, stats.queue_depth) == (1, 2)
                doomed.cancel_scope.cancel()
            await anyio.sleep(0.02)  # The least that one run takes, and that one request waits.
            (tmp_path / "open").touch()
        before = await model.stats()
        assert counts(before) == (2, 1, 1, 1)
        assert (before.running, before.queue_depth, before.batch_sizes) == (0, 0, {1: 3})
        for latency in (before.queue_latency, before.run_latency):
            assert latency.count == 3
            assert latency.total >= 0.02 and latency.quantile(1) >= 0.02
        await model.swap(DO)
        assert await model.stats() == before
        await do(model, "pid")
        after = await model.stats()
        assert (counts(after), after.run_latency.count) == ((3, 1, 1, 1), 4)


@both
async def test_batch_sizes_account_for_every_row(isolate):
    slow = model_of("g (float[n, 64, 64] x) => (float[n, 64, 64] y) { y = MatMul(x, x) }")

    async def call(value):
        outputs = await model.run({"x": np.full((1, 64, 64), value, np.float32)})
        assert (outputs["y"] == 64 * value**2).all()

    async with opstage.open_runtime(threads=1) as runtime:
        model = await runtime.load(slow, batching=opstage.Batching(8), isolate=isolate)
        sent = 0
        while max((stats := await model.stats()).batch_sizes, default=1) == 1:
            async with anyio.create_task_group() as tasks:
                for value in range(100):
                    tasks.start_soon(call, value)
            sent += 100
    assert sum(size * runs for size, runs in stats.batch_sizes.items()) == stats.completed == sent
    assert max(stats.batch_sizes) <= 8
    assert stats.queue_latency.count == sent
    assert stats.run_latency.count == sum(stats.batch_sizes.values())


@pytest.mark.trio_only
async def test_figures_survive_a_death_and_it_is_logged_as_a_warning(caplog):
    caplog.set_level(logging.DEBUG, "opstage")
    async with opstage.open_runtime() as runtime, runtime.events() as events:
        model = await load_do(runtime)
        pid = await do(model, "pid")
        before = await model.stats()
        os.kill(pid, signal.SIGKILL)
        assert (await next_event(events, WorkerDied)).signal == signal.SIGKILL
        assert await model.stats() == before
        await do(model, "pid")
        after = await model.stats()
        assert (after.completed, after.run_latency.count) == (2, 2)
    (warning,) = [r.getMessage() for r in caplog.records if r.levelno > logging.DEBUG]
    assert "killed by SIGKILL" in warning
    assert "ModelLoaded" in caplog.text and "StreamDestroyed" in caplog.text


@pytest.mark.trio_only
async def test_an_isolated_ops_records_reach_the_hosts_loggers(caplog):
    caplog.set_level(logging.INFO, "demo")
    async with opstage.open_runtime() as runtime:
        pid = await do(await load_do(runtime), "log", "100%s é")
        await until(lambda: "failed" in caplog.text)
    info, error = caplog.records
    assert (info.name, info.levelname, info.message) == ("demo.ops", "INFO", "100%s é \\udcff")
    assert (info.process, info.processName, info.funcName) == (pid, "worker of do", "log")
    assert error.levelno == logging.ERROR and "KeyError: 'k'" in error.message


NOISY = """
import anyio, contextlib, opstage
from tests.actors.isolation.worker_ops import do, load_do

async def main():
    async with opstage.open_runtime() as runtime:
        for isolate in (False, True):
            model = await load_do(runtime, name=str(isolate), isolate=isolate)
            with contextlib.suppress(opstage.RunError):
                await do(model, "fail", "key")
        with contextlib.suppress(opstage.WorkerDiedError):
            await do(model, "segfault")
        await do(model, "pid")

anyio.run(main)
"""


@pytest.mark.trio_only
@pytest.mark.slow
async def test_nothing_is_printed_unless_logging_is_set_up():
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONFAULTHANDLER"}
    result = await anyio.run_process(
        [sys.executable, "-c", NOISY],
        cwd=Path(__file__).parents[2],
        env=environment,
        stderr=subprocess.STDOUT,
        check=False,
    )
    assert (result.stdout, result.returncode) == (b"", 0)
