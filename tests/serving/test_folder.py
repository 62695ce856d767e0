import shutil
from contextlib import asynccontextmanager

import anyio
import numpy as np
import onnx
import pytest

import opstage
from opstage.serving.config import read_config
from opstage.serving.folder import Folder
from tests.serving.servers import client_of, request
from tests.support import NEG, X, model_of, scale_library, until

ABS = model_of("g (float[n] x) => (float[n] y) { y = Abs(x) }")
SCALE = model_of("g (float[n] x) => (float[n] y) { y = demo.Scale(x) }")


@asynccontextmanager
async def opened(path, watch=False, **options):
    async with opstage.open_runtime() as runtime, anyio.create_task_group() as group:
        app = opstage.asgi_app(runtime, allow_load=True)
        app.folder = folder = Folder(runtime, path, **options)
        await folder.load_all()
        if watch:
            group.start_soon(folder.watch, 0.01)
        async with client_of(app) as client:
            yield runtime, folder, client
        group.cancel_scope.cancel()


def save_with_data(path, addend):
    model = onnx.load_from_string(model_of("g (float[4] x) => (float[4] y) { y = Add(x, w) }"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(4, addend, "f4"), "w"))
    onnx.save(model, path, save_as_external_data=True, location="w.data", size_threshold=0)


async def answers(runtime, expected):
    with anyio.fail_after(20):
        while "m" not in runtime or ((await runtime["m"].run({"x": X}))["y"] != expected).any():
            await anyio.sleep(0.005)


async def index(client, **body):
    entries = (await client.post("/v2/repository/index", json=body)).json()
    return {entry["name"]: (entry["state"], entry["reason"]) for entry in entries}


async def test_a_bad_model_is_reported_and_the_others_serve(tmp_path, caplog):
    for name in "a.b.onnx", "._a.onnx", "twice.onnx", "twice.opstage", "\udcff.onnx", "c.onnx.tmp":
        (tmp_path / name).write_bytes(NEG)
    (tmp_path / "empty.onnx").touch()
    (tmp_path / "folder.onnx").mkdir()
    async with opened(tmp_path) as (_, _, client):
        entries = await index(client)
        assert list(entries) == ["a.b", "empty", "twice", "\\udcff"]
        assert await index(client, ready=True) == {"a.b": ("READY", "")}
        assert entries["twice"][0] == "UNAVAILABLE" and "both twice.onnx" in entries["twice"][1]
        response = await client.post("/v2/models/empty/infer", json=request())
    assert response.status_code == 404 and "is empty" in response.json()["error"]
    assert "model 'empty' did not load" in caplog.text


async def test_clients_load_reload_and_unload(tmp_path):
    async with opened(tmp_path) as (runtime, _, client):
        for version, (model, expected) in enumerate([(NEG, -X), (ABS, X)], 1):
            (tmp_path / "m.onnx").write_bytes(model)
            assert (await client.post("/v2/repository/models/m/load")).status_code == 200
            await answers(runtime, expected)
            assert runtime["m"].version == version
        for _ in range(2):
            assert (await client.post("/v2/repository/models/m/unload")).status_code == 200
        assert await index(client) == {"m": ("UNAVAILABLE", "unloaded")}


@pytest.mark.trio_only
@pytest.mark.parametrize("linked", ["m.onnx", "m.toml", "w.data", "lib.so", "../lib.so"])
async def test_a_load_over_http_never_leaves_the_folder(tmp_path, linked):
    served = tmp_path / "served"
    served.mkdir()
    save_with_data(served / "m.onnx", 1)
    library = linked if linked.endswith(".so") else "lib.so"
    shutil.copy(scale_library(), served / library)
    (served / "m.toml").write_text(f'ops = ["{library}"]')
    if ".." not in linked:
        (served / linked).symlink_to((served / linked).rename(tmp_path / linked))
    (tmp_path / "outside.onnx").write_bytes(NEG)
    async with opened(served) as (runtime, _, client):
        await answers(runtime, X + 1)  # Whoever starts the server may link to anything.
        await client.post("/v2/repository/models/m/unload")
        response = await client.post("/v2/repository/models/m/load")
        assert response.status_code == 400
        assert f"'{linked}' leads outside" in response.json()["error"]
        for name in "..%2Foutside", f"{tmp_path}/outside", "m%00":
            assert (await client.post(f"/v2/repository/models/{name}/load")).status_code == 404
        assert not list(runtime)


@pytest.mark.trio_only
async def test_a_package_with_native_code_needs_trust(tmp_path):
    await opstage.pack(SCALE, ops=[scale_library(1)], output=tmp_path / "m.opstage")
    async with opened(tmp_path) as (_, folder, _):
        assert "--trust" in folder.problems["m"]
    async with opened(tmp_path, trust=True) as (runtime, _, _):
        await answers(runtime, X + 1)


async def test_watching_follows_a_model_from_its_arrival_to_its_removal(tmp_path):
    path = tmp_path / "m.onnx"
    async with opened(tmp_path, watch=True) as (runtime, folder, _):
        path.write_bytes(NEG)
        await answers(runtime, -X)
        path.write_bytes(ABS[:20])
        await until(lambda: folder.problems)
        assert ((await runtime["m"].run({"x": X}))["y"] == -X).all()
        path.write_bytes(ABS)
        await answers(runtime, X)
        await until(lambda: not folder.problems)
        assert runtime["m"].version == 2
        path.unlink()
        await until(lambda: "m" not in runtime)
        path.write_bytes(NEG)
        await answers(runtime, -X)


async def test_no_request_fails_while_watching_swaps(tmp_path):
    async def call():
        while "4" not in seen:
            response = await client.post("/v2/models/m/infer", json=request([1]))
            assert response.status_code == 200, response.text
            version = response.json()["model_version"]
            assert response.json()["outputs"][0]["data"] == [(-1) ** int(version)]
            if version not in seen:
                seen.add(version)
                (tmp_path / ".next").write_bytes(ABS if int(version) % 2 else NEG)
                (tmp_path / ".next").rename(tmp_path / "m.onnx")

    seen = set()
    (tmp_path / "m.onnx").write_bytes(NEG)
    async with opened(tmp_path, watch=True) as (_, _, client), anyio.create_task_group() as group:
        for _ in range(4):
            group.start_soon(call)


@pytest.mark.trio_only
async def test_watching_follows_the_toml_and_its_libraries(tmp_path):
    (tmp_path / "m.onnx").write_bytes(SCALE)
    (tmp_path / "m.toml").write_text('ops = ["lib/scale.so"]')
    (tmp_path / "lib").mkdir()
    for bias in 0, 1:  # No build then holds up the loop, and no other test can touch these.
        shutil.copy(scale_library(bias), tmp_path / f"{bias}.so")
    async with opened(tmp_path, watch=True) as (runtime, folder, _):
        assert "scale.so" in folder.problems["m"]
        for bias in 0, 1:
            shutil.copy(tmp_path / f"{bias}.so", tmp_path / "lib/scale.so")
            await answers(runtime, X + bias)
        (tmp_path / "m.toml").write_text('ops = ["0.so"]')
        await answers(runtime, X)
        (tmp_path / "m.onnx").write_bytes(NEG)
        (tmp_path / "m.toml").unlink()
        await answers(runtime, -X)
        with anyio.fail_after(20):
            while any(library.leases for library in await runtime.libraries()):
                await anyio.sleep(0.005)


@pytest.mark.trio_only
async def test_watching_follows_external_data_that_comes_late(tmp_path):
    save_with_data(tmp_path / "m.onnx", 1)
    (tmp_path / "w.data").unlink()
    async with opened(tmp_path, watch=True) as (runtime, folder, _):
        assert "w.data" in folder.problems["m"]
        for addend in 2, 3:
            np.full(4, addend, "f4").tofile(tmp_path / "w.data")
            await answers(runtime, X + addend)


@pytest.mark.trio_only
async def test_a_change_that_breaks_callers_needs_the_tomls_consent(tmp_path):
    (tmp_path / "m.onnx").write_bytes(model_of("g (float[n] z) => (float[n] y) { y = Abs(z) }"))
    async with opened(tmp_path, watch=True) as (runtime, folder, _):
        (tmp_path / "m.onnx").write_bytes(NEG)
        await until(lambda: "allow_breaking" in folder.problems.get("m", ""))
        (tmp_path / "m.toml").write_text("allow_breaking = true")
        await until(lambda: runtime["m"].inputs[0].name == "x")


@pytest.mark.trio_only
@pytest.mark.parametrize(
    "encode", [str.encode, lambda t: t.replace("\n", "\r\n").encode("utf-8-sig")]
)
def test_the_toml_gives_the_options_of_load(tmp_path, encode):
    text = """
        ops = ["é.so", { path = "b.so", deps = ["c.so"], keep_loaded = true }]
        max_queue = 8
        timeout = 5
        [batching]
        pad = "length"
        [session]
        config.session.set_denormal_as_zero = true
    """
    (tmp_path / "m.toml").write_bytes(encode(text))
    options = read_config(tmp_path / "m.toml").options
    assert options.ops == [
        opstage.Library(f"{tmp_path}/é.so"),
        opstage.Library(f"{tmp_path}/b.so", [f"{tmp_path}/c.so"], keep_loaded=True),
    ]
    assert (options.max_queue, options.timeout) == (8, 5)
    assert options.batching == opstage.Batching(pad="length")
    assert options.session.config == {"session.set_denormal_as_zero": "1"}


@pytest.mark.trio_only
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"max_queu = 1", r"unknown key 'max_queu' \(did you mean 'max_queue'"),
        (b'priority = "HIGH"', "'HIGH'.*use one of 'high', 'normal', 'low'"),
        (b"trust = true", "unknown key 'trust'"),
        (b"[batching]\nmax_batch_size = 1", "'max_batch_size' in batching.*'max_size'"),
        (b"[batching]\nmax_queue = 1", "move it above"),
        (b'[batching]\nmax_size = "8"', "Expected `int`, got `str` - at `batching.max_size`"),
        (b"[batching]\nmax_size = 0", "max_size must be at least 1"),
        (b"batching = true", "Expected `table`, got `bool` - at `batching`"),
        (b'ops = "a.so"', "Expected `array`, got `str` - at `ops`"),
        (b'ops = [{ file = "a.so" }]', "unknown key 'file' in ops"),
        (b"max_queue = 0", "max_queue must be at least 1"),
        (b"\nmax_queue: 1", "line 2"),
        ("\nmax_queue =\xa01\n".encode(), r"line 2.*'max_queue =\\xa01'"),
        (b'[session]\noptimization = "ALL"', "`session.optimization`; use one of 'none'"),
        ("max_queue = 1".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_mistake_in_the_toml_is_named(tmp_path, text, cause):
    (tmp_path / "m.toml").write_bytes(text)
    with pytest.raises(opstage.LoadError, match=f"^m.toml.*{cause}"):
        read_config(tmp_path / "m.toml")


async def test_a_watcher_builds_a_recipe_again_when_a_header_changes(tmp_path):
    (tmp_path / "op.c").write_text("""#include <opstage/op.h>
    #include <value.h>
    static opstage_status* run(void* self, opstage_context* ctx) {
      *(float*)opstage_api->output(ctx, 0, (int64_t[]){1}, 1)->data = VALUE + EXTRA;
      return NULL;
    }
    OPSTAGE_C_OP(op, "demo", "Scale", "float32 -> float32", .execute = run);""")
    (header := tmp_path / "include/value.h").parent.mkdir()
    (tmp_path / "m.onnx").write_bytes(SCALE)
    (tmp_path / "m.toml").write_text('ops = [{path = "op.c", flags = ["-Iinclude", "-DEXTRA=10"]}]')
    async with opened(tmp_path, watch=True) as (runtime, folder, _):
        assert "value.h" in folder.problems["m"]
        header.write_text("#define VALUE 1")
        await answers(runtime, 11)
        header.write_text("#define VALUE misspelt")
        await until(lambda: "misspelt" in folder.problems.get("m", ""))
        header.write_text("#define VALUE 2")
        await answers(runtime, 12)
