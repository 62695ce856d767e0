"""What all tests share. The suite runs under pytest-trio, and again under anyio's plug-in."""

import os

import pytest

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


@pytest.fixture(params=["asyncio", "uvloop"])
def anyio_backend(request):
    return "asyncio", {"use_uvloop": request.param == "uvloop"}


@pytest.fixture
def past_trial(monkeypatch):
    """Batching begins as if its trial had passed and checks no answer, so ops see only requests."""
    from opstage.actors.executor.trial import Trial

    async def passed(trial):
        trial._pass("padding")
        trial._core.set_joining(trial._joins, trial.status.padding == "passed", False)

    monkeypatch.setattr(Trial, "try_examples", passed)


@pytest.fixture(autouse=True)
def _gpu(request):
    """Skip a test that needs a GPU if there is none, and fail one that misuses a simulated one."""
    if not request.node.get_closest_marker("gpu"):
        yield
        return
    from tests.cuda import gpu

    if reason := gpu.why_missing():
        (pytest.fail if gpu.SIMULATED else pytest.skip)(reason)
    backend = "backend" in request.fixturenames and request.getfixturevalue("backend")
    before = gpu.SIMULATED and gpu.counts()
    yield
    assert gpu.made_by("cuCtxGetCurrent") == 0, "the test left a context current"
    if gpu.SIMULATED:
        assert gpu.faults() == []
        if not getattr(backend, "lost", False):  # Nothing is given back to a lost device.
            assert gpu.counts() == before
