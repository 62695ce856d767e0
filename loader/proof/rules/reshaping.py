"""Ops that give the same elements another shape or order."""

from msgspec.structs import replace

from opstage.loader.proof.dims import (
    Dim,
    Shape,
    as_size,
    derived,
    divide,
    floor_divide,
    low,
    marks_of,
    per_row,
    product,
    unknown,
)
from opstage.loader.proof.facts import Fact, known
from opstage.loader.proof.rules.table import rule
from opstage.loader.proof.step import Step, Unproved, WrongRank, position


def regroup(step: Step, fact: Fact, shape: Shape) -> Fact:
    """The same elements in the same order, under another shape."""
    sizes = [dim for dim in shape if isinstance(dim, int)]
    if fact.items is not None and len(sizes) == len(shape):
        return known(fact.dtype, fact.array.reshape(sizes))
    if fact.shape is None:
        return Fact(fact.dtype, shape, step.lost().marks)
    made = replace(fact, shape=shape, items=None, columns=None)
    if fact.axis is None:
        return made
    for axis, dim in enumerate(shape):
        if per_row(dim) is not None and (outer := _outer(fact, shape, axis)) is not None:
            same = fact.outer is None and dim == fact.shape[fact.axis]
            same = same and product(shape[:axis]) == product(fact.shape[: fact.axis])
            return replace(made, axis=axis, outer=None if same else outer)
    return Fact(fact.dtype, shape, fact.marks | step.doubts())


def _outer(fact: Fact, shape: Shape, axis: int) -> Dim | None:
    """How many times the rows repeat along this axis of the new shape.

    The totals are equal in a run that succeeds, so it is enough for either side of them to match.
    """
    assert fact.shape is not None and fact.axis is not None
    share = per_row(shape[axis]) or 0
    ahead, new_ahead = product(fact.shape[: fact.axis]), product(shape[:axis])
    outer = fact.outer
    if outer is None:
        outer = divide(new_ahead, ahead) or 1
        if divide(per_row(fact.shape[fact.axis]) or 0, outer) is None:
            return None
    found = divide(ahead * outer, new_ahead)
    if found is not None and divide(share, found) is not None:
        return found
    if (inner := replace(fact, outer=outer).inner) is None:
        return None
    behind = inner * product(fact.shape[fact.axis + 1 :])
    new_inner = divide(behind, product(shape[axis + 1 :]))
    return None if new_inner is None else divide(share, new_inner)


@rule("Reshape")
def _reshape(step: Step) -> Fact:
    fact, target = step[0], step.sizes(1, "shape")
    for axis, dim in enumerate(target):
        if dim == 0 and not step.attribute("allowzero"):
            target[axis] = step.shape()[axis]
        elif dim != -1 and low(dim) < 0:
            # It may be -1. The size is then its own unknown, unless the batch could end up there.
            counted = any(per_row(each) is not None for each in target) or not fact.varies
            doubt = marks_of(dim) if counted else marks_of(dim) | step.doubts()
            target[axis] = derived("dim", dim, fact.shape, axis, low=0, marks=doubt)
    if -1 in target:
        axis = target.index(-1)
        rest = product(target[:axis] + target[axis + 1 :])
        if fact.shape is None:
            target[axis] = unknown(
                fact.hidden | step.lost().marks._replace(source=fact.hidden.source)
            )
        else:
            target[axis] = _left_over(product(fact.shape), rest)
    return regroup(step.without(1), fact, tuple(map(as_size, target)))


def _left_over(size: Dim, rest: Dim) -> Dim:
    shares = per_row(size), per_row(rest)
    if shares[0] is not None and shares[1] is not None:
        return floor_divide(shares[0], shares[1])
    return floor_divide(size, rest)


@rule("Flatten")
def _flatten(step: Step) -> Fact:
    shape, axis = step.shape(), step.attribute("axis", 1)
    return regroup(step, step[0], (product(shape[:axis]), product(shape[axis:])))


@rule("Squeeze")
def _squeeze(step: Step) -> Fact:
    fact, shape = step[0], step.shape()
    axes = {position(axis, len(shape)) for axis in step.integers(1, "axes")}
    if not axes:
        # With no axes, a lone row loses its batch axis.
        if any(not isinstance(dim, int) and low(dim) <= 1 for dim in shape):
            raise Unproved
        axes = {axis for axis, dim in enumerate(shape) if dim == 1}
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    rest = tuple(shape[axis] for axis in kept)
    if fact.axis in kept:
        return replace(fact, shape=rest, axis=kept.index(fact.axis), columns=None)
    return regroup(step, fact, rest)


@rule("Unsqueeze", ms="ExpandDims")
def _unsqueeze(step: Step) -> Fact:
    return unsqueeze(step, step[0], step.integers(1, "axes"))


def unsqueeze(step: Step, fact: Fact, axes: list[int]) -> Fact:
    if fact.shape is None:
        raise Unproved
    rank = len(fact.shape) + len(axes)
    shape = list(fact.shape)
    for axis in sorted(position(axis, rank) for axis in axes):
        shape.insert(axis, 1)
    return regroup(step, fact, tuple(shape))


@rule("Transpose")
def _transpose(step: Step) -> Fact:
    fact, shape = step[0], step.shape()
    order = step.attribute("perm") or list(reversed(range(len(shape))))
    if len(order) != len(shape):
        raise WrongRank
    if fact.items is not None:
        return known(fact.dtype, fact.array.transpose(order))
    route = [order.index(axis) for axis in range(len(shape))]
    return step.move([shape[axis] for axis in order], {0: route})
