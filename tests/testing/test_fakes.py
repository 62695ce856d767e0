"""Fake models."""

import anyio
import numpy as np
import pytest

import opstage
from opstage.testing import FakeModel, checked_runtime
from tests.support import NEG, X, until


async def test_a_function_answers_under_the_declared_signature():
    fake = FakeModel(
        lambda texts, scale: {"sizes": [len(t) * scale for t in texts], "first": texts[0]},
        inputs={"texts": "string[n]", "scale.1": "int64[]"},
        outputs={"first": "string", "sizes": "float32[n]"},
    )
    async with checked_runtime() as runtime:
        model = await fake.load(runtime, name="sizes")
        assert [info.type for info in runtime["sizes"].inputs] == ["string[n]", "int64[]"]
        outputs = await model.run({"texts": ["a", "bcd"], "scale.1": 2})
        assert (outputs["first"], outputs["sizes"].tolist()) == ("a", [2, 6])
        with pytest.raises(opstage.InvalidInputError):
            await model.run({"texts": [["a"]], "scale.1": 2})
    assert [call["texts"].tolist() for call in fake.calls] == [["a", "bcd"]]


async def test_it_fails_and_recovers_when_told_to():
    fake = FakeModel(np.negative, error=KeyError("boom"))
    async with checked_runtime() as runtime:
        await fake.swap(model := await runtime.load(NEG))
        with pytest.raises(opstage.RunError, match="boom") as caught:
            await model.run({"x": X})
        assert caught.value.__cause__ is fake.error
        fake.error = None
        assert (await model.run({"x": X}))["y"][1] == -1


async def test_a_slow_run_takes_its_delay_and_stops_when_it_is_cancelled():
    fake = FakeModel(np.negative, delay=3600)
    async with checked_runtime() as runtime:
        model = await fake.load(runtime, max_concurrency=1)
        async with anyio.create_task_group() as group:
            group.start_soon(model.run, {"x": X})
            await until(lambda: fake.calls)
            group.cancel_scope.cancel()
        fake.delay, began = 0.02, anyio.current_time()
        await model.run({"x": X})
        assert anyio.current_time() - began > 0.015


@pytest.mark.trio_only
@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (lambda x: None, r"must return a value for each of \['y'\]"),
        (lambda x: (x, x), "must return a value for each"),
        (lambda x: {"z": x}, "must return a value for each"),
        (lambda x: x, r"'y' is float32\[3\], but the function returned the shape \[4\]"),
    ],
)
async def test_a_result_that_does_not_fit_is_explained(function, fault):
    async with checked_runtime() as runtime:
        model = await FakeModel(function, outputs={"y": "float32[3]"}).load(runtime)
        with pytest.raises(opstage.RunError, match=fault):
            await model.run({"x": X})


@pytest.mark.parametrize(
    ("function", "options", "fault"),
    [
        (anyio.sleep, {}, "plain function"),
        (abs, {"inputs": {"x": "float[n]"}}, r"inputs\['x'\] is 'float\[n\]'; write a type"),
        (abs, {"outputs": ["y"]}, "outputs maps names to types"),
        (abs, {"outputs": {"x": "float32"}}, "both an input and an output"),
        (abs, {"delay": -1}, "delay must be zero or more"),
    ],
)
def test_bad_arguments_are_refused(function, options, fault):
    with pytest.raises((TypeError, ValueError), match=fault):
        FakeModel(function, **options)
