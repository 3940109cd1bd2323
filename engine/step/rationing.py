"""Keeps costly masks, costly sampling and less urgent prompts from slowing the others' streams."""

from collections import defaultdict

from .sequence import RunningTask, Sequence

# What less urgent work gets: writers of the budget, and prompts of the time. Costly writers get no less.
_SMALL_SHARE = 0.25


class Rationing:
    """When the sequences' writers together would overrun the budget, the costly ones go round-robin in what is left."""

    def __init__(self, budget: float) -> None:
        self._budget = budget
        self._small_budget = _SMALL_SHARE * budget
        self._credit = 0.0
        self._sampled_at: dict[Sequence, float] = {}
        self.seconds: dict[Sequence, float] = {}
        """What masking and sampling a step's tokens takes each sequence that has cells."""

    def observe(self, sequence: Sequence, seconds: float, now: float) -> None:
        # A rise counts in part, since one slow pick may only have waited for the GIL.
        self.seconds[sequence] = min(seconds, (seconds + self.seconds.get(sequence, 0.0)) / 2)
        self._sampled_at[sequence] = now

    def forget(self, sequence: Sequence) -> None:
        self.seconds.pop(sequence, None)
        self._sampled_at.pop(sequence, None)

    def choose(self, attached: list[Sequence]) -> list[Sequence]:
        seconds = {sequence: self.seconds.get(sequence, 0.0) for sequence in attached}
        if sum(seconds.values()) <= self._small_budget:
            return attached
        costs: defaultdict[RunningTask, float] = defaultdict(float)
        for sequence in attached:
            costs[sequence.parent] += seconds[sequence]
        # The cheapest of the most urgent waits for nobody, whatever it costs.
        first, *others = sorted(costs, key=lambda running: (running.job.priority, costs[running]))
        whole, left = {first}, self._budget
        for running in others:
            if running.job.priority > first.job.priority:
                left = min(left, self._small_budget)
            if costs[running] <= left:
                whole.add(running)
                left -= costs[running]
        self._credit = min(self._budget, self._credit + max(left, self._small_budget))
        chosen = [sequence for sequence in attached if sequence.parent in whole or not seconds[sequence]]
        rationed = [sequence for sequence in attached if sequence.parent not in whole and seconds[sequence]]
        for sequence in sorted(rationed, key=self._sampled_at.__getitem__):
            if self._credit > 0:
                self._credit -= seconds[sequence]
                chosen.append(sequence)
        return chosen


class PromptAllowance:
    """The time that prompts may take from a more urgent stream. A chunk cannot be small, so they save up for one."""

    def __init__(self) -> None:
        self._saved = 0.0

    def affords(self, chunk_seconds: float, stream_seconds: float) -> bool:
        """Called once for each step that has a chunk to add."""
        self._saved += stream_seconds * _SMALL_SHARE / (1 - _SMALL_SHARE)
        if self._saved < chunk_seconds:
            return False
        self._saved = 0.0
        return True
