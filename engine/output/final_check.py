"""The check of a complete answer against its schema. It may be slow, so it is a deferral."""

from collections.abc import Callable

from callboard.protocols.errors import CallboardError


class FinalCheck:
    """A check that keeps its outcome, even an error, so that the decode thread never repeats a slow one."""

    def __init__(self, passes: Callable[[], bool]) -> None:
        self._passes = passes
        self._outcome: bool | CallboardError | None = None

    def run(self) -> None:
        try:
            self._outcome = self._passes()
        except CallboardError as error:
            self._outcome = error

    def has_passed(self) -> bool:
        if isinstance(self._outcome, CallboardError):
            raise self._outcome
        return self._passes() if self._outcome is None else self._outcome
