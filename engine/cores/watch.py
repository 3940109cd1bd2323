"""The thread that keeps the limit on compute threads up to date while any engine works."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from ..log import get_logger
from .contention import ThreadLimit
from .meter import Meter, usable_cpus

log = get_logger(__name__)

INTERVAL_SECONDS = 0.15
# Reading costs more in a host with many threads, and gets at most this share of one core.
_MAX_OVERHEAD = 0.01


class Watch:
    """Its thread ends when there is nothing to watch, so an idle engine wakes nobody."""

    def __init__(self, on_reading: Callable[[], None]) -> None:
        self._on_reading = on_reading
        self._cpus = len(usable_cpus())
        self._limit = ThreadLimit(self._cpus)
        self._announced = 0
        self._lock = threading.Lock()
        self._running = False
        # For each decode thread, how many threads compute for it and since when.
        self._working: dict[int, tuple[int, float]] = {}
        self._teams: dict[int, int] = {}
        self._asked_seconds = 0.0

    @property
    def limit(self) -> int:
        return max(1, min(self._limit.value, self._cpus - self._announced))

    def announce(self, threads: int) -> None:
        """So many more of our other threads are about to be busy. Readings would show it some steps too late."""
        with self._lock:
            self._announced += threads

    def report(self, thread: int, threads: int) -> None:
        """Says how many threads the decode thread with this native id computes with from now on."""
        with self._lock:
            self._settle()
            self._working.pop(thread, None)
            if threads:
                self._working[thread] = (threads, time.monotonic())
                if not self._running and len(usable_cpus()) > 1:
                    # If no thread can be started, the limit stays as it is until the next report.
                    with suppress(RuntimeError):
                        threading.Thread(target=self._run, name="callboard-cores", daemon=True).start()
                        self._running = True

    def count(self, thread: int, threads: int) -> None:
        """Until the next reading, this thread and its team are ours too."""
        with self._lock:
            self._teams[thread] = threads

    def _settle(self) -> None:
        now = time.monotonic()
        for thread, (threads, since) in self._working.items():
            self._asked_seconds += threads * (now - since)
            self._teams[thread] = max(threads, self._teams.get(thread, 0))
            self._working[thread] = (threads, now)

    def _run(self) -> None:
        try:
            meter, spent = Meter(), 0.0
            while True:
                time.sleep(max(INTERVAL_SECONDS, spent / _MAX_OVERHEAD))
                began = time.thread_time()
                if not self._read(meter):
                    return
                spent = time.thread_time() - began
        except (OSError, psutil.Error):
            # `_running` stays set, so this is not tried again.
            log.warning("cannot see how busy the cores are, so the number of threads is fixed", exc_info=True)

    def _read(self, meter: Meter) -> bool:
        with self._lock:
            self._settle()
            asked, teams = self._asked_seconds, self._teams
            self._asked_seconds, self._teams = 0.0, {}
            self._running = bool(teams)
        if teams:
            self._limit.observe(meter.load(asked, teams))
            self._on_reading()
        return bool(teams)
