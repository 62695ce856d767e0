"""Follow a batch through a graph: which values depend on it, and on which axis it lies.

Types come from onnx one node at a time, since inferring a whole model holds the GIL for long.
"""

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from onnx import GraphProto, ModelProto, NodeProto, TypeProto

from opstage.loader.proof.symbolic import BATCH, Symbol, constant, counts_rows, infer, spanned_axes
from opstage.loader.traverse import op_of, subgraphs

# The inputs whose *values* decide an output's size.
_SIZE_OPERANDS = {
    op: operands
    for ops, operands in {
        "NonZero Unique ConstantOfShape StringSplit StringNormalizer ImageDecoder": (0,),
        "HannWindow HammingWindow BlackmanWindow": (0,),
        "Reshape Expand Tile Compress TopK OneHot Split SplitToSequence Upsample": (1,),
        "Squeeze Unsqueeze CenterCropPad AffineGrid DFT": (1,),
        "Pad STFT": (1, 3),
        "MaxUnpool": (2,),
        "Range Col2Im MelWeightMatrix NonMaxSuppression": (0, 1, 2, 3, 4),
        "Slice Resize": (1, 2, 3, 4),
    }.items()
    for op in ops.split()
}
# The one input whose *shape* the output has.
_SHAPED_LIKE = {"Scatter": 0, "ScatterND": 0, "ScatterElements": 0, "GatherElements": 1}
_INEXACT = {
    ("", "DynamicQuantizeLinear"),
    ("com.microsoft", "DynamicQuantizeMatMul"),
    ("com.microsoft", "DynamicQuantizeLSTM"),
}


@dataclass(frozen=True)
class Fact:
    """What is known of a value. Each fault is the node that caused it, or ""."""

    symbol: Symbol = Symbol()  # noqa: RUF009 (it is immutable)
    data: bool = False
    """Its elements depend on the elements of a batched input."""
    sized: str = ""
    """Its shape does."""
    mixed: str = ""
    """Its elements combine several rows of the batch."""
    inexact: str = ""
    """It was rounded with a scale taken from the whole batch."""


def follow(model: ModelProto, batched: Iterable[str]) -> dict[str, Fact]:
    """What is known of each output of a model without local functions."""
    names = set(batched)
    inputs = {}
    for value in model.graph.input:
        declared = TypeProto()
        declared.CopyFrom(value.type)
        for axis, dim in enumerate(declared.tensor_type.shape.dim):
            if axis == 0 and value.name in names:
                dim.dim_param = BATCH
            elif dim.dim_value <= 0 and dim.dim_param in ("", "?"):
                dim.dim_param = f"{value.name}[{axis}]"
        inputs[value.name] = Fact(Symbol(declared), data=value.name in names)
    opset = max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=1)
    outputs = _Flow(opset).graph(model.graph, inputs, ChainMap())
    return {value.name: fact for value, fact in zip(model.graph.output, outputs, strict=True)}


def _join(facts: Iterable[Fact]) -> Fact:
    """The faults of all of these, and nothing of their types."""
    data, sized, mixed, inexact = False, "", "", ""
    for fact in facts:
        data, sized = data or fact.data, sized or fact.sized
        mixed, inexact = mixed or fact.mixed, inexact or fact.inexact
    return Fact(Symbol(), data, sized, mixed, inexact)


def _label(node: NodeProto) -> str:
    if node.name:
        return f"{node.op_type} node {node.name!r}"
    return f"the {node.op_type} node that makes {next(filter(None, node.output), '')!r}"


class _Flow:
    def __init__(self, opset: int) -> None:
        self._opset = opset

    def graph(
        self, graph: GraphProto, inputs: Mapping[str, Fact], outer: ChainMap[str, Fact]
    ) -> list[Fact]:
        scope = outer.new_child({t.name: Fact(constant(t)) for t in graph.initializer})
        scope.update(inputs)
        for node in graph.node:
            given = [scope.get(name, Fact()) for name in node.input]
            bodies = [body for _, body in subgraphs(node)]
            made = self._control(node, bodies, given, scope) if bodies else self._node(node, given)
            scope.update(pair for pair in zip(node.output, made, strict=False) if pair[0])
        return [scope.get(value.name, Fact()) for value in graph.output]

    def _node(self, node: NodeProto, given: list[Fact]) -> list[Fact]:
        domain, op = op_of(node)
        sizes = () if domain else _SIZE_OPERANDS.get(op, ())
        # The batch's size may decide a shape, however it is calculated.
        fact = _join(Fact() if i in sizes and not f.data else f for i, f in enumerate(given))
        if fact.data and (domain, op) in _INEXACT:
            fact = replace(fact, inexact=fact.inexact or _label(node))
        if domain:
            return [fact] * len(node.output)

        symbols = [each.symbol for each in given]
        if op in ("Shape", "Size"):
            fact = Fact(data=bool(fact.sized))
        elif any(given[i].data for i in sizes if i < len(given)):
            fact = replace(fact, sized=fact.sized or _label(node))
        elif op in _SHAPED_LIKE:
            fact = replace(fact, sized=given[_SHAPED_LIKE[op]].sized)
        if counts_rows(node, symbols):
            fact = replace(fact, mixed=_label(node))
        if fact.data and not fact.mixed:
            for index, axis in spanned_axes(node, symbols, self._opset):
                if given[index].data and symbols[index].is_batch(axis):
                    fact = replace(fact, mixed=_label(node))
        return [
            Fact(symbol)
            if symbol.values is not None and None not in symbol.values
            else replace(fact, symbol=symbol, sized="" if symbol.has_known_shape else fact.sized)
            for symbol in infer(node, symbols, self._opset)
        ]

    def _control(
        self,
        node: NodeProto,
        bodies: Sequence[GraphProto],
        given: list[Fact],
        scope: ChainMap[str, Fact],
    ) -> list[Fact]:
        if op_of(node) == ("", "If"):
            branches = zip(*(self.graph(body, {}, scope) for body in bodies), strict=False)
            return [self._choice(node, given[0], *pair) for pair in branches]
        if op_of(node) == ("", "Loop"):
            carried = max(len(given) - 1, 1)  # The condition, then the loop's own values.
            made = self._repeat(bodies[0], given, slice(1, None), carried, scope)
            trips = _join([*given[:2], made[0]])
            stacked = Fact(sized=_label(node) if trips.data else "")
            kept = [_join([fact, trips]) for fact in made[1:carried]]
            return kept + [_join([fact, trips, stacked]) for fact in made[carried:]]
        if op_of(node) == ("", "Scan") and self._opset > 8:
            scanned = next(a.i for a in node.attribute if a.name == "num_scan_inputs")
            carried = len(given) - scanned
            axes = next((a.ints for a in node.attribute if a.name == "scan_input_axes"), None)
            steps = zip(given[carried:], axes or [0] * scanned, strict=False)
            if any(fact.data and fact.symbol.is_batch(axis) for fact, axis in steps):
                # What is carried from step to step then passes from one row to the next.
                given = [replace(f, mixed=_label(node)) for f in given[:carried]] + given[carried:]
            return self._repeat(bodies[0], given, slice(0, carried), carried, scope)
        seen = _join(given)
        for body in bodies:
            inputs = {value.name: seen for value in body.input}
            seen = _join([seen, *self.graph(body, inputs, scope)])
        return [seen] * len(node.output)

    def _choice(self, node: NodeProto, condition: Fact, one: Fact, other: Fact) -> Fact:
        fact = _join([one, other, replace(condition, sized="")])
        if one.symbol.dims is not None and one.symbol.dims == other.symbol.dims:
            return replace(fact, symbol=Symbol(one.symbol.type))
        differ = one.symbol.has_known_shape and other.symbol.has_known_shape
        return replace(fact, sized=_label(node)) if differ and condition.data else fact

    def _repeat(
        self,
        body: GraphProto,
        given: list[Fact],
        state: slice,
        carried: int,
        scope: ChainMap[str, Fact],
    ) -> list[Fact]:
        """Feed a body's first `carried` outputs back until that brings no new fault."""
        facts = [_join([fact]) for fact in given]
        while True:
            inputs = {value.name: fact for value, fact in zip(body.input, facts, strict=False)}
            made = [_join([fact]) for fact in self.graph(body, inputs, scope)]
            again = [_join(pair) for pair in zip(facts[state], made[:carried], strict=False)]
            if again == facts[state]:
                return again + made[len(again) :]
            facts[state] = again
