"""A kernel that ruins the GPU's context does so for its whole process, so each test has one."""

import subprocess
import sys

import pytest

import opstage
from tests.cuda import gpu
from tests.cuda.gpu import answer, open_gpu, twice
from tests.serving.servers import client_of, request
from tests.support import NEG, X, model_of

pytestmark = pytest.mark.gpu


async def every_request_fails_and_nothing_hangs():
    async with open_gpu() as runtime:
        model, other = await twice(runtime, "crash"), await twice(runtime, "sum")
        await answer(other)
        assert other.ready
        with pytest.raises(opstage.DeviceLostError, match="CUDA_ERROR_ILLEGAL_ADDRESS"):
            await answer(model)
        before = gpu.SIMULATED and gpu.counts()
        assert not other.ready
        assert f"{gpu.DEVICE} has failed" in other.why_not_ready
        with pytest.raises(opstage.DeviceLostError, match="the device is gone"):
            await answer(other)
        with pytest.raises(opstage.LoadError, match="the device is gone"):
            await runtime.load(NEG)
    assert before == (gpu.SIMULATED and gpu.counts()), "the lost device was called"
    with pytest.raises(opstage.LoadError, match="only a new process"):
        async with open_gpu():
            pass
    async with opstage.open_runtime() as runtime:
        assert await answer(await runtime.load(NEG)) == [0, -1, -2, -3]


async def the_server_is_not_ready_and_blames_no_client():
    probes = "/v2/health/live", "/v2/health/ready", "/v2/models/other/ready"
    async with open_gpu() as runtime, client_of(opstage.asgi_app(runtime)) as client:
        await twice(runtime, "crash", name="crash")
        await runtime.load(NEG, name="other", batching=opstage.Batching())
        assert [(await client.get(probe)).status_code for probe in probes] == [200, 200, 200]
        for name in "crash", "other":
            response = await client.post(f"/v2/models/{name}/infer", json=request([1]))
            assert (response.status_code, "device is gone" in response.text) == (503, True)
        assert [(await client.get(probe)).status_code for probe in probes] == [200, 503, 503]
        index = (await client.post("/v2/repository/index")).json()
        assert [entry["state"] for entry in index] == ["UNAVAILABLE"] * 2


async def a_tensor_is_not_blamed_when_its_library_meets_the_failure_first():
    async with open_gpu() as runtime:
        model, x = await runtime.load(NEG), gpu.Tensor(X)
        with gpu.context():
            gpu.ruin(x.stream)
        with pytest.raises(opstage.DeviceLostError):
            await answer(model, x)
        assert not model.ready


@pytest.mark.parametrize(
    "scene",
    [
        every_request_fails_and_nothing_hangs,
        the_server_is_not_ready_and_blames_no_client,
        a_tensor_is_not_blamed_when_its_library_meets_the_failure_first,
    ],
)
def test_once_the_context_is_ruined(scene):
    code = f"import anyio, tests.cuda.test_lost as t; anyio.run(t.{scene.__name__})"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=gpu.HERE.parents[1])


async def test_a_worker_that_ruins_its_context_is_replaced():
    graph = model_of('g (float[n] x) => (float[n] y) { y = demo.Twice <how="crash"> (x) }')
    async with open_gpu() as runtime:
        model = await runtime.load(graph, ops=[gpu.ops()], isolate=True)
        with pytest.raises(opstage.DeviceLostError):
            await answer(model)
        assert model.ready
        assert await answer(model, X[:0]) == []  # It launches no kernel for that.
