"""Visit the graphs, nodes and tensors of a model, however deeply they are nested."""

import time
from collections.abc import Iterable, Iterator

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto


def op_key(domain: str, name: str) -> tuple[str, str]:
    """What identifies an op. The standard domain has two spellings; this gives ""."""
    return "" if domain == "ai.onnx" else domain, name


def op_of(node: NodeProto) -> tuple[str, str]:
    return op_key(node.domain, node.op_type)


def as_text(name: str | bytes) -> str:
    """Protobuf gives bytes for a name that is not UTF-8. `open_graph` reports the error."""
    return name if isinstance(name, str) else name.decode()


def subgraphs(node: NodeProto) -> Iterator[tuple[str, GraphProto]]:
    """The graphs in a node's attributes, each with its step in a path."""
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.name, attribute.g
        for index, graph in enumerate(attribute.graphs):
            yield f"{attribute.name}[{index}]", graph


def graphs(top: GraphProto) -> list[GraphProto]:
    """This graph, and all that are nested in it."""
    return [top, *(graph for _, node in walk(top.node) for _, graph in subgraphs(node))]


def walk(nodes: Iterable[NodeProto], prefix: str = "") -> Iterator[tuple[str, NodeProto]]:
    """These nodes and those of their subgraphs, each with a path such as "3/then_branch/0"."""
    for index, node in enumerate(_paced(nodes)):
        yield f"{prefix}{index}", node
        for step, graph in subgraphs(node):
            yield from walk(graph.node, f"{prefix}{index}/{step}/")


def tensors(model: ModelProto) -> Iterator[tuple[TensorProto, bool]]:
    """Every tensor, and whether it is a weight: a dense initializer, or a Constant's value."""
    yield from _graph_tensors(model.graph)
    for function in model.functions:
        yield from _attribute_tensors(function.attribute_proto, False)
        yield from _node_tensors(function.node)


def _paced(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """Offers the GIL as it goes, or each system call of the event loop would wait 5 ms for it."""
    for count, node in enumerate(nodes, 1):
        if count % 128 == 0:
            time.sleep(0)
        yield node


def _graph_tensors(graph: GraphProto) -> Iterator[tuple[TensorProto, bool]]:
    yield from ((tensor, True) for tensor in graph.initializer)
    for sparse in graph.sparse_initializer:
        yield from ((sparse.values, False), (sparse.indices, False))
    yield from _node_tensors(graph.node)


def _node_tensors(nodes: Iterable[NodeProto]) -> Iterator[tuple[TensorProto, bool]]:
    for node in _paced(nodes):
        yield from _attribute_tensors(node.attribute, op_of(node) == ("", "Constant"))


def _attribute_tensors(
    attributes: Iterable[AttributeProto], weight: bool
) -> Iterator[tuple[TensorProto, bool]]:
    for attribute in attributes:
        if attribute.HasField("t"):
            yield attribute.t, weight
        elif attribute.HasField("g"):
            yield from _graph_tensors(attribute.g)
        elif attribute.HasField("sparse_tensor"):
            sparse = attribute.sparse_tensor
            yield from ((sparse.values, False), (sparse.indices, False))
        elif attribute.type not in (AttributeProto.INT, AttributeProto.INTS):
            yield from ((tensor, False) for tensor in attribute.tensors)
            for sparse in attribute.sparse_tensors:
                yield from ((sparse.values, False), (sparse.indices, False))
            for graph in attribute.graphs:
                yield from _graph_tensors(graph)
