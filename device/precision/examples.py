"""The inputs on which a precision is checked: the warm-up's, or else plausible made-up ones."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from msgspec.structs import replace

from opstage.device.values.arrays import Array
from opstage.device.values.requests import check_request
from opstage.errors import InvalidInputError
from opstage.values import DTYPES, Signature, ValueInfo

Case = dict[str, Any]

LENGTHS = (24, 12, 7), (224,), (3000,)
"""What open sizes are set to. A model may take only a picture's usual size, or Whisper's."""
MOST_CASES = 8
_ENOUGH_ELEMENTS = 1 << 16
"""A case this large is check enough by itself."""
_MOST_ELEMENTS = 1 << 24
_FEW_KINDS = 4
"""A table with no more rows than this is of segments, and most requests use only the first."""


class Examples:
    def __init__(
        self,
        signature: Signature,
        tables: Mapping[str, int],
        widths: Mapping[tuple[str, int], int],
        carried: Collection[str],
    ) -> None:
        """`tables` has the number of ids that inputs may take, and `widths` the sizes that weights
        need of their axes. `carried` inputs start as zeros."""
        self._widths = widths
        self._signature, self._tables, self._carried = signature, tables, carried
        self._random = np.random.default_rng(0)

    def given(self, warmup: Sequence[Mapping[str, Any]]) -> list[Case]:
        """Each is completed as the first step of a sequence is. The warm-up reports a bad one."""
        cases = []
        for inputs in warmup[:MOST_CASES]:
            taken = tuple(info for info in self._signature.inputs if info.name in inputs)
            with suppress(InvalidInputError, TypeError, LookupError):
                case = check_request(replace(self._signature, inputs=taken), inputs, None, None)[0]
                shapes = (
                    v.shape for v in case.values() if isinstance(v, np.ndarray) and v.ndim > 1
                )
                cases.append(self._complete(case, *next(shapes, (1, 1))[:2]))
        return cases

    def made_up(self) -> Iterator[list[Case]]:
        """Sets of cases to try in turn. There are none if an input cannot be made up."""
        for lengths in LENGTHS:
            with suppress(LookupError):
                first = self._complete({}, 1, lengths[0])
                large = sum(array.size for array in first.values()) >= _ENOUGH_ELEMENTS
                yield [first, *(self._complete({}, 1, n) for n in lengths[1:] if not large)]

    def _complete(self, case: Case, rows: int, length: int) -> Case:
        missing = (i for i in self._signature.inputs if not (i.optional or i.name in case))
        return case | {info.name: self._value(info, rows, length) for info in missing}

    def _value(self, info: ValueInfo, rows: int, length: int) -> Array:
        name, dtype = info.name.lower(), DTYPES[info.element]
        if info.kind != "tensor" or info.shape is None or dtype.kind == "O":
            raise LookupError(info.name)
        is_state = info.name in self._carried or name.startswith("past")
        free = [axis for axis, dim in enumerate(info.shape) if not isinstance(dim, int)]
        batch = free[0] if free and (is_state or (free[0] == 0 and info.shape[1:])) else None
        shape = [
            dim if isinstance(dim, int) else rows if axis == batch else 0 if is_state else length
            for axis, dim in enumerate(info.shape)
        ]
        for axis in free:
            needed = (self._widths.get((info.name, at)) for at in (axis, axis - len(shape)))
            shape[axis] = next(filter(None, needed), shape[axis])
        if math.prod(shape) > _MOST_ELEMENTS:
            raise LookupError(info.name)
        values: Any = 1
        if is_state or "cache" in name or "token_type" in name:
            values = 0
        elif "mask" in name:  # PyTorch's own layers are told which tokens to leave out.
            values = int("pad" not in name)
        elif "float" in info.element:
            values = self._random.standard_normal(shape) if math.prod(shape) > 1 else 1
        elif "position" in name and shape:
            values = np.arange(shape[-1])
        elif count := self._tables.get(info.name):
            values = self._random.integers(count if count > _FEW_KINDS else 1, size=shape)
        elif "len" in name:
            values = length
        elif info.element == "uint8":
            values = self._random.integers(256, size=shape)
        return np.array(np.broadcast_to(values, shape)).astype(dtype, order="C")
