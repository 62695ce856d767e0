"""Work out one element of an elementwise op, for the arithmetic that graphs do on shapes."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from onnx import TensorProto

from opstage.loader.proof.dims import (
    ROWS,
    Dim,
    Poly,
    derived,
    divide,
    floor_divide,
    is_whole,
    low,
    maximum,
    minimum,
)
from opstage.loader.proof.facts import FLOATS, INDICES, WIDE_FLOATS, Item
from opstage.loader.proof.marks import Source

_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "Equal": operator.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
}
_RING: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
}
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **_COMPARISONS,
    **_RING,
    "Abs": abs,
    "Ceil": math.ceil,
    "Floor": math.floor,
    "Max": lambda *numbers: max(numbers),
    "Min": lambda *numbers: min(numbers),
    "Not": operator.not_,
    "Pow": math.pow,
    "Reciprocal": lambda number: 1 / number,
    "Round": round,
    "Sign": lambda number: (number > 0) - (number < 0),
    "Sqrt": math.sqrt,
    "Xor": operator.ne,
}
_SYMMETRIC = {"And", "Or", "Equal"}

FOLDED = {*_ON_NUMBERS, "And", "Or", "Div", "Mod", "Where"}
"""The ops that `fold` takes."""


def fold(op: str, dtype: int, *items: Item) -> Item:
    """`dtype` is the result's."""
    result = _logic(op, *items)
    if result is None and not any(isinstance(item, Poly) for item in items):
        result = _on_numbers(op, dtype, *items)
    elif result is None and all(_is_finite(item, dtype) for item in items):
        result = _on_sizes(op, dtype, *(item for item in items if not isinstance(item, float)))
    if result is not None:
        return result
    inputs = items[1:] if op == "Where" else items
    rises = op not in ("Sub", "Neg") and min(map(low, inputs)) >= 0
    least = 0 if rises or dtype == TensorProto.BOOL or op == "Abs" else -math.inf
    whole = dtype not in FLOATS or op in ("Floor", "Ceil", "Round")
    args = sorted(items, key=hash) if op in _SYMMETRIC else items
    return derived(op, dtype, *args, low=least, whole=whole)


def _is_finite(item: Item, dtype: int) -> bool:
    """Whether algebra holds for it. A float made from data may be NaN, which even 0 * x keeps."""
    if isinstance(item, Poly):
        return item.marks.source == Source.FIXED or (is_whole(item) and dtype not in FLOATS)
    return isinstance(item, int)


def _logic(op: str, *items: Item) -> Item | None:
    if op == "Where":
        condition, one, other = items
        if isinstance(condition, Poly):
            return one if one == other else None
        return one if condition else other
    if op in ("And", "Or"):
        decisive = int(op == "Or")
        if decisive in items:
            return decisive
        if 1 - decisive in items:
            return items[1] if items[0] == 1 - decisive else items[0]
    return None


def _on_numbers(op: str, dtype: int, *numbers: Any) -> Item | None:
    try:
        if op == "Div" and dtype in FLOATS:
            return cast(numbers[0] / numbers[1], dtype)
        if op == "Div":
            quotient = abs(numbers[0]) // abs(numbers[1])
            return cast(quotient if numbers[0] * numbers[1] >= 0 else -quotient, dtype)
        if op == "Mod":  # The two kinds of remainder differ for negative numbers.
            return cast(numbers[0] % numbers[1], dtype) if min(numbers) >= 0 else None
        return cast(_ON_NUMBERS[op](*numbers), dtype)
    except (ArithmeticError, ValueError):
        return None


def _on_sizes(op: str, dtype: int, *dims: Dim) -> Dim | None:
    first, last = dims[0], dims[-1]
    if op in _COMPARISONS:
        return _compare(op, first, last)
    if dtype not in INDICES | WIDE_FLOATS:
        return None
    if op in _RING:
        result: Dim = _RING[op](*dims)
        return result
    if op in ("Min", "Max"):
        return reduce(minimum if op == "Min" else maximum, dims)
    if op == "Div":
        floors = dtype in INDICES and low(first) >= 0 and low(last) >= 0
        return floor_divide(first, last) if floors else divide(first, last)
    if op == "Mod" and (quotient := divide(first, last)) is not None and is_whole(quotient):
        return 0
    if op in ("Floor", "Ceil", "Round") and is_whole(first):
        return first
    if (op == "Abs" and low(first) >= 0) or (op == "Pow" and last == 1):
        return first
    return None


def _compare(op: str, one: Dim, other: Dim) -> int | None:
    """An input's axis may be empty after all, so of most sizes only the sign is trusted."""
    gap = one - other
    if isinstance(gap, int):
        return int(_COMPARISONS[op](gap, 0))
    for sign, size, number in (1, one, other), (-1, other, one):
        least = low(size) if size == ROWS else min(low(size), 0)
        if isinstance(number, int) and least >= number:
            answers = {_COMPARISONS[op](sign * step, 0) for step in (least - number, math.inf)}
            if len(answers) == 1:
                return int(answers.pop())
    return None


def cast(item: Item, dtype: int) -> Item:
    if isinstance(item, Poly):
        if dtype in WIDE_FLOATS or (dtype in INDICES and is_whole(item)):
            return item
        if dtype == TensorProto.BOOL:
            return fold("Not", dtype, fold("Equal", dtype, item, 0))
    elif dtype == TensorProto.BOOL:
        return int(item != 0)
    elif dtype == TensorProto.DOUBLE:
        return item
    elif dtype == TensorProto.FLOAT and abs(item) < 1e38:
        return float(np.float32(item))
    elif dtype in INDICES and abs(item) < 2 ** (63 if dtype == TensorProto.INT64 else 31):
        return int(item)
    least = 0 if dtype in INDICES and isinstance(item, Poly) and item.low >= 0 else -math.inf
    return derived("Cast", dtype, item, low=least, whole=dtype not in FLOATS)
