"""What a value, or the size of an axis, has been touched by on its way through a graph."""

from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple


class Source(IntEnum):
    """The most particular thing that a value was computed from."""

    FIXED = 0
    """Weights and the shapes of inputs."""
    SHARED = 1
    """The elements of a shared input."""
    ROW = 2
    """The elements of one row, in a loop that takes the rows in turn."""
    BATCH = 3
    """The elements of a batched input."""


class Marks(NamedTuple):
    """Each text is a clause for users that names the first node to cause it, or is empty."""

    source: Source = Source.FIXED
    counts: bool = False
    """It is arithmetic on the number of rows, which is harmless while it only makes shapes."""
    mixed: str = ""
    """A row's part of it is known to depend on the other rows."""
    doubt: str = ""
    """It is not known not to."""
    inexact: str = ""
    """It was rounded with a scale taken from the whole batch."""
    sized: str = ""
    """It follows from a size that the batch's data decided. This is only the node's name."""
    fails: bool = False
    """No run gets this far, since a node was given the wrong rank."""

    def __or__(self, other: "Marks") -> "Marks":
        if other is CLEAN or other == self:
            return self
        if self is CLEAN:
            return other
        return Marks(
            max(self.source, other.source),
            self.counts or other.counts,
            self.mixed or other.mixed,
            self.doubt or other.doubt,
            self.inexact or other.inexact,
            self.sized or other.sized,
            self.fails or other.fails,
        )

    @property
    def from_rows(self) -> bool:
        return self.source >= Source.ROW

    @property
    def faulty(self) -> bool:
        return bool(self.mixed or self.doubt)

    @property
    def varies(self) -> bool:
        """Whether it may change with the requests that are joined."""
        return self.from_rows or self.counts or self.faulty or bool(self.inexact)


CLEAN = Marks()


def join(marks: Iterable[Marks]) -> Marks:
    joined = CLEAN
    for each in marks:
        joined |= each
    return joined
