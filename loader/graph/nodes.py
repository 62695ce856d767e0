"""Find the nodes of a graph that opstage must treat specially."""

from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import AttributeProto, ModelProto, NodeProto, TensorProto, helper

from opstage.errors import LoadError
from opstage.loader.graph.copy import Graph
from opstage.loader.graph.inline import inline_functions, local_functions, reachable_nodes
from opstage.loader.graph.traverse import op_of, subgraphs, walk
from opstage.loader.graph.weights import to_array
from opstage.loader.store.store import WeightLease

Attribute = int | float | str | bytes | list[Any] | np.ndarray[Any, Any]

# For each op, which output may take which input's buffer. ONNX Runtime's kernels for these either
# declare it (`MayInplace`, `Alias`) or test for a shared buffer.
_IN_PLACE = {
    ("com.microsoft", "GroupQueryAttention"): ((1, 3), (2, 4)),
    **dict.fromkeys(
        (("", op) for op in ("TensorScatter", "ScatterND", "ScatterElements", "Scatter")), ((0, 0),)
    ),
    **dict.fromkeys(
        (("", op) for op in ("Identity", "Clip", "Relu", "LeakyRelu", "Sigmoid", "Tanh")), ((0, 0),)
    ),
}


@dataclass(frozen=True, eq=False)
class OpNode:
    """A node of one of the model's own ops."""

    proto: NodeProto
    """The node inside the graph: edits to it are edits to the model."""
    path: str
    """Its identity, by subgraph and index: "3/then_branch/0"."""
    label: str
    """Its name, or its path if it has none."""
    attributes: dict[str, Attribute]
    constants: dict[int, TensorProto] = field(default_factory=dict)
    """The inputs that the graph fixes, by index, if its op reads them."""


def find_nodes(graph: Graph, ops: Container[tuple[str, str]]) -> list[OpNode]:
    """Every node of these ops, in any subgraph.

    Local functions that use them are inlined first, and missing opset imports are added.
    """
    model = graph.proto
    if model is None:
        return []
    inline_functions(model, lambda node: op_of(node) in ops)
    found = []
    imported = {opset.domain for opset in model.opset_import} | {"", "ai.onnx"}
    for path, node in walk(model.graph.node):
        if op_of(node) not in ops:
            continue
        found.append(read_node(graph.label, graph.weights, node, path))
        if node.domain not in imported:
            imported.add(node.domain)
            model.opset_import.append(helper.make_opsetid(node.domain, 1))
    return found


def read_node(model: str, weights: WeightLease, node: NodeProto, path: str) -> OpNode:
    label = node.name or path
    attributes = {}
    for attribute in node.attribute:
        try:
            attributes[attribute.name] = _value(weights, attribute)
        except (ValueError, TypeError, KeyError) as error:
            raise LoadError(
                f"attribute {attribute.name!r} of {node.op_type} node {label!r} in model "
                f"{model!r} cannot be read: {error}"
            ) from error
    return OpNode(node, path, label, attributes)


def used_ops(proto: ModelProto) -> set[tuple[str, str]]:
    """The domain and name of each op in use. A local function counts as the ops in its body."""
    functions = local_functions(proto)
    return {
        op_of(node)
        for node in reachable_nodes(proto.graph.node, functions)
        if (node.domain, node.op_type, node.overload) not in functions
    }


def in_place_pairs(proto: ModelProto) -> set[tuple[str, str]]:
    """Each (output, input) where the output may be written over that input's own buffer."""
    graph = proto.graph
    inputs, outputs = {v.name for v in graph.input}, {v.name for v in graph.output}
    readers = Counter(outputs)
    for _, node in walk(graph.node):
        if op_of(node) not in (("", "Shape"), ("", "Size")):
            readers.update(node.input)
        for _, body in subgraphs(node):
            readers.update(value.name for value in body.output)
    return {
        (node.output[made], node.input[read])
        for node in graph.node
        for made, read in _IN_PLACE.get(op_of(node), ())
        if made < len(node.output) and node.output[made] in outputs
        if read < len(node.input) and node.input[read] in inputs and readers[node.input[read]] == 1
    }


def _value(weights: WeightLease, attribute: AttributeProto) -> Attribute:
    match attribute.type:
        case AttributeProto.INT:
            return int(attribute.i)
        case AttributeProto.FLOAT:
            return float(attribute.f)
        case AttributeProto.STRING:
            return _texts([attribute.s])[0]
        case AttributeProto.TENSOR:
            return to_array(weights, attribute.t)
        case AttributeProto.INTS:
            return list(attribute.ints)
        case AttributeProto.FLOATS:
            return list(attribute.floats)
        case AttributeProto.STRINGS:
            return _texts(attribute.strings)
        case AttributeProto.TENSORS:
            return [to_array(weights, tensor) for tensor in attribute.tensors]
    kind = AttributeProto.AttributeType.Name(attribute.type).lower()
    raise TypeError(f"its type is {kind}, and ops take numbers, strings, tensors and lists")


def _texts(values: Iterable[bytes]) -> list[str] | list[bytes]:
    """Text if all of it is UTF-8: exporters keep binary data in string attributes too."""
    try:
        return [value.decode() for value in values]
    except UnicodeDecodeError:
        return list(values)
