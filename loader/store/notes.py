"""A note in the cache: a checksum of its key and its content, and then that content."""

from pathlib import Path

import msgspec
from xxhash import xxh3_128_digest

_CHECKSUM_BYTES = 16


class Note(msgspec.Struct, frozen=True, array_like=True):
    blobs: list[str]
    """Those that a prune must keep for as long as it keeps the note."""
    value: msgspec.Raw


def encode_note(key: str, value: object, blobs: list[str]) -> bytes:
    content = msgspec.msgpack.encode((blobs, value))
    return xxh3_128_digest(key.encode() + content) + content


def decode_note(path: Path) -> Note:
    """Raises `ValueError` if it is damaged, or was written for another key."""
    data = path.read_bytes()
    content = data[_CHECKSUM_BYTES:]
    if data[:_CHECKSUM_BYTES] != xxh3_128_digest(path.name.encode() + content):
        raise ValueError(f"{path} is damaged")
    return msgspec.msgpack.decode(content, type=Note)
