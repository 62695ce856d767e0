"""Ops that read or write at given indices."""

import numpy as np
from msgspec.structs import replace
from onnx import TensorProto

from opstage.loader.proof.dims import ROWS, Shape, as_size, at_most, low, unknown
from opstage.loader.proof.facts import ABSENT, Fact, known
from opstage.loader.proof.marks import Marks, Source
from opstage.loader.proof.rules.table import rule
from opstage.loader.proof.step import Route, Step, Unproved, position, straight, with_dim

CURRENT_ROW = unknown(Marks(doubt="a Loop computes with each row's place in the batch"), low=0)
"""The counter of a loop that takes the rows in turn."""

SENT = "works across the batch axis, at indices that do not move when requests are joined"


def one_row(fact: Fact, shape: Shape) -> Fact:
    """The part of a value that belongs to the row whose turn it is."""
    return Fact(fact.dtype, shape, fact.marks._replace(source=min(fact.marks.source, Source.ROW)))


def _stays_in_row(data: Fact, index: Fact) -> bool:
    """Whether each row's indices into the batch axis of `data` fall in that same row."""
    inner = data.inner
    if inner is None or data.outer not in (1, None) or index.marks.faulty or not index.bounds:
        return False
    if index.stride != inner or low(index.bounds[0]) < 0:
        return False
    # If all rows have the same offsets, one that is too large fails the run at the last row.
    return at_most(index.bounds[1], inner - 1) or not index.marks.varies


def _into_rows(step: Step, data: Fact, index: Fact) -> tuple[Fact, Fact]:
    """For indices into the batch axis: stand-ins for both, with that axis accounted for."""
    marks = data.marks
    if data.stride != 0 or not _stays_in_row(data, index):
        if index.stride != 0 or index.marks.doubt or marks.source != Source.BATCH:
            marks |= step.doubts("takes indices into the batch axis that may leave their row")
        else:
            marks |= step.mixes(SENT)
    return Fact(data.dtype, (), marks), replace(index, stride=0)


@rule("Gather")
def _gather(step: Step) -> Fact:
    return gather(step, step.axis(0, len(step.shape())))


@rule(ms="GatherBlockQuantized")
def _gather_quantized(step: Step) -> Fact:
    table = step.shape()
    if step[0].dtype == TensorProto.UINT8:
        table = (*table[:-1], table[-1] * (8 // step.attribute("bits", 4)))
    if step[0].varies:
        raise Unproved
    whole = step.given({0: Fact(step[2].dtype, table, step[0].marks)})
    return gather(whole, position(step.attribute("gather_axis", 0), len(table)))


def gather(step: Step, axis: int) -> Fact:
    data, index = step[0], step[1]
    before, picks = step.shape(0), step.shape(1)
    shape = with_dim(before, axis, *picks)
    numbers = [item for item in index.items or () if isinstance(item, int)]
    if data.items is not None and numbers and len(numbers) == len(index.items or ()):
        return known(data.dtype, data.array.take(np.reshape(numbers, index.array.shape), axis))
    shift = len(picks) - 1
    route = [None if a == axis else a + shift * (a > axis) for a in range(len(before))]
    routes: dict[int, Route] = {0: route, 1: range(axis, axis + len(picks))}
    if axis not in data.row_axes:
        return step.move(shape, routes)
    if index.scalar == CURRENT_ROW and before[axis] == ROWS and data.stride == 0:
        return one_row(data, shape)
    if data.is_uniform and before[axis] == ROWS and index.scalar in (0, -1):
        return Fact(data.dtype, shape, data.marks)
    if index.marks.doubt and not index.marks.from_rows and index.items is not None:
        return one_row(data, shape).marked(index.marks._replace(counts=False))
    data, index = _into_rows(step, data, index)
    return step.given({0: data, 1: index}).carry(shape, {1: routes[1]})


@rule("GatherElements")
def _gather_elements(step: Step) -> Fact:
    shape = step.shape(1)
    axis = step.axis(0, len(shape))
    along = () if axis in step[0].row_axes else straight(len(shape), [axis])
    return _by_element(step, axis).carry(shape, {0: along, 1: straight(len(shape))})


@rule("Scatter ScatterElements")
def _scatter_elements(step: Step) -> Fact:
    shape = step.shape()
    axis = step.axis(0, len(shape))
    if axis in step[0].row_axes:
        index = _on_own_axis(step, axis)
        return _written_rows(step, index, index, len(shape))
    along = straight(len(shape), [axis])
    routes = {0: straight(len(shape)), 1: along, 2: along}
    return _by_element(step, axis).carry(shape, routes)


def _on_own_axis(step: Step, axis: int) -> Fact:
    """The indices. On any other axis, their rows would also pick a place within the row."""
    index = step[1]
    return index.marked(step.doubts()) if index.stride != 0 and index.axis != axis else index


def _by_element(step: Step, axis: int) -> Step:
    data = step[0]
    if axis in data.row_axes:
        return step.given(dict(enumerate(_into_rows(step, data, _on_own_axis(step, axis)))))
    # The indices may be shorter than the data, so their sizes must be seen to match.
    if any(step.shape(0)[each] != step.shape(1)[each] for each in data.row_axes):
        return step.given({0: data.marked(step.doubts())})
    return step


def _coordinates(step: Step) -> tuple[Fact, list[Fact]]:
    """The indices of GatherND or ScatterND with their strides left out, and each coordinate."""
    index, width = step[1], step.shape(1)[-1]
    if not isinstance(width, int):
        raise Unproved
    if index.columns is None:
        return index, [index] * width
    columns = [replace(column, stride=0) for column in index.columns]
    shape = step.shape(1)
    routes = dict.fromkeys(range(width), straight(len(shape) - 1))
    return Step(step.node, columns, step.opset).carry(shape, routes), list(index.columns)


def _others_are_plain(step: Step, columns: list[Fact], place: int | None) -> Fact:
    """A stand-in with a doubt if a row's number is used for any coordinate but this one."""
    numbered = any(column.stride != 0 for i, column in enumerate(columns) if i != place)
    return Fact(shape=(), marks=step.doubts()) if numbered else ABSENT


@rule("GatherND", ms="GatherND")
def _gather_nd(step: Step) -> Fact:
    data, before, picks = step[0], step.shape(0), step.shape(1)[:-1]
    index, columns = _coordinates(step)
    batch = step.attribute("batch_dims", 0)
    end = batch + len(columns)
    shape = (*picks, *before[end:])
    route: Route = [*range(batch), *[None] * len(columns), *range(len(picks), len(shape))]
    place = next((axis - batch for axis in data.row_axes if batch <= axis < end), None)
    extra = _others_are_plain(step, columns, place)
    if place is not None:
        data, route, index = _into_rows(step, data, columns[place])[0], (), replace(index, stride=0)
    inner = Step(step.node, [data, index, extra], step.opset)
    return inner.carry(shape, {0: route, 1: range(len(picks))})


@rule("ScatterND")
def _scatter_nd(step: Step) -> Fact:
    shape, picks = step.shape(0), len(step.shape(1)) - 1
    index, columns = _coordinates(step)
    place = next((axis for axis in step[0].row_axes if axis < len(columns)), None)
    extra = _others_are_plain(step, columns, place)
    if place is not None:
        made = _written_rows(step, index, columns[place], picks)
        return made.marked(extra.marks)
    updates = [*[None] * picks, *range(len(columns), len(shape))]
    inner = Step(step.node, [step[0], index, step[2], extra], step.opset)
    return inner.carry(shape, {0: straight(len(shape)), 2: updates})


def _written_rows(step: Step, index: Fact, column: Fact, picks: int) -> Fact:
    """Each row's updates must come from that row, and go to it."""
    data, shape = step[0], step.shape()
    if data.is_uniform and column.marks.source == Source.BATCH:
        data = replace(data, marks=data.marks | Marks(Source.BATCH))
    target = _into_rows(step, data, column)[0]
    update = step[2]
    if target.marks.faulty:
        return Fact(data.dtype, shape, target.marks | index.marks | update.marks)
    sources = Step(step.node, [target, replace(index, stride=0), update], step.opset)
    marks = sources.carry(step.shape(2), {1: range(picks), 2: range(picks)}).marks
    return Fact(data.dtype, shape, marks, data.axis, data.outer or 1)


@rule("OneHot")
def _one_hot(step: Step) -> Fact:
    shape = step.shape()
    axis = step.axis(-1, len(shape) + 1)
    route = [each + (each >= axis) for each in range(len(shape))]
    made = (*shape[:axis], as_size(step.sizes(1)[0]), *shape[axis:])
    return step.without(1).carry(made, {0: route}, step[2].dtype)


@rule("TensorScatter")
def _tensor_scatter(step: Step) -> Fact:
    shape = step.shape()
    along = straight(len(shape), [step.axis(-2, len(shape))])
    return step.carry(shape, {0: along, 1: along} | ({2: [0]} if step.has(2) else {}))


@rule("ReverseSequence")
def _reverse_sequence(step: Step) -> Fact:
    shape = step.shape()
    along = straight(len(shape), [step.attribute("time_axis", 0)])
    return step.carry(shape, {0: along, 1: [step.attribute("batch_axis", 1)]})


def _selection(step: Step, shape: Shape, dtype: int) -> Fact:
    """Elements from all rows in one list, which a later scatter may yet put back."""
    return Fact(dtype, shape, step.lost().marks)


@rule("NonZero")
def _non_zero(step: Step) -> Fact:
    rank = step.some_size() if step[0].shape is None else max(len(step.shape()), 1)
    return _selection(step, (rank, step.data_size()), TensorProto.INT64)


@rule("Compress")
def _compress(step: Step) -> Fact:
    size = step.without(0).data_size()
    if step.attribute("axis") is None:
        return _selection(step, (size,), step[0].dtype)
    shape = step.shape()
    axis = step.axis(0, len(shape))
    if axis in step[0].row_axes or step[1].varies:
        return _selection(step, with_dim(shape, axis, size), step[0].dtype)
    return step.carry(with_dim(shape, axis, size), {0: straight(len(shape), [axis])})


@rule("Unique", ms="Unique")
def _unique(step: Step) -> list[Fact]:
    size = step.data_size()
    shape: Shape = (size,)
    if step.attribute("axis") is not None:
        shape = with_dim(step.shape(), step.axis(0, len(step.shape())), size)
    spread = Fact(TensorProto.INT64, (unknown(step[0].shape_marks, low=0),), step.lost().marks)
    each = _selection(step, (size,), TensorProto.INT64)
    rest = [spread, each] if step.node.domain == "com.microsoft" else [each, spread, each]
    return [_selection(step, shape, step[0].dtype), *rest]


@rule("NonMaxSuppression")
def _suppress(step: Step) -> Fact:
    return _selection(step, (step.data_size(), 3), TensorProto.INT64)


@rule("RoiAlign MaxRoiPool", ms="CropAndResize")
def _regions(step: Step) -> Fact:
    """Each region names its image by number."""
    images, regions = step.shape(0, 4), step.shape(1, 2)
    size = step.attribute("pooled_shape") or step.sizes(3)
    size = size or [step.attribute(f"output_{side}", 1) for side in ("height", "width")]
    shape = (regions[0], images[1], *map(as_size, size))
    number = 1 if step.op == "MaxRoiPool" else 2
    routes: dict[int, Route] = {1: [0], number: [0]}
    if 0 not in step[0].row_axes:
        return step.carry(shape, routes | {0: [None, 1]})
    data, index = _into_rows(step, step[0], step[number])
    return step.given({0: data, number: index}).carry(shape, routes)
