"""Run a page of the manual in a process of its own, with any environment's Python."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path


def run_page(page, folder, python=sys.executable, timeout=110):
    """The status and output of a page's examples. Whatever they left running is ended."""
    path = f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}"
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [python, "-u", Path(__file__).with_name("snippets.py"), page],
            cwd=folder,
            env={**os.environ, "PATH": path},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            with suppress(subprocess.TimeoutExpired):
                process.wait(timeout)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        return process.wait(), log.read()
