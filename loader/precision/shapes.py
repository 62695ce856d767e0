"""The shape of every value of a graph, from the same walk that proves batching safe."""

import math
from contextlib import suppress

from onnx import ModelProto, NodeProto

from opstage.loader.proof.dims import Dim, Poly, Shape
from opstage.loader.proof.facts import Fact, Item
from opstage.loader.proof.flow import Flow, TooLong
from opstage.loader.proof.step import Step, Unproved

TYPICAL_SIZE = 32
"""What each open size counts as, when arithmetic is added up."""


class Shapes(Flow):
    """It knows a node by its identity, so the caller must keep the nodes that it asks about."""

    def __init__(self, model: ModelProto) -> None:
        super().__init__(model, {}, {})
        self.opset = self._opset
        self._seen: dict[int, tuple[NodeProto, list[Fact]]] = {}
        with suppress(TooLong):
            next(self.outcomes())

    def around(self, node: NodeProto) -> dict[str, Fact]:
        """The facts of a node's inputs and outputs. There are none if it was never reached."""
        _, facts = self._seen.get(id(node), (node, []))
        return dict(zip((*node.input, *node.output), facts, strict=False))

    def fork(self, condition: Item) -> bool:
        raise Unproved  # What is found must hold whichever way a run goes.

    def _node(self, step: Step) -> list[Fact]:
        node = step.node
        made = super()._node(_unblocked(step) if node.domain == "com.microsoft.nchwc" else step)
        facts = [*step.inputs, *made]
        if id(node) in self._seen:  # A loop has come round again.
            pairs = zip(facts, self._seen[id(node)][1], strict=True)
            facts = [new if new.shape == old.shape else Fact(new.dtype) for new, old in pairs]
        self._seen[id(node)] = node, facts
        return made


def elements(shape: Shape) -> int:
    """How many a tensor typically has."""
    return math.prod(map(_typical, shape))


def _typical(dim: Dim) -> int:
    if not isinstance(dim, Poly):
        return dim
    return max(1, sum(factor * TYPICAL_SIZE ** len(term) for term, factor in dim.terms.items()))


def _unblocked(step: Step) -> Step:
    """The standard op that one of ONNX Runtime's blocked ops stands for."""
    node, inputs = NodeProto(), list(step.inputs[:3])
    node.CopyFrom(step.node)
    node.domain, shape = "", step[0].shape
    if node.op_type.startswith("Reorder") and shape and len(shape) == 4:
        first, *rest = shape
        if node.op_type == "ReorderInput" and step.attribute("channels_last"):
            rest = [rest[2], *rest[:2]]
        elif node.op_type == "ReorderOutput":
            channels = [step.attribute("channels")]
            rest = rest[1:] + channels if step.attribute("channels_last") else channels + rest[1:]
        node.op_type, inputs = "Identity", [Fact(step[0].dtype, (first, *rest))]
    return Step(node, inputs, step.opset)
