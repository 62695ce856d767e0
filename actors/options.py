"""The options of `load`. `swap`, workers, TOML files and Ray all take them from here."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Self

import msgspec
from msgspec.structs import asdict, force_setattr

from opstage.loader.libraries.recipe import Library
from opstage.loader.ops.python_ops import declaration_of
from opstage.options import (
    PRECISIONS,
    Batching,
    Precision,
    Priority,
    SessionOptions,
    State,
    as_list,
    rank,
    seconds,
    whole_number,
)

OpSource = str | os.PathLike[str] | bytes | Library | type
Inputs = Mapping[str, Any]


class LoadOptions(msgspec.Struct, frozen=True):
    """Making one checks it, and puts each option in one form: `ops` and `warmup` become lists."""

    ops: Sequence[OpSource] = ()
    batching: Batching | None = None
    state: State | None = None
    precision: Precision | None = None
    session: SessionOptions = SessionOptions()
    warmup: Sequence[Inputs] = ()
    priority: Priority = "normal"
    max_queue: int = 1024
    max_concurrency: int | None = None
    memory_limit: int | None = None
    static_shapes: Mapping[str, tuple[int, ...]] | None = None
    isolate: bool = False
    lazy: bool = False
    trust: bool | Collection[str] = False
    timeout: float = 300.0

    def __post_init__(self) -> None:
        given: dict[str, Any] = asdict(self)
        for name, kind in ("batching", Batching), ("state", State), ("session", SessionOptions):
            if not isinstance(given[name], kind | None):
                raise TypeError(f"{name} must be an opstage.{kind.__name__}, got {given[name]!r}")
        if self.state and self.batching and self.batching.pad:
            raise ValueError(
                "pad cannot go with state, which would carry the padding on; to join sequences at "
                "different positions, give State a mask"
            )
        if not isinstance(self.precision, str | None) or self.precision not in (None, *PRECISIONS):
            raise ValueError(
                f"precision is 'bf16', 'int8', 'float32', or None to run the model as it was "
                f"exported, not {self.precision!r:.100}"
            )
        warmup = given["warmup"]
        given["warmup"] = as_list("warmup", [warmup] if isinstance(warmup, Mapping) else warmup)
        if not all(isinstance(inputs, Mapping) for inputs in given["warmup"]):
            raise TypeError("warmup must be a mapping of inputs, or a list of them")
        for name in "max_queue", "max_concurrency", "memory_limit":
            if given[name] is not None or name == "max_queue":
                given[name] = whole_number(name, given[name])
        if self.static_shapes is not None:
            if self.batching:
                raise ValueError(
                    "static_shapes fixes the batch size, so it cannot go with batching"
                )
            given["static_shapes"] = _shapes(self.static_shapes)
        for name in "isolate", "lazy":
            if not isinstance(given[name], bool):
                raise TypeError(f"{name} must be True or False, got {given[name]!r}")
        rank(self.priority)
        given["ops"] = [op for kind in sort_ops(self.ops) for op in kind]
        given["session"] = self.session or SessionOptions()
        given["timeout"] = seconds("timeout", self.timeout)
        for name, value in given.items():
            force_setattr(self, name, value)

    def updated(self, call: str, given: Mapping[str, Any]) -> Self:
        """These options, with those that were given to `call` in their place."""
        known = asdict(self)
        for name in given.keys() - known.keys():
            raise TypeError(f"{call}() has no option {name!r}; it has {', '.join(known)}")
        return type(self)(**{**known, **given})

    @property
    def libraries(self) -> list[Library]:
        return [op for op in self.ops if isinstance(op, Library)]

    @property
    def classes(self) -> list[type]:
        return [op for op in self.ops if isinstance(op, type)]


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


def _shapes(given: object) -> dict[str, tuple[int, ...]]:
    if not isinstance(given, Mapping):
        raise TypeError(f"static_shapes maps input names to shapes, not {given!r}")
    for name, shape in given.items():
        if not isinstance(shape, Iterable):
            raise TypeError(f"static_shapes[{name!r}] must be a tuple of sizes, got {shape!r}")
    return {
        name: tuple(whole_number(f"each size in static_shapes[{name!r}]", n, 0) for n in shape)
        for name, shape in given.items()
    }
