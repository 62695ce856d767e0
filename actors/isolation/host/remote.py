"""An executor whose requests run in a worker. It passes asks on, and restarts the worker."""

import math
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from typing import Any

import anyio
from msgspec.structs import replace

from opstage.actors.base.actor import Message, Reply, handles
from opstage.actors.base.tasks import Tasks
from opstage.actors.device import AskDevice, Enlist, GetMemoryStats, Services
from opstage.actors.events import ModelUnloaded, WorkerDied, WorkerStarted
from opstage.actors.executor.executor import Executor, Progress
from opstage.actors.executor.messages import (
    CloseSequence,
    Drain,
    GetOpStates,
    GetStats,
    KeepStep,
    OpenSequence,
    Run,
)
from opstage.actors.isolation.host.budget import STEADY_AFTER, Budget
from opstage.actors.isolation.host.connection import MAX_RERUNS, Call, Connection, Ending, Packed
from opstage.actors.isolation.host.launch import Launch
from opstage.actors.isolation.host.replay import Replay
from opstage.actors.loader import AcquireWeights, ReleaseWeights
from opstage.actors.spec import ModelSpec
from opstage.actors.static.messages import ApplyKernels, GetProfile, PrepareKernels, SettleKernels
from opstage.device.stats import MemoryStats, ModelStats
from opstage.device.values.inputs import as_they_are, check_dimensions
from opstage.device.values.requests import check_request
from opstage.errors import (
    ClosedError,
    DeviceLostError,
    InvalidInputError,
    LoadError,
    OpstageError,
    OverloadedError,
    WorkerDiedError,
)
from opstage.options import PRIORITIES
from opstage.values import Outputs, Signature

PATIENCE = 2.0
"""Seconds to wait for figures from a worker that may be stuck."""
RESTART_TIMEOUT = 30.0
"""Seconds for a restart, or ten times what the first load took if that is more."""
_TIME_TO_DIE = 10.0


class RemoteExecutor(Executor):
    _launch: Launch

    def __init__(self, services: Services, spec: ModelSpec) -> None:
        super().__init__(services, spec)
        self._peeks = True
        self._connection: Connection | None = None
        self._ready: Connection | None = None
        """The connection, while its worker takes requests."""
        self._held: dict[Call, None] = {}
        """Asks that wait for a restart, oldest first."""
        self._in_flight = [0 for _ in PRIORITIES]
        options, threads = spec.options, services.context.settings.threads
        rows = options.batching.max_size if options.batching else 1
        self._running = min(threads, options.max_concurrency or threads) * rows
        """The most requests in flight that may be running, and so are not taken to be queued."""
        self._counts: Counter[str] = Counter()
        self._past = ModelStats()
        self._budget, self._replay = Budget(), Replay()
        self._restart_timeout = math.inf
        self._watched = False
        self._last_request = 0.0
        self._finishing = anyio.Event()
        self._ended: anyio.Event | None = None

    async def set_up(self) -> None:
        self.weights = weights = await self._services.loader.ask(AcquireWeights())
        launch = partial(Launch, self.spec, self._services, weights)
        self._launch = await self.supervisor.offload(launch)
        self.spec, self._ended = self.spec.without_graph(), anyio.Event()
        self.supervisor.spawn(self._supervise, started := Reply[Signature](), self._ended)
        began = time.monotonic()
        self.signature = await self.supervisor.wait(started)
        self._restart_timeout = max(RESTART_TIMEOUT, 10 * (time.monotonic() - began))

    async def tear_down(self) -> None:
        if self._ended is None:
            return await self._release_weights()
        in_time = await self._finish_admitted(deadline := self.supervisor.deadline())
        self._finishing.set()
        self._advance()
        with anyio.CancelScope(deadline=deadline if in_time else -math.inf):
            return await self._ended.wait()
        self.fail_pending(self.refusal or "")
        if self._connection:
            self._connection.kill("passing shutdown_timeout")
        with anyio.move_on_after(_TIME_TO_DIE):
            await self._ended.wait()

    def check(self, run: Run) -> Packed:
        """Names no GPU, so a tensor that is on one is refused: it cannot cross."""
        if run.step:
            return Packed.of(*self.check_step(run), run.step)
        strict = self.spec.options.batching is not None
        request = check_request(
            self.signature, run.inputs, run.outputs, run.into, strict_dimensions=strict
        )
        return Packed.of(*request)

    def try_start(self, inputs: object, reply: Reply[Outputs], priority: int | None) -> bool:
        arrays = as_they_are(inputs, self.signature.inputs)
        if arrays is None or (priority := self._admission.room_at(priority)) is None:
            return False
        if self.spec.options.batching:
            try:
                check_dimensions(arrays, self.signature.inputs)
            except InvalidInputError:
                return False  # Admission counts it.
        if reply.deadline is None:
            reply.deadline = self._wakeup.deadline()
        self.start(Packed.of(arrays), reply, priority)
        return True

    def start(self, request: Packed, reply: Reply[Outputs], priority: int) -> None:
        self._in_flight[priority] += 1
        self._last_request = time.monotonic()
        self._forward(request, reply, priority)

    def waiting(self, priority: int) -> int:
        return max(self._in_flight[priority] - (self._running if self._ready else 0), 0)

    def is_idle(self) -> bool:
        return not any(self._in_flight)

    @property
    def last_used(self) -> float:
        return self._last_request

    def watch(self) -> None:
        self._watched = True

    @handles(OpenSequence)
    @handles(GetOpStates)
    @handles(GetProfile)
    @handles(PrepareKernels)
    @handles(ApplyKernels)
    @handles(SettleKernels)
    def _forward(
        self, message: Message[Any] | Packed, reply: Reply[Any], priority: int = 0
    ) -> None:
        call = Call(message, reply, self._done, priority)
        reply.on_abandon = partial(self._withdraw, call)
        if self._ready and not self._held:
            self._ready.send(call)
        else:
            self._held[call] = None

    @handles(KeepStep)
    @handles(CloseSequence)
    def _notify(self, message: KeepStep | CloseSequence, reply: Reply[None]) -> None:
        """The next worker will not know the sequence."""
        if self._ready:
            self._ready.send(Call(message, reply, Call.settle))

    @handles(Drain)
    def _drain_both(self, message: Drain, reply: Reply[None]) -> None:
        async def drain() -> None:
            self._admission.drain(here := self.own_reply())
            await self.supervisor.wait(here)
            self._forward(message, there := self.own_reply())  # Its trial may still be at work.
            await self.supervisor.wait(there)

        self.supervisor.answer_later(reply, drain)

    @handles(GetStats)
    def _stats(self, message: GetStats, reply: Reply[ModelStats]) -> None:
        async def total() -> ModelStats:
            if (connection := self._ready) and (figures := await self._observe(message)):
                connection.figures = figures
            stats = self._past + (self._ready.figures if self._ready else ModelStats())
            counts = {k: self._counts[k] for k in ("completed", "failed", "cancelled", "rejected")}
            counts["cancelled"] -= stats.dropped
            held = sum(type(call.message) is Packed for call in self._held)
            stats = replace(stats, queue_depth=stats.queue_depth + held, **counts)
            return stats + self._admission.stats()

        self.supervisor.answer_later(reply, total)

    @handles(GetMemoryStats)
    def _memory_stats(self, message: GetMemoryStats, reply: Reply[MemoryStats]) -> None:
        async def figures() -> MemoryStats:
            return await self._observe(message) or MemoryStats()

        self.supervisor.answer_later(reply, figures)

    @handles(AskDevice)
    def _ask_device(self, message: AskDevice, reply: Reply[Any]) -> None:
        if self._ready:  # At once, so that it comes before any later request.
            self.supervisor.answer_later(reply, self._observed, self._ready.observe(message))
        else:
            reply.resolve(None)

    async def _observe(self, message: Message[Any]) -> Any:
        return self._ready and await self._observed(self._ready.observe(message))

    async def _observed(self, answer: Any) -> Any:
        """The worker's answer, or None if it is restarting or stuck."""
        with suppress(TimeoutError, OpstageError):
            return await answer(PATIENCE)

    def _advance(self) -> None:
        while self._ready and self._held:
            del self._held[call := next(iter(self._held))]
            self._ready.send(call)
        if self._finishing.is_set() and self._connection and not self._held:
            self._connection.stop(self.refusal or "")

    def _done(self, call: Call, value: object, error: Exception | None) -> None:
        message, outcome = call.message, "failed"
        if error is None:
            outcome = "completed"
            if type(message) is Packed:
                self._budget.refill()
            else:
                self._replay.note(message)
        elif type(error) is ClosedError:
            outcome = "cancelled"
        elif type(error) is InvalidInputError and type(message) is Packed and message.step:
            outcome = "rejected"  # Only the worker knows its position.
        elif isinstance(error, DeviceLostError) and self._ready:
            self._ready.kill("losing its GPU")
            self._ready = None
        call.settle(value, error)
        self._count(call, outcome)

    def _withdraw(self, call: Call) -> None:
        if call in self._held or (self._connection and self._connection.cancel(call)):
            self._held.pop(call, None)
            self._count(call, "cancelled")
            self._advance()

    def _count(self, call: Call, outcome: str) -> None:
        if type(call.message) is Packed:
            self._in_flight[call.priority] -= 1
            self._counts[outcome] += 1
            self._progressed()

    def _progressed(self) -> None:
        if self._watched:
            self._watched = False
            self.tell(Progress())

    async def _release_weights(self) -> None:
        if self.weights:
            with suppress(ClosedError):
                await self._services.loader.ask(ReleaseWeights(self.weights))

    async def _supervise(self, started: Reply[Signature], ended: anyio.Event) -> None:
        try:
            while self._held or not self.refusal:
                self._connection = connection = Connection(self._services, self.spec, self._replay)
                async with Tasks(self.supervisor) as tasks:
                    tasks.start(self._bring_up, connection, started)
                    ending = await connection.live(self._launch)
                if not started.done:
                    died = LoadError(f"the worker of {self.label} {ending.reason} as it loaded")
                    return started.reject(connection.loaded.error or died)
                self._bury(connection, ending)
                with anyio.move_on_after(self._budget.pause):
                    await self._finishing.wait()
        finally:
            self._ready = self._connection = None
            self._services.device.tell(Enlist(self, False))
            started.reject(ClosedError(self.refusal))
            self.supervisor.begin_stop(self)
            self.fail_pending(self.refusal or "")
            await self.supervisor.wait(self.supervisor.in_thread(self._launch.close, patient=True))
            await self._release_weights()
            if not self.spec.options.lazy:
                self.supervisor.events.emit(ModelUnloaded(self.spec.name, self.spec.version))
            ended.set()

    async def _bring_up(self, connection: Connection, started: Reply[Signature]) -> None:
        try:
            with anyio.fail_after(self._restart_timeout):
                await connection.settled.wait()
                if connection.loaded.error:
                    return connection.process.kill()
                for message in self._replay.messages():
                    await connection.observe(message)(math.inf)
        except (TimeoutError, OpstageError) as error:
            slow = f"it took over {self._restart_timeout:g} s"
            connection.loaded.error = LoadError(str(error) or slow)
            return connection.process.kill()
        if connection.stopping:
            return
        self._ready, connection.ready_at = connection, time.monotonic()
        self._services.device.tell(Enlist(self))
        pid = connection.process.pid
        self.supervisor.events.emit(WorkerStarted(self.spec.name, self.spec.version, pid))
        started.resolve(connection.loaded.value)
        self._advance()
        self._progressed()

    def _bury(self, connection: Connection, ending: Ending) -> None:
        """Answer or take back what a dead worker had, and give up on it if it keeps dying."""
        self._ready = self._connection = None
        self._past += replace(connection.figures, queue_depth=0, running=0, sequences=0)
        failure, pid = connection.loaded.error, connection.process.pid
        reason = f"could not load it again: {failure}" if failure else ending.reason
        reason = f"the worker of {self.label} {reason}"
        cut_short = ending.signal or not connection.finished
        if pid and (not connection.stopping or (cut_short and connection.ready_at)):
            name, version = self.spec.name, self.spec.version
            self.supervisor.events.emit(WorkerDied(name, version, pid, ending.signal, reason))
        again: dict[Call, None] = {}
        for call in list(connection.calls.values()):
            call.reruns += ending.overdue and call.delivered
            innocent = not call.delivered or isinstance(call.message, Drain | PrepareKernels)
            if call.done == self._done and (
                innocent or (ending.overdue and call.reruns <= MAX_RERUNS)
            ):
                again[call] = None
                continue
            if isinstance(call.message, ApplyKernels):
                self._replay.note(call.message)
            call.done(call, None, WorkerDiedError(reason, ending.signal))
        self._held = again | self._held
        if connection.ready_at and time.monotonic() - connection.ready_at > STEADY_AFTER:
            self._budget.refill()
        if ending.shortage:
            for call in list(self._held) if self._budget.wait_out() else ():
                del self._held[call]
                call.done(call, None, OverloadedError(f"{reason}; try again later"))
        elif not (ending.overdue or self._budget.spend(ending.signal, failure is not None)):
            self.supervisor.actor_failed(
                self,
                f"{self.label} has stopped, since its worker died {self._budget.deaths} times with "
                f"no answer in between; swap in a version that works. The last time, {reason}",
                False,
            )
            self.fail_pending(self.refusal or reason)
