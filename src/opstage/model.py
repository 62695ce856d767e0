"""A loaded model: run it, swap it, pin it and unload it."""

import os
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any, TypedDict, Unpack

import anyio
import msgspec

from opstage.actors.events import ModelLoaded
from opstage.actors.executor.local import Served
from opstage.actors.executor.messages import Drain, GetMemoryStats, GetStats, Run
from opstage.actors.static.selection import save_profile
from opstage.actors.versions import Stage, Version
from opstage.blocking import BlockingSession
from opstage.device.stats import MemoryStats, ModelStats
from opstage.errors import ClosedError, OpstageError
from opstage.options import Batching, SessionOptions
from opstage.sources import Inputs, OpSource, Source, check_source
from opstage.values import Outputs, Signature, ValueInfo


class Options(TypedDict, total=False):
    """The options of `load` and `swap`."""

    ops: Sequence[OpSource]
    batching: Batching | None
    session: SessionOptions | None
    warmup: Inputs | Sequence[Inputs] | None
    max_queue: int
    memory_limit: int | None
    static_shapes: Mapping[str, Sequence[int]] | None
    isolate: bool
    trust: bool | Collection[str]
    timeout: float | None


def check_names(call: str, options: Options) -> Options:
    for name in options.keys() - Options.__annotations__.keys():
        raise TypeError(
            f"{call}() has no option {name!r}; it has {', '.join(Options.__annotations__)}"
        )
    return options


class PinnedModel:
    """One version of a model."""

    def __init__(self, executor: Served) -> None:
        self._executor = executor

    @property
    def name(self) -> str:
        return self._executor.spec.name

    @property
    def version(self) -> int:
        """Starts at 1, and each swap raises it."""
        return self._executor.spec.version

    @property
    def signature(self) -> Signature:
        return self._executor.signature

    @property
    def inputs(self) -> list[ValueInfo]:
        return list(self.signature.inputs)

    @property
    def outputs(self) -> list[ValueInfo]:
        return list(self.signature.outputs)

    @property
    def metadata(self) -> dict[str, str]:
        """The model's own key-value pairs."""
        return dict(self.signature.metadata)

    @property
    def ready(self) -> bool:
        """False once it has stopped for good, or its GPU has failed."""
        return self.why_not_ready is None

    @property
    def why_not_ready(self) -> str | None:
        return self._executor.why_not_ready()

    async def run(
        self,
        inputs: Inputs,
        *,
        outputs: Sequence[str] | None = None,
        into: Mapping[str, Any] | None = None,
        wait: bool = True,
    ) -> Outputs:
        """Run the graph. The inputs are borrowed: do not change them until the work has ended.

        `outputs` picks some of the outputs, and `into` gives arrays to write them in. With
        `wait=False`, a full queue is an `OverloadedError`.
        """
        return await self._executor.ask(Run(inputs, outputs, into, wait))

    def as_session(self) -> BlockingSession:
        """A stand-in for `onnxruntime.InferenceSession`, for other threads."""
        return BlockingSession(lambda: self._executor)

    async def memory_stats(self) -> MemoryStats:
        return await self._executor.ask(GetMemoryStats())

    async def save_shape_profile(self, path: str | os.PathLike[str]) -> None:
        """Write the op signatures that this version has met, for `opstage specialize`."""
        await save_profile(self._executor, path)

    def __repr__(self) -> str:
        return f"<opstage model {self.name!r}, version {self.version}>"


class Model(PinnedModel):
    """A model, which always answers with its latest version. `runtime.load` makes one."""

    def __init__(self, stage: Stage, version: Version, forget: Callable[["Model"], None]) -> None:
        self._stage = stage
        self._forget = forget
        self._versions: list[Version] = []
        """Those that have not stopped. The last is the one that serves."""
        self._unloaded = False
        self._past = ModelStats()
        self._swapping = anyio.Lock()
        self._go_live(version)

    async def swap(
        self, source: Source, *, allow_breaking: bool = False, **options: Unpack[Options]
    ) -> None:
        """Load a new version beside this one, move new requests to it, and shut this one down.

        Options that are not given are kept. If the swap fails, nothing has changed.
        """
        self._stage.supervisor.check()
        checked = check_source(source)
        async with self._swapping:
            self._check_open()
            old = self._current
            merged = replace(old.options, **check_names("swap", options))
            new = await self._stage.start_version(self.name, checked, merged, old, allow_breaking)
            if self._unloaded:
                await self._stage.supervisor.stop(new.executor)
                self._check_open()
            self._go_live(new)
            retiring = self._retire_if_free(old)
        if retiring:
            await old.executor.stopped.wait()

    @asynccontextmanager
    async def pin(self) -> AsyncIterator[PinnedModel]:
        """Hold the current version across several runs, whatever is swapped in meanwhile."""
        self._stage.supervisor.check()
        self._check_open()
        version = self._current
        version.pins += 1
        try:
            yield PinnedModel(version.executor)
        finally:
            version.pins -= 1
            self._retire_if_free(version)

    async def unload(self) -> None:
        """Finish the admitted requests, then release everything. Cancelling only ends the wait."""
        supervisor = self._stage.supervisor
        if supervisor.closing.is_set() and self._executor.stopped.is_set():
            return
        if not supervisor.wakeup.is_current():
            raise supervisor.wrong_place()
        self._unloaded = True
        self._forget(self)
        executors = [version.executor for version in self._versions]
        for executor in executors:
            supervisor.begin_stop(executor, f"model {self.name!r} was unloaded")
        for executor in executors:
            await executor.stopped.wait()

    async def stats(self) -> ModelStats:
        """Counts, queue depth, batch sizes and latencies, over all versions."""
        total, older = self._past, self._versions[:-1]
        total += (current := await self._executor.ask(GetStats()))
        for version in older:
            with suppress(OpstageError):
                total += version.final or await version.executor.ask(GetStats())
        return msgspec.structs.replace(total, batching=current.batching)

    def _check_open(self) -> None:
        if self._unloaded:
            raise ClosedError(f"model {self.name!r} was unloaded")

    def _go_live(self, version: Version) -> None:
        self._versions.append(version)
        self._current, self._executor = version, version.executor
        self._stage.supervisor.events.emit(ModelLoaded(self.name, self.version))

    def _retire_if_free(self, version: Version) -> bool:
        free = version is not self._current and not version.pins
        if free and not self._stage.supervisor.closing.is_set():
            self._stage.supervisor.spawn(self._retire, version)
        return free

    async def _retire(self, version: Version) -> None:
        """Callers that wait for room in the old queue are answered too, so a swap drops none."""
        supervisor, executor = self._stage.supervisor, version.executor
        with suppress(OpstageError):
            with anyio.CancelScope(deadline=supervisor.deadline()):
                await executor.ask(Drain())
            stats = await executor.ask(GetStats())
            version.final = msgspec.structs.replace(stats, queue_depth=0, running=0)
        await supervisor.stop(
            executor, f"version {executor.spec.version} of {executor.label} has gone"
        )
        self._past += version.final or ModelStats()
        self._versions.remove(version)
