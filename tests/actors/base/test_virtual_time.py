"""Under trio's autojump clock, the work of our threads and workers takes no time."""

import time

import httpx
import numpy as np
import pytest
import trio

import opstage
from opstage.actors.base import virtual_time
from opstage.testing import FakeModel, checked_runtime
from tests.support import NEG, Gate, X

pytestmark = pytest.mark.trio_only


@pytest.fixture(autouse=True)
def _any_machine_is_fast_enough(monkeypatch):
    monkeypatch.setattr(virtual_time, "STANDSTILL", 1000)


@pytest.mark.parametrize("options", [{}, {"lazy": True}, {"isolate": True}], ids=str)
async def test_a_models_whole_life_takes_no_time(options, autojump_clock, tmp_path):
    with trio.fail_after(0.001):
        async with checked_runtime() as runtime, runtime.trace(tmp_path / "trace.json"):
            model = await runtime.load(NEG, **options)
            assert (await model.run({"x": X}))["y"][1] == -1
            await model.swap(NEG, isolate=False)
            assert (await model.stats()).completed == 1
            await model.unload()
    assert (trio.current_time(), autojump_clock.autojump_threshold) == (0, 0)


@pytest.mark.slow
async def test_time_passes_beside_idle_runtimes_and_workers(autojump_clock):
    async with checked_runtime() as one:
        model = await one.load(NEG, isolate=True)
        async with checked_runtime() as other:
            await other.load(NEG)
            await trio.sleep(3600)
        await model.run({"x": X}, timeout=0.001)
        await trio.sleep(3600)
    assert trio.current_time() == 7200


async def test_the_http_apps_threads_take_no_time(autojump_clock):
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [10**5], "data": [1] * 10**5}]}
    async with checked_runtime() as runtime:
        await runtime.load(NEG, name="neg")
        transport = httpx.ASGITransport(opstage.asgi_app(runtime))
        async with httpx.AsyncClient(transport=transport, base_url="http://app") as client:
            with trio.fail_after(0.001):
                assert (await client.post("/v2/models/neg/infer", json=body)).status_code == 200
                assert (await client.get("/metrics")).status_code == 200


async def test_slow_runs_queue_and_time_out_on_the_virtual_clock(autojump_clock):
    async def call(**options):
        try:
            await model.run({"x": X}, **options)
            ends.append((trio.current_time(), "answered"))
        except (TimeoutError, opstage.OverloadedError) as error:
            ends.append((trio.current_time(), type(error).__name__))

    def slow_in_real_time_too(x):
        time.sleep(0.005)
        return x

    ends = []
    async with checked_runtime(threads=2) as runtime, trio.open_nursery() as nursery:
        fake = FakeModel(slow_in_real_time_too, delay=600)
        model = await fake.load(runtime, max_concurrency=1, max_queue=2)
        for options in {"timeout": 100}, {}, {}, {"wait": False}:
            nursery.start_soon(lambda options=options: call(**options))
            await trio.sleep(1)
    assert ends == [
        (3, "OverloadedError"),
        (100, "TimeoutError"),
        (700, "answered"),
        (1300, "answered"),
    ]


async def test_a_swap_waits_for_a_slow_run_in_virtual_time(autojump_clock):
    async with checked_runtime(threads=2) as runtime, trio.open_nursery() as nursery:
        model = await FakeModel(np.negative, delay=20).load(runtime)
        nursery.start_soon(model.run, {"x": X})
        await trio.sleep(1)
        await FakeModel(np.abs).swap(model)
        assert trio.current_time() == 20


async def test_a_deadline_still_ends_the_wait_for_work_that_hangs(autojump_clock, monkeypatch):
    async with checked_runtime() as runtime:
        model = await runtime.load((gate := Gate()).model, ops=[gate.op])
        with monkeypatch.context() as patch, pytest.raises(TimeoutError):
            patch.setattr(virtual_time, "STANDSTILL", 0)
            await model.run({"x": X}, timeout=0.01)
        gate.open()


async def test_a_threshold_that_is_set_later_is_honoured(mock_clock):
    async with checked_runtime() as runtime:
        mock_clock.autojump_threshold = 0
        await runtime.load(NEG)
        await trio.sleep(3600)
    assert (trio.current_time(), mock_clock.autojump_threshold) == (3600, 0)
