"""The memory of all large bodies together: as they arrive, inflated, as tensors and as answers."""

import mmap
import sys
import threading

import msgspec

from opstage.errors import OverloadedError

SMALL = 64 << 10
"""A body of at most this many bytes is handled on the event loop, and is never short of room."""

Bytes = bytes | bytearray | memoryview


class Budget:
    def __init__(self, limit: int) -> None:
        self.limit, self.used, self.lock = limit, 0, threading.Lock()


class Claim(msgspec.Struct, gc=False):
    """What one request holds of the budget. Any thread may use it."""

    budget: Budget
    held: int = 0
    closed: bool = False

    def take(self, size: int) -> None:
        """A request must leave a quarter of its own size free, so that smaller ones still fit.

        One that is alone may pass the limit, or it could never be served.
        """
        budget = self.budget
        with budget.lock:
            short = budget.used + size + (self.held + size) // 4 > budget.limit
            if self.closed or (short and budget.used > self.held):
                raise OverloadedError(
                    f"other large requests and answers fill the server's max_body_memory of "
                    f"{budget.limit} bytes; try again later"
                )
            budget.used += size
            self.held += size

    def give(self, size: int) -> None:
        with self.budget.lock:
            size = min(size, self.held)
            self.budget.used -= size
            self.held -= size

    def close(self) -> None:
        """A thread that still works for the request stops at its next `take`."""
        self.closed = True
        if self.budget.lock.locked() or self.held:  # Any later `take` sees `closed`.
            self.give(sys.maxsize)


class Buffer:
    """Bytes in their own mapping, which grows without a copy and leaves nothing in the heap."""

    def __init__(self, claim: Claim) -> None:
        self._claim, self._size = claim, 0
        self._map = mmap.mmap(-1, SMALL, mmap.MAP_PRIVATE)

    def __len__(self) -> int:
        return self._size

    def extend(self, data: Bytes) -> None:
        self._claim.take(len(data))
        if (end := self._size + len(data)) > len(self._map):
            self._map.resize(1 << end.bit_length())
        self._map[self._size : end] = data
        self._size = end

    def view(self) -> memoryview:
        """It cannot grow after this."""
        return memoryview(self._map)[: self._size]
