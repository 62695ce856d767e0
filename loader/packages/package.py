"""Write and open packages: a model, its libraries and its ops' state in one zip."""

import os
import re
import stat
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

import msgspec

from opstage.errors import LoadError, UntrustedCodeError
from opstage.loader.files import (
    Content,
    Reader,
    Region,
    StrPath,
    atomically,
    memory_file,
    open_reader,
    stamp_of,
)
from opstage.loader.graph.copy import ModelSource, external_files
from opstage.loader.libraries.bundle import Bundle, make_bundle
from opstage.loader.libraries.elf import Elf
from opstage.loader.packages.archive import Archive, open_zip, starts_with_manifest
from opstage.loader.packages.manifest import (
    FORMAT,
    MANIFEST_NAME,
    Entry,
    LibraryEntry,
    Manifest,
    PartEntry,
    StateEntry,
    encode_manifest,
)

PathOrBytes = StrPath | Content

_IN_MEMORY = 1 << 20
_LEAST_ZIP = 100
"""A zip with one entry is no smaller, so too little is left to say what it was."""


class NodeState(msgspec.Struct, frozen=True):
    """What one node's op serialized."""

    domain: str
    name: str
    data: bytes


class Package(msgspec.Struct, frozen=True):
    """A package's verified content. `source` is good until the package is closed."""

    manifest: Manifest
    source: ModelSource
    bundles: tuple[Bundle, ...]
    states: dict[str, NodeState]
    """By node path."""


def is_package(package: PathOrBytes) -> bool:
    """Whether this is, or was before it was damaged, a package. False if it cannot be read."""
    try:
        with _open(package) as reader:
            head = reader.head()
            return starts_with_manifest(head) or (
                head.startswith(b"PK\x03\x04")
                and (reader.size < _LEAST_ZIP or MANIFEST_NAME in open_zip(reader).namelist())
            )
    except LoadError:
        return False


def open_package(
    package: PathOrBytes, trust: bool | Collection[str]
) -> AbstractContextManager[Package]:
    """Unpack and verify a package whose libraries are trusted, and fit this machine."""
    if isinstance(trust, bool):
        return _unpack(package, allowed=None if trust else set(), to_run=True)
    return _unpack(package, allowed=_digests(trust), to_run=True)


def inspect_package(package: PathOrBytes) -> AbstractContextManager[Package]:
    """Unpack and verify any package, to look at. Its libraries must not be loaded."""
    return _unpack(package, allowed=None, to_run=False)


def write_package(
    output: StrPath,
    source: ModelSource,
    bundles: Sequence[Bundle],
    states: Mapping[str, NodeState],
    check: Callable[[], None] = lambda: None,
) -> None:
    """Write a package atomically, unless `check` raises. The same content gives the same bytes."""
    label = f"package {os.fspath(output)!r}"
    files = external_files(source)
    for path in (source.graph, *files.values()):
        if isinstance(path, str) and os.path.realpath(path) == os.path.realpath(output):
            raise LoadError(f"{label} would overwrite a file of the model; choose another output")
    _check_states(label, states, bundles)
    contents: dict[str, tuple[str, Content]] = {}

    def add(folder: str, name: str, content: Content) -> tuple[str, int, str]:
        with open_reader(name, content) as reader:
            digest = reader.sha256()
        contents[f"{folder}/{digest}"] = name, content
        return f"{folder}/{digest}", reader.size, digest

    manifest = Manifest(
        FORMAT,
        Entry(*add("graph", f"model {source.label!r}", source.graph)),
        {at: Entry(*add("data", f"external data {at!r}", path)) for at, path in files.items()},
        tuple(
            LibraryEntry(
                bundle.digest,
                bundle.keep_loaded,
                tuple(PartEntry(*add("lib", p.name, p.data), p.name) for p in bundle.parts),
            )
            for bundle in distinct(bundles)
        ),
        {
            path: StateEntry(*add("state", path, state.data), state.domain, state.name)
            for path, state in sorted(states.items())
        },
    )
    index = encode_manifest(manifest, label)
    try:
        with atomically(output, check) as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr(_zip_info(MANIFEST_NAME, len(index)), index)
            for path, entry in {entry.path: entry for entry in manifest.entries()}.items():
                check()
                info = _zip_info(path, entry.size)
                with archive.open(info, "w") as member, open_reader(*contents[path]) as reader:
                    if reader.size != entry.size or reader.sha256(member) != entry.sha256:
                        raise LoadError(
                            f"{reader.name} changed while it was being packed; try again"
                        )
    except OSError as error:
        raise LoadError(f"cannot write {label}: {error.strerror}") from error


def _open(package: PathOrBytes) -> AbstractContextManager[Reader]:
    content = package if isinstance(package, bytes | Region) else os.fspath(package)
    return open_reader(f"package {_name(package)!r}", content)


def _name(package: PathOrBytes) -> str:
    if isinstance(package, Region):
        return package.path
    return f"<{len(package)} bytes>" if isinstance(package, bytes) else os.fspath(package)


@contextmanager
def _unpack(package: PathOrBytes, *, allowed: set[str] | None, to_run: bool) -> Iterator[Package]:
    with ExitStack() as stack:
        with _open(package) as reader:
            archive = Archive(reader)
            manifest = archive.manifest
            bundles = tuple(_read_bundle(archive, library) for library in manifest.libraries)
            if to_run:
                for part in (part for bundle in bundles for part in bundle.parts):
                    Elf(part.data, f"{part.name} in {archive.label}").check_machine()
            if allowed is not None:
                _check_trust(archive.label, bundles, allowed)
            states = {
                path: NodeState(entry.domain, entry.name, archive.read(entry))
                for path, entry in manifest.states.items()
            }
            _check_states(archive.label, states, bundles)
            source = _locate(archive, reader.descriptor, _name(package), stack)
        yield Package(manifest, source, bundles, states)


def _read_bundle(archive: Archive, library: LibraryEntry) -> Bundle:
    bundle = make_bundle([(p.name, archive.read(p)) for p in library.parts], library.keep_loaded)
    if bundle.digest != library.digest:
        raise archive.altered(f"library {bundle.name} does not have the listed digest")
    return bundle


def _locate(archive: Archive, descriptor: int | None, name: str, stack: ExitStack) -> ModelSource:
    """The graph and its data, verified. They are read in place, or else unpacked in memory."""
    manifest = archive.manifest
    if manifest.graph.size <= _IN_MEMORY and not manifest.data:
        return ModelSource(name, archive.read(manifest.graph), {})
    entries = manifest.graph, *manifest.data.values()
    try:
        stamp = () if descriptor is None else stamp_of(descriptor)
        starts = [start for e in entries if stamp and (start := archive.start_of(e)) is not None]
        if descriptor is not None and len(starts) == len(entries):
            stack.callback(os.close, number := os.dup(descriptor))
        else:
            stack.callback(os.close, number := memory_file("opstage-package"))
            starts.clear()
            with open(number, "wb", closefd=False) as file:
                for entry in entries:
                    starts.append(file.tell())
                    file.writelines(archive.blocks(entry))
            stamp = stamp_of(number)
    except OSError as error:
        raise LoadError(f"cannot unpack {archive.label}: {error}") from error
    graph, *data = (
        Region(f"/proc/self/fd/{number}", start, entry.size, stamp)
        for start, entry in zip(starts, entries, strict=True)
    )
    return ModelSource(name, graph, dict(zip(manifest.data, data, strict=True)))


def _digests(trust: Collection[str]) -> set[str]:
    if isinstance(trust, str | bytes) or not isinstance(trust, Collection):
        raise TypeError(f"trust must be True, False or a list of digests, got {trust!r}")
    for digest in trust:
        if not isinstance(digest, str) or not re.fullmatch("[0-9a-fA-F]{64}", digest):
            raise ValueError(f"trust lists {digest!r}, which is not a SHA-256 of 64 hex digits")
    return {digest.lower() for digest in trust}


def _check_trust(label: str, bundles: Iterable[Bundle], allowed: set[str]) -> None:
    untrusted = [
        f"{bundle.name!r} ({bundle.digest})"
        for bundle in bundles
        if bundle.digest not in allowed and not allowed >= {part.digest for part in bundle.parts}
    ]
    if untrusted:
        raise UntrustedCodeError(
            f"{label} carries native code that is not trusted: {', '.join(untrusted)}; if you "
            "trust its author, pass trust=True or a list of these digests (--trust in a command)"
        )


def _check_states(label: str, states: Mapping[str, NodeState], bundles: Sequence[Bundle]) -> None:
    notes = [bundle.notes() for bundle in bundles] if states else []
    declared = {(note.domain, note.name) for library in notes for note in library}
    for path, state in states.items():
        op = f"op {state.domain}::{state.name} (node {path})"
        if not state.data:
            raise LoadError(f"{label}: {op} has state, but it serialized to no bytes")
        # What a library without notes offers is known only once it is loaded.
        if (state.domain, state.name) not in declared and all(notes):
            raise LoadError(f"{label} has state for {op}, which none of its libraries defines")


def distinct(bundles: Sequence[Bundle]) -> list[Bundle]:
    """Each library once, in an order that does not depend on how they were listed."""
    found: dict[str, Bundle] = {}
    for bundle in sorted(bundles, key=lambda b: (b.digest, not b.keep_loaded, b.parts[0].name)):
        if bundle.in_place:
            raise LoadError(
                f"library {bundle.name} is loaded in place, so it cannot be packed; "
                "drop in_place=True and list what it needs in deps="
            )
        found.setdefault(bundle.digest, bundle)
    return list(found.values())


def _zip_info(path: str, size: int) -> zipfile.ZipInfo:
    """Dated 1980 and not compressed: deflate's output differs between builds of zlib."""
    info = zipfile.ZipInfo(path)
    info.file_size = size
    info.external_attr = (stat.S_IFREG | 0o644) << 16
    return info
