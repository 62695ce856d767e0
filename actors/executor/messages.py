"""What an executor can be asked, in this process or in a worker."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from opstage.actors.base.actor import Message
from opstage.actors.device import GetMemoryStats
from opstage.actors.events import BatchingStopped
from opstage.actors.executor.op_state import OpStates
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
    step: tuple[int, int] | None = None
    """For a step: its sequence, and how many answers the caller has had. The state moves on only
    once that rises, so a step whose answer never arrived has changed nothing."""


sequence_numbers = itertools.count(1)


class OpenSequence(Message[None], frozen=True):
    """Whatever its answer, a `CloseSequence` must follow."""

    number: int
    initial: dict[str, tuple[str, tuple[int, ...], bytes]]
    """The element type, shape and bytes of each first value."""
    wait: bool = True


class KeepStep(Message[None], frozen=True):
    """Lets go of the state before the last step, without waiting for the next."""

    number: int
    answered: int


class CloseSequence(Message[None], frozen=True):
    number: int


class Drain(Message[None], frozen=True):
    """Answered once the executor has no request left, not even one that waits for room."""


class GetStats(Message[ModelStats], frozen=True):
    pass


class GetOpStates(Message[OpStates], frozen=True):
    pass


class GetOverdue(Message[float], frozen=True):
    """How many seconds cancelled work has gone on for."""


class Distrust(Message[None], frozen=True):
    """What an earlier worker found out about this version's batching."""

    finding: BatchingStopped


ExecutorMessage = (
    Drain
    | GetStats
    | GetMemoryStats
    | GetOpStates
    | GetOverdue
    | Distrust
    | KernelMessage
    | OpenSequence
    | KeepStep
    | CloseSequence
)
"""Those that cross to a worker as they are."""
