"""Turn the arguments of `load` and `swap` into the spec of one version of a model."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from opstage.actors.executor.messages import ModelSpec
from opstage.loader.graph.copy import ModelSource
from opstage.loader.libraries.bundle import Bundle, Library, read_bundle
from opstage.loader.libraries.library import Key, key_of
from opstage.loader.ops.python_ops import declaration_of
from opstage.loader.packages.package import is_package, open_package
from opstage.options import Batching, SessionOptions, as_list, seconds, whole_number

Source = str | os.PathLike[str] | bytes
OpSource = str | os.PathLike[str] | bytes | Library | type
Inputs = Mapping[str, Any]


@dataclass
class LoadOptions:
    """Every option of `load`, checked. A swap starts from the last version's."""

    ops: Sequence[OpSource] | None = None
    batching: Batching | None = None
    session: SessionOptions | None = None
    warmup: Inputs | Sequence[Inputs] | None = None
    max_queue: int = 1024
    memory_limit: int | None = None
    static_shapes: Mapping[str, Sequence[int]] | None = None
    isolate: bool = False
    trust: bool | Collection[str] = False
    timeout: float | None = 300.0
    libraries: list[Library] = field(init=False)
    classes: list[type] = field(init=False)
    warmups: list[Inputs] = field(init=False)

    def __post_init__(self) -> None:
        self.libraries, self.classes = sort_ops(self.ops)
        self.ops = (*self.libraries, *self.classes)
        for name, kind in (("batching", Batching), ("session", SessionOptions)):
            if not isinstance(value := getattr(self, name), kind | None):
                raise TypeError(f"{name} must be an opstage.{kind.__name__}, got {value!r}")
        warmup = [self.warmup] if isinstance(self.warmup, Mapping) else self.warmup
        self.warmup = self.warmups = as_list("warmup", warmup)
        if not all(isinstance(inputs, Mapping) for inputs in self.warmups):
            raise TypeError("warmup must be a mapping of inputs, or a list of them")
        self.max_queue = whole_number("max_queue", self.max_queue)
        if self.memory_limit is not None:
            self.memory_limit = whole_number("memory_limit", self.memory_limit)
        if not isinstance(self.static_shapes, Mapping | None):
            raise TypeError(f"static_shapes maps input names to shapes, not {self.static_shapes!r}")
        if self.static_shapes is not None and self.batching:
            raise ValueError("static_shapes fixes the batch size, so it cannot go with batching")
        if not isinstance(self.isolate, bool):
            raise TypeError(f"isolate must be True or False, got {self.isolate!r}")
        self.timeout = seconds("timeout", self.timeout)


def sort_ops(ops: Iterable[OpSource] | None) -> tuple[list[Library], list[type]]:
    """The native libraries among `ops=`, and the Python classes."""
    libraries, classes = [], []
    for entry in as_list("ops", ops):
        if isinstance(entry, type):
            declaration_of(entry)
            classes.append(entry)
        else:
            libraries.append(entry if isinstance(entry, Library) else Library(entry))
    return libraries, classes


def check_source(source: object) -> str | bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if not isinstance(source, str | os.PathLike):
        advice = "; pass its .SerializeToString()" if hasattr(source, "SerializeToString") else ""
        raise TypeError(f"a model is a path or bytes, not {type(source).__name__}{advice}")
    return os.fsdecode(source)


def default_name(source: str | bytes) -> str:
    return (isinstance(source, str) and Path(source).stem) or "model"


def model_source(source: str | bytes) -> ModelSource:
    return ModelSource(source if isinstance(source, str) else f"<{len(source)} bytes>", source)


class Reading(NamedTuple):
    spec: ModelSpec
    keys: dict[Library, Key]
    """What each listed library came to."""
    unpacked: ExitStack | None
    """A package's files, which the spec refers to. They go when this is closed or collected."""


def read_spec(
    name: str,
    version: int,
    source: str | bytes,
    options: LoadOptions,
    kept: Mapping[Library, Bundle],
) -> Reading:
    """Read the package and the libraries, taking from `kept` any whose file has gone. Blocks."""
    shapes = options.static_shapes
    fixed = None if shapes is None else {key: _shape(key, value) for key, value in shapes.items()}
    with ExitStack() as files:
        package = None
        if is_package(source):
            package = files.enter_context(open_package(source, options.trust))
        listed = {
            library: kept[library] if library in kept and _gone(library) else read_bundle(library)
            for library in options.libraries
        }
        # The same bytes listed twice are one library. Sorting lets a wish to keep it loaded win.
        every = [*(package.bundles if package else ()), *listed.values()]
        bundles = {key_of(b): b for b in sorted(every, key=lambda bundle: bundle.keep_loaded)}
        spec = ModelSpec(
            name,
            version,
            package.source if package else model_source(source),
            tuple(bundles.values()),
            tuple(options.classes),
            package.states if package else {},
            options.session or SessionOptions(),
            options.batching,
            options.max_queue,
            options.memory_limit,
            fixed,
        )
        keys = {_anchored(library): key_of(bundle) for library, bundle in listed.items()}
        return Reading(spec, keys, files.pop_all() if package else None)


def _anchored(library: Library) -> Library:
    """The same library, whatever the working directory is later."""
    if isinstance(library.path, bytes):
        return library
    deps = [os.path.abspath(dep) for dep in library.deps]
    return replace(library, path=os.path.abspath(library.path), deps=deps)


def _shape(name: str, shape: Any) -> tuple[int, ...]:
    if not isinstance(shape, Iterable):
        raise TypeError(f"static_shapes[{name!r}] must be a tuple of sizes, got {shape!r}")
    return tuple(whole_number(f"each size in static_shapes[{name!r}]", size, 0) for size in shape)


def _gone(library: Library) -> bool:
    paths = (library.path, *library.deps)
    return not all(isinstance(path, bytes) or os.path.exists(path) for path in paths)
