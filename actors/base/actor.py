"""Mailboxes, replies and supervision. An actor is its handlers, its set-up and its teardown.

Handlers never await, so a message is handled in its sender's task unless the actor is busy.
"""

import logging
import math
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import anyio
import msgspec

from opstage.errors import ClosedError, OpstageError, as_answer

if TYPE_CHECKING:
    from opstage.actors.base.supervisor import Supervisor

R = TypeVar("R")
H = TypeVar("H", bound=Callable[[Any, Any, Any], None])

MAX_RESTARTS = 5
RESTART_WINDOW = 60.0
_PAST, _NEVER = -math.inf, math.inf

log = logging.getLogger("opstage")


class Message(msgspec.Struct, Generic[R], frozen=True, tag=True):
    """Something to tell or ask an actor. `R` is what comes back."""

    outlasts: ClassVar[bool] = False
    """Whether an actor that has stopped still answers it."""


class Reply(Generic[R]):
    """The slot for one answer, which a handler fills now or later. The first answer stands."""

    __slots__ = "deadline done error on_abandon pending poll timing value wake will_poll".split()
    value: R
    timing: Any
    """Set only for a `TimedReply`."""

    def __init__(self, pending: set["Reply[Any]"] | None = None, will_poll: bool = False) -> None:
        self.done = False
        self.deadline: float | None = None
        """When the asker will give up, by `time.monotonic`. An ask leaves it to the handler, which
        runs in the asker's task, to find that out if it matters."""
        self.error: BaseException | None = None
        self.wake: Callable[[], object] | None = None
        """Called once, when the answer is in."""
        self.on_abandon: Callable[[], object] | None = None
        """Called if the asker will never see the answer, even one that has been given."""
        self.will_poll = will_poll
        self.poll: Callable[[bool], bool] | None = None
        """If the asker `will_poll`, it calls this on its next turn, unless the answer is in. It
        says whether it could do so in the turn after that too, and is told whether to."""
        self.pending = pending
        if pending is not None:
            pending.add(self)

    def resolve(self, value: R) -> None:
        if not self.done:
            self.done = True
            self.value = value
            if self.pending:
                self.pending.discard(self)
            if self.wake is not None:
                self.wake()

    def reject(self, error: BaseException) -> None:
        if not self.done:
            self.error = error
            self.resolve(None)  # type: ignore[arg-type]

    def abandon(self, error: BaseException | None = None) -> None:
        """Stop the work behind this reply. An asker that still waits gets `error`."""
        self.reject(error or ClosedError("the request was cancelled"))
        undo, self.on_abandon = self.on_abandon, None
        if undo is not None:
            undo()

    def result(self) -> R:
        error, self.error = self.error, None
        self.on_abandon = self.poll = self.wake = None  # They may refer back to this reply.
        if error is None:
            return self.value
        try:
            raise error
        finally:
            del error


def handles(kind: type[Message[Any]]) -> Callable[[H], H]:
    """Mark a method as the handler of one kind of message. It takes the message and its reply."""

    def mark(method: H) -> H:
        method.__dict__["handles"] = (*method.__dict__.get("handles", ()), kind)
        return method

    return mark


class RestartBudget:
    """Allows `limit` restarts in any `window` seconds."""

    def __init__(self, limit: int = MAX_RESTARTS, window: float = RESTART_WINDOW) -> None:
        self._times: deque[float] = deque(maxlen=limit)
        self._window = window

    def spend(self) -> bool:
        now = time.monotonic()
        if len(self._times) == self._times.maxlen and now - self._times[0] < self._window:
            return False
        self._times.append(now)
        return True


class Actor:
    """Owns its state, and handles one message at a time.

    An `OpstageError`, `TypeError` or `ValueError` that a handler raises is the answer to that ask,
    and so is a shortage in the system. Anything else is a failure of the actor: its pending asks
    fail, and it restarts.
    """

    # CPython is slower to read the attributes of an object that has 30 outside its slots.
    __slots__ = (
        "_busy _mailbox _peeks _pending _restarts _wakeup label on_stopped refusal stopped "
        "supervisor"
    ).split()
    vital: ClassVar[bool] = False
    """Whether those started after it depend on it, so that they must all stop first."""
    _handlers: ClassVar[dict[type, Callable[[Any, Any, Any], None]]] = {}

    def __init_subclass__(cls) -> None:
        marked = ((k, m) for m in vars(cls).values() for k in getattr(m, "handles", ()))
        cls._handlers = cls._handlers | dict(marked)

    def __init__(self, supervisor: "Supervisor", label: str) -> None:
        self.supervisor = supervisor
        self.label = label
        self.refusal: str | None = None
        """Why it takes no more asks. It is still told things, until it has stopped."""
        self.stopped = anyio.Event()
        self.on_stopped: Callable[[], object] | None = None
        """For whoever started it. A task that waited for `stopped` would take 5 kB."""
        self._wakeup = supervisor.wakeup
        self._mailbox: deque[tuple[Message[Any], Reply[Any] | None]] = deque()
        self._busy = False
        self._peeks = False
        """Whether its handlers mostly want a deadline. One look then finds a cancellation too."""
        self._pending: set[Reply[Any]] = set()
        self._restarts = RestartBudget()

    async def set_up(self) -> Any:
        """Runs before the start is acknowledged, with its result. It may fail, or be cancelled."""

    async def tear_down(self) -> None:
        """Runs once, however far `set_up` got."""

    def restart(self) -> None:
        """Drop whatever a failed handler may have left half changed."""

    async def ask(self, message: Message[R]) -> R:
        """Send a message and wait for its answer. Cancelling abandons the work."""
        wakeup = self._wakeup
        if not wakeup.is_current():
            raise self.supervisor.wrong_place()
        if not self._peeks or (deadline := wakeup.peek_deadline()) == _PAST:
            await wakeup.raise_if_cancelled()
        reply: Reply[R] = Reply(self._pending, True)
        if self._peeks and deadline == _NEVER:
            reply.deadline = _NEVER
        try:
            self.deliver(message, reply)
            if reply.done or reply.poll is not None:
                await wakeup.next_turn()
                while not reply.done and reply.poll is not None and reply.poll(True):
                    await wakeup.next_turn()
            if not reply.done:
                await wakeup.park(reply)
        except BaseException:
            reply.abandon()
            raise
        if reply.error is None:  # What `result` does, without the cost of a call.
            reply.on_abandon = reply.poll = reply.wake = None
            return reply.value
        return reply.result()

    def send(self, message: Message[R], wake: Callable[[Reply[R]], object] = id) -> Reply[R]:
        """Ask without a task: `wake` gets the reply once it is answered, perhaps at once."""
        reply: Reply[R] = self.own_reply()
        reply.wake = lambda: wake(reply)
        self.deliver(message, reply)
        return reply

    def tell(self, message: Message[Any]) -> None:
        """Send a message that has no answer. One to an actor that has stopped is dropped."""
        if not self.stopped.is_set():
            self.deliver(message, None)

    def own_reply(self) -> Reply[Any]:
        """For work of its own, which is to be abandoned along with the asks."""
        reply: Reply[Any] = Reply(self._pending)
        reply.deadline = math.inf
        return reply

    def hand_over(self, reply: Reply[R]) -> Reply[R]:
        """Leave an answer to a thread or task, which gives it whatever becomes of this actor."""
        self._pending.discard(reply)
        return reply

    def fail_pending(self, reason: str, cause: BaseException | None = None) -> None:
        """End every ask that has no answer yet with a `ClosedError`."""
        for reply in list(self._pending):
            error = ClosedError(reason)
            error.__cause__ = cause
            reply.abandon(error)

    def deliver(self, message: Message[Any], reply: Reply[Any] | None) -> None:
        """Put a message in its mailbox. Another actor may pass on a reply that it owes."""
        if self.refusal is not None and reply is not None and not message.outlasts:
            return reply.reject(ClosedError(self.refusal))
        if self._busy:
            return self._mailbox.append((message, reply))
        self._busy = True
        try:
            while True:
                try:
                    if reply is None or not reply.done:
                        self._handlers[type(message)](self, message, reply or Reply())
                except Exception as error:
                    answer = as_answer(error)
                    if reply and isinstance(answer, OpstageError | TypeError | ValueError):
                        reply.reject(answer)
                    else:
                        self._fail(error)
                if not self._mailbox:
                    return None
                message, reply = self._mailbox.popleft()
        finally:
            self._busy = False

    def _fail(self, error: Exception) -> None:
        restarting = self._restarts.spend()
        outcome = "was restarted" if restarting else "has stopped, after too many restarts"
        reason = f"{self.label} failed with {error!r} and {outcome}"
        log.error("%s", reason, exc_info=error)
        self.fail_pending(reason, error)
        self.restart()
        self.supervisor.actor_failed(self, reason, restarting)
