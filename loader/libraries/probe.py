"""Try a library in a child process, where it can hang or crash and do the host no harm."""

import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress

from opstage.errors import LoadError
from opstage.loader.files import memory_file
from opstage.loader.libraries.sealed import Files, Layout
from opstage.loader.libraries.shared import provider_of
from opstage.text import readable

_CHILD = os.path.join(os.path.dirname(os.path.abspath(__file__)), "probe_child.py")
_OUTPUT_BYTES = 1 << 16


class Attempt:
    """One try at opening a library, which any thread may abandon."""

    def __init__(self) -> None:
        self.abandoned = False
        self._lock = threading.Lock()
        self._child: int | None = None

    def abandon(self) -> None:
        """Kill the probe, if it is running, and stop before the next step. Does not block."""
        self.abandoned = True
        self._kill()

    def check(self) -> None:
        if self.abandoned:
            raise LoadError("the load was abandoned")

    def run(self, command: Sequence[str], descriptors: Sequence[int], stderr: int) -> int:
        """Run a child to its end, leaving none of its own children behind."""
        self.check()
        with subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=stderr,
            pass_fds=descriptors,
            start_new_session=True,
        ) as child:
            self._child = child.pid
            try:
                # Until the child is reaped its number cannot be reused, so killing it is safe.
                with suppress(ChildProcessError):  # The host ignores SIGCHLD.
                    if not self.abandoned:
                        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
            finally:
                self._kill(last=True)
        self.check()
        return child.returncode

    def _kill(self, last: bool = False) -> None:
        with self._lock:
            if self._child is not None:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._child, signal.SIGKILL)
            if last:
                self._child = None


def probe(layout: Layout, attempt: Attempt) -> str | None:
    """Raise `LoadError` unless the library opens. Returns why it is unsafe to unload, if it is."""
    name = layout.bundle.name
    shared = [f"{os.RTLD_LOCAL}:{path}" for path in layout.shared.values()]
    with closing(Files(layout, for_child=True)) as files:
        while True:
            status, report, output = _run(files, shared, attempt)
            if not report.startswith("started refused "):
                break
            message = files.translate(report.removeprefix("started refused "))
            # The host may have what the library lacks, from something it opened with RTLD_GLOBAL.
            missing = re.search(r"undefined symbol: ([^\s,]+)", message)
            provider = provider_of(missing[1]) if missing else None
            if provider is None or f"{os.RTLD_GLOBAL}:{provider}" in shared:
                raise refusal(name, message)
            shared.insert(0, f"{os.RTLD_GLOBAL}:{provider}")
    if report.startswith("started opened "):
        return {
            "closed": None,
            "threads": "it starts a thread as it loads",
        }.get(report.split(" ")[2], "its destructors hang or crash")
    ending = f"exited with status {status}"
    if status < 0:
        ending = f"was killed by {_signal_name(-status)}"
    said = f"; it said:\n{output[-2000:]}" if output else ""
    if not report:
        raise LoadError(f"could not try library {name}: {sys.executable} {ending}{said}")
    raise LoadError(
        f"library {name} crashed while it loaded: a trial process {ending}; look at its static "
        f"constructors and its dependencies'{said}"
    )


def refusal(name: str, message: str) -> LoadError:
    """The dynamic linker's complaint, and what to do about it."""
    advice = ""
    if "cannot open shared object file" in message:
        advice = "; install that dependency, or list it in Library(deps=[...])"
    elif "undefined symbol" in message:
        advice = "; link the library to whatever defines it, as with Library(flags=['-lNAME'])"
    elif "static TLS" in message:
        advice = "; build it without -ftls-model=initial-exec, or unload other libraries"
    return LoadError(f"cannot load library {name}: {message.removeprefix(f'{name}: ')}{advice}")


def _run(files: Files, shared: list[str], attempt: Attempt) -> tuple[int, str, str]:
    # Files rather than pipes: a library can neither fill them and wait, nor hold them open.
    with ExitStack() as stack:
        outputs = []
        for _ in range(2):
            outputs.append(memory_file("opstage-probe", _OUTPUT_BYTES))
            stack.callback(os.close, outputs[-1])
        command = [sys.executable, "-I", "-S", _CHILD, str(os.getpid()), str(outputs[0])]
        status = attempt.run(
            [*command, files.paths[0], *shared], [outputs[0], *files.descriptors], outputs[1]
        )
        report, output = (os.pread(file, _OUTPUT_BYTES, 0).rstrip(b"\0") for file in outputs)
    return status, os.fsdecode(report), readable(output).strip()


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")
