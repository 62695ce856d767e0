"""Sequence values, which exporters use for `split`, `unbind` and lists that a loop fills."""

from msgspec.structs import replace
from onnx import TensorProto

from opstage.loader.proof.dims import Dim, marks_of, minimum, unknown
from opstage.loader.proof.facts import Fact, known, merge_all, sequence
from opstage.loader.proof.marks import Marks, Source
from opstage.loader.proof.rules.reshaping import unsqueeze
from opstage.loader.proof.rules.slicing import concat, split
from opstage.loader.proof.rules.table import rule
from opstage.loader.proof.step import Step, Unproved, position, straight, with_dim

_MAX_PARTS = 256


def _parts(step: Step) -> tuple[Fact, ...]:
    parts = step[0].parts
    if parts is None or step[0].marks != sequence(parts).marks:
        raise Unproved
    return parts


def _any_part(parts: tuple[Fact, ...]) -> Fact:
    """One of these, with new unknowns for whatever may differ between them."""
    part = merge_all(parts, object())
    if part is None:
        raise Unproved
    return replace(part, items=None)


@rule("SequenceEmpty SequenceConstruct")
def _construct(step: Step) -> Fact:
    return sequence(step.inputs)


@rule("SplitToSequence")
def _split(step: Step) -> Fact:
    fact, shape = step[0], step.shape()
    axis = step.axis(0, len(shape))
    size = shape[axis]
    if step.has(1) and step.shape(1):
        return sequence(map(step.settle, split(step, axis, step.sizes(1))))
    if axis in fact.row_axes:  # Each part is now one row's, so reducing it whole mixes nothing.
        marks = step.lost().marks
        return Fact(marks=marks._replace(source=min(marks.source, Source.ROW)))
    each: Dim = step.sizes(1)[0] if step.has(1) else 1
    if marks_of(each).varies or marks_of(size).varies:
        raise Unproved
    if not step.has(1) and not step.attribute("keepdims", 1):
        route = [to and to - (to > axis) for to in straight(len(shape), [axis])]
        part = step.carry(with_dim(shape, axis), {0: route})
    elif isinstance(size, int) and isinstance(each, int) and 0 < size <= each * _MAX_PARTS:
        sizes = [minimum(each, size - start) for start in range(0, size, each)]
        return sequence(map(step.settle, split(step, axis, sizes)))
    else:
        length = 1 if each == 1 else unknown(low=0)
        part = step.carry(with_dim(shape, axis, length), {0: straight(len(shape), [axis])})
    if isinstance(size, int) and each == 1 and size <= _MAX_PARTS:
        return sequence([part] * size)
    return sequence([part], counted=False)


@rule("SequenceAt")
def _at(step: Step) -> Fact:
    parts, place = _parts(step), step[1].scalar
    if step[0].counted and isinstance(place, int):
        return parts[place]
    if step[1].varies:
        raise Unproved
    part = _any_part(parts)
    if not step[0].counted and part.shape is not None:  # Two parts need not have the same sizes.
        sizes = (
            d if isinstance(d, int) or d.marks.counts else unknown(d.marks, 0) for d in part.shape
        )
        part = replace(part, shape=tuple(sizes))
    return part.marked(step[1].marks)


@rule("SequenceInsert")
def _insert(step: Step) -> Fact:
    parts = _parts(step)
    if step[0].counted and not step.has(2) and len(parts) < _MAX_PARTS:
        return sequence([*parts, step[1]])
    if step[2].varies:
        raise Unproved
    return sequence([_any_part((*parts, step[1]))], counted=False)


@rule("SequenceLength")
def _length(step: Step) -> Fact:
    parts = _parts(step)
    count = len(parts) if step[0].counted else unknown(Marks(doubt=step[0].marks.doubt), low=0)
    return known(TensorProto.INT64, count)


@rule("ConcatFromSequence")
def _concat(step: Step) -> Fact:
    parts, axis = _parts(step), step.attribute("axis")
    if step.attribute("new_axis"):
        parts = tuple(unsqueeze(step, part, [axis]) for part in parts)
    if step[0].counted:
        return concat(step, parts, axis)
    alone = Step(step.node, parts, step.opset)
    shape = alone.shape()
    axis = position(axis, len(shape))
    if axis in parts[0].row_axes or marks_of(shape[axis]).varies:
        raise Unproved
    length = unknown(Marks(doubt=step[0].marks.doubt), low=0)
    return alone.carry(with_dim(shape, axis, length), {0: straight(len(shape), [axis])})
