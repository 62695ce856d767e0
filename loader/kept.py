"""What a version keeps of its files, for a swap that is not given them again. All of it blocks."""

import os
import time
from contextlib import suppress
from functools import partial

import msgspec
from msgspec.structs import replace

from opstage.errors import LoadError
from opstage.loader.build.builder import Build
from opstage.loader.build.diagnostics import show_warnings
from opstage.loader.files import Stamp, open_reader, stamp_at
from opstage.loader.graph.copy import (
    ModelSource,
    data_locations,
    external_files,
    stored_copy,
    writing,
)
from opstage.loader.libraries.bundle import Bundle, read_bundle
from opstage.loader.libraries.recipe import Library, listed_paths
from opstage.loader.packages.package import is_package
from opstage.loader.store.store import WeightLease

IN_MEMORY = 16 << 10
"""A graph of this size costs less than the rest of a model that sleeps."""
_EXTERNAL = b"location"
"""External data is named under this key, so few graphs need to be parsed."""


class KeptLibrary(msgspec.Struct, frozen=True):
    bundle: Bundle
    stamps: dict[str, Stamp]
    """The files that it was made from."""


def read_library(library: Library, kept: KeptLibrary | None) -> KeptLibrary:
    """Read it again, unless its files have gone. An edit to one that is left is never ignored."""
    if kept:
        now = {path: stamp_at(path) for path in kept.stamps}
        edited = any(stamp and stamp != kept.stamps[path] for path, stamp in now.items())
        gone = [not now[path] for path in listed_paths(library)]
        if any(gone) and (all(gone[: len(library.files)]) or not edited):
            return kept

    def built(build: Build) -> None:
        show_warnings(library.sources[0], build.warnings)
        for path in build.inputs:
            stamps.setdefault(path, stamp_at(path))

    stamps = {os.path.abspath(path): stamp_at(path) for path in listed_paths(library)}
    return KeptLibrary(read_bundle(library, on_build=built), stamps)


class KeptGraph:
    """A copy of a model, or else a way to tell that its files are as they were.

    A copy of every model would keep weights on disk that the optimiser has replaced, so a large one
    is copied only if it is given a lease.
    """

    def __init__(self, source: ModelSource) -> None:
        """Make this before the load reads the model. Unless it `has_copy`, `settle` it after."""
        self.lease: WeightLease | None = None
        """Whoever has this object releases it."""
        self._label, self._since = source.label, time.time_ns()
        self._copy: ModelSource | None = None
        self._stamp: Stamp = None
        if isinstance(path := source.graph, str):
            self._stamp = stamp_at(path)
            if self._stamp and not os.path.isabs(path):
                source = replace(source, graph=os.path.join(os.getcwd(), path))
        elif len(path) <= IN_MEMORY and _EXTERNAL not in path:
            self._copy = source
        self._original = None if self._copy else source

    def settle(self) -> None:
        """The load has succeeded, so a failure to copy is left for a swap to report."""
        original = self._original
        assert original
        with suppress(LoadError, OSError):
            if (copy := self._make_copy(original)) and self._unchanged(original):
                self._copy = copy
        if self.lease and not self._copy:
            self.lease.keep_only(())
        if self._copy or isinstance(original.graph, bytes):
            self._original = None

    @property
    def has_copy(self) -> bool:
        return self._copy is not None

    def source(self) -> ModelSource:
        if self._copy:
            if lease := self.lease:
                with writing(self._label):
                    for name in lease.kept:
                        lease.keep(name)  # This checks it.
            return self._copy
        with suppress(LoadError, OSError):
            if self._original and self._unchanged(self._original):
                return self._original
        why = "its files have changed or gone" if self._original else "it was given as bytes"
        raise LoadError(
            f"model {self._label!r} keeps no copy of its graph, and {why}; pass the graph to swap()"
        )

    def _make_copy(self, source: ModelSource) -> ModelSource | None:
        with open_reader(self._label, source.graph) as reader:
            if reader.size <= IN_MEMORY:
                data = reader.read(0, reader.size)
                if _EXTERNAL not in data or is_package(data) or not data_locations(source):
                    return ModelSource(self._label, data)
            if not (lease := self.lease):
                return None
            if is_package(source.graph):
                name = lease.add(partial(reader.blocks, 0, reader.size))
                return ModelSource(self._label, str(lease.folder / name))
        copy = stored_copy(source, lease)
        if isinstance(copy.graph, bytes) and len(copy.graph) > IN_MEMORY:
            name = lease.add([copy.graph].__iter__)
            return replace(copy, graph=str(lease.folder / name))
        return copy

    def _unchanged(self, source: ModelSource) -> bool:
        if not isinstance(source.graph, str):
            return True
        data = () if source.data or is_package(source.graph) else external_files(source).values()
        times = (look(str(path)).st_ctime_ns for path in data for look in (os.stat, os.lstat))
        return stamp_at(source.graph) == self._stamp and max(times, default=0) < self._since
