"""How many cores this process may use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath


def core_limit(root: Path = Path("/")) -> int | None:
    """The cores that CPU affinity and a container's quota leave to this process, or None if they leave it all."""
    cores = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
    limit = min([allowed, *map(math.ceil, _quotas(root))])
    return limit if limit < cores else None


@cache
def usable_cores() -> int:
    """Count the cores that this process may use."""
    return core_limit() or os.cpu_count() or 1


def physical_cores(root: Path = Path("/")) -> int:
    """Count the machine's cores, without their hyperthreads. It is 0 on any system but Linux."""
    return len({path.read_text() for path in root.glob("sys/devices/system/cpu/cpu*/topology/thread_siblings_list")})


def _quotas(root: Path) -> Iterator[float]:
    """Read the quota, in cores, of this process's control groups and of those above them."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 2 names no controller. In a container, the group that is named may be mounted at the top.
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        group = PurePosixPath(path.lstrip("/"))
        for each in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / each
            with suppress(OSError, ValueError):  # No limit is spelled "max", or -1.
                quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
                if quota > 0:
                    yield quota / period
