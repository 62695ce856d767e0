"""What `runtime.requests()` yields. A request is timed only if somebody reads as it arrives."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import anyio
import msgspec

from opstage._core import Request
from opstage.actors.base.actor import Reply
from opstage.actors.base.supervisor import Supervisor
from opstage.actors.events import Reader
from opstage.errors import ClosedError, InvalidInputError, OverloadedError

Outcome = Literal["completed", "failed", "cancelled", "rejected"]
Ran = tuple[int, int, int]
"""When a request's first run began and its last ended, in monotonic ns, and the rows in that."""

_TURN = 0.001
"""Seconds for which a reader may keep the loop. Many requests end in each turn of a busy loop, so
one that yielded after every record could never keep up."""


class RequestRecord(msgspec.Struct, frozen=True):
    """How one request ended. Times are in seconds."""

    model: str
    version: int
    outcome: Outcome
    error: str | None
    total_time: float
    queue_time: float | None
    """Until its first run began. This and the next two are None if no run is known to have."""
    run_time: float | None
    batch_size: int | None


class RequestReader(Reader[RequestRecord]):
    """An async iterator of records, which ends with its block or with the runtime."""

    _turn_ends = 0.0

    @property
    def dropped(self) -> int:
        """How many records it has lost by falling behind."""
        return self._dropped

    async def __anext__(self) -> RequestRecord:
        if not self._unread or time.monotonic() > self._turn_ends:
            await anyio.lowlevel.checkpoint()
            await self._wait()
            self._turn_ends = time.monotonic() + _TURN
        return self._unread.popleft()


@dataclass(slots=True)
class Timing:
    ended: Callable[[Ran | None, BaseException | None], None]
    request: Request | None = None
    ran: Ran | None = None
    """From a worker, where the request is."""


class TimedReply(Reply[Any]):
    """A reply becomes one of these in place, so that an ordinary one has nothing to check."""

    __slots__ = ()

    @classmethod
    def make_of(cls, reply: Reply[Any], timing: Timing) -> None:
        reply.timing, reply.__class__ = timing, cls

    def __setattr__(self, name: str, value: object) -> None:
        # The core makes its request the `on_abandon`, which a trial then replaces.
        if type(value) is Request and not self.done:
            self.timing.request = value
        super().__setattr__(name, value)

    def resolve(self, value: Any) -> None:
        if not self.done:
            timing: Timing = self.timing
            self.timing = None  # It may refer back to this reply.
            timing.ended(timing.request.ran() if timing.request else timing.ran, self.error)
        super().resolve(value)


class Records:
    """One for a runtime."""

    def __init__(self, supervisor: Supervisor) -> None:
        self.readers: set[RequestReader] = set()
        self.under_way: dict[Reply[Any], tuple[str, int]] = {}
        """The timed requests that have not ended, each with its model's name and version."""
        self._supervisor = supervisor

    @contextmanager
    def subscribe(self) -> Iterator[RequestReader]:
        """After the block, the reader still gives the records that it holds, and then ends."""
        self.readers.add(reader := RequestReader())
        lifetime: Reply[None] = Reply()
        lifetime.wake = reader._end
        self._supervisor.answer_later(lifetime, anyio.sleep_forever)
        try:
            yield reader
        finally:
            self.readers.discard(reader)
            lifetime.abandon()

    def follow(self, reply: Reply[Any], model: str, version: int) -> None:
        """Record this request as it ends, however many executors it passes through."""

        def ended(ran: Ran | None, error: BaseException | None) -> None:
            total = (time.monotonic_ns() - arrived) / 1e9
            queued, running, rows = None, None, None
            if ran:
                queued, running, rows = (ran[0] - arrived) / 1e9, (ran[1] - ran[0]) / 1e9, ran[2]
            why = None if error is None else str(error)
            record = RequestRecord(
                model, version, _outcome(error), why, total, queued, running, rows
            )
            del self.under_way[reply]
            for reader in self.readers:
                reader._add(record)

        if not isinstance(reply, TimedReply):
            arrived, self.under_way[reply] = time.monotonic_ns(), (model, version)
            TimedReply.make_of(reply, Timing(ended))


def _outcome(error: BaseException | None) -> Outcome:
    match error:
        case None:
            return "completed"
        case ClosedError():
            return "cancelled"
        case InvalidInputError() | OverloadedError():
            return "rejected"
    return "failed"
