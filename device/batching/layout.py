"""Where a model's inputs and outputs have their rows and their padding."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from opstage import _core
from opstage.device.values.arrays import Array, MisfitError, to_array
from opstage.errors import LoadError
from opstage.options import Batching
from opstage.values import DTYPES, Signature, ValueInfo, describe


class Layout:
    def __init__(self, signature: Signature, options: Batching) -> None:
        self._signature, self._options = signature, options
        self.shared = frozenset(options.shared)
        self.axis = options.axis
        self.fillers = self._check_fillers(options.pad_values or {})
        self.may_have_mask = len(self.fillers) > 1
        """Whether one padded input may be there to say which places of another are padding."""

    def install(self, core: _core.Executor, proved: bool) -> None:
        """Tell the core, which does the joining, padding and cutting."""
        inputs, named = [], defaultdict(list)
        for index, info in enumerate(self._signature.inputs):
            rows = None if info.name in self.shared else self._options.axis(info.name)
            inputs.append((rows, self.padded_axes(info), self.fillers.get(info.name)))
            for axis, dim in enumerate(info.shape or () if info.kind == "tensor" else ()):
                if isinstance(dim, str) and dim != "?":
                    named[dim].append((index, axis))
        outputs = [
            (self._options.axis(info.name), self.padded_axes(info), None)
            for info in self._signature.outputs
        ]
        core.batch(inputs, outputs, [*named.values()], self._options.max_size, proved)

    def padded_axes(self, info: ValueInfo) -> tuple[int, ...]:
        pad = self._options.pad
        return tuple(axis for axis, dim in enumerate(info.shape or ()) if pad and dim == pad)

    def row(self, values: Mapping[str, Any], index: int) -> dict[str, Any]:
        """One row of a request."""
        return {k: v if k in self.shared else self.cut(k, v, index) for k, v in values.items()}

    def cut(self, name: str, array: Array, index: int) -> Array:
        """One row of an input or output."""
        return np.ascontiguousarray(
            array[(slice(None),) * self.axis(name) + (slice(index, index + 1),)]
        )

    def _check_fillers(self, given: Mapping[str, Any]) -> dict[str, Array]:
        padded = {info.name: info for info in self._signature.inputs if self.padded_axes(info)}
        for name in given.keys() - padded.keys():
            raise LoadError(
                f"pad_values names {name!r}, which is not an input with the dimension "
                f"{self._options.pad!r}; those are {describe(padded.values())}"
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
