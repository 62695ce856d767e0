"""The pytest plugin. It works with pytest-trio, anyio's plugin and pytest-asyncio."""

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import pytest

from opstage.runtime import Runtime
from opstage.testing.leaks import checked_runtime


@pytest.fixture
def runtime_options() -> dict[str, Any]:
    """The arguments of `open_runtime` for the `runtime` fixture. Override it to give some."""
    return {}


@pytest.fixture
def runtime(request: pytest.FixtureRequest, runtime_options: dict[str, Any]) -> Any:
    """An open opstage runtime, which fails the test if that leaks."""
    marks = {mark.name for mark in request.node.iter_markers()}
    if "trio" in marks or "anyio_backend" in request.fixturenames:
        return request.getfixturevalue("_opstage_runtime")
    if "asyncio" in marks:
        return request.getfixturevalue("_opstage_asyncio_runtime")
    pytest.fail(
        "the runtime fixture needs an async test; mark it with trio, anyio or asyncio",
        pytrace=False,
    )


@pytest.fixture
async def _opstage_runtime(runtime_options: dict[str, Any]) -> AsyncIterator[Runtime]:
    async with checked_runtime(**runtime_options) as opened:
        yield opened


with suppress(ImportError):
    import pytest_asyncio

    # It runs only the fixtures that have its own mark, and takes those from the other plugins.
    @pytest_asyncio.fixture
    async def _opstage_asyncio_runtime(runtime_options: dict[str, Any]) -> AsyncIterator[Runtime]:
        async with checked_runtime(**runtime_options) as opened:
            yield opened
