"""Describe a model, a library or a package from its bytes alone. Runs none of its code."""

import os
import platform
import re
from typing import Literal

import msgspec

from opstage.errors import LoadError
from opstage.loader.build.builder import is_source
from opstage.loader.files import Content, open_reader
from opstage.loader.graph.copy import ModelSource, external_files, read_skeleton
from opstage.loader.graph.nodes import used_ops
from opstage.loader.graph.shapes import read_signature
from opstage.loader.libraries.bundle import (
    Bundle,
    OpNote,
    make_bundle,
    read_bundle,
    read_file,
)
from opstage.loader.libraries.elf import Elf
from opstage.loader.libraries.recipe import Library
from opstage.loader.packages.package import inspect_package, is_package
from opstage.text import readable
from opstage.values import Shape, ValueInfo


class File(msgspec.Struct, frozen=True):
    name: str
    size: int
    sha256: str


class Value(msgspec.Struct, frozen=True):
    name: str
    type: str
    dtype: str | None
    shape: Shape | None
    optional: bool


class UsedOp(msgspec.Struct, frozen=True):
    domain: str
    name: str


class ModelFacts(msgspec.Struct, frozen=True):
    """The inputs, outputs and ops of an .ort model are None."""

    format: Literal["onnx", "ort"]
    graph: File
    data: list[File]
    inputs: list[Value] | None = None
    outputs: list[Value] | None = None
    ops: list[UsedOp] | None = None
    metadata: dict[str, str] = {}


class LibraryFacts(msgspec.Struct, frozen=True):
    name: str
    digest: str
    machine: str
    parts: list[File]
    needs: list[str]
    """The shared libraries that are not among its parts."""
    ops: list[OpNote]
    unknown_ops: str | None
    """Why it may have ops that are not listed."""


class State(msgspec.Struct, frozen=True):
    node: str
    domain: str
    name: str
    size: int
    sha256: str


class Facts(msgspec.Struct, frozen=True):
    kind: Literal["model", "library", "package"]
    file: File
    format: int | None = None
    """A package's."""
    model: ModelFacts | None = None
    libraries: list[LibraryFacts] = []
    states: list[State] = []


def inspect(path: str, label: str | None = None) -> Facts:
    """A package is verified as it is read. `label` stands for the path in the facts. Blocks."""
    name = readable(label or path)
    with open_reader(f"file {name!r}", path) as reader:
        head = reader.head()
    if head.startswith(b"\x7fELF") or re.search(r"\.so[.\d]*$", path):
        return Facts("library", _file(name, path), libraries=[_library(_read(name, path))])
    if is_source(path):
        raise LoadError(f"{name} is a source file; inspect the library that `opstage build` makes")
    if is_package(path) or path.endswith(".opstage"):
        return _package(name, path)
    source = ModelSource(name, path)
    data = [_file(location, file) for location, file in external_files(source).items()]
    graph = _file(name, path)
    return Facts("model", graph, model=_model(source, graph, data))


def _read(name: str, path: str) -> Bundle:
    """With its private dependencies, unless it is for another architecture."""
    bundle = make_bundle([(name, read_file(path, name))])
    if Elf(bundle.parts[0].data, name).machine != platform.machine() or is_source(path):
        return bundle
    return read_bundle(Library(path))


def _package(name: str, path: str) -> Facts:
    with inspect_package(path) as package:
        manifest = package.manifest
        graph = File(manifest.graph.path, manifest.graph.size, manifest.graph.sha256)
        data = [File(at, entry.size, entry.sha256) for at, entry in manifest.data.items()]
        return Facts(
            "package",
            _file(name, path),
            manifest.format,
            _model(package.source, graph, data),
            [_library(bundle) for bundle in package.bundles],
            [State(at, s.domain, s.name, s.size, s.sha256) for at, s in manifest.states.items()],
        )


def _model(source: ModelSource, graph: File, data: list[File]) -> ModelFacts:
    if (proto := read_skeleton(source)) is None:
        return ModelFacts("ort", graph, data)
    signature = read_signature(proto)
    return ModelFacts(
        "onnx",
        graph,
        data,
        [_value(info) for info in signature.inputs],
        [_value(info) for info in signature.outputs],
        [UsedOp(*op) for op in sorted({(readable(d), readable(n)) for d, n in used_ops(proto)})],
        {readable(key): readable(value) for key, value in signature.metadata.items()},
    )


def _value(info: ValueInfo) -> Value:
    dtype = info.element if info.kind == "tensor" else None
    shape = info.shape and tuple(readable(d) if isinstance(d, bytes) else d for d in info.shape)
    return Value(readable(info.name), info.type, dtype, shape, info.optional)


def unpacked_needs(bundle: Bundle) -> list[str]:
    """The shared libraries that a bundle needs and does not hold."""
    elves = [Elf(part.data, part.name) for part in bundle.parts]
    private = {part.name for part in bundle.parts} | {elf.soname for elf in elves}
    needs = {os.path.basename(name) for elf in elves for name in elf.needed} - private
    return sorted(needs)


def _library(bundle: Bundle) -> LibraryFacts:
    root, notes = bundle.parts[0], bundle.notes()
    unknown = None
    if bundle.exports("RegisterCustomOps"):
        unknown = "it is an ONNX Runtime op library, which names its ops only when it runs"
    elif bundle.exports("opstage_query") and not notes:
        unknown = "it has no notes to describe its ops"
    parts = [File(part.name, len(part.data), part.digest) for part in bundle.parts]
    machine, needs = Elf(root.data, root.name).machine, unpacked_needs(bundle)
    return LibraryFacts(root.name, bundle.digest, machine, parts, needs, notes, unknown)


def _file(name: str, path: Content) -> File:
    with open_reader(f"file {name!r}", path) as reader:
        return File(name, reader.size, reader.sha256())
