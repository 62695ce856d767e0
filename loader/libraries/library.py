"""Open and close libraries. The process has one copy of each, whichever runtimes hold it.

Everything here blocks, may run a library's own code, and may be called from any thread.
"""

import os
import threading
from dataclasses import dataclass, field
from pathlib import Path

from opstage import _core
from opstage.errors import LoadError
from opstage.loader.libraries.bundle import Bundle
from opstage.loader.libraries.probe import Attempt, probe, refusal
from opstage.loader.libraries.sealed import Files, Layout
from opstage.loader.libraries.shared import pin
from opstage.loader.together import turn

Key = tuple[str, str | None]
"""A digest and, for a library loaded in place, its path."""

_KEPT = "keep_loaded=True"
_HELD = "something still uses it, such as a thread_local with a destructor or an output's memory"
_HAZARDS = {
    "it can start threads": (
        b"pthread_create\0",
        b"thrd_create\0",
        b"timer_create\0",
        b"_ZNSt6thread15_M_start_thread",  # std::thread and std::async
    ),
    "it can leave a pthread_key destructor": (b"pthread_key_create\0", b"tss_create\0"),
}
"""Imports with which a library can have its code called after it has gone."""
_MAX_PROBED = 4096


@dataclass
class _Copy:
    """A bundle that is open, or was closed and is still mapped."""

    files: Files
    pinned: str | None
    """Why it is never to be unloaded."""
    holders: int = 1
    """Counts a thread that is opening it too."""
    turns: _core.Turns = field(default_factory=_core.Turns)


class _Process:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.copies: dict[Key, _Copy] = {}
        self.probed: dict[Key, str | None] = {}
        """The probe's verdict on the bundles that last passed it."""


_process = _Process()
# A forked child's copies are named after its parent's descriptors, so it starts afresh.
os.register_at_fork(after_in_child=lambda: _Process.__init__(_process))


class OpenLibrary:
    """One hold on the process's copy of a bundle."""

    def __init__(self, key: Key, copy: _Copy, handle: _core.Library) -> None:
        self.handle = handle
        self._key = key
        self._copy: _Copy | None = copy

    def close(self, keep_loaded: bool = False) -> str | None:
        """Let go. Returns None if the library has left the process, and otherwise why not."""
        with turn(self._key):
            copy, self._copy = self._copy, None
            if copy is not None:
                if keep_loaded and not copy.pinned:
                    _core.Library(copy.files.paths[0], pinned=True).close()
                    copy.pinned = _KEPT
                self.handle.close()
                copy.holders -= 1
        return resident().get(self._key)


def key_of(bundle: Bundle) -> Key:
    return bundle.digest, bundle.in_place


def turns_of(bundle: Bundle) -> _core.Turns:
    """What the ops of an open bundle share, across all models and runtimes."""
    return _process.copies[key_of(bundle)].turns


def open_library(bundle: Bundle, attempt: Attempt | None = None) -> OpenLibrary:
    """Open a bundle, after trying it in a child process if its bytes are new to this one."""
    key, attempt = key_of(bundle), attempt or Attempt()
    try:
        with turn(key, attempt.check):
            with _process.lock:
                if copy := _process.copies.get(key):
                    copy.holders += 1
            if copy is None:
                copy = _prepare(bundle, attempt)
                with _process.lock:
                    _process.copies[key] = copy
            pinned = copy.pinned or (_KEPT if bundle.keep_loaded else None)
            try:
                handle = _core.Library(copy.files.paths[0], pinned=pinned is not None)
            except BaseException as error:
                copy.holders -= 1
                if isinstance(error, _core.Error):
                    raise refusal(bundle.name, copy.files.translate(str(error))) from None
                raise
            copy.pinned = pinned
            return OpenLibrary(key, copy, handle)
    except OSError as error:
        raise LoadError(f"cannot load library {bundle.name}: {error}") from error
    except LoadError:
        resident()
        raise


def resident() -> dict[Key, str]:
    """The bundles that are mapped in this process, each with the reason. Runs no library's code.

    The maps decide, since `dlclose` succeeds either way. Copies that have gone are forgotten.
    """
    with _process.lock:
        idle = [key for key, copy in _process.copies.items() if not copy.holders]
        maps = Path("/proc/self/maps").read_bytes() if idle else b""
        for key in idle:
            if not _process.copies[key].files.mapped(maps):
                _process.copies.pop(key).files.close()
        return {
            key: copy.pinned or ("another runtime leases it" if copy.holders else _HELD)
            for key, copy in _process.copies.items()
        }


def _prepare(bundle: Bundle, attempt: Attempt) -> _Copy:
    key, layout = key_of(bundle), Layout(bundle)
    if bundle.in_place:
        _check_not_overwritten(bundle, bundle.in_place)
    with _process.lock:
        known, verdict = key in _process.probed, _process.probed.pop(key, None)
    if not known:
        verdict = probe(layout, attempt)
    with _process.lock:
        _process.probed[key] = verdict
        if len(_process.probed) > _MAX_PROBED:
            del _process.probed[next(iter(_process.probed))]
    attempt.check()
    pin(layout.shared.items())
    return _Copy(Files(layout), verdict or _hazard(layout))


def _hazard(layout: Layout) -> str | None:
    for elf in layout.elves:
        imports = elf.symbols["section"] == 0
        for reason, names in _HAZARDS.items():
            if any(len(elf.starting(name, imports)) for name in names):
                return reason
    return None


def _check_not_overwritten(bundle: Bundle, path: str) -> None:
    """glibc knows a file by its inode too, and would answer with the code that it has mapped."""
    inode = os.stat(path).st_ino
    for key in resident():
        copy = _process.copies.get(key)
        if key[1] == path and copy and copy.files.inode == inode:
            raise LoadError(
                f"library {bundle.name} was overwritten while loaded with in_place=True; write "
                "each build to a new file, and rename it over the old"
            )
