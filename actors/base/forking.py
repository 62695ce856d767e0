"""Part a forked child's event loop from its parent's.

The two would share one epoll and the descriptors that wake it. A child that goes back to the loop,
as `sys.exit` in a task does, would take the parent's wake-ups and unregister its descriptors.
"""

import os
import re
import select
import socket
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

import anyio.lowlevel

_WATCHED = re.compile(rb"^tfd: +(\d+) events: +(\w+)", re.MULTILINE)
# No loop offers these in public. uvloop's eventfd cannot be told from a user's, and stays shared.
_SELF_PIPES = (
    attrgetter("_ssock", "_csock"),
    attrgetter("_reentry_queue.wakeup.wakeup_sock", "_reentry_queue.wakeup.write_sock"),
)


class LoopGuard:
    """Guards the running loop, which watches this eventfd, until it is closed.

    A child that has the loop's thread calls `on_fork`, once the loop is its own.
    """

    def __init__(self, eventfd: int, on_fork: Callable[[], None]) -> None:
        self._on_fork = on_fork
        self._eventfd = eventfd
        self._loop = anyio.lowlevel.current_token().native_token
        self._thread = threading.get_ident()
        self._epoll: tuple[int, dict[int, int]] | None = None
        _guards.add(self)

    def close(self) -> None:
        _guards.discard(self)

    def _note(self) -> None:
        """Before the fork, since the child would see the parent's later changes too."""
        for fd in sorted(map(int, os.listdir("/proc/self/fdinfo"))):
            with suppress(FileNotFoundError):  # Closed since it was listed.
                found = _WATCHED.findall(Path(f"/proc/self/fdinfo/{fd}").read_bytes())
                watched = {int(target): int(mask, 16) for target, mask in found}
                if self._eventfd in watched:
                    self._epoll = fd, watched
                    return

    def _part(self) -> None:
        _replace(self._eventfd, os.eventfd(1, os.EFD_NONBLOCK))
        for ends in _SELF_PIPES:
            with suppress(AttributeError):
                for old, new in zip(ends(self._loop), socket.socketpair(), strict=True):
                    new.setblocking(False)
                    _replace(old.fileno(), new.detach())
        with suppress(AttributeError):  # trio's, which a thread holds as it wakes the loop.
            attrgetter("_reentry_queue")(self._loop).lock = threading.RLock()
        if self._epoll:
            _renew_epoll(*self._epoll)
        self._on_fork()


def _renew_epoll(epoll: int, watched: dict[int, int]) -> None:
    with select.epoll() as own:
        for fd, mask in watched.items():
            with suppress(OSError):  # It was closed while it was registered.
                own.register(fd, mask)
        os.dup2(own.fileno(), epoll, inheritable=False)


def _replace(old: int, new: int) -> None:
    os.dup2(new, old, inheritable=False)
    os.close(new)


def _on_this_thread(step: Callable[[LoopGuard], None]) -> None:
    """A child has only the thread that forks, and so no way back to another's loop."""
    for guard in list(_guards):
        if guard._thread == threading.get_ident():
            step(guard)


_guards: weakref.WeakSet[LoopGuard] = weakref.WeakSet()
os.register_at_fork(
    before=lambda: _on_this_thread(LoopGuard._note),
    after_in_child=lambda: _on_this_thread(LoopGuard._part),
)
