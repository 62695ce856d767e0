"""Rules for If, Loop and Scan, which follow the batch into their subgraphs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence

from msgspec.structs import replace
from onnx import GraphProto, TensorProto

from opstage.loader.proof.dims import ROWS, Dim, as_size, marks_of, per_row, unknown
from opstage.loader.proof.facts import Fact, Item, known, merge
from opstage.loader.proof.marks import CLEAN, Marks, Source
from opstage.loader.proof.rules.indexing import CURRENT_ROW
from opstage.loader.proof.step import Step, Unproved, position, straight, with_dim

_MAX_PASSES = 12
"""Over a loop's body, until what is known of its carried values stops changing."""


class Context(ABC):
    """The walk over a graph, as these rules see it."""

    harmless = True
    loops = 0
    """How many loops enclose the current node."""

    @abstractmethod
    def run(self, graph: GraphProto, inputs: Sequence[Fact]) -> list[Fact]:
        """The facts of a subgraph's outputs."""

    @abstractmethod
    def taken(self, condition: Item) -> bool | None:
        """What this way through the graph has assumed of a condition."""

    @abstractmethod
    def fork(self, condition: Item) -> bool:
        """Assume a value for a condition. The graph is followed again with the other."""


def _decision(step: Step, fact: Fact) -> Marks:
    """The marks of whatever is chosen by this value."""
    marks = fact.marks
    if marks.source == Source.BATCH or marks.inexact:
        marks |= step.mixes("works across the batch axis, by branching on the whole batch's data")
    elif marks.counts and not marks.doubt:
        marks |= step.mixes("works across the batch axis, by branching on the number of rows")
    elif fact.axis is not None:
        marks |= step.doubts()
    return marks._replace(counts=False)


def _either(step: Step, one: Fact, other: Fact, choice: Marks = CLEAN) -> Fact:
    """For two facts that cannot be merged."""
    lost = Step(step.node, (one, other), step.opset).lost(choice)
    ranked = one.shape is not None and other.shape is not None
    if ranked and choice.from_rows:
        return replace(lost, hidden=lost.hidden | choice | Marks(sized=step.label))
    return replace(lost, hidden=lost.hidden | choice._replace(sized=""))


def _if(step: Step, context: Context) -> list[Fact]:
    branches = step.attribute("else_branch"), step.attribute("then_branch")
    condition = step[0].scalar
    if isinstance(condition, int):
        return context.run(branches[condition != 0], ())
    choice = _decision(step, step[0])
    if condition is not None and (taken := context.taken(condition)) is not None:
        return context.run(branches[taken], ())
    results = [context.run(branch, ()) for branch in branches]
    for failed, other in (results, results[::-1]):
        if not choice.varies and any(fact.marks.fails for fact in failed):
            return other
    pairs = list(zip(*results, strict=True))
    merged = [merge(one, other, object(), choice) for one, other in pairs]
    clear = not any(fact.marks.mixed for result in results for fact in result)
    if None in merged and clear and not (condition is None or choice.varies or context.loops):
        return results[context.fork(condition)]
    return [f or _either(step, a, b, choice) for f, (a, b) in zip(merged, pairs, strict=True)]


def _repeat(
    step: Step,
    context: Context,
    inputs: tuple[list[Fact], list[Fact], list[Fact]],
    trips: Marks,
) -> tuple[list[Fact], list[Fact]]:
    """What holds for the carried values at every turn, and for the body's other outputs.

    The carried values are the middle `inputs`. `trips` marks the number of turns.
    """
    before, state, after = inputs
    body, key = step.attribute("body"), object()
    context.loops += 1
    try:
        for _ in range(_MAX_PASSES):
            made = context.run(body, [*before, *state, *after])
            again = [
                _widen(step, old, new, (key, index), trips)
                for index, (old, new) in enumerate(zip(state, made, strict=False))
            ]
            if again == state:
                return state, made[len(state) :]
            state = again
    finally:
        context.loops -= 1
    raise Unproved


def _widen(step: Step, old: Fact, new: Fact, key: Hashable, trips: Marks) -> Fact:
    merged = merge(old, new, key, trips) or _either(step, old, new, trips)
    # Settling would name the elements of a small tensor anew at every pass.
    return merged if merged.axis is None else step.settle(merged)


def _stack(step: Step, fact: Fact, axis: int, turns: Dim) -> Fact:
    """The values of all turns on a new axis."""
    alone = Step(step.node, [fact], step.opset)
    if fact.shape is None:
        lost = alone.lost(marks_of(turns))
        sized = Marks(sized=step.label) if marks_of(turns).from_rows else CLEAN
        return replace(lost, hidden=lost.hidden | marks_of(turns) | sized)
    axis = position(axis, len(fact.shape) + 1)
    route = [each + (each >= axis) for each in range(len(fact.shape))]
    made = alone.carry((*fact.shape[:axis], turns, *fact.shape[axis:]), {0: route})
    if turns != ROWS or made.axis is not None:
        return made
    marks = made.marks._replace(source=Source.BATCH) if made.marks.from_rows else made.marks
    return replace(made, marks=marks, axis=axis)


def _loop(step: Step, context: Context) -> list[Fact]:
    limit: Dim | None = None
    if step.has(0):
        limit = step.sizes(0)[0] if step[0].items else unknown(step[0].marks)
    start = [step[1] if step.has(1) else known(TensorProto.BOOL, 1), *step.inputs[2:]]
    over_rows = marks_of(limit).counts
    if over_rows:
        doubt = step.doubts("takes the rows in turn")
        alone = limit == ROWS and not context.loops
        turn, trips = CURRENT_ROW if alone else unknown(doubt), CLEAN if alone else doubt
        start[1:] = [_spoiled(fact, doubt) for fact in start[1:]]
    else:
        turn, trips = unknown(low=0), _decision(step, step[0])
    counter = [known(TensorProto.INT64, turn)]
    (going, *state), stacked = _repeat(step, context, (counter, start, []), trips)
    counted = limit is not None and going.scalar == 1
    stops = _decision(step, going)
    if over_rows and not counted:
        stops |= step.doubts("takes the rows in turn, and may stop early")
    if stops.varies:
        (_, *state), stacked = _repeat(step, context, (counter, start, []), trips | stops)
    trips |= stops
    context.harmless &= limit is not None and trips.source == Source.FIXED
    turns = as_size(limit) if limit is not None and counted else unknown(trips, low=0)
    made = state + [_stack(step, fact, 0, turns) for fact in stacked]
    return [_after(fact, trips) for fact in made]


def _spoiled(fact: Fact, marks: Marks) -> Fact:
    """The value with a fault, and with nothing known of its rows or elements."""
    return Fact(fact.dtype, fact.shape, fact.marks | marks, hidden=fact.hidden)


def _after(fact: Fact, trips: Marks) -> Fact:
    """An output of a loop, whose number of turns has these marks."""
    return _spoiled(fact, trips) if trips.varies else fact.marked(trips)


def _scan(step: Step, context: Context) -> list[Fact]:
    if step.opset < 9:
        raise Unproved
    scanned = step.attribute("num_scan_inputs")
    carried = len(step.inputs) - scanned
    shapes = [step.shape(index) for index in range(carried, len(step.inputs))]
    given = zip(step.attribute("scan_input_axes", [0] * scanned), shapes, strict=True)
    axes = [position(axis, len(shape)) for axis, shape in given]
    turns = shapes[0][axes[0]]
    over_rows = per_row(turns) is not None
    slices = [
        _slice(step, fact, axis, turns == ROWS and not context.loops)
        for fact, axis in zip(step.inputs[carried:], axes, strict=True)
    ]
    state, extra = list(step.inputs[:carried]), Marks(doubt=marks_of(turns).doubt)
    if over_rows:
        body = step.attribute("body")
        state = [
            fact if _passes_on(body, index) else _spoiled(fact, step.mixes())
            for index, fact in enumerate(state)
        ]
        if any(any(step.attribute(f"scan_{end}_directions", ())) for end in ("input", "output")):
            extra |= step.doubts("takes the rows in reverse")
    elif marks_of(turns).varies:
        extra |= step.doubts()
    made, stacked = _repeat(step, context, ([], state, slices), extra)
    places = step.attribute("scan_output_axes", [0] * len(stacked))
    made += [_stack(step, fact, axis, turns) for fact, axis in zip(stacked, places, strict=True)]
    return [_after(fact, extra) for fact in made]


def _passes_on(body: GraphProto, index: int) -> bool:
    """Whether the body returns a carried value as it came."""
    name = body.output[index].name
    for node in reversed(body.node):
        if node.op_type == "Identity" and node.output[0] == name:
            name = node.input[0]
    return bool(name == body.input[index].name)


def _slice(step: Step, fact: Fact, axis: int, by_row: bool) -> Fact:
    """What the body of a Scan sees of one input."""
    alone = Step(step.node, [fact], step.opset)
    shape = alone.shape()
    rest = with_dim(shape, axis)
    if axis in fact.row_axes:
        marks = fact.marks._replace(source=min(fact.marks.source, Source.ROW))
        plain = by_row and shape[axis] == ROWS and fact.stride == 0
        return step.settle(Fact(fact.dtype, rest, marks if plain else marks | step.doubts()))
    route = [each and each - (each > axis) for each in straight(len(shape), [axis])]
    made = alone.carry(rest, {0: route})
    return step.settle(made.marked(step.doubts()) if by_row else made)


CONTROL: dict[tuple[str, str], Callable[[Step, Context], list[Fact]]] = {
    ("", "If"): _if,
    ("", "Loop"): _loop,
    ("", "Scan"): _scan,
}
