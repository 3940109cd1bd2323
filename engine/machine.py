"""The cores and the memory that this process may really use."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil


def available_cores(root: Path = Path("/")) -> int:
    """Physical cores within the affinity mask and the cgroup quota. Compute threads spin, so more is slower."""
    return max(1, min([_physical_cores(root), *_cpu_quotas(root)]))


def available_memory(root: Path = Path("/")) -> int:
    spare = [int(psutil.virtual_memory().available)]
    for folder in _cgroup_folders(root, "memory"):
        limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            # The group's own figure for its usage includes page cache, which the kernel would give up.
            stat = _words(folder / "memory.stat")
            counters = dict(zip(stat[::2], stat[1::2], strict=False))
            spare.append(int(limit[0]) - int(counters.get("anon") or counters.get("total_rss") or 0))
    return max(0, min(spare))


def _physical_cores(root: Path) -> int:
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return len({tuple(_words(root / siblings.format(cpu))) or cpu for cpu in os.sched_getaffinity(0)})


def _cpu_quotas(root: Path) -> Iterator[int]:
    for folder in _cgroup_folders(root, "cpu"):
        words = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(
            folder / "cpu.cfs_period_us"
        )
        if len(words) == 2 and words[0].isdigit():
            yield int(words[0]) // int(words[1])


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and those above it, in cgroup versions 1 and 2."""
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            path = Path(group.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / part for part in (path, *path.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
