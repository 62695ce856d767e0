"""A package's manifest, and the limits on what it may list. docs/packages.md is the format."""

from typing import Annotated

import msgspec

from opstage.errors import LoadError
from opstage.loader.documents import Digest, check_limit, decode_document, encode_document
from opstage.loader.graph.copy import is_safe_location

FORMAT = 1
MANIFEST_NAME = "manifest.json"

MAX_ENTRIES = 10_000
MAX_INDEX_BYTES = 4 << 20
"""For the manifest, and for the zip's own directory."""
MAX_GRAPH_BYTES = 2 << 30
MAX_DATA_BYTES = 256 << 30
MAX_LIBRARY_BYTES = 4 << 30
MAX_STATE_BYTES = 4 << 30


class Entry(msgspec.Struct, frozen=True):
    """One file of the zip."""

    path: str
    size: Annotated[int, msgspec.Meta(ge=0)]
    sha256: Digest


class PartEntry(Entry, frozen=True):
    name: str
    """The library's file name, or the name that a dependency is needed by."""


class LibraryEntry(msgspec.Struct, frozen=True):
    digest: Digest
    """What `trust=` lists. It covers the private dependencies too."""
    keep_loaded: bool
    parts: Annotated[tuple[PartEntry, ...], msgspec.Meta(min_length=1)]


class StateEntry(Entry, frozen=True):
    domain: str
    name: str


class Manifest(msgspec.Struct, frozen=True):
    """What a package holds."""

    format: int
    graph: Entry
    data: dict[str, Entry]
    """By external-data location."""
    libraries: tuple[LibraryEntry, ...]
    states: dict[str, StateEntry]
    """By node path."""

    def parts(self) -> list[PartEntry]:
        return [part for library in self.libraries for part in library.parts]

    def entries(self) -> list[Entry]:
        """Every reference to a file, in the order of the zip. A file may be referred to twice."""
        return [*self.parts(), *self.states.values(), self.graph, *self.data.values()]


def encode_manifest(manifest: Manifest, label: str) -> bytes:
    _check(manifest, label)
    data = encode_document(manifest)
    check_limit(label, "bytes of manifest", len(data), MAX_INDEX_BYTES)
    return data


def decode_manifest(data: bytes, label: str) -> Manifest:
    try:
        manifest = decode_document(label, data, Manifest, FORMAT)
    except (ValueError, msgspec.ValidationError) as error:
        raise LoadError(f"{label} has an invalid {MANIFEST_NAME}: {error}") from error
    _check(manifest, label)
    return manifest


def check_path(label: str, path: str) -> None:
    if not is_safe_location(path.replace("\\", "/")):
        raise LoadError(f"{label} has an entry that points outside it: {path!r}")


def _check(manifest: Manifest, label: str) -> None:
    entries = manifest.entries()
    check_limit(label, "entries", len(entries) + 1, MAX_ENTRIES)
    for what, group, limit in (
        ("graph", [manifest.graph], MAX_GRAPH_BYTES),
        ("external data", manifest.data.values(), MAX_DATA_BYTES),
        ("libraries", manifest.parts(), MAX_LIBRARY_BYTES),
        ("state", manifest.states.values(), MAX_STATE_BYTES),
    ):
        check_limit(label, f"bytes of {what}", sum(entry.size for entry in group), limit)
    for path in (*(e.path for e in entries), *manifest.data, *(p.name for p in manifest.parts())):
        check_path(label, path)
