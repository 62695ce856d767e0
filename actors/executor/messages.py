"""What an executor is made from, and what it can be asked."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from opstage.actors.base.actor import Message
from opstage.actors.static.messages import KernelMessage
from opstage.device.stats import MemoryStats, ModelStats
from opstage.loader.graph.copy import ModelSource
from opstage.loader.libraries.bundle import Bundle
from opstage.loader.packages.package import NodeState
from opstage.options import Batching, SessionOptions
from opstage.values import Outputs


class ModelSpec(msgspec.Struct, frozen=True):
    """One version of a model. Its files are read once, as the executor starts."""

    name: str
    version: int
    source: ModelSource
    bundles: tuple[Bundle, ...]
    python_ops: tuple[type, ...]
    states: dict[str, NodeState]
    session: SessionOptions
    batching: Batching | None
    max_queue: int
    memory_limit: int | None
    static_shapes: dict[str, tuple[int, ...]] | None


class Run(Message[Outputs], frozen=True, gc=False):
    inputs: Mapping[str, Any]
    outputs: Sequence[str] | None = None
    into: Mapping[str, Any] | None = None
    wait: bool = True


class Drain(Message[None], frozen=True):
    """Answered once the executor has no request left, not even one that waits for room."""


class GetStats(Message[ModelStats], frozen=True):
    pass


class GetMemoryStats(Message[MemoryStats], frozen=True):
    pass


ExecutorMessage = Run | Drain | GetStats | GetMemoryStats | KernelMessage
