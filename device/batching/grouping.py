"""Which waiting requests go into the next batch."""

import bisect
import math
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Generic, TypeVar

TOKEN_BUDGET = 384
"""Padded tokens that a batch may always have. By then a CPU has gained what it can."""
BUDGET_SECONDS = 0.01
"""A batch may have more, if the model has lately got through that many in this time."""
RUN_COST = 1 / 24
"""The padding that is worth saving one run, as a share of the token budget."""
SPREAD_SECONDS = 0.001
SPREAD_TOKENS = 32
"""Work is spread over idle slots, but not in batches smaller than either of these."""
CROWD = 8
"""With this many entries left behind, keeping slots busy gains more than a larger batch would."""
_MAX_SKIPPED = 8
_NEIGHBOURS = 12
"""How many distinct lengths on each side of the oldest entry's are considered."""


@dataclass(eq=False, slots=True)
class Entry:
    """A request, as the policy sees it. Its tokens are its rows times its length."""

    key: Hashable
    """Equal for entries that may share a batch. None for one that runs whole, and alone."""
    rows: int
    length: int
    taken: int = 0
    """How many of its rows have gone into batches."""


E = TypeVar("E", bound=Entry)


@dataclass(slots=True)
class _Group(Generic[E]):
    """Entries with one key, by length and then by age."""

    key: Hashable
    lengths: list[int] = field(default_factory=list)
    entries: dict[int, OrderedDict[E, None]] = field(default_factory=dict)
    rows: dict[int, int] = field(default_factory=dict)
    """How many wait at each length."""

    def band(self, length: int, run_cost: float, budget: float, max_size: int) -> list[int]:
        """The lengths that should run with this one.

        They are its part of the cheapest way to cut its neighbours into runs and padding.
        """
        at = bisect.bisect_left(self.lengths, length)
        lengths = self.lengths[max(at - _NEIGHBOURS, 0) : at + _NEIGHBOURS + 1]
        counts = [self.rows[each] for each in lengths]
        costs, starts = [0.0], []  # Of the best cut of each prefix, and of its last part.
        for end, longest in enumerate(lengths):
            size = int(max(1, min(max_size, budget / max(longest, 1))))
            rows = padding = 0
            least, best = math.inf, end
            for start in range(end, -1, -1):
                added = (longest - lengths[start]) * counts[start]
                if added > run_cost or longest > 2 * lengths[start] + 16:
                    break
                rows, padding = rows + counts[start], padding + added
                if (cost := costs[start] + padding + run_cost * -(-rows // size)) < least:
                    least, best = cost, start
            costs.append(least)
            starts.append(best)
        end = len(lengths) - 1
        while lengths[starts[end]] > length:
            end = starts[end] - 1
        return lengths[starts[end] : end + 1]

    def outwards(self, length: int, band: list[int]) -> Iterator[E]:
        """The entries of this length, then the shorter ones, then the longer: nearest first."""
        at = band.index(length)
        return chain.from_iterable(map(self.entries.__getitem__, band[at::-1] + band[at + 1 :]))


class Backlog(Generic[E]):
    """Each batch starts from the oldest entry, so none starves. No call walks the whole queue."""

    def __init__(self, max_size: int, padded: bool) -> None:
        self._max_size = max_size
        self._padded = padded
        self._by_age: OrderedDict[E, _Group[E]] = OrderedDict()
        self._groups: dict[Hashable, _Group[E]] = {}
        self._tokens = 0
        self._speed = 0.0
        """Tokens a second, in the best of the recent runs."""

    def __len__(self) -> int:
        return len(self._by_age)

    def add(self, entry: E) -> None:
        if (group := self._groups.get(entry.key)) is None:
            group = self._groups[entry.key] = _Group(entry.key)
        entry.key = group.key  # It may hold the bytes of a shared input: keep one copy.
        length, rows = entry.length, entry.rows - entry.taken
        if length not in group.entries:
            bisect.insort(group.lengths, length)
            group.entries[length], group.rows[length] = OrderedDict(), 0
        group.entries[length][entry] = None
        group.rows[length] += rows
        self._by_age[entry] = group
        self._tokens += rows * length

    def discard(self, entry: E) -> None:
        if (group := self._by_age.pop(entry, None)) is None:
            return
        length, rows = entry.length, entry.rows - entry.taken
        self._tokens -= rows * length
        group.rows[length] -= rows
        del group.entries[length][entry]
        if not group.entries[length]:
            del group.entries[length], group.rows[length]
            del group.lengths[bisect.bisect_left(group.lengths, length)]
            if not group.lengths:
                del self._groups[group.key]

    def take(self, idle_slots: int, full_only: bool = False) -> dict[E, range]:
        """The rows of the next batch, or none if it is better left to grow.

        One that is not full is taken for an idle slot, or ahead of one if many others wait too.
        """
        batch, full = self._plan(idle_slots)
        crowded = len(self) - len(batch) >= CROWD
        if not full and (full_only or not (idle_slots or crowded)):
            return {}
        for entry, rows in batch.items():
            self.discard(entry)
            entry.taken = rows.stop
            if entry.taken < entry.rows:
                self.add(entry)  # The rest goes to the back, so that short requests get a turn.
        return batch

    def observe(self, tokens: int, seconds: float) -> None:
        """Learn from a run that has ended."""
        self._speed = max(tokens / max(seconds, 1e-6), 0.9 * self._speed)

    def _plan(self, idle_slots: int) -> tuple[dict[E, range], bool]:
        """The oldest entry with those that suit it, and whether they fill a batch."""
        first, group = next(iter(self._by_age.items()))
        if first.key is None:
            return {first: range(first.rows)}, True
        most = max(TOKEN_BUDGET, self._speed * BUDGET_SECONDS) if self._padded else math.inf
        budget, max_size = min(most, self._share(idle_slots)), self._max_size
        band = group.lengths
        if len(band) > 1:
            band = group.band(first.length, most * RUN_COST, budget, max_size)
        batch: dict[E, range] = {}
        rows = length = skipped = 0
        for entry in group.outwards(first.length, band):
            more, longest = min(entry.rows - entry.taken, max_size), max(length, entry.length)
            if not rows or (rows + more <= max_size and (rows + more) * longest <= budget):
                batch[entry] = range(entry.taken, entry.taken + more)
                rows, length = rows + more, longest
            else:
                skipped += 1
            if skipped == _MAX_SKIPPED or rows == max_size or (rows + 1) * length > budget:
                return batch, True
        return batch, skipped > 0

    def _share(self, idle_slots: int) -> float:
        """The most tokens that leave work for the other idle slots."""
        if idle_slots < 2 or not self._speed:
            return math.inf
        least = max(self._speed * SPREAD_SECONDS, SPREAD_TOKENS if self._padded else 1)
        return max(least, math.ceil(self._tokens / idle_slots))
