"""Made-up requests of one row each, with which a trial can end before any traffic."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from opstage.device.batching.layout import Layout
from opstage.device.values.arrays import Array
from opstage.values import DTYPES, Signature, ValueInfo

SIZES = 6, 32
"""What free dimensions are set to. Networks that halve their input need the second."""
_SCALES = (1, 0), (1, -4), (1, 4), (8, 0)
"""The spread and the centre of each example's floats."""
_MAX_ELEMENTS = 1 << 22


def examples(
    signature: Signature, layout: Layout, size: int, wide: bool
) -> Iterator[dict[str, Any]]:
    """Zeros and ones, which nearly any input accepts, as a mask too. Or else `wide` values.

    Nothing is given if the model takes something that cannot be made up.
    """
    infos = [info for info in signature.inputs if not info.optional]
    shapes = {info.name: _shape(info, layout, size) for info in infos}
    if any(i.kind != "tensor" or np.prod(shapes[i.name]) > _MAX_ELEMENTS for i in infos):
        return
    random = np.random.default_rng(size)
    shared: dict[str, Array] = {}
    for spread, centre in _SCALES:
        inputs = {}
        for info in infos:
            shape, dtype = shapes[info.name], DTYPES[info.element]
            axes = layout.padded_axes(info)
            values: Any = random.integers(0, 2, shape)
            if wide and "float" in info.element:
                values = random.normal(centre, spread, shape)
            elif wide and not (axes and layout.may_have_mask):
                values = random.integers(1, 4, shape)
            elif values.size:  # Whatever marks padding, the first place is not that.
                first = tuple(
                    0 if at in axes or not axes else slice(None) for at in range(len(shape))
                )
                values[first] = not (axes and layout.fillers[info.name] == 1)
            inputs[info.name] = np.array(values.astype(str) if dtype.kind == "O" else values, dtype)
            if info.name in layout.shared:
                inputs[info.name] = shared.setdefault(info.name, inputs[info.name])
        yield inputs


def _shape(info: ValueInfo, layout: Layout, size: int) -> tuple[int, ...]:
    declared = (None,) * (layout.axis(info.name) + 2) if info.shape is None else info.shape
    shape = [dim if isinstance(dim, int) else size for dim in declared]
    rows = None if info.name in layout.shared else layout.axis(info.name)
    return tuple(1 if axis == rows else size for axis, size in enumerate(shape))
