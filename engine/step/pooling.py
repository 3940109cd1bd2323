"""The steps of a model that embeds or scores.

The library pools each batch by itself, so an input is never split, and nothing is kept between steps.
"""

from callboard.protocols.events import CacheStatus

from ..backend import Row
from ..tasks import Task
from .batching import Part
from .sequence import Sequence
from .stepper import Stepper


class PoolingStepper(Stepper):
    def _plan(self) -> list[Part]:
        waiting = sorted(self.roster.seated.values(), key=lambda sequence: sequence.parent.rank)
        if suspects := [sequence for sequence in waiting if sequence.suspect_until]:
            waiting = suspects[:1]
        # Attention is computed over the whole batch and then masked, so a larger one is slower per token.
        room = self.backend.traits.efficient_batch
        parts: list[Part] = []
        for sequence in waiting:
            count = len(sequence.tokens)
            if parts and count > room:
                continue
            room -= count
            if not sequence.attached:
                sequence.change("attach")
            sequence.started_at = self.clock()
            parts.append(Part(sequence, Row(sequence.slot, 0, sequence.tokens, count)))
        return parts

    def _take_outputs(self, parts: list[Part], seconds: float) -> list[int]:
        for sequence, row, _ in parts:
            self.roster.finish(sequence, "stop", self.backend.pooled(row.seq, sequence.parent.task.normalize))
        self.backend.clear()
        return [0] * len(parts)

    def _lose_memory(self) -> None:
        self.backend.clear()

    def _leave_slot(self, sequence: Sequence) -> None:
        if sequence.attached:
            sequence.change("detach")

    def _forget_task(self, task: Task) -> None:
        pass

    def _cache_status(self) -> CacheStatus:
        return CacheStatus(cells=self.backend.traits.cells)
