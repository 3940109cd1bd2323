"""The cores and the memory that this process may really use."""

import ctypes
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil


def available_cores(root: Path = Path("/")) -> int:
    """Performance cores within the affinity mask and the cgroup quota.

    Compute threads spin and move in step, so more threads are slower, and so is one on an efficiency core.
    """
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


def return_freed_memory() -> None:
    """glibc keeps what was freed in the middle of a heap, unless it is asked. Other allocators lack the call."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


def _physical_cores(root: Path) -> int:
    if not hasattr(os, "sched_getaffinity"):
        return _apple_performance_cores() or psutil.cpu_count(logical=False) or 1
    allowed = os.sched_getaffinity(0)
    fast = allowed - _listed_cpus(root / "sys/devices/cpu_atom/cpus")
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return len({tuple(_words(root / siblings.format(cpu))) or cpu for cpu in fast or allowed})


def _apple_performance_cores() -> int:
    """Zero on other machines, and on Macs with one kind of core."""
    count, size = ctypes.c_int32(), ctypes.c_size_t(4)
    if sys.platform == "darwin":
        ask = ctypes.CDLL(None).sysctlbyname
        ask(
            b"hw.perflevel0.physicalcpu", ctypes.pointer(count), ctypes.pointer(size), None, ctypes.c_size_t()
        )
    return count.value


def _listed_cpus(path: Path) -> set[int]:
    """The kernel writes them as 0-3,8."""
    spans = [span.split("-") for word in _words(path) for span in word.split(",")]
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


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
