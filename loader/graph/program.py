"""A graph in the store, in the form that sessions are made from."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection
from importlib.resources import files
from pathlib import Path

import msgspec
from onnx import ModelProto, NodeProto, TensorProto

from opstage.errors import LoadError
from opstage.loader.files import Reader, memory_file
from opstage.loader.graph.copy import Graph, bring_back, store_left_out
from opstage.loader.graph.encode import encode
from opstage.loader.graph.hoist import hoist
from opstage.loader.graph.traverse import tensors, walk
from opstage.loader.graph.weights import (
    PACKED_BITS,
    byte_size,
    is_external,
    location_of,
    point_at,
)
from opstage.loader.graph.wire import parse_model
from opstage.loader.store.blobs import name_of
from opstage.loader.store.store import WeightLease
from opstage.values import TYPE_NAMES

PLACEHOLDER = Path(str(files("opstage") / "py.typed")).resolve()
"""An empty file. ONNX Runtime wants an external tensor's file to exist, even if it is lent one."""

_PACKERS = frozenset(
    """MatMul FusedMatMul Gemm FusedGemm Attention LSTM GRU ConvTranspose MatMulInteger
    MatMulIntegerToFloat DynamicQuantizeMatMul DynamicQuantizeLSTM QLinearMatMul QAttention QGemm
    QLinearConv MatMulNBits QMoE""".split()
)
"""Ops whose kernels keep their constant matrices in a packed form."""


class Weight(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """An initializer that sessions borrow from the store."""

    name: str
    type: int
    shape: tuple[int, ...]
    blob: str
    size: int
    packing: str
    """Names its packed form, by its content and the nodes that pack it. Empty if none do."""


class Program(msgspec.Struct, frozen=True):
    graph: str = ""
    """The name of its blob, unless it is small."""
    small: bytes = b""
    size: int = 0
    """Of the graph, in bytes."""
    optimised: bool = False
    weights: tuple[Weight, ...] = ()
    files: dict[str, int] = {}
    """The size of each blob that ONNX Runtime opens for itself, beside the graph's."""
    packers: frozenset[str] = frozenset()
    """The ops that pack its weights."""

    @property
    def blobs(self) -> set[str]:
        return {self.graph, *self.files, *(weight.blob for weight in self.weights)} - {""}


def as_it_is(graph: Graph) -> Program:
    """Each session optimises this for itself, which may edit a tensor. So none is lent."""
    stored = graph.stored()
    if isinstance(stored, bytes):
        return Program(small=stored, size=len(stored))
    size = (graph.weights.folder / stored).stat().st_size
    return Program(stored, size=size, files=_sizes(graph.proto) if graph.proto else {})


def optimise(
    graph: Graph,
    save: Callable[[Path, str], bool],
    needed: Collection[str],
    edit: Callable[[ModelProto], ModelProto] | None = None,
) -> Program | None:
    """Have ONNX Runtime `save` its optimised form of the graph, and store that. None if it cannot.

    It writes out only the tensors that it changed, and those go to memory. The ones that they
    replace leave the store first, unless `needed`, so the disk never has both. `edit` gives the
    graph to store in its place.
    """
    model, weights = graph.serialize(), graph.weights
    assert isinstance(model, Path) and graph.proto
    weights.keep_only({model.name, *_sizes(graph.proto), *needed})
    number = memory_file("opstage-optimised")
    try:
        if not save(model, f"/proc/self/fd/{number}"):
            return None
        try:
            saved = Reader("the optimised graph", number, os.fstat(number).st_size)
            proto, left_out = parse_model(saved, whole=False)
        except LoadError:  # It was too large for protobuf.
            return None
        if not _sizes(proto).keys() <= set(weights.kept):
            return None
        weights.keep_only({*_sizes(proto), *needed})
        store_left_out(weights, proto, left_out)
    finally:
        os.close(number)
    program = lend(edit(proto) if edit else proto, weights)
    weights.keep_only({*program.blobs, *needed})
    return program


def lend(proto: ModelProto, weights: WeightLease) -> Program:
    """Store an optimised graph, which this changes, for sessions that borrow its weights."""
    hoist(proto)
    bring_back(weights, proto)
    packers: dict[str, list[NodeProto]] = defaultdict(list)
    for _, node in walk(proto.graph.node):
        for name in node.input[1:] if node.op_type in _PACKERS else ():
            packers[name].append(node)
    lendable = list(filter(_can_be_lent, proto.graph.initializer))
    lent = tuple(_weight(tensor, packers.get(tensor.name, [])) for tensor in lendable)
    opened = {}
    if len(lent) == sum(is_external(tensor) for tensor, _ in tensors(proto)):
        for tensor in lendable:
            point_at(tensor, PLACEHOLDER.name, byte_size(tensor))
    else:  # Some have four-bit numbers, say. All must be in one folder, so each needs its file.
        opened = _sizes(proto)
    ops = frozenset(node.op_type for weight in lent for node in packers.get(weight.name, []))
    name = weights.add(list(encode(proto)).__iter__)
    size = (weights.folder / name).stat().st_size
    return Program(name, size=size, optimised=True, weights=lent, files=opened, packers=ops)


def _can_be_lent(tensor: TensorProto) -> bool:
    element = TYPE_NAMES.get(tensor.data_type, "string")
    plain = element not in PACKED_BITS and not element.startswith(("string", "complex", "float6"))
    return plain and is_external(tensor) and isinstance(tensor.name, str)


def _weight(tensor: TensorProto, packers: list[NodeProto]) -> Weight:
    shape, blob, packing = tuple(tensor.dims), location_of(tensor), ""
    if packers and len(shape) > 1:
        uses = {(n.op_type, *sorted(a.SerializeToString() for a in n.attribute)) for n in packers}
        packing = name_of([repr((blob, tensor.data_type, shape, sorted(uses))).encode()])
    return Weight(tensor.name, tensor.data_type, shape, blob, byte_size(tensor), packing)


def _sizes(proto: ModelProto) -> dict[str, int]:
    return {location_of(t): byte_size(t) for t, _ in tensors(proto) if is_external(t)}
