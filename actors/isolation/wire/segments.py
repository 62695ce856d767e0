"""Shared memory for a message. It has no name, so it cannot outlive the processes."""

import ctypes
import errno
import fcntl
import mmap
import os
import weakref

import numpy as np

from opstage.device.values.arrays import Array
from opstage.loader.files import F_ADD_SEALS, F_GET_SEALS, memory_file

MAP_FROM = 4 << 20
"""A smaller segment is copied, since a process may only have some 65,000 mappings."""

SPARES = 4

_ALIGNMENT = 64
_SEALS = 2 | 4 | 8  # Against shrinking, growing and writing.

# Python's own mmap would keep a descriptor open for each output that a caller holds.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


class Blocks:
    """What is to go into a segment. Nothing is copied until it is written."""

    def __init__(self) -> None:
        self.size = 0
        self._blocks: list[tuple[int, memoryview]] = []

    def add(self, block: memoryview) -> int:
        """Returns the block's offset."""
        offset = -(-self.size // _ALIGNMENT) * _ALIGNMENT
        self._blocks.append((offset, block))
        self.size = offset + len(block)
        return offset

    def copy(self) -> "Blocks":
        """To add to, without changing these."""
        other = Blocks()
        other.size, other._blocks = self.size, [*self._blocks]
        return other

    def write(self) -> int:
        """Returns a descriptor, sealed so that nobody can change it under its reader."""
        descriptor = memory_file("opstage-segment")
        try:
            self.copy_to(descriptor)
            fcntl.fcntl(descriptor, F_ADD_SEALS, _SEALS)
        except BaseException:
            os.close(descriptor)
            raise
        return descriptor

    def copy_to(self, descriptor: int) -> None:
        for offset, block in self._blocks:
            done = 0
            while done < len(block):
                done += os.pwrite(descriptor, block[done:], offset + done)


class Spares:
    """Segments to use again, since new pages cost several times as much as the copy into them.

    Both processes see one file position. It is 0 while a message has the segment.
    """

    def __init__(self) -> None:
        self._descriptors: list[int] = []
        self.close = weakref.finalize(self, close_all, self._descriptors)
        for _ in range(SPARES):
            self._descriptors.append(memory_file("opstage-segment"))
            give_back(self._descriptors[-1])

    def write(self, blocks: Blocks) -> int:
        """For less than `MAP_FROM`. Returns a new descriptor, for its reader to `give_back`."""
        for spare in self._descriptors:
            if os.lseek(spare, 0, os.SEEK_CUR):
                os.ftruncate(spare, blocks.size)
                blocks.copy_to(spare)
                os.lseek(descriptor := os.dup(spare), 0, os.SEEK_SET)
                return descriptor
        return blocks.write()


def give_back(descriptor: int) -> None:
    os.lseek(descriptor, 1, os.SEEK_SET)


def close_all(descriptors: list[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())


class Segment:
    """The segment that came with a message, good while that is being handled."""

    def __init__(self, descriptor: int | None, lost: bool = False) -> None:
        self._descriptor = descriptor
        self._lost = lost
        self._memory: Array | None = None

    @property
    def memory(self) -> Array:
        """Its bytes, private to this process and writable."""
        if self._memory is None:
            self._memory = self._read()
        return self._memory

    def _read(self) -> Array:
        if self._lost:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        if self._descriptor is None:
            raise ValueError("its shared memory is missing")
        size = os.fstat(self._descriptor).st_size
        if size < MAP_FROM:
            memory = np.empty(size, np.uint8)
            return memory[: os.preadv(self._descriptor, [memory.data], 0)]
        if fcntl.fcntl(self._descriptor, F_GET_SEALS) & _SEALS != _SEALS:
            raise ValueError("its shared memory is not sealed")
        access = mmap.PROT_READ | mmap.PROT_WRITE
        address = _libc.mmap(None, size, access, mmap.MAP_PRIVATE, self._descriptor, 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return np.asarray(_Mapping(address, size))


class _Mapping:
    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, False),
        }
        weakref.finalize(self, _libc.munmap, address, size).atexit = False
