import numpy as np
import pytest

from opstage.device.batching.compare import EXACT, difference


@pytest.mark.parametrize("mask", [-1e4, -1e9, np.finfo("f").min])
def test_a_masked_place_that_rounds_differently_hides_no_error(mask):
    right = np.linspace(0.5, 2, 32, dtype="f")
    right[20:] += mask
    rounded = right.copy()
    rounded[20:] = np.nextafter(right[20:], 0)
    assert difference({"y": right}, {"y": rounded}, EXACT) is None
    rounded[3] += 0.01
    assert difference({"y": right}, {"y": rounded}, EXACT) == ("y", "moved by 0.01")


def test_an_output_of_large_values_may_round_in_proportion():
    right = np.random.default_rng(0).normal(0, 1e7, 100_000).astype("f")
    assert difference({"y": right}, {"y": right + 20}, EXACT) is None
    assert difference({"y": right}, {"y": right + 1e5}, EXACT)
