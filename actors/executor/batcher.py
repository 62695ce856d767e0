"""Form batches from what queued while the device was busy, and answer each request from them."""

from collections import Counter, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any

import msgspec

from opstage import _core
from opstage.actors.base.actor import Reply
from opstage.actors.base.supervisor import Supervisor
from opstage.actors.executor.trial import Trial
from opstage.device.batching.grouping import Backlog, Entry
from opstage.device.batching.layout import Extent, gather
from opstage.device.stats import Latency, ModelStats
from opstage.device.values.arrays import Array
from opstage.device.values.requests import Checked
from opstage.errors import InvalidInputError, OutOfMemoryError
from opstage.options import Batching
from opstage.values import Outputs

CALM_SECONDS = 0.1
"""How long after runs last overlapped one may take every thread again. ONNX Runtime's pool spins
for a while after such a run, which slows any that then go side by side."""


@dataclass(eq=False, slots=True, kw_only=True)
class _Job(Entry):
    request: Checked
    reply: Reply[Outputs]
    extent: Extent
    counted: bool = True
    """False for a run of the trial's."""
    queued_at: float | None = field(default_factory=perf_counter)
    """None once some of it has begun to run."""
    parts: dict[int, dict[str, Array]] = field(default_factory=dict)
    """The outputs so far, by first row."""
    answered: int = 0


class _Batch(Reply[Outputs]):
    """One run. The device's drain only stores its result here."""

    __slots__ = ("begun", "length", "pieces", "rows", "run", "submitted", "wanted")
    run: _core.Request
    submitted: float

    def __init__(self, pieces: dict[_Job, range]) -> None:
        super().__init__()
        self.pieces = pieces
        self.wanted = dict(pieces)
        """The pieces that are still to be answered from it."""
        self.rows = sum(map(len, pieces.values()))
        self.length = max([job.length for job in pieces])
        self.begun = False

    @property
    def sole(self) -> _Job | None:
        """The request, if this is all of one and nothing else. It then runs as it came."""
        job = next(iter(self.pieces))
        return job if len(self.pieces) == 1 and self.rows == job.rows else None


class Batcher:
    """Part of an executor's state. `watch()` has it call `advance` soon, and then after every run
    that ends on the device, for as long as the batcher is not `idle`."""

    def __init__(
        self,
        supervisor: Supervisor,
        core: _core.Executor,
        trial: Trial,
        options: Batching,
        slots: int,
        watch: Callable[[], None],
    ) -> None:
        self._supervisor = supervisor
        self._core = core
        self._trial = trial
        self._slots = slots
        self._watch = watch
        self._layout = trial.layout
        self._backlog: Backlog[_Job] = Backlog(options.max_size, options.pad is not None)
        self._jobs: dict[_Job, None] = {}
        """Every request that has no answer yet."""
        self._again: deque[dict[_Job, range]] = deque()
        """What is left of batches that failed or were withdrawn. These go first."""
        self._batches: list[_Batch] = []
        """Those that the core has, in the order in which it starts them."""
        self._hidden = 0
        """How many of the jobs are the trial's."""
        self._due = False
        self._calm_at = 0.0
        self._completed = self._failed = self._cancelled = 0
        self._sizes: Counter[int] = Counter()
        self._waits = Latency()

    @property
    def queued(self) -> int:
        """Requests with rows that wait for a run."""
        waiting = [*self._again, *(batch.wanted for batch in self._unstarted())]
        last = (r.stop == j.rows and j.counted for pieces in waiting for j, r in pieces.items())
        return len(self._backlog) + sum(last)

    @property
    def idle(self) -> bool:
        return not (self._jobs or self._batches or self._trial.busy)

    def add(self, request: Checked, reply: Reply[Outputs]) -> None:
        """Only queue it, so that all that arrive in one turn of the loop are seen together."""
        self._queue(request, self._layout.measure(request), reply)

    def try_add(self, inputs: Any, reply: Reply[Outputs], max_queue: int) -> bool:
        """The short way in, for inputs that need no check, while there is surely room."""
        if len(self._jobs) >= max_queue or (extent := self._layout.recognise(inputs)) is None:
            return False
        self._queue(Checked(inputs.copy(), None, None), extent, reply)
        return True

    async def run_alone(self, request: Checked) -> Outputs:
        """For the trial. It goes ahead of the backlog, since an answer may be waiting for it."""
        job = _Job(None, 1, 1, request=request, reply=Reply(), extent=Extent(None, 1, 1))
        job.counted, job.queued_at = False, None
        self._jobs[job] = None
        self._hidden += 1
        self._again.append({job: range(1)})
        job.reply.on_abandon = partial(self._cancel, job)
        self._advance_soon()
        return await self._supervisor.wait(job.reply)

    def regroup(self, distrust: bool) -> None:
        """Queue requests again by the trial's new status. With `distrust`, running ones too."""
        running_alone = {batch.sole for batch in self._batches}
        for job in self._jobs:
            stale = not job.taken and job.key != self._key(job.extent)
            if job.counted and (stale or (distrust and job not in running_alone)):
                self._detach(job)
                job.key, job.taken, job.answered = self._key(job.extent), 0, 0
                job.parts.clear()
                self._backlog.add(job)
        self._advance_soon()

    def advance(self) -> None:
        self._due = False
        self._note_starts()
        completed = self._completed
        for batch in [batch for batch in self._batches if batch.done]:
            if batch in self._batches:
                self._batches.remove(batch)
                self._settle(batch)
        # Callers that were just answered may ask again, and more choice makes a better batch.
        expecting = self._completed > completed + 1
        if not expecting or len(self._batches) < self._slots:
            self._fill(full_only=expecting)
        if expecting and (self._backlog or self._again):
            self._advance_soon()
        self._note_starts()

    def stats(self, runs: ModelStats) -> ModelStats:
        """The core counts runs; these count requests."""
        queued = self.queued
        return msgspec.structs.replace(
            runs,
            completed=self._completed,
            failed=self._failed,
            cancelled=self._cancelled,
            queue_depth=queued,
            running=max(len(self._jobs) - self._hidden - queued, 0),
            batch_sizes=dict(self._sizes),
            queue_latency=Latency() + self._waits,
            batching=self._trial.status,
        )

    def _queue(self, request: Checked, extent: Extent, reply: Reply[Outputs]) -> None:
        if self._trial.open:
            self._trial.offer(request, extent)
        key, rows, length = self._key(extent), extent.rows, extent.length
        job = _Job(key, rows, length, request=request, reply=reply, extent=extent)
        self._jobs[job] = None
        self._backlog.add(job)
        reply.on_abandon = partial(self._cancel, job)
        if len(self._batches) <= self._slots:
            self._advance_soon()

    def _key(self, extent: Extent) -> Hashable:
        if extent.key is None or not self._trial.joins:
            return None
        return extent.key if self._trial.pads else (extent.key, extent.length)

    def _advance_soon(self) -> None:
        if not self._due:
            self._due = True
            self._watch()

    def _unstarted(self) -> list[_Batch]:
        count = self._core.queued
        return self._batches[-count:] if count else []

    def _note_starts(self) -> None:
        now, unstarted = perf_counter(), self._unstarted()
        for batch in self._batches:
            if not batch.begun and batch not in unstarted:
                batch.begun = True
                if next(iter(batch.pieces)).counted:
                    self._sizes[batch.rows] += 1
                for job in batch.pieces:
                    if job.queued_at is not None:
                        self._waits.record(now - job.queued_at)
                        job.queued_at = None

    def _fill(self, full_only: bool) -> None:
        """A batch for each slot, and under load one ahead: no slot then waits for the loop."""
        while (idle_slots := self._slots - len(self._batches)) >= 0:
            if self._again:
                pieces = self._again.popleft()
            elif not (self._backlog and (pieces := self._backlog.take(idle_slots, full_only))):
                return
            if pieces:
                self._submit(_Batch(pieces))

    def _submit(self, batch: _Batch) -> None:
        job = next(iter(batch.pieces))
        first = job.request
        batch.submitted = now = perf_counter()
        if self._batches or self._backlog or self._again:
            self._calm_at = now + CALM_SECONDS
        try:
            if batch.sole:
                inputs, into = first.inputs, first.into
            else:
                parts = [(j.request.inputs, rows, j.length) for j, rows in batch.pieces.items()]
                inputs, into = self._layout.join(parts, batch.length), None
            crowded = now < self._calm_at
            batch.run = self._core.submit(
                inputs, batch, False, first.outputs, into, crowded, job.counted
            )
        except MemoryError:
            self._retry(batch, OutOfMemoryError("there is no memory left to join the inputs in"))
        except (TypeError, ValueError, IndexError) as error:
            self._retry(batch, InvalidInputError(f"an input changed while it was queued: {error}"))
        else:
            self._batches.append(batch)

    def _settle(self, batch: _Batch) -> None:
        if batch.error is not None:
            return self._retry(batch, batch.error)
        outputs, first = batch.value, next(iter(batch.pieces))
        if first.counted:
            self._backlog.observe(batch.rows * batch.length, perf_counter() - batch.submitted)
        if batch.sole:
            if batch.wanted:
                self._answer(first, outputs)
            return None
        misfit = self._layout.misfit(outputs, batch.rows, batch.length)
        if not misfit or (misfit[2] and not self._trial.pads):
            return self._share_out(batch) if batch.wanted else None
        self._trial.stop(*misfit)

    def _share_out(self, batch: _Batch) -> None:
        at = 0
        padded = any(job.length < batch.length for job in batch.pieces)
        for job, rows in batch.pieces.items():
            own = slice(at, at := at + len(rows))
            if job not in batch.wanted or job not in self._jobs:
                continue
            length = job.length if padded else None
            job.parts[rows.start] = self._layout.cut(batch.value, own, length, batch.rows)
            if not self._trial.wants_check(job.length < batch.length):
                self._add_rows(job, len(rows), batch.value.version)
                continue
            self._supervisor.spawn(self._check, job, rows, batch.length, batch.value.version)

    async def _check(self, job: _Job, rows: range, length: int, version: int) -> None:
        """These rows count as answered once they have had the same answer alone."""
        if part := job.parts.get(rows.start):
            inputs = self._layout.rows(job.request.inputs, slice(rows.start, rows.stop))
            await self._trial.check(Checked(inputs, job.request.outputs, None), part, length)
            if job.parts.get(rows.start) is part:
                self._add_rows(job, len(rows), version)
                self._advance_soon()

    def _add_rows(self, job: _Job, count: int, version: int) -> None:
        job.answered += count
        if job.answered < job.rows:
            return
        try:
            outputs = Outputs(gather([job.parts[k] for k in sorted(job.parts)], job.request))
        except InvalidInputError as error:
            self._fail(job, error)
        except MemoryError:
            self._fail(job, OutOfMemoryError("there is no memory left to copy the outputs to"))
        except ValueError as error:
            name = next(iter(job.parts[0]))
            self._trial.stop(name, f"or another came in parts that do not fit ({error})", False)
        else:
            outputs.version = version
            self._answer(job, outputs)

    def _retry(self, batch: _Batch, error: BaseException) -> None:
        """Halve a batch that failed, until the guilty request fails alone."""
        wanted = list(batch.wanted.items())
        if len(batch.pieces) > 1:
            middle = len(wanted) // 2
            self._again += dict(wanted[:middle]), dict(wanted[middle:])
        elif wanted:
            self._fail(wanted[0][0], error)

    def _answer(self, job: _Job, outputs: Outputs) -> None:
        self._completed += job.counted
        self._forget(job)
        job.reply.resolve(outputs)

    def _fail(self, job: _Job, error: BaseException) -> None:
        self._failed += job.counted
        self._forget(job)
        self._detach(job)
        job.reply.reject(error)

    def _cancel(self, job: _Job) -> None:
        self._cancelled += job.counted
        self._forget(job)
        self._detach(job)
        self._advance_soon()

    def _forget(self, job: _Job) -> None:
        del self._jobs[job]
        self._hidden -= not job.counted
        job.reply.on_abandon = None
        job.parts.clear()

    def _detach(self, job: _Job) -> None:
        """None of its rows starts after this, and a run stops if no mate wants it."""
        self._backlog.discard(job)
        for pieces in self._again:
            pieces.pop(job, None)
        unstarted = self._unstarted()
        for batch in [batch for batch in self._batches if job in batch.wanted]:
            del batch.wanted[job]
            if batch in unstarted:
                self._batches.remove(batch)
                self._again.append(batch.wanted)
                batch.run.cancel()
            elif not batch.wanted:
                batch.run.cancel()
