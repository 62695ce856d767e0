"""Turn the arguments of `load` and `swap` into the spec of one version of a model."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from typing import NamedTuple

import msgspec

from opstage.actors.options import LoadOptions
from opstage.device.stats import BatchingStatus
from opstage.loader.graph.copy import ModelSource
from opstage.loader.kept import KeptGraph, KeptLibrary, read_library
from opstage.loader.libraries.bundle import Bundle
from opstage.loader.libraries.library import key_of
from opstage.loader.libraries.recipe import Library, anchored
from opstage.loader.ops.kept_modules import Modules, read_modules
from opstage.loader.packages.package import NodeState, is_package, open_package

Source = str | os.PathLike[str] | bytes


class ModelSpec(msgspec.Struct, frozen=True):
    """One version of a model. Its files are read once, as the executor starts."""

    name: str
    version: int
    options: LoadOptions
    source: ModelSource
    bundles: tuple[Bundle, ...]
    states: dict[str, NodeState]
    batching: BatchingStatus | None = None
    """What its trial had found when it last went to sleep."""
    modules: Modules = {}
    """For workers to import its Python ops from."""

    def without_graph(self) -> "ModelSpec":
        """For an executor that has started, and need not keep what nothing will read again."""
        source = msgspec.structs.replace(self.source, graph=b"")
        return msgspec.structs.replace(self, source=source, states={})


class Reading(NamedTuple):
    spec: ModelSpec
    libraries: dict[Library, KeptLibrary]
    """What each listed library came to."""
    graph: KeptGraph
    unpacked: ExitStack | None
    """A package's files, which the spec refers to. They go when this is closed or collected."""


def check_source(source: object) -> ModelSource:
    if isinstance(source, bytes | bytearray | memoryview):
        return ModelSource(f"<{len(data := bytes(source))} bytes>", data)
    if not isinstance(source, str | os.PathLike):
        advice = "; pass its .SerializeToString()" if hasattr(source, "SerializeToString") else ""
        raise TypeError(f"a model is a path or bytes, not {type(source).__name__}{advice}")
    return ModelSource(path := os.fsdecode(source), path)


def read_spec(
    name: str,
    version: int,
    source: ModelSource,
    options: LoadOptions,
    kept: Mapping[Library, KeptLibrary],
) -> Reading:
    """Read the package and the libraries, taking from `kept` any whose file has gone. Blocks."""
    with ExitStack() as files:
        package, graph = None, KeptGraph(source)
        if is_package(source.graph):
            package = files.enter_context(open_package(source.graph, options.trust))
        listed = {
            anchored(library): read_library(library, kept.get(library))
            for library in options.libraries
        }
        # The same bytes listed twice are one library. Sorting lets a wish to keep it loaded win.
        every = [*(package.bundles if package else ()), *(each.bundle for each in listed.values())]
        bundles = {key_of(b): b for b in sorted(every, key=lambda bundle: bundle.keep_loaded)}
        source, states = (package.source, package.states) if package else (source, {})
        modules = read_modules(options.classes if options.isolate else ())
        spec = ModelSpec(
            name, version, options, source, (*bundles.values(),), states, None, modules
        )
        return Reading(spec, listed, graph, files.pop_all() if package else None)
