"""Join and pad the inputs of several requests, and cut each one's rows out of the outputs."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opstage.device.values.arrays import Array, MisfitError, to_array
from opstage.device.values.requests import Checked
from opstage.errors import InvalidInputError, LoadError
from opstage.options import Batching
from opstage.values import DTYPES, Signature, ValueInfo, describe

_ALL = slice(None)
_MAX_FORMS = 1024


class Extent(NamedTuple):
    key: Hashable
    """Equal for requests that can be joined. None for one that must run as it came."""
    rows: int
    length: int
    """Its size along the padded dimension; 1 if it has none."""


class Layout:
    """Where a model's inputs and outputs have their rows and their padding."""

    def __init__(self, signature: Signature, options: Batching) -> None:
        self._pad = options.pad
        self.shared = frozenset(options.shared)
        self._input_axes = {info.name: self._padded_axes(info) for info in signature.inputs}
        self._output_axes = {info.name: self._padded_axes(info) for info in signature.outputs}
        self.fillers = self._check_fillers(signature, options.pad_values or {})
        self.may_have_mask = len(self.fillers) > 1
        """Whether one padded input may be there to say which places of another are padding."""
        self._forms: dict[Hashable, Extent] = {}
        """By the names, types and shapes of inputs that have passed the checks."""

    def padded_axes(self, name: str) -> tuple[int, ...]:
        return self._input_axes[name]

    def rows(self, inputs: Mapping[str, Any], rows: slice) -> dict[str, Any]:
        """Views of some rows of a request."""
        return {k: v if k in self.shared else v[rows] for k, v in inputs.items()}

    def recognise(self, inputs: object) -> Extent | None:
        """The extent of inputs that need no check, being just like some that were measured."""
        return self._forms.get(_form(inputs))

    def measure(self, request: Checked) -> Extent:
        key: list[Hashable] = [request.outputs]
        counts, length = set(), 1
        for name, value in request.inputs.items():
            if name in self.shared:
                key += name, _contents(value)
                continue
            shape = [*value.shape] or [0]
            counts.add(shape[0])
            for axis in self._input_axes[name]:
                length, shape[axis] = shape[axis], None
            shape[0] = name
            key += shape
        rows = max(counts, default=0)
        extent = Extent(tuple(key) if len(counts) == 1 and rows and length else None, rows, length)
        if not self.shared and request.outputs is None and (form := _form(request.inputs)):
            if len(self._forms) == _MAX_FORMS:
                self._forms.clear()
            self._forms[form] = extent
        return extent

    def join(
        self, parts: Sequence[tuple[Mapping[str, Any], range, int]], length: int
    ) -> dict[str, Any]:
        """From each request's inputs, rows and length.

        Even what is shared is copied: a caller that cancels cannot then disturb its mates.
        """
        total = sum([len(rows) for _, rows, _ in parts])
        places: dict[tuple[int, ...], list[tuple[slice, ...]]] = {}
        joined = {}
        for name, first in parts[0][0].items():
            if name in self.shared:
                joined[name] = copy.deepcopy(first)
                continue
            shape, axes = [total, *first.shape[1:]], self._input_axes[name]
            for axis in axes:
                shape[axis] = length
            joined[name] = batch = np.empty(shape, first.dtype)
            if axes:
                batch[...] = self.fillers[name]
            if axes not in places:
                at = 0
                places[axes] = [
                    _place(slice(at, at := at + len(rows)), axes, own) for _, rows, own in parts
                ]
            for (inputs, rows, _), place in zip(parts, places[axes], strict=True):
                part = inputs[name]
                batch[place] = part if len(part) == len(rows) else part[rows.start : rows.stop]
        return joined

    def misfit(
        self, outputs: Mapping[str, Any], rows: int, length: int
    ) -> tuple[str, str, bool] | None:
        """An output that cannot be of this many rows of this length, what is wrong with it, and
        whether that only rules out padding. One with no elements has nothing to share out."""
        found = None
        for name, array in outputs.items():
            shape = getattr(array, "shape", ())
            if 0 in shape:
                continue
            if shape[:1] != (rows,):
                return name, f"had shape {shape} for {rows} rows", False
            if any(shape[axis : axis + 1] != (length,) for axis in self._output_axes[name]):
                found = found or (name, f"had shape {shape} for a length of {length}", True)
        return found

    def cut(
        self, outputs: Mapping[str, Array], rows: slice, length: int | None, total: int
    ) -> dict[str, Array]:
        """Views of some of the `total` rows, without their padding."""
        axes = self._output_axes
        return {
            name: array[_place(rows if len(array) == total else _ALL, axes[name], length)]
            for name, array in outputs.items()
        }

    def _padded_axes(self, info: ValueInfo) -> tuple[int, ...]:
        return tuple(i for i, dim in enumerate(info.shape or ()) if self._pad and dim == self._pad)

    def _check_fillers(self, signature: Signature, given: Mapping[str, Any]) -> dict[str, Array]:
        padded = {info.name: info for info in signature.inputs if self._input_axes[info.name]}
        for name in given:
            if name not in padded:
                raise LoadError(
                    f"pad_values names {name!r}, which is not an input with the dimension "
                    f"{self._pad!r}; those are {describe(padded.values())}"
                )
        fillers = {}
        for name, info in padded.items():
            value = given.get(name, "" if info.element == "string" else 0)
            try:
                fillers[name] = to_array(
                    value.item() if isinstance(value, np.generic) else value, DTYPES[info.element]
                ).copy()
                if fillers[name].ndim:
                    raise MisfitError(f"shape {fillers[name].shape}")
            except MisfitError as error:
                raise LoadError(
                    f"pad_values[{name!r}] wants one {info.element}, got {error}"
                ) from None
        return fillers


def gather(parts: Sequence[Mapping[str, Array]], request: Checked) -> dict[str, Array]:
    """A request's outputs from its parts, in arrays that hold nothing of anyone else's."""
    if len(parts) == 1 and not request.into:
        return {name: view.copy() for name, view in parts[0].items()}
    targets = {name: target for name, (target, _) in (request.into or {}).items()}
    for name, target in targets.items():
        shape = (sum(len(part[name]) for part in parts), *parts[0][name].shape[1:])
        if target.shape != shape:
            raise InvalidInputError(
                f"into[{name!r}] has shape {target.shape}, but the output has shape {shape}"
            )
    return {
        name: np.concatenate([part[name] for part in parts], out=targets.get(name))
        for name in parts[0]
    }


def _place(rows: slice, padded: tuple[int, ...], length: int | None) -> tuple[slice, ...]:
    """The index of one request in a batch."""
    if padded == (1,):
        return rows, slice(length)
    axes = range(1, max(padded, default=0) + 1)
    return rows, *(slice(length) if axis in padded else _ALL for axis in axes)


def _form(inputs: object) -> Hashable:
    """All that the checks look at, if these are clean arrays of numbers. Otherwise None."""
    if type(inputs) is not dict:
        return None
    form: list[Hashable] = []
    for name, array in inputs.items():
        if type(array) is not np.ndarray or array.dtype.hasobject:
            return None
        if not ((flags := array.flags).c_contiguous and flags.aligned):
            return None
        form += name, array.dtype, array.shape
    return tuple(form)


def _contents(value: Any) -> Hashable:
    if not isinstance(value, np.ndarray):
        return tuple(map(_contents, value))
    return value.shape, tuple(value.flat) if value.dtype.kind == "O" else value.tobytes()
