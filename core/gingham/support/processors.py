"""How many of the host's processors this process can keep busy, and how much memory it has left."""

from __future__ import annotations

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil


def allowed_processors(process: int = 0) -> set[int]:
    """Return the processors on which a process, by default this one, may run."""
    if sys.platform == "linux":
        return os.sched_getaffinity(process)
    return set(range(os.cpu_count() or 1))


def processor_count() -> int:
    """Threads beyond a container's quota would spend it early, and then all be stopped together."""
    return min([len(allowed_processors()), *quotas()])


def quotas(root: Path = Path("/")) -> Iterator[int]:
    """Yield the limit, in whole processors, of each control group that holds this process."""
    for quota, period in _limits(
        root, "cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    ):
        if quota > 0:
            yield math.ceil(quota / period)


def free_memory(root: Path = Path("/")) -> int:
    """Return the bytes that this process can still take, within any container's limit."""
    files = ["memory.max", "memory.current"], ["memory.limit_in_bytes", "memory.usage_in_bytes"]
    left = [limit - used for limit, used in _limits(root, "memory", *files)]
    return min([psutil.virtual_memory().available, *left])


def _limits(
    root: Path, controller: str, files: list[str], first_version: list[str]
) -> Iterator[tuple[int, int]]:
    """Yield the two numbers in some files, for each control group that holds this process."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in memberships:
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        names = first_version if controllers else files
        # A container may be told its path on the host, and yet have its own group as the top one.
        group = PurePosixPath(path.lstrip("/"))
        for level in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # No limit is written "max", or -1.
                text = " ".join((mount / level / name).read_text() for name in names)
                first, second = map(int, text.split())
                yield first, second
