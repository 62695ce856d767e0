"""One model's ops: what its libraries and classes offer, and an instance for each node.

Everything here blocks, and may run the ops' own code.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from onnx import NodeProto, TensorProto, helper

from opstage import _core
from opstage.errors import LoadError
from opstage.loader.graph.constants import constant_inputs
from opstage.loader.graph.copy import Graph
from opstage.loader.graph.encode import encode
from opstage.loader.graph.nodes import Attribute, OpNode, find_nodes, read_node
from opstage.loader.graph.shapes import fix_shapes
from opstage.loader.graph.traverse import op_key, op_of
from opstage.loader.graph.weights import is_external, location_of
from opstage.loader.libraries.bundle import Bundle
from opstage.loader.libraries.library import turns_of
from opstage.loader.ops.constants import Constants, check_types, prepare_native
from opstage.loader.ops.ort_ops import check_distinct
from opstage.loader.ops.python_ops import Instance, declaration_of, reads_constants
from opstage.loader.ops.signature import OpSignature
from opstage.loader.packages.package import NodeState
from opstage.loader.store.store import WeightLease

DOMAIN = "opstage.node"
"""In the graph that ONNX Runtime gets, each node of ours has an op type of its own, in here."""


@dataclass(frozen=True)
class Offer:
    """An op, and where it comes from."""

    domain: str
    name: str
    signature: OpSignature
    op: _core.Op | type
    origin: str
    row_wise: bool
    """Whether its author says that it keeps rows apart, and may see a row twice."""
    digest: str | None = None
    """Of its library; None for an op in Python."""
    turns: _core.Turns | None = None
    """Likewise."""

    @property
    def reads_constants(self) -> bool:
        return reads_constants(self.op) if isinstance(self.op, type) else self.op.reads_constants

    def __str__(self) -> str:
        return f"{self.domain}::{self.name}"


@dataclass(frozen=True)
class BoundNode:
    """A node of the graph, and its op's instance."""

    path: str
    label: str
    op_type: str
    """What the graph now calls its op, in `DOMAIN`. No other node has the same."""
    offer: Offer
    attributes: dict[str, Attribute]
    native: _core.Node


class SavedNode(msgspec.Struct, frozen=True, array_like=True):
    """A node as it was before the graph was pointed at its instance."""

    path: str
    proto: bytes
    blobs: list[str]
    """Those that hold its large attributes and constants."""
    constants: dict[int, bytes]


class Registry:
    """The ops that one model listed, and no others."""

    def __init__(
        self, libraries: Iterable[tuple[Bundle, _core.Library]], classes: Iterable[type]
    ) -> None:
        self.offers: dict[tuple[str, str], Offer] = {}
        self.ort_libraries: list[tuple[str, _core.Library]] = []
        self.nodes: list[BoundNode] = []
        self._copied: list[str] = []
        """Those of `ort_libraries` that run from a private copy."""
        for bundle, handle in libraries:
            self._add_library(bundle, handle)
        for cls in dict.fromkeys(classes):
            of = declaration_of(cls)
            origin = f"class {cls.__module__}.{cls.__qualname__}"
            self._add(Offer(of.domain, of.name, of.signature, cls, origin, of.row_wise))

    def check(self, environment: _core.Environment) -> None:
        """Refuse libraries for ONNX Runtime that clash with each other, or with the other ops."""
        origins = {op: offer.origin for op, offer in self.offers.items()}
        check_distinct(environment, self.ort_libraries, origins)

    @contextmanager
    def explaining(self, label: str) -> Iterator[None]:
        """In the block, ONNX Runtime's errors become `LoadError`, in the user's terms."""
        try:
            yield
        except _core.Error as error:
            reason = self._explain(error)
            raise LoadError(f"cannot load model {label!r}: {reason}") from error.__cause__

    def bind(
        self,
        graph: Graph,
        states: Mapping[str, NodeState],
        made: list[_core.Node],
        abandoned: Callable[[], bool] = lambda: False,
        static_shapes: Mapping[str, Sequence[int]] | None = None,
    ) -> list[SavedNode]:
        """Give each node of these ops a ready instance, and point the graph at it.

        Instances are added to `made` as they come, so that they can be destroyed after a failure.
        The wait for another model's set-up of the same library ends once `abandoned()`.
        """
        if graph.proto is None and (self.offers or static_shapes is not None):
            raise LoadError(
                f"model {graph.label!r} is in the .ort format, which cannot be edited for "
                "opstage ops or static_shapes; use the .onnx that it was made from"
            )
        if graph.proto and static_shapes is not None:
            fix_shapes(graph.proto, static_shapes)
        found = find_nodes(graph, self.offers)
        self._add_constants(graph, found)
        self._set_up(graph.label, graph.weights, found, states, made, abandoned)
        saved = list(map(_save, found))
        for node, bound in zip(found, self.nodes, strict=True):
            _point_at(node, bound.op_type)
        if found and graph.proto:
            graph.proto.opset_import.append(helper.make_opsetid(DOMAIN, 1))
        return saved

    def restore(
        self,
        label: str,
        weights: WeightLease,
        saved: Sequence[SavedNode],
        states: Mapping[str, NodeState],
        made: list[_core.Node],
        abandoned: Callable[[], bool],
    ) -> None:
        """Make the instances for a graph that `bind` has pointed at others like them."""
        found = [read_node(label, weights, NodeProto.FromString(n.proto), n.path) for n in saved]
        for node, kept in zip(found, saved, strict=True):
            node.constants.update({i: TensorProto.FromString(t) for i, t in kept.constants.items()})
            for tensor in filter(is_external, node.constants.values()):
                weights.map(location_of(tensor))  # One that is missing is no failure of the op's.
        self._set_up(label, weights, found, states, made, abandoned)

    def _add_constants(self, graph: Graph, found: Sequence[OpNode]) -> None:
        readers = {n.path: n for n in found if self.offers[op_of(n.proto)].reads_constants}
        if readers and graph.proto:
            for path, tensors in constant_inputs(graph, readers).items():
                readers[path].constants.update(tensors)

    def _set_up(
        self,
        model: str,
        weights: WeightLease,
        found: Sequence[OpNode],
        states: Mapping[str, NodeState],
        made: list[_core.Node],
        abandoned: Callable[[], bool],
    ) -> None:
        keys = {node.path: op_of(node.proto) for node in found}
        for path, state in states.items():
            if keys.get(path) != op_key(state.domain, state.name):
                raise LoadError(
                    f"package {model!r} has state for op {state.domain}::{state.name} at "
                    f"node {path}, and its graph has no such node"
                )
        for index, node in enumerate(found):
            offer = self.offers[op_of(node.proto)]
            label = f"op {offer} (node {node.label!r})"
            unique = f"{offer.name}.{index}"
            try:
                saved = states.get(node.path)
                native = _instantiate(offer, node, weights, unique, label, saved, made, abandoned)
            except BaseException as error:  # An op that calls sys.exit must not end the runtime.
                cause = None if isinstance(error, _core.Error) else error
                reason = repr(error) if cause and isinstance(offer.op, type) else error
                raise LoadError(f"{label} of {offer.origin} cannot be set up: {reason}") from cause
            self.nodes.append(
                BoundNode(node.path, node.label, unique, offer, node.attributes, native)
            )

    def _explain(self, error: _core.Error) -> str:
        if error.fault == "damaged":
            return "the .ort file is truncated or damaged; copy or convert it again"
        if error.fault == "unknown op":
            offered = [f"{offer} ({offer.origin})" for offer in self.offers.values()]
            offered += (f"whatever {library} registers" for library, _ in self.ort_libraries)
            advice = (
                f". If this process adds the op to {' or '.join(self._copied)} as it runs, as "
                "onnxruntime-extensions' @onnx_op does, a private copy lacks it: list "
                "opstage.Library(path, in_place=True)"
            )
            return (
                f"the graph uses op {error.op}, which neither ONNX Runtime nor this model's ops= "
                f"has; those offer {', '.join(offered) or 'nothing'}"
                f"{advice if self._copied else ''}"
            )
        message, takes = str(error), dict[str, None]()
        for node in self.nodes:
            unique = rf"(?:{DOMAIN}:)?\b{re.escape(node.op_type)}\b"
            message, count = re.subn(unique, str(node.offer).replace("\\", r"\\"), message)
            if count:
                takes[f"; {node.offer} is declared as {node.offer.signature.text!r}"] = None
        return message + "".join(takes)

    def _add_library(self, bundle: Bundle, handle: _core.Library) -> None:
        origin = f"library {bundle.name}"
        try:
            offers = [
                Offer(
                    op.domain,
                    op.name,
                    OpSignature.parse(op.signature),
                    op,
                    origin,
                    op.row_wise,
                    bundle.digest,
                    turns_of(bundle),
                )
                for op in handle.ops()
            ]
        except (_core.Error, ValueError) as error:
            raise LoadError(f"cannot use {origin}: {error}") from None
        for offer in offers:
            self._add(offer)
        if handle.symbol("RegisterCustomOps"):
            self.ort_libraries.append((origin, handle))
            if not bundle.in_place:
                self._copied.append(origin)
        elif not offers:
            raise LoadError(
                f"{origin} defines no ops; declare each with OPSTAGE_OP, or export "
                "RegisterCustomOps for ONNX Runtime"
            )

    def _add(self, offer: Offer) -> None:
        first = self.offers.setdefault(op_key(offer.domain, offer.name), offer)
        if first is not offer:
            raise LoadError(
                f"op {offer} is defined twice, by {first.origin} and by {offer.origin}; list one"
            )


def _instantiate(
    offer: Offer,
    node: OpNode,
    weights: WeightLease,
    unique: str,
    label: str,
    state: NodeState | None,
    made: list[_core.Node],
    abandoned: Callable[[], bool],
) -> _core.Node:
    inputs, outputs = _present(node.proto.input), _present(node.proto.output)
    spec = _core.NodeSpec(
        unique, label, inputs, outputs, offer.signature.overloads(inputs, outputs)
    )
    check_types(node.constants, offer.signature)
    if isinstance(offer.op, type):
        instance = Instance(offer.op, node.attributes)
        infer = instance.infer_shapes if hasattr(offer.op, "infer_shapes") else None
        thread_safe = declaration_of(offer.op).thread_safe
        made.append(_core.Node.python(spec, instance.execute, infer, thread_safe))
        if offer.reads_constants:
            instance.op.prepare(Constants(weights, node.constants))
        elif hasattr(instance.op, "prepare"):
            instance.op.prepare()
        return made[-1]
    attributes = {name: _tensors(value) for name, value in node.attributes.items()}
    assert offer.turns is not None
    made.append(_core.Node.native(spec, offer.op, attributes, offer.turns, abandoned))
    if state:
        made[-1].deserialize(state.data)
    else:
        prepare_native(made[-1], weights, node.constants)
    return made[-1]


def _present(names: Sequence[str]) -> list[bool]:
    present = [bool(name) for name in names]
    while present and not present[-1]:
        present.pop()
    return present


def _tensors(value: Attribute) -> list[np.ndarray[Any, Any]]:
    """The C interface gives every attribute as tensors."""
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(first, np.ndarray):
        arrays = value if isinstance(value, list) else [first]
        return [np.require(array, requirements=("C", "A")) for array in arrays]
    if isinstance(first, str | bytes):
        return [np.array(value, object)]
    return [np.array(value, np.float32 if isinstance(first, float) else np.int64)]


def _save(node: OpNode) -> SavedNode:
    held = (t for attribute in node.proto.attribute for t in (attribute.t, *attribute.tensors))
    blobs = [
        location_of(tensor) for tensor in (*held, *node.constants.values()) if is_external(tensor)
    ]
    constants = {index: tensor.SerializeToString() for index, tensor in node.constants.items()}
    return SavedNode(node.path, b"".join(encode(node.proto)), blobs, constants)


def _point_at(node: OpNode, unique: str) -> None:
    proto = node.proto
    proto.domain, proto.op_type = DOMAIN, unique
    proto.ClearField("attribute")
    for names in (proto.input, proto.output):
        names[:] = [name for name in names if name]
