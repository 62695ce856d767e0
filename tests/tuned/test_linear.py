"""Products and what is fused with them, on each instruction set that this CPU has."""

import itertools

import numpy as np
import pytest

import opstage
from opstage._core import pack_weight
from tests.tuned.ops import (
    ACTIVATIONS,
    FORMATS,
    SETS,
    assert_close,
    assert_same_bits,
    each_set,
    load,
    norm,
    normal,
    weights,
)

pytestmark = pytest.mark.trio_only
ERRORS = {"int8": 0.09, "int8_wide": 0.05, "bf16": 0.016, "float32": 1e-5}
"""The most that a result may be off, as a share of the typical result."""
EVERY_PATH = list(itertools.product(SETS, FORMATS))


@pytest.fixture
async def runtime():
    async with opstage.open_runtime(threads=3) as runtime:
        yield runtime


@each_set
async def test_a_product_of_any_shape_is_near_the_exact_one(runtime, instructions):
    run, random = await load(runtime, "Linear", "x w"), np.random.default_rng(1)
    shapes = [(1, 1, 1), (1, 20, 330), (6, 64, 64), (0, 5, 3), (101, 17, 65), (2, 1000, 3)]
    shapes += [(rows, *random.integers(1, 140, 2)) for rows in range(1, 15)]
    for (rows, k, n), format in itertools.product(shapes, FORMATS):
        x, w, bias = normal(random, rows, k), weights(random, k, n), normal(random, n)
        stored = np.asfortranarray(w) if rows % 2 else w[::-1].copy()[::-1]
        got = await run(x, pack_weight(stored, format, instructions, bias))
        typical = np.linalg.norm(x, axis=1)[:, None] * np.linalg.norm(w, axis=0) / k**0.5
        assert_close(got, x.astype(float) @ w + bias, ERRORS[format] * typical + 1e-6)


@each_set
async def test_the_largest_sums_do_not_overflow(runtime, instructions):
    run, random = await load(runtime, "Linear", "x w"), np.random.default_rng(2)
    for k, format in itertools.product((48, 65536), ("int8", "int8_wide")):
        x = np.ones((2, k), np.float32) * np.float32([[1], [-1]])
        # Sizes that nearly tie, so that rounding takes many runs over their budget.
        w = random.uniform(0.97, 1, (k, 8)).astype(np.float32) * np.float32([1, -1] * 4)
        expected = x.astype(float) @ w
        got = await run(x, pack_weight(w, format, instructions))
        assert_close(got, expected, 0.02 * abs(expected))


async def test_rows_of_any_size_keep_their_relative_error(runtime):
    run, random = await load(runtime, "Linear", "x w"), np.random.default_rng(3)
    sizes = np.float32([[1e-25], [1e-8], [1], [1e20], [1e37]])
    x, w = normal(random, len(sizes), 50), weights(random, 50, 20)
    for instructions, format in EVERY_PATH:
        got = await run(x * sizes, pack_weight(w, format, instructions))
        assert_close(got / sizes, x.astype(float) @ w, ERRORS[format])


async def test_a_row_of_zeros_or_a_column_of_zeros_gives_the_bias(runtime):
    run, random = await load(runtime, "Linear", "x w"), np.random.default_rng(4)
    x, w, bias = normal(random, 3, 21), weights(random, 21, 9), normal(random, 9)
    x[1] = w[:, 4] = w[7] = 0
    for instructions, format in EVERY_PATH:
        got = await run(x, pack_weight(w, format, instructions, bias))
        assert (got[1] == bias).all() and (got[:, 4] == bias[4]).all()
        assert (await run(x, pack_weight(w * 0, format, instructions, bias)) == bias).all()


async def test_nan_and_infinity_spoil_only_their_own_row(runtime):
    run, random = await load(runtime, "Linear", "x w"), np.random.default_rng(5)
    x, w = normal(random, 7, 70), weights(random, 70, 19)
    spoiled = x.copy()
    spoiled[1, 0], spoiled[3, 69], spoiled[5, 33] = np.nan, np.inf, -np.inf
    for instructions, format in EVERY_PATH:
        packed = pack_weight(w, format, instructions)
        got = await run(spoiled, packed)
        assert not np.isfinite(got[1::2]).any()
        assert_same_bits(got[::2], (await run(x, packed))[::2])


async def test_large_inputs_with_small_weights_cost_little_precision(runtime):
    run, random = await load(runtime, "Linear", "x w"), np.random.default_rng(6)
    x, w, sizes = normal(random, 20, 128), weights(random, 128, 32), np.ones(128, np.float32)
    sizes[[3, 77]] = 100
    for instructions in SETS:
        # Rounded as they are, these inputs would be off by 0.3.
        got = await run(x * sizes, pack_weight(w / sizes[:, None], "int8", instructions))
        assert (got - x @ w).std() < 0.07
        packed = pack_weight(w / sizes[:, None], "int8", instructions, smooth=sizes**0.55)
        assert (await run(x * sizes, packed) - x @ w).std() < 0.02


@pytest.mark.parametrize("name", ACTIVATIONS)
async def test_an_activation_is_exact_over_its_whole_range(runtime, name):
    run = await load(runtime, "Linear", "x w", activation=name)
    x = np.float32([*np.linspace(-13, 13, 401), 0, -90, 90, -1e4, 1e4, -1e30, 1e30])[:, None]
    expected = ACTIVATIONS[name](x.astype(float))
    for instructions in SETS:
        one = pack_weight(np.ones((1, 1), np.float32), "float32", instructions)
        assert_close(await run(x, one), expected, 2e-6 + 1e-6 * abs(expected))
        assert np.isnan(await run(np.float32([np.nan]), one)).all()


async def test_alpha_makes_silu_a_quick_gelu(runtime):
    run = await load(runtime, "Linear", "x w", activation="silu", alpha=1.702)
    x = np.linspace(-5, 5, 21, dtype=np.float32)[:, None]
    got = await run(x, pack_weight(np.ones((1, 1), np.float32), "float32", SETS[0]))
    assert_close(got, x / (1 + np.exp(-1.702 * x)), 2e-6)


@pytest.mark.parametrize(("kind", "gated"), [("layer", False), ("rms", True)])
async def test_a_whole_block_is_near_its_steps(runtime, kind, gated):
    run = await load(
        runtime,
        "Linear",
        "x w w2 residual pre_scale pre_bias post_scale post_bias",
        activation="silu",
        pre_norm=kind,
        post_norm=kind,
        pre_epsilon=0.25,
    )
    rms = kind == "rms"
    for index, (instructions, format) in itertools.product(range(3), EVERY_PATH):
        random = np.random.default_rng(index)  # The same cases, whichever sets the CPU has.
        rows, k, hidden, n = random.integers((1, 2, 20, 20), (40, 90, 90, 90))
        x = normal(random, 3, rows, k) + 1
        residual = normal(random, *[(3, rows, n), (1, rows, n), (n,)][index])
        w, w2 = weights(random, k, hidden * (1 + gated)), weights(random, hidden, n)
        bias, bias2 = normal(random, w.shape[1]), normal(random, n)
        pre, post = (random.uniform(0.2, 0.8, (2, size)).astype(np.float32) for size in (k, n))
        h = norm(x, *pre, rms=rms, epsilon=0.25) @ w + bias
        h = ACTIVATIONS["silu"](h[..., :hidden]) * (h[..., hidden:] if gated else 1)
        first = pack_weight(w, format, instructions, bias, gated)
        second = pack_weight(w2, format, instructions, bias2)
        got = await run(x, first, second, residual, *pre, *post)
        assert_close(got, norm(h @ w2 + bias2 + residual, *post, rms=rms), ERRORS[format])


@each_set
async def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(runtime, instructions):
    random, inputs = np.random.default_rng(8), "x w w2 residual post_scale"
    x, scale = normal(random, 610, 37), normal(random, 37)
    w, w2 = weights(random, 37, 70), weights(random, 70, 37)
    wide = await load(runtime, "Linear", inputs, activation="gelu")
    async with opstage.open_runtime(threads=1) as other:
        narrow = await load(other, "Linear", inputs, activation="gelu")
        for format in FORMATS:
            packed = [pack_weight(each, format, instructions) for each in (w, w2)]
            expected = await narrow(x, *packed, x, scale)
            # Threads take whole blocks of the first, and share each step of the second.
            for rows in slice(None), slice(3, 400), *(slice(n, 2 * n) for n in range(1, 9)):
                assert_same_bits(await wide(x[rows], *packed, x[rows], scale), expected[rows])


@each_set
async def test_one_row_of_a_large_gated_product_has_the_bits_of_several(runtime, instructions):
    """It is the case of a decoder, whose threads read several panels at once."""
    run, random = await load(runtime, "Linear", "x w", activation="silu"), np.random.default_rng(9)
    x, w, bias = normal(random, 2, 300), weights(random, 300, 1400), normal(random, 1400)
    for format in FORMATS:
        packed = pack_weight(w, format, instructions, bias, gated=True)
        assert_same_bits(await run(x[1], packed), (await run(x, packed))[1])


async def test_what_does_not_fit_is_refused_by_name(runtime):
    run = await load(runtime, "Linear", "x w w2 residual post_scale")
    w = pack_weight(np.ones((4, 4), np.float32), "int8", SETS[0])
    other = pack_weight(np.ones((5, 4), np.float32), "int8", SETS[0])
    x, scale, damaged = np.ones((2, 4), np.float32), np.ones(4, np.float32), w.copy()
    damaged[8] = 200
    for values, message in [
        ((x[:, :3], w, w, x, scale), "the input has the shape .* must end in 4"),
        ((x, w[:-1], w, x, scale), "not packed by this version"),
        ((x, w[:0], w, x, scale), "not packed by this version"),
        ((x, damaged, w, x, scale), "not packed by this version"),
        ((x, w, other, x, scale), "second weight must have 4 rows"),
        ((x, w, w, x[:, :1], scale), "the residual has the shape"),
        ((x[:1], w, w, x, scale), "the residual has the shape"),
        ((x, w, w, x[None], scale), "the residual has the shape"),
        ((x, w, w, x, scale[:3]), "must have 4 elements"),
    ]:
        with pytest.raises(opstage.RunError, match=message):
            await run(*values)
    for inputs, outputs, message in [
        ("x w pre_bias", "y", "bias needs a scale"),
        ("x w mask", "y", "need the attribute 'heads'"),
        ("x w", "y p", "need the attribute 'heads'"),
    ]:
        run = await load(runtime, "Linear", inputs, outputs)
        with pytest.raises(opstage.RunError, match=message):
            await run(*(x, w, scale)[: len(inputs.split())])
    with pytest.raises(opstage.LoadError, match="no activation 'swish'; use one of none, relu"):
        await load(runtime, "Linear", "x w", activation="swish")


@pytest.mark.parametrize(
    ("attribute", "message"),
    [
        ({"alpha": 2}, "'alpha' has the wrong type; give it as a float"),
        ({"heads": 2.0}, "'heads' has the wrong type; give it as an integer"),
        ({"activation": ["relu"]}, "'activation' has the wrong type; give it as a string"),
        ({"activation": "relu" * 20}, "no activation '(relu){20}'"),
    ],
)
async def test_an_attribute_that_cannot_be_read_is_not_taken_as_absent(runtime, attribute, message):
    with pytest.raises(opstage.LoadError, match=message):
        await load(runtime, "Linear", "x w", **attribute)
