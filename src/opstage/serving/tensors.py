"""A tensor's data as the protocol carries it: JSON, or the binary extension's bytes."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from anyio.lowlevel import checkpoint

from opstage.device.values.arrays import Array, MisfitError, to_array
from opstage.serving.json_text import PIECE, STRING, pieces
from opstage.values import DTYPES, ValueInfo

MAX_STRINGS = 1 << 20
MAX_EMPTY_EXTENT = 1 << 26
"""The most that the other dimensions of an empty tensor may multiply to."""

DATATYPES = {
    "BOOL": DTYPES["bool"],
    **{f"UINT{bits}": DTYPES[f"uint{bits}"] for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": DTYPES[f"int{bits}"] for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": DTYPES[f"float{bits}"] for bits in (16, 32, 64)},
    "BF16": DTYPES["bfloat16"],
    "BYTES": DTYPES["string"],
}
DATATYPE_OF = {dtype: datatype for datatype, dtype in DATATYPES.items()}

_BLOCK = 8192
"""How many values are handled in one turn of the event loop."""
_LENGTH = struct.Struct("<I")
_CODES = {dtype: dtype.char.replace("l", "q").replace("L", "Q") for dtype in DATATYPE_OF}
"""numpy's `l` has 64 bits, and the struct module's has 32."""
_NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_LAYOUT = b"[], \t\r\n"
_ALL_BUT_NESTING = bytes(set(range(256)) - set(b"[],"))
_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder().encode


def datatype_of(info: ValueInfo) -> str:
    """A sequence or a map is sent as strings of JSON."""
    dtype = info.dtype
    return "BYTES" if dtype is None else DATATYPE_OF.get(dtype, info.element.upper())


async def from_json(raw: msgspec.Raw, dtype: np.dtype[Any], shape: list[int]) -> Array:
    """Read well-formed JSON, flat or nested as `shape` says."""
    count, text = _count(dtype, shape), bytes(raw)
    if len(text) <= PIECE and dtype.kind != "O" and text.rfind(b"[") == 0:
        array = _numbers(_decode(text), dtype)
    else:
        array = await _from_pieces(text, dtype, shape, count)
    if array.size != count:
        raise MisfitError(f"{array.size} values, and its shape needs {count}")
    return array.reshape(shape)


async def from_binary(data: bytes, dtype: np.dtype[Any], shape: list[int]) -> Array:
    count = _count(dtype, shape)
    if dtype.kind == "O":
        return (await _unpack_strings(data, count)).reshape(shape)
    if len(data) != count * dtype.itemsize:
        raise MisfitError(f"{len(data)} bytes, and its shape needs {count * dtype.itemsize}")
    array = np.frombuffer(data, dtype)
    if dtype.kind == "b" and array.view(np.uint8).max(initial=0) > 1:
        raise MisfitError("a byte that is neither 0 nor 1")
    return array.reshape(shape)


async def to_json(array: Array) -> msgspec.Raw:
    flat = array.ravel()
    if flat.size <= _BLOCK:
        return msgspec.Raw(_json_list(flat.tolist()))
    parts: list[bytes] = []
    for at in range(0, flat.size, _BLOCK):
        parts += b"," if at else b"[", _json_list(flat[at : at + _BLOCK].tolist())[1:-1]
        await checkpoint()
    return msgspec.Raw(b"".join([*parts, b"]"]))


async def to_binary(array: Array) -> bytes:
    if array.dtype.kind != "O":
        return array.tobytes()
    flat, parts = array.ravel(), []
    for at in range(0, flat.size, _BLOCK):
        texts = map(str.encode, flat[at : at + _BLOCK])
        parts.append(b"".join(_LENGTH.pack(len(text)) + text for text in texts))
        await checkpoint()
    return b"".join(parts)


async def as_strings(value: Sequence[Any] | dict[Any, Any]) -> Array:
    """The protocol has only tensors, so each item of a sequence becomes a string of JSON."""
    items = [value] if isinstance(value, dict) else value
    texts = np.empty(len(items), object)
    for at, item in enumerate(items):
        texts[at] = _encode(_spelled(item)).decode()
        if at % 256 == 255:
            await checkpoint()
    return texts


def _count(dtype: np.dtype[Any], shape: list[int]) -> int:
    count = math.prod(shape)
    if not count and math.prod(filter(None, shape)) > MAX_EMPTY_EXTENT:
        raise MisfitError(f"no values, in other dimensions that pass {MAX_EMPTY_EXTENT} together")
    if count > MAX_STRINGS and dtype.kind == "O":
        raise MisfitError(f"a shape of more than {MAX_STRINGS} strings, which is the limit")
    return count


async def _from_pieces(text: bytes, dtype: np.dtype[Any], shape: list[int], count: int) -> Array:
    if count > len(text):
        raise MisfitError(f"fewer values than the {count} that its shape needs")
    array, filled, nesting = np.empty(count, dtype), 0, bytearray()
    for index, piece in enumerate(pieces(text)):
        if index:
            await checkpoint()
        if b"{" in piece or b'"' in piece or dtype.kind == "O":
            parts = STRING.split(piece)
            layout = b"".join(parts[::2])
        else:
            parts, layout = [], piece
        if b"{" in layout:
            raise MisfitError("an object among its values")
        nesting += layout.translate(None, _ALL_BUT_NESTING)
        values = _strings(parts, layout) if dtype.kind == "O" else _flattened(piece, dtype)
        if filled + len(values) > count:
            raise MisfitError(f"more values than the {count} that its shape needs")
        array[filled : filled + len(values)] = values
        filled += len(values)
    flat = nesting.rfind(b"[") == 0
    if not flat and bytes(nesting) != _nesting(shape, len(nesting)):
        raise MisfitError("lists that are neither flat nor nested as its shape says")
    return array[:filled]


def _nesting(shape: list[int], limit: int) -> bytes | None:
    """The brackets and commas of a tensor of this shape, unless they would pass `limit`."""
    text = b""
    for size in reversed(shape[: shape.index(0) + 1] if 0 in shape else shape):
        if size * (len(text) + 1) > limit:
            return None
        text = b"[%b]" % ((text + b",") * size)[:-1]
    return text


def _strings(parts: list[bytes], layout: bytes) -> list[str]:
    if layout.translate(None, _LAYOUT):
        raise MisfitError("a value that is not a string")
    texts: list[str] = _decode(b"[%b]" % b",".join(parts[1::2]))
    return texts


def _flattened(piece: bytes, dtype: np.dtype[Any]) -> Array:
    values = piece.translate(None, b"[] \t\r\n").strip(b",")
    if b",," in values:
        raise MisfitError("an empty list among its values")
    return _numbers(_decode(b"[%b]" % values), dtype)


def _numbers(values: list[Any], dtype: np.dtype[Any]) -> Array:
    if dtype.kind in "iuf":
        try:  # The quickest conversion that checks both type and range.
            return np.frombuffer(struct.pack(f"={len(values)}{_CODES[dtype]}", *values), dtype)
        except (struct.error, OverflowError):
            pass
    if None in values:
        raise MisfitError('null; write a NaN as "NaN"')
    return to_array([_NON_FINITE.get(v, v) if type(v) is str else v for v in values], dtype)


async def _unpack_strings(data: bytes, count: int) -> Array:
    texts, end = np.empty(count, object), 0
    for index in range(count):
        start = end + _LENGTH.size
        end = start + int.from_bytes(data[end:start], "little")
        if end > len(data):
            raise MisfitError(f"bytes that end inside string {index} of {count}")
        try:
            texts[index] = data[start:end].decode()
        except UnicodeDecodeError:
            raise MisfitError(f"string {index}, which is not UTF-8, as ONNX requires") from None
        if index % _BLOCK == _BLOCK - 1:
            await checkpoint()
    if end != len(data):
        raise MisfitError(f"{len(data) - end} bytes after its {count} strings")
    return texts


def _json_list(values: list[Any]) -> bytes:
    text = _encode(values)
    has_null = b"n" in text and b"null" in text  # A search for one byte is far quicker.
    return _encode(_spelled(values)) if has_null else text


def _spelled(value: Any) -> Any:
    """With a string for each NaN and infinity, which msgspec would write as null."""
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, np.ndarray | np.generic):
        return _spelled(value.tolist())
    if isinstance(value, dict):
        return {key: _spelled(item) for key, item in value.items()}
    return list(map(_spelled, value)) if isinstance(value, list) else value
