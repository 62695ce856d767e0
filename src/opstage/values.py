"""What a model takes and gives."""

from collections.abc import Iterable
from typing import Any, Literal

import ml_dtypes
import msgspec
import numpy as np

# ONNX's element type numbers, which `op.h` and the core share. ONNX Runtime's C API has others.
_NAMES = (
    "undefined float32 uint8 int8 uint16 int16 int32 int64 string bool float16 float64 uint32 "
    "uint64 complex64 complex128 bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 "
    "float8_e5m2fnuz uint4 int4 float4_e2m1fn float8_e8m0fnu uint2 int2"
).split()
TYPE_NAMES: dict[int, str] = {code: name for code, name in enumerate(_NAMES) if code}
TYPE_CODES: dict[str, int] = {name: code for code, name in TYPE_NAMES.items()}
DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(object if name == "string" else getattr(ml_dtypes, name, name))
    for name in TYPE_CODES
}

Shape = tuple[int | str | None, ...]


class ValueInfo(msgspec.Struct, frozen=True):
    """One input or output of a model."""

    name: str
    kind: Literal["tensor", "sequence", "map"] = "tensor"
    element: str = "float32"
    """The name of a tensor's element type, or of a map's key type."""
    shape: Shape | None = None
    """A size, a name or None for each dimension; None if the rank is unknown."""
    item: "ValueInfo | None" = None
    """What a sequence holds, or a map's values."""
    optional: bool = False
    """True for an input with a default, and for a value of ONNX's optional type."""
    has_default: bool = False
    """True for the first of those."""
    optional_type: bool = False
    """True for the second."""

    @property
    def dtype(self) -> np.dtype[Any] | None:
        """The numpy type of a tensor (`object` for strings); None for sequences and maps."""
        return DTYPES[self.element] if self.kind == "tensor" else None

    @property
    def type(self) -> str:
        """The type as errors and tables show it: `float32[batch, 384]`."""
        if self.item is not None:
            key = f"{self.element}, " if self.kind == "map" else ""
            return f"{self.kind}({key}{self.item.type})"
        if self.shape is None:
            return self.element
        return f"{self.element}[{', '.join('?' if d is None else str(d) for d in self.shape)}]"


class Signature(msgspec.Struct, frozen=True):
    """All that a loaded model says about itself."""

    inputs: tuple[ValueInfo, ...]
    outputs: tuple[ValueInfo, ...]
    metadata: dict[str, str] = {}
    producer_name: str = ""
    graph_name: str = ""
    graph_description: str = ""
    domain: str = ""
    description: str = ""
    model_version: int = 0


LATER = "use_cache_branch"
"""The input by which a merged decoder tells its first step from later ones."""
OWN_MASK = ValueInfo("opstage.mask", "tensor", "float32", (None, None), optional=True)
"""An input that a decoder with no attention mask is given. It is in no model's signature."""


class Caches(msgspec.Struct, frozen=True):
    """What a graph does with its key-value caches."""

    fused: bool = True
    """Whether it may use GroupQueryAttention, which takes a cache's padding to come last."""
    branches: bool = False
    """Whether it has a subgraph."""
    uneven: bool = True
    """Whether a token's answer may depend on later tokens in a way that short prompts hide."""
    pairs: dict[str, str] = {}
    """Each input that such a node can extend in place, with the output that it becomes."""
    widths: dict[str, int] = {}
    """The size of a head in each of those nodes' caches, which an export may leave open."""


class Outputs(dict[str, Any]):
    """A run's outputs, by name."""

    __slots__ = ("version",)
    version: int
    """The version of the model that answered."""


def describe(values: Iterable[ValueInfo]) -> str:
    """Spell a list of inputs or outputs for an error."""
    return ", ".join(f"{v.name}{'?' if v.optional else ''}: {v.type}" for v in values) or "nothing"
