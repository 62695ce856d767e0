"""All that depends on which event loop runs: waking it, and starting and parking a task."""

import asyncio
import contextvars
import logging
import math
import os
import threading
import time
import weakref
from abc import ABC, abstractmethod
from asyncio import current_task
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial
from threading import get_ident
from typing import Any, Protocol

import anyio
import anyio.lowlevel

from opstage.actors.base.virtual_time import Busy, hold_clock

Work = Callable[[], Coroutine[Any, Any, None]]


class Waiter(Protocol):
    wake: Callable[[], object] | None


class Wakeup(ABC):
    """An eventfd that the loop watches. The core signals it, and so does `post`."""

    def __init__(self) -> None:
        backend = anyio.lowlevel.current_token().backend_class
        self.raise_if_cancelled: Callable[[], Awaitable[None]] = backend.checkpoint_if_cancelled
        self.peek_deadline: Callable[[], float] = backend.current_effective_deadline
        """On the loop's own clock. Unless this is minus infinity, the task is not cancelled."""
        self._backend = backend
        self.scope: Callable[..., anyio.CancelScope] = backend.create_cancel_scope
        """Unlike `anyio.CancelScope`, it works in a callback too."""
        self.descriptor = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self.on_signal: Callable[[], None] = lambda: None
        """Runs at each wake-up, before what was posted."""
        self._posted: deque[Callable[[], object]] = deque()
        self._lock = threading.RLock()  # A finalizer may post from inside `post`.
        self._closed = False
        _open.add(self)

    def deadline(self) -> float:
        """That of the scopes around the current task, by `time.monotonic`."""
        if (deadline := self._backend.current_effective_deadline()) == math.inf:
            return deadline
        return deadline - self._backend.current_time() + time.monotonic()

    def post(self, callback: Callable[[], object]) -> bool:
        """From any thread, have the loop call this soon. False if it is too late."""
        with self._lock:
            if not self._closed:
                self._posted.append(callback)
                os.eventfd_write(self.descriptor, 1)
            return not self._closed

    def close(self) -> None:
        with self._lock:
            self._closed = True
            os.close(self.descriptor)
        while self._posted:
            _contain(self._posted.popleft())

    def _dispatch(self) -> None:
        with suppress(BlockingIOError):
            os.eventfd_read(self.descriptor)
        due = len(self._posted)  # Whatever the core reported before these is seen before them.
        _contain(self.on_signal)
        for _ in range(due):
            _contain(self._posted.popleft())

    async def watch(self) -> None:
        """Dispatch wake-ups until cancelled."""
        await self.read(self.descriptor, self._dispatch)

    @abstractmethod
    async def read(self, descriptor: int, callback: Callable[[], object]) -> None:
        """Call this whenever the descriptor is readable, until cancelled."""

    @abstractmethod
    def is_current(self) -> bool:
        """Whether the caller is on this loop."""

    @abstractmethod
    def next_turn(self) -> Awaitable[None]:
        """Let other tasks run."""

    @abstractmethod
    def park(self, waiter: Waiter) -> Awaitable[None]:
        """Set `waiter.wake`, and sleep until it is called or the task is cancelled."""

    @abstractmethod
    def spawn(self, work: Work, on_cancel: Callable[[], object]) -> None:
        """Start a task that has no parent, and that a shield protects even as the loop ends.

        asyncio then cancels every task through any shield; this one calls `on_cancel` instead.
        """

    def hold_clock(self, busy: Busy) -> Callable[[], None]:
        """If the loop's time is virtual, let none pass while `busy`, until the result is called."""
        return lambda: None

    def protect(self, *functions: Callable[..., Any]) -> None:  # noqa: B027
        """Keep Ctrl-C from being raised inside these. asyncio cancels its main task instead."""


def _contain(callback: Callable[[], object]) -> None:
    """One callback's failure must not keep the others from running, now or later."""
    try:
        callback()
    except Exception:
        logging.getLogger("opstage").exception("a callback of the runtime failed")


_open: weakref.WeakSet[Wakeup] = weakref.WeakSet()


def _disown_all() -> None:
    """A forked child has the loop's state, but none of the runtime's threads."""
    for wakeup in _open:
        wakeup._lock = threading.RLock()
        wakeup.is_current = lambda: False  # type: ignore[method-assign]


os.register_at_fork(after_in_child=_disown_all)


class _SteadyTask(asyncio.Task[None]):
    on_cancel: Callable[[], object]
    pid: int

    def cancel(self, msg: object = None) -> bool:
        # The task's own cancel scopes always give a message. A forked child has nothing to finish.
        if msg is not None or self.pid != os.getpid():
            return super().cancel(msg)
        self.on_cancel()
        return False


_TURN: Awaitable[None] = type("Turn", (), {"__await__": (None,).__iter__})()
"""A bare `yield`, which costs a third of a generator's."""


class _Asyncio(Wakeup):
    def __init__(self) -> None:
        super().__init__()
        self._loop, self._thread = asyncio.get_running_loop(), get_ident()

    async def read(self, descriptor: int, callback: Callable[[], object]) -> None:
        self._loop.add_reader(descriptor, callback)
        try:
            await anyio.sleep_forever()
        finally:
            self._loop.remove_reader(descriptor)

    def is_current(self) -> bool:
        if get_ident() == self._thread and current_task(self._loop) is not None:
            return True  # Before Python 3.12, asking for the running loop is a system call.
        if current := asyncio._get_running_loop() is self._loop:
            self._thread = get_ident()
        return current

    def next_turn(self) -> Awaitable[None]:
        return _TURN

    def park(self, waiter: Waiter) -> Awaitable[None]:
        future: asyncio.Future[None] = asyncio.Future(loop=self._loop)
        waiter.wake = lambda: None if future.done() else future.set_result(None)
        return future

    def spawn(self, work: Work, on_cancel: Callable[[], object]) -> None:
        task = _SteadyTask(work(), loop=self._loop, name="opstage")
        task.on_cancel, task.pid = on_cancel, os.getpid()


class _Trio(Wakeup):
    def __init__(self) -> None:
        import trio

        super().__init__()
        self._trio = trio.lowlevel
        self._token = trio.lowlevel.current_trio_token()
        self.peek_deadline = partial(float, -math.inf)  # Only a checkpoint sees a pending Ctrl-C.

    async def read(self, descriptor: int, callback: Callable[[], object]) -> None:
        while True:
            await self._trio.wait_readable(descriptor)
            _contain(callback)

    def is_current(self) -> bool:
        try:
            return self._trio.current_trio_token() is self._token
        except RuntimeError:
            return False

    def next_turn(self) -> Awaitable[None]:
        return self._trio.cancel_shielded_checkpoint()

    def park(self, waiter: Waiter) -> Awaitable[None]:
        trio, task = self._trio, self._trio.current_task()

        def abort(_: object) -> Any:
            waiter.wake = None
            return trio.Abort.SUCCEEDED

        waiter.wake = lambda: trio.reschedule(task)
        return self._trio.wait_task_rescheduled(abort)

    def spawn(self, work: Work, on_cancel: Callable[[], object]) -> None:
        self._trio.spawn_system_task(work, name="opstage", context=contextvars.copy_context())

    def hold_clock(self, busy: Busy) -> Callable[[], None]:
        if not hasattr(self._trio.current_clock(), "autojump_threshold"):
            return super().hold_clock(busy)
        # The scheduler's time is real, so it would drop requests that are in time on this clock.
        self.deadline = lambda: math.inf  # type: ignore[method-assign]
        return hold_clock(self._trio, busy)

    def protect(self, *functions: Callable[..., Any]) -> None:
        for function in functions:
            self._trio.enable_ki_protection(function)  # It marks the function's code, in place.


def open_wakeup() -> Wakeup:
    native = anyio.lowlevel.current_token().native_token
    return _Asyncio() if isinstance(native, asyncio.AbstractEventLoop) else _Trio()
