"""Make changes while nothing runs on a device."""

from collections.abc import Callable
from functools import partial

import anyio

from opstage import _core
from opstage.actors.base.actor import Reply
from opstage.actors.base.supervisor import Supervisor
from opstage.errors import ClosedError, LoadTimeoutError

_SLICE = 0.02
"""How long a pause may go on, in seconds, once nobody waits for it."""


class Pauser:
    """Changes that are asked for together share one pause, and are all made or none is."""

    def __init__(self, supervisor: Supervisor, device: _core.Scheduler) -> None:
        self._supervisor = supervisor
        self._device = device
        self._waiting: dict[Reply[None], tuple[Callable[[], None], float]] = {}
        self._active = False

    def when_idle(self, change: Callable[[], None], timeout: float, reply: Reply[None]) -> None:
        """Call `change`, which must not wait, between two drains. Abandoning withdraws it."""
        self._waiting[reply] = change, timeout
        if not self._active:
            self._active = True
            self._supervisor.spawn(self._serve)

    async def _serve(self) -> None:
        since: dict[Reply[None], float] = {}
        self._device.pause()
        try:
            while self._waiting:
                idle = await self._supervisor.offload(partial(self._device.wait_idle, _SLICE))
                now, changed = anyio.current_time(), []
                for reply, (change, timeout) in list(self._waiting.items()):
                    if self._supervisor.closing.is_set():
                        reply.reject(ClosedError("the runtime is closed"))
                    elif idle and not reply.done:
                        change()
                        changed.append(reply)
                    elif now - since.setdefault(reply, now) >= timeout:
                        reply.reject(_still_running(timeout))
                if changed:
                    await self._supervisor.offload(partial(self._device.wait_idle, _SLICE))
                for reply in changed:
                    reply.resolve(None)
                self._waiting = {r: rest for r, rest in self._waiting.items() if not r.done}
        except Exception as error:
            while self._waiting:
                self._waiting.popitem()[0].reject(error)
        finally:
            self._active = False
            self._device.resume()


def _still_running(timeout: float) -> LoadTimeoutError:
    return LoadTimeoutError(
        f"a run was still going after {timeout:.3g} s, so the static kernels were not changed; try "
        "again, or raise timeout="
    )
