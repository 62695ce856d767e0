"""The protocol, as NVIDIA's own client speaks it to a real server."""

import json
import socket
import time

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

import opstage
from opstage.serving.tensors import DATATYPES
from tests.serving.servers import request, triton_input, uvicorn_thread, wait_for
from tests.support import NEG, Gate, X, model_of

pytestmark = pytest.mark.trio_only

ONNX_NAMES = {"FP16": "float16", "FP32": "float", "FP64": "double", "BF16": "bfloat16"}
PAIR = model_of("g (float[n] x, int64[m] i) => (float[n] y, int64[m] j) { y = Neg(x) j = Neg(i) }")


@pytest.fixture(scope="module")
def server():
    with uvicorn_thread(max_body_size=1 << 20, allow_load=True) as server:
        server.load(NEG, name="neg")
        server.load(PAIR, name="pair")
        for datatype in DATATYPES:
            kind = (ONNX_NAMES | {"BYTES": "string"}).get(datatype, datatype.lower())
            graph = f"g ({kind}[a, b] x) => ({kind}[a, b] y) {{ y = Identity(x) }}"
            server.load(model_of(graph), name=datatype)
        yield server


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.host) as client:
        yield client


def extremes(dtype):
    if dtype.kind == "O":
        return np.array([["", "é✓\0"], ['"NaN", [null]\\', "Infinity"]], object)
    if dtype.kind == "b":
        return np.array([[True, False], [False, True]])
    if dtype.kind in "iu":
        return np.array([[np.iinfo(dtype).min, 0], [1, np.iinfo(dtype).max]], dtype)
    return np.array([[np.nan, np.inf, -np.inf], [-0.0, 0.1, 65000]]).astype(dtype)


@pytest.mark.parametrize("datatype", DATATYPES)
def test_every_datatype_comes_back_exactly_in_json_and_binary(client, datatype):
    full = extremes(DATATYPES[datatype])
    forms = [True] if datatype == "BF16" else [True, False]  # The client has no JSON for BF16.
    for array in full, full[:0]:
        for sent, asked in ((a, b) for a in forms for b in forms):
            wanted = [triton.InferRequestedOutput("y", binary_data=asked)]
            result = client.infer(datatype, [triton_input(array, sent)], outputs=wanted)
            got = result.as_numpy("y")
            assert ("data" in result.get_output("y")) != asked
            assert (got.shape, got.dtype) == (array.shape, array.dtype)
            if datatype == "BYTES":
                assert [t.decode() if asked else t for t in got.flat] == list(array.flat)
            else:
                assert got.tobytes() == array.tobytes()


def test_health_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("neg") and client.is_model_ready("neg", "1")
    assert not client.is_model_ready("absent") and not client.is_model_ready("neg", "2")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert client.get_model_metadata("neg", "1") == {
        "name": "neg",
        "versions": ["1"],
        "platform": "onnx_onnxv1",
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [-1]}],
        "outputs": [{"name": "y", "datatype": "FP32", "shape": [-1]}],
    }


def test_the_configuration_has_a_batch_axis_only_with_batching(server, client):
    assert client.get_model_config("BYTES", "1") == {
        "name": "BYTES",
        "platform": "onnx_onnxv1",
        "max_batch_size": 0,
        "input": [{"name": "x", "data_type": "TYPE_STRING", "dims": [-1, -1], "optional": False}],
        "output": [{"name": "y", "data_type": "TYPE_STRING", "dims": [-1, -1]}],
    }
    rows = model_of("g (float[n, 4] x) => (float[n, 4] y) { y = Neg(x) }")
    server.load(rows, name="rows", batching=opstage.Batching(max_size=8))
    config = client.get_model_config("rows")
    assert (config["max_batch_size"], config["input"][0]["dims"]) == (8, [4])
    assert "dynamic_batching" in config


def test_statistics_count_requests_rows_and_time(server, client):
    server.load(NEG, name="counted", batching=opstage.Batching())
    start = time.time()
    for _ in range(3):
        client.infer("counted", [triton_input(X)])
    with pytest.raises(InferenceServerException):
        client.infer("counted", [triton_input(X, name="z")])
    (stats,) = client.get_inference_statistics("counted", "1")["model_stats"]
    assert stats in client.get_inference_statistics()["model_stats"]
    assert (stats["version"], stats["inference_count"], stats["execution_count"]) == ("1", 12, 3)
    assert start - 1 < stats["last_inference"] / 1000 < time.time() + 1
    spent = stats["inference_stats"]
    assert [spent[key]["count"] for key in ("success", "fail", "queue")] == [3, 1, 3]
    assert spent["success"]["ns"] >= spent["compute_infer"]["ns"] > 0
    assert [batch["batch_size"] for batch in stats["batch_stats"]] == [4]


def test_priority_1_is_the_highest_and_0_is_the_models_own(server, client):
    model = server.load(NEG, name="ranked", priority="low")
    for level, times in (1, 1), (2, 2), (3, 1), (99, 1), (0, 1):
        for _ in range(times):
            client.infer("ranked", [triton_input(X)], priority=level)
    waits = server.call(model.stats).queue_latency_by_priority
    assert {name: wait.count for name, wait in waits.items()} == {"high": 1, "normal": 2, "low": 3}


def test_a_timeout_is_in_microseconds(server, client):
    gate = Gate()
    inputs = [
        triton_input(X, name=server.load(gate.model, name="slow", ops=[gate.op]).inputs[0].name)
    ]
    try:
        with pytest.raises(InferenceServerException, match=r"\[504\].*timeout of 0.05 s"):
            client.infer("slow", inputs, timeout=50_000)
    finally:
        gate.open()
    for timeout in 0, 2**64 - 1:
        assert client.infer("slow", inputs, timeout=timeout).get_response()["model_name"] == "slow"


def test_outputs_come_as_requested_with_the_request_id(client):
    inputs = [triton_input(X), triton_input(np.arange(3), False, "i")]
    wanted = [triton.InferRequestedOutput("j"), triton.InferRequestedOutput("y", False)]
    result = client.infer("pair", inputs, outputs=wanted, request_id='a "β"')
    assert result.get_response()["id"] == 'a "β"'
    assert [output["name"] for output in result.get_response()["outputs"]] == ["j", "y"]
    assert result.as_numpy("j").tolist() == [0, -1, -2]
    assert result.get_output("y")["data"] == (-X).tolist()
    assert client.infer("pair", inputs, outputs=wanted[:1]).as_numpy("y") is None


def test_binary_data_output_makes_every_output_binary(client):
    result = client.infer("pair", [triton_input(X, False), triton_input(np.arange(3), False, "i")])
    sizes = [output["parameters"] for output in result.get_response()["outputs"]]
    assert sizes == [{"binary_data_size": 16}, {"binary_data_size": 24}]
    assert result.as_numpy("j").tolist() == [0, -1, -2]


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compressed_bodies_are_read_and_bounded(client, algorithm):
    both = {f"{side}_compression_algorithm": algorithm for side in ("request", "response")}
    assert (client.infer("neg", [triton_input(X)], **both).as_numpy("y") == -X).all()
    with pytest.raises(InferenceServerException, match=r"\[413\].*once inflated"):
        client.infer("neg", [triton_input(np.zeros(1 << 20, np.float32))], **both)


def test_a_body_past_the_limit_gets_its_answer_while_still_being_sent(client):
    with pytest.raises(InferenceServerException, match=r"\[413\].*1048576 bytes"):
        client.infer("neg", [triton_input(np.zeros(1 << 22, np.float32))])


def test_a_version_in_the_path_must_be_the_one_that_serves(server, client):
    model = server.load(NEG, name="swapped")
    server.call(model.swap, NEG)
    assert client.infer("swapped", [triton_input(X)], "2").get_response()["model_version"] == "2"
    with pytest.raises(InferenceServerException, match=r"\[404\].*version 2, not '1'"):
        client.infer("swapped", [triton_input(X)], "1")


@pytest.mark.parametrize(
    "name", ["org/model", 'a "b"\\ é?#%2F', "line\nbreak", "x/versions/3", "y/config", "stats"]
)
def test_any_name_can_be_served(server, client, name):
    server.load(NEG, name=name)
    assert client.is_model_ready(name) and client.get_model_metadata(name)["name"] == name
    assert client.infer(name, [triton_input(X)], "1").get_response()["model_name"] == name
    assert name in [entry["name"] for entry in client.get_model_repository_index()]
    client.unload_model(name)
    assert not client.is_model_ready(name)


def test_extensions_that_are_not_offered_are_refused_by_name(client):
    with pytest.raises(InferenceServerException, match=r"\[400\].*classification"):
        top = triton.InferRequestedOutput("y", class_count=2)
        client.infer("neg", [triton_input(X)], outputs=[top])
    with pytest.raises(InferenceServerException, match=r"\[400\].*shared memory"):
        client.infer("neg", [triton_input(X).set_shared_memory("region", 16)])


@pytest.mark.parametrize("extra", [{"config": "{}"}, {"files": {"file:1/model.onnx": NEG}}])
def test_a_load_that_carries_files_or_a_config_is_refused(client, extra):
    with pytest.raises(InferenceServerException, match=r"\[400\].*only from the server's folder"):
        client.load_model("neg", **extra)


def test_closing_the_connection_cancels_the_request(server):
    gate = Gate()
    model = server.load(gate.model, name="gate", ops=[gate.op])
    body = json.dumps(request(name=model.inputs[0].name)).encode()
    head = b"POST /v2/models/gate/infer HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % len(
        body
    )
    try:
        with socket.create_connection(server.address) as first:
            first.sendall(head + body)
            wait_for(lambda: gate.entered)
            with socket.create_connection(server.address) as second:
                second.sendall(head + body)
                wait_for(lambda: server.call(model.stats).queue_depth)
            wait_for(lambda: server.call(model.stats).cancelled)
            gate.open()
            assert first.recv(100).startswith(b"HTTP/1.1 200")
    finally:
        gate.open()
    assert gate.entered == 1
