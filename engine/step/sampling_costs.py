"""What masking and sampling take for each stream, and which streams a step has time for."""

from .sequence import Sequence


class SamplingCosts:
    def __init__(self, budget: float) -> None:
        self._budget = budget
        self._seconds: dict[Sequence, float] = {}
        """In the order in which they were last sampled."""

    def observe(self, sequence: Sequence, seconds: float) -> None:
        # A rise counts in part, since one slow pick may only have waited for the GIL.
        self._seconds[sequence] = min(seconds, (seconds + self._seconds.pop(sequence, 0.0)) / 2)

    def forget(self, sequence: Sequence) -> None:
        self._seconds.pop(sequence, None)

    def total(self, sequences: list[Sequence]) -> float:
        return sum([self._seconds.get(sequence, 0.0) for sequence in sequences])

    def within_budget(self, sequences: list[Sequence]) -> list[Sequence]:
        """Past the budget, those that take more than an equal part of it go round-robin, and slow each other."""
        if self.total(sequences) <= self._budget:
            return sequences
        part, among = self._budget / len(sequences), set(sequences)
        first, *others = [each for each, seconds in self._seconds.items() if seconds > part and each in among]
        left = self._budget - self._seconds[first]
        for sequence in others:
            if (left := left - self._seconds[sequence]) < 0:
                among.remove(sequence)
        return [sequence for sequence in sequences if sequence in among]
