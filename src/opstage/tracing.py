"""Record what each stream does and how long requests wait, for as long as a block lasts."""

import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import anyio

from opstage.actors.base.actor import log
from opstage.actors.base.virtual_time import run_sync
from opstage.actors.device import Services, StartTrace, StopTrace
from opstage.device.traces import Track, write_trace
from opstage.loader.files import atomically, scratch_folder


@asynccontextmanager
async def trace(
    services: Services, path: str | os.PathLike[str], nodes: bool
) -> AsyncIterator[None]:
    """Record until the block ends, by any road, and then put the whole file at `path`."""
    services.supervisor.check()
    target = await services.supervisor.offload(partial(_check, Path(path)))
    origin = time.monotonic_ns()
    # No cancellation can come between this and `try`.
    services.device.send(StartTrace(bool(nodes))).result()
    try:
        yield
    finally:
        with anyio.CancelScope(shield=True):
            tracks = await services.device.ask(StopTrace())
            await run_sync(_write, target, tracks, origin)  # The runtime may have closed.


def _check(path: Path) -> Path:
    """The file that the path means now, once it is known that it can be written."""
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise IsADirectoryError(f"cannot write a trace to {path}: it is a folder; name a file")
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write a trace to {path}: it is not a regular file")
    try:
        with scratch_folder(target.parent):
            return target
    except OSError as error:
        raise OSError(error.errno, f"cannot write a trace to {path}: {error.strerror}") from None


def _write(target: Path, tracks: list[Track], origin: int) -> None:
    with atomically(target) as file:
        if dropped := write_trace(file, tracks, origin):
            log.warning("%s has its limit of spans, and lacks %d more", target, dropped)
