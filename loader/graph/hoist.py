"""Move the stored initializers of subgraphs to the main graph, where sessions can borrow them."""

import itertools
from collections.abc import Iterator

from onnx import GraphProto, ModelProto

from opstage.loader.graph.traverse import op_of, subgraphs, walk
from opstage.loader.graph.weights import is_external


def hoist(model: ModelProto) -> None:
    """One that is also its subgraph's input or output stays."""
    names = (f"opstage.hoisted.{number}" for number in itertools.count())
    nested = [graph for _, node in walk(model.graph.node) for _, graph in subgraphs(node)]
    taken = {tensor.name for tensor in model.graph.initializer}
    for graph in nested:
        _hoist(graph, model.graph, (name for name in names if name not in taken))


def _hoist(graph: GraphProto, main: GraphProto, names: Iterator[str]) -> None:
    ends = {value.name for value in (*graph.input, *graph.output)}
    renamed = {}
    for index, node in reversed(list(enumerate(graph.node))):
        constant = op_of(node) == ("", "Constant") and len(node.attribute) == len(node.output) == 1
        if constant and is_external(value := node.attribute[0].t) and node.output[0] not in ends:
            value.name = node.output[0]
            graph.initializer.append(value)
            del graph.node[index]
    for index, tensor in reversed(list(enumerate(graph.initializer))):
        if is_external(tensor) and tensor.name not in ends:
            renamed[tensor.name] = name = next(names)
            tensor.name = name
            main.initializer.append(tensor)
            del graph.initializer[index]
    _rename(graph, renamed)


def _rename(graph: GraphProto, renamed: dict[str, str]) -> None:
    for node in graph.node if renamed else ():
        node.input[:] = [renamed.get(name, name) for name in node.input]
        for _, inner in subgraphs(node):
            own = {value.name for value in inner.input} | {each.name for each in inner.initializer}
            _rename(inner, {old: new for old, new in renamed.items() if old not in own})
