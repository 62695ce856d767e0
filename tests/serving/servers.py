"""Real servers on loopback, and requests for them."""

import re
import socket
import subprocess
import sys
import time
from contextlib import asynccontextmanager, contextmanager
from types import SimpleNamespace

import anyio.from_thread
import httpx
import numpy as np
import tritonclient.http as triton
import uvicorn
from tritonclient.utils import np_to_triton_dtype

import opstage
from opstage.serving.protocol import read_request
from tests.support import model_of

SUM = model_of("""g (float[1] x, float[1] before) => (float[1] y, float[1] after) {
    y = Add(x, before)  after = Identity(y) }""")


def tensor(data=(1, 2), shape=None, datatype="FP32", name="x"):
    shape = list(np.shape(data)) if shape is None else shape
    return {"name": name, "shape": shape, "datatype": datatype, "data": data}


def request(*args, **kwargs):
    return {"inputs": [tensor(*args, **kwargs)]}


def read_inputs(body, json_size=None):
    return read_request(body, json_size)[1]


def triton_input(array, binary=True, name="x"):
    given = triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    return given.set_data_from_numpy(array, binary)


def client_of(app):
    """A client that calls an ASGI app on the test's own event loop."""
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")


@asynccontextmanager
async def served(models, **options):
    async with opstage.open_runtime() as runtime:
        for name, model in models.items():
            await runtime.load(model, name=name)
        async with client_of(opstage.asgi_app(runtime, **options)) as client:
            yield client


def wait_for(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.01)
    return result


@contextmanager
def uvicorn_thread(**options):
    """uvicorn and a runtime on another thread. `call` runs an async function there."""
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        anyio.from_thread.start_blocking_portal(backend_options={"use_uvloop": True}) as portal,
        portal.wrap_async_context_manager(opstage.open_runtime(threads=1)) as runtime,
    ):
        config = uvicorn.Config(opstage.asgi_app(runtime, **options), log_config=None, ws="none")
        server, address = uvicorn.Server(config), listener.getsockname()
        serving = portal.start_task_soon(server.serve, [listener])
        try:
            yield SimpleNamespace(
                address=address,
                host="{}:{}".format(*address),
                call=portal.call,
                load=lambda *args, **kwargs: portal.call(lambda: runtime.load(*args, **kwargs)),
            )
        finally:
            server.should_exit = True
            serving.result()


def serve_command(folder, *flags):
    main = "from opstage.cli import main; main()"
    return [sys.executable, "-c", main, "serve", str(folder), "--port", "0", *flags]


@contextmanager
def started(folder, *flags):
    """`opstage serve` in a process of its own."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(serve_command(folder, *flags), **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def command(folder, *flags):
    """The process once it is ready, and a client of it."""
    with started(folder, *flags) as process:
        found = re.search(r"http://\S+", process.stdout.readline())
        assert found, process.stderr.read()
        with httpx.Client(base_url=found[0], trust_env=False, timeout=30) as client:
            yield process, client
