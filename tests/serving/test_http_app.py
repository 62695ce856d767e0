import gzip
import json
import os
import signal
import subprocess
import sys

import anyio
import numpy as np
import pytest
from fastapi import FastAPI
from prometheus_client.parser import text_string_to_metric_families
from starlette.applications import Starlette

import opstage
from tests.actors.isolation.worker_ops import do, load_do
from tests.serving.servers import client_of, request, served, tensor
from tests.support import NEG, Gate, X, build, model_of, one_op, until

INFER = "/v2/models/m/infer"
MATRIX = model_of("g (float[a, b] x) => (float[a, b] y) { y = Identity(x) }")


def strict(text):
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


def binary(data, shape, datatype="FP32", size=None):
    parameters = {"binary_data_size": len(data) if size is None else size}
    head = {
        "inputs": [{"name": "x", "shape": shape, "datatype": datatype, "parameters": parameters}]
    }
    text = json.dumps(head).encode()
    return {"content": text + data, "headers": {"Inference-Header-Content-Length": str(len(text))}}


BAD = [
    ({"content": b""}, "not valid"),
    ({"content": b'{"inputs": [{"name": "\xff"}]}'}, "not valid"),
    ({"content": b'{"a": NaN, "b": "' + b'\\"' * 100_000}, "not valid"),
    ({"content": b'{"a": ' + b"[" * 100_000}, "not valid"),
    ({"json": {"instances": []}}, "missing required field `inputs`"),
    ({"json": {"inputs": []}}, "input 'x' is missing"),
    ({"json": {"inputs": [tensor([[1]])] * 2}}, "given twice"),
    ({"json": {"inputs": [{"name": "x", "shape": [], "datatype": "FP32"}]}}, "either data or"),
    ({"json": request([[1]], name="X")}, "did you mean 'x'"),
    ({"json": request([[1]]) | {"outputs": [{"name": "z"}]}}, "no output 'z'"),
    ({"json": request([[1]], datatype="float32")}, "use one of BOOL"),
    ({"json": request([[1]], datatype="FP64")}, "wants datatype FP32, got FP64"),
    ({"json": request([1, 2])}, "rank 1 and not 2"),
    ({"json": request([1, 2, 3], [2, 2])}, "3 values, and its shape needs 4"),
    ({"json": request([[1, 2, 3], [4]], [2, 2])}, "neither flat nor nested"),
    ({"json": request([[1, 2, 3], [4, 5, 6]], [3, 2])}, "neither flat nor nested"),
    ({"json": request([[1], [], [2]], [3, 1])}, "neither flat nor nested"),
    ({"json": request([[None]], datatype="INT64")}, "null, which is not a whole number"),
    ({"content": json.dumps(request([[7]])).replace("7", "1e999")}, "out of its range"),
    ({"json": request([[1]]) | {"id": "i" * (1 << 20)}}, "apart from its tensors' data"),
    ({"json": request([[1]], name="x" * 5000)}, "length <= 4096"),
    ({"json": request([[1]]) | {"parameters": {"priority": -1}}}, "parameters.priority"),
    ({"json": request([[1]]) | {"parameters": {"timeout": "soon"}}}, "parameters.timeout"),
    ({"content": json.dumps(request(["\ud800"], datatype="BYTES"))}, "not UTF-8"),
    ({"json": request([["1"]])}, '"1", which is a string'),
    ({"json": request([[{"a": 1}]])}, "an object"),
    ({"json": request([[1e39]])}, "out of its range"),
    ({"json": request([1.5], datatype="INT64")}, "not a whole number"),
    ({"json": request([256], datatype="UINT8")}, "out of its range"),
    ({"json": request([2], datatype="BOOL")}, "out of its range"),
    ({"json": request([1], datatype="BYTES")}, "not a string"),
    ({"json": request([1], [1.5, 1])}, "inputs[0].shape[0]"),
    ({"json": request([1], [-1, 1])}, ">= 0"),
    ({"json": request([1], [1] * 65)}, "<= 64"),
    ({"json": request([1], [2**40, 2**40])}, "its shape needs"),
    ({"json": request([[1]], [2**40, 2**40])}, "its shape needs"),
    ({"json": request([], [2**62, 0])}, "no values"),
    (binary(b"1234", [2**40, 2**40]), "its shape needs"),
    (binary(b"1234", [1, 1], size=8), "4 bytes left"),
    (binary(b"12345", [1, 1], size=4), "1 bytes that no input claims"),
    (binary(b"\2", [1], "BOOL"), "neither 0 nor 1"),
    (binary(b"\xff\xff\xff\xffab", [1], "BYTES"), "end inside string 0"),
    (binary(b"\1\0\0\0\xff", [1], "BYTES"), "not UTF-8"),
    (binary(b"", [2**40], "BYTES"), "the limit"),
    ({"content": b"{}", "headers": {"Inference-Header-Content-Length": "-1"}}, "count of bytes"),
    ({"content": b"{}", "headers": {"Inference-Header-Content-Length": "9"}}, "has 2 bytes"),
    ({"content": b"1234", "headers": {"Inference-Header-Content-Length": "0"}}, "no raw binary"),
    ({"content": b"{}", "headers": {"Content-Encoding": "gzip"}}, "not valid gzip"),
    ({"content": gzip.compress(b"{}")[:-3], "headers": {"Content-Encoding": "gzip"}}, "whole"),
]


async def test_bad_input_is_a_400_with_the_cause():
    async with served({"m": MATRIX}) as client:
        for given, cause in BAD:
            response = await client.post(INFER, **given)
            assert response.status_code == 400, cause
            assert cause in response.json()["error"]
        assert (await client.post(INFER, json=request([[1]]))).status_code == 200


async def test_flat_nested_and_indented_data_give_one_answer():
    rows = [[1, 2.5, True], [4, "NaN", 6]]
    bodies = [
        json.dumps(request([*rows[0], *rows[1]], [2, 3])),
        json.dumps(request(rows)),
        json.dumps(request(rows, [2.0, 3.0])),
        "\ufeff" + json.dumps(request(rows), indent=2).replace("\n", "\r\n"),
        json.dumps(request(rows)).replace('"NaN"', "NaN"),
        json.dumps(request(rows)).replace('"NaN"', "null"),
        json.dumps(request(rows)).replace('"data"', r'"d\u0061ta"'),
    ]
    expected = {"name": "y", "datatype": "FP32", "shape": [2, 3], "data": [1, 2.5, 1, 4, "NaN", 6]}
    async with served({"m": MATRIX}) as client:
        for body in bodies:
            answer = strict((await client.post(INFER, content=body)).text)
            assert answer == {"model_name": "m", "model_version": "1", "outputs": [expected]}


async def test_a_scalar_is_a_list_of_one_or_a_bare_value():
    async with served({"m": model_of("g (float x) => (float y) { y = Neg(x) }")}) as client:
        for data in [3], 3:
            (output,) = (await client.post(INFER, json=request(data, []))).json()["outputs"]
            assert (output["shape"], output["data"]) == ([], [-3])


async def test_an_outputs_own_binary_data_overrides_the_requests():
    body = request() | {"parameters": {"binary_data_output": True}}
    async with served({"m": NEG}) as client:
        response = await client.post(INFER, json=body | {"outputs": [{"name": "y"}]})
        size = int(response.headers["Inference-Header-Content-Length"])
        assert np.frombuffer(response.content[size:], "<f4").tolist() == [-1, -2]
        in_json = [{"name": "y", "parameters": {"binary_data": False}}]
        response = await client.post(INFER, json=body | {"outputs": in_json})
        assert response.json()["outputs"][0]["data"] == [-1, -2]


async def test_a_bare_string_is_a_tensor_of_one():
    async with served({"m": model_of("g (string[n] x) => (string[n] y) { y = Identity(x) }")}) as c:
        response = await c.post(INFER, json=request("word", [1], "BYTES"))
    assert response.json()["outputs"][0]["data"] == ["word"]


async def test_a_classifiers_maps_arrive_as_strings_of_json():
    graph = """g (float[n, 2] x) => (seq(map(int64, float)) y) {
        y = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 7]>(x) }"""
    async with served({"m": model_of(graph)}) as client:
        described = (await client.get("/v2/models/m")).json()["outputs"]
        response = await client.post(INFER, json=request([[0.25, 0.75], ["NaN", 1]]))
    assert described == [{"name": "y", "datatype": "BYTES", "shape": [-1]}]
    rows = list(map(strict, response.json()["outputs"][0]["data"]))
    assert rows == [{"3": 0.25, "7": 0.75}, {"3": "NaN", "7": 1}]


async def test_a_run_that_fails_on_its_input_is_a_400():
    graph = "g (int64[n] x) => (float[n] y) <float[2] w = {1, 2}> { y = Gather(w, x) }"
    async with served({"m": model_of(graph)}) as client:
        response = await client.post(INFER, json=request([999999], datatype="INT64"))
    assert response.status_code == 400 and "999999" in response.json()["error"]


async def test_every_refusal_is_json_with_its_own_status():
    async def chunks():
        for _ in range(1000):
            sent.append(1)
            yield b" " * 100

    sent = []
    async with served({"m": NEG}, max_body_size=1000) as client:
        for status, cause, response in [
            (404, "no model named '<b>'", await client.post("/v2/models/<b>/infer", json={})),
            (404, "no route", await client.get("/")),
            (404, "no route '/v2/models/m/trace'", await client.get("/v2/models/m/trace")),
            (404, "no route", await client.post("/v2/models/m/versions/1/generate")),
            (404, "no route", await client.post("/workers/publish")),
            (404, "no model named 'z'", await client.get("/v2/models/z/config")),
            (405, "takes GET", await client.post("/v2/models/m/config")),
            (405, "takes POST", await client.get(INFER)),
            (403, "--allow-load", await client.post("/v2/repository/models/m/unload")),
            (403, "--allow-load", await client.post("/v2/repository/models/m/load")),
            (413, "1000 bytes", await client.post(INFER, content=b" " * 1001)),
            (413, "1000 bytes", await client.post(INFER, content=chunks())),
            (415, "'br'", await client.post(INFER, headers={"Content-Encoding": "br"})),
        ]:
            assert response.status_code == status and cause in response.json()["error"]
            assert response.headers["content-type"] == "application/json"
    assert len(sent) == 11


async def test_a_full_queue_is_a_503():
    gate = Gate()
    async with opstage.open_runtime(threads=1) as runtime:
        model = await runtime.load(gate.model, name="m", ops=[gate.op], max_queue=1)
        body, responses = request(name=model.inputs[0].name), []

        async def post():
            responses.append(await client.post(INFER, json=body))

        async with (
            client_of(opstage.asgi_app(runtime)) as client,
            anyio.create_task_group() as group,
        ):
            group.start_soon(post)
            await until(lambda: gate.entered)
            for _ in range(3):
                group.start_soon(post)
            await until(lambda: len(responses) == 2)
            gate.open()
    assert [response.status_code for response in responses] == [503, 503, 200, 200]
    assert "max_queue" in responses[0].json()["error"] and responses[0].headers["retry-after"]


async def test_a_disconnect_withdraws_the_request():
    gate, gone = Gate(), anyio.Event()
    async with opstage.open_runtime(threads=1) as runtime, anyio.create_task_group() as group:
        model = await runtime.load(gate.model, name="m", ops=[gate.op])
        name, sent = model.inputs[0].name, []
        messages = [{"type": "http.request", "body": json.dumps(request(name=name)).encode()}]

        async def receive():
            if messages:
                return messages.pop()
            await gone.wait()
            return {"type": "http.disconnect"}

        async def send(message):
            sent.append(message)

        group.start_soon(model.run, {name: X})
        await until(lambda: gate.entered)
        scope = {"type": "http", "method": "POST", "path": INFER, "headers": []}
        group.start_soon(opstage.asgi_app(runtime), scope, receive, send)
        while not (await model.stats()).queue_depth:
            await anyio.lowlevel.checkpoint()
        gone.set()
        await until(lambda: sent)
        gate.open()
    assert (sent[0]["status"], gate.entered) == (499, 1)


async def test_a_deadline_around_the_app_is_not_taken_for_a_disconnect():
    gate = Gate()
    async with opstage.open_runtime() as runtime, client_of(opstage.asgi_app(runtime)) as client:
        model = await runtime.load(gate.model, name="m", ops=[gate.op])
        with pytest.raises(TimeoutError), anyio.fail_after(0.1):
            await client.post(INFER, json=request(name=model.inputs[0].name))
        gate.open()
        assert 'status="499"' not in (await client.get("/metrics")).text


@pytest.mark.trio_only
async def test_a_crash_in_an_isolated_model_is_a_500_and_the_server_stays_ready():
    source = """
    struct Crash {
      void execute(opstage::Context& ctx) {
        auto x = ctx.input<float>(0);
        if (x[0] < 0) __builtin_trap();
        ctx.output<float>(0, x.shape())[0] = 7;
      }
    };
    OPSTAGE_OP(Crash, "demo", "Crash", "float32 -> float32");
    """
    async with opstage.open_runtime() as runtime, client_of(opstage.asgi_app(runtime)) as client:
        model = await runtime.load(one_op("Crash"), name="m", ops=[build(source)], isolate=True)
        name = model.inputs[0].name
        response = await client.post(INFER, json=request([-1], name=name))
        assert response.status_code == 500 and "SIG" in response.json()["error"]
        for path in "/v2/health/ready", "/v2/models/m/ready", "/metrics":
            assert (await client.get(path)).status_code == 200
        response = await client.post(INFER, json=request([1], name=name))
        assert response.json()["outputs"][0]["data"] == [7]


@pytest.mark.parametrize("framework", [Starlette, FastAPI])
async def test_it_is_mounted_before_its_runtime_opens(framework):
    outer, app = framework(), opstage.asgi_app()
    outer.mount("/v2/ml", app)

    async def statuses():
        health = [await client.get(f"/v2/ml/v2/health/{path}") for path in ("live", "ready")]
        return [
            r.status_code for r in (*health, await client.post(f"/v2/ml{INFER}", json=request()))
        ]

    async with client_of(outer) as client:
        assert await statuses() == [200, 503, 503]
        async with opstage.open_runtime() as app.runtime:
            await app.runtime.load(NEG, name="m")
            assert await statuses() == [200, 200, 200]
        assert await statuses() == [200, 503, 503]


async def test_metrics_count_each_model_under_its_exact_name():
    name = 'a"} 1\nfake{b="\\é'
    async with opstage.open_runtime() as runtime, client_of(opstage.asgi_app(runtime)) as client:
        await runtime.load(NEG, name="m")
        await (await runtime.load(NEG, name=name)).run({"x": X})
        for body in request(), request(), request(name="z"):
            await client.post(INFER, json=body)
        text = (await client.get("/metrics")).text
    values = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    assert values["opstage_requests_total", name, "completed"] == 1
    assert values["opstage_requests_total", "m", "completed"] == 2
    assert values["opstage_requests_total", "m", "rejected"] == 1
    assert values["opstage_http_responses_total", "400"] == 1
    assert values["opstage_run_seconds_bucket", "+Inf", "m"] == 2
    assert values["opstage_batch_size_bucket", "1.0", "m"] == 2
    assert values["opstage_queue_depth", "m"] == 0


@pytest.mark.trio_only
@pytest.mark.slow
async def test_metrics_and_probes_answer_while_a_worker_is_stuck():
    async with opstage.open_runtime() as runtime, client_of(opstage.asgi_app(runtime)) as client:
        pid = await do(await load_do(runtime), "pid")
        os.kill(pid, signal.SIGSTOP)
        text = (await client.get("/metrics")).text
        ready = await client.get("/v2/health/ready")
        os.kill(pid, signal.SIGCONT)
    assert ready.status_code == 200
    assert 'opstage_requests_total{model="do",outcome="completed"} 1.0' in text


@pytest.mark.trio_only
def test_a_missing_extra_says_what_to_install():
    script = """if True:
        import sys
        sys.modules["starlette"] = sys.modules["ray"] = None
        import opstage, opstage.cli
        for use in opstage.asgi_app, lambda: __import__("opstage.ray"):
            try:
                use()
            except ImportError as error:
                print(error)
        opstage.cli.main(["serve", "."])"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "'opstage[serve]'" in done.stdout and "'opstage[ray]'" in done.stdout
    assert done.returncode == 1 and done.stderr.endswith("pip install 'opstage[serve]'\n")
    assert done.stderr.count("\n") == 1
