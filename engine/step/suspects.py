"""Finds the sequence that makes a decode fail.

After a failure, each of the batch's rows runs alone. Nobody is blamed until it has failed alone, twice.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from callboard.protocols.events import Failed

from ..log import get_logger
from .plan import Part
from .roster import Roster
from .sequence import Sequence

log = get_logger(__name__)

MAX_FAILURES_ALONE = 2


@dataclass(slots=True)
class _Suspicion:
    until: int = 0
    """The position at which the failed row ended."""
    failures_alone: int = 0


class Suspects:
    def __init__(self) -> None:
        self._suspicions = WeakKeyDictionary[Sequence, _Suspicion]()

    def first_among(self, sequences: Iterable[Sequence]) -> Sequence | None:
        """The one to run alone."""
        if not self._suspicions:
            return None
        suspects = (each for each in sequences if each in self._suspicions)
        return next((each for each in suspects if each.computed < self._suspicions[each].until), None)

    def see_failure(self, parts: list[Part], reason: str, roster: Roster) -> None:
        log.error("decode failed", reason=reason, sequences=len(parts))
        for sequence, row, _ in parts:
            suspicion = self._suspicions.setdefault(sequence, _Suspicion())
            suspicion.until = max(suspicion.until, row.start + len(row.tokens))
            suspicion.failures_alone += len(parts) == 1
            if suspicion.failures_alone >= MAX_FAILURES_ALONE:
                roster.end(
                    sequence.parent.task.id,
                    "error",
                    Failed(id=None, code="internal", message=f"decoding failed: {reason}"),
                )

    def see_success(self, parts: list[Part]) -> None:
        for sequence, row, _ in parts if self._suspicions else ():
            if (
                sequence in self._suspicions
                and row.start + len(row.tokens) >= self._suspicions[sequence].until
            ):
                del self._suspicions[sequence]
