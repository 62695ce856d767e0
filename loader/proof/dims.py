"""Sizes as polynomials in the number of rows and in other unknowns.

Equal polynomials are equal numbers; unequal ones may be equal too. Whatever is not a sum or a
product becomes one more unknown, the same one each time that it is computed in the same way.
The inputs' axes are taken not to be empty. No branch is decided on that (see `folding.py`).
"""

import itertools
import math
import os
import threading
from collections.abc import Hashable, Iterable
from functools import cached_property, reduce
from typing import TypeAlias
from weakref import WeakValueDictionary

from opstage.loader.proof.marks import CLEAN, Marks, join

_MAX_TERMS, _MAX_DEGREE, _MAX_FACTOR = 32, 8, 2**64
"""A larger polynomial becomes an unknown, so that no graph can make the arithmetic slow."""

_serials = itertools.count()


class _Unknown:
    def __init__(self, op: str, args: tuple[Hashable, ...], marks: Marks, low: float, whole: bool):
        self.op, self.args, self.marks, self.low, self.whole = op, args, marks, low, whole
        self._serial = next(_serials)

    def __lt__(self, other: "_Unknown") -> bool:
        return self._serial < other._serial


_Term: TypeAlias = tuple[_Unknown, ...]
_unknowns: WeakValueDictionary[Hashable, _Unknown] = WeakValueDictionary()
_lock = threading.Lock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


class Poly:
    """A polynomial with whole coefficients that is not a constant."""

    def __init__(self, terms: dict[_Term, int]) -> None:
        self.terms = terms
        self.unknowns = sorted({unknown for term in terms for unknown in term})
        self.marks = join(unknown.marks for unknown in self.unknowns)
        self._hash = hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Poly) and self.terms == other.terms

    def __add__(self, other: "Dim") -> "Dim":
        terms = dict(self.terms)
        for term, factor in _terms(other).items():
            terms[term] = terms.get(term, 0) + factor
        return _limited(terms, "+", self, other)

    def __mul__(self, other: "Dim") -> "Dim":
        if other == 1:
            return self
        terms: dict[_Term, int] = {}
        for (one, a), (two, b) in itertools.product(self.terms.items(), _terms(other).items()):
            term = tuple(sorted(one + two))
            terms[term] = terms.get(term, 0) + a * b
        return _limited(terms, "*", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Dim":
        return self * -1

    def __sub__(self, other: "Dim") -> "Dim":
        return self + -other

    def __rsub__(self, other: "Dim") -> "Dim":
        return -self + other

    @cached_property
    def low(self) -> float:
        """Write each unknown as its least value plus a rest, and see that no rest subtracts."""
        if any(unknown.low == -math.inf for unknown in self.unknowns):
            return -math.inf
        shifted: dict[_Term, float] = {}
        for term, factor in self.terms.items():
            for kept in itertools.product((True, False), repeat=len(term)):
                rest = tuple(itertools.compress(term, kept))
                lows = (unknown.low for unknown, keep in zip(term, kept, strict=True) if not keep)
                shifted[rest] = shifted.get(rest, 0) + factor * math.prod(lows)
        least = shifted.pop(())
        return least if min(shifted.values()) >= 0 else -math.inf

    @cached_property
    def per_row(self) -> "Dim | None":
        share = divide(self, ROWS) if self.marks.counts else None
        return None if share is None or marks_of(share).varies else share


Dim: TypeAlias = int | Poly
Shape: TypeAlias = tuple[Dim, ...]


def _terms(dim: Dim) -> dict[_Term, int]:
    return dim.terms if isinstance(dim, Poly) else {(): dim} if dim else {}


def _dim(terms: dict[_Term, int]) -> Dim:
    terms = {term: factor for term, factor in terms.items() if factor}
    return Poly(terms) if any(terms) else terms.get((), 0)


def _limited(terms: dict[_Term, int], op: str, one: Dim, other: Dim) -> Dim:
    large = any(len(t) > _MAX_DEGREE or abs(f) > _MAX_FACTOR for t, f in terms.items())
    if large or len(terms) > _MAX_TERMS:
        return derived(op, one, other, whole=is_whole(one) and is_whole(other))
    return _dim(terms)


def unknown(marks: Marks = CLEAN, low: float = -math.inf, whole: bool = True) -> Poly:
    """A number that equals no other."""
    return Poly({(_Unknown("", (), marks, low, whole),): 1})


def derived(
    op: str, *args: Hashable, low: float = -math.inf, whole: bool = True, marks: Marks = CLEAN
) -> Poly:
    """The result of a function that the proof does not look into."""
    marks = join([marks, *map(marks_of, args)])
    key = op, args, marks, low, whole
    with _lock:
        found = _unknowns.setdefault(key, _Unknown(*key))
    return Poly({(found,): 1})


ROWS = unknown(Marks(counts=True), low=1)
"""The number of rows in the batch. A request with none is never joined."""


def marks_of(item: object) -> Marks:
    return item.marks if isinstance(item, Poly) else CLEAN


def low(item: Dim | float) -> float:
    """A number that it is never below."""
    return item.low if isinstance(item, Poly) else item


def is_whole(item: Dim | float) -> bool:
    return all(u.whole for u in item.unknowns) if isinstance(item, Poly) else isinstance(item, int)


def is_plain_count(dim: Dim) -> bool:
    """Whether the number of rows takes part, if at all, only by sums and products."""
    others = set(dim.unknowns) - set(ROWS.unknowns) if isinstance(dim, Poly) else ()
    return not any(unknown.marks.varies for unknown in others)


def per_row(dim: Dim) -> Dim | None:
    """Each row's share, if the size is the number of rows times something that never varies."""
    return dim.per_row if isinstance(dim, Poly) else None


def may_match(one: Dim, other: Dim) -> bool:
    """Whether two axes have rows, and their sizes could be equal. The op checks that they are."""
    shares = per_row(one), per_row(other)
    fixed = all(isinstance(share, int) for share in shares)
    return None not in shares and (one == other or not fixed)


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result *= dim
    return result


def total(dims: Iterable[Dim]) -> Dim:
    result: Dim = 0
    for dim in dims:
        result += dim
    return result


def divide(dividend: Dim, divisor: Dim) -> Dim | None:
    """The quotient, if there is never a remainder."""
    if divisor in (0, 1):
        return dividend if divisor else None
    rest, by = dict(_terms(dividend)), _terms(divisor)
    lead = max(by, key=_order)
    quotient: dict[_Term, int] = {}
    while rest:
        term = max(rest, key=_order)
        factor, remainder = divmod(rest[term], by[lead])
        left = list(term)
        for each in lead:
            if each not in left:
                return None
            left.remove(each)
        if remainder or len(quotient) == _MAX_TERMS:
            return None
        quotient[tuple(left)] = factor
        for other, scale in by.items():
            term = tuple(sorted((*left, *other)))
            rest[term] = rest.get(term, 0) - factor * scale
            if not rest[term]:
                del rest[term]
    return _dim(quotient)


def _order(term: _Term) -> tuple[int, _Term]:
    return len(term), term


def floor_divide(dividend: Dim, divisor: Dim) -> Dim:
    if isinstance(dividend, int) and isinstance(divisor, int) and divisor:
        return dividend // divisor
    if (quotient := divide(dividend, divisor)) is not None:
        return quotient
    least = 0 if low(dividend) >= 0 and low(divisor) >= 0 else -math.inf
    if isinstance(divisor, int) and divisor > 0 and low(dividend) > -math.inf:
        least = low(dividend) // divisor
    return derived("//", dividend, divisor, low=least)


def ceil_divide(dividend: Dim, divisor: Dim) -> Dim:
    quotient = divide(dividend, divisor)
    return floor_divide(dividend + divisor - 1, divisor) if quotient is None else quotient


def _parts(dim: Dim, op: str) -> set[Dim]:
    """The arguments, if the size is a result of `op`, and else the size itself."""
    if isinstance(dim, Poly) and dim.unknowns[0].op == op and dim.terms == {(dim.unknowns[0],): 1}:
        return {arg for arg in dim.unknowns[0].args if isinstance(arg, int | Poly)}
    return {dim}


def at_most(one: Dim, other: Dim) -> bool:
    """Whether `one <= other` for certain."""
    pairs = itertools.product({one, *_parts(one, "min")}, {other, *_parts(other, "max")})
    return any(low(high - small) >= 0 for small, high in pairs)


def _either(op: str, dims: set[Dim], least: float) -> Poly:
    return derived(op, *sorted(dims, key=hash), low=least, whole=all(map(is_whole, dims)))


def minimum(one: Dim, other: Dim) -> Dim:
    if at_most(one, other):
        return one
    if at_most(other, one):
        return other
    return _either("min", _parts(one, "min") | _parts(other, "min"), min(low(one), low(other)))


def maximum(one: Dim, other: Dim) -> Dim:
    if at_most(one, other):
        return other
    if at_most(other, one):
        return one
    return _either("max", _parts(one, "max") | _parts(other, "max"), max(low(one), low(other)))


def as_size(dim: Dim, least: int = 0) -> Dim:
    """The same number, known to be at least `least` because an axis has it."""
    return dim if isinstance(dim, int) or dim.low >= least else derived("size", dim, low=least)


def _broadcast(one: Dim, other: Dim) -> Dim:
    """In a run that succeeds, the two are equal or one of them is 1."""
    if one == other or other == 1:
        return one
    if one == 1:
        return other
    if marks_of(one).counts or marks_of(other).counts:
        return one if may_match(one, other) else derived("clash", one, other, low=0)
    for size, rival in (one, other), (other, one):
        if isinstance(size, int):
            return size
        if isinstance(rival, Poly) and (low(size) > 1 or at_most(rival, size)):
            return size
    parts = _parts(one, "broadcast") | _parts(other, "broadcast")
    return _either("broadcast", parts, min(low(one), low(other)))


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    padded = ((1,) * (rank - len(shape)) + shape for shape in shapes)
    return tuple(reduce(_broadcast, dims) for dims in zip(*padded, strict=True))
