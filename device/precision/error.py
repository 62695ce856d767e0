"""How far answers are from float32's."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opstage.device.values.arrays import Array, is_whole

Answers = Sequence[Mapping[str, Any]]
"""The outputs of each of several requests."""

_MOST_ELEMENTS = 1 << 20
_FEW_COLUMNS = 16
_MARKER = 5e3
"""A value this large that did not change marks a masked place, and says nothing of the rest."""


def sample(outputs: Mapping[str, Any]) -> dict[str, Array]:
    """The numeric tensors, each as a matrix. Of a large one, rows from all over it."""
    found = {}
    for name, value in outputs.items():
        if isinstance(value, np.ndarray) and value.size and value.dtype.kind not in "Oc":
            rows = value.reshape(-1, value.shape[-1] if value.ndim else 1)
            found[name] = rows[:: -(-rows.size // _MOST_ELEMENTS)].copy()
    return found


def relative_errors(right: Answers, got: Answers) -> dict[str, float]:
    """For each output of these samples, the size of the difference over the size of the values.

    Sizes are roots of sums of squares. The values are taken from their row's mean, since logits may
    share a large offset. For whole numbers, it is the share of them that differ.
    """
    sums: dict[str, Any] = {}
    for ours, theirs in zip(right, got, strict=True):
        for name, values in ours.items():
            sums[name] = np.add(sums.get(name, 0.0), _sums(values, theirs.get(name)))
    errors = {}
    for name, (wrong, whole) in sums.items():
        share = float(wrong / whole) if whole else math.inf if wrong else 0.0
        exact = any(is_whole(each[name].dtype) for each in right if name in each)
        errors[name] = share if exact else math.sqrt(share)
    return errors


def lowest_cosine(right: Answers, got: Answers, name: str) -> float:
    """Over the requests, each taken as one vector. NaN if the output has no such thing."""
    cosines = []
    for ours, theirs in zip(right, got, strict=True):
        one, other = ours.get(name), theirs.get(name)
        if one is not None and other is not None and one.shape == other.shape and one.size > 1:
            finite = np.isfinite(one)
            one, other = one[finite].astype(np.float64), other[finite].astype(np.float64)
            if size := np.linalg.norm(one) * np.linalg.norm(other):
                cosines.append(float(one @ other / size))
    return min(cosines, default=math.nan)


def _sums(right: Array, got: Array | None) -> tuple[float, float]:
    if got is None or got.shape != right.shape:
        return math.inf, 1
    if is_whole(right.dtype):
        return float((right != got).sum()), right.size
    one, other = right.astype(np.float64), got.astype(np.float64)
    counts = np.isfinite(one) & ((one != other) | (np.abs(one) < _MARKER))
    one, other = np.where(counts, one, 0), np.where(counts, other, 0)
    if not np.isfinite(other).all():
        return math.inf, 1
    wrong = float(np.square(one - other).sum())
    if one.shape[1] >= _FEW_COLUMNS:
        one -= counts * one.sum(1, keepdims=True) / np.maximum(counts.sum(1, keepdims=True), 1)
    return wrong, float(np.square(one).sum())
