"""Call shapes, and the profile that counts them. docs/static-kernels.md is the format."""

import hashlib
import math
import struct
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any

import msgspec
import numpy as np

from opstage.loader.documents import Digest, read_document
from opstage.loader.graph.nodes import Attribute
from opstage.loader.libraries.bundle import Bundle
from opstage.loader.libraries.elf import Elf
from opstage.loader.libraries.fingerprint import fingerprint
from opstage.loader.ops.registry import BoundNode
from opstage.values import DTYPES, TYPE_CODES, TYPE_NAMES

FORMAT = 1
MAX_BYTES = 64 << 20
MAX_VALUES = 256
MAX_TEXT = 4096
"""An attribute with more values, or more bytes of text, is recorded by its digest."""

Size = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Shape = Annotated[tuple[Size, ...], msgspec.Meta(max_length=64)]
Value = int | float | str
_FLOATS = {"float32": ">f", "float64": ">d"}
_INTEGERS = {"bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32"}


class Input(msgspec.Struct, frozen=True):
    """The element type and shape of one input."""

    type: str
    shape: Shape

    def __post_init__(self) -> None:
        if self.type not in TYPE_CODES:
            raise ValueError(f"{self.type!r} is not an element type")
        if math.prod(self.shape) >= 2**63:
            raise ValueError(f"no tensor can have the shape {list(self.shape)}")

    def __str__(self) -> str:
        return f"{self.type}[{', '.join(map(str, self.shape))}]"


class Constant(msgspec.Struct, frozen=True, omit_defaults=True):
    """An attribute as an op sees it: its exact values, or else their digest."""

    type: str
    shape: Shape
    values: Annotated[tuple[Value, ...], msgspec.Meta(max_length=MAX_VALUES)] | None = None
    sha256: Digest | None = None

    def __post_init__(self) -> None:
        if (self.values is None) == (self.sha256 is None):
            raise ValueError("an attribute has either values or a sha256")
        if self.values is None:
            return
        if len(self.values) != math.prod(self.shape):
            raise ValueError(f"{len(self.values)} values do not fill the shape {list(self.shape)}")
        # JSON tools write 2.0 as 2, and people write 0.1 for the nearest float32.
        values = tuple(_spell(self.type, data) for data in self.items())
        msgspec.structs.force_setattr(self, "values", values)

    def items(self) -> list[int | bytes]:
        """Each value: an integer, a float's big-endian bytes, or a string's bytes."""
        return [_parse(self.type, value) for value in self.values or ()]


class OpCall(msgspec.Struct, frozen=True):
    """A call shape: all that must be equal for a static kernel to apply."""

    domain: str
    name: str
    inputs: tuple[Input | None, ...]
    attributes: dict[str, Constant]

    @property
    def op(self) -> str:
        return f"{self.domain}::{self.name}"

    def key(self) -> bytes:
        """Equal for equal call shapes alone. Unlike `==`, it tells 0.0 from -0.0."""
        return canonical([self.domain, self.name, self.inputs, self.attributes])

    def tensors(self) -> list[tuple[int, Sequence[int]] | None]:
        return [(TYPE_CODES[each.type], each.shape) if each else None for each in self.inputs]

    def __str__(self) -> str:
        return f"{self.op}({', '.join(str(each or '_') for each in self.inputs)})"


class Origin(msgspec.Struct, frozen=True):
    """The library that an op came from."""

    name: str
    digest: Digest
    fingerprint: Digest
    soname: str = ""


class Sample(OpCall, frozen=True):
    count: Size
    library: Origin | None
    """None for an op in Python."""


class Profile(msgspec.Struct, frozen=True):
    format: int
    model: str
    signatures: list[Sample]
    """The most frequent first."""


def collect(model: str, nodes: Sequence[BoundNode], bundles: Iterable[Bundle]) -> Profile:
    """What these nodes have been called with. Blocks."""
    origins = origins_of(bundles)
    counts: Counter[bytes] = Counter()
    samples = {}
    for node in nodes:
        offer, attributes = node.offer, constants_of(node.attributes)
        for tensors, count in node.native.profile():
            inputs = tuple(t and Input(TYPE_NAMES[t[0]], tuple(t[1])) for t in tensors)
            library = origins.get(offer.digest or "")
            sample = Sample(offer.domain, offer.name, inputs, attributes, count, library)
            samples[key := sample.key()] = sample
            counts[key] += count
    order = sorted(counts, key=lambda key: (-counts[key], key))
    merged = [msgspec.structs.replace(samples[key], count=counts[key]) for key in order]
    return Profile(FORMAT, model, merged)


def read_profile(path: str) -> Profile:
    return read_document(f"profile {path!r}", path, Profile, FORMAT, MAX_BYTES)


def origins_of(bundles: Iterable[Bundle]) -> dict[str, Origin]:
    """By digest."""
    return {bundle.digest: _origin(bundle) for bundle in bundles}


def constants_of(attributes: Mapping[str, Attribute]) -> dict[str, Constant]:
    return {name: _constant(value) for name, value in attributes.items()}


def canonical(value: object) -> bytes:
    return msgspec.json.encode(value, order="sorted")


def _origin(bundle: Bundle) -> Origin:
    root = bundle.parts[0]
    soname = Elf(root.data, root.name).soname or ""
    return Origin(root.name, bundle.digest, fingerprint(root.data, root.name), soname)


def _constant(value: Attribute) -> Constant:
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(value, np.ndarray):
        return _tensor(value)
    if isinstance(value, list) and isinstance(first, np.ndarray):
        digest = hashlib.sha256(canonical([_tensor(np.asarray(each)) for each in value]))
        return Constant("tensors", (len(value),), sha256=digest.hexdigest())
    kind = object if isinstance(first, str | bytes) else "f4" if isinstance(first, float) else "i8"
    return _tensor(np.array(value, kind))


def _tensor(array: np.ndarray[Any, Any]) -> Constant:
    items: list[Any]
    if array.dtype.kind in "OUS":
        items = [text.encode() if isinstance(text, str) else text for text in array.flat]
        kind = "string" if all(map(_is_text, items)) else "bytes"
        data = b"".join(struct.pack("<Q", len(text)) + text for text in items)
        small = len(items) <= MAX_VALUES and sum(map(len, items)) <= MAX_TEXT
    else:
        kind, data = array.dtype.name, array.tobytes()
        small = array.size <= MAX_VALUES and (kind in _FLOATS or kind in _INTEGERS)
        width = array.itemsize
        items = [data[at : at + width] for at in range(0, len(data) if small else 0, width)]
        items = [
            item[::-1] if kind in _FLOATS else int.from_bytes(item, "little", signed=kind[0] == "i")
            for item in items
        ]
    if not small:
        return Constant(kind, array.shape, sha256=hashlib.sha256(data).hexdigest())
    return Constant(kind, array.shape, tuple(_spell(kind, item) for item in items))


def _is_text(data: bytes) -> bool:
    return data.decode(errors="replace").encode() == data


def _spell(kind: str, item: int | bytes) -> Value:
    if isinstance(item, int):
        return item
    if kind in _FLOATS:
        number: float = struct.unpack(_FLOATS[kind], item)[0]
        return number if math.isfinite(number) else f"0x{item.hex()}"
    return item.decode() if kind == "string" else item.hex()


def _parse(kind: str, value: Value) -> int | bytes:
    with suppress(ValueError, OverflowError):
        if isinstance(value, str):
            if kind in ("string", "bytes"):
                return value.encode() if kind == "string" else bytes.fromhex(value)
            if kind in _FLOATS and value.startswith("0x"):
                bits = bytes.fromhex(value[2:])
                if len(bits) == DTYPES[kind].itemsize:
                    return bits
        elif kind in _FLOATS:
            return struct.pack(_FLOATS[kind], float(value))
        elif kind in _INTEGERS and isinstance(value, int) and -(2**63) <= value < 2**63:
            return value
    raise ValueError(f"{value!r:.80} is not a value of type {kind!r:.80}")
