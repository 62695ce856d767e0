"""One life of a worker as its host sees it: the asks in flight, their answers, and its end."""

import itertools
import math
import signal
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import anyio
import msgspec

from opstage.actors.base.actor import Message, Reply
from opstage.actors.base.tasks import Tasks
from opstage.actors.device import AddTracks, Services
from opstage.actors.events import BatchingStopped
from opstage.actors.executor.messages import GetOverdue
from opstage.actors.isolation.host.launch import Launch
from opstage.actors.isolation.host.process import Process
from opstage.actors.isolation.host.replay import Replay
from opstage.actors.isolation.wire import protocol
from opstage.actors.isolation.wire.failures import rebuild
from opstage.actors.isolation.wire.link import Link, socket_pair
from opstage.actors.isolation.wire.segments import Blocks, Segment
from opstage.actors.isolation.wire.tagged import Value, pack, unpack
from opstage.actors.records import TimedReply
from opstage.actors.spec import ModelSpec
from opstage.device.stats import ModelStats
from opstage.device.values.requests import write_targets
from opstage.errors import LoadError, OverloadedError, RunError, is_shortage
from opstage.text import readable
from opstage.values import Outputs, Signature

R = TypeVar("R")

GRACE = 5.0
"""Seconds that cancelled work may go on for, unless `shutdown_timeout` is shorter."""
MAX_RERUNS = 3
"""How often a request is run again after such a kill. Each time the grace is four times as long, so
that a long request gets to its end."""
_LEAST_GRACE = 0.5
_TIME_TO_EXIT = 2.0
"""Seconds that a worker gets to exit once it has closed its socket."""


class Packed(msgspec.Struct, frozen=True):
    """A request that is ready to cross."""

    inputs: dict[str, Value]
    blocks: Blocks
    outputs: tuple[str, ...] | None
    into: dict[str, tuple[Any, bool]] | None
    step: tuple[int, int] | None

    @classmethod
    def of(
        cls,
        inputs: dict[str, Any],
        outputs: tuple[str, ...] | None = None,
        into: dict[str, tuple[Any, bool]] | None = None,
        step: tuple[int, int] | None = None,
    ) -> "Packed":
        """From the parts of a `Checked`. The blocks keep the large inputs alive."""
        blocks = Blocks()
        packed = {name: pack(value, blocks) for name, value in inputs.items()}
        return cls(packed, blocks, outputs, into, step)


@dataclass(eq=False, slots=True)
class Call:
    message: Message[Any] | Packed
    reply: Reply[Any]
    done: "Callable[[Call, Any, Exception | None], object]"
    """Told of its answer or its error, unless it is cancelled or the worker dies first."""
    priority: int = 0
    number: int = 0
    reruns: int = 0
    delivered: bool = True
    """False if it is certain that the worker never saw it."""

    def settle(self, value: object, error: Exception | None) -> None:
        if error is None:
            self.reply.resolve(value)
        else:
            self.reply.reject(error)


class Ending(msgspec.Struct, frozen=True):
    reason: str
    signal: int | None
    overdue: bool = False
    """Whether it was killed only to end cancelled work."""
    shortage: bool = False
    """Whether it could not start or load, only because the system was short of something."""


class Connection:
    _link: Link
    _tasks: Tasks

    def __init__(self, services: Services, spec: ModelSpec, replay: Replay) -> None:
        self.process = Process()
        self.loaded: Reply[Signature] = Reply()
        self.settled = anyio.Event()
        self.loaded.wake = self.settled.set
        self.ready_at: float | None = None
        self.calls: dict[int, Call] = {}
        self.figures = ModelStats()
        """The latest that the worker has told."""
        self.stopping = self.finished = False
        self._supervisor, self._device, self._replay = services.supervisor, services.device, replay
        self._name, self._version = spec.name, spec.version
        self._numbers = itertools.count(1)
        self._cancelled = self._watching = self._overdue = self._shortage = False
        self._killed_for: str | None = None
        self._over = self._hung_up = False

    async def live(self, launch: Launch) -> Ending:
        """Start the worker, and return once it is gone and all that it said has been handled."""
        exited = anyio.Event()
        try:
            ours, theirs = socket_pair()
            with ours, ExitStack() as stack:
                stack.enter_context(theirs)  # In case no process gets it.
                self._link = Link(self._supervisor, ours, protocol.ToHost, self._receive)
                stack.callback(self._link.close)
                status = self._supervisor.in_thread(partial(self.process.run, launch, theirs))
                status.wake = exited.set
                self._supervisor.rests_while(status, self._is_idle)
                async with Tasks(self._supervisor) as self._tasks:
                    self._tasks.start(self._listen)
                    await exited.wait()
                    self._over = True
                while self._link.read():
                    await anyio.lowlevel.checkpoint()
            return self._ending(status.result())
        except (OSError, MemoryError, OverloadedError) as error:
            return Ending(f"could not be started: {error}", None, shortage=is_shortage(error))
        finally:
            self._over = True
            self.process.kill()

    def send(self, call: Call) -> None:
        number, message = next(self._numbers), call.message
        frame: protocol.Frame
        if isinstance(message, Packed):
            into, blocks = message.into, message.blocks
            shapes = {name: array.shape for name, (array, _) in into.items()} if into else None
            frame = protocol.Infer(
                number,
                message.inputs,
                message.outputs,
                shapes,
                call.priority,
                call.reply.deadline or math.inf,
                message.step,
                type(call.reply) is TimedReply,
            )
        else:
            frame, blocks = protocol.Ask(number, message), None
        call.number, call.delivered, self.calls[number] = number, True, call
        try:
            self._link.send(frame, blocks, partial(self._undelivered, call))
        except Exception as error:
            self._undelivered(call, error)

    def observe(self, message: Message[R]) -> Callable[[float], Awaitable[R]]:
        """Ask something that a sound worker answers at once. What this gives waits so many seconds
        for the answer, or raises `TimeoutError`."""

        async def answer(patience: float) -> R:
            with anyio.move_on_after(patience):
                await answered.wait()
            if not reply.done and not self._over:
                self._link.read()  # It may be this loop that was held up.
            if not reply.done:
                self.calls.pop(call.number, None)
                raise TimeoutError
            return reply.result()

        reply, answered = Reply[R](), anyio.Event()
        reply.wake = answered.set
        self.send(call := Call(message, reply, Call.settle))
        return answer

    def cancel(self, call: Call) -> bool:
        """Returns whether it was still in flight."""
        if self.calls.get(call.number) is not call:
            return False
        del self.calls[call.number]
        if not self._over:
            self._link.send(protocol.Cancel(call.number))
        if not self._over and type(call.message) is Packed:
            self._cancelled = True
            if not self._watching:
                self._watching = True
                self._tasks.start(self._end_overdue_work)
        return True

    def stop(self, reason: str) -> None:
        """Have it finish what it has admitted and exit. One that is still loading is killed."""
        if not self.stopping:
            self.stopping = True
            if self.ready_at:
                self._link.send(protocol.Stop(readable(reason)))
            else:
                self.process.kill()

    def kill(self, reason: str) -> None:
        self._killed_for = self._killed_for or reason
        self.process.kill()

    def _is_idle(self) -> bool:
        ending = self.stopping or self._killed_for or self._hung_up
        return bool(self.ready_at and not (self.calls or ending))

    def _undelivered(self, call: Call, error: Exception) -> None:
        if isinstance(error, ConnectionError):
            call.delivered = False
        elif self.calls.pop(call.number, None):
            call.done(call, None, self._cannot("send a request to", error))

    def _cannot(self, what: str, error: Exception) -> Exception:
        kind = OverloadedError if is_shortage(error) else RunError
        return kind(f"cannot {what} the worker of model {self._name!r}: {error!r}")

    async def _listen(self) -> None:
        await self._link.serve()
        self._hung_up = True
        if not self._link.fault:
            await anyio.sleep(_TIME_TO_EXIT)
        self.kill("closing its socket")

    def _ending(self, status: int) -> Ending:
        if status >= 0:
            return Ending(f"exited with status {status}", None, shortage=self._shortage)
        name = next((s.name for s in signal.Signals if s == -status), f"signal {-status}")
        reason = f"was killed by {name}"
        if fault := self._link.fault:
            reason += f" after it sent a corrupt message ({fault!r:.200})"
        elif self._killed_for and -status == signal.SIGKILL:
            reason += f" for {self._killed_for}"
        return Ending(reason, -status, self._overdue and -status == signal.SIGKILL, self._shortage)

    def _receive(self, frame: protocol.ToHost, segment: Segment) -> None:
        match frame:
            case protocol.Inferred() | protocol.Answered() | protocol.Failed():
                if call := self.calls.get(frame.number):
                    value, error = self._outcome(call, frame, segment)
                    del self.calls[frame.number]
                    call.done(call, value, error)
            case protocol.Timed():
                if (call := self.calls.get(frame.number)) and not call.reply.done:
                    call.reply.timing.ran = frame.ran
            case protocol.Loaded():
                self.loaded.resolve(frame.signature)
            case protocol.LoadFailed():
                self._shortage = frame.shortage
                self.loaded.reject(rebuild(frame.failure, LoadError))
            case protocol.Finished():
                self.finished = True
            case protocol.Happened(event=BatchingStopped() as finding):
                if finding not in self._replay.findings:
                    self._replay.findings[finding] = None
                    self._supervisor.events.emit(finding)
            case protocol.Happened():
                self._supervisor.events.emit(frame.event)
            case protocol.Logged():
                frame.record.log()
            case protocol.Figures():
                self.figures = frame.stats
            case protocol.Traced():
                self._device.tell(AddTracks(frame.tracks))
            case _:
                raise ValueError("a frame that only a host sends")

    def _outcome(
        self,
        call: Call,
        frame: protocol.Inferred | protocol.Answered | protocol.Failed,
        segment: Segment,
    ) -> tuple[Any, Exception | None]:
        if isinstance(frame, protocol.Failed):
            return None, rebuild(frame.failure, RunError)
        if isinstance(frame, protocol.Answered):
            return protocol.answer_decoder(call.message).decode(frame.value), None
        outputs = Outputs()
        outputs.version = self._version
        try:
            for name, value in frame.outputs.items():
                outputs[name] = unpack(value, segment)
        except (OSError, MemoryError) as error:
            return None, self._cannot("take the outputs from", error)
        assert type(call.message) is Packed
        into = call.message.into
        return write_targets(outputs, into) if into else outputs, None

    async def _end_overdue_work(self) -> None:
        """Watch until all cancelled work has ended, and kill the worker if some will not."""
        grace = min(GRACE, max(self._supervisor.shutdown_timeout, _LEAST_GRACE))
        overdue = 0.0
        while self._cancelled or overdue:
            await anyio.sleep(grace - overdue % grace)
            self._cancelled = False
            try:
                overdue = await self.observe(GetOverdue())(grace)
            except (
                TimeoutError,
                RunError,
                OverloadedError,
            ):  # An op holds its GIL, or it is stopped.
                overdue += grace
            limit = grace * 4 ** max((call.reruns for call in self.calls.values()), default=0)
            if not 0 <= overdue < limit:
                self._overdue = True
                return self.kill(f"ignoring a cancellation for {limit:g} s")
        self._watching = False
