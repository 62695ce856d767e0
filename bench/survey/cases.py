"""What the survey knows of a model: where its file comes from, and what its requests look like."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Request = dict[str, np.ndarray]
Shape = tuple[int, ...]

VOCABULARY = 100
LENGTHS = (9, 12, 14, 17, 23)


class Input(NamedTuple):
    shape: tuple[int | str, ...]
    """A name stands for a dynamic axis."""
    fill: Callable[[np.random.Generator, Shape], np.ndarray]


def floats(*shape: int | str) -> Input:
    """Each request has a spread and an offset of its own, so that mixing them shows."""

    def fill(random: np.random.Generator, sizes: Shape) -> np.ndarray:
        values = random.normal(random.uniform(-0.5, 0.5), random.uniform(0.3, 1.5), sizes)
        return values.astype(np.float32)

    return Input(("batch", *shape), fill)


def ids(*shape: int | str, low: int = 3, high: int = VOCABULARY) -> Input:
    """The lowest ids are left out, since models keep them for padding and the like."""
    return Input(("batch", *shape), lambda random, sizes: random.integers(low, high, sizes))


def constant(value: Any, *shape: int | str) -> Input:
    return Input(shape, lambda _, sizes: np.full(sizes, value))


def mask(axis: str = "length") -> Input:
    return constant(1, "batch", axis)


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """The requests that a model takes, and how it is batched."""

    inputs: Mapping[str, Input]
    sizes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """What each dynamic axis may measure, if not `LENGTHS`."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Arguments for `Batching`."""
    outputs: list[str] | None = None
    requests: int = 200
    """How many different requests are made. A slow model gets fewer."""
    most_rows: int = 3

    def axes(self) -> dict[str, tuple[int, ...]]:
        """The dynamic axes other than the batch, each with its sizes."""
        names = [axis for spec in self.inputs.values() for axis in spec.shape]
        return {n: self.sizes.get(n, LENGTHS) for n in names if isinstance(n, str) and n != "batch"}

    def request(self, random: np.random.Generator, sizes: Mapping[str, int]) -> Request:
        return {
            name: fill(random, tuple(sizes[n] if isinstance(n, str) else n for n in shape))
            for name, (shape, fill) in self.inputs.items()
        }

    def sample(self) -> list[Request]:
        """The survey's requests, which are the same in each run. Most have one row."""
        random = np.random.default_rng(1)
        choices = {"batch": (1, 1, 1, *range(1, self.most_rows + 1)), **self.axes()}
        return [
            self.request(random, {axis: random.choice(sizes) for axis, sizes in choices.items()})
            for _ in range(self.requests)
        ]


class Case(NamedTuple):
    """One model file."""

    name: str
    source: str
    """The exporter, or "public"."""
    path: Path
    traffic: Traffic


def cached(path: Path, write: Callable[[Path], None]) -> Path:
    """Have the file written, unless an earlier run finished it."""
    if not path.exists():
        partial = path.with_suffix(".part")
        write(partial)
        partial.rename(path)
    return path
