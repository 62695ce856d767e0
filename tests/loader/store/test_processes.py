"""Processes that share a cache, and that die while they write to it."""

import os
import random
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from opstage.loader.store import upkeep
from tests.loader.store.tenants import expected, saved, tenant

# Importing takes far longer than loading, so one process imports, and forks one for each order.
SERVER = """
import os, sys, tempfile
import anyio, numpy as np, opstage

async def load(paths):
    async with opstage.open_runtime(threads=2) as runtime:
        os.write(1, b"%d\\n" % os.getpid())
        for path in paths:
            model = await runtime.load(path)
            y = (await model.run({"ids": np.array([3, 500, 7])}))["y"]
            np.testing.assert_array_equal(y, np.load(path + ".npy"))

tempfile.gettempdir()  # It tries the folder with a file, which a kill would leave there.
for line in sys.stdin:
    if not (child := os.fork()):
        anyio.run(load, line.split())
        os._exit(0)
    status = os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    print(status.si_status, flush=True)  # It is never reaped, so its number stays its own.
"""


class Loads:
    def __init__(self):
        command = [sys.executable, "-c", SERVER]
        self.server = subprocess.Popen(command, stdin=-1, stdout=-1, text=True, bufsize=1)

    def begin(self, paths):
        print(*paths, file=self.server.stdin)
        return int(self.server.stdout.readline())

    def status(self):
        return int(self.server.stdout.readline())


@pytest.fixture
def paths(tmp_path, cache, scratch, monkeypatch):
    """Four tenants of two bases, which do not all fit in the cache, so that loads prune it too."""
    monkeypatch.setenv("OPSTAGE_CACHE_LIMIT", "9MiB")
    made = []
    for base, number in np.ndindex(2, 2):
        made.append(saved(tmp_path / f"{base}-{number}.onnx", model := tenant(number, base)))
        np.save(f"{made[-1]}.npy", expected(model))
    return made


@pytest.fixture
def start():
    started = []
    yield lambda: started.append(Loads()) or started[-1]
    for loads in started:
        loads.server.communicate()


@pytest.mark.timeout(600)  # The long run takes minutes on a busy machine.
@pytest.mark.parametrize("kills", [8, pytest.param(40, marks=pytest.mark.slow)])
def test_after_a_kill_at_any_moment_the_next_process_is_right(paths, cache, scratch, start, kills):
    loads, chance, killed = start(), random.Random(kills), 0

    def cold_load():
        upkeep.remove(cache)
        loads.begin(paths)
        began = time.monotonic()
        assert loads.status() == 0
        return time.monotonic() - began

    seconds = sorted(cold_load() for _ in range(3))[1]  # After a stall, most kills would be late.
    while killed < kills:
        if chance.random() < 0.5:
            upkeep.remove(cache)
        victim = loads.begin(chance.sample(paths, 4))
        time.sleep(chance.uniform(0, seconds))
        os.kill(victim, signal.SIGKILL)
        status = loads.status()
        assert status in (0, signal.SIGKILL)
        killed += bool(status)
        loads.begin(chance.sample(paths, 4))
        assert loads.status() == 0
    cold_load()
    assert [path for path in scratch.rglob("*") if path.is_file()] == []


def test_processes_load_at_once_while_the_cache_is_pruned_and_cleared(paths, cache, start):
    crowd, chance = [start() for _ in range(3)], random.Random(0)
    for turn in range(2):
        for loads in crowd:
            loads.begin(chance.sample(paths * 2, 8))
        if turn % 2:
            upkeep.remove(cache)
        assert [loads.status() for loads in crowd] == [0, 0, 0]
