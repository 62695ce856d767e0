"""Have `os.fork` wait while a session is made or closed.

ONNX Runtime then holds locks of the whole process, which a child would find taken for ever.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_PATIENCE = 10
"""In seconds. An op that hangs in a load must not hang the fork as well."""


class _Inside:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.threads: list[int] = []


_inside = _Inside()


@contextmanager
def no_fork() -> Iterator[None]:
    thread = threading.get_ident()
    with _inside.changed:
        (threads := _inside.threads).append(thread)
    try:
        yield
    finally:
        with _inside.changed:
            threads.remove(thread)
            _inside.changed.notify_all()


def _wait() -> None:
    _inside.changed.acquire()
    _inside.changed.wait_for(lambda: set(_inside.threads) <= {threading.get_ident()}, _PATIENCE)


os.register_at_fork(
    before=_wait,
    after_in_parent=lambda: _inside.changed.release(),
    after_in_child=lambda: _Inside.__init__(_inside),
)
