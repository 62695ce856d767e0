"""The worker's program: `python -P boot.py PARENT SOCKET ORDERS SCRATCH PATH...`"""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def main(parent: str, end: str, orders: str, scratch: str, *path: str) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != int(parent):
        return
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # systemd sends SIGTERM to every process of a service, and the host needs its workers to drain.
    # Programs that an op starts would inherit SIG_IGN, but not a handler.
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.siginterrupt(signal.SIGTERM, False)
    sys.path[:] = path
    from opstage.actors.isolation.worker.main import work

    work(int(end), int(orders), scratch)


if __name__ == "__main__":
    main(*sys.argv[1:])
