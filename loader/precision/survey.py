"""What the check and the report need to know of a rewritten graph."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from onnx import ModelProto

from opstage.loader.graph.traverse import subgraphs, walk
from opstage.loader.precision.net import ATTENTION, LINEAR, TUNED, Net, Node, X, drop_unread
from opstage.loader.precision.products import Product
from opstage.loader.precision.shapes import TYPICAL_SIZE, elements
from opstage.loader.proof.dims import Shape
from opstage.loader.proof.facts import WHOLE

_RANDOM = frozenset(
    "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike".split()
)
_SAME_BITS = frozenset(
    """Abs Add Cast Clip Concat Constant ConstantOfShape Div Expand Flatten Gather GatherElements
    GatherND Identity If Less Max Min Mul Neg Pad Range Reciprocal Relu Reshape ScatterND Shape
    Slice Split Sqrt Squeeze Sub Tile Transpose Trilu Unsqueeze Where Linear LayerNormalization
    SimplifiedLayerNormalization SkipLayerNormalization SkipSimplifiedLayerNormalization
    EmbedLayerNormalization""".split()
)
"""Ops that give a row the same bits wherever it lies, and however many others there are."""
_MOVES = "Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten"


class Reach(NamedTuple):
    """How much of a graph can be run to check it. A custom op may have state, so none is run."""

    outputs: list[str]
    """The model's own, and the values at which the check has to stop."""
    beyond: set[str]
    """The keys of the products that it may not reach."""
    obstacle: str
    taps: dict[str, str]
    """The input of each product that it reaches outside any subgraph."""


def reach(net: Net) -> Reach:
    obstacles = [node for node in net.nodes if any(map(_is_obstacle, _within(node)))]
    after = _downstream(net, obstacles)
    fed = _downstream(net, (n for n in net.nodes if any(m.products for m in _within(n)))) - after
    ends = [*net.outputs, *(name for node in net.nodes if node in after for name in node.reads)]
    # The values that the rewrite made up are not in the graph to compare with.
    outputs = [n for n in dict.fromkeys(ends) if net.maker(n) in fed and not n.startswith(TUNED)]
    seen = _upstream(net, filter(None, map(net.maker, outputs)))
    beyond = {p.key for n in net.nodes if n not in seen for m in _within(n) for p in m.products}
    beyond |= _keys(net.nodes, set.union) - _keys(net.nodes, set.intersection)
    taps = {p.key: p.parts[0].x for node in net.nodes if node in seen for p in node.products}
    first = next((m for node in obstacles for m in _within(node) if _is_obstacle(m)), None)
    return Reach(outputs, beyond, first.name.rsplit(".", 1)[0] if first else "", taps)


def cut(model: ModelProto, outputs: list[str]) -> ModelProto:
    """A copy that computes only these values."""
    part = ModelProto()
    part.CopyFrom(model)
    graph, needed = part.graph, set(outputs)
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    kept, waiting = set(), list(outputs)
    while waiting:
        if (index := makers.get(waiting.pop())) is not None and index not in kept:
            kept.add(index)
            for _, node in walk([graph.node[index]]):
                waiting += *node.input, *(v.name for _, g in subgraphs(node) for v in g.output)
    for index in reversed(range(len(graph.node))):
        if index not in kept:
            del graph.node[index]
    del graph.output[:]
    for name in sorted(needed):
        graph.output.add(name=name)
    drop_unread(graph)
    return part


def may_not_end(net: Net) -> bool:
    """Whether it has a loop that only its data can stop."""
    return any(not node.input(0) for each in net.nets() for node in each.find("Loop"))


def table_sizes(top: Net) -> dict[str, int]:
    """For each value that picks rows from a table of weights, how many rows there are."""
    sizes: dict[str, int] = {}
    for net in top.nets():
        for node in net.find("Gather", "com.microsoft::EmbedLayerNormalization"):
            table, name = node.inputs[:2] if node.op == "Gather" else node.inputs[2::-2]
            if (tensor := net.tensor(table)) is None or node.attributes.get("axis"):
                continue
            while move := net.maker(name, *_MOVES):
                name = move.inputs[0]
            sizes[name] = min(*tensor.dims[:1], sizes.get(name, 1 << 62), 1 << 62)
    return sizes


def widths(net: Net) -> dict[tuple[str, int], int]:
    """The size that an axis of a value must have, to fit the weights that it meets."""
    found = {(node.inputs[X], -1): node.products[0].depth for node in net.find(LINEAR)}
    for node in net.nodes:
        if node.name.endswith("Conv") and (tensor := net.tensor(node.input(1))) is not None:
            found[node.inputs[0], 1] = tensor.dims[1] * node.attributes.get("group", 1)
    return found


def unsteady_op(top: Net) -> str:
    """An op before a product whose last bit may depend on the batch, which rounding enlarges."""
    facts = {name: fact for net in top.nets() for name, fact in net.facts.items()}
    for net in top.nets():
        rounding = (node for node in net.nodes if any(m.products for m in _within(node)))
        before = _upstream(net, rounding)
        for node in (m for n in net.nodes if n in before for m in _within(n)):
            fact = facts.get(node.outputs[0])
            whole = fact is not None and fact.dtype in WHOLE
            if not (node.name in _SAME_BITS or node.op == ATTENTION or whole):
                return node.name
    return ""


def arithmetic(top: Net) -> Iterator[tuple[Product | Node | None, int]]:
    """The multiplications of each product, of each node's attention, and of what is not ours."""
    for net in top.nets():
        for node in net.nodes:
            first, second = (net.shape(node.input(index)) for index in (0, 1))
            result = net.shape(node.outputs[0]) if node.outputs else None
            if node.op == LINEAR:
                first = net.shape(node.inputs[X]) or (TYPICAL_SIZE, TYPICAL_SIZE, 1)
                rows = elements(first[:-1])
                yield from ((p, rows * p.depth * p.columns) for p in node.products)
                if "heads" in node.attributes:
                    yield node, rows * elements(first[1:2]) * node.products[0].columns * 2 // 3
            elif node.op == ATTENTION and result:
                yield node, 2 * elements(result) * elements((second or result)[1:2])
            elif result:
                yield None, elements(result) * _depth(node, first or (), second or ())


def _depth(node: Node, first: Shape, second: Shape) -> int:
    """How many multiplications go into each element of one of ONNX Runtime's results."""
    if node.name.endswith(("MatMul", "Gemm", "MatMulNBits", "MatMulInteger")):
        return elements(first[-2:-1] if node.attributes.get("transA") else first[-1:])
    if node.name in ("Conv", "FusedConv", "ConvTranspose"):
        return elements(second[1:])
    if node.op == "com.microsoft::Attention":
        return 3 * elements(first[-1:]) + 2 * elements(first[1:2])
    return 2 * elements(first[1:2]) if node.name.endswith("Attention") else 0


def _is_obstacle(node: Node) -> bool:
    return node.is_custom or node.op in _RANDOM


def _within(node: Node) -> Iterator[Node]:
    yield node
    yield from (inner for body in node.bodies for net in body.nets() for inner in net.nodes)


def _keys(nodes: Iterable[Node], merge: Callable[..., set[str]]) -> set[str]:
    """Those of their products. `merge` joins what the branches of one node have."""
    found = set()
    for node in nodes:
        found |= {product.key for product in node.products}
        if node.bodies:
            found |= merge(*(_keys(body.nodes, merge) for body in node.bodies))
    return found


def _downstream(net: Net, nodes: Iterable[Node]) -> set[Node]:
    return _reached(nodes, lambda n: (r for name in n.outputs if name for r in net.readers(name)))


def _upstream(net: Net, nodes: Iterable[Node]) -> set[Node]:
    return _reached(nodes, lambda n: filter(None, map(net.maker, n.reads)))


def _reached(nodes: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += neighbours(node)
    return found
