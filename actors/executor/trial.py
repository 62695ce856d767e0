"""Decide from evidence whether a model's requests may be joined and padded, and keep checking.

The trial runs copies of rows, apart from their requests. Until it ends, those run as they came.
"""

import copy
import time
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from msgspec.structs import replace

from opstage.actors.base.supervisor import Supervisor
from opstage.actors.events import BatchingStopped
from opstage.actors.executor.messages import ModelSpec
from opstage.device.batching.compare import COARSE, EXACT, INEXACT, difference
from opstage.device.batching.examples import SIZES, examples
from opstage.device.batching.layout import Extent, Layout
from opstage.device.stats import BatchingStatus
from opstage.device.values.arrays import Array
from opstage.device.values.requests import Checked
from opstage.errors import ClosedError, OutOfMemoryError, RunError
from opstage.loader.proof.verdict import Verdict
from opstage.values import Outputs, Signature

ROWS = 4
"""How many different rows a round of the trial joins."""
CHECK_FIRST, CHECK_EVERY = 32, 256
"""Of the answers that come from batches afterwards, all of the first are checked, then one in so
many. A check is one more run of a single request."""
_KEPT = 16
"""Rows that wait for others of their shape."""
_LARGE_BATCH_SECONDS = 0.2
"""What the largest batch of a round may take, judging by the rows alone."""
_SLOW_SECONDS = 2.0
"""A model that takes this long over one row is tried on traffic, not to hold up its load."""
_PADDINGS = 9, 1
"""How far past the longest row a round pads. The second is for a model that takes no more."""

_Evidence = Literal["joining", "padding"] | None
"""What a round has found safe. Padding includes joining."""


class _Row(NamedTuple):
    inputs: dict[str, Any]
    extent: Extent


class _Differs(Exception):
    def __init__(self, output: str, how: str, padding: bool = False) -> None:
        self.output, self.how, self.padding = output, how, padding


class Trial:
    """`run` runs inputs as they are, and counts no request. `changed` is told of each new `status`,
    and whether answers from batches that are under way must be thrown away."""

    def __init__(
        self,
        supervisor: Supervisor,
        spec: ModelSpec,
        signature: Signature,
        verdict: Verdict,
        run: Callable[[Checked], Awaitable[Outputs]],
        changed: Callable[[bool], None],
    ) -> None:
        assert spec.batching
        self.layout = Layout(signature, spec.batching)
        self.busy = False
        """Whether a round is under way."""
        self._supervisor, self._signature, self._verdict = supervisor, signature, verdict
        self._run, self._changed = run, changed
        self._version, self._options = spec.version, spec.batching
        self._tolerance = INEXACT if verdict.inexact else COARSE if verdict.coarse else EXACT
        self._rows: deque[_Row] = deque(maxlen=_KEPT)
        self._joined = self._rounds = 0
        self._rest = 0
        """How many requests to let by before the next round, after rounds that showed nothing."""
        padding: Any = "trial" if spec.batching.pad else "off"
        self.status = BatchingStatus(spec.name, "trial", padding, verdict.output, verdict.cause)
        if verdict.kind == "proved":
            self.status = replace(self.status, state="proved")
        elif verdict.kind == "single":
            self._announce(verdict.output, verdict.cause, False)

    @property
    def joins(self) -> bool:
        return self.status.state in ("proved", "passed")

    @property
    def pads(self) -> bool:
        return self.status.padding == "passed"

    @property
    def open(self) -> bool:
        return "trial" in (self.status.state, self.status.padding)

    async def try_examples(self) -> None:
        """End the trial with made-up inputs, if the graph is sure to survive them."""
        for size in SIZES if self._verdict.harmless else ():
            plain, wide = await self._supervisor.offload(partial(self._examples, size))
            while self.open and plain:
                try:
                    if not (evidence := await self._round(plain, made_up=True)):
                        break
                    try:
                        await self._round(wide, made_up=True)
                    except _Differs as found:
                        # Wide values are no mask, so the model may be right to count padding then.
                        if not (found.padding and self.layout.may_have_mask):
                            raise
                        evidence = "joining"
                    return self._pass(evidence == "padding")
                except _Differs as found:
                    self.stop(found.output, found.how, found.padding)
                except TimeoutError:
                    return

    def offer(self, request: Checked, extent: Extent) -> None:
        """Copy the first rows of a request, and begin a round once enough different ones fit."""
        self._rest -= 1
        if self.busy or self._rest > 0 or extent.key is None:
            return
        for index in range(min(extent.rows, ROWS)):
            inputs = self.layout.rows(request.inputs, slice(index, index + 1))
            row = _Row(inputs, self.layout.measure(Checked(inputs, None, None)))
            mates = [other for other in self._rows if self._fit(row, other)]
            if any(self._same(row, other) for other in mates):
                continue
            self._rows.append(row := _Row(copy.deepcopy(inputs), row.extent))
            if len(mates) + 1 >= ROWS:
                self.busy = True
                return self._supervisor.spawn(self._try, [*mates[1 - ROWS :], row])

    def wants_check(self, padded: bool) -> bool:
        """Whether the next answer from a batch should wait for `check`."""
        if self.status.state == "proved" and not padded:
            return False
        self._joined += 1
        return self._joined <= CHECK_FIRST or self._joined % CHECK_EVERY == 0

    async def check(self, request: Checked, joined: Mapping[str, Array], length: int) -> None:
        """Stop joining unless a request alone gets what it got in a batch of this length."""
        row = _Row(request.inputs, self.layout.measure(request))
        with suppress(ClosedError, OutOfMemoryError):
            try:
                try:
                    alone = await self._run(request)
                except OutOfMemoryError:
                    raise
                except RunError as error:
                    how = f"was given, though alone the request fails ({error})"
                    raise _Differs(next(iter(joined)), how, length > row.extent.length) from None
                await self._compare(row, alone, joined, length, request.outputs)
            except _Differs as found:
                self.stop(found.output, found.how, found.padding)

    def stop(self, output: str, how: str, padding: bool) -> None:
        """`how` says what became of the output."""
        if self.status.state == "single" or (padding and self.status.padding == "stopped"):
            return
        if padding:
            cause = f"output {output!r} {how} when {self._options.pad!r} was padded"
        else:
            suspect = f"; {self._verdict.cause}" if self._verdict.cause else ""
            cause = f"output {output!r} {how} when requests were joined{suspect}"
        self._announce(output, cause, padding)
        self._changed(True)

    def _announce(self, output: str, cause: str, padding_only: bool) -> None:
        status = replace(self.status, output=output, cause=cause)
        status = replace(status, padding="stopped" if self._options.pad else "off")
        self.status = status if padding_only else replace(status, state="single")
        self._rows.clear()
        event = BatchingStopped(status.model, self._version, output, cause, padding_only)
        self._supervisor.events.emit(event)

    def _pass(self, padded: bool) -> None:
        status = self.status
        if status.state == "trial":
            status = replace(status, state="passed")
        if padded and status.padding == "trial":
            status = replace(status, padding="passed")
        stopped = status.state == "single" or status.padding == "stopped"
        self.status = status if stopped else replace(status, output="", cause="")
        self._changed(False)

    def _examples(self, size: int) -> list[list[_Row]]:
        return [
            [
                _Row(inputs, self.layout.measure(Checked(inputs, None, None)))
                for inputs in examples(self._signature, self.layout, size, wide)
            ]
            for wide in (False, True)
        ]

    def _fit(self, one: _Row, other: _Row) -> bool:
        same_length = one.extent.length == other.extent.length
        return one.extent.key == other.extent.key and (same_length or self._may_pad)

    def _same(self, one: _Row, other: _Row) -> bool:
        names = one.inputs.keys() - self.layout.shared
        return all(np.array_equal(one.inputs[name], other.inputs[name]) for name in names)

    @property
    def _may_pad(self) -> bool:
        return self.status.padding in ("trial", "passed")

    async def _try(self, rows: list[_Row]) -> None:
        try:
            if evidence := await self._round(rows):
                self._pass(evidence == "padding")
        except _Differs as found:
            self.stop(found.output, found.how, found.padding)
        except ClosedError:
            pass
        finally:
            self.busy = False
            self._rounds += 1
            self._rest = min(2**self._rounds - 2, CHECK_EVERY * ROWS)
            self._rows.clear()
            self._changed(False)

    async def _round(self, rows: Sequence[_Row], made_up: bool = False) -> _Evidence:
        """Run these rows alone and in several batches. Raises `_Differs` if an answer moves."""
        answers, quickest = [], _SLOW_SECONDS
        for row in rows:
            began = time.perf_counter()
            try:
                answers.append(await self._run(Checked(row.inputs, None, None)))
            except RunError:
                return None
            quickest = min(quickest, time.perf_counter() - began)
            if made_up and quickest == _SLOW_SECONDS:
                raise TimeoutError

        async def join(order: Sequence[int], extra: int = 0) -> None:
            order = order[: self._options.max_size]
            length = max(rows[index].extent.length for index in order) + extra
            await self._join([(rows[i], answers[i]) for i in order], length)

        largest = max(ROWS, min(int(_LARGE_BATCH_SECONDS / quickest), self._options.max_size))
        try:
            # The first row keeps its place while its neighbour changes.
            for order in [0, 1], [0, 2], [3, 2, 1]:
                await join(order)
            with suppress(OutOfMemoryError):
                await join([index % ROWS for index in range(largest)])
            padded = len({row.extent.length for row in rows}) > 1
            for extra in _PADDINGS if self._may_pad else ():
                with suppress(_Failed):
                    await join([1, 0], extra)
                    padded = True
                    break
        except OutOfMemoryError:
            return None
        if not await self._supervisor.offload(partial(_vary, answers, every=made_up)):
            return None
        return "padding" if padded else "joining"

    async def _join(self, rows: Sequence[tuple[_Row, Outputs]], length: int) -> None:
        parts = [(row.inputs, range(1), row.extent.length) for row, _ in rows]
        inputs = await self._supervisor.offload(partial(self.layout.join, parts, length))
        padded = any(row.extent.length < length for row, _ in rows)
        try:
            outputs = await self._run(Checked(inputs, None, None))
        except OutOfMemoryError:
            raise
        except RunError as error:
            raise _Failed(next(iter(rows[0][1])), f"failed ({error})", padded) from None
        misfit = self.layout.misfit(outputs, len(rows), length)
        if misfit and (self._may_pad or not misfit[2]):
            raise _Differs(*misfit)
        for at, (row, alone) in enumerate(rows):
            trimmed = row.extent.length if padded else None
            own = self.layout.cut(outputs, slice(at, at + 1), trimmed, len(rows))
            await self._compare(row, alone, own, length, None)

    async def _compare(
        self,
        row: _Row,
        alone: Outputs,
        joined: Mapping[str, Array],
        length: int,
        wanted: tuple[str, ...] | None,
    ) -> None:
        """Raise `_Differs` if they differ. It blames the padding if that alone makes them."""
        if not (found := await self._difference(alone, joined)):
            return
        _, count, own = row.extent
        if own == length:
            raise _Differs(*found)
        inputs = self.layout.join([(row.inputs, range(count), own)], length)
        with suppress(RunError):
            padded = await self._run(Checked(inputs, wanted, None))
            if not await self._difference(alone, self.layout.cut(padded, slice(count), own, count)):
                raise _Differs(*found)
        raise _Differs(*found, padding=True)

    async def _difference(
        self, alone: Outputs, joined: Mapping[str, Array]
    ) -> tuple[str, str] | None:
        compare = partial(difference, alone, joined, self._tolerance)
        small = sum(array.size for array in alone.values()) < 1 << 16
        return compare() if small else await self._supervisor.offload(compare)


class _Failed(_Differs):
    """A batch failed, though each of its rows runs alone."""


def _vary(answers: Sequence[Outputs], every: bool) -> bool:
    """Whether the rows' answers differ. If they do not, no neighbour's could be seen in them."""
    varied = [
        any(not np.array_equal(first, other[name]) for other in answers[1:])
        for name, first in answers[0].items()
        if first.size
    ]
    return all(varied) if every else any(varied)
