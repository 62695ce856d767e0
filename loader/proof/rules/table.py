"""The table of rules."""

from collections.abc import Callable
from typing import TypeAlias, TypeVar

from opstage.loader.proof.facts import Fact
from opstage.loader.proof.step import Step

Rule: TypeAlias = Callable[[Step], Fact | list[Fact]]
"""Gives the facts of a node's first outputs, or raises `Unproved`."""

_R = TypeVar("_R", bound=Rule)

RULES: dict[tuple[str, str], Rule] = {}


def rule(ops: str = "", *, ms: str = "", ml: str = "") -> Callable[[_R], _R]:
    """Enter a rule for these ops of the standard domain, com.microsoft and ai.onnx.ml."""

    def enter(function: _R) -> _R:
        for domain, names in ("", ops), ("com.microsoft", ms), ("ai.onnx.ml", ml):
            for name in names.split():
                assert (domain, name) not in RULES
                RULES[domain, name] = function
        return function

    return enter
