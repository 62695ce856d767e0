"""The one private file that holds a model's large tensors."""

import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from onnx import TensorProto, numpy_helper

from opstage.errors import LoadError
from opstage.loader.files import Reader
from opstage.loader.graph.wire import DATA_FIELDS, LARGE
from opstage.values import DTYPES, TYPE_NAMES

FILE_NAME = "weights.bin"
_ALIGNMENT = 64
_PACKED_BITS = {"uint4": 4, "int4": 4, "float4_e2m1fn": 4, "uint2": 2, "int2": 2}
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
    bits = _PACKED_BITS.get(element, 8 * DTYPES[element].itemsize)
    return max(0, (math.prod(tensor.dims[:64]) * bits + 7) // 8)


class WeightFile:
    """Made on the first write, in the folder that `folder()` gives."""

    def __init__(self, folder: Callable[[], Path]) -> None:
        self._folder = folder
        self._file: BinaryIO | None = None

    @property
    def exists(self) -> bool:
        return self._file is not None

    def close(self) -> None:
        if self._file:
            self._file.close()

    def append(self, blocks: Iterable[bytes]) -> Span:
        if self._file is None:
            self._file = (self._folder() / FILE_NAME).open("x+b")
        self._file.write(bytes(-self._file.seek(0, 2) % _ALIGNMENT))
        offset = self._file.tell()
        for block in blocks:
            self._file.write(block)
        self._file.flush()
        return offset, self._file.tell() - offset

    def adopt(self, tensors: Sequence[TensorProto], data: Reader) -> None:
        """Copy these tensors from their own data file: large ones here, small ones inline."""
        spans = [_span_in(data, tensor) for tensor in tensors]
        if sum(length for _, length in set(spans)) > _MAX_OVERLAP * data.size:
            raise LoadError(f"{data.name} is damaged: the tensors stored in it overlap")
        copies: dict[Span, Span] = {}
        for tensor, span in zip(tensors, spans, strict=True):
            start, end = span[0], sum(span)
            if end - start < LARGE:  # Shape inference reads only what is inline.
                set_inline(tensor, data.read(start, end))
                continue
            if span not in copies:
                copies[span] = self.append(data.blocks(start, end))
            point_at(tensor, copies[span])

    def bring_back(self, tensor: TensorProto) -> None:
        """Store a tensor that was moved here in the graph again."""
        set_inline(tensor, self._read(tensor).tobytes())

    def to_array(self, tensor: TensorProto) -> np.ndarray[Any, Any]:
        """A tensor's value, whether it is inline or here."""
        if not is_external(tensor):
            return numpy_helper.to_array(tensor)
        element = TYPE_NAMES[tensor.data_type]
        if element not in _PACKED_BITS:
            return self._read(tensor).view(DTYPES[element]).reshape(tensor.dims)
        inline = TensorProto(dims=tensor.dims, data_type=tensor.data_type)
        inline.raw_data = self._read(tensor).tobytes()
        return numpy_helper.to_array(inline)

    def _read(self, tensor: TensorProto) -> np.ndarray[Any, Any]:
        assert self._file is not None
        entries = external_entries(tensor)
        self._file.seek(int(entries["offset"]))
        return np.fromfile(self._file, np.uint8, int(entries["length"]))


def point_at(tensor: TensorProto, span: Span) -> None:
    """Mark a tensor as stored in the private file."""
    _clear(tensor)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", FILE_NAME), ("offset", span[0]), ("length", span[1])):
        tensor.external_data.add(key=key, value=str(value))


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
