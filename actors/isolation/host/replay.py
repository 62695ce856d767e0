"""What a worker has been told that its successor must be told too: its static kernels, and what
was found out about its batching."""

from typing import Any

from opstage.actors.base.actor import Message
from opstage.actors.events import BatchingStopped
from opstage.actors.executor.messages import Distrust
from opstage.actors.static.messages import ApplyKernels, PrepareKernels, SettleKernels


class Replay:
    def __init__(self) -> None:
        self.findings: dict[BatchingStopped, None] = {}
        self._applied: PrepareKernels | None = None
        self._prepared: PrepareKernels | None = None

    def note(self, message: object) -> None:
        """Take note of a message that has had its effect."""
        if isinstance(message, PrepareKernels):
            self._prepared = message
        elif isinstance(message, ApplyKernels):
            self._applied, self._prepared = self._prepared, None
        elif isinstance(message, SettleKernels):
            self._prepared = None

    def messages(self) -> list[Message[Any]]:
        messages: list[Message[Any]] = [*map(Distrust, self.findings)]
        if self._applied:
            messages += self._applied, ApplyKernels(None)
        return [*messages, self._prepared] if self._prepared else messages
