"""What a lazy version keeps while it sleeps, and how an executor is made from that."""

from functools import partial

from msgspec.structs import replace

from opstage.actors.device import Services
from opstage.actors.executor.assembly import Assembler
from opstage.actors.executor.executor import Executor
from opstage.actors.executor.local import LocalExecutor
from opstage.actors.executor.messages import GetOpStates, GetStats
from opstage.actors.executor.plan import Plan
from opstage.actors.isolation.host.remote import RemoteExecutor
from opstage.actors.spec import ModelSpec
from opstage.device.stats import BatchingStatus, PrecisionStatus
from opstage.loader.graph.copy import ModelSource, stored_copy, writing
from opstage.loader.store.store import WeightLease
from opstage.values import Signature


class Stored:
    """Its lease keeps files in the store, which cost no thread, descriptor or mapping."""

    def __init__(self, services: Services, spec: ModelSpec, weights: WeightLease) -> None:
        self.spec, self.weights = spec, weights
        self.why_stateful = ""
        self.precision: PrecisionStatus | None = None
        self._services = services
        self._plan: Plan | None = None
        self.last: Executor | None = None
        """The latest executor, until it has been released."""

    async def check(self) -> Signature:
        """Load the model once and shut it down, unless the cache shows that it has loaded."""
        supervisor, spec = self._services.supervisor, self.spec
        if spec.options.isolate:
            self.spec = replace(spec, source=await supervisor.offload(self._copy))
        elif not (spec.bundles or spec.options.classes):
            assembler = partial(Assembler, spec, (), self.weights, self._services.context)
            if plan := await supervisor.offload(lambda: assembler().recall()):
                self.spec, self._plan, self.why_stateful = spec.without_graph(), plan, plan.stateful
                self.precision = plan.precision
                return plan.signature
        executor = await self.start()
        try:
            states = await executor.ask(GetOpStates())
            stats = await executor.ask(GetStats())
            self.note(stats.batching)
            self.precision = stats.precision
            if isinstance(executor, LocalExecutor):
                self._plan = executor.plan
                self.spec = replace(self.spec, source=executor.spec.source)
        finally:
            supervisor.begin_stop(executor)
        self.why_stateful = states.why_stateful
        self.spec = replace(
            self.spec, bundles=executor.spec.bundles, states=spec.states | states.prepared
        )
        await self.released()
        return executor.signature

    async def start(self) -> Executor:
        """The last one must have been released, since they use the same lease."""
        self._services.supervisor.check()
        if self.spec.options.isolate:
            self.last = RemoteExecutor(self._services, self.spec)
        else:
            self.last = LocalExecutor(self._services, self.spec, self.weights, self._plan)
        await self._services.supervisor.start(executor := self.last)
        return executor

    @property
    def quarantined(self) -> bool:
        last = self.last
        return isinstance(last, LocalExecutor) and not last.released.is_set()

    def note(self, batching: BatchingStatus | None) -> None:
        self.spec = replace(self.spec, batching=batching or self.spec.batching)

    async def released(self) -> None:
        """Wait until nothing of the last executor is left, which quarantine may put off."""
        if last := self.last:
            await last.stopped.wait()
        if isinstance(last, LocalExecutor):
            await last.released.wait()
        self.last = None

    def _copy(self) -> ModelSource:
        with writing(self.spec.source.label):
            return stored_copy(self.spec.source, self.weights)
