"""Give a decoder that has no attention mask one, so that its caches can be padded at the front.

Such a graph, as Whisper's, lets a token attend to its whole cache, and slices its position from a
table at the cache's length. The edit hides the padding from each softmax over a cache, and takes
each row's position from that much earlier. The mask is optional, and without it the graph computes
just what it did. Whether the edit has found every use of the length is for a trial to show.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from opstage.loader.graph.constants import FIRST_WITH_DEFAULTS
from opstage.loader.graph.traverse import op_of, subgraphs
from opstage.loader.graph.weights import is_external
from opstage.values import OWN_MASK

_VIEWS = frozenset("Reshape Transpose Identity Unsqueeze Expand Mul Div".split())
_SCALINGS = frozenset("Add Mul Div Reshape".split())
_COUNTING = frozenset("Gather Unsqueeze Squeeze Reshape Cast Add".split())
_FLOATS = TensorProto.FLOAT, TensorProto.FLOAT16
_MOST_POSITIONS = 1 << 17


def with_mask(proto: ModelProto) -> ModelProto | None:
    """A copy that takes `OWN_MASK`. None if no part of the graph is such a decoder."""
    opset = max((o.version for o in proto.opset_import if o.domain in ("", "ai.onnx")), default=0)
    if opset < 11 or proto.ir_version < FIRST_WITH_DEFAULTS:
        return None
    edited = ModelProto()
    edited.CopyFrom(proto)
    main = edited.graph
    branches = [g for node in main.node if op_of(node) == ("", "If") for _, g in subgraphs(node)]
    if not [graph for graph in (*branches, main) if _edit(graph, main)]:
        return None
    name = OWN_MASK.name
    main.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, None]))
    main.initializer.append(numpy_helper.from_array(np.ones((1, 1), np.float32), name))
    return edited


def _edit(graph: GraphProto, main: GraphProto) -> bool:
    types = {value.name: value.type.tensor_type.elem_type for value in main.input}
    results = {value.name for value in graph.output}
    nodes = [node for node in graph.node if not op_of(node)[0] and node.output]
    joins = [
        node
        for node in nodes
        if node.op_type == "Concat" and node.output[0] in results and len(node.input) == 2
        if types.get(node.input[0]) in _FLOATS
    ]
    pasts = {node.input[0] for node in joins}
    views = _follow(nodes, _VIEWS, (node.output[0] for node in joins))
    products = (n.output[0] for n in nodes if n.op_type == "MatMul" and views & {*n.input[1:]})
    scores = _follow(nodes, _SCALINGS, products)
    softmaxes = [n for n in nodes if n.op_type == "Softmax" and scores & {*n.input}]
    shapes = (n.output[0] for n in nodes if n.op_type == "Shape" and pasts & {*n.input})
    lengths = _follow(nodes, _COUNTING, shapes)
    slices = [n for n in nodes if n.op_type == "Slice" and lengths & {*n.input[1:2]}]
    if not joins or len(joins) != 2 * len(softmaxes) or len(slices) != 1:
        return False
    (cut,) = slices
    users = [node for node in nodes if cut.output[0] in node.input]
    constants = {tensor.name: tensor for tensor in (*main.initializer, *graph.initializer)}
    constants |= {n.output[0]: a.t for n in nodes if n.op_type == "Constant" for a in n.attribute}
    table, axes = constants.get(cut.input[0]), constants.get("".join(cut.input[3:4]))
    if table is None or len(table.dims) != 2 or table.dims[0] > _MOST_POSITIONS:
        return False
    if axes is None or is_external(axes) or list(axes.dims) != [1]:
        return False
    if numpy_helper.to_array(axes)[0] or [user.op_type for user in users] != ["Add"]:
        return False
    writer = _Writer(types[joins[0].input[0]], "main" if graph is main else graph.output[0].name)
    hidden, moved = {node.output[0] for node in softmaxes}, users[0].output[0]
    for node in graph.node:
        if hidden & {*node.output}:
            writer.hide_padding(node)
        elif moved in node.output:
            writer.move_positions(node, cut, table.dims[0])
        else:
            writer.keep(node)
    del graph.node[:]
    graph.node.extend(writer.nodes)
    return True


def _follow(nodes: list[NodeProto], through: frozenset[str], starts: Iterable[str]) -> set[str]:
    """These values, and those that such ops make of them."""
    found = set(starts)
    for node in nodes:
        if node.op_type in through and found.intersection(node.input):
            found.add(node.output[0])
    return found


class _Writer:
    """The nodes of an edited graph. Each new one works for a mask of one row and one column too."""

    def __init__(self, element: int, scope: str) -> None:
        self.nodes: list[NodeProto] = []
        self._prefix = f"{OWN_MASK.name}/{scope}"
        mask = OWN_MASK.name
        self._minus_one = self._constant([-1])
        self._rows = self._add("Gather", self._add("Shape", mask), self._constant([0]))
        self._padding = self._add("ArgMax", mask, axis=1)  # The place of the first one.
        bias = self._add("Cast", self._add("Log", mask), to=element)  # Zero, or minus infinity.
        self._bias = self._add("Reshape", bias, self._constant([0, 1, -1]))

    def keep(self, node: NodeProto) -> NodeProto:
        self.nodes.append(copy := NodeProto())
        copy.CopyFrom(node)
        return copy

    def hide_padding(self, softmax: NodeProto) -> None:
        """Its scores have their rows first, perhaps in one axis with the heads."""
        shape = self._add("Shape", scores := softmax.input[0])
        length = self._add("Gather", shape, self._minus_one)
        by_row = self._add("Concat", self._rows, self._minus_one, length, axis=0)
        biased = self._add("Add", self._add("Reshape", scores, by_row), self._bias)
        restored = self._add("Reshape", biased, shape)
        self.keep(softmax).input[0] = restored

    def move_positions(self, add: NodeProto, cut: NodeProto, size: int) -> None:
        places = self._add("Slice", self._constant(range(size)), *cut.input[1:])
        own = self._add("Gather", cut.input[0], self._add("Sub", places, self._padding))
        total = self._add("Add", *(own if name == cut.output[0] else name for name in add.input))
        self._add("Reshape", total, self._add("Shape", self._add("Add", *add.input)))
        self.nodes[-1].output[0] = add.output[0]

    def _constant(self, numbers: Iterable[int]) -> str:
        return self._add("Constant", value=numpy_helper.from_array(np.array([*numbers], np.int64)))

    def _add(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self._prefix}/{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], **attributes))
        return name
