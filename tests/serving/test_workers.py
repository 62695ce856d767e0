"""`opstage serve --workers`"""

import itertools
import os
import re
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from tests.serving.servers import SUM, command, request, wait_for
from tests.support import NEG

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
