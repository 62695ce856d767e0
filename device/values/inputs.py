"""Check a request against a model's signature, and convert what can be without loss."""

import difflib
import itertools
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from opstage import _core
from opstage.device.values.arrays import Array, MisfitError, is_clean, to_array
from opstage.device.values.gpu_tensors import GpuStream, on_a_gpu
from opstage.errors import InvalidInputError
from opstage.values import DTYPES, ValueInfo, describe

Tensor = Array | _core.GpuTensor


def as_they_are(inputs: object, infos: Sequence[ValueInfo]) -> dict[str, Array] | None:
    """A quick `convert_inputs`. None unless every input is there, as a clean array that fits."""
    if type(inputs) is not dict or len(inputs) != len(infos):
        return None
    arrays: dict[str, Any] = {}
    for info in infos:
        arrays[info.name] = array = inputs.get(info.name)
        if info.item or not is_clean(array) or array.dtype is not DTYPES[info.element]:
            return None
        if info.shape is not None:
            if array.ndim != len(info.shape):
                return None
            for dim, size in zip(info.shape, array.shape):  # noqa: B905 (the keyword costs time)
                if dim != size and isinstance(dim, int):
                    return None
    return arrays


def convert_inputs(
    inputs: object, infos: Sequence[ValueInfo], gpu: GpuStream | None = None
) -> dict[str, Any]:
    """The inputs as the core takes them.

    A tensor is a clean array, a sequence value a list, and a map a tuple of keys and values.
    Optional inputs that are None or absent are left out. GPU tensors need `gpu`.
    """
    if (arrays := as_they_are(inputs, infos)) is not None:
        return arrays
    if not isinstance(inputs, Mapping):
        raise TypeError(
            f"inputs must be a mapping of names to arrays, got {type(inputs).__name__}; "
            f"the model takes {describe(infos)}"
        )
    known = {info.name for info in infos}
    for name in inputs:
        if name not in known:
            raise _unknown("input", name, infos, taken=inputs)
    converted = {}
    for info in infos:
        value = inputs.get(info.name)
        if value is None and info.optional:
            continue
        if value is None:
            fault = "None" if info.name in inputs else "missing"
            raise InvalidInputError(
                f"input {info.name!r} is {fault}; the model takes {describe(infos)}"
            )
        try:
            converted[info.name] = _convert(value, info, gpu)
        except MisfitError as error:
            signature = f"; the model takes {describe(infos)}" if len(infos) > 1 else ""
            raise InvalidInputError(
                f"input {info.name!r} wants {info.type}, got {error}{signature}"
            ) from error.__cause__
    return converted


def check_dimensions(arrays: Mapping[str, Any], infos: Sequence[ValueInfo]) -> None:
    """Refuse converted inputs that disagree on the size of a named dimension."""
    seen: dict[str, tuple[int, str]] = {}
    for info in infos:
        if not info.shape or info.kind != "tensor" or (array := arrays.get(info.name)) is None:
            continue
        for dim, size in zip(info.shape, array.shape):  # noqa: B905 (the keyword costs time)
            if isinstance(dim, str) and dim != "?":
                first = seen.setdefault(dim, (size, info.name))
                if first[0] != size:
                    raise InvalidInputError(
                        f"dimension {dim!r} is {first[0]} in input {first[1]!r} and {size} in "
                        f"input {info.name!r}; they must agree"
                    )


def check_outputs(names: object, infos: Sequence[ValueInfo]) -> tuple[str, ...]:
    """The names given as `outputs=`, each once, in the caller's order."""
    if isinstance(names, str):
        raise TypeError(f"outputs must be a list of names; write outputs=[{names!r}]")
    if isinstance(names, bytes) or not isinstance(names, Iterable):
        raise TypeError(f"outputs must be a list of names, got {type(names).__name__}")
    known = {info.name for info in infos}
    wanted = list(names)
    for name in wanted:
        if not isinstance(name, str):
            raise TypeError(f"outputs must be a list of names, but holds {reprlib.repr(name)}")
        if name not in known:
            raise _unknown("output", name, infos)
    if not wanted:
        raise InvalidInputError(f"outputs is empty; leave it out, or pick from {describe(infos)}")
    return tuple(dict.fromkeys(wanted))


def check_into(
    into: object, infos: Sequence[ValueInfo], gpu: GpuStream | None = None
) -> dict[str, Tensor]:
    """The arrays given as `into=`. None is copied: they are where the outputs will be written."""
    if not isinstance(into, Mapping):
        raise TypeError(f"into must map output names to arrays, got {type(into).__name__}")
    known = {info.name: info for info in infos}
    arrays = {}
    for name, array in into.items():
        if name not in known:
            raise _unknown("output", name, infos)
        info = known[name]
        if info.kind != "tensor" or info.element == "string":
            raise InvalidInputError(f"into takes numeric tensors only, and {name!r} is {info.type}")
        try:
            arrays[name] = _target(array, info, gpu)
        except MisfitError as error:
            raise InvalidInputError(f"into[{name!r}] wants {info.type}, got {error}") from None
    for (one, first), (other, second) in itertools.combinations(arrays.items(), 2):
        if overlap(first, second):
            raise InvalidInputError(
                f"into[{one!r}] and into[{other!r}] overlap; give each output its own array"
            )
    return arrays


def extent(tensor: Tensor) -> range:
    """The addresses of a contiguous tensor. The host and its GPUs share one address space."""
    start = tensor.ctypes.data if isinstance(tensor, np.ndarray) else tensor.address
    return range(start, start + tensor.nbytes)


def overlap(first: Tensor, second: Tensor) -> bool:
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return np.may_share_memory(first, second)  # Exact, for contiguous arrays, and quick.
    one, other = extent(first), extent(second)
    return max(one.start, other.start) < min(one.stop, other.stop)


def _convert(value: Any, info: ValueInfo, gpu: GpuStream | None = None) -> Any:
    if info.item is None:
        if gpu and on_a_gpu(value):
            return _check_shape(gpu.borrow(value, info), info)
        return _check_shape(to_array(value, DTYPES[info.element]), info)
    if info.kind == "sequence":
        if not isinstance(value, list | tuple):
            raise MisfitError(f"a {type(value).__name__}; pass a list of its items")
        return [_convert(item, info.item) for item in value]
    if not isinstance(value, Mapping):
        raise MisfitError(f"a {type(value).__name__}; pass a dict")
    keys = to_array(list(value.keys()), DTYPES[info.element])
    values = to_array(list(value.values()), DTYPES[info.item.element])
    if keys.ndim != 1 or values.ndim != 1:
        raise MisfitError("a dict whose keys and values are not all scalars")
    return keys, values


def _target(array: Any, info: ValueInfo, gpu: GpuStream | None) -> Tensor:
    if gpu and on_a_gpu(array):
        return _check_shape(gpu.borrow(array, info), info)
    if not isinstance(array, np.ndarray) or isinstance(array, np.ma.MaskedArray):
        raise MisfitError(f"a {type(array).__name__}; pass a numpy array")
    if array.dtype != info.dtype:
        raise MisfitError(str(array.dtype))
    if not array.flags.writeable:
        raise MisfitError("a read-only array")
    if not (array.flags.c_contiguous and array.flags.aligned):
        raise MisfitError("an array that is not C-contiguous and aligned")
    return _check_shape(np.asarray(array), info)


def _check_shape(array: Tensor, info: ValueInfo) -> Tensor:
    if info.shape is None:
        return array
    if (rank := len(array.shape)) != len(info.shape):
        raise MisfitError(f"shape {array.shape}, of rank {rank} and not {len(info.shape)}")
    for axis, (dim, size) in enumerate(zip(info.shape, array.shape, strict=True)):
        if isinstance(dim, int) and dim != size:
            raise MisfitError(f"shape {array.shape}, whose axis {axis} is {size} and not {dim}")
    return array


def _unknown(
    side: str, name: object, infos: Sequence[ValueInfo], taken: Iterable[object] = ()
) -> InvalidInputError:
    free = {info.name.lower(): info.name for info in infos if info.name not in taken}
    nearest = difflib.get_close_matches(str(name)[:256].lower(), free, n=1, cutoff=0.4)
    guess = f" (did you mean {free[nearest[0]]!r}?)" if nearest else ""
    verb = "takes" if side == "input" else "gives"
    return InvalidInputError(
        f"there is no {side} {name!r:.200}{guess}; the model {verb} {describe(infos)}"
    )
