"""A request that has been checked, in the form that the core takes."""

from collections.abc import Container, Mapping
from typing import Any

import msgspec

from opstage.device.values.gpu_tensors import GpuStream
from opstage.device.values.inputs import (
    Tensor,
    check_dimensions,
    check_into,
    check_outputs,
    convert_inputs,
    extent,
    overlap,
)
from opstage.errors import InvalidInputError
from opstage.values import Signature


class Checked(msgspec.Struct, frozen=True):
    inputs: dict[str, Any]
    outputs: tuple[str, ...] | None
    into: dict[str, tuple[Any, bool]] | None
    """Each target, and whether the graph may write there itself. If not, the output is copied."""


def check_request(
    signature: Signature,
    inputs: object,
    outputs: object,
    into: object,
    *,
    in_place: Container[tuple[str, str]] = (),
    strict_dimensions: bool = False,
    gpu: GpuStream | None = None,
) -> Checked:
    arrays = convert_inputs(inputs, signature.inputs, gpu)
    if strict_dimensions:
        check_dimensions(arrays, signature.inputs)
    names = None if outputs is None else check_outputs(outputs, signature.outputs)
    if into is None:
        return Checked(arrays, names, None)
    targets = {}
    for name, target in check_into(into, signature.outputs, gpu).items():
        if names is not None and name not in names:
            raise InvalidInputError(f"into has {name!r}, which outputs leaves out; add it there")
        targets[name] = target, _may_write(name, target, arrays, in_place)
    return Checked(arrays, names, targets)


def _may_write(
    output: str, target: Tensor, inputs: Mapping[str, Any], in_place: Container[tuple[str, str]]
) -> bool:
    if output in inputs:  # No node makes it, so ONNX Runtime would write nothing.
        return False
    for name, value in inputs.items():
        for array in value if isinstance(value, list | tuple) else (value,):
            if not isinstance(array, list | tuple) and overlap(array, target):
                same = array.shape == target.shape and extent(array) == extent(target)
                if not (same and (output, name) in in_place):
                    return False
    return True
