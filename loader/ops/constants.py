"""A node's constant inputs, in the forms that an op's `prepare` gets."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from onnx import TensorProto

from opstage import _core
from opstage.loader.graph.weights import is_external, location_of, to_array
from opstage.loader.ops.signature import OpSignature
from opstage.loader.store.store import WeightLease
from opstage.values import TYPE_NAMES

Array = np.ndarray[Any, Any]


class Constants(Mapping[int, Array]):
    """For an op in Python: read-only arrays by input index, each copied when it is asked for."""

    def __init__(self, weights: WeightLease, tensors: Mapping[int, TensorProto]) -> None:
        self._weights, self._tensors = weights, tensors
        for tensor in filter(is_external, tensors.values()):
            weights.map(location_of(tensor))  # The op may ask after the load has dropped its file.

    def __len__(self) -> int:
        return len(self._tensors)

    def __iter__(self) -> Iterator[int]:
        return iter(self._tensors)

    def __contains__(self, index: object) -> bool:
        return index in self._tensors

    def __getitem__(self, index: int) -> Array:
        if index not in self._tensors:
            raise KeyError(
                f"input {index!r} is not a constant; make it an initializer that is not also an "
                "input of the graph"
            )
        array = np.require(to_array(self._weights, self._tensors[index]), requirements=("C", "A"))
        array.flags.writeable = False
        return array


def check_types(tensors: Mapping[int, TensorProto], signature: OpSignature) -> None:
    """ONNX Runtime would refuse these too, but only after `prepare` had read them."""
    for index, tensor in tensors.items():
        element = TYPE_NAMES.get(tensor.data_type, "of an unknown type")
        slot = signature.inputs[min(index, len(signature.inputs) - 1)]
        if element not in signature.choices(slot.type):
            raise ValueError(f"input {index} is {element}, which {signature.text!r} does not take")


def prepare_native(
    node: _core.Node, weights: WeightLease, tensors: Mapping[int, TensorProto]
) -> None:
    """Large constants are the store's own pages, which sessions and other models share."""
    arrays = Constants(weights, tensors)
    stored = {
        index: (tensor.data_type, tensor.dims[:], weights.map(location_of(tensor)))
        for index, tensor in tensors.items()
        if is_external(tensor)
    }
    node.prepare({index: arrays[index] for index in tensors if index not in stored}, stored)
    for *_, blob in stored.values():
        blob.page_out()  # An op that has packed them will not read them again.
