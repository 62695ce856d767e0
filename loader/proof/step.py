"""One node and the facts of its inputs, with the means by which rules work out its outputs."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from msgspec.structs import replace
from onnx import NodeProto, helper

from opstage.loader.proof.dims import (
    Dim,
    Poly,
    Shape,
    derived,
    is_plain_count,
    marks_of,
    may_match,
    per_row,
    unknown,
)
from opstage.loader.proof.facts import ABSENT, MAX_ITEMS, WHOLE, Fact, Item, known
from opstage.loader.proof.marks import CLEAN, Marks, Source, join

Route: TypeAlias = Sequence[int | None]
"""For each axis of an input, the axis of the output whose elements follow it one for one.
None, or no entry, is for an axis along which the node combines or picks elements."""

ACROSS = "works across the batch axis"
COUNTS = "works across the batch axis, by computing with the number of rows"
NUMBERS = "works across the batch axis, by computing with each row's place in it"
LOSES = "lays out the batch in a way that cannot be followed"

_MAX_NAMED = 8
"""The most elements of a computed tensor that each become an unknown of their own."""


class Unproved(Exception):
    """A rule does not cover this use of its op."""


class WrongRank(Exception):
    """The node fails in every run that reaches it."""


class Step:
    def __init__(self, node: NodeProto, inputs: Sequence[Fact], opset: int) -> None:
        self.node, self.inputs, self.opset = node, inputs, opset
        self.op: str = node.op_type

    def __getitem__(self, index: int) -> Fact:
        return self.inputs[index] if index < len(self.inputs) else ABSENT

    def has(self, index: int) -> bool:
        return self[index] is not ABSENT

    def given(self, changes: Mapping[int, Fact]) -> "Step":
        """The same node with other inputs."""
        inputs = [changes.get(index, fact) for index, fact in enumerate(self.inputs)]
        return Step(self.node, inputs, self.opset)

    def without(self, *indices: int) -> "Step":
        """Leave out inputs that the rule has fully accounted for, such as a shape."""
        return self.given(dict.fromkeys(indices, ABSENT))

    @property
    def label(self) -> str:
        if self.node.name:
            return f"{self.op} node {self.node.name!r}"
        return f"the {self.op} node that makes {next(filter(None, self.node.output), '')!r}"

    def mixes(self, how: str = ACROSS) -> Marks:
        return Marks(mixed=f"{self.label} {how}")

    def doubts(self, why: str = LOSES) -> Marks:
        return Marks(doubt=f"{self.label} {why}")

    def attribute(self, name: str, default: Any = None) -> Any:
        for attribute in self.node.attribute:
            if attribute.name == name:
                value = helper.get_attribute_value(attribute)
                return value.decode(errors="replace") if isinstance(value, bytes) else value
        return default

    def shape(self, index: int = 0, rank: int | None = None) -> Shape:
        """An input's shape. `rank` is the only one that ONNX Runtime accepts there."""
        shape = self[index].shape
        if shape is None:
            raise Unproved
        if rank is not None and len(shape) != rank:
            raise WrongRank
        return shape

    def axis(self, default: int, rank: int) -> int:
        return position(self.attribute("axis", default), rank)

    def items(self, index: int, attribute: str = "") -> list[Item]:
        """The elements of a small input, or of the attribute that older opsets have for it."""
        if not self.has(index):
            value = self.attribute(attribute, [])
            return value if isinstance(value, list) else [value]
        fact = self[index]
        if fact.items is not None:
            return list(fact.items)
        size = _size(fact.shape)
        if size is None or size > MAX_ITEMS:
            raise Unproved
        marks = fact.marks if fact.axis is None else fact.marks | self.doubts()
        return [unknown(marks) for _ in range(size)]

    def sizes(self, index: int, attribute: str = "") -> list[Dim]:
        items = self.items(index, attribute)
        return [derived("size", item) if isinstance(item, float) else item for item in items]

    def integers(self, index: int, attribute: str = "") -> list[int]:
        items = self.items(index, attribute)
        numbers = [item for item in items if isinstance(item, int)]
        if len(numbers) < len(items):
            raise Unproved
        return numbers

    def some_size(self) -> Poly:
        """A size that follows from the node's attributes and the inputs' fixed axes."""
        return unknown(low=0)

    def data_size(self) -> Poly:
        """A size that follows from the inputs' elements."""
        marks = join(fact.marks for fact in self.inputs)
        if any(fact.axis is not None for fact in self.inputs):
            marks |= self.doubts("gives a size that depends on the batch")
        return unknown(marks, low=0)

    def carry(
        self, shape: Iterable[Dim], routes: Mapping[int, Route], dtype: int | None = None
    ) -> Fact:
        """An output of this shape, given where the axes of each input go.

        Every input counts, so one that has rows and no route for them mixes them.
        """
        shape = tuple(shape)
        marks = join(fact.marks for fact in self.inputs)
        found: set[int] = set()
        outers: set[Dim | None] = set()
        for index, fact in enumerate(self.inputs):
            route = routes.get(index, ())
            if fact.stride != 0:
                marks |= self.mixes(NUMBERS)
            if fact.marks.counts and not fact.marks.doubt:
                marks |= self.mixes(COUNTS)
            if fact.shape is None:
                if fact.varies or route:
                    marks |= self._unranked(fact)
                continue
            for axis in fact.row_axes:
                target = route[axis] if axis < len(route) else None
                if target is None:
                    sure = fact.marks.source == Source.BATCH
                    marks |= self.mixes() if sure else self.doubts(ACROSS)
                    continue
                found.add(target)
                outers.add(fact.outer)
                if not may_match(shape[target], fact.shape[axis]):
                    marks |= self.doubts()
        if len(found) > 1:
            marks |= self.doubts("pairs each row with every other")
        outers.discard(None)
        if len(outers) > 1:
            marks |= self.doubts()
        if any(self[i].axis is None and found.intersection(r) for i, r in routes.items()):
            marks |= self.doubts("matches the batch axis with one that does not grow with it")
        if marks.counts:
            marks = marks._replace(counts=False)
        dtype = self[0].dtype if dtype is None else dtype
        if marks.faulty or not found:
            return Fact(dtype, shape, marks)
        return Fact(dtype, shape, marks, found.pop(), next(iter(outers), None))

    def _unranked(self, fact: Fact) -> Marks:
        varies = any(each.varies for each in self.inputs)
        return self.doubts("takes a value whose rank is not known") if varies else CLEAN

    def move(self, shape: Iterable[Dim], routes: Mapping[int, Route]) -> Fact:
        """As `carry`, for an output whose elements are copies of the first input's."""
        first = self[0]
        step = self if first.stride == 0 else self.given({0: replace(first, stride=0)})
        made = step.carry(shape, routes)
        if made.marks.faulty:
            return made
        if first.stride != 0 and made.axis is None:
            return made.marked(self.doubts())
        return replace(made, stride=first.stride, bounds=first.bounds)

    def lost(self, marks: Marks = CLEAN) -> Fact:
        """An output of which nothing is known but what went into it."""
        marks = join([*(fact.marks for fact in self.inputs), marks])
        if any(fact.varies for fact in self.inputs):
            ranked = all(f.shape is not None or f.parts is not None for f in self.inputs)
            what = "is not known to keep rows apart" if ranked else "takes a value of unknown rank"
            marks |= self.doubts(what)
        hidden = join(fact.shape_marks for fact in self.inputs)
        return Fact(marks=marks._replace(counts=False), hidden=hidden)

    def settle(self, fact: Fact) -> Fact:
        """Hold a rule's result to what `Fact` promises, so that an oversight ends in doubt."""
        if fact.items is not None or fact.shape is None:
            return fact
        shape = list(fact.shape)
        if fact.marks.sized:  # If its elements become a size again, that is another node's doing.
            fact = replace(fact, marks=fact.marks._replace(sized=""))
        marks = fact.marks
        for axis, dim in enumerate(shape):
            of_dim = marks_of(dim)
            if axis == fact.axis and per_row(dim) is not None:
                continue
            if of_dim.from_rows:
                cause = self.doubts("gives a size that depends on the batch's data")
                if not of_dim.sized:
                    sized = cause._replace(sized=self.label)
                    shape[axis] = derived("size", dim, low=0, marks=sized)
                marks |= of_dim._replace(counts=False, sized="") | cause
            elif of_dim.varies or axis == fact.axis:
                marks |= Marks(doubt=of_dim.doubt) | self.doubts()
                if not is_plain_count(dim) and not of_dim.doubt:
                    shape[axis] = derived("size", dim, low=0, marks=self.doubts())
        if marks.faulty:
            fact = Fact(fact.dtype, tuple(shape), marks, columns=fact.columns)
        size = _size(fact.shape)
        if size is None or size > _MAX_NAMED or fact.columns:
            return fact
        least = fact.bounds[0] if fact.bounds and isinstance(fact.bounds[0], int) else -math.inf
        items = [unknown(marks, least, fact.dtype in WHOLE) for _ in range(size)]
        named = known(fact.dtype, np.array(items, object).reshape(_sizes(shape)))
        return replace(named, marks=marks, bounds=fact.bounds or named.bounds)


def _sizes(shape: Iterable[Dim]) -> list[int]:
    return [dim for dim in shape if isinstance(dim, int)]


def _size(shape: Shape | None) -> int | None:
    if shape is None or len(sizes := _sizes(shape)) < len(shape):
        return None
    return math.prod(sizes)


def position(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Unproved
    return axis % rank


def straight(rank: int, but: Iterable[int] = ()) -> Route:
    """Each axis stays where it is, and the node works along those in `but`."""
    skipped = set(but)
    return [None if axis in skipped else axis for axis in range(rank)]


def aligned(shape: Shape, rank: int) -> Route:
    """The route of an input that is broadcast to this rank."""
    return [None if dim == 1 else axis for axis, dim in enumerate(shape, rank - len(shape))]


def with_dim(shape: Shape, axis: int, *dims: Dim) -> Shape:
    return (*shape[:axis], *dims, *shape[axis + 1 :])
