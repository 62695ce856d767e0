"""All of a runtime's workers, for what concerns the whole runtime: memory and traces."""

import time
from dataclasses import dataclass, field
from typing import Any, TypeVar

import anyio

from opstage.actors.base.actor import Actor, Message, Reply

R = TypeVar("R")

MAX_SPANS = 250_000

Span = tuple[str, str, int, str | None, int, int]
"""A name, a model, a stream and its key, and a start and an end in monotonic nanoseconds."""


class AskDevice(Message[Any], frozen=True):
    """Pass a message on to a worker's own device."""

    message: Message[Any]


class StartTrace(Message[None], frozen=True):
    pass


class StopTrace(Message[None], frozen=True):
    """Answered after the worker's spans have been sent."""


@dataclass
class Recording:
    """The spans of one trace, by the title and number of the process that they come from."""

    spans: dict[tuple[str, int], list[Span]] = field(default_factory=dict)
    dropped: int = 0
    origin: int = field(default_factory=time.monotonic_ns)
    ending: bool = False

    def add(self, title: str, pid: int, spans: list[Span], dropped: int) -> None:
        """Spans from before the origin are another trace's, from a worker that was stuck."""
        spans = [span for span in spans if span[-1] >= self.origin]
        room = MAX_SPANS - sum(map(len, self.spans.values()))
        self.spans.setdefault((title, pid), []).extend(spans[:room])
        self.dropped += dropped + max(len(spans) - room, 0)


class Workers:
    def __init__(self) -> None:
        self.members: set[Actor] = set()
        self.recording: Recording | None = None
        """The trace in progress, which a worker joins as it starts."""

    async def ask(self, message: Message[R]) -> list[R]:
        """Ask every worker's device at once. One that is restarting or stuck is left out."""
        replies: list[Reply[Any]] = []
        waiting, settled = len(self.members), anyio.Event()

        def answered(_: object) -> None:
            nonlocal waiting
            waiting -= 1
            if not waiting:
                settled.set()

        replies += (member.send(AskDevice(message), answered) for member in list(self.members))
        if replies:
            await settled.wait()
        return [reply.value for reply in replies if reply.value is not None]
