"""Inputs and outputs as they cross between processes."""

from typing import Annotated, Any

import msgspec
import numpy as np

from opstage.actors.isolation.wire.segments import Blocks, Segment
from opstage.values import DTYPES

SHARE_FROM = 48 << 10
"""A tensor of this many bytes goes through shared memory."""

_Size = Annotated[int, msgspec.Meta(ge=0)]
_NUMERIC = {name: dtype for name, dtype in DTYPES.items() if name != "string"}
_NAMES = {dtype: name for name, dtype in _NUMERIC.items()}


class _Value(msgspec.Struct, frozen=True, tag=True, array_like=True, gc=False):
    pass


class Tensor(_Value, frozen=True):
    element: str
    shape: tuple[_Size, ...]
    data: bytearray | _Size
    """Its bytes, or their offset in the message's segment."""


class Strings(_Value, frozen=True):
    shape: tuple[_Size, ...]
    items: list[str]


class Sequence(_Value, frozen=True):
    items: "list[Value]"


class Map(_Value, frozen=True):
    items: dict[int | str, int | float | str]


Value = Tensor | Strings | Sequence | Map | None


def pack(value: Any, blocks: Blocks) -> Value:
    """Takes an output, or an input that has been converted."""
    if isinstance(value, np.ndarray):
        if value.dtype.hasobject:
            return Strings(value.shape, value.reshape(-1).tolist())
        if value.nbytes < SHARE_FROM:
            return Tensor(_NAMES[value.dtype], value.shape, bytearray(value.tobytes()))
        offset = blocks.add(value.reshape(-1).view(np.uint8).data)
        return Tensor(_NAMES[value.dtype], value.shape, offset)
    if isinstance(value, list):
        return Sequence([pack(item, blocks) for item in value])
    if isinstance(value, tuple):
        return Map(dict(zip(value[0].tolist(), value[1].tolist(), strict=True)))
    return None if value is None else Map(value)


def unpack(value: Value, segment: Segment) -> Any:
    """Raises if the value does not add up. numpy checks that a shape lies within its bytes."""
    if type(value) is Tensor:
        if isinstance(value.data, int):
            return np.ndarray(value.shape, _NUMERIC[value.element], segment.memory[value.data :])
        return np.ndarray(value.shape, _NUMERIC[value.element], value.data)
    if type(value) is Strings:
        return np.array(value.items, object).reshape(value.shape)
    if type(value) is Sequence:
        return [unpack(item, segment) for item in value.items]
    return value.items if type(value) is Map else None
