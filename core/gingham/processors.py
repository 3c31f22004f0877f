"""How many of the host's processors this process can keep busy."""

from __future__ import annotations

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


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
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in memberships:
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mount, files = "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):  # The first version of control groups.
            mount, files = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A container may be told its path on the host, and yet have its own group as the top one.
        group = PurePosixPath(path.lstrip("/"))
        for level in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # No limit is written "max", or -1.
                text = " ".join((root / mount / level / name).read_text() for name in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield math.ceil(quota / period)
