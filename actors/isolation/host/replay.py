"""What a worker has been told that its successor must be told too: its static kernels."""

from typing import Any

from opstage.actors.base.actor import Message
from opstage.actors.static.messages import ApplyKernels, PrepareKernels, SettleKernels


class Replay:
    def __init__(self) -> None:
        self._applied: PrepareKernels | None = None
        self._staged: PrepareKernels | None = None

    def note(self, message: Message[Any]) -> None:
        """Take note of a message that has had its effect."""
        if isinstance(message, PrepareKernels):
            self._staged = message
        elif isinstance(message, ApplyKernels):
            self._applied, self._staged = self._staged, None
        elif isinstance(message, SettleKernels):
            self._staged = None

    def messages(self) -> list[Message[Any]]:
        applied: list[Message[Any]] = [self._applied, ApplyKernels(None)] if self._applied else []
        return [*applied, self._staged] if self._staged else applied
