"""Ops that combine the elements along some axes: reductions, norms, sorts and scans."""

from collections.abc import Iterable
from functools import reduce

from msgspec.structs import replace
from onnx import TensorProto

from opstage.loader.proof.dims import Dim, as_size, broadcast, floor_divide
from opstage.loader.proof.facts import Fact, known
from opstage.loader.proof.folding import fold
from opstage.loader.proof.marks import Source
from opstage.loader.proof.rules.table import rule
from opstage.loader.proof.step import (
    COUNTS,
    Route,
    Step,
    Unproved,
    aligned,
    position,
    straight,
    with_dim,
)

_FOLDS = {"ReduceProd": "Mul", "ReduceSum": "Add", "ReduceMax": "Max", "ReduceMin": "Min"}


def _unranked(step: Step, axes: list[int] | None) -> Fact:
    """For an input of unknown rank. `axes` is None for all of them."""
    fact = step[0]
    if fact.marks.source == Source.BATCH and (axes is None or fact.axis in axes):
        return replace(step.lost(step.mixes()), dtype=fact.dtype)
    alone = not any(other.varies for other in step.inputs[1:])
    if alone and axes and fact.axis == 0 and min(axes) > 0:
        return fact
    raise Unproved


@rule(
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare"""
)
def _reduce(step: Step) -> Fact:
    fact, axes = step[0], step.integers(1, "axes")
    if not axes and step.attribute("noop_with_empty_axes"):
        return step.carry(step.shape(), {0: straight(len(step.shape()))})
    if fact.shape is None:
        made = _unranked(step, axes or None)
        scalar = not axes and not step.attribute("keepdims", 1)
        return replace(made, shape=()) if scalar else made
    rank = len(fact.shape)
    axes = [position(axis, rank) for axis in axes] or list(range(rank))
    if fact.items and rank == 1 and step.op in _FOLDS:
        item = reduce(lambda a, b: fold(_FOLDS[step.op], fact.dtype, a, b), fact.items)
        return known(fact.dtype, [item] if step.attribute("keepdims", 1) else item)
    if fact.is_uniform and fact.axis in axes:
        same = step.op in ("ReduceMax", "ReduceMin", "ReduceMean")
        marks = fact.marks | step.mixes(COUNTS) if step.op == "ReduceSum" else fact.marks
        if same or marks.mixed:
            step = step.given({0: Fact(fact.dtype, with_dim(fact.shape, fact.axis, 1), marks)})
    made = _reduced(step, axes)
    if len(axes) == rank and fact.marks.source == Source.BATCH:
        return made.marked(step.mixes())
    return made


def _reduced(step: Step, axes: list[int], dtype: int | None = None) -> Fact:
    shape = step.shape()
    if step.attribute("keepdims", 1):
        kept = [1 if axis in axes else dim for axis, dim in enumerate(shape)]
        return step.carry(kept, {0: straight(len(shape), axes)}, dtype)
    rest = [axis for axis in range(len(shape)) if axis not in axes]
    route = [rest.index(axis) if axis in rest else None for axis in range(len(shape))]
    return step.carry([shape[axis] for axis in rest], {0: route}, dtype)


def _indices(fact: Fact, size: Dim) -> Fact:
    bounds = None if fact.marks.faulty else (0, size - 1)
    return replace(fact, dtype=TensorProto.INT64, bounds=bounds)


@rule("ArgMax ArgMin")
def _arg(step: Step) -> Fact:
    if step[0].shape is None:
        return replace(_unranked(step, [step.attribute("axis", 0)]), dtype=TensorProto.INT64)
    axis = step.axis(0, len(step.shape()))
    return _indices(_reduced(step, [axis]), step.shape()[axis])


@rule("TopK")
def _top(step: Step) -> list[Fact]:
    shape = step.shape()
    axis = step.axis(-1, len(shape))
    kept = with_dim(shape, axis, as_size(step.sizes(1, "k")[0]))
    made = step.without(1).carry(kept, {0: straight(len(shape), [axis])})
    return [made, _indices(made, shape[axis])]


def _along(step: Step, axes: Iterable[int], *broadcast_inputs: int) -> Fact:
    """An output of the first input's shape."""
    if step[0].shape is None:
        return _unranked(step, list(axes))
    shape = step.shape()
    routes = {0: straight(len(shape), [position(axis, len(shape)) for axis in axes])}
    routes |= {index: aligned(step.shape(index), len(shape)) for index in broadcast_inputs}
    return step.carry(shape, routes)


def _onwards(step: Step, default: int) -> range:
    if step[0].shape is None:
        first = step.attribute("axis", default)
        return range(first, first + 1)
    return range(step.axis(default, len(step.shape())), len(step.shape()))


@rule("Softmax LogSoftmax Hardmax", ms="QLinearSoftmax")
def _softmax(step: Step) -> Fact:
    if step.attribute("opset", step.opset) < 13:
        return _along(step, _onwards(step, -1 if step.op == "QLinearSoftmax" else 1))
    return _along(step, [step.attribute("axis", -1)])


@rule("LpNormalization")
def _lp_norm(step: Step) -> Fact:
    return _along(step, [step.attribute("axis", -1)])


@rule("CumSum CumProd")
def _cumulative(step: Step) -> Fact:
    return _along(step, step.integers(1))


@rule("MeanVarianceNormalization")
def _mean_variance(step: Step) -> Fact:
    if step.opset < 9:
        raise Unproved
    return _along(step, step.attribute("axes", [0, 2, 3]))


@rule("Trilu", ms="Trilu Inverse")
def _matrices(step: Step) -> Fact:
    return _along(step, [-2, -1])


@rule("Det")
def _determinant(step: Step) -> Fact:
    shape = step.shape()[:-2]
    return step.carry(shape, {0: straight(len(shape))})


@rule("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def _layer_norm(step: Step) -> list[Fact]:
    axes = _onwards(step, -1)
    made = _along(step, axes, *range(1, len(step.inputs)))
    if made.shape is None:
        return [made]
    shape = tuple(1 if axis in axes else dim for axis, dim in enumerate(made.shape))
    statistics = step.without(1, 2).carry(shape, {0: straight(len(shape), axes)})
    return [made, statistics, statistics]


@rule(ms="SkipLayerNormalization SkipSimplifiedLayerNormalization")
def _skip_layer_norm(step: Step) -> list[Fact]:
    shape = step.shape()
    if broadcast(shape, step.shape(1)) != shape and step[1].varies != step[0].varies:
        raise Unproved
    last = len(shape) - 1
    routes: dict[int, Route] = {0: range(last), 1: aligned(step.shape(1), len(shape))[:-1]}
    made, statistics = step.carry(shape, routes), step.carry((*shape[:-1], 1), routes)
    return [made, statistics, statistics, made]


@rule("DFT")
def _dft(step: Step) -> Fact:
    shape = step.shape()
    (axis,) = step.integers(2, "axis") or [-2 if step.opset >= 20 else 1]
    axis = position(axis, len(shape))
    length = as_size(step.sizes(1)[0]) if step.has(1) else shape[axis]
    if step.attribute("onesided") and step.attribute("inverse"):
        raise Unproved
    if step.attribute("onesided"):
        length = floor_divide(length, 2) + 1
    made = (*with_dim(shape, axis, length)[:-1], 2)
    return step.carry(made, {0: straight(len(shape) - 1, [axis])})


@rule("STFT")
def _stft(step: Step) -> Fact:
    signal, hop = step.shape(), step.sizes(1)[0]
    width = as_size(step.sizes(3)[0]) if step.has(3) else step.shape(2)[0]
    frames = as_size(floor_divide(signal[1] - width, hop) + 1, 1)
    bins = floor_divide(width, 2) + 1 if step.attribute("onesided", 1) else width
    return step.carry((signal[0], frames, bins, 2), {0: [0]})


@rule("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def _loss(step: Step) -> list[Fact]:
    scores, labels = step.shape(0), step.shape(1)
    routes: dict[int, Route] = {0: [0, None, *range(1, len(labels))], 1: range(len(labels))}
    each = step.attribute("reduction", "mean") == "none"
    loss = step.carry(labels, routes) if each else step.carry((), {})
    return [loss, step.without(1, 2).carry(scores, {0: straight(len(scores), [1])})]
