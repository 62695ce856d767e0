"""What can be packed, and for which instruction sets."""

import numpy as np
import pytest

from opstage import _core
from tests.tuned.ops import FORMATS, SETS, each_set

ONES = np.ones((4, 6), np.float32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": "int4"}, "no format 'int4'; use one of int8, int8_wide, bf16, float32"),
        ({"instruction_set": "mmx"}, "no instruction set 'mmx'; use one of .*portable"),
        ({"weight": ONES[:0]}, "needs from 1 to"),
        ({"weight": ONES * np.inf}, "NaN or infinity cannot be int8"),
        ({"weight": ONES * np.nan}, "NaN or infinity cannot be int8"),
        ({"weight": np.ones((65537, 1), np.float32)}, "more than 65536 rows"),
        ({"weight": ONES[:, :5], "gated": True}, "even number of columns"),
        ({"bias": ONES[0, :5]}, "bias has 5 elements, and the weight needs 6"),
        ({"smooth": np.zeros(4, np.float32)}, "smooth must be positive"),
    ],
)
def test_what_cannot_be_packed_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        _core.pack_weight(
            **{"weight": ONES, "format": "int8", "instruction_set": SETS[0]} | changes
        )


@each_set
def test_equal_weights_pack_to_equal_bytes_of_their_formats_size(instructions):
    weight = np.random.default_rng(0).standard_normal((250, 123), np.float32)
    for format, size in zip(FORMATS, (1, 1, 2, 4), strict=True):
        packed = _core.pack_weight(weight, format, instructions)
        assert bytes(packed) == bytes(_core.pack_weight(weight.T.copy().T, format, instructions))
        assert 1 < packed.nbytes / (size * weight.size) < 1.35


@each_set
def test_every_product_can_be_timed(instructions):
    assert all(_core.product_rate(f, instructions, 7, 20, 30, 0) > 0 for f in FORMATS)
