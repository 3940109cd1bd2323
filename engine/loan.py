"""Keeps a model loaded while other threads use its vocabulary."""

import threading

from callboard.protocols.errors import UnavailableError


class Loan:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._borrowers = 0
        self._recalled = False

    def __enter__(self) -> None:
        with self._changed:
            if self._recalled:
                raise UnavailableError("the engine has stopped")
            self._borrowers += 1

    def __exit__(self, *exception: object) -> None:
        with self._changed:
            self._borrowers -= 1
            self._changed.notify_all()

    def recall(self) -> None:
        """Lends no more, and waits until the model is back."""
        with self._changed:
            self._recalled = True
            self._changed.wait_for(lambda: not self._borrowers)
