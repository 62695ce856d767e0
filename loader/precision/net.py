"""A graph in a form that is easy to match and to edit. The model itself is never changed."""

import math
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from opstage.loader.graph.traverse import subgraphs, walk
from opstage.loader.graph.weights import to_array
from opstage.loader.precision.products import Floats, Product
from opstage.loader.precision.shapes import Shapes
from opstage.loader.proof.dims import Shape
from opstage.loader.proof.facts import Fact
from opstage.loader.proof.flow import in_order
from opstage.loader.store.store import WeightLease

TUNED = "opstage.tuned"
LINEAR, ATTENTION = f"{TUNED}::Linear", f"{TUNED}::Attention"
X, FIRST, SECOND, RESIDUAL, PRE_SCALE, PRE_BIAS, POST_SCALE, POST_BIAS, MASK = range(9)
"""The inputs of a Linear node."""

_STANDARD = "", "ai.onnx"
_ENGINE_DOMAINS = *_STANDARD, "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc", TUNED


@dataclass(eq=False)
class Node:
    op: str
    """Outside the standard domain, it is "domain::Name"."""
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)
    products: tuple[Product, ...] = ()
    """Of a Linear node. They become its packed inputs when the graph is written."""
    proto: NodeProto | None = None
    """If it is one of the model's own."""
    bodies: list["Net"] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.op.rpartition("::")[2]

    @property
    def is_custom(self) -> bool:
        return self.op.rpartition("::")[0] not in _ENGINE_DOMAINS

    @property
    def reads(self) -> list[str]:
        """With what its subgraphs take from outside."""
        return [*filter(None, self.inputs), *(n for body in self.bodies for n in body.captured)]

    def input(self, index: int) -> str:
        return self.inputs[index] if index < len(self.inputs) else ""


class Net:
    """One graph. Its nodes are in no order, and those that nothing reads any more drop out."""

    def __init__(
        self,
        graph: GraphProto,
        outer: Mapping[str, TensorProto | None],
        shapes: Shapes,
        weights: WeightLease,
        added: dict[str, TensorProto | None],
    ) -> None:
        """`outer` has the enclosing graphs' constants, and None for the names that hide one."""
        self.weights, self.opset, self._added = weights, shapes.opset, added
        self.nodes: dict[Node, None] = {}
        self.facts: dict[str, Fact] = {}
        self.outputs = [value.name for value in graph.output]
        self._makers: dict[str, Node] = {}
        self._readers: dict[str, list[Node]] = defaultdict(list)
        self._own: dict[str, TensorProto | None] = {t.name: t for t in graph.initializer}
        self._own |= dict.fromkeys(value.name for value in graph.input)
        self._own |= dict.fromkeys(name for node in graph.node for name in node.output)
        self._constants = ChainMap(self._own, dict(outer), added)
        for proto in graph.node:
            op = proto.op_type if proto.domain in _STANDARD else f"{proto.domain}::{proto.op_type}"
            attributes = {a.name: helper.get_attribute_value(a) for a in proto.attribute if a.type}
            bodies = [Net(g, self._constants, shapes, weights, added) for _, g in subgraphs(proto)]
            self.facts |= shapes.around(proto)
            self.put(Node(op, [*proto.input], [*proto.output], attributes, (), proto, bodies))

    @staticmethod
    def of(model: ModelProto, weights: WeightLease) -> "Net":
        return Net(model.graph, {}, Shapes(model), weights, {})

    @property
    def captured(self) -> list[str]:
        names = (*(name for name, readers in self._readers.items() if readers), *self.outputs)
        return [name for name in names if name not in self._own and name not in self._makers]

    def nets(self) -> Iterator["Net"]:
        """Itself and all that it encloses."""
        yield self
        for node in list(self.nodes):
            for body in node.bodies:
                yield from body.nets()

    def find(self, *ops: str) -> Iterator[Node]:
        """The nodes of these ops, less those that edits drop meanwhile."""
        return (node for node in list(self.nodes) if node.op in ops and node in self.nodes)

    def maker(self, name: str, *ops: str) -> Node | None:
        node = self._makers.get(name)
        return node if node and (node.op in ops or not ops) else None

    def readers(self, name: str) -> list[Node]:
        return list(dict.fromkeys(self._readers[name]))

    def sole_reader(self, name: str, *ops: str, but: str = "") -> Node | None:
        """The one node that reads a value, and once only. Nodes of the op `but` do not count."""
        readers = [node for node in self._readers[name] if node.op != but]
        if len(readers) != 1 or name in self.outputs:
            return None
        return readers[0] if readers[0].op in ops or not ops else None

    def shape(self, name: str) -> Shape | None:
        if (tensor := self.tensor(name)) is not None:
            return tuple(tensor.dims)
        return self.facts[name].shape if name in self.facts else None

    def know(self, name: str, shape: Shape) -> None:
        self.facts[name] = Fact(TensorProto.FLOAT, shape)

    def tensor(self, name: str) -> TensorProto | None:
        """A float32 constant."""
        tensor = self._constants.get(name)
        return tensor if tensor is not None and tensor.data_type == TensorProto.FLOAT else None

    def vector(self, name: str, size: int, rank: int = 1) -> Floats | None:
        """A constant that spreads over a last axis of this size, and has at most `rank` axes."""
        tensor = self.tensor(name)
        if tensor is None or len(tensor.dims) > rank or math.prod(tensor.dims[:-1]) != 1:
            return None
        if math.prod(tensor.dims) not in (1, size):
            return None
        return np.broadcast_to(to_array(self.weights, tensor).ravel(), size)

    def scalar(self, name: str, rank: int = 1) -> float | None:
        return None if (found := self.vector(name, 1, rank)) is None else float(found[0])

    def integers(self, node: Node, index: int, attribute: str) -> list[int] | None:
        """What was an attribute in older opsets, and is now an input."""
        if not node.input(index):
            return list(node.attributes.get(attribute, ()))
        tensor = self._constants.get(node.inputs[index])
        return None if tensor is None else to_array(self.weights, tensor).ravel().tolist()

    def put(self, node: Node) -> None:
        """Add a node, in place of those that made its outputs."""
        replaced = [self._makers[name] for name in node.outputs if name in self._makers]
        self.nodes[node] = None
        self._makers |= {name: node for name in node.outputs if name}
        for name in node.reads:
            self._readers[name].append(node)
        while replaced:
            replaced += self._drop_if_unread(replaced.pop())

    def add(self, op: str, *inputs: str, like: str = "", **attributes: Any) -> str:
        """Add a node, and name its output, which has the shape of the value `like`."""
        self.put(Node(op, list(inputs), [name := self.new_name(like)], attributes))
        return name

    def constant(self, array: np.ndarray[Any, Any]) -> str:
        name = self.new_name()
        self._added[name] = numpy_helper.from_array(array, name)
        return name

    def new_name(self, like: str = "") -> str:
        self._added[name := f"{TUNED}.{len(self._added)}"] = None
        if like in self.facts:
            self.facts[name] = self.facts[like]
        return name

    def write(self, graph: GraphProto, finish: Callable[[Node], NodeProto]) -> None:
        """Put its nodes in a copy of the graph that it was made from. `finish` spells ours."""
        draft = GraphProto()
        for node in self.nodes:
            draft.node.append(finish(node) if node.proto is None else node.proto)
            for body, (_, inner) in zip(node.bodies, subgraphs(draft.node[-1]), strict=True):
                body.write(inner, finish)
        del graph.node[:]
        graph.node.extend(in_order(draft))
        drop_unread(graph)
        # The tuned ops infer no shapes, and a custom op's `infer_shapes` may count on a rank.
        declared = {value.name for value in (*graph.value_info, *graph.output)}
        for name in (name for node in self.find(LINEAR, ATTENTION) for name in node.outputs):
            if name not in declared and (shape := self.shape(name)) is not None:
                sizes = [dim if isinstance(dim, int) else None for dim in shape]
                graph.value_info.append(
                    helper.make_tensor_value_info(name, TensorProto.FLOAT, sizes)
                )

    @property
    def added(self) -> list[TensorProto]:
        """The constants that edits have made, in any graph. They belong in the main one."""
        return [tensor for tensor in self._added.values() if tensor is not None]

    def _drop_if_unread(self, node: Node) -> list[Node]:
        """Returns the nodes that may have lost their last reader."""
        own = [name for name in node.outputs if self._makers.get(name) is node]
        needed = any(self._readers[name] or name in self.outputs for name in own)
        if needed or node.is_custom or node.bodies or node not in self.nodes:
            return []
        del self.nodes[node]
        for name in own:
            del self._makers[name]
        for name in node.reads:
            self._readers[name].remove(node)
        return [self._makers[name] for name in node.reads if name in self._makers]


def drop_unread(graph: GraphProto) -> None:
    """Remove the initializers that nothing reads."""
    read = {value.name for value in (*graph.input, *graph.output)}
    for _, node in walk(graph.node):
        read.update(node.input, (v.name for _, body in subgraphs(node) for v in body.output))
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in read:
            del graph.initializer[index]
