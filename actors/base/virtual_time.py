"""Keep trio's autojump clock from taking the time that our threads and workers need for idleness.

That clock jumps to the next deadline once no task has run for its `autojump_threshold`. While a
runtime is busy, an instrument raises the threshold, so the work takes no time at all on the clock.
"""

import time
from collections.abc import Callable
from typing import Any, TypeVar

import anyio.lowlevel
import anyio.to_thread

R = TypeVar("R")

STANDSTILL = 10.0
"""Real seconds of unbroken work after which it may be hung, or be waiting for a task that sleeps.
From then on, each deadline comes after as long as it would on a real clock."""

Busy = Callable[[], bool]

_holders: dict[object, "_Holder"] = {}


def hold_clock(lowlevel: Any, busy: Busy) -> Callable[[], None]:
    """Hold this run's clock whenever `busy()` is true after a task's step, until the result is
    called. Whatever makes it false must wake the loop."""
    if (holder := _holders.get(token := lowlevel.current_trio_token())) is None:
        lowlevel.add_instrument(holder := _holders.setdefault(token, _Holder(lowlevel)))
    holder.tests.append(busy)

    def release() -> None:
        holder.tests.remove(busy)
        if not holder.tests:
            holder.after_task_step(None)
            lowlevel.remove_instrument(_holders.pop(token))

    return release


async def run_sync(function: Callable[..., R], *args: Any, abandon_on_cancel: bool = False) -> R:
    """anyio's own, for code outside a runtime. Beside an open one, it holds a virtual clock too."""
    holder = _holders.get(anyio.lowlevel.current_token().native_token) if _holders else None
    release = hold_clock(holder.lowlevel, lambda: True) if holder else lambda: None
    try:
        return await anyio.to_thread.run_sync(function, *args, abandon_on_cancel=abandon_on_cancel)
    finally:
        release()


class _Holder:
    """The instrument, which all the runtimes on one clock share."""

    def __init__(self, lowlevel: Any) -> None:
        self.tests: list[Busy] = []
        self.lowlevel, self._clock = lowlevel, lowlevel.current_clock()
        self._users = self._ours = self._clock.autojump_threshold
        self._busy_since: float | None = None

    def after_task_step(self, task: object) -> None:
        if self._clock.autojump_threshold != self._ours:
            self._users = self._clock.autojump_threshold
        if any(busy() for busy in self.tests):
            self._busy_since = self._busy_since or time.monotonic()
            left = self._busy_since + STANDSTILL - time.monotonic()
            due = self.lowlevel.current_statistics().seconds_to_next_deadline
            self._ours = max(self._users, left, due)
        else:
            self._busy_since, self._ours = None, self._users
        self._clock.autojump_threshold = self._ours
