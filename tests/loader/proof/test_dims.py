"""Symbolic sizes, held to plain arithmetic."""

import math
import operator
import random

import pytest

from opstage.loader.proof import dims

OPS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (dims.minimum, min),
    (dims.maximum, max),
    (dims.floor_divide, operator.floordiv),
    (dims.ceil_divide, lambda a, b: -(-a // b)),
]


@pytest.mark.parametrize("seed", range(20))
def test_what_is_said_of_a_size_holds_for_any_inputs(seed):
    rng = random.Random(seed)
    unknowns = dims.ROWS, dims.unknown(low=1), dims.unknown(low=1)
    sizes = [(each, [rng.choice((1, 1, 2, 3, 7, 12)) for _ in range(16)]) for each in unknowns]
    sizes += [(number, [number] * 16) for number in (1, 2, 3)]
    for _ in range(150):
        (one, ones), (other, others) = rng.choice(sizes), rng.choice(sizes)
        pairs = list(zip(ones, others, strict=True))
        assert one != other or ones == others
        assert not dims.at_most(one, other) or all(a <= b for a, b in pairs)
        if (quotient := dims.divide(one, other)) is not None:
            assert all(b == 0 or a % b == 0 for a, b in pairs)
            assert quotient * other == one
        symbolic, plain = rng.choice(OPS if dims.low(other) > 0 else OPS[:5])
        size, values = symbolic(one, other), [plain(a, b) for a, b in pairs]
        assert dims.low(size) <= min(values)
        assert not isinstance(size, int) or set(values) == {size}
        if max(map(abs, values)) < 10**4:
            sizes.append((size, values))


def test_a_product_of_sums_is_divided_exactly():
    height, width = dims.unknown(low=1) + 3, dims.unknown(low=1) - 1
    assert dims.divide(dims.ROWS * height * width * 8, width * 4) == dims.ROWS * height * 2
    assert dims.divide(height * width + 1, width) is None


def test_repeated_squaring_stays_small():
    size = dims.ROWS + dims.unknown(low=1) + 2
    for _ in range(200):
        size = size * size + 1
    assert len(size.terms) <= 32
    assert size.marks.counts
    assert dims.low(size) < math.inf
