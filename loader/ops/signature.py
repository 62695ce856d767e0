"""Op signatures, such as `T, int64?, T... -> T; T: float32|float64`."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import Literal, Self

import msgspec

from opstage.values import TYPE_CODES

OP_TYPES = {
    name: code
    for name, code in TYPE_CODES.items()
    if code < TYPE_CODES["uint4"] and not name.startswith("complex")
}
"""The element types that an op may use: those that ONNX Runtime has, of a byte or more."""
MAX_OVERLOADS = 1024

_VARIABLE = re.compile(r"[A-Z]\w*", re.ASCII)
_SLOT = re.compile(r"(\w+)\s*(\?|\.\.\.)?", re.ASCII)

Overload = tuple[tuple[int, ...], tuple[int, ...]]


class Slot(msgspec.Struct, frozen=True):
    """One input or output."""

    type: str
    """An element type or a type variable."""
    optional: bool = False
    variadic: bool = False


class OpSignature(msgspec.Struct, frozen=True):
    """What an op takes and gives."""

    text: str
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    variables: dict[str, tuple[str, ...]]
    """The element types that each type variable ranges over."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read a signature, or raise a ValueError that names its fault."""
        try:
            arrow, *constraints = text.split(";")
            if arrow.count("->") != 1:
                raise ValueError("it needs one '->' between the inputs and the outputs")
            inputs, outputs = (_slots(side) for side in arrow.split("->"))
            if not outputs:
                raise ValueError("it needs at least one output")
            bound = [slot.type for slot in inputs if slot.type not in OP_TYPES]
            for slot in outputs:
                if slot.type not in OP_TYPES and slot.type not in bound:
                    raise ValueError(f"no input binds the output's type variable {slot.type!r}")
            variables = dict.fromkeys(bound, tuple(OP_TYPES)) | _constraints(constraints, bound)
        except ValueError as error:
            raise ValueError(f"bad op signature {text!r}: {error}") from None
        return cls(text, inputs, outputs, variables)

    @classmethod
    def of_op(cls, domain: str, name: str, signature: str) -> Self:
        """Check the three arguments that declare an op in Python."""
        for text in (domain, name, signature):
            if not isinstance(text, str):
                raise TypeError(f"an op's domain, name and signature are strings, not {text!r}")
        return cls.parse(signature)

    def choices(self, name: str) -> tuple[str, ...]:
        """The element types that a slot's type or variable stands for."""
        return self.variables.get(name, (name,))

    def overloads(self, inputs: Sequence[bool], outputs: Sequence[bool]) -> list[Overload]:
        """Each concrete binding for a node with these slots present, as their type codes."""
        taken = self.filled("input", inputs)
        given = self.filled("output", outputs)
        used = [name for name in self.variables if name in taken]
        for name in given:
            if name in self.variables and name not in used and len(self.variables[name]) > 1:
                raise ValueError(f"the node has no input that binds {name!r} in {self.text!r}")
        used += [name for name in self.variables if name in given and name not in used]
        count = math.prod(len(self.variables[name]) for name in used)
        if count > MAX_OVERLOADS:
            raise ValueError(
                f"{self.text!r} has {count} combinations of types, over the limit of "
                f"{MAX_OVERLOADS}; constrain its variables, as in '; T: float32|float64'"
            )
        found = []
        for choice in itertools.product(*(self.variables[name] for name in used)):
            codes = OP_TYPES | {v: OP_TYPES[name] for v, name in zip(used, choice, strict=True)}
            found.append((tuple(codes[t] for t in taken), tuple(codes[t] for t in given)))
        return found

    def filled(self, side: Literal["input", "output"], present: Sequence[bool]) -> list[str]:
        """The type or variable of each slot that a node fills."""
        slots = self.inputs if side == "input" else self.outputs
        filled = [index for index, there in enumerate(present) if there]
        count = filled[-1] + 1 if filled else 0
        if slots and slots[-1].variadic:
            slots += slots[-1:] * (count - len(slots))
        if count > len(slots):
            raise ValueError(f"the node has {count} {side}s, but {self.text!r} has {len(slots)}")
        for index, slot in enumerate(slots):
            if not slot.optional and not (index < count and present[index]):
                raise ValueError(f"the node lacks {side} {index}, which {self.text!r} requires")
        return [slots[index].type for index in filled]


def _slots(side: str) -> tuple[Slot, ...]:
    slots = []
    for word in side.split(",") if side.strip() else ():
        match = _SLOT.fullmatch(word.strip())
        if not match:
            raise ValueError(f"{word.strip()!r} is not a type, alone or with one of '?' and '...'")
        name, mark = match.groups()
        if not _VARIABLE.fullmatch(name):
            _check_type(name)
        slots.append(Slot(name, optional=mark == "?", variadic=mark == "..."))
    if any(slot.variadic for slot in slots[:-1]):
        raise ValueError("only the last input or output may be variadic")
    return tuple(slots)


def _constraints(clauses: list[str], bound: list[str]) -> dict[str, tuple[str, ...]]:
    found = {}
    for clause in filter(str.strip, clauses):
        name, colon, choices = (part.strip() for part in clause.partition(":"))
        if not colon:
            raise ValueError(f"{clause.strip()!r} is not a constraint like 'T: float32|float64'")
        if name not in bound:
            raise ValueError(f"it constrains {name!r}, which is not a type variable of any input")
        if name in found:
            raise ValueError(f"it constrains {name!r} twice")
        found[name] = tuple(dict.fromkeys(_check_type(t.strip()) for t in choices.split("|")))
    return found


def _check_type(name: str) -> str:
    if name in ("complex64", "complex128"):
        raise ValueError("ONNX Runtime has no complex tensors; use floats with a last axis of 2")
    if name not in OP_TYPES:
        raise ValueError(f"{name!r} is not a type that an op can use: {', '.join(OP_TYPES)}")
    return name
