"""How many threads this process can keep busy."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

# A cgroup's quota and period, in µs: version 2 has them in one file, and version 1 in two.
_QUOTA_FILES = {"": ("cpu.max",), "cpu": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}


def available_cpus() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, cpu_quota() or cores)


def cpu_quota(root: Path = Path("/")) -> int | None:
    """A container's limit, rounded down: threads that overrun it are all paused until the next period."""
    return min(_quotas(root), default=None)


def _quotas(root: Path) -> Iterator[int]:
    own = root / "proc/self/cgroup"
    for line in os.fsdecode(own.read_bytes()).splitlines() if own.exists() else []:
        _, controllers, group = line.split(":", 2)
        for controller in _QUOTA_FILES.keys() & controllers.split(","):
            # Every group above counts too. A container may see its own group as the topmost.
            for level in (PurePosixPath(group), *PurePosixPath(group).parents):
                folder = root / "sys/fs/cgroup" / controller / level.relative_to("/")
                with suppress(OSError, ValueError):  # no such group here, or "max" for no limit
                    text = " ".join((folder / name).read_text() for name in _QUOTA_FILES[controller])
                    quota_us, period_us = map(int, text.split())
                    if quota_us > 0:
                        yield max(quota_us // period_us, 1)
