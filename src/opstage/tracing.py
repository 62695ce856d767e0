"""Record what each stream does, and write it in Chrome's trace format, which Perfetto opens."""

import os
import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, BinaryIO

import anyio
import anyio.to_thread
import msgspec

from opstage.actors.base.actor import log
from opstage.actors.isolation.workers import MAX_SPANS, Recording, StartTrace, StopTrace
from opstage.actors.versions import Stage

_LANES_FROM = 1 << 22
"""Past every process number, since Perfetto takes a thread with one for that process's own."""


@asynccontextmanager
async def trace(stage: Stage, path: str | os.PathLike[str]) -> AsyncIterator[None]:
    """Record until the block ends, by any road, and then put the whole file at `path`."""
    stage.supervisor.check()
    core, workers = stage.device.core, stage.device.workers
    target = await anyio.to_thread.run_sync(_check, Path(path))
    if workers.recording:
        raise ValueError("this runtime is already recording a trace; end that one first")
    workers.recording = recording = Recording()
    core.start_trace(MAX_SPANS)
    try:
        await workers.ask(StartTrace())
        yield
    finally:
        recording.ending = True
        with anyio.CancelScope(shield=True):
            try:
                recording.add("opstage", os.getpid(), *core.stop_trace())
                await workers.ask(StopTrace())
            finally:
                workers.recording = None
                await anyio.to_thread.run_sync(_write, target, recording)


def _check(path: Path) -> Path:
    """The file that the path means now, once it is known that it can be written."""
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise IsADirectoryError(f"cannot write a trace to {path}: it is a folder; name a file")
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write a trace to {path}: it is not a regular file")
    try:
        with _temporary(target) as file:
            os.unlink(file.name)
    except OSError as error:
        raise OSError(error.errno, f"cannot write a trace to {path}: {error.strerror}") from None
    return target


def _temporary(target: Path) -> BinaryIO:
    return target.with_name(f".opstage-{secrets.token_hex(8)}.tmp").open("xb")


def _write(target: Path, recording: Recording) -> None:
    if recording.dropped:
        log.warning("%s has its limit of spans, and lacks %d more", target, recording.dropped)
    file = _temporary(target)
    try:
        with file:
            file.write(b'{"otherData":{"dropped_spans":%d},"traceEvents":[' % recording.dropped)
            for index, event in enumerate(_events(recording)):
                file.write((b",\n" if index else b"\n") + msgspec.json.encode(event))
            file.write(b"\n]}\n")
        os.replace(file.name, target)
    finally:
        Path(file.name).unlink(missing_ok=True)


def _events(recording: Recording) -> Iterator[dict[str, Any]]:
    origin = recording.origin
    lanes: dict[tuple[int, int], int] = {}
    for (title, pid), spans in recording.spans.items():
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": title}}
        for name, model, stream, key, start, end in spans:
            if (lane := lanes.get((pid, stream))) is None:
                lane = lanes[pid, stream] = _LANES_FROM + len(lanes)
                label = f"{model}: {'main' if key is None else key} (stream {stream})"
                args = {"name": label}
                yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": lane, "args": args}
            start = max(start, origin)
            times = {"ts": (start - origin) / 1e3, "dur": max(end - start, 0) / 1e3}
            yield {"ph": "X", "name": name, "cat": model, "pid": pid, "tid": lane, **times}
