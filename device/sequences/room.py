"""How much more the system would let this process have."""

import re
import resource
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

from opstage.device.cpus import cgroup_folders

FRESH_FOR = 0.1
"""Seconds for which a reading stands. A sequence that waits for memory looks again as often."""
_UNKNOWN = 1 << 60


def free_memory() -> int:
    return _reading(int(time.monotonic() / FRESH_FOR))


def read_free_memory(proc: Path = Path("/proc"), root: Path = Path("/sys/fs/cgroup")) -> int:
    """The least that the machine, any cgroup above the process, or its address space has left."""
    return max(0, min(_left(proc, root), default=_UNKNOWN))


@cache
def most_mappings() -> int:
    with suppress(OSError):
        return int(Path("/proc/sys/vm/max_map_count").read_text())
    return _UNKNOWN


@lru_cache(1)
def _reading(_: int) -> int:
    return read_free_memory()


def _left(proc: Path, root: Path) -> Iterator[int]:
    with suppress(OSError, ValueError):
        yield 1024 * _total(proc / "meminfo", "MemAvailable")
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        with suppress(OSError, ValueError):
            yield limit - 1024 * _total(proc / "self/status", "VmSize")
    for folder, unified in cgroup_folders("memory", proc / "self/cgroup", root):
        with suppress(OSError, ValueError):  # No such file, or a limit of "max".
            limit = int(
                (folder / ("memory.max" if unified else "memory.limit_in_bytes")).read_text()
            )
            # Pages of files are given up when memory is short, so they do not count.
            used = "anon|shmem" if unified else "total_rss|total_shmem"
            yield limit - _total(folder / "memory.stat", used)


def _total(table: Path, keys: str) -> int:
    if numbers := re.findall(rf"^(?:{keys}):?\s+(\d+)", table.read_text(), re.M):
        return sum(map(int, numbers))
    raise ValueError(f"{table} has no {keys}")
