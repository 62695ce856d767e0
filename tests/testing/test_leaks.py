"""What counts as a leak, and the fixture that reports it under each of pytest's async plugins."""

import os
import re
import subprocess
import sys
from functools import partial

import anyio
import numpy as np
import pytest

import opstage
from opstage.testing import FakeModel, checked_runtime
from tests.support import NEG, Gate, X, until

SUITE = """
import pytest
from opstage.testing import FakeModel

pytest_plugins = ["opstage.testing"]
kept = []

@pytest.fixture
def runtime_options():
    return {"threads": 3}

@pytest.mark.trio
async def test_clock(runtime, autojump_clock):
    await (await FakeModel(abs, delay=3600).load(runtime)).run({"x": [1]})

@pytest.mark.asyncio(loop_scope="module")
async def test_shared_loop(runtime):
    await FakeModel(abs).load(runtime)

def test_sync(runtime):
    pass
"""
CASES = """
@pytest.mark.PLUGIN
async def test_clean_PLUGIN(runtime):
    model = await FakeModel(abs, delay=0.001).load(runtime)
    kept.append(await model.run({"x": [-1]}))
    assert (kept[-1]["y"], runtime.threads) == (1, 3)

@pytest.mark.PLUGIN
async def test_leaky_PLUGIN(runtime):
    kept.append((await FakeModel(abs).load(runtime)).pin())
    await kept[-1].__aenter__()
"""


@pytest.mark.slow
@pytest.mark.unsanitized
def test_the_fixture_fails_only_the_tests_that_leak(tmp_path):
    tests = "".join(CASES.replace("PLUGIN", name) for name in ("trio", "anyio", "asyncio"))
    (tmp_path / "test_suite.py").write_text(SUITE + tests)
    plugins = "pytest_trio.plugin", "anyio.pytest_plugin", "pytest_asyncio.plugin"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-rA",
        "--tb=line",
        "-oasyncio_default_fixture_loop_scope=session",
        *(f"-p{name}" for name in plugins),
    ]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "200"}
    text = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True).stdout
    results = re.findall(r"^([A-Z]+) test_suite.py::(\S+)(.*)", text.decode(), re.MULTILINE)
    bad = {test: why for result, test, why in results if result != "PASSED"}
    assert "needs an async test" in bad.pop("test_sync"), text.decode()
    cases = "trio", "asyncio", "anyio[trio]", "anyio[asyncio]"
    assert bad.keys() == {f"test_leaky_{case}" for case in cases}, text.decode()
    assert all("the test leaked" in why for why in bad.values())
    passed = {test for result, test, _ in results if result == "PASSED"}
    assert passed >= {"test_clock", "test_shared_loop", *(f"test_clean_{case}" for case in cases)}
    assert b"PytestAssertRewriteWarning" not in text


async def test_a_request_and_a_sequence_that_are_left_are_named():
    async def forgotten():
        with pytest.raises(opstage.ClosedError):
            await slow.run({"x": X})

    fake, state = FakeModel(np.negative, delay=3600), opstage.State(carry={"y": "x"})
    async with anyio.create_task_group() as group:
        with pytest.raises(AssertionError) as caught:
            async with checked_runtime() as runtime:
                slow = await fake.load(runtime, name="slow")
                group.start_soon(forgotten)
                await until(lambda: fake.calls)
                carrier = await runtime.load(NEG, name="carrier", state=state)
                await (sequence := carrier.sequence({"x": X})).__aenter__()
    await sequence.__aexit__(None, None, None)
    assert re.findall(r"- (.*);", str(caught.value)) == [
        "1 of its requests to model 'slow'",
        "1 of its sequences or pins of model 'carrier'",
    ]


async def test_a_load_a_swap_and_a_trace_that_are_left_are_named(tmp_path):
    async def forgotten(call, *arguments, **options):
        with pytest.raises(opstage.OpstageError):
            await call(*arguments, warmup={"x": X}, **options)

    fake = FakeModel(np.negative, delay=3600)
    async with anyio.create_task_group() as group:
        with pytest.raises(AssertionError) as caught:
            async with checked_runtime(threads=2) as runtime:
                group.start_soon(forgotten, fake.swap, await runtime.load(NEG, name="old"))
                group.start_soon(partial(forgotten, fake.load, runtime, name="new"))
                await until(lambda: len(fake.calls) == 2)
                await (trace := runtime.trace(tmp_path / "trace.json")).__aenter__()
    await trace.__aexit__(None, None, None)
    assert re.findall(r"- (.*?)[,;]", str(caught.value)) == [
        "the load of model 'new'",
        "a swap of model 'old'",
        "a trace",
    ]


async def test_what_has_just_been_cancelled_is_no_leak():
    async def begin(call, *arguments, **options):
        with anyio.CancelScope() as scope:
            scopes.append(scope)
            await call(*arguments, **options)

    fake, scopes = FakeModel(np.negative, delay=3600), []
    async with anyio.create_task_group() as group, checked_runtime(threads=2) as runtime:
        model = await fake.load(runtime)
        group.start_soon(begin, model.run, {"x": X})
        group.start_soon(partial(begin, fake.swap, model, warmup={"x": X}))
        await until(lambda: len(fake.calls) == 2)
        for scope in scopes:
            scope.cancel()
    assert [scope.cancelled_caught for scope in scopes] == [True, True]


@pytest.mark.trio_only
async def test_work_that_will_not_stop_is_a_leak():
    gate = Gate()
    with pytest.raises(AssertionError, match="work of model 'stuck' that did not stop"):
        async with checked_runtime(shutdown_timeout=0) as runtime:
            model = await runtime.load(gate.model, ops=[gate.op], name="stuck")
            async with anyio.create_task_group() as group:
                group.start_soon(model.run, {"x": X})
                await until(lambda: gate.entered)
                group.cancel_scope.cancel()
    gate.open()
    await until(lambda: gate.left)
