"""Whether a model's ops would be the same if they were destroyed and set up again."""

from collections.abc import Iterable

import msgspec
from onnx import ModelProto

from opstage import _core
from opstage.loader.graph.traverse import op_of, walk
from opstage.loader.ops.registry import BoundNode, Registry
from opstage.loader.packages.package import NodeState
from opstage.options import Batching

_RANDOM = frozenset(
    "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike".split()
)
"""Each node has a generator, which a new session would start from the same seed again."""


class OpStates(msgspec.Struct, frozen=True):
    why_stateful: str
    """Why its answers may depend on earlier requests. Empty if they cannot."""
    prepared: dict[str, NodeState] = {}
    """Otherwise, what its ops serialize, by the paths of their nodes."""


def why_stateful(proto: ModelProto | None, registry: Registry, batching: Batching | None) -> str:
    """Only `row_wise` promises that an op remembers nothing. `serialize` may leave things out."""
    vouched = batching.row_wise if batching else ()
    for offer in (node.offer for node in registry.nodes):
        if not (offer.row_wise or str(offer) in vouched):
            return f"op {offer} is not declared row_wise, so it may have state"
    for origin, _ in registry.ort_libraries:
        return f"the ops of {origin} may have state"
    if proto is None:
        return "it is in the .ort format, whose ops cannot be checked for state"
    for nodes in proto.graph.node, *(function.node for function in proto.functions):
        for _, node in walk(nodes):
            domain, name = op_of(node)
            if not domain and (name in _RANDOM or (name == "Dropout" and any(node.input[2:]))):
                return f"op {name} has a random generator"
    return ""


def save_states(stateful: str, nodes: Iterable[BoundNode]) -> OpStates:
    """Blocks, and runs the ops' code."""
    prepared = {}
    for node in () if stateful else nodes:
        if getattr(node.offer.op, "has_state", False):
            try:
                data = node.native.serialize()
            except _core.Error as error:
                return OpStates(f"op {node.offer} cannot be serialized: {error}")
            prepared[node.path] = NodeState(node.offer.domain, node.offer.name, data)
    return OpStates(stateful, prepared)
