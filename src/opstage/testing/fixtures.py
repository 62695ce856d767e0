"""The pytest plugin. It works with pytest-trio, anyio's plugin and pytest-asyncio."""

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import pytest

from opstage.runtime import Runtime
from opstage.testing.leaks import checked_runtime

_DEFAULT_LOOP = "asyncio_default_test_loop_scope"


@pytest.fixture
def runtime_options() -> dict[str, Any]:
    """The arguments of `open_runtime` for the `runtime` fixture. Override it to give some."""
    return {}


@pytest.fixture
def runtime(request: pytest.FixtureRequest, runtime_options: dict[str, Any]) -> Any:
    """An open opstage runtime, which fails the test if that leaks."""
    if request.node.get_closest_marker("trio") or "anyio_backend" in request.fixturenames:
        return request.getfixturevalue("_opstage_runtime")
    if mark := request.node.get_closest_marker("asyncio"):
        loop = mark.kwargs.get("loop_scope") or request.config.getini(_DEFAULT_LOOP)
        return request.getfixturevalue(f"_opstage_runtime_on_{loop}_loop")
    pytest.fail(
        "the runtime fixture needs an async test; mark it with trio, anyio or asyncio",
        pytrace=False,
    )


@pytest.fixture
async def _opstage_runtime(runtime_options: dict[str, Any]) -> AsyncIterator[Runtime]:
    async with checked_runtime(**runtime_options) as opened:
        yield opened


def _on_loop(scope: Any) -> Any:
    """pytest-asyncio runs only fixtures with its own mark, each on the loop that the mark names."""
    import pytest_asyncio

    @pytest_asyncio.fixture(loop_scope=scope)
    async def on_loop(runtime_options: dict[str, Any]) -> AsyncIterator[Runtime]:
        async with checked_runtime(**runtime_options) as opened:
            yield opened

    return on_loop


with suppress(ImportError):
    _opstage_runtime_on_function_loop = _on_loop("function")
    _opstage_runtime_on_class_loop = _on_loop("class")
    _opstage_runtime_on_module_loop = _on_loop("module")
    _opstage_runtime_on_package_loop = _on_loop("package")
    _opstage_runtime_on_session_loop = _on_loop("session")
