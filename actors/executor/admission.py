"""The one way in for a request: its check, the limit on the queue, and the wait for room."""

from collections import OrderedDict, deque
from functools import partial
from typing import Generic, Protocol, TypeVar

from msgspec.structs import replace

from opstage.actors.base.actor import Reply
from opstage.actors.base.supervisor import Supervisor
from opstage.actors.executor.messages import Run
from opstage.actors.options import LoadOptions
from opstage.device.stats import ModelStats
from opstage.device.values.requests import are_clean, blaming_inputs, is_heavy, snapshot
from opstage.errors import ClosedError, InvalidInputError, OverloadedError
from opstage.options import PRIORITIES, rank
from opstage.values import Outputs

T = TypeVar("T")

_CONVERTERS = 2
"""Threads for one model's large requests. They mostly hold the GIL, so more would gain nothing."""


class Runner(Protocol[T]):
    """Runs admitted requests, here or in a worker. `T` is a request in the form that it takes."""

    label: str

    def check(self, run: Run) -> T:
        """Convert a request, or refuse it. Any thread may call this."""

    def start(self, request: T, reply: Reply[Outputs], priority: int) -> None: ...

    def waiting(self, priority: int) -> int:
        """How many of the requests that it was given are queued."""

    def is_idle(self) -> bool: ...

    def watch(self) -> None:
        """Have `Admission.advance` called once one of its requests has started or ended."""


class Admission(Generic[T]):
    """Part of an executor's state. Each priority has a queue limit of its own, so that neither a
    high request waits for room behind low ones, nor a low one for ever behind high ones."""

    def __init__(self, supervisor: Supervisor, runner: Runner[T], options: LoadOptions) -> None:
        self._supervisor, self._runner = supervisor, runner
        self._max_queue, self._priority = options.max_queue, rank(options.priority)
        self._waiting: list[OrderedDict[Reply[Outputs], T]] = [OrderedDict() for _ in PRIORITIES]
        """Callers for whom the queue has no room yet, oldest first."""
        self._large: list[dict[Reply[Outputs], None]] = [{} for _ in PRIORITIES]
        """Those whose inputs are yet to be converted, on a thread."""
        self._unconverted: deque[tuple[Run, Reply[Outputs], int]] = deque()
        self._converters = self._rejected = self._withdrawn = 0
        self._draining: list[Reply[None]] = []

    def admit(self, run: Run, reply: Reply[Outputs]) -> None:
        priority = self._priority if run.priority is None else run.priority
        if reply.deadline is None:
            reply.deadline = self._supervisor.wakeup.deadline()
        try:
            with blaming_inputs:
                large = False
                if run.into is not None or not are_clean(run.inputs):
                    run = replace(run, inputs=snapshot(run.inputs), into=snapshot(run.into))
                    large = is_heavy(run.inputs)
                request = None if large else self._runner.check(run)
            if not (run.wait or self._has_room(priority, len(self._large[priority]))):
                raise OverloadedError(
                    f"{self._runner.label} has {self._max_queue} requests queued, which is its "
                    "max_queue; try again later"
                )
        except (InvalidInputError, OverloadedError):
            self._rejected += 1
            raise
        if request is not None:
            return self._place(request, reply, priority)
        reply.on_abandon = partial(self._withdraw, reply, priority)
        reply.will_poll, self._large[priority][reply] = False, None
        self._unconverted.append((run, reply, priority))
        if self._converters < _CONVERTERS:
            self._converters += 1
            self._supervisor.spawn(self._convert)

    def room_at(self, priority: int | None) -> int | None:
        """The priority at which a checked request may start now, or None if it must be admitted."""
        priority = self._priority if priority is None else priority
        return priority if self._has_room(priority, len(self._large[priority])) else None

    def advance(self) -> None:
        """Let in those for whom there is room now, and say so if there are no requests left."""
        if self._draining or any(self._waiting):
            self._runner.watch()  # First, or a run might end unseen after the look at the queue.
        for priority, waiting in enumerate(self._waiting):
            while waiting and self._runner.waiting(priority) < self._max_queue:
                reply, request = waiting.popitem(last=False)
                self._runner.start(request, reply, priority)
        if self._draining and self.idle:
            while self._draining:
                self._draining.pop().resolve(None)

    @property
    def idle(self) -> bool:
        return not any([*self._waiting, *self._large]) and self._runner.is_idle()

    def drain(self, reply: Reply[None]) -> None:
        self._draining.append(reply)
        self.advance()

    def refuse_waiting(self, reason: str | None) -> None:
        for reply in [reply for waiting in self._waiting for reply in waiting]:
            reply.abandon(ClosedError(reason))

    def stats(self) -> ModelStats:
        depth = sum(map(len, self._waiting)) + sum(map(len, self._large))
        return ModelStats(cancelled=self._withdrawn, rejected=self._rejected, queue_depth=depth)

    def _check(self, run: Run) -> T:
        with blaming_inputs:
            return self._runner.check(run)

    def _has_room(self, priority: int, promised: int = 0) -> bool:
        ahead = self._runner.waiting(priority) + promised
        return ahead < self._max_queue and not self._waiting[priority]

    def _place(self, request: T, reply: Reply[Outputs], priority: int) -> None:
        if self._has_room(priority):
            return self._runner.start(request, reply, priority)
        reply.on_abandon = partial(self._withdraw, reply, priority)
        reply.will_poll, self._waiting[priority][reply] = False, request
        self.advance()

    async def _convert(self) -> None:
        while self._unconverted:
            run, reply, priority = self._unconverted.popleft()
            try:
                if not reply.done:
                    request = await self._supervisor.offload(partial(self._check, run))
                    if not reply.done:
                        self._place(request, reply, priority)
            except Exception as error:
                self._rejected += isinstance(error, InvalidInputError | OverloadedError)
                reply.reject(error)
            self._large[priority].pop(reply, None)
            self.advance()
        self._converters -= 1

    def _withdraw(self, reply: Reply[Outputs], priority: int) -> None:
        for callers in self._waiting[priority], self._large[priority]:
            self._withdrawn += reply in callers
            callers.pop(reply, None)
        self.advance()
