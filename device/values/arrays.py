"""Turn what a caller gave into a clean array, or say why it cannot be done without loss."""

import ctypes
import reprlib
from collections.abc import Sequence
from typing import Any, TypeGuard

import ml_dtypes
import numpy as np

from opstage.values import DTYPES

Array = np.ndarray[Any, Any]

_BLOCK = 16384
"""How many Python objects one call may convert: it holds the GIL throughout."""
_CHARACTERS = 16 * _BLOCK
_MAX_RANK = 64
_LISTS = (list, tuple, range)
_SCALARS = (int, float, complex, str, bytes, np.generic, type(None))
_DLPACK_HOST = (1, 3)  # Plain and page-locked memory.


class MisfitError(Exception):
    """A value does not fit. The message says what came, to follow "wants float32, got "."""


def is_whole(dtype: np.dtype[Any]) -> bool:
    """Whether it is bool or an integer type. Those of `ml_dtypes` show that only by their names."""
    return dtype.kind == "b" or "int" in dtype.name


def is_clean(value: object) -> TypeGuard[Array]:
    """Whether it is an exact array of native numbers that needs no copy. This is quick."""
    if type(value) is not np.ndarray or (dtype := value.dtype).isbuiltin != 1:
        return False
    return dtype.kind in "biufc" and (flags := value.flags).c_contiguous and flags.aligned


def to_array(value: Any, dtype: np.dtype[Any]) -> Array:
    """An exact, C-contiguous, aligned, native array of this type; `value` itself if it is one."""
    if isinstance(value, _SCALARS):
        return _from_list([value], dtype, 0).reshape(())
    if isinstance(value, _LISTS):
        first: Any = value
        depth = 0
        while isinstance(first, _LISTS) and first and depth <= _MAX_RANK:
            first, depth = first[0], depth + 1
        return _from_list(value, dtype, depth)
    return _from_array(value, dtype)


def _from_array(value: Any, dtype: np.dtype[Any]) -> Array:
    if type(value) is not np.ndarray:
        value = _as_ndarray(value, strings=dtype.kind == "O")
    if dtype.kind == "O" and value.dtype.kind in "OUST":
        return _from_strings(value)
    if value.dtype != dtype and (value.dtype.isnative or value.dtype.newbyteorder() != dtype):
        numeric = dtype.kind != "O" and value.dtype.kind not in "OUST"
        advice = f"; convert it with .astype({dtype.name!r})" if numeric else ""
        raise MisfitError(f"{value.dtype}{advice}")
    clean: Array = np.require(value, dtype, ("C", "A"))
    return clean


def _as_ndarray(value: Any, *, strings: bool) -> Array:
    if isinstance(value, np.ma.MaskedArray):
        raise MisfitError("a masked array, whose mask would be lost; use its .filled(value)")
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    kind = type(value).__name__
    try:
        if hasattr(value, "__dlpack__") and not strings:
            if value.__dlpack_device__()[0] not in _DLPACK_HOST:
                raise BufferError(
                    "it is not in the CPU's memory; copy it there first, or run the model on that "
                    "device, with neither batching nor isolation"
                )
            return _from_dlpack(value)
        if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
            return np.asarray(value)
    except Exception as error:  # Each library refuses with its own class.
        raise MisfitError(f"a {kind} that cannot be read: {error}") from error
    try:
        return np.asarray(memoryview(value))
    except (TypeError, ValueError):
        raise MisfitError(f"a {kind}; pass an array, a list or a scalar") from None


def _from_dlpack(value: Any) -> Array:
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError):
        bits = _Bfloat16Bits(value)
        if not bits.relabel():
            raise
        return np.from_dlpack(bits).view(DTYPES["bfloat16"])


class _Bfloat16Bits:
    """A DLPack tensor of bfloat16, which numpy cannot import, offered as uint16."""

    _pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )

    def __init__(self, tensor: Any) -> None:
        self._capsule = tensor.__dlpack__()

    def relabel(self) -> bool:
        # A DLTensor has its data pointer, device and rank, then its type's code and bits.
        address = self._pointer(self._capsule, b"dltensor") + 20
        code_and_bits = (ctypes.c_uint8 * 2).from_address(address)
        if list(code_and_bits) != [4, 16]:
            return False
        code_and_bits[0] = 1
        return True

    def __dlpack__(self, **_: Any) -> Any:
        return self._capsule


def _from_list(items: Sequence[Any], dtype: np.dtype[Any], depth: int) -> Array:
    """`depth` is the number of list levels that the first item promises."""
    if depth > _MAX_RANK:
        raise MisfitError(f"lists nested more than {_MAX_RANK} deep")
    blocks = [slice(at, at + _BLOCK) for at in range(0, len(items) or 1, _BLOCK)]
    types = {kind for block in blocks for kind in set(map(type, items[block]))}
    if all(issubclass(kind, _SCALARS) for kind in types):
        parts = [_from_scalars(items[block], types, dtype) for block in blocks]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)
    ragged = MisfitError("ragged lists; give every row the same length")
    if all(issubclass(kind, _LISTS) for kind in types):
        flat: list[Any] = []
        for row in items:
            if len(row) != len(items[0]):
                raise ragged
            for at in range(0, len(row), _BLOCK):
                flat += row[at : at + _BLOCK]
        joined = _from_list(flat, dtype, depth)
        return joined.reshape(len(items), len(items[0]), *joined.shape[1:])
    rows = [
        _from_list(item, dtype, depth + 1) if isinstance(item, _LISTS) else to_array(item, dtype)
        for item in items
    ]
    if any(row.shape != rows[0].shape for row in rows):
        raise ragged
    return np.stack(rows)


def _from_scalars(values: Sequence[Any], types: set[type], dtype: np.dtype[Any]) -> Array:
    if dtype.kind == "O":
        return np.array([_text(value) for value in values], object)
    if not types <= {int, float, bool}:
        values = [_number(value, dtype) for value in values]
    if is_whole(dtype):
        return _integers(values if types <= {int, bool} else list(map(_whole, values)), dtype)
    try:
        wide = np.array(values, np.complex128 if dtype.kind == "c" else np.float64)
    except OverflowError:
        raise MisfitError("an integer that is out of its range") from None
    with np.errstate(all="ignore"):
        array = wide.astype(dtype)
        lost = (np.isfinite(wide) != np.isfinite(array)) | (np.isnan(wide) != np.isnan(array))
    if lost.any():
        raise MisfitError(f"{wide[lost][0]}, which is out of its range")
    return array


def _number(value: Any, dtype: np.dtype[Any]) -> Any:
    plain = (
        value.item() if isinstance(value, np.generic) and value.dtype.kind not in "mM" else value
    )
    if isinstance(plain, int | float) or (isinstance(plain, complex) and dtype.kind == "c"):
        return plain
    raise MisfitError(_spell(value))


def _whole(value: float) -> int:
    if isinstance(value, float) and not value.is_integer():
        raise MisfitError(f"{value}, which is not a whole number")
    return int(value)


def _integers(values: Sequence[int], dtype: np.dtype[Any]) -> Array:
    limits = None if dtype.kind == "b" else ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    low, high = (limits.min, limits.max) if limits else (0, 1)
    for value in (min(values, default=0), max(values, default=0)):
        if not low <= value <= high:
            shown = value if value.bit_length() <= 128 else "a huge integer"
            raise MisfitError(f"{shown}, which is out of its range, {low} to {high}")
    return np.array(values, dtype)


def _from_strings(array: Array) -> Array:
    flat = array.reshape(-1)
    texts = np.empty(flat.size, object)
    clean = array.dtype.kind == "O" and array.flags.c_contiguous and array.flags.aligned
    for at in range(0, flat.size, _BLOCK):
        block = flat[at : at + _BLOCK].tolist()
        texts[at : at + _BLOCK] = [_text(value) for value in block]
        clean = clean and set(map(type, block)) == {str}
    return array if clean else texts.reshape(array.shape)


def _text(value: Any) -> str:
    try:
        if isinstance(value, bytes):
            return value.decode()
        if isinstance(value, str):
            if not value.isascii():
                for at in range(0, len(value), _CHARACTERS):
                    value[at : at + _CHARACTERS].encode()
            return str.__str__(value)  # An exact str, whatever a subclass prints as.
    except (UnicodeEncodeError, UnicodeDecodeError) as error:
        raise MisfitError(f"{_spell(value)}, which is not valid UTF-8: {error.reason}") from None
    raise MisfitError(_spell(value))


def _spell(value: Any) -> str:
    return "None" if value is None else f"the {type(value).__name__} {reprlib.repr(value)}"
