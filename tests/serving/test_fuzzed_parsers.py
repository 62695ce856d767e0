"""A damaged request or TOML file is refused with a cause, or read as Python's parsers read it."""

import json
import struct
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opstage import Outputs, _core
from opstage.errors import InvalidInputError, LoadError
from opstage.serving import protocol, tensors
from opstage.serving.config import read_config
from tests.seeded import seeded
from tests.serving.servers import read_inputs, tensor

pytestmark = pytest.mark.trio_only


def with_bytes(data, shape, datatype):
    given = {"name": "x", "shape": shape, "datatype": datatype}
    head = {"inputs": [given | {"parameters": {"binary_data_size": len(data)}}]}
    return json.dumps(head).encode(), data


REQUESTS = [
    *(
        (json.dumps({"id": "1", "inputs": [tensor(data, datatype=datatype)]}).encode(), b"")
        for data, datatype in [
            ([[1.5, -2e10], [np.nan, -np.inf]], "FP32"),
            ([0.5, 65000], "FP16"),
            ([[[1], [2]], [[3], [4]]], "BF16"),
            ([[-(2**63)], [7]], "INT64"),
            ([0, 255], "UINT8"),
            ([True, False], "BOOL"),
            ([['a,"]', "NaN"], ["\\", "é"]], "BYTES"),
        ]
    ),
    with_bytes(struct.pack("<2f", 1, 2), [2], "FP32"),
    with_bytes(b"\1\0", [1, 2], "BOOL"),
    with_bytes(b"\2\0\0\0ab\0\0\0\0", [2], "BYTES"),
]
CONFIGS = [
    b'ops = ["a.so", { path = "b.so", deps = ["c.so"], keep_loaded = true }]\ntimeout = 1.5',
    b"max_queue = 8\nmemory_limit = 1000\nisolate = true\nstatic_shapes = { x = [1, 3] }",
    b'warmup = [{ x = [[1]] }]\n[batching]\npad = "n"\npad_values = { x = 1 }\nshared = ["s"]',
    b'[session]\noptimization = "none"\nconfig.a.b = 1\nproviders = ["P", ["Q", { k = "v" }]]',
]
WORDS = [
    *(bytes([byte]) for byte in b'[]{},:="\\.-01e \n\0\xff'),
    *rb"[] {} null true NaN -Infinity nan inf 1e999 \ud800 \u0000 1979-05-27".split(),
    b"9" * 30,
]


@st.composite
def damaged(draw, text):
    for _ in range(draw(st.integers(0, 3))):
        at = draw(st.sampled_from(range(len(text), -1, -1)))
        text = (
            text[:at] + draw(st.sampled_from([b"", *WORDS])) + text[at + draw(st.integers(0, 4)) :]
        )
    return text


def check_request(head, tail):
    if plain := _core.read_plain(head + tail):
        request, arrays = protocol.read_request(head + tail, None)
        np.testing.assert_equal(plain, (request.id, arrays))
        (outputs := Outputs(plain[1])).version = 1
        answer = protocol.write_response('"', request, outputs)
        assert json.loads(_core.write_plain('"', 1, request.id, outputs)) == json.loads(answer.body)
    try:
        arrays = read_inputs(head + tail, len(head))
    except InvalidInputError as error:
        assert str(error).encode()
        return
    for sent in json.loads(head.decode("utf-8-sig", "replace"), parse_constant=str)["inputs"]:
        array = arrays[sent["name"]]
        assert list(array.shape) == list(map(int, map(Decimal, sent["shape"])))
        assert array.dtype == tensors.DATATYPES[sent["datatype"]]
        if "data" in sent:
            expected = np.array(sent["data"], object).ravel()
            if sent["datatype"].startswith(("FP", "BF")):
                expected, array = (
                    expected.astype(float).astype(array.dtype).astype(float),
                    array.astype(float),
                )
            np.testing.assert_equal(array.ravel().tolist(), expected.tolist())
        elif sent["datatype"] != "BYTES":
            assert array.tobytes() in tail
        else:
            texts = map(str.encode, array.flat)
            assert b"".join(struct.pack("<I", len(text)) + text for text in texts) in tail


def check_config(path, text):
    path.write_bytes(text)
    try:
        options = read_config(path).options
    except LoadError as error:
        assert path.name in str(error)
    else:
        assert options.max_queue >= 1 and options.trust is False


def test_the_core_takes_plain_requests_for_numbers_by_itself():
    assert [bool(_core.read_plain(head)) for head, _ in REQUESTS] == [True] * 6 + [False] * 4


@seeded(300)
@given(st.data(), st.sampled_from(REQUESTS))
def test_a_damaged_request(data, whole):
    head, tail = whole
    check_request(data.draw(damaged(head)), tail and data.draw(damaged(tail)))


@seeded(300)
@given(text=st.sampled_from(CONFIGS).flatmap(damaged))
def test_a_damaged_toml_file(tmp_path_factory, text):
    check_config(tmp_path_factory.getbasetemp() / "damaged.toml", text)
