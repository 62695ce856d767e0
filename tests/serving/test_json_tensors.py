"""The core reads and writes JSON as Python's own library and numpy do."""

import json

import anyio
import hypothesis.extra.numpy as arrays
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opstage.errors import InvalidInputError
from opstage.serving import tensors
from tests.seeded import seeded
from tests.serving.servers import read_inputs, request

pytestmark = pytest.mark.trio_only

SHAPES = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
TEXTS = st.lists(st.sampled_from([*'"\\,[]{ é/\n\b\0\x1f€😀', "NaN"]), max_size=5).map("".join)


def written(array):
    tensors.write(array, text := bytearray())
    return json.loads(text)


def read(values, datatype):
    return read_inputs(json.dumps(request(values, [len(values)], datatype)).encode())["x"]


@pytest.mark.parametrize("datatype", ["FP16", "BF16", "FP32", "FP64"])
@np.errstate(all="ignore")
def test_floats_are_written_exactly_and_read_to_the_nearest(datatype):
    dtype = tensors.DATATYPES[datatype]
    array = np.frombuffer(np.random.default_rng(0).bytes(dtype.itemsize << 17), dtype)
    wide = array.astype(float)
    np.testing.assert_array_equal(np.array(values := written(array), float), wide)
    assert {*map(type, values)} == {float, str}
    steps = np.unique(wide[np.isfinite(wide)])
    between = steps[:-1] / 2 + steps[1:] / 2
    near = np.concatenate([steps, between, np.nextafter(between, 0), [-0.0, 1e-320]])
    assert read(near.tolist(), datatype).tobytes() == near.astype(dtype).tobytes()


@pytest.mark.parametrize("datatype", [name for name in tensors.DATATYPES if "INT" in name])
def test_integers_are_read_up_to_their_limits_and_no_further(datatype):
    limits = np.iinfo(tensors.DATATYPES[datatype])
    assert written(read([limits.min, limits.max, 2.0, True], datatype)) == [
        limits.min,
        limits.max,
        2,
        1,
    ]
    for value in limits.min - 1, limits.max + 1, float(limits.max + 1), np.inf:
        with pytest.raises(InvalidInputError, match="out of its range"):
            read([value], datatype)


@seeded(150)
@given(
    arrays.arrays("f8", SHAPES),
    arrays.arrays(object, SHAPES, elements=TEXTS),
    st.booleans(),
    st.sampled_from([None, 1]),
    st.booleans(),
)
def test_any_layout_gives_the_same_tensors(numbers, texts, flat, indent, escaped):
    inputs = [
        request((a.ravel() if flat else a).tolist(), a.shape, name, name)["inputs"][0]
        for name, a in (("BYTES", texts), ("FP64", numbers))
    ]
    got = read_inputs(json.dumps({"inputs": inputs}, indent=indent, ensure_ascii=escaped).encode())
    np.testing.assert_array_equal(got["FP64"], numbers, strict=True)
    np.testing.assert_array_equal(got["BYTES"], texts, strict=True)
    assert written(texts) == texts.ravel().tolist()


@pytest.mark.parametrize("wide", ["a", "é", "€", "😀"])
def test_a_string_of_many_pieces_is_read_and_written_whole(wide):
    # Some piece ends inside a character, and only the last piece of the first string is wide.
    texts = ["a\n" * 200_000 + wide, "", "a" + wide * 1_100_000]
    body = json.dumps(request(texts, datatype="BYTES"), ensure_ascii=False).encode()
    assert (array := read_inputs(body)["x"]).tolist() == written(array) == texts
    encoded = [text.encode() for text in texts]
    binary = b"".join(len(each).to_bytes(4, "little") + each for each in encoded)
    assert tensors.to_binary(array, None) == binary
    with pytest.raises(InvalidInputError, match="string 2, which is not UTF-8"):
        read_inputs(body[:-5] + b"\xf0" + body[-5:])


@pytest.mark.parametrize("shape", [(3,), (10_000,), (5000, 3), (2, 5000), (2, 3, 1000)])
def test_a_sequences_tensors_are_written_as_nested_lists_whatever_their_size(shape):
    item = np.arange(np.prod(shape)).reshape(shape)
    assert [*map(json.loads, anyio.run(tensors.as_strings, [item] * 2))] == [item.tolist()] * 2


@seeded(150)
@given(st.recursive(st.just(1), lambda x: st.lists(x, max_size=3)), SHAPES)
def test_only_flat_or_rightly_nested_lists_are_accepted(data, shape):
    ones = np.ones(shape, int)
    body = json.dumps(request(data, shape, "INT64")).encode()
    if data in (ones.tolist(), ones.ravel().tolist()) or (data, ones.size) == (1, 1):
        assert read_inputs(body)["x"].shape == shape
    else:
        with pytest.raises(InvalidInputError):
            read_inputs(body)
