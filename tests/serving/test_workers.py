"""`opstage serve --workers`"""

import itertools
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import anyio
import pytest

import opstage
from opstage.serving.folder import Folder
from opstage.serving.roster import Roster
from tests.loader.graphs import noise, parse
from tests.serving.servers import SUM, command, request, wait_for
from tests.support import NEG, until

pytestmark = pytest.mark.trio_only

ANEW = {"connection": "close"}


def workers_of(process):
    return set(
        map(int, Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split())
    )


def has_ended(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "Z"
    return True


def infer(client, times):
    for _ in range(times):
        response = client.post("/v2/models/m/infer", json=request(), headers=ANEW)
        assert response.json()["outputs"][0]["data"] == [-1, -2]


def completed(client):
    text = client.get("/metrics", headers=ANEW).text
    return float(re.search(r'requests_total{model="m",outcome="completed"} (.*)', text)[1])


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_counts_cover_all_workers_and_outlast_one_that_is_replaced(tmp_path, number):
    (tmp_path / "m.onnx").write_bytes(NEG)
    with command(tmp_path, "--workers", "2") as (process, client):
        infer(client, 6)
        assert [completed(client), completed(client)] == [6, 6]
        stats = client.get("/v2/models/m/stats", headers=ANEW).json()["model_stats"]
        assert stats[0]["inference_count"] == 6
        first, second = workers_of(process)
        os.kill(first, number)
        wait_for(lambda: first not in workers_of(process))
        infer(client, 4)
        assert completed(client) == 10
        wait_for(lambda: "starting another" in process.stderr.readline())
        wait_for(lambda: "serves version 1" in process.stderr.readline())
        os.kill(second, signal.SIGKILL)
        wait_for(lambda: second not in workers_of(process))
        infer(client, 2)
        assert completed(client) == 12
        process.terminate()
        log = process.communicate(timeout=30)[1]
    assert process.returncode == 0 and "Traceback" not in log, log


def test_a_sequence_keeps_its_state_whichever_worker_takes_its_requests(tmp_path):
    def step(number, **flags):
        body = request([number]) | {"parameters": {"sequence_id": number, **flags}}
        return client.post("/v2/models/m/infer", json=body, headers=ANEW)

    (tmp_path / "m.onnx").write_bytes(SUM)
    (tmp_path / "m.toml").write_text('state.carry = { after = "before" }')
    numbers = range(1, 10)
    with command(tmp_path, "--workers", "2") as (process, client):
        for times, number in itertools.product((1, 2, 3), numbers):
            answer = step(number, sequence_start=times == 1).json()
            assert answer["outputs"][0]["data"] == [times * number]
        large = request([1]) | {"id": "i" * 300_000, "parameters": {"sequence_id": "large"}}
        for total in 1, 2:  # One of the two is passed on.
            large["parameters"]["sequence_start"] = total == 1
            answer = client.post("/v2/models/m/infer", json=large, headers=ANEW).json()
            assert (answer["outputs"][0]["data"], answer["id"]) == ([total], large["id"])
        assert completed(client) == 29
        assert 'responses_total{status="200"} 30.0' in client.get("/metrics").text
        os.kill(dead := min(workers_of(process)), signal.SIGKILL)
        wait_for(lambda: dead not in workers_of(process))
        wait_for(lambda: all(step(100 + n, sequence_start=True).is_success for n in numbers))
        answers = {number: step(number).json() for number in numbers}
    kept = {n: answer["outputs"][0]["data"] for n, answer in answers.items() if "outputs" in answer}
    assert 0 < len(kept) < 9 and all(data == [4 * n] for n, data in kept.items())
    assert all("no open sequence" in answers[n]["error"] for n in answers.keys() - kept)


def test_loads_and_unloads_reach_every_worker_and_their_replacements(tmp_path):
    def loaded():
        """Connections are dealt in turn, so each worker that is ready answers twice."""
        ask = partial(client.post, "/v2/repository/index", json={"ready": True}, headers=ANEW)
        return {"".join(entry["name"] for entry in ask().json()) for _ in range(4)}

    def change(name, verb):
        return client.post(f"/v2/repository/models/{name}/{verb}", headers=ANEW).status_code

    for name in "ab":
        (tmp_path / f"{name}.onnx").write_bytes(NEG)
    with command(tmp_path, "--workers", "2", "--allow-load") as (process, client):
        for name, content in ("c", NEG), ("d", NEG), ("e", b"no model"):
            (tmp_path / f"{name}.onnx").write_bytes(content)
        assert [change("c", "load"), change("a", "unload"), change("e", "load")] == [200, 200, 400]
        assert loaded() == {"bc"}
        with ThreadPoolExecutor() as pool:
            assert {*pool.map(change, "b" * 8, ["load", "unload"] * 4)} == {200}
        assert loaded() in ({"bc"}, {"c"})
        assert change("b", "load") == 200
        for pid in (dead := workers_of(process)):
            os.kill(pid, signal.SIGKILL)
        wait_for(lambda: not dead & workers_of(process))
        assert change("b", "unload") == 200  # It may come before the other worker has started.
        wait_for(lambda: client.get("/metrics").text.count('resident{model="c"} 2.0'))
        assert loaded() == {"c"}


def test_a_replacement_leaves_a_watched_model_unloaded_until_its_file_changes(tmp_path):
    async def main():
        async with opstage.open_runtime() as one, opstage.open_runtime() as other:
            old, new = Folder(one, tmp_path), Folder(other, tmp_path)
            old.roster = new.roster = Roster(meeting, complete=False)
            await old.load_all()
            await old.unload("m")
            (tmp_path / "late.onnx").write_bytes(NEG)
            await new.load_all()
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(new.watch, 0.01)
                (tmp_path / "later.onnx").write_bytes(NEG)
                await until(lambda: "later" in other)
                assert sorted(other) == ["late", "later"]
                (tmp_path / "m.toml").touch()
                await until(lambda: "m" in other)
                tasks.cancel_scope.cancel()

    (meeting := tmp_path / "meeting").mkdir()
    (tmp_path / "m.onnx").write_bytes(NEG)
    anyio.run(main)


def test_workers_map_the_same_files_of_weights_from_their_first_start(tmp_path, monkeypatch):
    def inodes(pid):
        lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
        cached = {path.stat().st_ino for path in (tmp_path / "cache").rglob("*")}
        return cached & {int(line.split()[4]) for line in lines}

    graph = "g (int64[n] x) => (float[n, 512] y) { y = Gather(w, x) }"
    (tmp_path / "m.onnx").write_bytes(parse(graph, w=noise(8192, 512)).SerializeToString())
    monkeypatch.setenv("OPSTAGE_CACHE", f"{tmp_path}/cache")
    with command(tmp_path, "--workers", "2") as (process, _):
        first, second = map(inodes, workers_of(process))
    assert first and first == second


def test_workers_end_and_leave_nothing_when_their_supervisor_is_killed(tmp_path):
    (tmp_path / "m.onnx").write_bytes(NEG)
    with command(tmp_path, "--workers", "2") as (process, _):
        workers = workers_of(process)
        orders = Path(f"/proc/{min(workers)}/cmdline").read_text()
        meeting = Path(re.search(r'"folder": "([^"]*opstage-[^"]*)", "index"', orders)[1])
        assert meeting.stat().st_mode & 0o777 == 0o700
        process.kill()
        wait_for(lambda: all(map(has_ended, workers)))
    assert len(workers) == 2 and not meeting.exists()
