"""Whether two answers to one request are the same, rounding aside."""

from collections.abc import Mapping, Sequence

import ml_dtypes
import numpy as np

from opstage.device.values.arrays import Array, is_whole

EXACT, COARSE, INEXACT = 1e-4, 2e-2, 0.5
"""The share of an output's magnitude by which it may move: in float32; in a graph that computes in
fewer bits; and in one that `allow_inexact` let in."""
_SENTINEL = 5e3
"""Values this large, and far above the rest, mark masked places. They say nothing of an output's
magnitude."""


def difference(
    alone: Mapping[str, Array], joined: Mapping[str, Array], tolerance: float
) -> tuple[str, str] | None:
    """An output that differs, and how: a clause to follow its name."""
    for name, right in alone.items():
        if how := _differs(right, joined[name], tolerance):
            return name, how
    return None


def vary(answers: Sequence[Mapping[str, Array]], every: bool) -> bool:
    """Whether the rows' answers differ. If they do not, no neighbour's could be seen in them."""
    varied = [
        any(not np.array_equal(first, other[name]) for other in answers[1:])
        for name, first in answers[0].items()
        if first.size
    ]
    return all(varied) if every else any(varied)


def _differs(right: Array, got: Array, tolerance: float) -> str:
    if right.shape != got.shape:
        return f"had shape {got.shape} in place of {right.shape}"
    if right.dtype.kind == "O":  # One at a time, since numpy would keep the GIL throughout.
        count = sum(one != other for one, other in zip(right.ravel(), got.ravel(), strict=True))
        return f"had {count} different elements" if count and tolerance != INEXACT else ""
    unequal = right != got
    if not unequal.any():
        return ""
    if is_whole(right.dtype):
        return "" if tolerance == INEXACT else f"had {unequal.sum()} different elements"
    if right.dtype.itemsize < 4:
        tolerance = max(tolerance, 4 * float(ml_dtypes.finfo(right.dtype).eps))  # type: ignore[no-untyped-call]
    wide = np.result_type(np.float64, right.dtype) if right.dtype.kind == "c" else np.float64
    one, other = right[unequal].astype(wide), got[unequal].astype(wide)
    finite = np.isfinite(one) & np.isfinite(other)
    if not (finite | (np.isnan(one) & np.isnan(other))).all():
        return "had an infinity or a NaN in another place"
    one, other = one[finite], other[finite]
    # Rounding is in proportion to the terms of a sum, so a result near zero is judged by the rest.
    sizes = np.abs(right.astype(wide))
    usual = sizes.max(initial=0, where=sizes < _SENTINEL)
    if usual > _SENTINEL / 10:
        usual = sizes.max(initial=0, where=np.isfinite(sizes))
    if right.size < 16:
        usual = max(usual, 0.1 * min(1, 1e3 * usual))
    errors = np.abs(one - other)
    errors = errors[errors > tolerance * np.maximum(usual, np.abs(one))]
    return f"moved by {errors.max():.2g}" if errors.size else ""
