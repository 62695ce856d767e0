"""Move a graph's large tensors to the store. Each then has its blob's name as its location."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from opstage.errors import LoadError
from opstage.loader.files import Reader
from opstage.loader.graph.wire import DATA_FIELDS, LARGE
from opstage.loader.store.store import WeightLease
from opstage.values import DTYPES, TYPE_NAMES

PACKED_BITS = {"uint4": 4, "int4": 4, "float4_e2m1fn": 4, "uint2": 2, "int2": 2}
_MAX_OVERLAP = 4
"""How many times over a model's tensors may cover a data file, identical ranges aside."""

Span = tuple[int, int]
"""An offset and a length."""


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def external_entries(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def byte_size(tensor: TensorProto) -> int:
    """The size of a tensor's data, wherever it is stored."""
    element = TYPE_NAMES.get(tensor.data_type, "string")
    if element == "string":
        return sum(len(text) for text in tensor.string_data)
    bits = PACKED_BITS.get(element, 8 * DTYPES[element].itemsize)
    return max(0, (math.prod(tensor.dims[:64]) * bits + 7) // 8)


def location_of(tensor: TensorProto) -> str:
    return external_entries(tensor)["location"]


def adopt(weights: WeightLease, tensors: Sequence[TensorProto], data: Reader) -> None:
    """Take these tensors from their own data file: large ones to the store, small ones inline."""
    spans = [_span_in(data, tensor) for tensor in tensors]
    if sum(length for _, length in set(spans)) > _MAX_OVERLAP * data.size:
        raise LoadError(f"{data.name} is damaged: the tensors stored in it overlap")
    names: dict[Span, str] = {}
    for tensor, span in zip(tensors, spans, strict=True):
        start, end = span[0], sum(span)
        if end - start < LARGE:  # Shape inference reads only what is inline.
            set_inline(tensor, data.read(start, end))
            continue
        if span not in names:
            names[span] = weights.add(partial(data.blocks, start, end))
        point_at(tensor, names[span], end - start)


def to_array(weights: WeightLease, tensor: TensorProto) -> np.ndarray[Any, Any]:
    """A tensor's value, whether it is inline or in the store."""
    if not is_external(tensor):
        return numpy_helper.to_array(tensor)
    element, data = TYPE_NAMES[tensor.data_type], weights.read(location_of(tensor))
    if element not in PACKED_BITS:
        return data.view(DTYPES[element]).reshape(tensor.dims)
    inline = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data.tobytes())
    return numpy_helper.to_array(inline)


def point_at(tensor: TensorProto, location: str, length: int) -> None:
    """ONNX Runtime refuses a tensor whose shape does not come to this length."""
    _clear(tensor)
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location)
    tensor.external_data.add(key="length", value=str(length))


def set_inline(tensor: TensorProto, data: bytes) -> None:
    """Store a tensor's data in the graph itself."""
    _clear(tensor)
    tensor.raw_data = data


def _clear(tensor: Any) -> None:
    for name in (*DATA_FIELDS, "external_data", "data_location"):
        tensor.ClearField(name)


def _span_in(data: Reader, tensor: TensorProto) -> Span:
    entries = external_entries(tensor)
    try:
        offset = int(entries.get("offset", 0))
        length = int(entries.get("length", 0)) or byte_size(tensor)
    except ValueError:
        offset = length = -1
    if offset < 0 or length < 0:
        raise LoadError(f"{data.name}: tensor {tensor.name!r} has a bad offset or length")
    if offset + length > data.size:
        pointer = data.head().startswith(b"version https://git-lfs")
        raise LoadError(
            f"{data.name} is {data.other_format()}"
            if pointer
            else f"{data.name} is truncated: tensor {tensor.name!r} ends at byte "
            f"{offset + length:,} of {data.size:,}; copy it again"
        )
    return offset, length
