"""A product with constant weights, as the rewrite builds it up, and its packed form."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from opstage import _core
from opstage.loader.graph.weights import is_external, location_of, to_array
from opstage.loader.store.blobs import name_of
from opstage.loader.store.store import WeightLease

Floats = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Part:
    """`x @ matrix * scale + bias`, where the matrix is a tensor or its transpose."""

    x: str
    """Its name in the graph as it was."""
    tensor: TensorProto
    transposed: bool
    scale: Floats
    bias: Floats

    def matrix(self, weights: WeightLease) -> Floats:
        matrix: Floats = to_array(weights, self.tensor)
        matrix = matrix.T if self.transposed else matrix
        return matrix if (self.scale == 1).all() else matrix * self.scale


@dataclass(frozen=True, eq=False)
class Product:
    """Its parts lie side by side. If it is gated, they are the gate and what that multiplies."""

    parts: tuple[Part, ...]
    gated: bool = False

    @property
    def depth(self) -> int:
        return self.parts[0].tensor.dims[self.parts[0].transposed]

    @property
    def columns(self) -> int:
        return sum(len(part.bias) for part in self.parts)

    @cached_property
    def key(self) -> str:
        """Equal products have one key, as they do in the two branches of a merged decoder."""
        pieces = [repr((self.gated, self.depth)).encode()]
        for part in self.parts:
            tensor = part.tensor
            data = (
                location_of(tensor).encode() if is_external(tensor) else tensor.SerializeToString()
            )
            pieces += data, bytes([part.transposed]), part.scale.tobytes(), part.bias.tobytes()
        return name_of(pieces)

    def pack(
        self, weights: WeightLease, form: str, instruction_set: str, smooth: Floats | None
    ) -> tuple[str, int]:
        """Store it, and give its blob and size. `ValueError` if the format cannot hold it."""
        matrices = [part.matrix(weights) for part in self.parts]
        matrix = np.concatenate(matrices, axis=1) if matrices[1:] else matrices[0]
        bias = np.concatenate([part.bias for part in self.parts])
        packed = _core.pack_weight(matrix, form, instruction_set, bias, self.gated, smooth)
        return weights.add([packed.data].__iter__), packed.size  # type: ignore[arg-type]
