"""Runs a call to huggingface_hub on a thread of its own, which the caller can abandon.

The library sleeps between retries and waits for locks without reporting, so nothing could stop it on the caller's
thread. An abandoned call ends at its next `report` or `sleep`.
"""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from ..log import get_logger
from ..progress import Progress

log = get_logger("callboard.models")

T = TypeVar("T")

_REPORT_INTERVAL = 0.1


class Abandoned(BaseException):
    """Ends a call that nobody waits for, past the hub's own handlers."""


class HubCall:
    def __init__(self, stage: str) -> None:
        self.state = (stage, 0, 0)
        self._abandoned = threading.Event()

    def report(self, stage: str, done: int, total: int) -> None:
        self.state = (stage, done, total)
        self.sleep(0)

    def sleep(self, seconds: float) -> None:
        if self._abandoned.wait(seconds):
            raise Abandoned

    def run(self, work: Callable[[], T], progress: Progress) -> T:
        """Calls `progress` on this thread with what `work` last reported, until either ends."""
        result: Future[T] = Future()
        try:
            progress(*self.state)
            threading.Thread(
                target=_work, args=(work, result), name="callboard-download", daemon=True
            ).start()
            while not wait([result], _REPORT_INTERVAL).done:
                progress(*self.state)
        finally:
            self._abandoned.set()
        return result.result()


def _work(work: Callable[[], T], result: Future[T]) -> None:
    thread = threading.get_ident()

    def divert(record: logging.LogRecord) -> bool:
        if record.thread == thread:
            log.info("huggingface_hub reports", report=record.getMessage())
        return record.thread != thread

    # The hub gives its logger a handler that writes to stderr. Other threads' records pass as before.
    handlers = list(logging.getLogger("huggingface_hub").handlers)
    for handler in handlers:
        handler.addFilter(divert)
    try:
        try:
            value = work()
        finally:
            for handler in handlers:
                handler.removeFilter(divert)
    except BaseException as error:
        result.set_exception(error)
    else:
        result.set_result(value)
