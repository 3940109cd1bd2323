"""The cores and the memory that this process may really use."""

import ctypes
import os
import platform
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise, takewhile
from pathlib import Path
from typing import NamedTuple

import psutil

# The usual size of a thread's stack, which a process's own limits count although little of it is used.
_STACK_BYTES = 8 * 2**20
# Beside its compute threads, an engine starts about this many.
_OTHER_THREADS = 4


class Processor(NamedTuple):
    name: str
    flags: frozenset[str]
    """Its instruction sets, as Linux names them. Empty on other systems."""


def available_cores(root: Path = Path("/")) -> int:
    """Performance cores within the affinity mask and the cgroup quota.

    Compute threads spin and move in step, so more threads are slower, and so is one on an efficiency core.
    """
    return max(1, min([_physical_cores(root), *_cpu_quotas(root)]))


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that this process can take without swapping, within its container's limit and its own."""
    return max(0, min([int(psutil.virtual_memory().available), *_room_under_limits(root)]))


def obtainable_memory(root: Path = Path("/")) -> int:
    """As `available_memory`, with the machine's free swap. To take more would get some process killed."""
    # psutil warns where it cannot read the counters of swapping, which are not needed here.
    counters = _counters(root / "proc/meminfo")
    swap = 1024 * counters.get("SwapFree:", 0) if sys.platform == "linux" else psutil.swap_memory().free
    return max(0, min([int(psutil.virtual_memory().available) + swap, *_room_under_limits(root)]))


def can_start_threads(count: int) -> bool:
    """Whether so many more threads can run at once. OpenMP ends the process if it cannot start one."""
    tried = threading.Event()
    threads = [threading.Thread(target=tried.wait, name="callboard-probe", daemon=True) for _ in range(count)]
    with suppress(RuntimeError):
        for thread in threads:
            thread.start()
    started = [thread for thread in threads if thread.ident]
    tried.set()
    for thread in started:
        thread.join()
    return len(started) == count


def processor(root: Path = Path("/")) -> Processor:
    fields: dict[str, str] = {}
    # The system computes each core's entry as it is read, so only the first is.
    with suppress(OSError), (root / "proc/cpuinfo").open() as lines:
        for line in takewhile(str.strip, lines):
            key, _, value = line.partition(":")
            fields[key.strip()] = value.strip()
    name = fields.get("model name") or fields.get("CPU part") or platform.processor()
    flags = fields.get("flags") or fields.get("Features") or ""
    return Processor(f"{name} ({platform.machine()})".strip(), frozenset(flags.split()))


def return_freed_memory() -> None:
    """Gives freed memory back to the system. glibc keeps it unless asked, and other allocators lack the call."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


def _room_under_limits(root: Path) -> Iterator[int]:
    for folder in _cgroup_folders(root, "memory"):
        limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            # The group's own figure for its usage includes page cache, which the kernel would give up.
            counters = _counters(folder / "memory.stat")
            names = ("anon", "shmem") if "anon" in counters else ("total_rss", "total_shmem")
            yield int(limit[0]) - sum(counters.get(name, 0) for name in names)
    if sys.platform == "linux":
        process = psutil.Process()
        for kind, counter in ((psutil.RLIMIT_DATA, "data"), (psutil.RLIMIT_AS, "vms")):
            if (most := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                stacks = _STACK_BYTES * (available_cores(root) + _OTHER_THREADS)
                yield most - getattr(process.memory_info(), counter) - stacks


def _counters(path: Path) -> dict[str, int]:
    """The numbers in a file of the kernel's, each under the word before it."""
    return {name: int(number) for name, number in pairwise(_words(path)) if number.isdigit()}


def _physical_cores(root: Path) -> int:
    if not hasattr(os, "sched_getaffinity"):
        return _apple_performance_cores() or psutil.cpu_count(logical=False) or 1
    allowed = os.sched_getaffinity(0)
    fast = allowed - _listed_cpus(root / "sys/devices/cpu_atom/cpus")
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return len({tuple(_words(root / siblings.format(cpu))) or cpu for cpu in fast or allowed})


def _apple_performance_cores() -> int:
    """A Mac's performance cores. Zero on other machines, and on Macs with one kind of core."""
    count, size = ctypes.c_int32(), ctypes.c_size_t(4)
    if sys.platform == "darwin":
        ask = ctypes.CDLL(None).sysctlbyname
        ask(
            b"hw.perflevel0.physicalcpu", ctypes.pointer(count), ctypes.pointer(size), None, ctypes.c_size_t()
        )
    return count.value


def _listed_cpus(path: Path) -> set[int]:
    """The CPUs in a list of the kernel's, such as 0-3,8."""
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
        return path.read_text(errors="replace").split()
    except OSError:
        return []
