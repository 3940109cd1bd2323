"""A pool of threads that goes on working after the main thread has ended.

`ThreadPoolExecutor` refuses work from then on, although the application's other threads may run for days.
"""

import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue

from callboard.protocols.errors import OverloadedError

WorkQueue = SimpleQueue[Callable[[], object] | None]


class ThreadPool:
    """Work must not raise, and may submit more. The threads end on `close`, or when the pool is dropped."""

    def __init__(self, most: int, name: str) -> None:
        self._most = most
        self._name = name
        self._queue = WorkQueue()
        self._idle = threading.Semaphore(0)
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._is_closed = False
        weakref.finalize(self, self._queue.put, None).atexit = False

    def submit(self, work: Callable[[], object]) -> None:
        """Raises `OverloadedError` if the work needs a new thread, and the system has none. A closed pool drops it."""
        with self._lock:
            if self._is_closed:
                return
            # The allocator keeps freed memory for each thread, so there are no more than have been needed at once.
            if not self._idle.acquire(blocking=False) and len(self._threads) < self._most:
                self._start_thread()
            self._queue.put(work)

    def close(self) -> None:
        """Waits for the work that was submitted."""
        with self._lock:
            self._is_closed = True
        self._queue.put(None)
        for thread in self._threads:
            thread.join()

    def _start_thread(self) -> None:
        thread = threading.Thread(target=_serve, args=(self._queue, self._idle), name=self._name, daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            raise no_thread(error) from None
        self._threads.append(thread)


def no_thread(error: RuntimeError) -> OverloadedError:
    return OverloadedError(f"the process has no thread to spare for this request: {error}")


def _serve(queue: WorkQueue, idle: threading.Semaphore) -> None:
    while work := queue.get():
        work()
        # An idle thread must not keep what the work refers to alive.
        del work
        idle.release()
    queue.put(None)
