"""Which models the workers of one server have loaded, so that a new worker loads the same."""

import fcntl
import hashlib
import json
import os
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import IO

import anyio

from opstage.loader.files import Stamp

Stamps = dict[str, Stamp]
"""What each of a model's files was like at some time."""

_RETRY = 0.01


class Roster:
    """A file for each model, in the folder where the workers meet."""

    def __init__(self, folder: Path, complete: bool) -> None:
        self.complete = complete
        """Whether a model that it does not mention is to stay unloaded."""
        self._folder = folder
        self._locks: defaultdict[str, anyio.Lock] = defaultdict(anyio.Lock)

    def read(self, name: str) -> bool | Stamps:
        """Whether it is to be loaded. If it was unloaded, what its files were like until then."""
        try:
            entry = json.loads(self._path(name).read_bytes())
        except FileNotFoundError:
            return not self.complete
        return entry is True or {path: stamp and tuple(stamp) for path, stamp in entry.items()}

    def write(self, name: str, entry: bool | Stamps) -> None:
        path = self._path(name)
        if not entry:
            return path.unlink(missing_ok=True)
        (draft := path.with_suffix(f".{os.getpid()}")).write_text(json.dumps(entry))
        os.replace(draft, path)

    @asynccontextmanager
    async def turn(self, name: str) -> AsyncIterator[None]:
        """One change to a model at a time, so that all workers see them in one order."""
        async with self._locks[name]:
            with self._path(name).with_suffix(".lock").open("w") as file:
                while not _lock(file, fcntl.LOCK_EX):
                    await anyio.sleep(_RETRY)
                yield

    @asynccontextmanager
    async def loading(self, name: str) -> AsyncIterator[None]:
        """Wait for a worker that is loading this model already.

        The others then map the weights that it has cached. Side by side, each would store its own.
        """
        with self._path(name).with_suffix(".first").open("w") as file:
            if not _lock(file, fcntl.LOCK_EX):
                while not _lock(file, fcntl.LOCK_SH):
                    await anyio.sleep(_RETRY)
                file.close()
            yield

    def _path(self, name: str) -> Path:
        return self._folder / f"{hashlib.sha256(os.fsencode(name)).hexdigest()}.model"


def _lock(file: IO[str], kind: int) -> bool:
    """The lock ends with the file, or with its process."""
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
