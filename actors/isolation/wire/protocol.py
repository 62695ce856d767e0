"""What a host and its worker say to each other."""

import functools
import operator
import typing
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import msgspec

from opstage.actors.base.actor import Message
from opstage.actors.device import AskDevice, DeviceSettings
from opstage.actors.events import Event
from opstage.actors.executor.messages import ExecutorMessage
from opstage.actors.isolation.wire.failures import Failure
from opstage.actors.isolation.wire.logs import Record
from opstage.actors.isolation.wire.tagged import Value
from opstage.actors.records import Ran
from opstage.actors.spec import ModelSpec
from opstage.device.stats import ModelStats
from opstage.device.traces import Track
from opstage.values import Signature


def _kinds(base: type[Event]) -> Iterator[type[Event]]:
    for kind in base.__subclasses__():
        if kind.__module__.startswith("opstage."):
            yield kind
            yield from _kinds(kind)


if TYPE_CHECKING:
    AnyEvent = Event
    AnyMessage = Message[Any]
else:
    AnyEvent = functools.reduce(operator.or_, _kinds(Event))
    AnyMessage = ExecutorMessage | AskDevice


class Orders(msgspec.Struct, frozen=True):
    """What a worker reads as it starts."""

    spec: ModelSpec
    """Without its Python ops, which are imported by name."""
    python_ops: list[tuple[str, str]]
    device: DeviceSettings
    shutdown_timeout: float
    log_levels: dict[str, int]
    store: str | None
    """The folder of the host's store, if the model is in it."""


class Frame(msgspec.Struct, frozen=True, tag=True, array_like=True):
    pass


class Spilled(Frame, frozen=True):
    """Stands for a frame that is too long for the socket, and is at the end of the segment."""

    offset: int


class Infer(Frame, frozen=True):
    """A `Run`, with its values tagged."""

    number: int
    inputs: dict[str, Value]
    outputs: tuple[str, ...] | None
    into: dict[str, tuple[int, ...]] | None
    """The shape of each of the caller's arrays."""
    priority: int
    deadline: float
    """By `time.monotonic`, which the two processes share."""
    step: tuple[int, int] | None
    timed: bool
    """Whether a `Timed` is wanted before the answer."""


class Ask(Frame, frozen=True):
    """Any other message."""

    number: int
    message: AnyMessage


class Cancel(Frame, frozen=True):
    number: int


class Stop(Frame, frozen=True):
    reason: str


ToWorker = Infer | Ask | Cancel | Stop


class Loaded(Frame, frozen=True):
    signature: Signature


class LoadFailed(Frame, frozen=True):
    failure: Failure
    shortage: bool


class Finished(Frame, frozen=True):
    """It has shut down in order. Its status cannot say so, since an op may exit with any."""


class Inferred(Frame, frozen=True):
    number: int
    outputs: dict[str, Value]


class Timed(Frame, frozen=True):
    number: int
    ran: Ran | None


class Answered(Frame, frozen=True):
    number: int
    value: msgspec.Raw


class Failed(Frame, frozen=True):
    number: int
    failure: Failure


class Happened(Frame, frozen=True):
    event: AnyEvent


class Logged(Frame, frozen=True):
    record: Record


class Figures(Frame, frozen=True):
    """Sent while there is work, so that little is lost if the worker dies."""

    stats: ModelStats


class Traced(Frame, frozen=True):
    tracks: list[Track]


ToHost = (
    Loaded
    | LoadFailed
    | Finished
    | Inferred
    | Timed
    | Answered
    | Failed
    | Happened
    | Logged
    | Figures
    | Traced
)


def answer_decoder(message: object) -> msgspec.msgpack.Decoder[Any]:
    """For the `R` of a `Message[R]`."""
    kind = type(message.message if isinstance(message, AskDevice) else message)
    (answer,) = typing.get_args(kind.__orig_bases__[0])  # type: ignore[attr-defined]
    return msgspec.msgpack.Decoder(answer)
