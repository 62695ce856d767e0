"""Await many ONNX models in one asyncio or trio program, each with its own native ops."""

import atexit
import logging
import os
import typing

from opstage import _core, events
from opstage.actors.loader import LibraryInfo
from opstage.actors.records import RequestReader, RequestRecord
from opstage.actors.static.selection import KernelReport
from opstage.blocking import BlockingSession
from opstage.device.stats import BatchingStatus, Latency, MemoryStats, ModelStats, PrecisionStatus
from opstage.errors import (
    ClosedError,
    DeviceLostError,
    InvalidInputError,
    LoadError,
    LoadTimeoutError,
    OpstageError,
    OutOfMemoryError,
    OverloadedError,
    RunError,
    UntrustedCodeError,
    WorkerDiedError,
)
from opstage.joining import join_models
from opstage.loader.build.builder import build_ops, get_include
from opstage.loader.libraries.recipe import Library
from opstage.loader.ops.op_model import op_model
from opstage.loader.ops.python_ops import Context, op
from opstage.model import Model, PinnedModel
from opstage.options import Batching, PluggableAllocator, SessionOptions, State
from opstage.packing import pack
from opstage.runtime import Runtime, open_runtime
from opstage.sequence import Sequence
from opstage.specializing import specialize
from opstage.values import Outputs, Signature, ValueInfo

if typing.TYPE_CHECKING:
    from opstage.serving.app import App

__all__ = [
    "Batching",
    "BatchingStatus",
    "BlockingSession",
    "ClosedError",
    "Context",
    "DeviceLostError",
    "InvalidInputError",
    "KernelReport",
    "Latency",
    "Library",
    "LibraryInfo",
    "LoadError",
    "LoadTimeoutError",
    "MemoryStats",
    "Model",
    "ModelStats",
    "OpstageError",
    "OutOfMemoryError",
    "Outputs",
    "OverloadedError",
    "PinnedModel",
    "PluggableAllocator",
    "PrecisionStatus",
    "RequestReader",
    "RequestRecord",
    "RunError",
    "Runtime",
    "Sequence",
    "SessionOptions",
    "Signature",
    "State",
    "UntrustedCodeError",
    "ValueInfo",
    "WorkerDiedError",
    "asgi_app",
    "build_ops",
    "events",
    "get_include",
    "join_models",
    "op",
    "op_model",
    "open_runtime",
    "pack",
    "specialize",
]


def asgi_app(runtime: Runtime | None = None, **options: typing.Any) -> "App":
    """The HTTP app, which needs the `serve` extra. The manual has its options."""
    from opstage.serving import app

    return app.asgi_app(runtime, **options)


logging.getLogger("opstage").addHandler(logging.NullHandler())
atexit.register(_core.prepare_exit)
os.register_at_fork(before=_core.before_fork, after_in_parent=_core.after_fork_in_parent)
