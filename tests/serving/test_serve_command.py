import re
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import numpy as np
import pytest
import tritonclient.http as triton

from tests.serving.servers import command, request, serve_command, started, triton_input, wait_for
from tests.support import NEG, build, model_of

pytestmark = pytest.mark.trio_only

HOLD = """
#include <unistd.h>
#include <string>
struct Hold {
  std::string path;
  explicit Hold(const opstage::Attributes& attrs) : path(attrs.get<std::string>("path", "")) {}
  void execute(opstage::Context& ctx) {
    while (access(path.c_str(), F_OK) != 0 && !ctx.cancelled()) usleep(1000);
    ctx.output<float>(0, ctx.input<float>(0).shape())[0] = 7;
  }
};
OPSTAGE_OP(Hold, "demo", "Hold", "float32 -> float32");
"""


def write_held_model(folder, options=""):
    """Its runs last until the folder has a file named `go`."""
    graph = f'g (float[1] x) => (float[1] y) {{ y = demo.Hold<path = "{folder}/go">(x) }}'
    (folder / "m.onnx").write_bytes(model_of(graph))
    (folder / "m.toml").write_text(f'ops = ["{build(HOLD)}"]\n{options}')


@pytest.fixture
def port():
    """A server may listen on it, and the system gives it to nobody else meanwhile."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def refuses_connections(url):
    try:
        socket.create_connection((url.host, url.port)).close()
    except ConnectionError:
        return True


def test_it_serves_and_watches_a_folder_on_loopback(tmp_path):
    (tmp_path / "neg.onnx").write_bytes(NEG)
    (tmp_path / "bad.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    with command(tmp_path, "--watch") as (process, client):
        assert client.base_url.host == "127.0.0.1"
        response = client.post("/v2/models/neg/infer", json=request())
        assert response.json()["outputs"][0]["data"] == [-1, -2]
        assert client.post("/v2/repository/models/neg/unload").status_code == 403
        (tmp_path / "bad.onnx").write_bytes(NEG)
        wait_for(lambda: client.get("/v2/models/bad/ready").status_code == 200)
        process.send_signal(signal.SIGINT)
        log = process.communicate(timeout=20)[1]
    assert process.returncode == 0 and "Traceback" not in log
    assert "model 'bad' did not load" in log and "LFS" in log


def test_answers_of_every_size_arrive_whole_and_in_order(tmp_path):
    (tmp_path / "m.onnx").write_bytes(NEG)
    with command(tmp_path) as (_, client):
        url = client.base_url
        with triton.InferenceServerClient(f"{url.host}:{url.port}") as speaker:
            for size in 0, 1, 5000, 3 << 18:
                x = np.arange(size, dtype=np.float32)
                assert (speaker.infer("m", [triton_input(x)]).as_numpy("y") == -x).all()
        assert client.head("/v2").status_code == 200
        with socket.create_connection((url.host, url.port), 30) as raw:
            head = b"POST /v2/repository/index HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n"
            raw.sendall(head + b"Expect: 100-continue\r\n\r\n")
            assert raw.recv(100).startswith(b"HTTP/1.1 100")
            raw.sendall(b"{}HEAD /absent HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n")
            assert re.findall(rb"HTTP/1.1 (\d+)", raw.makefile("rb").read()) == [b"200", b"404"]


@pytest.mark.parametrize("workers", ["1", "2"])
@pytest.mark.parametrize("ending", ["loads", "is stopped"])
def test_it_is_live_but_not_ready_while_models_load(tmp_path, port, workers, ending):
    def status(path):
        with suppress(httpx.ConnectError):
            return client.get(path).status_code

    write_held_model(tmp_path, "warmup = { x = [0] }")
    flags = "--port", str(port), "--workers", workers
    with (
        ThreadPoolExecutor() as pool,
        started(tmp_path, *flags) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=30) as client,
    ):
        wait_for(lambda: status("/v2/health/live") == 200)
        assert status("/v2/health/ready") == status("/v2/models/m/ready") == 503
        assert client.post("/v2/repository/index").json()[0]["state"] == "LOADING"
        if ending == "is stopped":
            process.terminate()
            assert process.wait(20) == 0
            return
        early = pool.submit(client.post, "/v2/models/m/infer", json=request([0]))
        (tmp_path / "go").touch()
        assert early.result().json()["outputs"][0]["data"] == [7]
        assert status("/v2/health/ready") == 200


@pytest.mark.parametrize("workers", ["1", "2"])
@pytest.mark.parametrize("ending", ["finishes", "passes the timeout", "second signal"])
def test_sigterm_drains(tmp_path, ending, workers):
    write_held_model(tmp_path)
    timeout = "0" if ending == "passes the timeout" else "60"
    serving = command(tmp_path, "--drain-timeout", timeout, "--workers", workers)
    with ThreadPoolExecutor() as pool, serving as (process, client):
        held = pool.submit(client.post, "/v2/models/m/infer", json=request([0]))
        wait_for(lambda: 'opstage_running{model="m"} 1' in client.get("/metrics").text)
        process.terminate()
        wait_for(lambda: refuses_connections(client.base_url))
        if ending == "finishes":
            (tmp_path / "go").touch()
            assert held.result().json()["outputs"][0]["data"] == [7]
        else:
            if ending == "second signal":
                process.terminate()
            assert held.result().status_code == 503
        log = process.communicate(timeout=20)[1]
    assert process.returncode == 0 and "Traceback" not in log, log


def test_processes_share_a_port_only_if_all_ask_to(tmp_path):
    def answered_by():
        """Each is a new connection. A process is known by its one model."""
        index = client.post("/v2/repository/index", headers={"connection": "close"})
        return index.json()[0]["name"]

    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / f"{name}.onnx").write_bytes(NEG)
    with command(tmp_path / "a", "--reuse-port") as (first, client):
        port = "--port", str(client.base_url.port)
        alone = subprocess.run(serve_command(tmp_path / "b", *port), capture_output=True, text=True)
        assert "already in use" in alone.stderr
        with command(tmp_path / "b", "--reuse-port", *port):
            assert {answered_by() for _ in range(60)} == {"a", "b"}
            first.terminate()
            assert first.wait(20) == 0
            assert {answered_by() for _ in range(10)} == {"b"}


def test_it_does_not_start_when_it_cannot_serve(tmp_path):
    def complaint(folder, *flags):
        done = subprocess.run(serve_command(folder, *flags), capture_output=True, text=True)
        assert done.returncode == 1 and "Traceback" not in done.stderr
        return done.stderr

    assert "No such file" in complaint(tmp_path / "absent")
    assert "has no NAME.onnx" in complaint(tmp_path)
    (tmp_path / "good.onnx").write_bytes(NEG)
    (tmp_path / "bad.onnx").touch()
    assert "could not load 'bad'" in complaint(tmp_path, "--strict")
    assert "could not load 'bad'" in complaint(tmp_path, "--strict", "--workers", "2")
    assert "only one of the processes" in complaint(tmp_path, "--reuse-port", "--allow-load")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in complaint(tmp_path, "--port", str(taken.getsockname()[1]))
