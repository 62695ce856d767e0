"""Triton's sequence parameters."""

from contextlib import asynccontextmanager

import anyio
import numpy as np
import onnxruntime
import pytest
import tritonclient.http as triton

import opstage
from bench import harness
from tests.serving.servers import SUM, client_of, command, request, triton_input
from tests.support import NEG


@asynccontextmanager
async def summing(**options):
    async def step(sequence, *flags, x=(1,), name="m"):
        """The sum so far, or the status of a refusal."""
        parameters = {"sequence_id": sequence} | {f"sequence_{flag}": True for flag in flags}
        body = request(x) | {"parameters": parameters}
        response = await client.post(f"/v2/models/{name}/infer", json=body)
        return (
            response.json()["outputs"][0]["data"] if response.is_success else response.status_code
        )

    async with opstage.open_runtime() as runtime:
        model = await runtime.load(SUM, name="m", state=opstage.State({"after": "before"}))
        await runtime.load(NEG, name="neg")
        async with client_of(opstage.asgi_app(runtime, **options)) as client:
            yield step, model


async def all_closed(model):
    with anyio.fail_after(10):
        while (await model.stats()).sequences:
            await anyio.sleep(0.005)


async def test_each_id_has_its_own_state_from_its_start_to_its_end():
    ids = 7, "7", 2**64 - 1
    async with summing() as (step, model):
        assert [await step(7), await step(0, "start"), await step("", "end")] == [400] * 3
        for total, flags in (1, ["start"]), (2, []), (1, ["start"]), (2, []), (3, ["end"]):
            assert [await step(each, *flags) for each in ids] == [[total]] * 3
        assert await step(7) == 400
        assert [await step(7, "start", "end"), await step(7)] == [[1], 400]
        assert await step(7, name="neg") == [-1]
        await all_closed(model)


async def test_a_step_that_fails_changes_nothing():
    async with summing() as (step, model):
        assert [await step(1, "start", x=[1, 2]), await step(1)] == [400, 400]
        await all_closed(model)
        assert await step(1, "start") == [1]
        assert [await step(1, "end", x=[1, 2]), await step(1, "end")] == [400, [2]]


async def test_open_sequences_are_limited():
    async with summing(max_sequences=2) as (step, _):
        assert [await step(each, "start") for each in (1, 2, 3, 2)] == [[1], [1], 503, [1]]
        assert [await step(1, "end"), await step(3, "start")] == [[2], [1]]


async def test_an_idle_sequence_ends_with_no_request_to_prompt_it():
    async with summing(sequence_timeout=0.05, max_sequences=1) as (step, model):
        assert await step(1, "start") == [1]
        await all_closed(model)
        assert [await step(1), await step(2, "start")] == [400, [1]]


@pytest.mark.trio_only
@pytest.mark.parametrize("workers", ["1", "2"])
def test_tritonclient_drives_silero(tmp_path, workers):
    silero = harness.silero()
    (tmp_path / "vad.onnx").symlink_to(silero)
    (tmp_path / "vad.toml").write_text(
        'state.carry = { stateN = "state" }\n'
        'batching = { shared = ["sr"], axes = { state = 1, stateN = 1 } }'
    )
    calls = np.random.default_rng(0).normal(0, 0.3, (3, 6, 1, 512)).astype(np.float32)
    rate, session = np.array(16000), onnxruntime.InferenceSession(silero)
    states = [np.zeros((2, 1, 128), np.float32)] * 3
    with (
        command(tmp_path, "--workers", workers) as (_, web),
        triton.InferenceServerClient(f"{web.base_url.host}:{web.base_url.port}") as client,
    ):
        config = client.get_model_config("vad")
        assert [each["name"] for each in config["input"] + config["output"]] == [
            "input",
            "sr",
            "output",
        ]
        assert config["sequence_batching"] == {"max_sequence_idle_microseconds": 60_000_000}
        for at, call in np.ndindex(6, 3):
            feeds = {"input": calls[call, at], "sr": rate}
            inputs = [triton_input(array, name=name) for name, array in feeds.items()]
            flags = {"sequence_start": at == 0, "sequence_end": at == 5}
            result = client.infer("vad", inputs, sequence_id=f"call-{call}", **flags)
            expected, states[call] = session.run(None, feeds | {"state": states[call]})
            np.testing.assert_allclose(result.as_numpy("output"), expected, rtol=1e-4)
