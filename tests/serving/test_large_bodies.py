"""Large bodies share a bounded amount of memory, and are worked on away from the event loop."""

import gzip
import json
import re
import resource
import socket
import threading
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

import anyio
import numpy as np
import pytest

import opstage
from opstage import _core
from opstage.serving import transport
from tests.serving.servers import client_of, command, request, served, wait_for
from tests.support import NEG, model_of, until

INFER = "/v2/models/m/infer"
MIB = 1 << 20


def padded(size):
    return json.dumps(request()).encode().ljust(size)


@asynccontextmanager
async def bounded():
    async with opstage.open_runtime() as runtime:
        await runtime.load(NEG, name="m")
        app = opstage.asgi_app(runtime, max_body_memory=4 * MIB)
        async with client_of(app) as client:
            yield app.budget, client


async def test_a_full_budget_refuses_large_requests_and_still_serves_smaller_ones():
    async def unfinished():
        yield padded(3 * MIB)
        await finish.wait()

    async def hold():
        assert (await client.post(INFER, content=unfinished())).status_code == 200

    finish = anyio.Event()
    inflating = {"content": gzip.compress(padded(2 * MIB)), "headers": {"content-encoding": "gzip"}}
    large = [{"content": padded(2 * MIB)}, inflating, {"json": request([1] * 200_000)}]
    async with bounded() as (budget, client):
        async with anyio.create_task_group() as group:
            group.start_soon(hold)
            await until(lambda: budget.used)
            for given in large:
                response = await client.post(INFER, **given)
                assert response.status_code == 503 and response.headers["retry-after"]
                assert "max_body_memory" in response.json()["error"]
            for size in 0, MIB // 2:
                assert (await client.post(INFER, content=padded(size))).status_code == 200
            finish.set()
        for given in *large, {"content": padded(6 * MIB)}:
            assert (await client.post(INFER, **given)).status_code == 200
        assert budget.used == 0


async def test_a_large_body_that_stalls_is_a_408_under_any_server(monkeypatch):
    async def stalled():
        yield padded(MIB)
        await anyio.sleep_forever()

    monkeypatch.setattr(transport, "SEND_TIMEOUT", 0.05)
    async with bounded() as (budget, client):
        assert (await client.post(INFER, content=stalled())).status_code == 408
        assert budget.used == 0


@pytest.mark.parametrize("kind", ["float", "string"])
async def test_large_json_is_read_and_written_on_other_threads(monkeypatch, kind):
    def noting(function):
        return lambda *args: threads.setdefault(threading.get_ident(), 1) and function(*args)

    threads = {}
    for name in "outline_request", "read_json", "write_tensor":
        monkeypatch.setattr(_core, name, noting(getattr(_core, name)))
    values = np.arange(100_000).astype(float if kind == "float" else str).tolist()
    body = request(values, datatype="FP32" if kind == "float" else "BYTES")
    async with served(
        {"m": model_of(f"g ({kind}[n] x) => ({kind}[n] y) {{ y = Identity(x) }}")}
    ) as c:
        assert (await c.post(INFER, json=body)).json()["outputs"][0]["data"] == values
    assert threads and threading.get_ident() not in threads


@pytest.mark.trio_only
@pytest.mark.unsanitized
def test_a_thousand_slow_or_oversized_clients_leave_it_answering_under_a_memory_cap(tmp_path):
    def memory(key):
        return (
            int(re.search(rf"{key}:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])
            << 10
        )

    def answers():
        return client.post(INFER, json=request()).json()["outputs"][0]["data"] == [-1, -2]

    head = b"POST %b HTTP/1.1\r\nHost: x\r\n" % INFER.encode()
    starts = [
        head + b"Content-Length: %d\r\n\r\n" % (64 * MIB) + bytes(2 * MIB),
        head + b"Content-Length: %d\r\n\r\n" % (999 * MIB) + bytes(MIB),
        head + b"Transfer-Encoding: chunked\r\n\r\nffffff\r\n" + bytes(2 * MIB),
        head + b"Cookie: " + b"a" * 10_000,
    ]
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    (tmp_path / "m.onnx").write_bytes(NEG)
    with command(tmp_path, "--max-body-memory", str(64 * MIB)) as (process, client):
        assert answers()
        before = memory("VmRSS")
        resource.prlimit(process.pid, resource.RLIMIT_AS, (memory("VmSize") + 400 * MIB,) * 2)
        with ExitStack() as stack:
            for start in starts * 250:
                address = client.base_url.host, client.base_url.port
                stack.enter_context(socket.create_connection(address, 30)).sendall(start)
            assert answers() and memory("VmRSS") < before + 150 * MIB
        wait_for(lambda: memory("VmRSS") < before + 30 * MIB)
        assert answers() and 'status="500"' not in client.get("/metrics").text
