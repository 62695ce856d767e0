"""The folder where opstage keeps what it can make again. Everything here blocks.

    format-1/blobs/NAME     bytes that are named by their content
    format-1/notes/KEY      what was worked out, with the names of the blobs that it needs
    format-1/ops/RECIPE/    built op libraries
    format-1/tally          sizes, which say when to prune

Processes share it without locks. A file appears whole, never changes, and is checked when it is
read. So whatever is missing or damaged is a miss, and whatever cannot be written is left out.
"""

import logging
import os
import re
import secrets
import shutil
import stat
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

import msgspec

from opstage.loader.store import upkeep
from opstage.loader.store.notes import decode_note, encode_note

DEFAULT_LIMIT = 10 << 30

T = TypeVar("T")
_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([KMGT])(i?))?B?", re.IGNORECASE)
_log = logging.getLogger("opstage")


def parse_size(name: str, text: str) -> int:
    if not (found := _SIZE.fullmatch(text.strip())):
        raise ValueError(f"{name} is {text!r}, which is not a size such as 500MB or 20GiB")
    power = "KMGT".index(found[2].upper()) + 1 if found[2] else 0
    return int(float(found[1]) * (1024 if found[3] else 1000) ** power)


@dataclass(frozen=True)
class Cache:
    root: Path | None
    """None if it is turned off."""
    limit: int = DEFAULT_LIMIT

    @staticmethod
    def from_environment() -> "Cache":
        text = os.environ.get("OPSTAGE_CACHE_LIMIT")
        limit = parse_size("OPSTAGE_CACHE_LIMIT", text) if text else DEFAULT_LIMIT
        chosen = os.environ.get("OPSTAGE_CACHE")
        if not limit or (chosen or "").lower() == "off":
            return Cache(None)
        if chosen:
            return Cache(Path(os.path.expanduser(chosen)).absolute(), limit)
        bases = os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")
        base = next(filter(os.path.isabs, bases), None)  # There may be no home at all.
        return Cache(Path(base, "opstage") if base else None, limit)

    def part(self, name: str, *, make: bool = False) -> Path:
        """One of its folders. Raises `OSError` if it is off, absent or not this user's alone."""
        if self.root is None:
            raise FileNotFoundError("the cache is turned off")
        folder = self.root / upkeep.FORMAT
        if make and not os.path.lexists(folder):
            self.root.mkdir(0o700, parents=True, exist_ok=True)
            folder.mkdir(0o700, exist_ok=True)
        status = folder.lstat()
        if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
            raise _distrusted(folder, "it is not a folder of this user's")
        if status.st_mode & 0o022:
            raise _distrusted(folder, "other users can write to it")
        if make:
            if status.st_mode & 0o055:
                folder.chmod(0o700)
            (folder / name).mkdir(0o700, exist_ok=True)
        return folder / name

    def read(self, key: str, kind: type[T]) -> T | None:
        """A note, which now counts as recently used."""
        if not key:
            return None
        try:
            path = self.part("notes") / key
            value = msgspec.msgpack.decode(decode_note(path).value, type=kind)
        except (OSError, ValueError):
            return None
        with suppress(OSError):
            os.utime(path)
        return value

    def write(self, key: str, value: object, blobs: Mapping[str, Path] = {}) -> None:
        """Keep a note and the files that it needs, unless they alone would pass the limit."""
        if self.root is None or not key:
            return
        try:
            note = encode_note(key, value, list(blobs))
            sizes = {name: upkeep.on_disk(path.stat().st_size) for name, path in blobs.items()}
            if sum(sizes.values()) + upkeep.on_disk(len(note)) > self.limit:
                return
            folder = self.part("blobs", make=True)
            new = [name for name in blobs if not (folder / name).exists()]
            full = self.count(upkeep.on_disk(len(note)) + sum(sizes[name] for name in new))
            # The note goes first, or a prune would take the blobs for orphans.
            path = self.part("notes", make=True) / key
            _place(path, lambda draft: write_new(draft, [note]))
            try:
                for name in new:
                    _place(folder / name, partial(link_or_copy, blobs[name]))
            except OSError:
                path.unlink()
                raise
            if full:
                self.make_room()
        except (OSError, UnicodeError) as error:
            _log.info("cannot write to the cache in %s: %s", self.root, error)

    def count(self, size: int) -> bool:
        """Tell of bytes that are about to be added. Returns whether to `make_room` afterwards."""
        return upkeep.add_to_tally(self.part(""), size) > self.limit

    def make_room(self) -> None:
        upkeep.prune(self.part(""), self.limit, headroom=self.limit // 10)


def write_new(path: Path, blocks: Iterable[bytes]) -> None:
    """Make a file that nobody may write to again."""
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o400)) as file:
        file.writelines(blocks)


def link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # They are on different file systems, or on one without links.
        shutil.copy(source, target)


def _place(path: Path, make: Callable[[Path], None]) -> None:
    draft = path.with_name(f".{secrets.token_hex(8)}")
    try:
        make(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _distrusted(folder: Path, why: str) -> PermissionError:
    message = f"the cache in {folder} is not used, since {why}; delete it, or set OPSTAGE_CACHE"
    _warn_once(message)
    return PermissionError(message)


@cache
def _warn_once(message: str) -> None:
    _log.warning("%s", message)
