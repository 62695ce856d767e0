"""A request that has been checked, in the form that the core takes."""

import math
from collections.abc import Container, Mapping
from operator import length_hint
from typing import Any, NamedTuple

import numpy as np

from opstage.device.values.arrays import is_clean
from opstage.device.values.gpu_tensors import GpuStream, on_a_gpu
from opstage.device.values.inputs import (
    Tensor,
    check_dimensions,
    check_into,
    check_outputs,
    convert_inputs,
    extent,
    overlap,
)
from opstage.errors import InvalidInputError, OpstageError, as_answer
from opstage.values import Outputs, Signature

_LIGHT = 16384
"""Python objects that take about a millisecond to convert. An array's number counts as a 16th, and
so does a character."""


class Checked(NamedTuple):
    inputs: dict[str, Any]
    outputs: tuple[str, ...] | None
    into: dict[str, tuple[Any, bool]] | None
    """Each target, and whether the graph may write there itself. If not, the output is copied."""


class _Blame:
    """A class, since a generator would cost each request five times as much."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, OpstageError | TypeError):
            if (answer := as_answer(error)) is error:
                answer = InvalidInputError(f"the inputs cannot be read: {error!r:.500}")
            raise answer from error


blaming_inputs = _Blame()
"""Reading a caller's objects runs their code. Whatever that raises is that caller's answer."""


def snapshot(values: Any) -> Any:
    """So that a request keeps what it was called with, though the caller reuses the mapping."""
    return dict(values) if isinstance(values, Mapping) else values


def are_clean(inputs: object) -> bool:
    """Whether none needs converting, so that they can be checked at once."""
    return type(inputs) is dict and all(map(is_clean, inputs.values()))


def is_heavy(inputs: object) -> bool:
    """Whether converting them might hold up the event loop. Finding out never does."""
    cost, left = 0, [*inputs.values()] if isinstance(inputs, dict) else []
    if any(map(on_a_gpu, left)):  # Those must be read on the caller's thread, for its stream.
        return False
    while left and cost <= _LIGHT:
        if isinstance(value := left.pop(), list | tuple | range | dict):
            cost += len(value)
            if cost > _LIGHT or (types := {*map(type, value)}) <= {int, float, bool}:
                continue
            if types == {str}:
                cost += sum(map(length_hint, value)) // 16
            else:
                left += value
        elif isinstance(value, str | bytes):
            cost += len(value) // 16
        elif not isinstance(value, np.ndarray):
            cost += math.prod(getattr(value, "shape", ())) // 16
        elif value.dtype.kind in "OUST":
            if (cost := cost + value.size) <= _LIGHT:
                cost += sum(map(length_hint, value.ravel())) // 16
        elif not (value.flags.c_contiguous and value.flags.aligned and value.dtype.isbuiltin == 1):
            cost += value.size // 16
    return cost > _LIGHT


def write_targets(outputs: Outputs, into: Mapping[str, tuple[Any, bool]] | None) -> Outputs:
    """For outputs that the core has not written where the caller wants them."""
    for name, (target, _) in (into or {}).items():
        if target.shape != (shape := outputs[name].shape):
            raise InvalidInputError(
                f"into[{name!r}] has the shape {target.shape}, and the output has {shape}"
            )
    for name, (target, _) in (into or {}).items():
        np.copyto(target, outputs[name], "no")
        outputs[name] = target
    return outputs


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
