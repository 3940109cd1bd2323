"""The thread that takes slow work for single choices off the decode thread."""

import time
from contextlib import suppress

from callboard.engine.loan import Loan
from callboard.engine.step.chores import Chores

from ..threads import Threads


class ChoreThread:
    """It starts with the first chore."""

    def __init__(self, chores: Chores, model: Loan) -> None:
        self._chores = chores
        self._model = model
        self._thread = Threads(1, "callboard-chores")
        chores.call_worker = lambda: self._thread.submit(self._do_one)

    def join(self) -> None:
        """Returns at once after the model has been recalled."""
        self._thread.join()

    def _do_one(self) -> None:
        if chore := self._chores.take():
            started = time.monotonic()
            # The writer repeats work that has failed, and then its request fails with the cause.
            with suppress(BaseException), self._model:
                chore.work()
            self._chores.finish(chore, time.monotonic() - started)
