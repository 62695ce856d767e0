import pytest

from opstage.loader.ops.signature import OpSignature

F32, I64, F64 = 1, 7, 11
GENERIC = "T, int64?, T... -> T; T: float32|float64"


@pytest.mark.parametrize(
    ("text", "inputs", "outputs", "expected"),
    [
        ("float32 -> float32", [1], [1], [((F32,), (F32,))]),
        ("-> int64", [], [1], [((), (I64,))]),
        (GENERIC, [1, 1, 1], [1], [((F32, I64, F32), (F32,)), ((F64, I64, F64), (F64,))]),
        (GENERIC, [1, 0, 1, 1], [1], [((F32,) * 3, (F32,)), ((F64,) * 3, (F64,))]),
        ("float32, U? -> float32", [1], [1], [((F32,), (F32,))]),
        ("int64 -> float32?, int64...", [1, 0], [0, 1, 1], [((I64,), (I64, I64))]),
        ("A,B->B;A:int64|int64 ; B: float32;", [1, 1], [1], [((I64, F32), (F32,))]),
    ],
)
def test_overloads_cover_the_slots_that_are_present(text, inputs, outputs, expected):
    assert OpSignature.parse(text).overloads(inputs, outputs) == expected


def test_a_free_variable_ranges_over_every_whole_byte_type():
    overloads = OpSignature.parse("T -> T").overloads([True], [True])
    assert overloads == [((code,), (code,)) for code in (*range(1, 14), *range(16, 21))]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("float32", "one '->'"),
        ("float32 ->", "at least one output"),
        ("float -> float32", "'float' is not a type"),
        ("int4 -> float32", "'int4' is not a type"),
        ("T,, T -> T", "'' is not a type"),
        ("T?... -> T", "one of"),
        ("T..., T -> T", "only the last"),
        ("T -> U", "no input binds"),
        ("T -> T; U: int64", "constrains 'U'"),
        ("T -> T; T: int64; T: bool", "twice"),
        ("T -> T; int64", "not a constraint"),
        ("T -> T; T: int64|", "'' is not a type"),
    ],
)
def test_a_bad_signature_names_its_fault(text, words):
    with pytest.raises(ValueError, match=words):
        OpSignature.parse(text)


@pytest.mark.parametrize(
    ("text", "inputs", "outputs", "words"),
    [
        ("T -> T", [1, 1], [1], "has 2 inputs"),
        ("T -> T", [1], [1, 1], "has 2 outputs"),
        (GENERIC, [1, 1], [1], "lacks input 2"),
        (GENERIC, [1, 1, 1, 0, 1], [1], "lacks input 3"),
        ("T? -> T", [], [1], "no input that binds 'T'"),
        ("A, B, C -> A", [1, 1, 1], [1], "5832 combinations"),
    ],
)
def test_a_node_that_does_not_fit_is_refused(text, inputs, outputs, words):
    with pytest.raises(ValueError, match=words):
        OpSignature.parse(text).overloads(inputs, outputs)
