"""Follow a batch through a graph, node by node."""

import time
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence

import msgspec
from msgspec.structs import replace
from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto

from opstage.loader.graph.shapes import value_info
from opstage.loader.graph.traverse import op_of, subgraphs
from opstage.loader.proof.control import CONTROL, Context
from opstage.loader.proof.dims import ROWS, Dim, unknown
from opstage.loader.proof.facts import ABSENT, NARROW_FLOATS, Fact, Item, constant
from opstage.loader.proof.harm import is_risky, size_operands
from opstage.loader.proof.marks import Marks, Source, join
from opstage.loader.proof.rules import RULES
from opstage.loader.proof.rules.elementwise import rounded
from opstage.loader.proof.step import Step, Unproved, WrongRank

MAX_STEPS = 300_000
"""Nodes visited before the proof gives up. Loops and forks visit a node more than once."""
MAX_FORKS = 32


class CustomOp(msgspec.Struct, frozen=True):
    name: str
    """As the user knows it: "demo::Pool"."""
    row_wise: bool


class TooLong(Exception):
    """The graph has too many nodes or forks to follow."""


class Flow(Context):
    """`axes` has the batch axis of each batched input, and `custom` the graph's custom ops."""

    def __init__(
        self, model: ModelProto, axes: Mapping[str, int], custom: Mapping[tuple[str, str], CustomOp]
    ) -> None:
        self.coarse = False
        self._model, self._axes, self._custom = model, axes, custom
        standard = (o.version for o in model.opset_import if o.domain in ("", "ai.onnx"))
        self._opset = max(standard, default=1)
        self._scope: ChainMap[str, Fact] = ChainMap()
        self._steps = 0
        self._script: list[bool] = []
        self._taken: dict[Item, bool] = {}

    def outcomes(self) -> Iterator[list[Fact]]:
        """The outputs' facts, once for each way through the branches that could not be merged."""
        for _ in range(MAX_FORKS):
            self._taken = {}
            yield self.run(self._model.graph, self._inputs())
            self._script = list(self._taken.values())
            while self._script and not self._script[-1]:
                self._script.pop()
            if not self._script:
                return
            self._script[-1] = False
        raise TooLong

    def taken(self, condition: Item) -> bool | None:
        return self._taken.get(condition)

    def fork(self, condition: Item) -> bool:
        turn = len(self._taken)
        return self._taken.setdefault(condition, turn >= len(self._script) or self._script[turn])

    def _inputs(self) -> list[Fact]:
        graph = self._model.graph
        defaults = {tensor.name: tensor for tensor in graph.initializer}
        named: dict[str, Dim] = {}
        facts = []
        for value in graph.input:
            fact = _declared(value, self._axes.get(value.name), named)
            if value.name in defaults and self._model.ir_version < 4:  # It cannot be fed.
                fact = constant(defaults[value.name])
            elif value.name in defaults and value.name in self._axes:
                doubt = f"input {value.name!r} has a default, which does not grow with the batch"
                fact = fact.marked(Marks(doubt=doubt))
            facts.append(Step(NodeProto(), (), self._opset).settle(fact))
        return facts

    def run(self, graph: GraphProto, inputs: Sequence[Fact]) -> list[Fact]:
        values = {tensor.name: constant(tensor) for tensor in graph.initializer}
        for sparse in graph.sparse_initializer:
            values[sparse.values.name] = Fact(sparse.values.data_type, tuple(sparse.dims))
        values.update(zip((value.name for value in graph.input), inputs, strict=False))
        values[""] = ABSENT
        outer, self._scope = self._scope, self._scope.new_child(values)
        try:
            for node in in_order(graph):
                made = self._node(Step(node, list(map(self._find, node.input)), self._opset))
                values.update(pair for pair in zip(node.output, made, strict=False) if pair[0])
            self.coarse |= any(fact.dtype in NARROW_FLOATS for fact in values.values())
            return [self._find(value.name) for value in graph.output]
        finally:
            self._scope = outer

    def _find(self, name: str) -> Fact:
        for values in self._scope.maps:
            if name in values:
                return values[name]
        return Fact(marks=Marks(Source.BATCH, doubt=f"nothing before its use makes {name!r}"))

    def _node(self, step: Step) -> list[Fact]:
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise TooLong
        if self._steps % 64 == 0:
            time.sleep(0)  # Offer the GIL to the event loop.
        key, count = op_of(step.node), len(step.node.output)
        if key in self._custom:
            self.harmless = False
            return [_custom(step, self._custom[key])] * count
        if key not in RULES and key not in CONTROL:
            self.harmless = False
            return [_unknown_op(step)] * count
        self.harmless &= not is_risky(step)
        self.coarse |= _rounds(step)
        try:
            made = CONTROL[key](step, self) if key in CONTROL else RULES[key](step)
        except WrongRank:
            return [step.lost(Marks(fails=True) | step.doubts("is given the wrong rank"))] * count
        except (Unproved, ArithmeticError, LookupError, TypeError, ValueError):
            # The others are from nodes that make no sense, as in a branch that never runs.
            self.harmless &= key not in CONTROL
            return [_unknown_op(step) if key in CONTROL else _uncovered(step)] * count
        facts = [step.settle(fact) for fact in (made if isinstance(made, list) else [made])]
        return facts if len(facts) >= count else facts + [step.lost()] * (count - len(facts))


def in_order(graph: GraphProto) -> Iterator[NodeProto]:
    """ONNX Runtime accepts nodes in any order, and its own optimiser writes such files."""
    nodes = list(graph.node)
    makers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    entered, pending = set(), [(index, False) for index in reversed(range(len(nodes)))]
    while pending:
        index, ready = pending.pop()
        if ready:
            yield nodes[index]
        elif index not in entered:
            entered.add(index)
            pending.append((index, True))
            pending += ((makers[name], False) for name in _reads(nodes[index]) if name in makers)


def _reads(node: NodeProto) -> Iterator[str]:
    yield from node.input
    if node.op_type in ("If", "Loop", "Scan"):
        for _, graph in subgraphs(node):
            yield from (value.name for value in graph.output)
            for inner in graph.node:
                yield from _reads(inner)


def _declared(value: ValueInfoProto, axis: int | None, named: dict[str, Dim]) -> Fact:
    info = value_info(value.name, value.type)
    marks = Marks(Source.SHARED if axis is None else Source.BATCH)
    if info.optional and axis is not None:
        marks |= Marks(doubt=f"input {value.name!r} is optional")
    dtype = value.type.tensor_type.elem_type
    if info.shape is None or info.kind != "tensor":
        return Fact(dtype, None, marks, axis)
    shape: list[Dim] = []
    for place, dim in enumerate(info.shape):
        if place == axis:
            shape.append(ROWS)
        elif isinstance(dim, int):
            shape.append(dim)
        else:
            size = unknown(low=1)
            shape.append(size if dim in (None, "?") else named.setdefault(str(dim), size))
    return Fact(dtype, tuple(shape), marks, axis)


def _custom(step: Step, op: CustomOp) -> Fact:
    fact = step.lost(Marks(doubt=f"op {op.name} only says that it is row-wise"))
    axes = {each.axis for each in step.inputs if each.varies}
    return replace(fact, axis=0) if op.row_wise and axes == {0} else fact


def _unknown_op(step: Step) -> Fact:
    """It may be random, keep state, or read any value through a subgraph."""
    return step.lost(step.doubts("is not known to keep rows apart"))


def _uncovered(step: Step) -> Fact:
    fact = rounded(step, step.lost()) if step.op.startswith("DynamicQuantize") else step.lost()
    sizes = join(operand.marks for operand in size_operands(step))
    if sizes.from_rows:
        sizes |= Marks(sized=step.label)
    return replace(fact, hidden=fact.hidden | sizes)


def _rounds(step: Step) -> bool:
    """Whether it rounds activations to a few bits, which magnifies the noise of float sums."""
    if step.op == "MatMulNBits":
        return bool(step.attribute("accuracy_level", 0) > 1)
    return step.op == "QuantizeLinear" and step[0].varies
