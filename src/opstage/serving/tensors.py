"""A tensor's data as the protocol carries it: JSON, or the binary extension's bytes.

The core does the work on each element. A `claim` is given only for what is large, on a thread.
"""

import math
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from opstage import _core
from opstage.actors.base.virtual_time import run_sync
from opstage.device.values.arrays import Array, MisfitError
from opstage.serving.budget import Buffer, Bytes, Claim
from opstage.values import DTYPES, TYPE_CODES, ValueInfo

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

_CODES = {dtype: TYPE_CODES[name] for name, dtype in DTYPES.items()}
_STRING = DTYPES["string"]
_STRING_COST = 64
"""About what Python spends on a string, beyond its text."""
_TEXT_COST = 4
"""Python may take this many bytes for each of the text's, and a run has copies of its own."""
_BLOCK = 4096
"""The values of a sequence's items that are written at a stretch, with the GIL."""
_encode = msgspec.json.Encoder().encode


def datatype_of(info: ValueInfo) -> str:
    """A sequence or a map is sent as strings of JSON."""
    dtype = info.dtype
    return "BYTES" if dtype is None else DATATYPE_OF.get(dtype, info.element.upper())


def from_json(
    body: Bytes, span: tuple[int, int], dtype: np.dtype[Any], shape: list[int], claim: Claim | None
) -> Array:
    (start, end), count = span, math.prod(shape)
    if not 0 < count <= MAX_STRINGS:
        _check_count(count, dtype, shape)
    if 2 * count - 1 > end - start:
        raise MisfitError(f"fewer values than the {count} that its shape needs")
    if claim is not None:
        claim.take(_cost(count, dtype, end - start))
    _core.read_json(body, start, end, array := np.empty(shape, dtype), _CODES[dtype])
    return array


def from_binary(
    body: Bytes, start: int, size: int, dtype: np.dtype[Any], shape: list[int], claim: Claim | None
) -> Array:
    _check_count(count := math.prod(shape), dtype, shape)
    if dtype is _STRING and size < 4 * count:
        raise MisfitError(f"{size} bytes, and its shape needs at least {4 * count}")
    if dtype is not _STRING and size != count * dtype.itemsize:
        raise MisfitError(f"{size} bytes, and its shape needs {count * dtype.itemsize}")
    if claim is not None:
        claim.take(_cost(count, dtype, size))
    if dtype is _STRING:
        _core.read_strings(body, start, start + size, array := np.empty(shape, dtype))
        return array
    data = np.frombuffer(body, np.uint8, size, start).copy()  # It may not be aligned.
    if dtype.kind == "b" and data.max(initial=0) > 1:
        raise MisfitError("a byte that is neither 0 nor 1")
    return data.view(dtype).reshape(shape)


def write(array: Array, to: bytearray | Buffer, binary: bool = False) -> None:
    """Add the array as flat JSON, or its strings as binary data."""
    _core.write_tensor(array, _CODES[array.dtype], binary, type(to) is Buffer, to.extend)


def to_binary(array: Array, claim: Claim | None) -> Bytes:
    if array.dtype == _STRING:
        write(array, to := bytearray() if claim is None else Buffer(claim), binary=True)
        return to.view() if isinstance(to, Buffer) else to
    if claim is None:
        return array.tobytes()
    claim.take(array.nbytes)
    return array.reshape(-1).view(np.uint8).data


async def as_strings(value: Sequence[Any] | dict[Any, Any]) -> Array:
    """The protocol has only tensors, so each item of a sequence becomes a string of JSON."""
    items = [value] if isinstance(value, dict) else value

    def convert() -> Array:
        return np.fromiter(map(_as_json, items), object, len(items))

    sizes = (item.size if isinstance(item, np.ndarray) else len(item) for item in items)
    small = len(items) <= _BLOCK and sum(sizes) <= _BLOCK
    return convert() if small else await run_sync(convert)


def _as_json(value: Any) -> str:
    if not isinstance(value, np.ndarray) or value.size <= _BLOCK:
        return _encode(_spelled(value)).decode()
    if not (step := _BLOCK * len(value) // value.size):
        return f"[{','.join(map(_as_json, value))}]"
    parts = (_as_json(value[at : at + step])[1:-1] for at in range(0, len(value), step))
    return f"[{','.join(parts)}]"


def _check_count(count: int, dtype: np.dtype[Any], shape: list[int]) -> None:
    if not count and math.prod(filter(None, shape)) > MAX_EMPTY_EXTENT:
        raise MisfitError(f"no values, in other dimensions that pass {MAX_EMPTY_EXTENT} together")
    if count > MAX_STRINGS and dtype is _STRING:
        raise MisfitError(f"a shape of more than {MAX_STRINGS} strings, which is the limit")


def _cost(count: int, dtype: np.dtype[Any], text: int) -> int:
    return count * _STRING_COST + text * _TEXT_COST if dtype is _STRING else count * dtype.itemsize


def _spelled(value: Any) -> Any:
    """With a string for each NaN and infinity, which msgspec would write as null."""
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, np.ndarray | np.generic):
        return _spelled(value.tolist())
    if isinstance(value, dict):
        return {key: _spelled(item) for key, item in value.items()}
    return list(map(_spelled, value)) if isinstance(value, list) else value
