"""Share packed matrices among models that have them in common.

ONNX Runtime packs each matrix into the layout that its kernels like. Sessions can share the result
through a container, but each has only one, and nothing ever leaves it. So a *family* is a container
that holds exactly the matrices of the model that founded it, and ends with its last member. A
later member packs whatever else it has for itself, and that is freed with it.
"""

import threading
from collections.abc import Mapping
from dataclasses import dataclass

from opstage import _core

_IN_COMMON = 1 / 3
"""The share of its own matrices, and of a family's, that a model must have in common to join."""


@dataclass(eq=False)
class Family:
    packs: _core.Packs
    sizes: Mapping[str, int]
    """Its matrices, by a name for their content and the way that they are packed."""
    members: int = 0


class Families:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._families: list[Family] = []

    def join(self, environment: _core.Environment, sizes: Mapping[str, int]) -> Family:
        def in_common(family: Family) -> float:
            shared = sum(sizes[name] for name in sizes.keys() & family.sizes.keys())
            return shared and shared / max(sum(sizes.values()), sum(family.sizes.values()))

        with self._lock:
            family = max(self._families, key=in_common, default=None)
            if family is None or in_common(family) < _IN_COMMON:
                self._families.append(family := Family(_core.Packs(environment), sizes))
            family.members += 1
            return family

    def leave(self, family: Family) -> None:
        with self._lock:
            family.members -= 1
            if family.members:
                return
            self._families.remove(family)
        family.packs.close()
        if sum(family.sizes.values()) >= 1 << 20:
            _core.trim_heap()
