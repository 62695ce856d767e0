"""Tasks that last as long as a block."""

from collections.abc import Awaitable, Callable
from typing import Self

import anyio

from opstage.actors.base.supervisor import Supervisor


class Tasks:
    """Leaving the block cancels its tasks, and waits for them.

    The end of `asyncio.run` cancels a task group's tasks. These are the runtime's own, so they go
    on, and carry a worker's shutdown through.
    """

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._running: dict[anyio.CancelScope, anyio.Event] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for scope in self._running:
            scope.cancel()
        with anyio.CancelScope(shield=True):
            for ended in list(self._running.values()):
                await ended.wait()

    def start(self, function: Callable[..., Awaitable[object]], *args: object) -> None:
        async def task() -> None:
            try:
                with scope:
                    await function(*args)
            finally:
                self._running.pop(scope).set()

        scope = anyio.CancelScope()
        self._running[scope] = anyio.Event()
        self._supervisor.spawn(task)
