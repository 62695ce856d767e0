"""A store's own folder in TMPDIR, which exists only while it has files."""

import fcntl
import os
import shutil
import tempfile
import threading
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

from opstage.loader.files import scratch_folder

MARK = "store"
"""An empty file, which is made once its folder is locked."""


class PrivateFolder:
    """It costs one descriptor, whose lock shows that its process lives. Any thread may use it."""

    def __init__(self, parent: str | None) -> None:
        self.path = Path()
        """Good from `enter` to `leave`."""
        self._parent = parent
        self._lock = threading.Lock()
        self._users = 0
        self._stack = ExitStack()

    def enter(self) -> None:
        with self._lock:
            if not self._users:
                self._make()
            self._users += 1

    def leave(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stack.close()

    def _make(self) -> None:
        _remove_abandoned(tempfile.gettempdir())
        with ExitStack() as stack:
            self.path = stack.enter_context(scratch_folder(self._parent))
            stack.callback(os.close, number := os.open(self.path, os.O_RDONLY))
            fcntl.flock(number, fcntl.LOCK_SH)
            (self.path / MARK).touch(0o400)
            stack.callback((self.path / MARK).unlink, missing_ok=True)
            self._stack = stack.pop_all()


@cache
def _remove_abandoned(parent: str) -> None:
    """Once in each process, remove the folders of processes that were killed."""
    for mark in Path(parent).glob(f"opstage-*/{MARK}"):
        with suppress(OSError), ExitStack() as stack:
            stack.callback(os.close, number := os.open(mark.parent, os.O_RDONLY | os.O_NOFOLLOW))
            if os.fstat(number).st_uid == os.geteuid() and _is_ours(mark.parent.name):
                fcntl.flock(number, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(mark.parent)


def _is_ours(name: str) -> bool:
    return len(name) == len("opstage-") + 16 and set(name[-16:]) <= set("0123456789abcdef")
