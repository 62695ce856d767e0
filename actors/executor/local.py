"""The executor: one version of one model. It admits requests, and ends in a fixed order."""

from collections import OrderedDict
from contextlib import suppress
from functools import partial

import anyio
import msgspec

from opstage.actors.base.actor import Actor, Message, Reply, handles
from opstage.actors.base.supervisor import Supervisor
from opstage.actors.device import Device, ShutDown
from opstage.actors.events import ModelQuarantined, ModelUnloaded
from opstage.actors.executor.assembly import Assembly, assemble
from opstage.actors.executor.batcher import Batcher
from opstage.actors.executor.messages import Drain, GetMemoryStats, GetStats, ModelSpec, Run
from opstage.actors.executor.trial import Trial
from opstage.actors.loader import AcquireLibrary, Lease, Loader, ReleaseLease
from opstage.actors.static.kernel_set import KernelSet
from opstage.actors.static.messages import (
    ApplyKernels,
    GetProfile,
    Prepared,
    PrepareKernels,
    SettleKernels,
)
from opstage.device.stats import MemoryStats, ModelStats
from opstage.device.values.requests import Checked, check_request
from opstage.errors import ClosedError, InvalidInputError, OverloadedError
from opstage.loader.static.profile import Profile, collect
from opstage.values import Outputs, Signature


class Served(Actor):
    """An actor that answers an `ExecutorMessage`, in this process or by way of another."""

    signature: Signature

    def __init__(self, supervisor: Supervisor, spec: ModelSpec) -> None:
        super().__init__(supervisor, f"model {spec.name!r}")
        self.spec = spec

    def why_not_ready(self) -> str | None:
        return self.refusal


class _Progress(Message[None], frozen=True):
    """A run has ended somewhere on the device, so there may be room."""


_PROGRESS = _Progress()


class Executor(Served):
    assembly: Assembly

    def __init__(
        self, supervisor: Supervisor, loader: Loader, device: Device, spec: ModelSpec
    ) -> None:
        super().__init__(supervisor, spec)
        self._loader = loader
        self._device = device
        self._leases: list[Reply[Lease]] = []
        self._kernels = KernelSet(self, loader, device.pauser)
        self._engine = device.new_engine(spec)
        self._core = self._engine.core
        self._batcher: Batcher | None = None
        self._trial: Trial | None = None
        self._waiting: OrderedDict[Reply[Outputs], Checked] = OrderedDict()
        """Callers for whom the queue has no room yet, oldest first."""
        self._draining: list[Reply[None]] = []
        self._direct = False
        """Whether a request may go straight to the core."""
        self._rejected = self._withdrawn = 0

    async def set_up(self) -> None:
        leases = await self._acquire_libraries()
        spec, engine = self.spec, self._engine

        def load() -> Assembly:
            try:
                return assemble(spec, leases, self._device, engine)
            finally:
                engine.loading.release()

        engine.loading.acquire()
        self.assembly = await self.supervisor.offload(load)
        self.signature = self.assembly.signature
        # Keep no bytes that nothing will read again, and share the libraries' with the loader.
        self.spec = msgspec.structs.replace(
            spec,
            source=msgspec.structs.replace(spec.source, graph=b""),
            bundles=tuple(lease.bundle for lease in leases),
            states={},
        )
        if verdict := self.assembly.verdict:
            if engine.gpu:  # Its kernels change with the batch's size, and may round to TF32.
                verdict = msgspec.structs.replace(verdict, coarse=True)
            self._trial = Trial(
                self.supervisor, self.spec, self.signature, verdict, self._run_alone, self._regroup
            )
        self.restart()
        if self._trial:
            await self._trial.try_examples()

    def restart(self) -> None:
        self._waiting.clear()
        if self._trial and (options := self.spec.batching):
            slots = self._device.core.slots
            self._batcher = Batcher(
                self.supervisor, self._core, self._trial, options, slots, self._watch
            )
        self._direct = self._batcher is None

    def why_not_ready(self) -> str | None:
        return self.refusal or self._engine.why_lost()

    def overdue(self) -> float:
        """For how many seconds some run has gone on since it was cancelled."""
        return self._core.overdue()

    async def tear_down(self) -> None:
        deadline = self.supervisor.deadline()
        with anyio.CancelScope(deadline=deadline):
            await self._finish_admitted()
        self.fail_pending(f"{self.refusal}, and shutdown_timeout passed before this request ended")
        self._device.unwatch(self._on_progress)
        released = anyio.Event()
        self.supervisor.spawn(self._release, released)
        with anyio.CancelScope(deadline=max(deadline, anyio.current_time() + 0.1)):
            return await released.wait()
        self._core.quarantine()
        self.supervisor.events.emit(ModelQuarantined(self.spec.name, self.spec.version))

    async def _finish_admitted(self) -> None:
        for reply in list(self._waiting):
            reply.abandon(ClosedError(self.refusal))
        idle: Reply[None] = Reply()
        self._drain(Drain(), idle)
        await self.supervisor.wait(idle)

    async def _release(self, released: anyio.Event) -> None:
        """Streams, then sessions, ops and memory, and only then the libraries. Has no deadline."""
        with suppress(ClosedError):  # The runtime has closed around quarantined work.
            await self._device.ask(ShutDown(self._engine, self.spec.name, self.spec.version))
            self._pending.clear()
            self.__dict__.pop("assembly", None)
            await self._kernels.close()
            while self._leases:
                await self._loader.ask(ReleaseLease(self._leases.pop().value))
            self.supervisor.events.emit(ModelUnloaded(self.spec.name, self.spec.version))
        released.set()

    async def _acquire_libraries(self) -> list[Lease]:
        """All at once. Whichever were granted are released by the teardown, whatever happens."""
        settled: Reply[None] = Reply()
        replies: list[Reply[Lease]] = []

        def answered(reply: Reply[Lease]) -> None:
            if reply.error is not None:
                return settled.reject(reply.error)
            self._leases.append(reply)
            if len(self._leases) == len(self.spec.bundles):
                settled.resolve(None)

        try:
            replies += (self._loader.send(AcquireLibrary(b), answered) for b in self.spec.bundles)
            if replies:
                await self.supervisor.wait(settled)
        finally:
            for reply in replies:
                if not reply.done:
                    reply.abandon()
        return [reply.value for reply in replies]

    @handles(Run)
    def _run(self, message: Run, reply: Reply[Outputs]) -> None:
        if self._direct and message.outputs is None and message.into is None:
            request = self._core.try_submit(
                message.inputs, reply, reply.will_poll, self.spec.max_queue
            )
            if request is not None:
                reply.on_abandon = request.cancel
                if request.polled:
                    reply.poll = request.poll
                return
        elif self._batcher and message.outputs is None and message.into is None:
            room = 0 if self._waiting else self.spec.max_queue
            if self._batcher.try_add(message.inputs, reply, room):
                return
        checked = self._check(message)
        if self._has_room() and not self._waiting:
            return self._admit(checked, reply, reply.will_poll)
        if not message.wait:
            self._rejected += 1
            raise OverloadedError(
                f"{self.label} has {self.spec.max_queue} requests queued, which is its max_queue; "
                "try again later"
            )
        self._waiting[reply] = checked
        reply.on_abandon = partial(self._withdraw, reply)
        if len(self._waiting) == 1:
            self._direct = False
            self._watch()

    @handles(Drain)
    def _drain(self, _: Drain, reply: Reply[None]) -> None:
        self._draining.append(reply)
        self._watch()

    @handles(_Progress)
    def _progress(self, _: _Progress, __: Reply[None]) -> None:
        if self._batcher:
            self._batcher.advance()
        while self._waiting and self._has_room():
            reply = next(iter(self._waiting))
            try:
                self._admit(self._waiting.pop(reply), reply, False)
            except (InvalidInputError, TypeError) as error:  # The caller changed an array.
                reply.reject(error)
        if self._waiting or (self._batcher and not self._batcher.idle):
            return
        self._direct = self._batcher is None
        if self._draining and self._core.outstanding:
            return
        self._device.unwatch(self._on_progress)
        while self._draining:
            self._draining.pop().resolve(None)

    @handles(GetStats)
    def _stats(self, _: GetStats, reply: Reply[ModelStats]) -> None:
        stats = msgspec.convert(self._core.stats(), ModelStats)
        if self._batcher:
            stats = self._batcher.stats(stats)
        ours = ModelStats(0, 0, self._withdrawn, self._rejected, len(self._waiting))
        reply.resolve(stats + ours)

    @handles(GetMemoryStats)
    def _memory_stats(self, _: GetMemoryStats, reply: Reply[MemoryStats]) -> None:
        weights = {"weight_bytes": self._engine.weight_bytes}
        reply.resolve(MemoryStats(**self._core.memory_stats() | weights))

    @handles(GetProfile)
    def _profile(self, _: GetProfile, reply: Reply[Profile]) -> None:
        spec = self.spec
        self.supervisor.in_thread(
            partial(collect, spec.name, self.assembly.nodes, spec.bundles), reply
        )

    @handles(PrepareKernels)
    def _stage_kernels(self, message: PrepareKernels, reply: Reply[Prepared]) -> None:
        self._kernels.stage(message.kernels, reply)

    @handles(ApplyKernels)
    def _apply_kernels(self, message: ApplyKernels, reply: Reply[None]) -> None:
        self._kernels.apply(message.timeout, reply)

    @handles(SettleKernels)
    def _settle_kernels(self, _: SettleKernels, reply: Reply[None]) -> None:
        self._kernels.settle(reply)

    def _check(self, message: Run) -> Checked:
        try:
            return check_request(
                self.signature,
                message.inputs,
                message.outputs,
                message.into,
                in_place=self.assembly.in_place,
                strict_dimensions=self._batcher is not None,
                gpu=None if self._batcher else self._engine.gpu,
            )
        except InvalidInputError:
            self._rejected += 1
            raise

    async def _run_alone(self, request: Checked) -> Outputs:
        assert self._batcher
        return await self._batcher.run_alone(request)

    def _regroup(self, distrust: bool) -> None:
        if self._batcher:
            self._batcher.regroup(distrust)

    def _has_room(self) -> bool:
        return (self._batcher or self._core).queued < self.spec.max_queue

    def _admit(self, checked: Checked, reply: Reply[Outputs], will_poll: bool) -> None:
        if self._batcher:
            return self._batcher.add(checked, reply)
        request = self._core.submit(checked.inputs, reply, will_poll, checked.outputs, checked.into)
        reply.on_abandon = request.cancel
        if request.polled:
            reply.poll = request.poll

    def _withdraw(self, reply: Reply[Outputs]) -> None:
        if self._waiting.pop(reply, None):
            self._withdrawn += 1
            self._watch()

    def _watch(self) -> None:
        self._device.watch(self._on_progress)

    def _on_progress(self) -> None:
        self.tell(_PROGRESS)
