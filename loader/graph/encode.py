"""Serialize a graph a piece at a time: a tree ensemble is large even without its tensors."""

from collections.abc import Iterator
from typing import Any

from google.protobuf.message import Message
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto

from opstage.loader.graph.wire import sized_header

_ITEMS = 8192


def encode(message: Message) -> Iterator[bytes]:
    """Bytes that parse back to this message, none of which took protobuf long to make."""
    if not _may_be_large(message):
        yield message.SerializeToString()
        return
    make: Any = type(message)
    for field, value in message.ListFields():
        repeated = hasattr(value, "extend")
        if field.message_type:
            for child in value if repeated else [value]:
                body = list(encode(child))
                yield sized_header(field.number, sum(map(len, body)))
                yield from body
        elif repeated:
            for at in range(0, len(value), _ITEMS):
                yield make(**{field.name: value[at : at + _ITEMS]}).SerializeToString()
        elif isinstance(value, bytes):  # Also how protobuf gives a string that is not UTF-8.
            yield from (sized_header(field.number, len(value)), value)
        else:
            yield make(**{field.name: value}).SerializeToString()


def _may_be_large(message: Message) -> bool:
    if isinstance(message, NodeProto):
        return any(map(_may_be_large, message.attribute))
    if isinstance(message, AttributeProto):
        items = len(message.ints) + len(message.floats) + len(message.strings)
        return items > _ITEMS or message.HasField("g")
    return isinstance(message, ModelProto | GraphProto)
