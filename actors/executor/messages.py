"""What an executor can be asked, in this process or in a worker."""

from collections.abc import Mapping, Sequence
from typing import Any

from opstage.actors.base.actor import Message
from opstage.actors.device import GetMemoryStats
from opstage.actors.events import BatchingStopped
from opstage.actors.static.messages import KernelMessage
from opstage.device.stats import ModelStats
from opstage.values import Outputs


class Run(Message[Outputs], frozen=True, gc=False):
    inputs: Mapping[str, Any]
    outputs: Sequence[str] | None = None
    into: Mapping[str, Any] | None = None
    wait: bool = True
    priority: int | None = None
    """Its place in `PRIORITIES`, or None for the model's own."""


class Drain(Message[None], frozen=True):
    """Answered once the executor has no request left, not even one that waits for room."""


class GetStats(Message[ModelStats], frozen=True):
    pass


class GetOverdue(Message[float], frozen=True):
    """How many seconds cancelled work has gone on for."""


class Distrust(Message[None], frozen=True):
    """What an earlier worker found out about this version's batching."""

    finding: BatchingStopped


ExecutorMessage = Drain | GetStats | GetMemoryStats | GetOverdue | Distrust | KernelMessage
"""Those that cross to a worker as they are."""
