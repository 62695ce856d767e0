"""Parse a model a piece at a time, and leave its large tensors unparsed.

Python's protobuf holds the GIL for a whole call. Merging a message's fields in order gives the same
result as parsing it at once, so this hands protobuf short runs of fields and descends into the
large ones itself.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError, Message
from onnx import ModelProto, TensorProto

from opstage.errors import LoadError
from opstage.loader.files import Reader
from opstage.values import DTYPES, TYPE_NAMES

LARGE = 4096
"""Fields, and so tensors, of this many bytes are handled one by one."""
DATA_FIELDS = ("raw_data", "float_data", "double_data", "int32_data", "int64_data", "uint64_data")

_WINDOW = 16384
_MAX_DEPTH = 100  # Protobuf's own limit.
_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
# The width of each kind of packed number in ONNX; 0 for a varint.
_PACKED = {
    FieldDescriptor.TYPE_FLOAT: 4,
    FieldDescriptor.TYPE_DOUBLE: 8,
    FieldDescriptor.TYPE_INT32: 0,
    FieldDescriptor.TYPE_INT64: 0,
    FieldDescriptor.TYPE_UINT64: 0,
}
_TYPED_FIELDS = {
    "float_data": {"float32", "complex64"},
    "double_data": {"float64", "complex128"},
    "int64_data": {"int64"},
    "uint64_data": {"uint32", "uint64"},
    "int32_data": {"int32"} | {name for name, dtype in DTYPES.items() if dtype.itemsize <= 2},
}


def _tags(wire_type: int) -> bytes:
    return b"[%s]" % re.escape(bytes(number << 3 | wire_type for number in range(1, 16)))


# Skips the commonest short fields at C speed: a tree ensemble has millions.
_SHORT_FIELDS = re.compile(
    rb"(?:%s[\x80-\xff]{0,9}[\0-\x7f]|%s.{4}|%s(?:%s))*"
    % (
        _tags(_VARINT),
        _tags(_FIXED32),
        _tags(_SIZED),
        b"|".join(rb"\x%02x.{%d}" % (size, size) for size in range(32)),
    ),
    re.DOTALL,
)


class _Piece(NamedTuple):
    """One large field, or, with number 0, a run of small ones."""

    number: int
    start: int
    body: int
    end: int


class LeftOut(NamedTuple):
    """A tensor of the skeleton, and its raw data, which can be read while the reader is open."""

    tensor: TensorProto
    blocks: Callable[[], Iterator[bytes]]


class _TruncatedError(DecodeError):
    """A field runs past the end of its message."""


def parse_model(reader: Reader, *, whole: bool) -> tuple[ModelProto, list[LeftOut]]:
    """The model, without the data of its large tensors unless `whole`."""
    model, walker = ModelProto(), _Walker(reader)
    starts_well = reader.head().startswith(b"\x08")  # Every writer puts `ir_version` first.
    try:
        pieces = list(walker.pieces(0, reader.size))
        if whole:
            model.ParseFromString(reader.read(0, reader.size))
        else:
            walker.merge(model, pieces, 0)
        if not model.HasField("graph") or not model.opset_import:
            raise _TruncatedError(
                "it has no opset import" if model.HasField("graph") else "no graph"
            )
    except DecodeError as error:
        if not starts_well:
            raise LoadError(f"{reader.name} is not an ONNX model") from error
        fault = "truncated or incomplete" if isinstance(error, _TruncatedError) else "damaged"
        raise LoadError(f"{reader.name} is {fault} ({error}); copy or export it again") from error
    return model, walker.left_out


class _Walker:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.left_out: list[LeftOut] = []

    def pieces(self, start: int, end: int) -> Iterator[_Piece]:
        """Cut a message at field boundaries."""
        while start < end:
            window = self._reader.read(start, min(start + _WINDOW, end))
            # Unless the message ends here, keep clear of a header that the window cuts.
            limit = len(window) if start + len(window) == end else len(window) - 20
            at, large = 0, None
            while at < limit and large is None:
                short = _SHORT_FIELDS.match(window, at)
                if short and (at := short.end()) >= limit:
                    break
                number, body, stop = _field(window, at)
                if start + stop > end:
                    raise _TruncatedError(f"{start + stop - end:,} bytes are missing")
                if stop - body >= LARGE:
                    large = _Piece(number, start + at, start + body, start + stop)
                else:
                    at = stop
            if at:
                yield _Piece(0, start, start, start + at)
            if large:
                yield large
            start = large.end if large else start + at

    def merge(self, message: Message, pieces: list[_Piece], depth: int) -> None:
        if depth > _MAX_DEPTH:
            raise DecodeError("it is nested too deeply")
        if isinstance(message, TensorProto) and self._leave_out(message, pieces):
            return
        for piece in pieces:
            field = message.DESCRIPTOR.fields_by_number.get(piece.number)
            value: Any = getattr(message, field.name) if field else None
            if field and field.message_type:
                child = value if isinstance(value, Message) else value.add()
                child.SetInParent()
                self.merge(child, list(self.pieces(piece.body, piece.end)), depth + 1)
            elif field and field.type in _PACKED and hasattr(value, "extend"):
                for part in self._split_packed(piece, _PACKED[field.type]):
                    message.MergeFromString(part)
            else:
                message.MergeFromString(self._reader.read(piece.start, piece.end))

    def _leave_out(self, tensor: TensorProto, pieces: list[_Piece]) -> bool:
        """Take all of a tensor but its data, if that is one large field of the right type."""
        fields = TensorProto.DESCRIPTOR.fields_by_number
        names = {p: fields[p.number].name for p in pieces if p.number in fields}
        data = [piece for piece, name in names.items() if name in DATA_FIELDS]
        if len(data) != 1:
            return False
        piece, name, rest = data[0], names[data[0]], TensorProto()
        self.merge(rest, [other for other in pieces if other != piece], _MAX_DEPTH - 1)
        element = TYPE_NAMES.get(rest.data_type, "string")
        if (
            element == "string"
            or (name != "raw_data" and element not in _TYPED_FIELDS[name])
            or rest.data_location == TensorProto.EXTERNAL
            or any(field.name in DATA_FIELDS for field, _ in rest.ListFields())
        ):
            return False
        tensor.MergeFrom(rest)
        if name in ("raw_data", "float_data", "double_data"):  # Packed floats are raw already.
            blocks = partial(self._reader.blocks, piece.body, piece.end)
        else:
            blocks = partial(self._decode_varints, piece, name, DTYPES[element].itemsize)
        self.left_out.append(LeftOut(tensor, blocks))
        return True

    def _decode_varints(self, piece: _Piece, name: str, width: int) -> Iterator[bytes]:
        wide = np.uint64 if name == "uint64_data" else np.int64
        try:
            for part in self._split_packed(piece, 0):
                numbers = getattr(TensorProto.FromString(part), name)
                yield np.array(numbers, wide).astype(f"<u{width}").tobytes()
        except DecodeError as error:
            raise LoadError(f"{self._reader.name} is damaged ({error})") from error

    def _split_packed(self, piece: _Piece, width: int) -> Iterator[bytes]:
        """One packed field as several short ones."""
        at = piece.body
        while at < piece.end:
            part = self._reader.read(at, min(at + _WINDOW, piece.end))
            if not width:
                part = part.rstrip(bytes(range(0x80, 0x100))) or part
            yield sized_header(piece.number, len(part)) + part
            at += len(part)


def sized_header(number: int, size: int) -> bytes:
    """What precedes a field's body of this size."""
    return _encode(number << 3 | _SIZED) + _encode(size)


def _field(window: bytes, at: int) -> tuple[int, int, int]:
    """The number of the field that starts here, and where its body starts and ends."""
    tag, body = _decode(window, at)
    number, wire_type = tag >> 3, tag & 7
    if number and wire_type == _SIZED:
        size, body = _decode(window, body)
        return number, body, body + size
    if number and wire_type == _VARINT:
        return number, body, _decode(window, body)[1]
    if number and wire_type in (_FIXED32, _FIXED64):
        return number, body, body + (4 if wire_type == _FIXED32 else 8)
    raise DecodeError("a field has an impossible tag")


def _decode(window: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(window[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    if at + 10 > len(window):
        raise _TruncatedError("it ends inside a number")
    raise DecodeError("a number is too long")


def _encode(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encode(value >> 7)
