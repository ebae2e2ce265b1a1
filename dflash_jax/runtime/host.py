"""The host's memory that this process may use."""

import contextlib
from pathlib import Path

import psutil

_GROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def available_bytes() -> int:
    """Containers and schedulers set limits that the system's own figure leaves out."""
    own = psutil.Process().memory_info().rss
    return max(min([psutil.virtual_memory().available, *(x - own for x in _limits())]), 0)


def _limits() -> list[int]:
    """Those of this process's control groups and their parents, in either version."""
    limits = []
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        for folder in (inner := Path(group.lstrip("/")), *inner.parents):
            with contextlib.suppress(OSError, ValueError):  # it has none, or says "max"
                limits.append(int((_GROUPS / controllers / folder / name).read_text()))
    return limits
