"""Traces in Chrome's format."""

import json
import os
import signal
import sys
import time
from collections import defaultdict
from pathlib import Path

import anyio
import numpy as np
import onnx
import pytest

import opstage
from opstage.events import WorkerDied, WorkerStarted
from tests.actors.isolation.worker_ops import next_event
from tests.support import NEG, X, model_of, one_op


@opstage.op("demo", "Fork", "float32 -> float32")
class Fork:
    lasted = 0

    def execute(self, ctx):
        began = time.monotonic_ns()
        for key in ("left", 'ri"ght\n'):
            ctx.launch(ctx.attached_stream(key), lambda: None)
        ctx.output(0, 1)[...] = 0
        Fork.lasted = (time.monotonic_ns() - began) / 1e3


def lanes(path):
    """Each lane's spans, by the names of its process and itself."""
    events = json.loads(path.read_bytes())["traceEvents"]
    names = {(e["pid"], e.get("tid")): e["args"]["name"] for e in events if e["ph"] == "M"}
    found = defaultdict(list)
    for span in (e for e in events if e["ph"] == "X"):
        lane = names[span["pid"], span["tid"]].partition(" (stream")[0]
        found[names[span["pid"], None], lane].append(span)
    return found


def inside(inner, outer):
    return outer["ts"] <= inner["ts"] and inner["ts"] + inner["dur"] <= outer["ts"] + outer["dur"]


async def test_each_stream_has_a_lane_with_only_the_blocks_work(tmp_path):
    async with opstage.open_runtime(threads=1) as runtime:
        model = await runtime.load(one_op("Fork"), name="fork", ops=[Fork])
        await model.run({"x": X})
        before = time.monotonic_ns()
        async with runtime.trace(tmp_path / "trace.json"):
            entered = time.monotonic_ns()
            await model.run({"x": X})
            block = {"ts": 0, "dur": (time.monotonic_ns() - before) / 1e3}
            call, lasted = (time.monotonic_ns() - entered) / 1e3, Fork.lasted
            assert not list(tmp_path.iterdir())
        await model.run({"x": X})
    found = lanes(tmp_path / "trace.json")
    assert {lane for _, lane in found} == {"fork: main", "fork: left", 'fork: ri"ght\n'}
    run, op = sorted(found["opstage", "fork: main"], key=lambda span: span["ts"])
    (launched,) = found["opstage", "fork: left"]
    assert [span["name"] for span in (run, op, launched)] == [
        "run",
        *["op demo::Fork (node 'Fork')"] * 2,
    ]
    assert inside(op, run) and inside(launched, run) and inside(run, block)
    assert 0 < lasted < op["dur"] < run["dur"] < call


@pytest.mark.trio_only
async def test_workers_are_traced_as_they_come_and_go(tmp_path):
    async with opstage.open_runtime(threads=1) as runtime, runtime.events() as events:
        early = await runtime.load(NEG, name="early", isolate=True)
        local = await runtime.load(NEG, name="local")
        pid = (await next_event(events, WorkerStarted)).pid
        async with runtime.trace(tmp_path / "first.json"):
            await early.run({"x": X})
            await local.run({"x": X})
            late = await runtime.load(NEG, name="late", isolate=True)
            await late.run({"x": X})
            await late.unload()
        async with runtime.trace(tmp_path / "second.json"):
            os.kill(pid, signal.SIGKILL)
            await next_event(events, WorkerDied)
            await early.run({"x": X})
    in_order = sorted(lanes(tmp_path / "first.json").items(), key=lambda lane: lane[1][0]["ts"])
    assert [key[0] for key, _ in in_order] == ["worker of early", "opstage", "worker of late"]
    assert in_order[0][1][0]["pid"] == pid
    assert list(lanes(tmp_path / "second.json")) == [("worker of early", "early: main")]


@pytest.mark.trio_only
@pytest.mark.slow
async def test_the_manuals_picture_can_be_drawn_again(tmp_path):
    pytest.importorskip("matplotlib")
    script = Path(__file__).parents[1] / "docs/draw_trace.py"
    await anyio.run_process([sys.executable, script, tmp_path], stderr=None)
    assert 2_000 < (tmp_path / "trace.png").stat().st_size < 30_000


async def test_the_file_is_written_when_the_block_raises_or_is_cancelled(tmp_path):
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(NEG)
        with pytest.raises(KeyError):
            async with runtime.trace(tmp_path / "raised.json"):
                await model.run({"x": X})
                raise KeyError
        with anyio.CancelScope() as scope:
            async with runtime.trace(tmp_path / "cancelled.json"):
                await model.run({"x": X})
                scope.cancel()
                await anyio.sleep_forever()
    assert [len(lanes(path)) for path in tmp_path.iterdir()] == [1, 1]


async def test_a_bad_path_or_a_second_trace_fails_at_entry(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    async with opstage.open_runtime() as runtime:
        for path in (tmp_path / "absent" / "t.json", tmp_path, tmp_path / "pipe"):
            with pytest.raises(OSError, match=f"cannot write a trace to {path}"):
                await runtime.trace(path).__aenter__()
        async with runtime.trace(tmp_path / "t.json"):
            with pytest.raises(ValueError, match="already recording"):
                await runtime.trace(tmp_path / "other.json").__aenter__()
    assert sorted(os.listdir(tmp_path)) == ["pipe", "t.json"]
    assert not lanes(tmp_path / "t.json")


async def test_a_trace_is_bounded_and_says_what_it_lacks(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("opstage.device.traces.MAX_SPANS", 10)
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(NEG)
        async with runtime.trace(path := tmp_path / "t.json"):
            for _ in range(8):
                await model.run({"x": X})
    assert sum(map(len, lanes(path).values())) == 5
    assert json.loads(path.read_bytes())["otherData"] == {"dropped_spans": 6}
    assert "lacks 6 more" in caplog.text


def profiles_runs(runtime):
    return runtime._services.context.environment.profiles_runs


@pytest.mark.trio_only
async def test_nodes_shows_standard_and_custom_ops_of_a_model_that_already_runs(tmp_path):
    graph = "g (float[n] x) => (float[1] y) { a = Neg(x) b = demo.Fork(a) y = Abs(b) }"
    proto, path = onnx.load_from_string(model_of(graph)), tmp_path / "trace.json"
    for node, name in zip(proto.graph.node, ['"n\\é","dur" :1', "fork", "abs"], strict=True):
        node.name = name
    async with opstage.open_runtime(threads=2) as runtime:
        model = await runtime.load(proto.SerializeToString(), name="m", ops=[Fork])
        await model.run({"x": X})
        if not profiles_runs(runtime):
            with pytest.raises(ValueError, match=r"needs ONNX Runtime 1\.25"):
                await runtime.trace(path, nodes=True).__aenter__()
            return
        async with runtime.trace(path, nodes=True):
            await model.run({"x": X})
        async with runtime.trace(tmp_path / "plain.json"):
            await model.run({"x": X})
    run, *nodes = sorted(lanes(path)["opstage", "m: main"], key=lambda span: span["ts"])
    assert [span["name"] for span in nodes] == [
        f"op Neg (node '{proto.graph.node[0].name}')",
        "op demo::Fork (node 'fork')",
        "op Abs (node 'abs')",
    ]
    assert all(inside(node, run) for node in nodes)
    assert len(lanes(path)["opstage", "m: left"]) == 1
    assert len(lanes(tmp_path / "plain.json")["opstage", "m: main"]) == 2


@pytest.mark.trio_only
@pytest.mark.parametrize("isolate", [False, True])
async def test_nodes_shows_a_large_models_first_run_and_leaves_no_file(
    isolate, tmp_path, monkeypatch
):
    proto = onnx.load_from_string(model_of("g (float[n, 512] x) => (y) { y = MatMul(x, w) }"))
    proto.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    proto.graph.node[0].name = "product"
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((512, 600), "f"), "w"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    async with opstage.open_runtime(threads=2) as runtime:
        if not profiles_runs(runtime):
            pytest.skip("needs ONNX Runtime 1.25")
        model = await runtime.load(proto.SerializeToString(), isolate=isolate)
        async with runtime.trace(path := tmp_path / "trace.json", nodes=True):
            assert (await model.run({"x": np.ones((1, 512), "f")}))["y"][0, 0] == 512
        assert list(tmp_path.glob("opstage-profile-*")) == []
    (spans,) = lanes(path).values()
    assert {span["name"] for span in spans} == {"run", "op MatMul (node 'product')"}
