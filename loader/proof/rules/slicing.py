"""Ops that cut, join and pad along an axis."""

import itertools
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from opstage.loader.proof.dims import (
    ROWS,
    Dim,
    Poly,
    as_size,
    at_most,
    ceil_divide,
    derived,
    divide,
    low,
    marks_of,
    maximum,
    minimum,
    total,
)
from opstage.loader.proof.facts import INDICES, Fact, known
from opstage.loader.proof.marks import CLEAN, Marks, join
from opstage.loader.proof.rules.indexing import CURRENT_ROW, one_row
from opstage.loader.proof.rules.table import rule
from opstage.loader.proof.step import Step, WrongRank, position, straight, with_dim

_END = 10**9
"""Exporters write "to the end" as some number at least this large."""


@rule("Slice")
def _slice(step: Step) -> Fact:
    fact, rank = step[0], len(step.shape())
    starts, ends = step.sizes(1, "starts"), step.sizes(2, "ends")
    axes = step.integers(3, "axes") or range(len(starts))
    strides = step.sizes(4) or [1] * len(starts)
    for axis, *bounds in zip(axes, starts, ends, strides, strict=True):
        fact = cut(step, fact, position(axis, rank), *bounds)
    return fact


def cut(step: Step, fact: Fact, axis: int, start: Dim, end: Dim, by: Dim = 1) -> Fact:
    """`fact[start:end:by]` along one axis."""
    step = Step(step.node, [fact], step.opset)
    shape = step.shape()
    size = shape[axis]
    if by == 1 and (start == 0 or at_most(start, -_END)) and (end == size or at_most(_END, end)):
        return fact
    length = _length(size, start, end, by)
    if fact.items is not None and (picks := _picks(size, start, end, by)) is not None:
        return known(fact.dtype, fact.array.take(np.array(picks, int), axis))
    marks = join(map(marks_of, (start, end, by)))
    if axis in fact.row_axes:
        if by == 1 and (made := _cut_rows(step, axis, start, end)):
            return made
        if marks.doubt and not marks.from_rows:
            return one_row(fact, with_dim(shape, axis, length)).marked(marks._replace(counts=False))
    made = step.move(with_dim(shape, axis, length), {0: straight(len(shape), [axis])})
    # Where it ends shows in the length.
    return made.marked(_placed(step, marks_of(start) | marks_of(by)))


def _placed(step: Step, marks: Marks) -> Marks:
    """The marks of elements whose place was decided by a number with these marks."""
    return marks._replace(counts=False) | (step.doubts() if marks.varies else CLEAN)


def _picks(*dims: Dim) -> range | None:
    """The indices that are taken, if the size and the bounds are constants."""
    numbers = [dim for dim in dims if isinstance(dim, int)]
    if len(numbers) < len(dims):
        return None
    size, start, end, by = numbers
    start, end = (bound + size if bound < 0 else bound for bound in (start, end))
    if by > 0:
        return range(min(max(start, 0), size), min(max(end, 0), size), by)
    return range(min(max(start, 0), size - 1), min(max(end, -1), size - 1), by)


def _length(size: Dim, start: Dim, end: Dim, by: Dim) -> Dim:
    if (picks := _picks(size, start, end, by)) is not None:
        return len(picks)
    if by == -1 and (start == -1 or at_most(_END, start)) and at_most(end, -_END):
        return size
    first, last = _place(start, size), _place(end, size)
    if low(by) <= 0 or first is None or last is None:
        return derived("Slice", size, start, end, by, low=0)
    length = maximum(last - first, 0)
    if isinstance(length, Poly) and low(last - first) < 0:
        # Name the most that it can be, which is the size that it will be broadcast with.
        if low(start) >= 0 and 0 <= low(end) < _END and low(end - start) >= 0:
            length = minimum(end - start, length)
        elif at_most(start, -1) and last == size:
            length = minimum(-start, size)
    return ceil_divide(length, by)


def _place(bound: Dim, size: Dim) -> Dim | None:
    if low(bound) >= 0:
        return size if low(bound) >= _END else minimum(bound, size)
    if at_most(bound, -1):
        return 0 if at_most(bound, -_END) else maximum(size + bound, 0)
    return None


def _cut_rows(step: Step, axis: int, start: Dim, end: Dim) -> Fact | None:
    """The cuts of the batch axis that keep rows apart."""
    fact, shape = step[0], step.shape()
    inner = fact.inner
    if inner is None:
        return None
    if start == CURRENT_ROW and end == start + 1 and shape[axis] == ROWS and fact.stride == 0:
        return one_row(fact, with_dim(shape, axis, 1))
    in_first = low(start) >= 0 and at_most(start, end) and at_most(end, inner)
    if fact.is_uniform and in_first and not (marks_of(start) | marks_of(end)).varies:
        return Fact(fact.dtype, with_dim(shape, axis, end - start), fact.marks)
    # Whole batches, from several that were joined end to end.
    first, last = (_place(bound, shape[axis]) for bound in (start, end))
    if first is None or last is None or not at_most(first, last) or first == last:
        return None
    block = ROWS if fact.outer is None else ROWS * inner
    skipped, outer = divide(first, block), divide(last - first, block)
    if skipped is None or outer is None or (marks_of(skipped) | marks_of(outer)).varies:
        return None
    shape = with_dim(shape, axis, last - first)
    return replace(fact, shape=shape, outer=fact.outer and outer, columns=None)


@rule("Split")
def _split(step: Step) -> list[Fact]:
    shape = step.shape()
    axis, count = step.axis(0, len(shape)), len(step.node.output)
    part = ceil_divide(shape[axis], count)
    sizes = step.sizes(1, "split") or [*[part] * (count - 1), shape[axis] - part * (count - 1)]
    return split(step, axis, sizes)


def split(step: Step, axis: int, sizes: Sequence[Dim]) -> list[Fact]:
    fact, shape = step[0], step.shape()
    sizes = [as_size(size) for size in sizes]
    edges = [total(sizes[:count]) for count in range(len(sizes) + 1)]
    parts = []
    for size, (start, end) in zip(sizes, itertools.pairwise(edges), strict=True):
        part = cut(step, fact, axis, start, end)
        exact = part.items is not None or axis in fact.row_axes
        parts.append(part if exact else replace(part, shape=with_dim(shape, axis, size)))
    return parts


@rule("Concat")
def _concat(step: Step) -> Fact:
    return concat(step, step.inputs, step.attribute("axis", 1))


@rule(ms="QLinearConcat")
def _quantized_concat(step: Step) -> Fact:
    made = concat(step, step.inputs[2::3], step.attribute("axis"))
    scales = step.without(*range(2, len(step.inputs), 3)).carry((), {})
    return made.marked(scales.marks)


def concat(step: Step, facts: Sequence[Fact], axis: int) -> Fact:
    step = Step(step.node, facts, step.opset)
    shapes = [step.shape(index) for index in range(len(facts))]
    rank, dtype = len(shapes[0]), facts[0].dtype
    if any(len(shape) != rank for shape in shapes):
        raise WrongRank
    axis = position(axis, rank)
    if all(fact.items is not None for fact in facts):
        return known(dtype, np.concatenate([fact.array for fact in facts], axis))
    # The other sizes are equal in a run that succeeds, so take the best known of each.
    common = tuple(min(dims, key=_vagueness) for dims in zip(*shapes, strict=True))
    shape = with_dim(common, axis, total(each[axis] for each in shapes))
    if any(axis in fact.row_axes for fact in facts):
        return _end_to_end(step, shape, axis)
    routes = dict.fromkeys(range(len(facts)), straight(rank, [axis]))
    strides = {fact.stride for fact in facts}
    if strides == {0} or dtype not in INDICES:
        return step.carry(shape, routes)
    plain = step.given({index: replace(fact, stride=0) for index, fact in enumerate(facts)})
    made = plain.carry(shape, routes)
    coordinates = axis == rank - 1 and all(each[axis] == 1 for each in shapes)
    columns = tuple(facts) if coordinates and not made.marks.faulty else None
    doubt = step.doubts("computes with each row's place in the batch")
    return Fact(dtype, shape, made.marks | doubt, columns=columns)


def _vagueness(dim: Dim) -> int:
    marks = marks_of(dim)
    return 3 if marks.faulty else 0 if marks.counts else 1 if isinstance(dim, int) else 2


def _end_to_end(step: Step, shape: tuple[Dim, ...], axis: int) -> Fact:
    """Several batches, one after another on the batch axis."""
    facts = step.inputs
    marks = join(fact.marks for fact in facts)._replace(counts=False)
    inners = {fact.inner for fact in facts}
    if len(inners) > 1 or None in inners or any(f.axis != axis or f.stride != 0 for f in facts):
        return Fact(facts[0].dtype, shape, marks | step.doubts())
    return Fact(facts[0].dtype, shape, marks, axis, total(fact.outer or 1 for fact in facts))


@rule("Pad", ms="Pad")
def _pad(step: Step) -> Fact:
    shape, pads = list(step.shape()), step.sizes(1, "pads")
    axes = [position(axis, len(shape)) for axis in step.integers(3)] or range(len(shape))
    padded = []
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if before != 0 or after != 0:
            shape[axis] = as_size(shape[axis] + before + after)
            padded.append(axis)
    marks = _placed(step, join(map(marks_of, pads)))
    unsure = [axis for axis in step[0].row_axes if axis in padded]
    if unsure and not all(isinstance(pad, int) for pad in pads[axes.index(unsure[0]) :: len(axes)]):
        return Fact(step[0].dtype, tuple(shape), step.lost(marks).marks)
    return step.without(1).carry(shape, {0: straight(len(shape), padded)}).marked(marks)


@rule("CenterCropPad")
def _center_crop(step: Step) -> Fact:
    shape = list(step.shape())
    axes = [position(axis, len(shape)) for axis in step.attribute("axes", range(len(shape)))]
    changed = []
    for axis, size in zip(axes, step.sizes(1), strict=True):
        if size != shape[axis]:
            shape[axis] = as_size(size)
            changed.append(axis)
    return step.without(1).carry(shape, {0: straight(len(shape), changed)})
