"""Decide from evidence whether a model's requests may be joined and padded, and keep checking.

The trial runs copies of rows, apart from their requests. Until it ends, those run as they came.
"""

import copy
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from msgspec.structs import replace

from opstage import _core
from opstage.actors.base.actor import Reply
from opstage.actors.events import BatchingStopped
from opstage.actors.executor.executor import Executor, Progress
from opstage.actors.executor.plan import Evidence
from opstage.device.batching.compare import COARSE, EXACT, INEXACT, difference, vary
from opstage.device.batching.examples import SIZES, examples
from opstage.device.batching.layout import Layout
from opstage.device.stats import BatchingStatus
from opstage.device.values.requests import Checked, is_heavy, write_targets
from opstage.errors import ClosedError, OutOfMemoryError, OverloadedError, RunError
from opstage.loader.proof.verdict import Verdict
from opstage.options import rank
from opstage.values import Outputs

T = TypeVar("T")

ROWS = 4
"""How many different rows a round of the trial joins."""
_KEPT = 16
"""Rows that wait for others of their shape."""
_LONGEST_REST = 1024
_LARGE_BATCH_SECONDS = 0.2
"""What the largest batch of a round may take, judging by the rows alone."""
_SLOW_SECONDS = 2.0
"""A model that takes this long over one row is tried on traffic, not to hold up its load."""
_PADDINGS = 9, 1
"""How far past the longest row a round pads. The second is for a model that takes no more."""
_SHORTAGES = OutOfMemoryError, OverloadedError
"""These say nothing of the model."""


class _Case(NamedTuple):
    """Inputs to run, with the core's key for those that they can join."""

    inputs: dict[str, Any]
    key: int
    rows: int
    length: int
    priority: int
    outputs: tuple[str, ...] | None = None


class _Failed(_core.Misfit):
    """A batch failed, though each of its rows runs alone."""


class Trial:
    """Part of an executor's state. Whatever shows that joining is unsafe is raised as a `Misfit`:
    an output, what became of it, and whether padding alone is to blame."""

    def __init__(self, executor: Executor, core: _core.Executor, verdict: Verdict) -> None:
        spec = executor.spec
        assert spec.options.batching
        self.busy = False
        """Whether a round is under way."""
        self._executor, self._core, self._verdict = executor, core, verdict
        self._supervisor, self._options = executor.supervisor, spec.options.batching
        self._layout = Layout(executor.signature, self._options)
        self._layout.install(core, verdict.kind == "proved")
        self._priority = rank(spec.options.priority)
        self._tolerance = INEXACT if verdict.inexact else COARSE if verdict.coarse else EXACT
        self._rows: deque[_Case] = deque(maxlen=_KEPT)
        self._rounds = self._rest = 0
        """After rounds that showed nothing, so many requests are let by before the next."""
        state: Any = "proved" if verdict.kind == "proved" else "trial"
        padding: Any = "trial" if self._options.pad else "off"
        first = BatchingStatus(spec.name, state, padding, verdict.output, verdict.cause)
        self._become(spec.batching or first)
        if verdict.kind == "single" and not spec.batching:
            self._announce(verdict.output, verdict.cause, False)

    async def try_examples(self, known: Evidence = None) -> Evidence:
        """End the trial with made-up inputs, if the graph is sure to survive them.

        Returns what they showed, unless some found a fault. A later load gives that as `known`.
        """
        if known:
            self._pass(known)
            return known
        # A scale that is taken from the whole batch moves their answers more than real inputs'.
        for size in SIZES if self._verdict.harmless and not self._verdict.inexact else ():
            if not self._open:
                return None
            plain, wide = await self._supervisor.offload(partial(self._examples, size))
            while self._open and plain:
                try:
                    if not (evidence := await self._round(plain, made_up=True)):
                        break
                    try:
                        await self._round(wide, made_up=True)
                    except _core.Misfit as found:
                        # Wide values are no mask, so the model may be right to count padding then.
                        if not (found.args[2] and self._layout.may_have_mask):
                            raise
                        evidence = "joining"
                    self._pass(evidence)
                    return None if self.status.cause else evidence
                except _core.Misfit as found:
                    self._stop(*found.args)
                except TimeoutError:
                    return None
        return None

    def offer(self, inputs: dict[str, Any]) -> None:
        """Copy the first rows of a request, and begin a round once enough different ones fit."""
        self._rest -= 1
        if self.busy or self._rest > 0 or not self._open:
            return
        # Its strings would be converted again, on the event loop.
        if is_heavy(inputs) or not (whole := self._case(inputs)).key:
            return
        for index in range(min(whole.rows, ROWS)):
            row = self._case(self._layout.row(inputs, index))
            mates = [other for other in self._rows if self._fit(row, other)]
            if any(_equal(row, other, row.inputs) for other in mates):
                continue
            self._rows.append(row := row._replace(inputs=copy.deepcopy(row.inputs)))
            if len(mates) + 1 >= ROWS:
                self.busy = True
                return self._supervisor.spawn(self._try, [*mates[1 - ROWS :], row])

    async def review(
        self, request: Checked, priority: int, joined: Outputs | _core.Misfit, length: int
    ) -> Outputs:
        """A request's right answer, given the one that it got in a batch of this length."""
        case = await self._convert(partial(self._case, request.inputs), request.inputs)
        case = case._replace(priority=priority, outputs=request.outputs)
        try:
            if isinstance(joined, _core.Misfit):
                raise joined
            with suppress(*_SHORTAGES):
                await self._check(case, joined, length)
        except _core.Misfit as found:
            self._stop(*found.args)
        trusted = self._joins and (length == case.length or self.status.padding == "passed")
        outputs = joined if trusted and isinstance(joined, Outputs) else await self._alone(case)
        return write_targets(outputs, request.into)

    def adopt(self, finding: BatchingStopped) -> None:
        status = replace(self.status, output=finding.output, cause=finding.cause)
        status = replace(status, padding="stopped" if self._options.pad else "off")
        self._become(status if finding.padding_only else replace(status, state="single"))
        self._rows.clear()

    @property
    def _joins(self) -> bool:
        return self.status.state in ("proved", "passed")

    @property
    def _may_pad(self) -> bool:
        return self.status.padding in ("trial", "passed")

    @property
    def _open(self) -> bool:
        return "trial" in (self.status.state, self.status.padding)

    def _become(self, status: BatchingStatus) -> None:
        self.status = status
        self._core.set_joining(self._joins, status.padding == "passed", True)
        self._core.direct = not self._open

    def _stop(self, output: str, how: str, padding: bool) -> None:
        if self.status.state == "single" or (padding and not self._may_pad):
            return
        suspect = f"; {self._verdict.cause}" if self._verdict.cause else ""
        when = f"{self._options.pad!r} was padded" if padding else f"requests were joined{suspect}"
        self._announce(output, f"output {output!r} {how} when {when}", padding)

    def _announce(self, output: str, cause: str, padding_only: bool) -> None:
        spec = self._executor.spec
        self.adopt(finding := BatchingStopped(spec.name, spec.version, output, cause, padding_only))
        self._supervisor.events.emit(finding)

    def _pass(self, evidence: Evidence) -> None:
        status = self.status
        if status.state == "trial":
            status = replace(status, state="passed")
        if evidence == "padding" and status.padding == "trial":
            status = replace(status, padding="passed")
        stopped = status.state == "single" or status.padding == "stopped"
        self._become(status if stopped else replace(status, output="", cause=""))

    def _case(self, inputs: dict[str, Any]) -> _Case:
        return _Case(inputs, *self._core.measure(inputs), self._priority)

    def _examples(self, size: int) -> list[list[_Case]]:
        make = partial(examples, self._executor.signature, self._layout, size)
        return [[*map(self._case, make(wide))] for wide in (False, True)]

    def _fit(self, one: _Case, other: _Case) -> bool:
        if one.key != other.key or not (one.length == other.length or self._may_pad):
            return False
        return _equal(one, other, one.inputs.keys() & self._layout.shared)

    async def _try(self, rows: list[_Case]) -> None:
        try:
            with suppress(ClosedError, OverloadedError):
                if evidence := await self._round(rows):
                    self._pass(evidence)
        except _core.Misfit as found:
            self._stop(*found.args)
        finally:
            self.busy = False
            self._rounds += 1
            self._rest = min(2**self._rounds - 2, _LONGEST_REST)
            self._rows.clear()
            self._executor.tell(Progress())

    async def _round(self, rows: Sequence[_Case], made_up: bool = False) -> Evidence:
        """Run these rows alone and in several batches, and see that no answer moves."""
        answers, quickest = [], _SLOW_SECONDS
        for row in rows:
            began = time.perf_counter()
            try:
                answers.append(await self._alone(row))
            except RunError:
                return None
            quickest = min(quickest, time.perf_counter() - began)
            if made_up and quickest == _SLOW_SECONDS:
                raise TimeoutError

        async def join(order: Sequence[int], extra: int = 0) -> None:
            members = [rows[index] for index in order[: self._options.max_size]]
            length = max(row.length for row in members) + extra
            try:
                joined = await self._run(members, length)
            except OutOfMemoryError:
                raise
            except RunError as error:
                padded = any(row.length < length for row in members)
                raise _Failed(next(iter(answers[0])), f"failed ({error})", padded) from None
            for index, own in zip(order, joined, strict=False):
                await self._compare(rows[index], answers[index], own, length)

        largest = max(ROWS, min(int(_LARGE_BATCH_SECONDS / quickest), self._options.max_size))
        padded = len({row.length for row in rows}) > 1 and self._options.max_size > 1
        try:
            # The first row keeps its place while its neighbour changes.
            for order in [0, 1], [0, 2], [3, 2, 1]:
                await join(order)
            with suppress(OutOfMemoryError):
                await join([index % ROWS for index in range(largest)])
            for extra in _PADDINGS if self._may_pad else ():
                with suppress(_Failed):
                    await join([1, 0], extra)
                    padded = True
                    break
        except OutOfMemoryError:
            return None
        if not await self._supervisor.offload(partial(vary, answers, every=made_up)):
            return None
        return "padding" if padded else "joining"

    async def _check(self, case: _Case, joined: Mapping[str, Any], length: int) -> None:
        if case.rows > self._options.max_size:  # It was split, since it is too large for one run.
            case = case._replace(inputs=self._layout.row(case.inputs, 0))
            joined = {name: self._layout.cut(name, array, 0) for name, array in joined.items()}
        try:
            alone = await self._alone(case)
        except OutOfMemoryError:
            raise
        except RunError as error:
            how = f"was given, though alone the request fails ({error})"
            raise _core.Misfit(next(iter(joined)), how, length > case.length) from None
        await self._compare(case, alone, joined, length)

    async def _compare(
        self, case: _Case, alone: Outputs, joined: Mapping[str, Any], length: int
    ) -> None:
        """It blames the padding if that alone makes them differ."""
        if not (found := await self._difference(alone, joined)):
            return
        blame = length > case.length
        if blame:
            with suppress(RunError, _core.Misfit):
                blame = bool(await self._difference(alone, *await self._run([case], length)))
        raise _core.Misfit(*found, blame)

    async def _difference(self, alone: Outputs, other: Mapping[str, Any]) -> tuple[str, str] | None:
        compare = partial(difference, alone, other, self._tolerance)
        small = sum(array.size for array in alone.values()) < 1 << 16 and not is_heavy(alone)
        return compare() if small else await self._supervisor.offload(compare)

    async def _alone(self, case: _Case) -> Outputs:
        return (await self._run([case], 0))[0]

    async def _run(self, cases: Sequence[_Case], length: int) -> list[Outputs]:
        """In one batch, padded to this length. It counts as no request."""
        members, first = [case.inputs for case in cases], cases[0]
        prepare = partial(self._core.experiment, members, first.outputs, length)
        request = await self._convert(prepare, first.inputs)
        reply: Reply[list[Outputs]] = self._executor.own_reply()
        self._core.submit(request, reply, first.priority)
        return await self._supervisor.wait(reply)

    async def _convert(self, convert: Callable[[], T], inputs: dict[str, Any]) -> T:
        return await self._supervisor.offload(convert) if is_heavy(inputs) else convert()


def _equal(one: _Case, other: _Case, names: Iterable[str]) -> bool:
    """Of two with one key, which covers the start of a shared input that is no tensor."""
    arrays = (name for name in names if isinstance(one.inputs[name], np.ndarray))
    return all(np.array_equal(one.inputs[name], other.inputs[name]) for name in arrays)
