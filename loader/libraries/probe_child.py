"""The program that tries a library: `python -I -S probe_child.py PARENT REPORT LIBRARY SHARED...`

It writes a word to the descriptor REPORT after each step that it survives. It is Python because
op libraries may use Python's symbols, and imports little because every new library waits for it.
"""

import ctypes
import os
import resource
import sys

_PR_SET_PDEATHSIG, _SIGKILL, _SIGALRM = 1, 9, 14
_SECONDS_TO_CLOSE = 2


def main(parent: str, report: str, library: str, *shared: str) -> None:
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(_SIGKILL))
    if os.getppid() != int(parent):
        return
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.write(int(report), b"started ")
    for entry in shared:
        mode, _, path = entry.partition(":")
        try:  # noqa: SIM105
            ctypes.CDLL(path, int(mode) | os.RTLD_NODELETE)
        except OSError:
            pass  # If it matters, the library's own error names it.
    threads = set(os.listdir("/proc/self/task"))
    try:
        handle = ctypes.CDLL(library, os.RTLD_NOW | os.RTLD_LOCAL)._handle
    except OSError as error:
        os.write(int(report), b"refused " + os.fsencode(str(error)))
        return
    if set(os.listdir("/proc/self/task")) - threads:
        os.write(int(report), b"opened threads")
        return
    os.write(int(report), b"opened ")
    libc.signal(_SIGALRM, None)
    libc.alarm(_SECONDS_TO_CLOSE)
    libc.dlclose(ctypes.c_void_p(handle))
    os.write(int(report), b"closed")


if __name__ == "__main__":
    main(*sys.argv[1:])
    # Skip exit handlers: a preloaded sanitizer's leak report would fail a good library.
    os._exit(0)
