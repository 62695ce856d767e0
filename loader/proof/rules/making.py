"""Ops that make a tensor from attributes or from a shape."""

import numpy as np
from msgspec.structs import replace
from onnx import TensorProto

from opstage.loader.proof.dims import (
    Dim,
    Shape,
    as_size,
    broadcast,
    ceil_divide,
    derived,
    low,
    marks_of,
    maximum,
    per_row,
    product,
    unknown,
)
from opstage.loader.proof.facts import INDICES, MAX_ITEMS, Fact, constant, known
from opstage.loader.proof.marks import join
from opstage.loader.proof.rules.table import rule
from opstage.loader.proof.step import Route, Step, Unproved, aligned, straight


@rule("Constant")
def _constant(step: Step) -> Fact:
    name = step.node.attribute[0].name
    value = step.attribute(name)
    if name == "value":
        return constant(value)
    if name == "sparse_value":
        return Fact(value.values.data_type, tuple(value.dims))
    if name.startswith("value_string"):
        return Fact(TensorProto.STRING, (len(value),) if isinstance(value, list) else ())
    return known(TensorProto.INT64 if name.startswith("value_int") else TensorProto.FLOAT, value)


@rule("Shape Size")
def _shape(step: Step) -> Fact:
    fact = step[0]
    if fact.shape is None:
        marks = fact.hidden._replace(counts=False, fails=fact.marks.fails)
        if fact.varies:
            marks |= step.lost().marks._replace(source=marks.source, mixed="", inexact="")
        return Fact(TensorProto.INT64, () if step.op == "Size" else (unknown(low=0),), marks)
    if step.op == "Size":
        return known(TensorProto.INT64, product(fact.shape))
    return known(TensorProto.INT64, fact.shape[step.attribute("start") : step.attribute("end")])


def _is_small(shape: Shape) -> bool:
    size = product(shape)
    return all(isinstance(dim, int) for dim in shape) and low(size) <= MAX_ITEMS


def _spread(step: Step, shape: Shape, route: Route) -> Fact:
    """Copies of the first input. If they bring in the batch axis, all rows are the same."""
    fact = step[0]
    if fact.items is not None and _is_small(shape):
        return known(fact.dtype, np.broadcast_to(fact.array, [int(low(dim)) for dim in shape]))
    made = step.move(shape, {0: route})
    new = [axis for axis, dim in enumerate(shape) if per_row(dim) is not None and axis not in route]
    return replace(made, axis=new[0], outer=None) if new and made.axis is None else made


@rule("ConstantOfShape")
def _constant_of_shape(step: Step) -> Fact:
    value = step.attribute("value")
    fill = known(TensorProto.FLOAT, 0) if value is None else constant(value)
    shape = tuple(map(as_size, step.sizes(0)))
    return _spread(step.given({0: replace(fill, shape=())}), shape, ())


@rule("Expand")
def _expand(step: Step) -> Fact:
    shape = broadcast(step.shape(), tuple(map(as_size, step.sizes(1))))
    return _spread(step.without(1), shape, aligned(step.shape(), len(shape)))


@rule("Tile")
def _tile(step: Step) -> Fact:
    fact, before = step[0], step.shape()
    repeats = [as_size(each) for each in step.sizes(1)]
    shape = tuple(dim * times for dim, times in zip(before, repeats, strict=True))
    if fact.items is not None and _is_small(shape) and _is_small(tuple(repeats)):
        return known(fact.dtype, np.tile(fact.array, [int(low(times)) for times in repeats]))
    made = replace(step.without(1).move(before, {0: straight(len(before))}), shape=shape)
    if made.axis is not None:
        times = repeats[made.axis]
        return made if made.outer is None else replace(made, outer=made.outer * times)
    for axis, times in enumerate(repeats):
        if per_row(times) is not None:
            return replace(made, axis=axis, outer=None if before[axis] == 1 else 1)
    return made


@rule("Range", ms="Range")
def _range(step: Step) -> Fact:
    dtype = step[0].dtype
    items = [step.items(index)[0] if step.has(index) else 1 for index in range(3)]
    marks = join(map(marks_of, items))
    whole = [item for item in items if not isinstance(item, float)]
    if len(whole) < 3 or low(whole[2]) <= 0:
        if all(isinstance(item, int) for item in items) and items[2]:
            count = len(range(*(int(low(item)) for item in items)))
            return step.carry([count], {})
        return step.carry([derived("Range", *items, low=0)], {})
    start, limit, delta = whole
    size: Dim = maximum(ceil_divide(limit - start, delta), 0)
    if isinstance(size, int) and size <= MAX_ITEMS:
        return known(dtype, [start + index * delta for index in range(size)])
    share = per_row(size)
    if marks_of(start).varies or marks_of(delta).varies or (marks.varies and share is None):
        doubt = step.doubts("counts up to a number that depends on the batch")
        return Fact(dtype, (size,), marks._replace(counts=False) | doubt)
    bounds = (start, start + ((share or size) - 1) * delta) if dtype in INDICES else None
    if share is None:
        return Fact(dtype, (size,), marks, bounds=bounds)
    return Fact(dtype, (size,), marks._replace(counts=False), 0, 1, share * delta, bounds)


@rule("EyeLike")
def _eye(step: Step) -> Fact:
    return Fact(step.attribute("dtype", step[0].dtype), step.shape())


@rule("HannWindow HammingWindow BlackmanWindow")
def _window(step: Step) -> Fact:
    dtype = step.attribute("output_datatype", TensorProto.FLOAT)
    return step.carry([as_size(step.sizes(0)[0])], {}, dtype)


@rule("MelWeightMatrix")
def _mel(step: Step) -> Fact:
    if any(fact.varies for fact in step.inputs):
        raise Unproved
    dtype = step.attribute("output_datatype", TensorProto.FLOAT)
    return step.carry([step.data_size(), as_size(step.sizes(0)[0])], {}, dtype)
