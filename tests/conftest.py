"""What all tests share. The suite runs under pytest-trio, and again under anyio's plug-in."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

BUILT_OPS = Path(__file__).absolute().parents[1] / "build/test-ops"


def pytest_configure(config):
    """Each run has a cache of its own. Only built ops, which are slow to make, outlast it."""
    from opstage.loader.store.cache import Cache

    os.environ.pop("OPSTAGE_CACHE_LIMIT", None)
    os.environ["OPSTAGE_CACHE"] = folder = tempfile.mkdtemp(prefix="opstage-test-cache-")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    BUILT_OPS.mkdir(parents=True, exist_ok=True)
    Cache(Path(folder)).part("notes", make=True).with_name("ops").symlink_to(BUILT_OPS)


@pytest.fixture(params=["asyncio", "uvloop"])
def anyio_backend(request):
    return "asyncio", {"use_uvloop": request.param == "uvloop"}


@pytest.fixture
def past_trial(monkeypatch):
    """Batching begins as if its trial had passed and checks no answer, so ops see only requests."""
    from opstage.actors.executor.trial import Trial

    async def passed(trial, known):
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
