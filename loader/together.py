"""Let threads that want the same thing take turns at it, and share the work."""

import copy
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from weakref import WeakValueDictionary

R = TypeVar("R")


class _Queue:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.upcoming: list[Any] = []
        """Where the next work to begin will leave its result or its error."""


_queues: WeakValueDictionary[Hashable, _Queue] = WeakValueDictionary()
_lookup = _Queue()
os.register_at_fork(after_in_child=_queues.clear)
os.register_at_fork(after_in_child=lambda: _Queue.__init__(_lookup))


@contextmanager
def turn(key: Hashable, check: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Be the only thread that works on `key`. `check` may end the wait by raising."""
    queue = _queue_for(key)
    while not queue.lock.acquire(timeout=0.05):
        check()
    try:
        yield
    finally:
        queue.lock.release()


def together(key: Hashable, work: Callable[[], R]) -> R:
    """The outcome of a `work` that began after this call did, so it is never stale. Blocks."""
    queue = _queue_for(key)
    outcome: list[R | Exception] = queue.upcoming
    with queue.lock:
        if not outcome:
            queue.upcoming = []
            try:
                outcome.append(work())
            except Exception as error:
                outcome.append(copy.copy(error))
                raise
    if isinstance(outcome[0], Exception):
        raise copy.copy(outcome[0])  # Raising an error changes it, so each thread has its own.
    return outcome[0]


def _queue_for(key: Hashable) -> _Queue:
    with _lookup.lock:  # A weak dictionary's `setdefault` is not atomic.
        return _queues.setdefault(key, _Queue())
