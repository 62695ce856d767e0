"""What the proof knows of one value of a graph."""

import math
from collections.abc import Hashable, Iterable
from typing import Any, TypeAlias

import msgspec
import numpy as np
from msgspec.structs import replace
from onnx import TensorProto, numpy_helper

from opstage.loader.graph.wire import DATA_FIELDS
from opstage.loader.proof.dims import (
    ROWS,
    Dim,
    Poly,
    Shape,
    derived,
    divide,
    is_whole,
    low,
    marks_of,
    per_row,
)
from opstage.loader.proof.marks import CLEAN, Marks, join

Item: TypeAlias = Dim | float

MAX_ITEMS = 64
"""The most elements of a tensor that are followed one by one."""
_MAX_INDICES = 4096
"""The most elements of a constant that are read to find their range."""

INDICES = {TensorProto.INT64, TensorProto.INT32}
WHOLE = {*INDICES, TensorProto.BOOL}
WIDE_FLOATS = {TensorProto.FLOAT, TensorProto.DOUBLE}
FLOATS = {n for name, n in TensorProto.DataType.items() if "FLOAT" in name} | WIDE_FLOATS
NARROW_FLOATS = FLOATS - WIDE_FLOATS


class Fact(msgspec.Struct, frozen=True):
    """Unless its marks are faulty, a value is in one of two states.

    With no `axis`, it is the same whichever requests are joined. With one, that axis has
    `outer * ROWS * inner` elements in that order, and no other axis varies. The elements that
    belong to a row are those that the row would have alone, plus `stride` times the row's number.
    """

    dtype: int = TensorProto.UNDEFINED
    shape: Shape | None = None
    marks: Marks = CLEAN
    axis: int | None = None
    outer: Dim | None = 1
    """None if the elements are equal all along the axis, so that any order describes it."""
    stride: Dim = 0
    bounds: tuple[Dim, Dim] | None = None
    """The least and greatest of its integers, leaving out the stride."""
    items: tuple[Item, ...] | None = None
    """The elements of a small tensor with no rows, such as a shape that the graph computes."""
    columns: tuple["Fact", ...] | None = None
    """The coordinates that were joined on the last axis to make it, if one has a stride."""
    parts: tuple["Fact", ...] | None = None
    """The tensors of a sequence value."""
    counted: bool = True
    """If not, the sequence value has any number of tensors, and its one part describes them all."""
    hidden: Marks = CLEAN
    """The marks of a shape whose rank is not known."""

    @property
    def varies(self) -> bool:
        """Whether it may change with the requests that are joined."""
        parts = self.parts or ()
        return self.axis is not None or self.marks.varies or any(part.varies for part in parts)

    @property
    def row_axes(self) -> list[int]:
        """The axis that has the rows or, once the proof has lost it, those that seem to."""
        if self.axis is not None:
            return [self.axis]
        if not self.marks.faulty:
            return []
        return [axis for axis, dim in enumerate(self.shape or ()) if per_row(dim) is not None]

    @property
    def inner(self) -> Dim | None:
        if self.axis is None or self.shape is None:
            return None
        return divide(self.shape[self.axis], ROWS * (self.outer or 1))

    @property
    def is_uniform(self) -> bool:
        """Whether it has rows that are all the same."""
        return self.axis is not None and not self.marks.varies and self.stride == 0

    @property
    def shape_marks(self) -> Marks:
        return self.hidden if self.shape is None else join(map(marks_of, self.shape))

    @property
    def array(self) -> np.ndarray[Any, Any]:
        assert self.items is not None and self.shape is not None
        sizes = [size for size in self.shape if isinstance(size, int)]
        return np.array(self.items, object).reshape(sizes)

    @property
    def scalar(self) -> Item | None:
        """The value that all its elements have, if that is known."""
        return self.items[0] if self.items and len(set(self.items)) == 1 else None

    def marked(self, marks: Marks) -> "Fact":
        joined = self.marks | marks
        return self if joined == self.marks else replace(self, marks=joined, items=None)


ABSENT = Fact(shape=())
"""An optional input that is left out."""


def known(dtype: int, elements: Any) -> Fact:
    """A small tensor with these elements."""
    array = np.asarray(elements, object)
    items = tuple(
        int(item) if not isinstance(item, Poly) and abs(item) < 2**64 and item % 1 == 0 else item
        for item in array.flat
    )
    marks = join(map(marks_of, items))
    if len(items) > MAX_ITEMS:
        return Fact(dtype, array.shape, marks, bounds=_bounds(items))
    return Fact(dtype, array.shape, marks, bounds=_bounds(items), items=items)


def _bounds(items: tuple[Item, ...]) -> tuple[Dim, Dim] | None:
    numbers = [item for item in items if isinstance(item, int)]
    if numbers and len(numbers) == len(items):
        return min(numbers), max(numbers)
    if len(set(items)) == 1 and isinstance(only := items[0], Poly) and not only.marks.varies:
        return only, only
    return None


def constant(tensor: TensorProto) -> Fact:
    dtype, shape = tensor.data_type, tuple(tensor.dims)
    size = math.prod(shape)
    stored = size <= _MAX_INDICES and (
        not size or any(len(getattr(tensor, field)) for field in DATA_FIELDS)
    )
    if stored and size <= MAX_ITEMS and dtype in WHOLE | WIDE_FLOATS:
        return known(dtype, numpy_helper.to_array(tensor))
    if stored and dtype in INDICES:
        array = numpy_helper.to_array(tensor)
        return Fact(dtype, shape, bounds=(int(array.min()), int(array.max())))
    return Fact(dtype, shape)


def sequence(parts: Iterable[Fact], counted: bool = True) -> Fact:
    parts = tuple(parts)
    marks, hidden = join(p.marks for p in parts), join(p.shape_marks for p in parts)
    return Fact(marks=marks, parts=parts, counted=counted, hidden=hidden)


def merge(one: Fact, other: Fact, key: Hashable, choice: Marks = CLEAN) -> Fact | None:
    """What holds for both, if they are laid out alike. `choice` marks what picks between them.

    Numbers in which they differ become unknowns that are named after `key`.
    """

    # In a loop over the rows, only the doubt on a carried value tells that its size may vary too.
    chosen = choice | Marks(doubt=one.marks.doubt)

    def either(place: Hashable, a: Any, b: Any) -> Any:
        if a == b:
            return a
        if (shares := (per_row(a), per_row(b))) and None not in shares:
            return ROWS * either(place, *shares)
        least = 0 if min(low(a), low(b)) >= 0 else -math.inf
        marks, whole = marks_of(a) | marks_of(b) | chosen, is_whole(a) and is_whole(b)
        return derived("either", key, place, low=least, whole=whole, marks=marks)

    if one.parts is not None and other.parts is not None:
        return _merge_sequences(one, other, key, choice)
    marks = one.marks | other.marks | choice
    if one.shape is None or other.shape is None or len(one.shape) != len(other.shape):
        return None
    shape = tuple(map(either, range(len(one.shape)), one.shape, other.shape))
    if one.items is not None and other.items is not None and one.shape == other.shape:
        places = (("item", index) for index in range(len(one.items)))
        items = np.array(list(map(either, places, one.items, other.items)), object)
        return known(one.dtype, items.reshape(one.array.shape))
    if marks.faulty:
        return Fact(one.dtype, shape, marks)
    outers = {one.outer, other.outer} - {None}
    if one.axis != other.axis or one.stride != other.stride or len(outers) > 1:
        return None
    bounds = one.bounds if one.bounds == other.bounds else None
    return Fact(one.dtype, shape, marks, one.axis, next(iter(outers), None), one.stride, bounds)


def _merge_sequences(one: Fact, other: Fact, key: Hashable, choice: Marks) -> Fact | None:
    ours, theirs = one.parts or (), other.parts or ()
    if one.counted and other.counted and len(ours) == len(theirs):
        pairs = enumerate(zip(ours, theirs, strict=True))
        merged = [merge(a, b, (key, index), choice) for index, (a, b) in pairs]
        return None if None in merged else sequence(filter(None, merged))
    part = None if choice.varies else merge_all((*ours, *theirs), key)
    return part and sequence([part], counted=False)


def merge_all(facts: Iterable[Fact], key: Hashable) -> Fact | None:
    rest = iter(facts)
    merged = next(rest, None)
    for fact in rest:
        merged = merged and merge(merged, fact, key)
    return merged
