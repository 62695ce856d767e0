"""The device: memory, the scheduler and completions, and the teardown of what executors used."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import anyio
import msgspec

from opstage import _core
from opstage.actors import events
from opstage.actors.base.actor import Actor, Message, Reply, handles
from opstage.actors.base.supervisor import Supervisor
from opstage.actors.loader import AcquireLibrary, Lease, Loader, ReleaseLease
from opstage.actors.pause import Pauser
from opstage.actors.records import Records
from opstage.actors.spec import ModelSpec
from opstage.device.backends import open_backend
from opstage.device.ort.sessions import open_environment
from opstage.device.resources import Resources
from opstage.device.stats import MemoryStats
from opstage.device.traces import MAX_SPANS, Track
from opstage.errors import LoadError, LoadTimeoutError
from opstage.loader.libraries.bundle import Bundle, read_bundle
from opstage.loader.libraries.recipe import Library
from opstage.loader.store.store import Store
from opstage.options import PluggableAllocator, rank

_STREAM_EVENTS = {
    "create": events.StreamCreated,
    "bind": events.StreamBound,
    "synchronize": events.StreamSynchronized,
    "unbind": events.StreamUnbound,
    "destroy": events.StreamDestroyed,
}


class DeviceSettings(msgspec.Struct, frozen=True):
    name: str | _core.Backend
    threads: int
    plugin: PluggableAllocator | None = None
    bundle: Bundle | None = None
    """The plug-in's library, as it was first read."""


class DeviceContext(msgspec.Struct, frozen=True):
    """All that others know of the device. It never changes."""

    settings: DeviceSettings
    backend: _core.Backend
    environment: _core.Environment


class OpenResources(Message[Resources], frozen=True):
    spec: ModelSpec


class ShutDown(Message[None], frozen=True):
    """Answered once its streams, sessions, ops and memory are gone."""

    resources: Resources
    model: str
    version: int


class WhenIdle(Message[None], frozen=True):
    """Call `change`, which must not wait, while nothing runs. Abandoning withdraws it."""

    change: Callable[[], None]
    timeout: float


class Enlist(Message[None], frozen=True):
    """The five messages below concern the whole runtime, so this actor is to pass them on."""

    worker: Actor
    enlisted: bool = True


class GetMemoryStats(Message[MemoryStats], frozen=True):
    pass


class ResetPeakMemory(Message[None], frozen=True):
    pass


class EmptyCache(Message[None], frozen=True):
    pass


class StartTrace(Message[None], frozen=True):
    nodes: bool


class StopTrace(Message[list[Track]], frozen=True):
    outlasts = True


DeviceMessage = GetMemoryStats | ResetPeakMemory | EmptyCache | StartTrace | StopTrace


class AskDevice(Message[Any], frozen=True):
    """For an enlisted actor. The answer is None if its worker is restarting or stuck."""

    message: DeviceMessage


class AddTracks(Message[None], frozen=True):
    """From a worker that ends during a trace."""

    tracks: list[Track]


class Device(Actor):
    vital = True
    _allocator: _core.Allocator
    _scheduler: _core.Scheduler
    _pauser: Pauser
    _context: DeviceContext

    def __init__(self, supervisor: Supervisor, loader: Loader, settings: DeviceSettings) -> None:
        super().__init__(supervisor, "the device")
        self._loader, self._settings = loader, settings
        self._lease: Lease | None = None
        self._closers: list[Callable[[], None]] = []
        self._resources: set[Resources] = set()
        self._workers: set[Actor] = set()
        self._tracks: list[Track] | None = None
        """None unless a trace is being recorded."""
        self._trace = StartTrace(False)

    @property
    def tracing(self) -> bool:
        return self._tracks is not None

    async def set_up(self) -> DeviceContext:
        hooks = await self._load_allocator(plugin) if (plugin := self._settings.plugin) else []
        with anyio.CancelScope(shield=True):
            await self.supervisor.offload(partial(self._open, hooks))
        self._pauser = Pauser(self.supervisor, self._scheduler)
        self._wakeup.on_signal = self._on_signal
        self.supervisor.runs_at_rest = self._scheduler.at_rest
        return self._context

    async def tear_down(self) -> None:
        with anyio.CancelScope(deadline=self.supervisor.deadline()):
            if self._closers:
                await self.supervisor.wait(self.supervisor.in_thread(self._close, patient=True))
            if self._lease:
                await self._loader.ask(ReleaseLease(self._lease))

    @handles(OpenResources)
    def _open_resources(self, message: OpenResources, reply: Reply[Resources]) -> None:
        spec, options = message.spec, message.spec.options
        core = _core.Executor(
            self._scheduler,
            self._allocator,
            spec.name,
            spec.version,
            options.memory_limit,
            options.static_shapes is not None,
            options.max_queue,
            options.max_concurrency,
            rank(options.priority),
        )
        self._resources.add(resources := Resources(self._context.backend, core))
        reply.resolve(resources)

    @handles(ShutDown)
    def _shut_down(self, message: ShutDown, reply: Reply[None]) -> None:
        resources, model = message.resources, (message.model, message.version)

        def report(step: str, stream: _core.Stream, failure: str) -> None:
            self._wakeup.post(partial(self._notice, step, *model, stream.id, stream.key, failure))

        def released(held: int) -> None:
            self._resources.discard(resources)
            self.supervisor.events.emit(events.MemoryReleased(*model, held))

        def shut_down() -> None:
            resources.shut_down(report)
            held = resources.core.memory_stats()["allocated_bytes"]
            if not self._wakeup.post(partial(released, held)):
                self._scheduler.drain()  # The loop has gone, and these requests hold their inputs.

        self.supervisor.in_thread(shut_down, self.hand_over(reply), patient=True)

    @handles(WhenIdle)
    def _when_idle(self, message: WhenIdle, reply: Reply[None]) -> None:
        self._pauser.when_idle(message.change, message.timeout, reply)

    @handles(Enlist)
    def _enlist(self, message: Enlist, _: Reply[None]) -> None:
        (self._workers.add if message.enlisted else self._workers.discard)(message.worker)
        if message.enlisted and self._tracks is not None:
            message.worker.tell(AskDevice(self._trace))

    @handles(GetMemoryStats)
    def _memory_stats(self, message: GetMemoryStats, reply: Reply[MemoryStats]) -> None:
        async def total() -> MemoryStats:
            weights = {"weight_bytes": sum(each.weight_bytes for each in self._resources)}
            ours = MemoryStats(**await self.supervisor.offload(self._allocator.stats) | weights)
            return sum(await self._ask_workers(message), ours)

        self.supervisor.answer_later(reply, total)

    @handles(ResetPeakMemory)
    @handles(EmptyCache)
    def _tidy(self, message: ResetPeakMemory | EmptyCache, reply: Reply[None]) -> None:
        async def everywhere() -> None:
            emptying, ours = isinstance(message, EmptyCache), self._allocator
            await self.supervisor.offload(ours.empty_cache if emptying else ours.reset_peak)
            await self._ask_workers(message)

        self.supervisor.answer_later(reply, everywhere)

    @handles(StartTrace)
    def _start_trace(self, message: StartTrace, reply: Reply[None]) -> None:
        if self._tracks is not None:
            raise ValueError("this runtime is already recording a trace; end that one first")
        if message.nodes and self._context.backend.ordinal is not None:
            raise ValueError("nodes=True times only the CPU's work; on a GPU, use Nsight Systems")
        if message.nodes and not self._context.environment.profiles_runs:
            raise ValueError(
                "nodes=True needs ONNX Runtime 1.25 or later; upgrade it, or leave that out to see "
                "runs and custom ops"
            )
        self._tracks, self._trace = [], message
        self._scheduler.start_trace(MAX_SPANS, message.nodes)
        for worker in self._workers:
            worker.tell(AskDevice(message))
        reply.resolve(None)

    @handles(AddTracks)
    def _add_tracks(self, message: AddTracks, _: Reply[None]) -> None:
        if self._tracks is not None:
            self._tracks += message.tracks

    @handles(StopTrace)
    def _stop_trace(self, message: StopTrace, reply: Reply[list[Track]]) -> None:
        async def everywhere() -> list[Track]:
            try:
                theirs = await self._ask_workers(message)
                return [*tracks, *(track for each in theirs for track in each)]
            finally:
                self._tracks = None

        tracks = [] if self._tracks is None else self._tracks
        tracks.insert(0, Track("opstage", os.getpid(), *self._scheduler.stop_trace()))
        if self._workers:
            return self.supervisor.answer_later(reply, everywhere)
        self._tracks = None
        reply.resolve(tracks)

    async def _ask_workers(self, message: DeviceMessage) -> list[Any]:
        answers = await self.supervisor.ask_all(self._workers, AskDevice(message))
        return [answer for answer in answers.values() if answer is not None]

    def _on_signal(self) -> None:
        self._scheduler.drain()  # Its callers wake later, so a run's events come before its answer.
        for notice in self._scheduler.notices():
            self._notice(*notice)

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
        read, offload = partial(read_bundle, Library(plugin.path)), self.supervisor.offload
        with anyio.move_on_after(plugin.timeout) as timer:
            bundle = self._settings.bundle or await offload(read)
            self._lease = lease = await self._loader.ask(AcquireLibrary(bundle))
            hooks = await offload(
                lambda: [lease.handle.symbol(n) if n else 0 for n in plugin.symbols]
            )
        if timer.cancelled_caught:
            raise LoadTimeoutError(
                f"allocator library {os.fspath(plugin.path)!r} did not load within "
                f"{plugin.timeout:g} s; look for a constructor that hangs, or raise its timeout="
            )
        for name, address in zip(plugin.symbols, hooks, strict=True):
            if name is not None and not address:
                raise LoadError(
                    f"allocator library {bundle.name} does not export {name!r}; in C++, declare it "
                    'extern "C"'
                )
        plugin = msgspec.structs.replace(plugin, path=os.fspath(plugin.path))
        self._settings = msgspec.structs.replace(self._settings, plugin=plugin, bundle=bundle)
        return hooks

    def _open(self, hooks: list[int]) -> None:
        settings = self._settings
        environment = open_environment(settings.threads)
        self._closers.append(environment.close)
        backend = open_backend(settings.name, environment)
        self._allocator = _core.Allocator(
            backend, self._lease.handle if self._lease else None, hooks
        )
        self._closers.append(self._allocator.close)
        spin = len(os.sched_getaffinity(0)) > 1  # On one CPU, a spinner holds up what it awaits.
        try:
            self._scheduler = _core.Scheduler(
                backend, settings.threads, spin, self._wakeup.descriptor
            )
        except _core.Error as error:
            raise LoadError(f"cannot open the device: {error}") from None
        self._closers.append(self._scheduler.close)
        self._context = DeviceContext(settings, backend, environment)

    def _close(self) -> None:
        while self._closers:
            self._closers.pop()()


class Services(NamedTuple):
    """The actors that all of a runtime's models share."""

    supervisor: Supervisor
    loader: Loader
    device: Device
    context: DeviceContext
    records: Records


async def start_services(
    supervisor: Supervisor, settings: DeviceSettings, store: Store | None = None
) -> Services:
    await supervisor.start(loader := Loader(supervisor, store))
    context = await supervisor.start(device := Device(supervisor, loader, settings))
    return Services(supervisor, loader, device, context, Records(supervisor))
