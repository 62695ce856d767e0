"""The inputs of the check, its measure of error, and the search for sensitive products."""

import math

import numpy as np
import pytest

from opstage.device.precision.choice import LADDERS, choose_formats
from opstage.device.precision.error import relative_errors, sample
from opstage.device.precision.examples import Examples
from opstage.loader.graph.shapes import read_signature
from tests.loader.precision.graphs import noise, weighted

DECODER = read_signature(
    weighted(
        "g (int64[b, s] input_ids, int64[b, t] attention_mask, int32[b, s] position_ids, "
        "int64[b, s] kinds, float[b, 2, p, 8] cache, bool[1] use_cache_branch) => (int64[b, s] y) "
        "{ y = Identity(input_ids) }"
    )
)


def error(right, got):
    return relative_errors([sample({"y": np.array(right)})], [sample({"y": np.array(got)})])["y"]


def test_made_up_inputs_are_plausible():
    for case in next(Examples(DECODER, {"input_ids": 9, "kinds": 2}, {}, ["cache"]).made_up()):
        (rows, length), ids = case["input_ids"].shape, set(case["input_ids"].flat)
        assert rows == 1
        assert len(ids) > 1
        assert ids <= set(range(9))
        assert case["attention_mask"].tolist() == [[1] * length]
        assert case["position_ids"].tolist() == [list(range(length))]
        assert case["cache"].shape == (1, 2, 0, 8)
        assert not case["kinds"].any()
        assert not case["use_cache_branch"].any()


def test_a_warm_up_is_completed_as_a_first_step():
    [case] = Examples(DECODER, {}, {}, ["cache"]).given([{"input_ids": [[5, 6, 7]]}])
    assert case["input_ids"].tolist() == [[5, 6, 7]]
    assert case["attention_mask"].tolist() == [[1, 1, 1]]


def test_an_offset_or_a_masked_place_hides_no_error():
    right, moved = noise(4, 100), noise(4, 100) + noise(4, 100, seed=2) / 10
    assert error(right, moved) == pytest.approx(0.1, rel=0.2)
    assert error(right - 100, moved - 100) == pytest.approx(error(right, moved), rel=1e-3)
    right[:, 0] = moved[:, 0] = -1e9
    right[:, 1] = moved[:, 1] = -np.inf
    assert error(right, moved) == pytest.approx(0.1, rel=0.2)


def test_other_kinds_of_difference():
    assert error([1, 2, 3, 4], [1, 2, 3, 9]) == 0.25
    assert error([1.0, 2.0], [1.0, np.nan]) == error([1.0, 2.0], [1.0]) == math.inf
    assert error([0.0], [0.0]) == 0


@pytest.mark.parametrize(
    "needs", [{}, {"7": "int8_wide"}, {"0": "int8_wide", "30": "int8_wide"}, {"12": "float32"}]
)
def test_only_the_sensitive_products_stay_on_the_highest_rung_needed(needs):
    def measure(formats):
        return float(any(ladder.index(formats[k]) < ladder.index(f) for k, f in needs.items()))

    ladder, keys = LADDERS["int8"], [str(n) for n in range(32)]
    formats, found = choose_formats(dict.fromkeys(keys, ladder), measure, 0.5)
    assert (formats, found) == (dict.fromkeys(keys, "int8") | needs, 0)
