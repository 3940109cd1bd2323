"""The threads that take slow work for single choices off the decode thread."""

import time
from contextlib import suppress

from callboard.engine.loan import Loan
from callboard.engine.step.chores import MAX_AT_ONCE, Chores
from callboard.protocols.errors import OverloadedError

from ..threads import Threads


class ChoreThreads:
    """They start when they are needed."""

    def __init__(self, chores: Chores, model: Loan) -> None:
        self._chores = chores
        self._model = model
        self._threads = Threads(MAX_AT_ONCE, "callboard-chores")
        chores.call_worker = self._call_worker

    def join(self) -> None:
        """Returns at once after the model has been recalled."""
        self._threads.join()

    def _call_worker(self) -> None:
        try:
            self._threads.submit(self._work)
        except OverloadedError:
            # With no thread to be had, the other streams have to wait.
            self._work()

    def _work(self) -> None:
        while chore := self._chores.take():
            started = time.monotonic()
            # The writer repeats work that has failed, and then its request fails with the cause.
            with suppress(BaseException), self._model:
                chore.result = chore.work()
            self._chores.finish(chore, time.monotonic() - started)
