"""The stand-in for an executor that lives in a worker. It passes asks on, and restarts it."""

import math
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from typing import Any, get_args

import anyio
from msgspec.structs import replace

from opstage.actors.base.actor import Message, Reply, handles
from opstage.actors.base.supervisor import Supervisor
from opstage.actors.base.tasks import Tasks
from opstage.actors.device import Device
from opstage.actors.events import ModelUnloaded, WorkerDied, WorkerStarted
from opstage.actors.executor.local import Served
from opstage.actors.executor.messages import (
    Drain,
    ExecutorMessage,
    GetMemoryStats,
    GetStats,
    ModelSpec,
    Run,
)
from opstage.actors.isolation.host.budget import STEADY_AFTER, Budget
from opstage.actors.isolation.host.connection import Call, Connection, Ending
from opstage.actors.isolation.host.launch import Launch
from opstage.actors.isolation.host.replay import Replay
from opstage.actors.isolation.workers import AskDevice, StartTrace
from opstage.actors.loader import Loader
from opstage.actors.static.messages import ApplyKernels, PrepareKernels
from opstage.device.stats import MemoryStats, ModelStats
from opstage.device.values.requests import Checked, check_request
from opstage.errors import (
    ClosedError,
    DeviceLostError,
    InvalidInputError,
    LoadError,
    OpstageError,
    OverloadedError,
    WorkerDiedError,
)
from opstage.values import Outputs, Signature

PATIENCE = 2.0
"""Seconds to wait for figures from a worker that may be stuck."""
RESTART_TIMEOUT = 30.0
"""Seconds for a restart, or ten times what the first load took if that is more."""
_TIME_TO_DIE = 10.0


class RemoteExecutor(Served):
    _launch: Launch

    def __init__(
        self, supervisor: Supervisor, loader: Loader, device: Device, spec: ModelSpec
    ) -> None:
        super().__init__(supervisor, spec)
        self._device = device
        self._connection: Connection | None = None
        self._ready: Connection | None = None
        """The connection, while its worker takes requests."""
        self._held: dict[Call, None] = {}
        """Asks that wait for a restart or for room, oldest first."""
        self._in_flight = 0
        rows = spec.batching.max_size if spec.batching else 1
        self._window = spec.max_queue + device.threads * rows
        """With this many runs in flight the worker's queue is full, so no more are copied there."""
        self._counts: Counter[str] = Counter()
        self._past = ModelStats()
        self._budget = Budget()
        self._replay = Replay()
        self._restart_timeout = math.inf
        self._ended: anyio.Event | None = None

    async def set_up(self) -> None:
        spec = self.spec
        self._launch = await self.supervisor.offload(partial(Launch, spec, self._device))
        self.spec = replace(spec, source=replace(spec.source, graph=b""), states={})
        self._ended = anyio.Event()
        started: Reply[Signature] = Reply()
        self.supervisor.spawn(self._supervise, started, self._ended)
        began = time.monotonic()
        self.signature = await self.supervisor.wait(started)
        self._restart_timeout = max(RESTART_TIMEOUT, 10 * (time.monotonic() - began))

    async def tear_down(self) -> None:
        if self._ended is None:
            return
        for call in list(self._held)[0 if self._ready else self._window :]:
            call.reply.abandon(ClosedError(self.refusal))
        self._advance()
        with anyio.CancelScope(deadline=self.supervisor.deadline()):
            return await self._ended.wait()
        self.fail_pending(f"{self.refusal}, and shutdown_timeout passed before this request ended")
        if self._connection:
            self._connection.kill("passing shutdown_timeout")
        with anyio.move_on_after(_TIME_TO_DIE):
            await self._ended.wait()

    def _forward(self, message: Message[Any], reply: Reply[Any]) -> None:
        self._held[call := Call(message, reply, self._done)] = None
        reply.on_abandon = partial(self._withdraw, call)
        self._advance()

    for _kind in set(get_args(ExecutorMessage)) - {Run, GetStats, GetMemoryStats}:
        handles(_kind)(_forward)
    del _kind

    @handles(Run)
    def _run(self, message: Run, reply: Reply[Outputs]) -> None:
        checked = self._check(message)
        call = Call(message, reply, self._done, request=checked)
        if self._ready and not self._held and self._in_flight < self._window:
            self._ready.infer(call, message.wait)
            self._in_flight += 1
        elif message.wait or (not self._ready and len(self._held) < self.spec.max_queue):
            self._held[call] = None
        else:
            self._counts["rejected"] += 1
            raise OverloadedError(
                f"{self.label} has {self.spec.max_queue} requests queued, which is its max_queue; "
                "try again later"
            )
        reply.on_abandon = partial(self._withdraw, call)

    @handles(GetStats)
    def _stats(self, message: GetStats, reply: Reply[ModelStats]) -> None:
        async def answer() -> None:
            if (connection := self._ready) and (figures := await self._observe(message)):
                connection.figures = figures
            total = self._past + (self._ready.figures if self._ready else ModelStats())
            held = sum(type(call.message) is Run for call in self._held)
            counts = {k: self._counts[k] for k in ("completed", "failed", "cancelled", "rejected")}
            reply.resolve(replace(total, queue_depth=total.queue_depth + held, **counts))

        self.supervisor.spawn(answer)

    @handles(GetMemoryStats)
    def _memory_stats(self, message: GetMemoryStats, reply: Reply[MemoryStats]) -> None:
        async def answer() -> None:
            reply.resolve(await self._observe(message) or MemoryStats())

        self.supervisor.spawn(answer)

    @handles(AskDevice)
    def _ask_device(self, message: AskDevice, reply: Reply[Any]) -> None:
        async def answer() -> None:
            reply.resolve(await self._observe(message.message, of_device=True))

        self.supervisor.spawn(answer)

    async def _observe(self, message: Message[Any], of_device: bool = False) -> Any:
        """The worker's answer, or None if it is restarting or stuck."""
        with suppress(TimeoutError, OpstageError):
            return self._ready and await self._ready.observe(message, PATIENCE, of_device)

    def _check(self, run: Run) -> Checked:
        """Names no GPU, so a tensor that is on one is refused: it cannot cross."""
        strict = self.spec.batching is not None
        try:
            return check_request(
                self.signature, run.inputs, run.outputs, run.into, strict_dimensions=strict
            )
        except InvalidInputError:
            self._counts["rejected"] += 1
            raise

    def _advance(self) -> None:
        while self._ready and self._held:
            call = next(iter(self._held))
            if isinstance(call.message, Run) and self._in_flight >= self._window:
                return
            del self._held[call]
            try:
                if isinstance(call.message, Run):
                    self._ready.infer(call, True)
                    self._in_flight += 1
                else:
                    self._ready.ask(call)
            except Exception as error:  # The caller has changed an array.
                call.reply.reject(error)
        if self.refusal and self._connection and not self._held:
            self._connection.stop(self.refusal)

    def _done(self, call: Call, value: object, error: Exception | None) -> None:
        if type(call.message) is Run:
            self._in_flight -= 1
            self._counts[_outcome(error)] += 1
            if error is None:
                self._budget.refill()
            elif isinstance(error, DeviceLostError) and self._ready:
                self._ready.kill("losing its GPU")
                self._ready = None
        elif error is None:
            self._replay.note(call.message)
        call.settle(value, error)
        if self._held:
            self._advance()

    def _withdraw(self, call: Call) -> None:
        is_run = type(call.message) is Run
        if call in self._held:
            del self._held[call]
        elif self._connection and self._connection.cancel(call):
            self._in_flight -= is_run
        else:
            return
        self._counts["cancelled"] += is_run
        self._advance()

    async def _supervise(self, started: Reply[Signature], ended: anyio.Event) -> None:
        self._device.workers.members.add(self)
        try:
            while self._held or not self.refusal:
                connection = Connection(self.supervisor, self._device.workers, self.spec)
                self._connection = connection
                async with Tasks(self.supervisor) as tasks:
                    tasks.start(self._bring_up, connection, started)
                    ending = await connection.live(self._launch)
                if not started.done:
                    died = LoadError(f"the worker of {self.label} {ending.reason} as it loaded")
                    return started.reject(connection.loaded.error or died)
                self._bury(connection, ending)
        finally:
            self._ready = self._connection = None
            self._device.workers.members.remove(self)
            started.reject(ClosedError(self.refusal))
            self.supervisor.begin_stop(self)
            await self.supervisor.offload(self._launch.close)
            self.supervisor.events.emit(ModelUnloaded(self.spec.name, self.spec.version))
            ended.set()

    async def _bring_up(self, connection: Connection, started: Reply[Signature]) -> None:
        try:
            with anyio.fail_after(self._restart_timeout):
                await connection.settled.wait()
                if connection.loaded.error:
                    return connection.process.kill()
                for message in self._replay.messages():
                    await connection.observe(message, math.inf)
        except (TimeoutError, OpstageError) as error:
            slow = f"it took over {self._restart_timeout:g} s"
            connection.loaded.error = LoadError(str(error) or slow)
            return connection.process.kill()
        if connection.stopping:
            return
        if (recording := self._device.workers.recording) and not recording.ending:
            connection.ask(Call(StartTrace(), Reply(), Call.settle))
        self._ready, connection.ready_at = connection, time.monotonic()
        pid = connection.process.pid
        self.supervisor.events.emit(WorkerStarted(self.spec.name, self.spec.version, pid))
        started.resolve(connection.loaded.value)
        self._advance()

    def _bury(self, connection: Connection, ending: Ending) -> None:
        """Answer or take back what a dead worker had, and give up on it if it keeps dying."""
        self._ready = self._connection = None
        self._past += replace(connection.figures, queue_depth=0, running=0)
        failure = connection.loaded.error
        reason = f"could not load it again: {failure}" if failure else ending.reason
        reason = f"the worker of {self.label} {reason}"
        cut_short = ending.signal or not connection.finished
        if not connection.stopping or (cut_short and connection.ready_at):
            name, version, pid = self.spec.name, self.spec.version, connection.process.pid
            self.supervisor.events.emit(WorkerDied(name, version, pid, ending.signal, reason))
        again: dict[Call, None] = {}
        for call in list(connection.calls.values()):
            innocent = (
                ending.overdue
                or not call.delivered
                or isinstance(call.message, Drain | PrepareKernels)
            )
            if innocent and call.done == self._done:
                again[call] = None
                continue
            if isinstance(call.message, ApplyKernels):
                self._replay.note(call.message)
            call.done(call, None, WorkerDiedError(reason, ending.signal))
        self._held = {call: None for call in again | self._held if not call.reply.done}
        self._in_flight = 0
        if connection.ready_at and time.monotonic() - connection.ready_at > STEADY_AFTER:
            self._budget.refill()
        if ending.overdue or self._budget.spend(ending.signal, failure is not None):
            return
        self.supervisor.actor_failed(
            self,
            f"{self.label} has stopped, since its worker died {self._budget.deaths} times with no "
            f"answer in between; swap in a version that works. The last time, {reason}",
            False,
        )
        self.fail_pending(self.refusal or reason)


def _outcome(error: Exception | None) -> str:
    if error is None:
        return "completed"
    if isinstance(error, ClosedError):
        return "cancelled"
    return "rejected" if isinstance(error, OverloadedError) else "failed"
