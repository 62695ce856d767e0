"""How many threads this process can keep busy."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def usable_cpus(
    membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> int:
    """The CPUs in the affinity mask, capped by each cgroup quota above the process."""
    return max(1, min([len(os.sched_getaffinity(0)), *_quotas(membership, root)]))


def cgroup_folders(controller: str, membership: Path, root: Path) -> Iterator[tuple[Path, bool]]:
    """Each group above the process that may limit this, and whether it is of cgroup v2."""
    lines = []
    with suppress(OSError):
        lines = membership.read_text().splitlines()
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controllers and controller not in controllers.split(","):
            continue
        # A container sees its own group as the root, so the lower folders may not exist.
        for folder in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents):
            yield root / controllers / folder, not controllers


def _quotas(membership: Path, root: Path) -> Iterator[int]:
    for folder, unified in cgroup_folders("cpu", membership, root):
        files = ("cpu.max",) if unified else ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        with suppress(OSError, ValueError):  # No such file, or a quota of "max".
            quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
            if quota > 0:
                yield math.ceil(quota / period)
