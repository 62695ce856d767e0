"""Measure the cache and prune it, while other processes may be using it."""

import fcntl
import math
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from opstage.loader.store.notes import decode_note

FORMAT = "format-1"
_BLOCK = 4096
_LONGEST_TALLY = 64 << 10
_ABANDONED_AFTER = 600
"""Seconds after which a draft that nobody has written to is taken for a dead process's."""


class Usage(NamedTuple):
    models: int
    model_bytes: int
    builds: int
    build_bytes: int
    other_bytes: int
    """In the formats of other releases."""

    @property
    def total(self) -> int:
        return self.model_bytes + self.build_bytes + self.other_bytes


def on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


def size_of(path: Path) -> int:
    """Of a file, or of all the files in a folder. What has gone meanwhile counts for nothing."""
    with suppress(OSError):
        if path.is_dir() and not path.is_symlink():
            return sum(map(size_of, _listing(path)))
        return on_disk(path.lstat().st_size)
    return 0


def measure(root: Path) -> Usage:
    notes, blobs, ops = (root / FORMAT / name for name in ("notes", "blobs", "ops"))
    return Usage(
        sum(path.name.startswith("model-") for path in _listing(notes)),
        size_of(notes) + size_of(blobs),
        sum(any(recipe.glob("*/manifest.json")) for recipe in _listing(ops)),
        size_of(ops),
        sum(map(size_of, other_formats(root))),
    )


def other_formats(root: Path) -> Iterator[Path]:
    """What other releases have left. The folder may hold a user's own files too, which stay."""
    for path in _listing(root):
        if re.fullmatch(r"format-\d+", path.name) and path.name != FORMAT:
            yield path
    yield from (path for path in _listing(root / "ops") if re.fullmatch("[0-9a-f]{32}", path.name))


def add_to_tally(folder: Path, size: int) -> float:
    """The cache's size with these bytes, or more. Listing it for every write would be slow.

    The tally has the size that the last prune left, after "=", and a line for each write since.
    """
    with open(folder / "tally", "a+b", buffering=0, opener=_private) as file:
        file.write(b"%d\n" % size)
        file.seek(0)
        text = file.readall()
    if (
        len(text) > _LONGEST_TALLY
        or b"=" not in text
        or not re.fullmatch(rb"(=?\d{1,20}\n)+", text)
    ):
        return math.inf
    return sum(map(int, text.replace(b"=", b"").split()))


def prune(folder: Path, limit: int, headroom: int = 0) -> None:
    """Remove what is of no use, and then the least recently used, until the rest fits.

    If anything has to go, `headroom` is freed as well, but not at the cost of the newest entry.
    """
    (folder / "tally").unlink(missing_ok=True)  # Writes from now on are counted twice at worst.
    # A blob is written after its note, so the note of each that is listed here is seen below.
    blobs = {path.name: size_of(path) for path in _settled(folder / "blobs")}
    entries = sorted(_entries(folder), reverse=True)
    kept: set[str] = set()
    totals = [0]
    for entry in entries:
        totals.append(totals[-1] + entry.size + sum(blobs.get(b, 0) for b in entry.blobs - kept))
        kept |= entry.blobs
    count = len(entries)
    if totals[-1] > limit:
        while count and totals[count] > limit - (headroom if count > 1 else 0):
            count -= 1
    for entry in entries[count:]:
        _remove_unless_building(entry.path)
    for name in blobs.keys() - {name for entry in entries[:count] for name in entry.blobs}:
        remove(folder / "blobs" / name)
    with open(folder / "tally", "ab", buffering=0, opener=_private) as file:
        file.write(b"=%d\n" % totals[count])


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


class _Entry(NamedTuple):
    used: int
    path: Path
    size: int
    blobs: frozenset[str]


def _entries(folder: Path) -> Iterator[_Entry]:
    for path in _settled(folder / "notes"):
        try:
            blobs = frozenset(decode_note(path).blobs)
            yield _Entry(path.stat().st_mtime_ns, path, size_of(path), blobs)
        except FileNotFoundError:
            pass
        except (ValueError, IsADirectoryError):
            remove(path)
    for path in _listing(folder / "ops"):
        with suppress(FileNotFoundError):
            yield _Entry(path.stat().st_mtime_ns, path, size_of(path), frozenset())


def _settled(folder: Path) -> Iterator[Path]:
    """The files that are not drafts. Drafts that were abandoned are removed on the way."""
    for path in _listing(folder):
        if not path.name.startswith("."):
            yield path
            continue
        with suppress(FileNotFoundError):
            if time.time() - path.lstat().st_ctime > _ABANDONED_AFTER:
                remove(path)


def _remove_unless_building(path: Path) -> None:
    with suppress(BlockingIOError):
        try:
            with open(path / "lock", "r+b") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                remove(path)
        except (FileNotFoundError, NotADirectoryError):
            remove(path)


def _listing(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def _private(name: str, flags: int) -> int:
    return os.open(name, flags, 0o600)
