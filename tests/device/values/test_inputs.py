import array
import ctypes
import enum

import ml_dtypes
import numpy as np
import pytest

from opstage.device.values.inputs import check_dimensions, check_into, check_outputs, convert_inputs
from opstage.errors import InvalidInputError
from opstage.values import DTYPES, ValueInfo

CLEAN = np.arange(6, dtype=np.float32).reshape(2, 3)
TEXT = [
    ValueInfo("input_ids", element="int64", shape=("batch", "length")),
    ValueInfo("mask", element="int64", shape=("batch", "length")),
    ValueInfo("scales", shape=(3,), optional=True),
]


def convert(value, element="float32", **more):
    return convert_inputs({"x": value}, [ValueInfo("x", element=element, **more)])["x"]


class Foreign:
    """A tensor of another library, which speaks only DLPack."""

    def __init__(self, data, device=1, code=None):
        self.data, self.device, self.code = data, device, code

    def __dlpack_device__(self):
        return self.device, 0

    def __dlpack__(self, **options):
        capsule = self.data.__dlpack__()
        if self.code is not None:
            pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
            address = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
            ctypes.c_uint8.from_address(address + 20).value = self.code
        return capsule


def test_clean_arrays_are_not_copied():
    frozen = np.frombuffer(CLEAN.tobytes(), np.float32)
    words = np.array(["é", ""], object)
    assert convert(CLEAN) is CLEAN
    assert convert(frozen) is frozen
    assert convert(words, "string") is words
    assert np.shares_memory(convert(Foreign(CLEAN)), CLEAN)


@pytest.mark.parametrize(
    "value",
    [
        np.asfortranarray(CLEAN),
        np.repeat(CLEAN, 2, axis=1)[:, ::2],
        CLEAN.astype(">f4"),
        np.frombuffer(b"\0" + CLEAN.tobytes(), np.float32, offset=1).reshape(2, 3),
        CLEAN.view(np.recarray),
        Foreign(np.asfortranarray(CLEAN)),
        CLEAN.tolist(),
        list(CLEAN),
        (range(3), [3.0, np.float64(4), np.int8(5)]),
        [array.array("f", [0, 1, 2]), [3, 4, 5]],
    ],
)
def test_untidy_values_give_the_clean_array(value):
    result = convert(value, shape=("n", 3))
    assert type(result) is np.ndarray
    assert result.flags.c_contiguous and result.flags.aligned and result.dtype.isnative
    np.testing.assert_array_equal(result, CLEAN, strict=True)


@pytest.mark.parametrize(
    ("value", "element"),
    [
        (0.1, "float32"),
        ([3.4028235e38, float("inf"), float("nan")], "float32"),
        ([0.1, 2], "bfloat16"),
        ([[], []], "int64"),
        ([2**63 + 1, 1], "uint64"),
        ([2**53 + 1, 2.0], "int64"),
        ([0, 1, True], "bool"),
        ([1j, 2], "complex64"),
        (np.arange(60_000).reshape(3, -1).tolist(), "int32"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_python_values_convert_when_no_meaning_is_lost(value, element):
    expected = np.array(value, DTYPES[element])
    result = convert(value, element)
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    assert result.tobytes() == expected.tobytes()


def test_bfloat16_crosses_dlpack():
    expected = CLEAN.astype(ml_dtypes.bfloat16)
    result = convert(Foreign(expected.view(np.uint16), code=4), "bfloat16")
    np.testing.assert_array_equal(result, expected, strict=True)


def endless(*first):
    items = list(first)
    items += [items, items]
    return items


@pytest.mark.parametrize(
    ("value", "element", "words"),
    [
        (np.zeros(2), "float32", "wants float32, got float64; convert it"),
        ([np.zeros(2)], "float32", "got float64"),
        (np.zeros(2, np.int32), "int64", "got int32"),
        (np.array([1], object), "int64", "got object"),
        (np.zeros(2), "string", "got float64"),
        ([1.9, 2.9], "int64", "1.9, which is not a whole number"),
        ([float("nan")], "int64", "nan"),
        ([300], "uint8", "300, which is out of its range"),
        (np.int64(-1), "uint8", "-1"),
        ([2], "bool", "out of its range"),
        (1e300, "float32", "1e+300, which is out of its range"),
        ([10**5000], "float64", "out of its range"),
        ([10**5000], "int64", "out of its range"),
        (float("inf"), "float8_e4m3fn", "out of its range"),
        ("3", "int64", "the str '3'"),
        ([1.0, None], "float32", "None"),
        ([1j], "float32", "complex"),
        ([np.datetime64(1, "ns")], "int64", "datetime64"),
        ([[1, 2], [3]], "int64", "ragged"),
        ([1, [2]], "int64", "ragged"),
        (endless(), "int64", "nested"),
        (endless(1), "int64", "nested"),
        (np.ma.array(CLEAN), "float32", "masked"),
        ([1.0, np.ma.masked], "float32", "masked"),
        ({"a": 1}, "float32", "a dict"),
        (Foreign(CLEAN, device=2), "float32", "not in the CPU's memory"),
        (Foreign(CLEAN, code=99), "float32", "cannot be read"),
        (["a", None], "string", "None"),
        (np.array(["a", None], np.dtypes.StringDType(na_object=None)), "string", "None"),
        (["a", 1], "string", "the int 1"),
        (["\ud800"], "string", "not valid UTF-8"),
        ([b"\xff"], "string", "not valid UTF-8"),
        (None, "float32", "is None"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_values_that_would_lose_meaning_are_refused(value, element, words):
    with pytest.raises(InvalidInputError, match="input 'x'") as caught:
        convert(value, element)
    assert words in str(caught.value)


class Word(str, enum.Enum):  # noqa: UP042 (it prints as "Word.ACCENT")
    ACCENT = "é"


@pytest.mark.parametrize(
    "value",
    [
        [["é", ""]],
        [[Word.ACCENT, np.str_("")]],
        np.array([["é", ""]]),
        np.array([["é", ""]], ">U1"),
        np.array([["é".encode(), b""]]),
        np.array([["é".encode(), ""]], object),
        np.array([["é", ""]], np.dtypes.StringDType()),
    ],
)
def test_every_kind_of_string_becomes_exact_str(value):
    result = convert(value, "string", shape=(1, 2))
    assert result.dtype == object and result.tolist() == [["é", ""]]
    assert {type(text) for text in result.flat} == {str}


def test_sequence_values_and_maps_are_converted_throughout():
    mapping = ValueInfo("", "map", "string", item=ValueInfo("", shape=()))
    ((keys, values),) = convert(({"a": 1, "b": 0.5},), kind="sequence", item=mapping)
    assert keys.tolist() == ["a", "b"]
    np.testing.assert_array_equal(values, np.float32([1, 0.5]), strict=True)
    for bad in (CLEAN, [[1.0]], [{1: 1.0}], [{"a": [1.0]}]):
        with pytest.raises(InvalidInputError, match="wants sequence"):
            convert(bad, kind="sequence", item=mapping)


def test_optional_inputs_are_left_out():
    given = {"input_ids": [[1]], "mask": [[1]]}
    assert list(convert_inputs(given, TEXT)) == list(given)
    assert list(convert_inputs(given | {"scales": None}, TEXT)) == list(given)


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"inputs_id": [[1]], "mask": [[1]]}, "did you mean 'input_ids'"),
        ({0: [[1]]}, "no input 0"),
        ({"mask": [[1]]}, "'input_ids' is missing"),
        ({"input_ids": [1], "mask": [[1]]}, "rank 1 and not 2"),
        ({"input_ids": [[1]], "mask": [[1]], "scales": [1]}, "axis 0 is 1 and not 3"),
    ],
)
def test_a_request_that_does_not_fit_is_shown_the_signature(inputs, words):
    with pytest.raises(InvalidInputError, match=words) as caught:
        convert_inputs(inputs, TEXT)
    assert "mask: int64[batch, length], scales?: float32[3]" in str(caught.value)


def test_inputs_must_be_a_mapping():
    with pytest.raises(TypeError, match="mapping"):
        convert_inputs(CLEAN, TEXT)


def test_inputs_that_disagree_on_a_dimension_are_both_named():
    check_dimensions({"input_ids": CLEAN, "mask": CLEAN}, TEXT)
    arrays = convert_inputs({"input_ids": [[1, 2]], "mask": [[1]]}, TEXT)
    with pytest.raises(
        InvalidInputError, match=r"'length' is 2 in input 'input_ids' and 1 .*'mask'"
    ):
        check_dimensions(arrays, TEXT)


def test_output_names_are_checked():
    assert check_outputs(iter(["mask", "scales", "mask"]), TEXT) == ("mask", "scales")
    for names in ("mask", 3, [["mask"]]):
        with pytest.raises(TypeError, match="list of names"):
            check_outputs(names, TEXT)
    with pytest.raises(InvalidInputError, match="did you mean 'mask'"):
        check_outputs(["MASKS"], TEXT)
    with pytest.raises(InvalidInputError, match="empty"):
        check_outputs([], TEXT)


OUTPUTS = [ValueInfo("a", shape=("n", 3)), ValueInfo("b"), ValueInfo("s", element="string")]


def test_into_keeps_the_callers_arrays():
    first, second = np.zeros((2, 1, 3), np.float32)
    checked = check_into({"a": first, "b": second}, OUTPUTS)
    assert checked["a"] is first and checked["b"] is second
    with pytest.raises(TypeError, match="into must map"):
        check_into([first], OUTPUTS)


@pytest.mark.parametrize(
    ("into", "words"),
    [
        ({"c": CLEAN}, "no output 'c'"),
        ({"s": np.array(["a"], object)}, "numeric tensors only"),
        ({"b": [1.0]}, "a list"),
        ({"b": CLEAN.astype(">f4")}, ">f4"),
        ({"b": np.frombuffer(b"1234", np.float32)}, "read-only"),
        ({"b": CLEAN.T}, "C-contiguous"),
        ({"a": CLEAN[0]}, "rank 1"),
        ({"a": CLEAN.reshape(3, 2)}, "axis 1"),
        ({"a": CLEAN, "b": CLEAN[1]}, "overlap"),
    ],
)
def test_into_refuses_an_array_that_cannot_take_the_output(into, words):
    with pytest.raises(InvalidInputError, match=words):
        check_into(into, OUTPUTS)
