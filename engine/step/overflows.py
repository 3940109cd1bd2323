"""Answers that have reached the end of the context, while `truncate` could still drop older turns.

A worker makes a shorter prompt. The choice computes that and what it has written, and goes on with the same writer.
"""

from functools import partial

from ..tasks import Window
from .deferrals import Deferral, Deferrals
from .residency import Residency
from .roster import Roster
from .sequence import Sequence


class Overflows:
    def __init__(self, roster: Roster, residency: Residency, deferrals: Deferrals) -> None:
        self._roster = roster
        self._residency = residency
        self._deferrals = deferrals
        self.open: dict[Sequence, Deferral] = {}
        """These have no cells, and get none until they are shorter."""

    def add(self, sequence: Sequence) -> None:
        overflow = sequence.parent.task.overflow
        assert overflow
        self._residency.detach(sequence, resumes=False)
        self._deferrals.add(sequence, partial(overflow.shorten, sequence.generated))
        self.open[sequence] = self._deferrals.open[sequence]

    def settle(self) -> None:
        """One that was paused meanwhile goes on, or ends, when it has a slot again."""
        for sequence, deferral in list(self.open.items()):
            if sequence.state == "ended":
                del self.open[sequence]
            elif sequence.state != "slotless" and sequence not in self._deferrals.open:
                del self.open[sequence]
                self._go_on(sequence, deferral.result)

    def _go_on(self, sequence: Sequence, window: object) -> None:
        answer = sequence.tokens[len(sequence.window.prompt) :]
        saved = len(sequence.window.prompt) - len(window.prompt) if isinstance(window, Window) else 0
        if isinstance(window, Window) and sequence.tokens_left + saved > 0:
            sequence.window, sequence.tokens, sequence.furthest = window, window.prompt + answer, 0
        else:
            self._roster.finish(sequence, "length")
