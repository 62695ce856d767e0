"""The device: run slots, memory and completions, and the teardown of what executors used."""

import os
from collections.abc import Callable
from functools import partial

import anyio
import msgspec

from opstage import _core
from opstage.actors import events
from opstage.actors.base.actor import Actor, Message, Reply, handles
from opstage.actors.base.supervisor import Supervisor
from opstage.actors.executor.messages import GetMemoryStats, ModelSpec
from opstage.actors.isolation.workers import Workers
from opstage.actors.loader import AcquireLibrary, Lease, Loader, ReleaseLease
from opstage.actors.pause import Pauser
from opstage.device.backends import open_backend
from opstage.device.ort.sessions import open_environment
from opstage.device.resources import Resources
from opstage.device.stats import MemoryStats
from opstage.errors import LoadError
from opstage.loader.libraries.bundle import Bundle, Library, read_bundle
from opstage.options import PluggableAllocator

_STREAM_EVENTS = {
    "create": events.StreamCreated,
    "bind": events.StreamBound,
    "synchronize": events.StreamSynchronized,
    "unbind": events.StreamUnbound,
    "destroy": events.StreamDestroyed,
}


class ShutDown(Message[None], frozen=True):
    """Answered once its streams, sessions, ops and memory are gone."""

    engine: Resources
    model: str
    version: int


class ResetPeakMemory(Message[None], frozen=True):
    pass


class EmptyCache(Message[None], frozen=True):
    pass


class Device(Actor):
    vital = True
    backend: _core.Backend
    core: _core.Device
    environment: _core.Environment
    allocator: _core.Allocator
    pauser: Pauser

    def __init__(
        self,
        supervisor: Supervisor,
        loader: Loader,
        device: str | _core.Backend,
        threads: int,
        plugin: PluggableAllocator | None,
        bundle: Bundle | None = None,
    ) -> None:
        super().__init__(supervisor, "the device")
        self.name = device
        self.threads = threads
        self.plugin = plugin
        self.bundle = bundle
        """The plug-in's library, as it was first read."""
        self.workers = Workers()
        self._loader = loader
        self._lease: Lease | None = None
        self._closers: list[Callable[[], None]] = []
        self._engines: set[Resources] = set()
        self._watchers: dict[Callable[[], None], None] = {}

    async def set_up(self) -> None:
        hooks = await self._load_allocator(self.plugin) if self.plugin else []
        with anyio.CancelScope(shield=True):
            await self.supervisor.offload(partial(self._open, hooks))
        self.pauser = Pauser(self.supervisor, self.core)
        self.supervisor.wakeup.on_signal = self._on_signal

    async def tear_down(self) -> None:
        with anyio.CancelScope(deadline=self.supervisor.deadline()):
            await self.supervisor.offload(self._close)
            if self._lease:
                await self._loader.ask(ReleaseLease(self._lease))

    def new_engine(self, spec: ModelSpec) -> Resources:
        static = spec.static_shapes is not None
        core = _core.Executor(
            self.core, self.allocator, spec.name, spec.version, spec.memory_limit, static
        )
        self._engines.add(engine := Resources(self.backend, core))
        return engine

    def watch(self, callback: Callable[[], None]) -> None:
        """Call this soon, and then whenever any run ends, until it is unwatched."""
        self._watchers[callback] = None
        self.core.loud = True
        self.supervisor.wakeup.post(lambda: None)

    def unwatch(self, callback: Callable[[], None]) -> None:
        self._watchers.pop(callback, None)
        self.core.loud = bool(self._watchers)

    @handles(ShutDown)
    def _shut_down(self, message: ShutDown, reply: Reply[None]) -> None:
        engine, model, post = message.engine, (message.model, message.version), self._wakeup.post

        def report(step: str, stream: _core.Stream, failure: str) -> None:
            post(partial(self._notice, step, *model, stream.id, stream.key, failure))

        def released(held: int) -> None:
            self._engines.discard(engine)
            self.supervisor.events.emit(events.MemoryReleased(*model, held))

        def shut_down() -> None:
            engine.shut_down(report)
            if not post(partial(released, engine.core.memory_stats()["allocated_bytes"])):
                self.core.drain()  # The loop has gone, and these requests hold their inputs.

        self.supervisor.in_thread(shut_down, self.hand_over(reply))

    @handles(GetMemoryStats)
    def _memory_stats(self, _: GetMemoryStats, reply: Reply[MemoryStats]) -> None:
        weights = sum(engine.weight_bytes for engine in self._engines)
        self.supervisor.in_thread(
            lambda: msgspec.structs.replace(
                MemoryStats(**self.allocator.stats()), weight_bytes=weights
            ),
            reply,
        )

    @handles(ResetPeakMemory)
    def _reset_peak(self, _: ResetPeakMemory, reply: Reply[None]) -> None:
        self.supervisor.in_thread(self.allocator.reset_peak, reply)

    @handles(EmptyCache)
    def _empty_cache(self, _: EmptyCache, reply: Reply[None]) -> None:
        self.supervisor.in_thread(self.allocator.empty_cache, reply)

    def _on_signal(self) -> None:
        self.core.drain()  # Its callers wake later, so a run's events come before its answer.
        for notice in self.core.notices():
            self._notice(*notice)
        for watcher in list(self._watchers):
            watcher()

    def _notice(
        self, kind: str, model: str, version: int, stream: int, key: str | None, failure: str
    ) -> None:
        event: events.Event
        if kind == "memory":
            event = events.MemoryRefused(model, version, failure)
        elif failure:
            event = events.StreamFailed(model, version, stream, key, failure)
        else:
            event = _STREAM_EVENTS[kind](model, version, stream, key)
        self.supervisor.events.emit(event)

    async def _load_allocator(self, plugin: PluggableAllocator) -> list[int]:
        read = partial(read_bundle, Library(plugin.path))
        self.bundle = bundle = self.bundle or await self.supervisor.offload(read)
        self._lease = lease = await self._loader.ask(AcquireLibrary(bundle))
        hooks = await self.supervisor.offload(
            lambda: [lease.handle.symbol(name) if name else 0 for name in plugin.symbols]
        )
        for name, address in zip(plugin.symbols, hooks, strict=True):
            if name is not None and not address:
                raise LoadError(
                    f"allocator library {bundle.name} does not export {name!r}; in C++, declare it "
                    'extern "C"'
                )
        return hooks

    def _open(self, hooks: list[int]) -> None:
        self.environment = open_environment(self.threads)
        self._closers.append(self.environment.close)
        self.backend = open_backend(self.name, self.environment)
        library = self._lease.handle if self._lease else None
        self.allocator = _core.Allocator(self.backend, library, hooks)
        self._closers.append(self.allocator.close)
        spin = len(os.sched_getaffinity(0)) > 1  # On one CPU, a spinner holds up what it awaits.
        self.core = _core.Device(self.backend, self.threads, spin, self._wakeup.descriptor)
        self._closers.append(self.core.close)

    def _close(self) -> None:
        while self._closers:
            self._closers.pop()()
