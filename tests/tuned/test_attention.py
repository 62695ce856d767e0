"""Attention, alone and between two products, on each instruction set that this CPU has."""

from functools import partial

import anyio
import numpy as np
import pytest

import opstage
from opstage._core import pack_weight
from tests.tuned.ops import (
    LOWEST,
    SETS,
    assert_close,
    assert_same_bits,
    attention,
    each_set,
    load,
    normal,
    one_node,
    weights,
)

pytestmark = pytest.mark.trio_only
ERRORS = {"float32": 1e-5, "int16": 4e-3}
each_format = pytest.mark.parametrize("format", ERRORS)


@pytest.fixture
async def runtime():
    async with opstage.open_runtime(threads=3) as runtime:
        yield runtime


def padding(lengths, keys, low=LOWEST):
    return np.float32([np.where(np.arange(keys) < n, 0, low) for n in lengths])[:, None, None]


@each_set
@each_format
async def test_any_shape_and_mask_is_near_the_exact_answer(runtime, instructions, format):
    options = {"heads": 2, "format": format, "instruction_set": instructions}
    run = await load(runtime, "Attention", "q k v mask", "y p", **options)
    random = np.random.default_rng(1)
    shapes = [(1, 1, 1), (2, 32, 32), (101, 99, 33), (0, 3, 4), *random.integers(1, 70, (10, 3))]
    for index, (queries, keys, size) in enumerate(shapes):
        q, k, v = (normal(random, 2, n, 2 * size) for n in (queries, keys, keys))
        mask = [
            padding([keys, (keys + 1) // 2], keys),
            padding([1, keys], keys, -10000),
            np.triu(np.full((queries, keys), -np.inf, np.float32), 1),
            normal(random, 2, queries, keys),
            normal(random, 2, 1, queries, 1),
            padding([0, keys], keys),  # With every key masked, all count the same.
            np.float32(3).reshape(()),
        ][index % 7]
        for got, expected in zip(
            await run(q, k, v, mask), attention(q, k, v, mask, 2), strict=True
        ):
            assert_close(got, expected, ERRORS[format])


@each_set
@each_format
async def test_extreme_numbers_stay_in_their_sequence(runtime, instructions, format):
    options = {"heads": 1, "format": format, "instruction_set": instructions, "scale": 0.5}
    run = await load(runtime, "Attention", "q k v", **options)
    q, k, v = normal(np.random.default_rng(2), 3, 7, 3, 64)
    q[0], k[0], v[0] = 9, 9, 1e30  # The largest sums that rounded numbers can have.
    q[1] = k[1] = v[1] = 0
    q[2] *= 1e20
    q[3, :, 5], k[4, 1, 63], v[5, 2] = np.nan, np.nan, np.inf
    got = await run(q, k, v)
    assert not np.isfinite(got[3:6]).any()
    for i in 0, 1, 2, 6:
        expected = attention(q[[i]], k[[i]], v[[i]], 0, 1, 0.5)[0]
        assert_close(got[[i]], expected, ERRORS[format] * (1 + abs(expected)))
    even = np.ones((1, 3000, 8), np.float32)
    assert_close(await run(even[:, :1], even, even), even[:, :1], ERRORS[format] * 10)
    assert (await run(even[:, :1], even[:, :0], even[:, :0]) == 0).all()


@each_format
async def test_a_query_that_sees_no_key_gives_nan_or_zeros(runtime, format):
    x, mask = np.ones((2, 3, 4), np.float32), padding([0, 2], 3, -np.inf)
    for zero, expected in (0, np.nan), (1, 0):
        options = {"heads": 1, "format": format, "zero_if_all_masked": zero}
        got = await (await load(runtime, "Attention", "q k v mask", **options))(x, x, x, mask)
        np.testing.assert_allclose(got[:, 0, 0], [expected, 1], atol=1e-3)


@each_set
@each_format
async def test_a_sequence_has_the_same_bits_however_it_is_padded(runtime, instructions, format):
    run = await load(runtime, "Linear", "x w w2 residual mask", "y p", heads=2, attention=format)
    random = np.random.default_rng(3)
    w, w2 = weights(random, 22, 3 * 18), weights(random, 18, 22)
    packed = [pack_weight(each, "float32", instructions) for each in (w, w2)]
    # Threads take whole sequences of the first, heads of the second, and queries of the third.
    for lengths, low in (range(1, 39), LOWEST), ((5, 70, 33), -10000), ((130, 7), -np.inf):
        x, mask = (
            normal(random, len(lengths), max(lengths), 22),
            padding(lengths, max(lengths), low),
        )
        got, probabilities = await run(x, *packed, x, mask)
        context, expected = attention(*np.split(x.astype(float) @ w, 3, 2), mask, 2)
        assert_close(got, context @ w2 + x, ERRORS[format])
        assert_close(probabilities, expected, ERRORS[format])
        for index, length in list(enumerate(lengths))[:: 1 + len(lengths) // 8]:
            alone = x[[index], :length]
            solo, _ = await run(alone, *packed, alone, padding([length], length))
            assert_same_bits(got[[index], :length], solo)


async def test_attention_can_end_the_op(runtime):
    run, random = await load(runtime, "Linear", "x w", heads=3), np.random.default_rng(4)
    x, w = normal(random, 9, 11, 10), weights(random, 10, 3 * 15)
    packed = pack_weight(w, "float32", SETS[0])
    assert_close(await run(x, packed), attention(*np.split(x @ w, 3, 2), 0, 3)[0], 1e-5)
    assert (await run(x[:, :0], packed)).shape == (9, 0, 15)


async def test_a_cancelled_request_stops_inside_the_op():
    """Attention keeps no matrix of scores, so no memory limit stops one that is very long."""
    queries, keys = np.ones((1, 1 << 22, 1), np.float32), np.ones((1, 1 << 16, 1), np.float32)
    answer = np.zeros_like(queries)
    async with opstage.open_runtime(threads=1) as runtime:
        model = await runtime.load(one_node("Attention", "q k v", heads=1))
        async with anyio.create_task_group() as group:
            inputs = {"q": queries, "k": keys, "v": keys}
            group.start_soon(partial(model.run, inputs, into={"y": answer}))
            with anyio.fail_after(20):
                while not (await model.memory_stats()).allocated_bytes:  # It is the op's scratch.
                    await anyio.sleep(0.002)
            group.cancel_scope.cancel()
        assert (await model.run(dict.fromkeys("qkv", keys[:, :1])))["y"] == pytest.approx(1)
    assert not answer[0, -1, 0]


async def test_an_op_that_is_refused_memory_does_no_work(runtime):
    model = await runtime.load(one_node("Attention", "q k v", heads=1), memory_limit=1 << 16)
    x = np.ones((1, 2048, 1), np.float32)
    answer = np.zeros_like(x)
    with pytest.raises(opstage.OutOfMemoryError, match="memory_limit"):
        await model.run(dict.fromkeys("qkv", x), into={"y": answer})
    assert not answer.any()


async def test_what_does_not_fit_is_refused_by_name(runtime):
    run = await load(runtime, "Attention", "q k v mask", heads=2)
    x, mask = np.ones((2, 3, 4), np.float32), np.zeros(3, np.float32)
    for values, message in [
        ((x[0], x, x, mask), "Q has the shape"),
        ((x, x[:1], x[:1], mask), "K has the shape"),
        ((x, x, x[:, :2], mask), "V has the shape"),
        ((x, x, x, mask[:2]), "the mask has the shape .* must broadcast"),
        ((x, x, x, mask.reshape(1, 1, 1, 1, 3)), "the mask has the shape"),
        ((*[x[..., :3]] * 3, mask), "3 cannot be split into 2 heads"),
    ]:
        with pytest.raises(opstage.RunError, match=message):
            await run(*values)
