"""Find the inputs of a node whose values are fixed in the graph."""

from collections import ChainMap
from collections.abc import Container, Iterator, Mapping

import numpy as np
from onnx import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    helper,
    numpy_helper,
)

from opstage.errors import LoadError
from opstage.loader.graph.copy import Graph
from opstage.loader.graph.traverse import op_of, subgraphs
from opstage.loader.graph.weights import to_array
from opstage.loader.store.store import WeightLease

_Held = TensorProto | SparseTensorProto | AttributeProto
FIRST_WITH_DEFAULTS = 4
"""Before this IR version, every initializer is listed as an input, and none can be overridden."""
_LITERALS = {"float": TensorProto.FLOAT, "int": TensorProto.INT64, "string": TensorProto.STRING}


def constant_inputs(graph: Graph, paths: Container[str]) -> dict[str, dict[int, TensorProto]]:
    """For the nodes at these paths, each input that no caller can change, by its index."""
    assert graph.proto
    found: dict[str, dict[int, TensorProto]] = {}
    for path, node, scope in _scopes(graph.proto, graph.proto.graph, ChainMap(), ""):
        for index, name in enumerate(node.input if path in paths else ()):
            if name and (held := scope.get(name)) is not None:
                try:
                    found.setdefault(path, {})[index] = _dense(graph.weights, held)
                except (LookupError, MemoryError, TypeError, ValueError) as error:
                    raise LoadError(
                        f"constant {name!r} of model {graph.label!r} cannot be read: {error}"
                    ) from error
    return found


def _scopes(
    model: ModelProto, graph: GraphProto, outer: ChainMap[str, _Held | None], prefix: str
) -> Iterator[tuple[str, NodeProto, Mapping[str, _Held | None]]]:
    """Each node with the names that it can see. One that is no constant hides an outer one."""
    own: dict[str, _Held | None] = {tensor.name: tensor for tensor in graph.initializer}
    own |= {sparse.values.name: sparse for sparse in graph.sparse_initializer}
    for value in graph.input:
        if model.ir_version >= FIRST_WITH_DEFAULTS or value.name not in own:
            own[value.name] = None
    scope = outer.new_child(own)
    for node in graph.node:
        own.update(dict.fromkeys(node.output))
        if len(node.output) == 1 and op_of(node) == ("", "Constant") and len(node.attribute) == 1:
            own[node.output[0]] = node.attribute[0]
        elif len(node.output) == len(node.input) == 1 and op_of(node) == ("", "Identity"):
            own[node.output[0]] = scope.get(node.input[0])  # Exporters share equal weights so.
    for index, node in enumerate(graph.node):
        yield f"{prefix}{index}", node, scope
        for step, inner in subgraphs(node):
            yield from _scopes(model, inner, scope, f"{prefix}{index}/{step}/")


def _dense(weights: WeightLease, held: _Held) -> TensorProto:
    if isinstance(held, TensorProto):
        return held
    if isinstance(held, SparseTensorProto):
        values, indices = to_array(weights, held.values), to_array(weights, held.indices)
        array = np.full(tuple(held.dims), "" if values.dtype == object else 0, values.dtype)
        if indices.ndim == 1:
            array.flat[indices] = values
        else:
            array[tuple(indices.T)] = values
        return numpy_helper.from_array(array)
    value = helper.get_attribute_value(held)
    if isinstance(value, TensorProto | SparseTensorProto):
        return _dense(weights, value)
    kind = _LITERALS[held.name.removeprefix("value_").removesuffix("s")]
    if isinstance(value, list):
        return helper.make_tensor("", kind, [len(value)], value)
    return helper.make_tensor("", kind, [], [value])
