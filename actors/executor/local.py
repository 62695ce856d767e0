"""An executor that runs its requests in this process, and ends in a fixed order."""

from collections import Counter
from contextlib import suppress
from functools import partial
from typing import Any

import anyio
import msgspec

from opstage import _core
from opstage._core import Request
from opstage.actors.base.actor import Reply, handles
from opstage.actors.device import GetMemoryStats, OpenResources, Services, ShutDown
from opstage.actors.events import ModelQuarantined, ModelUnloaded
from opstage.actors.executor.assembly import Assembler, Assembly
from opstage.actors.executor.chunk_trial import chunks_agree
from opstage.actors.executor.executor import Executor, Progress
from opstage.actors.executor.messages import (
    CloseSequence,
    Distrust,
    GetOpStates,
    GetOverdue,
    GetStats,
    KeepStep,
    OpenSequence,
    Run,
)
from opstage.actors.executor.op_state import OpStates, save_states
from opstage.actors.executor.plan import Evidence, Plan, note_evidence
from opstage.actors.executor.sequences import Sequences, Step
from opstage.actors.executor.step_trial import StepTrial
from opstage.actors.executor.trial import Trial
from opstage.actors.loader import (
    AcquireLibrary,
    AcquireWeights,
    Lease,
    ReleaseLease,
    ReleaseWeights,
)
from opstage.actors.spec import ModelSpec
from opstage.actors.static.kernel_set import KernelSet
from opstage.actors.static.messages import (
    ApplyKernels,
    GetProfile,
    Prepared,
    PrepareKernels,
    SettleKernels,
)
from opstage.device.resources import Resources
from opstage.device.stats import MemoryStats, ModelStats, core_stats
from opstage.device.values.requests import Checked, check_request
from opstage.errors import ClosedError
from opstage.loader.static.profile import Profile, collect
from opstage.loader.store.store import WeightLease
from opstage.values import Outputs


class LocalExecutor(Executor):
    _assembly: Assembly
    _core: _core.Executor

    def __init__(
        self,
        services: Services,
        spec: ModelSpec,
        lent: WeightLease | None = None,
        plan: Plan | None = None,
    ) -> None:
        """A lazy model lends its lease, which outlasts this, and after the first time its plan."""
        super().__init__(services, spec)
        self.released = anyio.Event()
        """Set once nothing of it is left. In quarantine, that is after it has stopped."""
        self._lent, self._stored_plan = lent, plan
        self._resources: Resources | None = None
        self._leases: list[Reply[Lease]] = []
        self._kernels = KernelSet(services, self)
        self._trial: Trial | None = None
        self._sequences: Sequences | None = None
        self._checked: Counter[str] = Counter()
        """The requests whose answers the trial checks, as fields of `ModelStats`."""
        self._watch: Reply[None] | None = None

    async def set_up(self) -> None:
        with anyio.CancelScope(shield=True):  # Whatever happens, it has a shutdown to report.
            self._resources = resources = await self._services.device.ask(OpenResources(self.spec))
        self._core = resources.core
        self._core.find_deadline = self._wakeup.deadline
        self.try_start = self._core.try_start  # type: ignore[assignment, method-assign]
        leases = await self._acquire_libraries()
        self.weights = weights = self._lent or await self._services.loader.ask(AcquireWeights())
        spec, context = self.spec, self._services.context

        def assemble() -> Assembly:
            assembler = Assembler(spec, leases, weights, context)
            if self._stored_plan:
                return assembler.wake(self._stored_plan, resources)
            return assembler.load(resources, to_sleep=self._lent is not None)

        self._assembly = await self.supervisor.offload(partial(resources.fill, assemble))
        plan = self._assembly.plan
        self.signature = plan.signature
        # Share the libraries' bytes with the loader.
        bundles = tuple(lease.bundle for lease in leases)
        self.spec = msgspec.structs.replace(self.spec.without_graph(), bundles=bundles)
        self._kernels.serve(self._assembly.nodes, bundles)
        if (verdict := plan.verdict) and resources.gpu:
            # Its kernels change with the batch's size, and may round to TF32.
            verdict = msgspec.structs.replace(verdict, coarse=True)
        known = self._assembly.evidence
        evidence: Evidence = None
        if plan.carrying:
            self._sequences = Sequences(self, self._core, plan, verdict)
            self.try_step = self._sequences.try_step  # type: ignore[method-assign]
            on_gpu = resources.gpu is not None
            on_trial = plan.carrying.chunking == "trial" and not plan.stateful
            if on_trial and (known or await chunks_agree(self, self._core, plan, on_gpu)):
                self._core.allow_chunks()
                evidence = "chunks"
        elif verdict:
            self._trial = Trial(self, self._core, verdict)
            self._core.on_doubt = self._doubt
            if spec.batching is None:
                evidence = await self._trial.try_examples(known)
        if evidence and not known:
            await self.supervisor.offload(partial(note_evidence, plan, context, weights, evidence))

    async def tear_down(self) -> None:
        if self._resources is None:
            return self.released.set()
        if self._sequences:
            self._sequences.refuse_waiting(self.refusal)
        await self._finish_admitted(deadline := self.supervisor.deadline())
        self.supervisor.spawn(self._release, self._resources)
        with anyio.CancelScope(deadline=max(deadline, anyio.current_time() + 0.1)):
            return await self.released.wait()
        self._core.quarantine()
        self.supervisor.events.emit(ModelQuarantined(self.spec.name, self.spec.version))

    async def _release(self, resources: Resources) -> None:
        """Streams, then sessions, ops and memory, and only then the leases. Has no deadline."""
        name, version = self.spec.name, self.spec.version
        self._core.on_doubt = self._core.find_deadline = None
        if self._sequences:
            self._sequences.close_all()
        with suppress(ClosedError):  # The runtime has closed around quarantined work.
            await self._services.device.ask(ShutDown(resources, name, version))
            self._pending.clear()
            self.__dict__.pop("_assembly", None)
            if self._lent:
                await self.supervisor.wait(
                    self.supervisor.in_thread(self._lent.unmap, patient=True)
                )
            elif weights := self.weights:
                await self._services.loader.ask(ReleaseWeights(weights))
            await self._kernels.close()
            while self._leases:
                await self._services.loader.ask(ReleaseLease(self._leases.pop().value))
            if not self._lent:
                self.supervisor.events.emit(ModelUnloaded(name, version))
        self.released.set()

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
            send = self._services.loader.send
            replies += (send(AcquireLibrary(bundle), answered) for bundle in self.spec.bundles)
            if replies:
                await self.supervisor.wait(settled)
        finally:
            for reply in replies:
                if not reply.done:
                    reply.abandon()
        return [reply.value for reply in replies]

    @property
    def plan(self) -> Plan:
        return self._assembly.plan

    @property
    def last_used(self) -> float:
        return self._core.last_request()

    def why_not_ready(self) -> str | None:
        return self.refusal or (self._resources.why_lost() if self._resources else None)

    def check(self, run: Run) -> Request | Step:
        if self._sequences and run.step:
            return self._sequences.check(run)
        request = check_request(
            self.signature,
            run.inputs,
            run.outputs,
            run.into,
            in_place=self._assembly.plan.in_place,
            strict_dimensions=self._trial is not None,
            gpu=self._resources.gpu if self._resources and not self._trial else None,
        )
        return self._core.prepare(*request)

    def start(self, request: Request | Step, reply: Reply[Outputs], priority: int) -> None:
        if isinstance(request, Step):
            assert self._sequences
            return self._sequences.start(request, reply, priority)
        if self._trial:
            self._trial.offer(request.source[0])
        self._core.submit(request, reply, priority)

    def waiting(self, priority: int) -> int:
        return self._core.waiting(priority)

    def is_idle(self) -> bool:
        checking = self._checked["running"] or ((trial := self._any_trial) and trial.busy)
        return not (self._core.outstanding or checking)

    def watch(self) -> None:
        if self._watch is None or self._watch.done:
            self._watch = Reply()
            self._watch.wake = partial(self.tell, Progress())
            self._core.watch(self._watch)

    @property
    def _any_trial(self) -> Trial | StepTrial | None:
        return self._sequences.trial if self._sequences else self._trial

    def _doubt(self, reply: Reply[Outputs], source: Any, *findings: Any) -> None:
        """The core has an answer from a batch, which the caller must not see unchecked."""

        async def review() -> Outputs:
            assert self._trial
            outcome = "cancelled"
            try:
                outputs = await self._trial.review(Checked(*source), *findings)
                outcome = "completed"
                return outputs
            except Exception:
                outcome = "failed"
                raise
            finally:
                self._checked.update({"running": -1, outcome: 1})
                self.tell(Progress())

        if reply.done:  # Its caller has left and may have reused the inputs, which prove nothing.
            return self._checked.update(["cancelled"])
        self._checked["running"] += 1
        self.supervisor.answer_later(reply, review)

    @handles(GetStats)
    def _stats(self, _: GetStats, reply: Reply[ModelStats]) -> None:
        checked = msgspec.convert({**self._checked}, ModelStats)
        total = core_stats(self._core) + checked + self._admission.stats()
        total += self._sequences.stats() if self._sequences else ModelStats()
        trial = self._any_trial
        status = {"batching": trial and trial.status, "precision": self.plan.precision}
        reply.resolve(msgspec.structs.replace(total, **status))

    @handles(OpenSequence)
    def _open_sequence(self, message: OpenSequence, reply: Reply[None]) -> None:
        assert self._sequences
        self._sequences.open(message, reply)

    @handles(KeepStep)
    def _keep_step(self, message: KeepStep, reply: Reply[None]) -> None:
        if self._sequences:
            self._sequences.keep(message.number, message.answered)
        reply.resolve(None)

    @handles(CloseSequence)
    def _close_sequence(self, message: CloseSequence, reply: Reply[None]) -> None:
        if self._sequences:
            self._sequences.close(message.number)
        reply.resolve(None)

    @handles(GetMemoryStats)
    def _memory_stats(self, _: GetMemoryStats, reply: Reply[MemoryStats]) -> None:
        weights = {"weight_bytes": self._resources.weight_bytes if self._resources else 0}
        reply.resolve(MemoryStats(**self._core.memory_stats() | weights))

    @handles(GetOpStates)
    def _op_states(self, _: GetOpStates, reply: Reply[OpStates]) -> None:
        assert self._resources
        work = partial(save_states, self.plan.stateful, self._assembly.nodes)
        self.supervisor.in_thread(partial(self._resources.fill, work), reply)

    @handles(GetOverdue)
    def _overdue(self, _: GetOverdue, reply: Reply[float]) -> None:
        reply.resolve(self._core.overdue())

    @handles(Distrust)
    def _distrust(self, message: Distrust, reply: Reply[None]) -> None:
        if trial := self._any_trial:
            trial.adopt(message.finding)
        reply.resolve(None)

    @handles(GetProfile)
    def _profile(self, _: GetProfile, reply: Reply[Profile]) -> None:
        work = partial(collect, self.spec.name, self._assembly.nodes, self.spec.bundles)
        self.supervisor.in_thread(work, reply)

    @handles(PrepareKernels)
    def _prepare_kernels(self, message: PrepareKernels, reply: Reply[Prepared]) -> None:
        self._kernels.prepare(message.kernels, reply)

    @handles(ApplyKernels)
    def _apply_kernels(self, message: ApplyKernels, reply: Reply[None]) -> None:
        self._kernels.apply(message.timeout, reply)

    @handles(SettleKernels)
    def _settle_kernels(self, _: SettleKernels, reply: Reply[None]) -> None:
        self._kernels.settle(reply)
