"""A lazy version of a model. It stands in for the executor while there is none, and makes one."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import anyio
from msgspec.structs import replace

from opstage.actors.base.actor import Message, Reply, handles, log
from opstage.actors.device import GetMemoryStats, Services
from opstage.actors.events import ModelSlept, ModelUnloaded, ModelWakeFailed, ModelWoke
from opstage.actors.executor.executor import Executor, Progress
from opstage.actors.executor.messages import Drain, GetStats, Run
from opstage.actors.loader import AcquireWeights, ReleaseWeights
from opstage.actors.sleep.room import Place, Room
from opstage.actors.sleep.stored import Stored
from opstage.actors.spec import ModelSpec
from opstage.actors.static.messages import GetProfile
from opstage.actors.static.selection import Selection
from opstage.device.stats import Latency, MemoryStats, ModelStats
from opstage.device.values.requests import check_request
from opstage.errors import (
    ClosedError,
    LoadError,
    LoadTimeoutError,
    OpstageError,
    OverloadedError,
    is_shortage,
)
from opstage.loader.static.profile import Profile
from opstage.options import PRIORITIES
from opstage.values import Outputs


class Wake(Message[Executor], frozen=True):
    """The executor, once there is one. Only a pin keeps it from sleeping again."""


class SetPinned(Message[None], frozen=True):
    pinned: bool


class Sleep(Message[None], frozen=True):
    """For an idle one that has woken for its warm-up. Answered once it sleeps, if it may."""


class Sleeper(Executor):
    """Requests come here only while they must wait. It admits them as any executor does, and hands
    them over once it has woken. `moved` is called whenever `front` changes."""

    place: Place

    def __init__(
        self,
        services: Services,
        spec: ModelSpec,
        room: Room,
        kernels: Selection,
        moved: Callable[[], None],
    ) -> None:
        super().__init__(services, spec)
        self._room, self._kernels, self._moved = room, kernels, moved
        self._stored: Stored | None = None
        self._awake: Executor | None = None
        self._counting: Executor | None = None
        """The executor whose figures are not in `_past` yet."""
        self._past = ModelStats()
        self._diverted = False
        self._touched = 0.0
        self._held: list[dict[Reply[Outputs], Run]] = [{} for _ in PRIORITIES]
        self._wakers: dict[Reply[Executor], None] = {}
        self._life: tuple[anyio.CancelScope, anyio.Event] | None = None
        """Of the task that takes it from one waking to the sleep after it."""

    async def set_up(self) -> None:
        if self._services.context.backend.ordinal is not None:
            raise LoadError("lazy=True is not supported on a GPU; load the model without it")
        self.weights = await self._services.loader.ask(AcquireWeights())
        self._stored = stored = Stored(self._services, self.spec, self.weights)
        self.signature = await stored.check()
        self.spec = stored.spec.without_graph()
        self._past = ModelStats(precision=stored.precision)
        # The bytes of a library that is loaded in place may differ the next time.
        in_place = any(bundle.in_place for bundle in self.spec.bundles)
        why = stored.why_stateful or (in_place and "it has an in_place library")
        self.place = Place(self.label, self.weights, stays=bool(why))
        if why:
            log.info("once it has woken, %s never sleeps: %s", self.label, why)

    async def tear_down(self) -> None:
        if self._stored is None:
            return
        self._moved()
        await self._finish_admitted(self.supervisor.deadline())
        self.fail_pending(self.refusal or "")
        if self._life:
            self._life[0].cancel()
        self.supervisor.spawn(self._release, self._stored, released := anyio.Event())
        if executor := self._stored.last:
            await self.supervisor.stop(executor, self.refusal)
        if not self._stored.quarantined:
            await released.wait()

    async def _release(self, stored: Stored, released: anyio.Event) -> None:
        try:
            if self._life:
                await self._life[1].wait()
            await stored.released()
            with suppress(ClosedError):
                await self._services.loader.ask(ReleaseWeights(stored.weights))
            self.supervisor.events.emit(ModelUnloaded(self.spec.name, self.spec.version))
        finally:
            released.set()

    @property
    def front(self) -> Executor:
        return self if self.refusal or self._diverted else self._awake or self

    @property
    def resident(self) -> bool:
        return bool(self._awake and self._awake.resident)

    # For the room.

    @property
    def idle(self) -> bool:
        return bool(self._awake and self._awake.idle)

    @property
    def last_used(self) -> float:
        return max(self._touched, self._awake.last_used if self._awake else 0.0)

    def divert(self, diverted: bool) -> None:
        self._diverted = diverted
        self._advance()

    def sleep(self) -> None:
        assert self._life
        self._close_doors()
        self._life[0].cancel()

    # For its admission.

    def check(self, run: Run) -> Run:
        """A bad request wakes nothing, and a good one no longer depends on the caller's lists."""
        options = self.spec.options
        strict = options.batching is not None and not options.state
        request = check_request(
            self.signature, run.inputs, run.outputs, run.into, strict_dimensions=strict
        )
        return replace(run, inputs=request.inputs, outputs=request.outputs, wait=True)

    def start(self, request: Run, reply: Reply[Outputs], priority: int) -> None:
        reply.will_poll = False
        if self._awake and not self._diverted:
            return self._awake.take_over(request, reply)
        self._held[priority][reply] = request
        reply.on_abandon = partial(self._withdraw, reply, priority)
        self._live_if_wanted()

    def waiting(self, priority: int) -> int:
        return len(self._held[priority])

    def is_idle(self) -> bool:
        return not any(self._held)

    def watch(self) -> None:
        """It reports all its progress anyway."""

    @handles(Wake)
    def _wake(self, _: Wake, reply: Reply[Executor]) -> None:
        self._wakers[reply] = None
        reply.on_abandon = partial(self._wakers.pop, reply, None)
        self.divert(False)
        self._live_if_wanted()

    @handles(SetPinned)
    def _set_pinned(self, message: SetPinned, _: Reply[None]) -> None:
        self.place.pinned, self._touched = message.pinned, time.monotonic()

    @handles(Sleep)
    def _sleep(self, _: Sleep, reply: Reply[None]) -> None:
        if self._awake and not self.place.stays:
            self.sleep()
        if self._life and not self._awake:
            return self.supervisor.answer_later(reply, self._life[1].wait)
        reply.resolve(None)

    @handles(Drain)
    def _drain_both(self, message: Drain, reply: Reply[None]) -> None:
        async def drain() -> None:
            self._admission.drain(own := self.own_reply())
            await self.supervisor.wait(own)
            if self._awake:
                await self._awake.ask(message)

        self.supervisor.answer_later(reply, drain)

    @handles(GetStats)
    def _stats(self, message: GetStats, reply: Reply[ModelStats]) -> None:
        def own() -> ModelStats:
            held = ModelStats(queue_depth=sum(map(len, self._held)), batching=self.spec.batching)
            return held + self._past + self._admission.stats()

        async def total() -> ModelStats:
            before, executor = own(), self._counting
            with suppress(ClosedError):
                if executor:
                    return before + await executor.ask(message)
            return own()

        if self._counting:
            return self.supervisor.answer_later(reply, total)
        reply.resolve(own())

    @handles(GetMemoryStats)
    def _memory_stats(self, message: GetMemoryStats, reply: Reply[MemoryStats]) -> None:
        if self._awake:
            return self._awake.take_over(message, reply)
        reply.resolve(MemoryStats())

    @handles(GetProfile)
    def _profile(self, message: GetProfile, reply: Reply[Profile]) -> None:
        if not self._awake:
            raise ValueError(
                f"{self.label} is asleep, and a shape profile lasts only while it is awake; run "
                "it and save the profile inside model.pin()"
            )
        self._awake.take_over(message, reply)

    def _withdraw(self, reply: Reply[Outputs], priority: int) -> None:
        if self._held[priority].pop(reply, None):
            self._past += ModelStats(cancelled=1)
            self.tell(Progress())

    def _take_held(self) -> list[tuple[Reply[Outputs], Run]]:
        held, self._held = self._held, [{} for _ in PRIORITIES]
        return [pair for queue in held for pair in queue.items()]

    def _advance(self) -> None:
        if (executor := self._awake) and not self._diverted:
            for reply, run in self._take_held():
                executor.take_over(run, reply)
            while self._wakers:
                self._wakers.popitem()[0].resolve(executor)
            self.tell(Progress())
        self._moved()

    def _close_doors(self) -> None:
        self._awake, self._diverted = None, False
        self.place.tenant, self.place.leaving = None, True
        self._moved()

    def _live_if_wanted(self) -> None:
        if self._life is None and (any(self._held) or self._wakers):
            self._life = anyio.CancelScope(), anyio.Event()
            self.supervisor.spawn(self._live, *self._life)

    async def _live(self, scope: anyio.CancelScope, ended: anyio.Event) -> None:
        """A waking goes on though its callers give up, or impatient ones would never be served."""
        stored = self._stored
        assert stored
        try:
            with scope:
                if executor := await self._wake_or_fail(stored):
                    await executor.stopped.wait()  # It has failed for good, or the runtime closes.
                    self.supervisor.begin_stop(self, executor.refusal)
            slept = self._counting is not None and not self.refusal
            self._close_doors()
            await self._shut_down(stored)
            if slept:
                self._past += ModelStats(sleeps=1)
                self.supervisor.events.emit(ModelSlept(self.spec.name, self.spec.version))
        finally:
            self._room.leave(self.place)
            self._life = None
            ended.set()
        self._live_if_wanted()

    async def _wake_or_fail(self, stored: Stored) -> Executor | None:
        began, limit = time.monotonic(), self.spec.options.timeout
        try:
            with anyio.move_on_after(limit) as timer:
                await stored.released()
                await self._room.enter(self.place)
                executor = await stored.start()
                await self._kernels.adopt(executor, self.spec.name)
            if timer.cancelled_caught:
                raise LoadTimeoutError(
                    f"it took over {limit:g} s; look for a run that holds the room or an op that "
                    "hangs as it starts, or raise timeout="
                )
        except Exception as error:
            self._fail_waiting(error)
            return None
        (latency := Latency()).record(seconds := time.monotonic() - began)
        self._past += ModelStats(wake_latency=latency)
        self._awake = self._counting = executor
        self.place.tenant, self._touched = self, time.monotonic()
        self.supervisor.events.emit(ModelWoke(self.spec.name, self.spec.version, seconds))
        self._advance()
        self._room.look()
        return executor

    def _fail_waiting(self, error: Exception) -> None:
        """Each gets an error of its own. Whoever comes next starts another waking."""
        kind: type[OpstageError] = type(error) if isinstance(error, LoadError) else LoadError
        if isinstance(error, ClosedError):
            kind = ClosedError
        elif is_shortage(error):
            kind = OverloadedError
        held, wakers, self._wakers = self._take_held(), self._wakers, {}
        self._past += ModelStats(failed=len(held))
        if kind is not ClosedError:
            self.supervisor.events.emit(
                ModelWakeFailed(self.spec.name, self.spec.version, str(error))
            )
        replies: list[Reply[Any]] = [*(reply for reply, _ in held), *wakers]
        for reply in replies:
            (answer := kind(f"cannot wake {self.label}: {error}")).__cause__ = error
            reply.reject(answer)
        self.tell(Progress())

    async def _shut_down(self, stored: Stored) -> None:
        if (executor := self._counting) and not self.refusal:
            with suppress(OpstageError):
                stats = await executor.ask(GetStats())
                self._past += replace(stats, queue_depth=0, running=0, sequences=0)
                stored.note(stats.batching)
        self._counting = None
        if stored.last:
            await self.supervisor.stop(stored.last, self.refusal or f"{self.label} went to sleep")
        if not stored.quarantined:
            await stored.released()
