"""A pool of threads that goes on working after the main thread has ended.

`ThreadPoolExecutor` refuses work from then on, although the application's other threads may run for days.
"""

import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue

from callboard.protocols.errors import OverloadedError

Jobs = SimpleQueue[Callable[[], object] | None]


class Threads:
    """A job must not raise, and may submit another. The threads end on `stop`, or when this is dropped."""

    def __init__(self, most: int, name: str) -> None:
        self._unstarted = threading.Semaphore(most)
        self._name = name
        self._jobs = Jobs()
        self._idle = threading.Semaphore(0)
        self._threads: list[threading.Thread] = []
        weakref.finalize(self, self._jobs.put, None).atexit = False

    def submit(self, job: Callable[[], object]) -> None:
        """Raises `OverloadedError` if the job needs a new thread, and the system has none to give."""
        # The allocator keeps freed memory for each thread, so there are no more than have been needed at once.
        if not self._idle.acquire(blocking=False) and self._unstarted.acquire(blocking=False):
            thread = threading.Thread(
                target=_serve, args=(self._jobs, self._idle), name=self._name, daemon=True
            )
            try:
                thread.start()
            except RuntimeError as error:
                self._unstarted.release()
                raise no_thread(error) from None
            self._threads.append(thread)
        self._jobs.put(job)

    def stop(self) -> None:
        self._jobs.put(None)

    def join(self) -> None:
        self.stop()
        for thread in self._threads:
            thread.join()


def no_thread(error: RuntimeError) -> OverloadedError:
    return OverloadedError(f"the process has no thread to spare for this request: {error}")


def _serve(jobs: Jobs, idle: threading.Semaphore) -> None:
    while job := jobs.get():
        job()
        # An idle thread must not keep the job's owner alive.
        del job
        idle.release()
    jobs.put(None)
