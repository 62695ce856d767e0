"""Models from hf:// addresses."""

import json
import sys
import threading
from pathlib import Path

import anyio
import numpy as np
import onnx
import pytest
from huggingface_hub import constants

import opstage
from opstage.cli import invoke
from opstage.serving.folder import Folder
from tests.loader.hub import Hub
from tests.support import NEG, X, model_of, until

pytestmark = pytest.mark.trio_only
ADDRESS = "hf://demo/open/onnx/add.onnx"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as hub:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", "not-the-one")
        hub.first = hub.commit(adder(1))
        yield hub


def adder(amount, location="data/weights.bin"):
    """The files of a model that adds this, which it keeps as external data."""
    model = onnx.load_from_string(model_of("g (float[n] x) => (float[n] y) { y = Add(x, w) }"))
    weight = model.graph.initializer.add(name="w", data_type=1, dims=[1], data_location=1)
    weight.external_data.add(key="location", value=location)
    return {
        "onnx/add.onnx": model.SerializeToString(),
        f"onnx/{location}": np.float32(amount).tobytes(),
        "onnx/libops.so": b"never asked for",
    }


async def added(model):
    return (await model.run({"x": X}))["y"][0]


@pytest.mark.parametrize("options", [{}, {"lazy": True}, {"isolate": True}], ids=str)
async def test_a_model_comes_with_its_external_data_and_nothing_else(hub, options):
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(ADDRESS, **options)
        assert (model.name, await added(model)) == ("add", 1)
    assert hub.sent == ["onnx/add.onnx", "onnx/data/weights.bin"]


async def test_a_swap_follows_the_branch_and_a_revision_picks_another(hub):
    hub.commit(adder(3), "refs/pr/1")
    hub.commit(adder(4), "next/gen")
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(Path(ADDRESS))
        hub.commit(adder(2))
        await model.swap()  # With no graph, it keeps the one that it has.
        assert await added(model) == 1
        revisions = {"": 2, f"@{hub.first}": 1, "@refs/pr/1": 3, "@next%2Fgen": 4}
        for revision, amount in revisions.items():
            await model.swap(f"hf://demo/open{revision}/onnx/add.onnx")
            assert await added(model) == amount


async def test_the_data_is_of_the_graphs_commit_though_the_branch_moves(hub):
    hub.before_sending = lambda _: hub.commit(adder(2))
    async with opstage.open_runtime() as runtime:
        assert await added(await runtime.load(ADDRESS)) == 1


async def test_offline_mode_loads_what_is_cached_and_says_what_is_not(hub, monkeypatch):
    async with opstage.open_runtime() as runtime:
        hub.commit(adder(4), "next/gen")
        await runtime.load(branch := "hf://demo/open@next%2Fgen/onnx/add.onnx")
        await runtime.load(ADDRESS)
        hub.commit(adder(2) | {"neg.onnx": NEG})
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert await added(await runtime.load(ADDRESS)) == 1
        assert await added(await runtime.load(branch)) == 4
        with pytest.raises(opstage.LoadError, match="not in the hub's cache, and HF_HUB_OFFLINE"):
            await runtime.load("hf://demo/open/neg.onnx")


async def test_a_private_repository_takes_the_users_token(hub, monkeypatch):
    async with opstage.open_runtime() as runtime:
        with pytest.raises(opstage.LoadError, match="if it is private, set HF_TOKEN"):
            await runtime.load("hf://demo/private/onnx/add.onnx")
        monkeypatch.setenv("HF_TOKEN", hub.TOKEN)
        assert await added(await runtime.load("hf://demo/private/onnx/add.onnx")) == 1


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("hf://demo/gated/add.onnx", "'demo/gated' is gated; ask for access"),
        ("hf://demo/open@v9/add.onnx", "has no branch, tag or commit 'v9'"),
        ("hf://demo/open@next/gen/add.onnx", "commit 'next'; write a slash in a revision as %2F"),
        ("hf://demo/open@../add.onnx", "write hf://owner/repo/path"),
        ("hf://demo/open@%2E%2E%2Fup/add.onnx", "write hf://owner/repo/path"),
        ("hf://demo/open@%2Froot/add.onnx", "write hf://owner/repo/path"),
        ("hf://demo/open/add.onnx", "'demo/open' has no file 'add.onnx'"),
        ("hf://demo/open", "write hf://owner/repo/path"),
        ("hf://demo/open/../add.onnx", "write hf://owner/repo/path"),
        ("hf://demo/op en/add.onnx", "Repo id must"),
        ("hf://demo/open/onnx", "name an .onnx or .ort file"),
        ("hf://demo/open/onnx/libops.so", "fetches no code"),
        ("hf://demo/open/ops.cpp", "fetches no code"),
        ("hf://demo/open/add.opstage", "fetches no code"),
    ],
)
async def test_an_error_names_the_address_and_the_cause(hub, address, cause):
    async with opstage.open_runtime() as runtime:
        with pytest.raises(opstage.LoadError, match=cause) as caught:
            await runtime.load(address, trust=True)
    assert address in str(caught.value)
    assert hub.sent == []


@pytest.mark.parametrize("path", ["hf://demo/open/op.cpp", Path("served", "hf://demo/open/op.so")])
def test_a_library_on_the_hub_is_refused(path):
    for recipe in {"path": path}, {"path": "op.so", "deps": [path]}:
        with pytest.raises(ValueError, match="fetches no code"):
            opstage.Library(**recipe)


async def test_a_hub_that_fails_and_a_missing_extra_are_named(hub, monkeypatch):
    hub.failure = 400
    async with opstage.open_runtime() as runtime:
        with pytest.raises(opstage.LoadError, match=r"(?s)asking the hub failed: .*Bad request"):
            await runtime.load(ADDRESS)
        monkeypatch.setitem(sys.modules, "huggingface_hub", None)
        with pytest.raises(opstage.LoadError, match=r"pip install 'opstage\[hub\]'"):
            await runtime.load(ADDRESS)


@pytest.mark.parametrize(
    ("location", "cause"), [("../w.bin", "outside its folder"), ("libops.so", "named like code")]
)
async def test_a_graph_cannot_have_other_files_fetched(hub, location, cause):
    hub.commit(adder(1, location))
    async with opstage.open_runtime() as runtime:
        with pytest.raises(opstage.LoadError, match=cause):
            await runtime.load(ADDRESS)
    assert hub.sent == ["onnx/add.onnx"]


async def test_packing_fetches_but_a_package_is_refused_under_any_name(hub, tmp_path):
    package = await opstage.pack(ADDRESS, output=tmp_path / "add.opstage")
    hub.commit({"packed.onnx": package.read_bytes()})
    async with opstage.open_runtime() as runtime:
        assert await added(await runtime.load(package)) == 1
        with pytest.raises(opstage.LoadError, match="is a package, whatever its name says"):
            await runtime.load("hf://demo/open/packed.onnx", trust=True)


async def test_a_download_is_no_part_of_the_timeout(hub, mock_clock):
    def an_hour_passes(_):
        anyio.from_thread.run_sync(mock_clock.jump, 3600, token=token)

    token, hub.before_sending = anyio.lowlevel.current_token(), an_hour_passes
    async with opstage.open_runtime() as runtime:
        assert await added(await runtime.load(ADDRESS, timeout=1)) == 1
    assert anyio.current_time() == 7200


async def test_cancelling_returns_at_once_and_ends_the_transfer(hub, tmp_path):
    asked, go_on = threading.Event(), threading.Event()
    hub.before_sending = lambda _: (asked.set(), go_on.wait(60))
    async with opstage.open_runtime() as runtime:
        before = set(threading.enumerate())
        async with anyio.create_task_group() as group:
            group.start_soon(runtime.load, ADDRESS)
            await until(asked.is_set)
            group.cancel_scope.cancel()
        ours = [each for each in set(threading.enumerate()) - before if each.name == "opstage"]
        go_on.set()
        await until(lambda: not any(each.is_alive() for each in ours))
        assert hub.sent == ["onnx/add.onnx"]
        assert list(tmp_path.glob("hub/*/snapshots/*/onnx/*")) == []
        assert await added(await runtime.load(ADDRESS)) == 1


def test_the_commands_take_an_address(hub, tmp_path, capsys):
    (tmp_path / "x.json").write_text('{"x": [1]}')
    assert invoke(["run", ADDRESS, str(tmp_path / "x.json")]) == 0
    assert json.loads(capsys.readouterr().out) == {"y": [2]}
    assert invoke(["inspect", ADDRESS]) == 0
    assert capsys.readouterr().out.startswith(f"{ADDRESS}: model")
    assert invoke(["pack", ADDRESS, "-o", str(tmp_path / "add.opstage")]) == 0


async def test_a_served_folder_takes_a_models_place_from_its_toml_file(hub, tmp_path):
    (served := tmp_path / "served").mkdir()
    (tmp_path / "neg.onnx").write_bytes(NEG)
    (served / "far.toml").write_text(f"\ufeffmodel = '{ADDRESS}'\r\nmax_queue = 4\r\n")
    (served / "near.toml").write_text("model = '../neg.onnx'")
    (served / "both.toml").write_text(f"model = '{ADDRESS}'")
    (served / "both.onnx").write_bytes(NEG)
    (served / "other.toml").write_text("max_queue = 4")
    async with opstage.open_runtime() as runtime, anyio.create_task_group() as group:
        await (folder := Folder(runtime, served)).load_all()
        assert sorted(runtime) == ["far", "near"]
        assert await added(runtime["far"]) == 1
        assert list(folder.problems) == ["both"]
        assert "remove one" in folder.problems["both"]
        for name in "far", "near":
            with pytest.raises(opstage.LoadError, match="over HTTP"):
                await folder.load(name, confined=True)
        group.start_soon(folder.watch, 0.01)
        (served / "far.toml").unlink()
        await until(lambda: "far" not in runtime)
        group.cancel_scope.cancel()


async def test_a_public_model_loads_by_its_address():
    async with opstage.open_runtime() as runtime:
        model = await runtime.load("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx")
        ids = np.array([[101, 7592, 102]])
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        assert (await model.run(inputs))["last_hidden_state"].shape == (1, 3, 384)
