"""Keeps costly masks, costly sampling and less urgent prompts from slowing the others' streams."""

from collections import defaultdict

from .sequence import RunningTask, Sequence

# What less urgent work gets: writers of the budget, and prompts of the time. Costly writers get no less.
_SMALL_SHARE = 0.25


class Rationing:
    """When the sequences' writers together would overrun the budget, the costly ones take turns in what is left."""

    def __init__(self, step_budget: float) -> None:
        self._budget = step_budget
        self._small_budget = _SMALL_SHARE * step_budget
        self._credit = 0.0

    def choose(self, attached: list[Sequence]) -> list[Sequence]:
        if sum([sequence.write_seconds for sequence in attached]) <= self._small_budget:
            return attached
        costs: defaultdict[RunningTask, float] = defaultdict(float)
        for sequence in attached:
            costs[sequence.parent] += sequence.write_seconds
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
        chosen = [sequence for sequence in attached if sequence.parent in whole or not sequence.write_seconds]
        rationed = [
            sequence for sequence in attached if sequence.parent not in whole and sequence.write_seconds
        ]
        for sequence in sorted(rationed, key=lambda sequence: sequence.wrote_at):
            if self._credit > 0:
                self._credit -= sequence.write_seconds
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
