"""What `runtime.events()` yields, and how it reaches readers without waiting for them."""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, Self, TypeVar

import anyio
import msgspec

T = TypeVar("T")

MAX_UNREAD = 4096

_log = logging.getLogger("opstage")


class Event(msgspec.Struct, frozen=True, tag=True):
    """Something that happened in a runtime."""


class EventsDropped(Event, frozen=True):
    """This reader fell behind, and lost its oldest events."""

    count: int


class ActorFailed(Event, frozen=True):
    actor: str
    reason: str
    restarted: bool


class LibraryEvent(Event, frozen=True):
    digest: str
    name: str


class LibraryLoaded(LibraryEvent, frozen=True):
    """The runtime took its first lease."""


class LibraryUnloaded(LibraryEvent, frozen=True):
    """The runtime released its last lease."""

    resident: bool
    """Whether the library stayed in the process nonetheless."""


class ModelEvent(Event, frozen=True):
    model: str
    version: int


class ModelLoaded(ModelEvent, frozen=True):
    """This version began to serve, by a load or a swap."""


class ModelUnloaded(ModelEvent, frozen=True):
    """This version's shutdown is complete."""


class ModelWoke(ModelEvent, frozen=True):
    """A lazy model has come into memory."""

    seconds: float
    """How long that took, with any wait for room."""


class ModelWakeFailed(ModelEvent, frozen=True):
    """The requests that waited got this error. The next one tries again."""

    reason: str


class ModelSlept(ModelEvent, frozen=True):
    """A lazy model has shut down in order, and will wake for its next request."""


class ModelQuarantined(ModelEvent, frozen=True):
    """Work was still running at the shutdown's deadline. Nothing is freed until it ends."""


class MemoryReleased(ModelEvent, frozen=True):
    """The sessions and op instances are destroyed, and their memory is returned."""

    held_bytes: int
    """What remains, in outputs that callers keep."""


class MemoryRefused(ModelEvent, frozen=True):
    """A request failed with `OutOfMemoryError`."""

    reason: str


class BatchingStopped(ModelEvent, frozen=True):
    """This version's requests are not joined from now on, or only those of equal length are."""

    output: str
    cause: str
    padding_only: bool


class WorkerStarted(ModelEvent, frozen=True):
    """An isolated model's process is ready, at its load or after a restart."""

    pid: int


class WorkerDied(ModelEvent, frozen=True):
    """An isolated model's process crashed, exited unasked or was killed."""

    pid: int
    signal: int | None
    reason: str


class StreamEvent(ModelEvent, frozen=True):
    stream: int
    key: str | None
    """None for a main stream."""


class StreamCreated(StreamEvent, frozen=True):
    pass


class StreamBound(StreamEvent, frozen=True):
    pass


class StreamSynchronized(StreamEvent, frozen=True):
    pass


class StreamUnbound(StreamEvent, frozen=True):
    pass


class StreamDestroyed(StreamEvent, frozen=True):
    pass


class StreamFailed(StreamEvent, frozen=True):
    """A step of a stream's life failed, or background work on it did."""

    reason: str


class Reader(Generic[T]):
    """Holds what has not been read, and drops its oldest rather than make anyone wait."""

    def __init__(self) -> None:
        self._unread: deque[T] = deque(maxlen=MAX_UNREAD)
        self._dropped = 0
        self._ended = False
        self._changed = anyio.Event()

    def __aiter__(self) -> Self:
        return self

    async def _wait(self) -> None:
        while not self._unread:
            if self._ended:
                raise StopAsyncIteration
            if self._changed.is_set():
                self._changed = anyio.Event()
            await self._changed.wait()

    def _add(self, item: T) -> None:
        self._dropped += len(self._unread) == MAX_UNREAD
        self._unread.append(item)
        self._changed.set()

    def _end(self) -> None:
        self._ended = True
        self._changed.set()


class EventReader(Reader[Event]):
    """An async iterator of events, which ends after the runtime has closed."""

    async def __anext__(self) -> Event:
        await anyio.lowlevel.checkpoint()
        await self._wait()
        dropped, self._dropped = self._dropped, 0
        return EventsDropped(dropped) if dropped else self._unread.popleft()


class EventBus:
    def __init__(self, catch_up: Callable[[], None]) -> None:
        self._catch_up = catch_up
        """Emits what other threads have reported, so that a block gets just what happened in it."""
        self._readers: set[EventReader] = set()

    def emit(self, event: Event) -> None:
        if isinstance(event, BatchingStopped):
            what = "padded" if event.padding_only else "joined"
            _log.warning("requests to model %r are not %s: %s", event.model, what, event.cause)
        else:
            trouble = isinstance(
                event, StreamFailed | ModelQuarantined | ModelWakeFailed | WorkerDied
            )
            _log.log(logging.WARNING if trouble else logging.DEBUG, "%r", event)
        for reader in self._readers:
            reader._add(event)

    @contextmanager
    def subscribe(self) -> Iterator[EventReader]:
        """After the block, the reader still gives the events that it holds, and then ends."""
        self._catch_up()
        reader = EventReader()
        self._readers.add(reader)
        try:
            yield reader
        finally:
            self._catch_up()
            self._readers.discard(reader)
            reader._end()

    def close(self) -> None:
        for reader in self._readers:
            reader._end()
