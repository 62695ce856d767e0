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
    sys.path[:] = path
    from opstage.actors.isolation.worker.main import work

    work(int(end), int(orders), scratch)


if __name__ == "__main__":
    main(*sys.argv[1:])
