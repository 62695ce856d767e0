"""The native parts of one model version, and the order in which they end."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from opstage import _core
from opstage.device.ort.sessions import SessionMaker
from opstage.device.values.gpu_tensors import GpuStream
from opstage.errors import ClosedError
from opstage.values import TYPE_CODES, Signature

R = TypeVar("R")
Report = Callable[[str, _core.Stream, str], object]
"""Told of each step of a stream's end: its name, the stream, and why it failed or else ""."""

_stranded: list[_core.Session] = []
"""Those of a failed GPU. The provider would throw from a destructor, which ends the process."""


@dataclass(eq=False)
class Resources:
    """Filled in on a thread as the model loads. It can be shut down however far that got."""

    backend: _core.Backend
    core: _core.Executor
    nodes: list[_core.Node] = field(default_factory=list)
    sessions: list[_core.Session] = field(default_factory=list)
    weight_bytes: int = 0
    gpu: GpuStream | None = None
    loading: threading.Lock = field(default_factory=threading.Lock)
    """Held for as long as a thread may add to them."""
    ending: threading.Event = field(default_factory=threading.Event)
    """Tells that thread that nobody waits for it any more."""

    def fill(self, load: Callable[[], R]) -> R:
        """Call what adds to these, unless their shutdown has come first."""
        with self.loading:
            if self.ending.is_set():
                raise ClosedError("the load was abandoned")
            return load()

    def open(self) -> None:
        """On a GPU, give this thread the context, for the ops, and make the graph's stream."""
        if (ordinal := self.backend.ordinal) is not None:
            self.backend.attach_thread()
            self.gpu = GpuStream(self.backend, ordinal, self.core.first_stream())

    def start(self, signature: Signature, maker: SessionMaker) -> None:
        wide, narrow = self.sessions[0], self.sessions[-1]
        inputs = [
            (
                info.name,
                TYPE_CODES.get(info.element, 0) if info.kind == "tensor" else 0,
                None if info.shape is None else [d if type(d) is int else -1 for d in info.shape],
                info.optional,
                maker.empty_sequence_value(info, self.sessions),
            )
            for info in signature.inputs
        ]
        outputs = [info.name for info in signature.outputs]
        self.core.start(wide, narrow, inputs, outputs)

    def why_lost(self) -> str | None:
        """None unless its GPU is known to have failed. The driver is not asked, so never blocks."""
        return self.gpu.why_lost if self.gpu and self.backend.gone() else None

    def shut_down(self, report: Report) -> None:
        """Block until no work is left, however long that takes, and only then free anything."""
        self.ending.set()
        with self.loading:
            self.backend.attach_thread()
            self.core.join()
            for stream in (*self.core.attached_streams(), *self.core.main_streams()):
                self._end_stream(stream, report)
            if self.gpu and self.backend.gone():
                _stranded.extend(self.sessions)
                self.sessions.clear()
            free(self.sessions, self.nodes)
            self.core.release_memory()
            if self.weight_bytes >= 1 << 20:
                _core.trim_heap()

    def _end_stream(self, stream: _core.Stream, report: Report) -> None:
        stream.join()
        for step in ("synchronize", *["unbind"] * stream.bound, "destroy"):
            try:
                if self.backend.gone():
                    return
                getattr(self.backend, step)(stream.handle)
            except Exception as error:
                report(step, stream, f"{step} failed: {error}")
            else:
                report(step, stream, "")


def free(sessions: list[_core.Session], nodes: list[_core.Node]) -> None:
    """The sessions go first, since they call the nodes."""
    while sessions:
        sessions.pop().close()
    while nodes:
        nodes.pop().destroy()
