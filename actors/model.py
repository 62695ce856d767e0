"""The model actor: a model's versions, and their pins, swaps, residence and end."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import anyio
import msgspec

from opstage.actors.base.actor import Actor, Message, Reply, handles
from opstage.actors.device import Services
from opstage.actors.events import ModelLoaded
from opstage.actors.executor.executor import Executor
from opstage.actors.executor.messages import Drain, GetStats
from opstage.actors.loader import ReleaseWeights
from opstage.actors.options import LoadOptions
from opstage.actors.sleep.room import Room
from opstage.actors.sleep.sleeper import SetPinned, Sleeper, Wake
from opstage.actors.static.selection import Selection
from opstage.actors.versions import Version, start_version
from opstage.device.stats import ModelStats
from opstage.errors import ClosedError, LoadError, OpstageError
from opstage.loader.graph.copy import ModelSource
from opstage.loader.kept import KeptGraph


class Swap(Message[None], frozen=True):
    source: ModelSource | None
    """None keeps the graph."""
    options: Mapping[str, Any]
    allow_breaking: bool


class Pin(Message[Executor], frozen=True):
    """The executor of the version that serves, awake. It lasts until it is unpinned, or the model
    goes."""


class Unpin(Message[None], frozen=True):
    executor: Executor


class _Moved(Message[None], frozen=True):
    """A lazy version has woken, or its requests must wait from now on."""


class Unload(Message[None], frozen=True):
    """It has ended when the actor has stopped."""


class ModelActor(Actor):
    """Requests do not pass through it: it calls `announce` with the executor that they should go
    to, whenever that changes."""

    def __init__(
        self,
        services: Services,
        kernels: Selection,
        room: Room,
        name: str,
        source: ModelSource,
        options: LoadOptions,
        announce: Callable[[Executor], None],
    ) -> None:
        super().__init__(services.supervisor, f"model {name!r}")
        self._start = partial(
            start_version, services, kernels, room, partial(self.tell, _Moved()), name
        )
        self._first: list[tuple[ModelSource, LoadOptions]] = [(source, options)]
        self._announce, self._loader = announce, services.loader
        self._versions: list[Version] = []
        """Those that have not stopped. The last is the one that serves."""
        self._graph: KeptGraph | None = None
        """That of the version that serves."""
        self._past = ModelStats()
        self._swapping = anyio.Lock()

    @property
    def pins(self) -> int:
        """Those on all its versions. Each open sequence has one."""
        return sum(version.pins for version in self._versions)

    async def set_up(self) -> None:
        self._go_live(await self._start(*self._first.pop()))

    async def tear_down(self) -> None:
        for version in list(self._versions):
            self.supervisor.begin_stop(version.executor, self.refusal)
        for version in list(self._versions):
            await version.executor.stopped.wait()
        if self._graph:
            await self._release(self._graph)

    @handles(Swap)
    def _swap(self, message: Swap, reply: Reply[None]) -> None:
        async def swap() -> None:
            async with self._swapping:
                self._check_open()
                old = self._versions[-1]
                options = old.options.updated("swap", message.options)
                try:
                    new = await self._start(message.source, options, old, message.allow_breaking)
                except LoadError:
                    if message.source is None:
                        self._check_open()  # An unload takes the graph away.
                    raise
                if self.refusal:
                    self.supervisor.begin_stop(new.executor)
                    await self._release(new.graph)
                    await new.executor.stopped.wait()
                self._check_open()
                self._go_live(new)
                retiring = self._retire_if_free(old)
            if new.graph is not old.graph:
                await self._release(old.graph)
            if retiring:
                await old.executor.stopped.wait()

        # Even after an unload, its caller hears nothing until the new version has gone too.
        self.supervisor.answer_later(self.hand_over(reply), swap)

    @handles(Pin)
    def _pin(self, _: Pin, reply: Reply[Executor]) -> None:
        def woken(waking: Reply[Executor]) -> None:
            if waking.error is None:
                reply.resolve(waking.value)
            else:
                reply.abandon(waking.error)

        (version := self._versions[-1]).pins += 1
        reply.on_abandon = partial(self.tell, Unpin(executor := version.executor))
        if isinstance(executor, Sleeper):
            executor.tell(SetPinned(True))
            executor.send(Wake(), woken)
        else:
            reply.resolve(executor)

    @handles(Unpin)
    def _unpin(self, message: Unpin, _: Reply[None]) -> None:
        for version in self._versions:
            if version.executor.spec.version == message.executor.spec.version:
                version.pins -= 1
                if isinstance(version.executor, Sleeper):
                    version.executor.tell(SetPinned(version.pins > 0))
                self._retire_if_free(version)

    @handles(_Moved)
    def _moved(self, _: _Moved, __: Reply[None]) -> None:
        if self._versions:
            self._announce(self._versions[-1].executor.front)

    @handles(Unload)
    def _unload(self, _: Unload, __: Reply[None]) -> None:
        for actor in self, *(version.executor for version in self._versions):
            self.supervisor.begin_stop(actor, f"{self.label} was unloaded")
        for version in self._versions:
            version.place.retiring = True
        self.tell(_Moved())

    @handles(GetStats)
    def _stats(self, message: GetStats, reply: Reply[ModelStats]) -> None:
        async def total() -> ModelStats:
            stats, (*older, serving) = self._past, self._versions
            current = await serving.executor.ask(message)
            for version in older:
                with suppress(OpstageError):
                    stats += version.final or await version.executor.ask(message)
            return msgspec.structs.replace(
                stats + current, batching=current.batching, precision=current.precision
            )

        self.supervisor.answer_later(reply, total)

    async def _release(self, graph: KeptGraph) -> None:
        """The loader has the message before this first waits, so cancelling loses nothing."""
        if graph.lease:
            with suppress(ClosedError):
                await self.supervisor.wait(self._loader.send(ReleaseWeights(graph.lease)))

    def _check_open(self) -> None:
        if self.refusal:
            raise ClosedError(self.refusal)

    def _go_live(self, version: Version) -> None:
        if self._versions:
            self._versions[-1].place.retiring, version.place.replaces = True, None
        self._versions.append(version)
        self._graph = version.graph
        self._announce(version.executor.front)
        spec = version.executor.spec
        self.supervisor.events.emit(ModelLoaded(spec.name, spec.version))

    def _retire_if_free(self, version: Version) -> bool:
        free = version is not self._versions[-1] and not version.pins
        if free and not self.supervisor.closing.is_set():
            self.supervisor.spawn(self._retire, version)
        return free

    async def _retire(self, version: Version) -> None:
        """Callers that wait for room in the old queue are answered too, so a swap drops none.

        A long queue may take as long as it needs. Only a version that stops answering is cut off.
        """
        executor = version.executor
        with suppress(OpstageError):
            stats, answering = await executor.ask(GetStats()), True
            while answering:
                with anyio.CancelScope(deadline=self.supervisor.deadline()) as patience:
                    await executor.ask(Drain())
                ended, stats = stats.completed + stats.failed, await executor.ask(GetStats())
                answering = patience.cancelled_caught and stats.completed + stats.failed > ended
            version.final = msgspec.structs.replace(stats, queue_depth=0, running=0, sequences=0)
        gone = f"version {executor.spec.version} of {self.label} has gone"
        await self.supervisor.stop(executor, gone)
        self._past += version.final or ModelStats()
        self._versions.remove(version)
