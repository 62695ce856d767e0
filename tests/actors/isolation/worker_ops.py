"""Ops for isolated models, in a module that a worker can import, and ways to watch workers."""

import ctypes
import gc
import logging
import os
import signal
import socket
import stat
import subprocess
import time
from pathlib import Path

import numpy as np

import opstage
from opstage.actors.isolation.wire.segments import MAP_FROM
from opstage.events import WorkerDied, WorkerStarted
from opstage.loader.files import memory_file
from tests.support import model_of, until


class PickyError(Exception):
    def __init__(self, code, *, detail):
        super().__init__(f"code {code}: {detail}")
        self.code = code


@opstage.op("demo", "Do", "string -> int64", thread_safe=True)
class Do:
    """Calls the method that its input names, and gives the number of its process."""

    def execute(self, ctx):
        name, *arguments = ctx.input(0)
        ctx.output(0, ())[...] = getattr(self, name)(ctx, *arguments) or os.getpid()

    def pid(self, ctx):
        pass

    def segfault(self, ctx):
        ctypes.string_at(0)

    def exit(self, ctx):
        os._exit(3)

    def exit_later(self, ctx, folder, status):
        self.hold(ctx, folder)
        os._exit(int(status))

    def hold(self, ctx, folder, *ballast):
        """Deaf to cancellation."""
        Path(folder, "entered").touch()
        while not Path(folder, "open").exists():
            time.sleep(0.002)

    def heed(self, ctx, folder):
        Path(folder, "entered").touch()
        while not ctx.cancelled():
            time.sleep(0.002)

    def hog(self, ctx, folder):
        """Keeps the GIL, so that the worker's loop cannot run."""
        Path(folder, "entered").touch()
        ctypes.PyDLL(None).sleep(600)

    def fail(self, ctx, how):
        class LocalError(Exception):
            pass

        if how == "file":
            open("/no/such/file")  # noqa: SIM115
        errors = {
            "key": KeyError("k"),
            "picky": PickyError(7, detail="d"),
            "local": LocalError("l"),
        }
        raise errors[how] from ValueError("deeper")

    def log(self, ctx, text):
        logger = logging.getLogger("demo.ops")
        logger.debug("not wanted")
        logger.info("%s \udcff", text)
        try:
            self.fail(ctx, "key")
        except KeyError:
            logger.exception("failed")

    def spawn(self, ctx):
        self.child = subprocess.Popen(["sleep", "600"])
        return self.child.pid

    def babble(self, ctx, data, unsealed=""):
        """Writes to the socket that its worker shares with the host."""
        for number in map(int, os.listdir("/proc/self/fd")):
            if os.path.exists(f"/proc/self/fd/{number}") and stat.S_ISSOCK(
                os.fstat(number).st_mode
            ):
                with socket.socket(fileno=os.dup(number)) as end:
                    if end.type == socket.SOCK_SEQPACKET and number > 2:
                        segments = [memory_file("x", MAP_FROM)] if unsealed else []
                        socket.send_fds(end, [bytes.fromhex(data)], segments)
        time.sleep(600)


@opstage.op("demo", "Do", "string -> int64", thread_safe=True)
class Fussy(Do):
    """Does what the file that $FUSSY names says, if there is one, as it is set up."""

    def prepare(self):
        if (orders := Path(os.environ["FUSSY"])).exists():
            name, *arguments = orders.read_text().split()
            getattr(self, name)(None, *arguments)


@opstage.op("demo", "Centre", "float32 -> float32", row_wise=True)
class Centre:
    """It is not what it says."""

    def execute(self, ctx):
        x = ctx.input(0)
        ctx.output(0, x.shape)[...] = x - x.mean(0)


DO = model_of("do (string[n] command) => (int64 pid) { pid = demo.Do(command) }")


async def load_do(runtime, op=Do, **options):
    return await runtime.load(DO, **{"name": "do", "ops": [op], "isolate": True} | options)


async def do(model, *command, **options):
    words = np.array([str(word) for word in command], object)
    return int((await model.run({"command": words}, **options))["pid"])


async def entered(folder):
    await until((folder / "entered").exists)


async def next_event(events, kind):
    async for event in events:
        if isinstance(event, kind):
            return event
    raise AssertionError(f"no {kind.__name__}")


async def kill_worker(events):
    """Kill the next worker to start, and wait until the runtime knows."""
    os.kill((await next_event(events, WorkerStarted)).pid, signal.SIGKILL)
    return await next_event(events, WorkerDied)


def counts(stats):
    return stats.completed, stats.failed, stats.cancelled, stats.rejected


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def footprint():
    """This process's descriptors, children (zombies too) and mappings of shared memory."""
    gc.collect()
    children = set()
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            if int(path.read_text().rpartition(") ")[2].split()[1]) == os.getpid():
                children.add(path.parent.name)
        except OSError:
            continue
    mappings = Path("/proc/self/maps").read_text().count("memfd:opstage-segment")
    return set(os.listdir("/proc/self/fd")), children, mappings
