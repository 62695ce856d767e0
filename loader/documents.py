"""Read and write opstage's small, versioned JSON files."""

import json
from typing import Annotated, TypeVar

import msgspec

from opstage.errors import LoadError
from opstage.loader.files import StrPath, atomically, open_reader

T = TypeVar("T")
Digest = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]


class _Version(msgspec.Struct):
    format: Annotated[int, msgspec.Meta(ge=1)]


class LaterFormatError(LoadError):
    """A file was written by a later opstage."""


def encode_document(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value, order="sorted"), indent=1) + b"\n"


def decode_document(label: str, data: bytes, kind: type[T], latest: int) -> T:
    """Raises `ValueError` if it is not JSON of this kind."""
    try:
        tree = json.loads(data)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    version = msgspec.convert(tree, _Version).format
    if version > latest:
        raise LaterFormatError(
            f"{label} has format {version}, and this opstage reads up to format {latest}; "
            "upgrade opstage"
        )
    value = msgspec.convert(tree, kind)
    msgspec.json.encode(value)  # JSON can spell half a surrogate pair, which is not text.
    return value


def read_document(label: str, path: str, kind: type[T], latest: int, limit: int) -> T:
    with open_reader(label, path) as reader:
        check_limit(label, "bytes", reader.size, limit)
        data = reader.read(0, reader.size)
    try:
        return decode_document(label, data, kind, latest)
    except (ValueError, msgspec.ValidationError) as error:
        raise LoadError(f"{label} is not valid: {error}") from error


def write_document(path: StrPath, value: object) -> None:
    with atomically(path) as file:
        file.write(encode_document(value))


def check_limit(label: str, what: str, amount: int, limit: int) -> None:
    if amount > limit:
        raise LoadError(f"{label} is too large: {amount:,} {what}, and the limit is {limit:,}")
