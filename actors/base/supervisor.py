"""The tasks and threads of one runtime, and the order in which its actors start and stop."""

import os
import threading
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, Self, TypeVar

import anyio

from opstage.actors.base.actor import Actor, Message, Reply, log
from opstage.actors.base.forking import LoopGuard
from opstage.actors.base.wakeup import open_wakeup
from opstage.actors.events import ActorFailed, EventBus
from opstage.errors import ClosedError, OverloadedError, WorkerDiedError, as_answer

R = TypeVar("R")
A = TypeVar("A", bound=Actor)

_GRACE = 0.5
"""Seconds that each actor still gets to stop, once another has used up the shared deadline."""
_RETRY_SECONDS = 0.05


class Supervisor:
    """Runs what belongs to the runtime, out of reach of any caller's cancellation.

    On leaving its block, by any road, the actors stop in the reverse of the order they started in.
    """

    def __init__(self, shutdown_timeout: float = 30.0) -> None:
        self.shutdown_timeout = shutdown_timeout
        self.wakeup = open_wakeup()
        self._guard = LoopGuard(self.wakeup.descriptor, self._disown)
        self.events = EventBus(self._catch_up)
        self.pid = os.getpid()
        self.closing = anyio.Event()
        self._why_closed = "the runtime is closed"
        self._closed = anyio.Event()
        self._tasks: dict[anyio.CancelScope, anyio.Event] = {}
        self._unanswered: dict[Reply[Any], Callable[[], bool]] = {}
        """What threads still owe, and whether each only waits. One that outlasts the runtime has
        no loop to answer on."""
        self.dozing = 0
        """How many runs only wait for the loop's clock, as a slow fake model's do."""
        self.runs_at_rest: Callable[[int], bool] = lambda _: True
        """Whether the device can do nothing more while that many runs doze."""
        self._deadline: float | None = None
        self._actors: dict[Actor, None] = {}
        self._starting: dict[Actor, tuple[anyio.CancelScope, anyio.Event]] = {}
        self._stopping: set[Actor] = set()
        self.wakeup.protect(Actor.ask, Supervisor.__aenter__, Supervisor.__aexit__)

    async def __aenter__(self) -> Self:
        self._release_clock = self.wakeup.hold_clock(self._busy)
        self.wakeup.spawn(self._serve, self.closing.set)
        return self

    async def __aexit__(self, *_: object) -> None:
        """`Task.cancel` pierces a shield, so it is held back until the shutdown is complete."""
        if self._forked:
            return
        self.closing.set()
        cancellation = None
        with anyio.CancelScope(shield=True):
            while not self._closed.is_set():
                try:
                    await self._closed.wait()
                except anyio.get_cancelled_exc_class() as error:
                    cancellation = error
        if cancellation is not None:
            raise cancellation

    @property
    def _forked(self) -> bool:
        """Whether this is a child's copy, which has none of the threads that a stop waits for."""
        return os.getpid() != self.pid

    def _disown(self) -> None:
        """If the child goes back to the loop, the runtime closes there, and releases nothing."""
        self._why_closed = str(self.wrong_place())
        self.wakeup.on_signal = self.closing.set
        self._stopping.update(self._actors)
        for actor in self._actors:
            actor.refusal = self._why_closed

    def check(self) -> None:
        """Raise unless the caller may use this runtime."""
        if not self.wakeup.is_current():
            raise self.wrong_place()
        if self.closing.is_set():
            raise ClosedError(self._why_closed)

    def wrong_place(self) -> ClosedError:
        if self._forked:
            return ClosedError(
                f"this runtime belongs to process {self.pid}; open a new one after a fork"
            )
        if self.closing.is_set():
            return ClosedError(self._why_closed)
        return ClosedError(
            "this runtime belongs to another event loop; open one in this loop, or use "
            "model.as_session() from other threads"
        )

    def deadline(self) -> float:
        """When a stop that begins now should give up waiting."""
        now = anyio.current_time()
        if self._deadline is None:
            return now + max(self.shutdown_timeout, 0.01)
        return max(self._deadline, now + min(_GRACE, max(self.shutdown_timeout, 0.01)))

    def spawn(self, function: Callable[..., Awaitable[object]], *args: Any) -> None:
        """Start a task. It is cancelled only after every actor has stopped."""

        async def task() -> None:
            try:
                with scope:
                    await function(*args)
            except Exception:
                log.exception("a task of the runtime failed")
            finally:
                self._tasks.pop(scope).set()

        if not self._closed.is_set():
            scope = self.wakeup.scope(shield=True)
            self.wakeup.spawn(task, self.closing.set)
            self._tasks[scope] = anyio.Event()

    def answer_later(
        self, reply: Reply[R], function: Callable[..., Awaitable[R]], *args: Any
    ) -> None:
        """Answer with the result of a task, which is cancelled if the reply is abandoned."""

        async def answer() -> None:
            try:
                with scope:
                    reply.resolve(await function(*args))
            except Exception as error:
                reply.reject(as_answer(error))
            finally:
                reply.reject(ClosedError(self._why_closed))

        scope = self.wakeup.scope()
        reply.on_abandon = scope.cancel
        self.spawn(answer)

    def in_thread(
        self, function: Callable[[], R], reply: Reply[R] | None = None, patient: bool = False
    ) -> Reply[R]:
        """Run blocking code on a thread of its own, which never keeps the process alive.

        If the system refuses a thread, that is the answer. Clean-up is `patient`, and tries again.
        """
        answer: Reply[R] = reply or Reply()

        def run() -> None:
            try:
                value = function()
            except BaseException as error:
                failure = as_answer(error) if reply and isinstance(error, Exception) else error
                self.wakeup.post(partial(settle, answer.reject, failure))
            else:
                self.wakeup.post(partial(settle, answer.resolve, value))

        def settle(give: Callable[[Any], None], outcome: object) -> None:
            self._unanswered.pop(answer, None)
            give(outcome)

        def begin() -> bool:
            with suppress(RuntimeError):
                threading.Thread(target=run, name="opstage", daemon=True).start()
                return True
            return False

        async def insist() -> None:
            while not begin():
                await anyio.sleep(_RETRY_SECONDS)

        if not self._forked and not begin():
            refused = OverloadedError("the system refuses to start a thread; try again later")
            self.spawn(insist) if patient else self.wakeup.post(
                partial(settle, answer.reject, refused)
            )
        if self._closed.is_set() or self._forked:
            answer.reject(ClosedError(self._why_closed))
        else:
            self._unanswered[answer] = lambda: False
        return answer

    def rests_while(self, thread: Reply[Any], idle: Callable[[], bool]) -> None:
        """For a thread that lasts though there is no work, which must not hold a virtual clock."""
        if thread in self._unanswered:
            self._unanswered[thread] = idle

    def _busy(self) -> bool:
        resting = all(idle() for idle in self._unanswered.values())
        return not (self._forked or (resting and self.runs_at_rest(self.dozing)))

    async def wait(self, reply: Reply[R]) -> R:
        """Wait for a reply that no mailbox holds."""
        try:
            if not reply.done:
                await self.wakeup.park(reply)
        except BaseException:
            reply.abandon()
            raise
        return reply.result()

    async def offload(self, function: Callable[[], R]) -> R:
        """Await blocking code. Cancelling ends the wait, and leaves the thread to finish."""
        return await self.wait(self.in_thread(function))

    async def ask_all(self, actors: Iterable[A], message: Message[R]) -> dict[A, R]:
        """All are asked before any is awaited. Those that have stopped give no answer."""
        replies, answers = {actor: actor.send(message) for actor in list(actors)}, {}
        try:
            for actor, reply in replies.items():
                with suppress(ClosedError, WorkerDiedError):
                    answers[actor] = await self.wait(reply)
        finally:
            for reply in replies.values():
                if not reply.done:
                    reply.abandon()
        return answers

    async def start(self, actor: Actor) -> Any:
        """Return what its set-up gives. If that fails or is cancelled, it is torn down."""
        self.check()
        self._actors[actor] = None
        self._starting[actor] = anyio.CancelScope(), anyio.Event()
        started: Reply[Any] = Reply()
        started.on_abandon = lambda: self.begin_stop(actor)
        self.spawn(self._set_up, actor, started)
        return await self.wait(started)

    def begin_stop(self, actor: Actor, reason: str | None = None) -> None:
        """Refuse asks from now on, and tear the actor down in the background. Idempotent."""
        if actor in self._actors and actor not in self._stopping:
            self._stopping.add(actor)
            actor.refusal = reason or actor.refusal or f"{actor.label} has stopped"
            self.spawn(self._tear_down, actor)

    async def stop(self, actor: Actor, reason: str | None = None) -> None:
        self.begin_stop(actor, reason)
        await actor.stopped.wait()

    def actor_failed(self, actor: Actor, reason: str, restarted: bool) -> None:
        self.events.emit(ActorFailed(actor.label, reason, restarted))
        if not restarted and actor.vital:
            self._why_closed = f"the runtime is closed: {reason}"
            self.closing.set()
        elif not restarted:
            self.begin_stop(actor, reason)

    async def _set_up(self, actor: Actor, started: Reply[Any]) -> None:
        scope, ended = self._starting[actor]
        failure: Exception | None = None
        try:
            with scope:
                result = await actor.set_up()
        except Exception as error:
            failure = as_answer(error)
        finally:
            del self._starting[actor]
            ended.set()
        if failure is None and actor.refusal is None:
            return started.resolve(result)
        await self.stop(actor)
        started.reject(failure or ClosedError(actor.refusal))
        del failure  # Its traceback has this frame, and the cycle would keep a failed op's tensors.

    async def _tear_down(self, actor: Actor) -> None:
        try:
            if starting := self._starting.get(actor):
                starting[0].cancel()
                await starting[1].wait()
            await actor.tear_down()
        finally:
            actor.fail_pending(actor.refusal or "")
            del self._actors[actor]
            self._stopping.remove(actor)
            actor.stopped.set()
            if actor.on_stopped:
                actor.on_stopped()

    async def _serve(self) -> None:
        """A loop that ends around an open runtime closes it, in the usual order."""
        try:
            self.spawn(self.wakeup.watch)
            await self.closing.wait()
        finally:
            self.closing.set()
            try:
                with anyio.CancelScope(shield=True):
                    await self._stop_actors()
                    await self._end_tasks()
            finally:
                self._closed.set()
                self._release_clock()
                self._guard.close()
                self.wakeup.close()
                for answer in list(self._unanswered):
                    answer.reject(ClosedError(self._why_closed))
                self.events.close()

    async def _stop_actors(self) -> None:
        if self._forked:
            for actor in self._actors:
                actor.fail_pending(self._why_closed)
                actor.stopped.set()
            return
        self._deadline = anyio.current_time() + self.shutdown_timeout
        self.spawn(self._hurry, self._deadline)
        for actor in reversed(list(self._actors)):
            await self.stop(actor, self._why_closed)

    async def _hurry(self, deadline: float) -> None:
        """Past the deadline they stop together, or each stuck one would add its grace."""
        await anyio.sleep_until(deadline)
        for actor in reversed(list(self._actors)):
            if not actor.vital:
                self.begin_stop(actor, self._why_closed)

    async def _end_tasks(self) -> None:
        while self._tasks:
            for scope in self._tasks:
                scope.cancel()
            for ended in list(self._tasks.values()):
                await ended.wait()

    def _catch_up(self) -> None:
        if self.wakeup.is_current() and not self._closed.is_set():
            self.wakeup.on_signal()
