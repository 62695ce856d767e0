"""A worker's process, from its start until nothing of it is left."""

import fcntl
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, suppress
from io import FileIO

from opstage.actors.isolation.host.launch import Launch
from opstage.actors.isolation.wire.forks import keep_from_forks

_BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "..", "worker", "boot.py")


class Process:
    def __init__(self) -> None:
        self.pid = 0
        self._host = os.getpid()
        self._lock = threading.Lock()
        self._doomed = False
        self._killable = False

    def run(self, launch: Launch, end: socket.socket) -> int:
        """Block for the worker's whole life, and return its status. Closes `end`.

        The kernel kills a worker when the thread that started it ends, not its process. So that
        thread is this one, which ends earlier only if the whole process does.
        """
        with end, ExitStack() as stack:
            tripwire = [stack.enter_context(FileIO(number)) for number in os.pipe()]
            scratch = os.path.join(tempfile.gettempdir(), f"opstage-{secrets.token_hex(8)}")
            numbers = map(str, (os.getpid(), end.fileno(), launch.descriptors[-1]))
            child = subprocess.Popen(
                [sys.executable, "-P", _BOOT, *numbers, scratch, *launch.path],
                stdin=subprocess.DEVNULL,
                env=launch.environment,
                pass_fds=[end.fileno(), *launch.descriptors],
                start_new_session=True,
            )
            end.close()
            stack.enter_context(child)
            self.pid, self._killable = child.pid, True
            stack.callback(self.kill)
            _kill_on_close(tripwire, child.pid)
            # Until the child is reaped its number cannot be reused, so killing its group is safe.
            with suppress(ChildProcessError):  # The host ignores SIGCHLD.
                if not self._doomed:
                    os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        shutil.rmtree(scratch, ignore_errors=True)
        return child.returncode

    def kill(self) -> None:
        """End it, and whatever its ops have started. Any thread may call this, at any time."""
        if os.getpid() != self._host:  # A forked child, as it ends.
            return
        self._doomed = True
        with self._lock:
            if self._killable:
                self._killable = False
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self.pid, signal.SIGKILL)


def _kill_on_close(pipe: list[FileIO], group: int) -> None:
    """Have the kernel kill a process group when this process ends, even by SIGKILL.

    Whichever end of a pipe closes first, the other's owner is sent the signal that it asked for.
    """
    for end in pipe:
        keep_from_forks(end)
        fcntl.fcntl(end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
