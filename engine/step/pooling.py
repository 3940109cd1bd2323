"""The steps of a model that embeds or scores.

The library pools each batch by itself, so an input is never split, and nothing is kept between steps.
"""

import math
from itertools import groupby

from callboard.protocols.events import CacheStatus

from ..backend import Outcome, Row
from ..fair import FairShares, Flow
from .plan import Part, Plan, mean_depth
from .roster import Roster
from .sequence import Change, Sequence
from .setup import StepSetup
from .suspects import Suspects


class PoolingRunner:
    is_stalled = False

    def __init__(self, setup: StepSetup) -> None:
        self._setup = setup
        self._backend = setup.backend
        self._suspects = Suspects()
        self._tokens = FairShares(self._backend.traits.efficient_batch, setup.policy.weight)
        self.roster = Roster(setup.slots, setup.policy, setup.clock, _detach, lambda task: None)

    def catch_up(self) -> None:
        pass

    def plan(self) -> Plan | None:
        waiting = sorted(self.roster.in_slots.values(), key=lambda sequence: sequence.parent.rank)
        if not waiting:
            return None
        suspect, most_urgent = self._suspects.first_among(waiting), waiting[0].priority
        # Attention is computed over the whole batch and then masked, so a larger one is slower per token.
        room = self._backend.traits.efficient_batch
        parts: list[Part] = []
        for sequence in [suspect] if suspect else self._in_fair_order(waiting):
            count = len(sequence.tokens)
            if parts and count > room:
                continue
            room -= count
            if not sequence.attached:
                sequence.change("attach")
            sequence.started_at = self._setup.clock()
            parts.append(Part(sequence, Row(sequence.slot, 0, sequence.tokens, count)))
        return Plan(parts, {most_urgent: self._setup.costs.seconds(*mean_depth(parts))})

    def _in_fair_order(self, waiting: list[Sequence]) -> list[Sequence]:
        """First the input of each less urgent priority that has earned one, then all of the most urgent."""
        shares = self._tokens
        tags: dict[Sequence, float] = {}
        finish: dict[Flow, float] = {}
        shares.set_waiting(dict.fromkeys([sequence.flow for sequence in waiting]))
        for sequence in waiting:
            flow = sequence.flow
            tags[sequence] = finish[flow] if flow in finish else shares.tag(flow)
            finish[flow] = tags[sequence] + len(sequence.tokens) / shares.weight(flow.tenant)
        ordered = sorted(waiting, key=lambda sequence: (sequence.priority, tags[sequence]))
        urgent, *others = [list(level) for _, level in groupby(ordered, lambda sequence: sequence.priority)]
        return [first for first, *_ in others if shares.affords(first.priority, len(first.tokens))] + urgent

    def compute(self, plan: Plan) -> tuple[Outcome, float]:
        return self._backend.decode([part.row for part in plan.parts])

    def apply(self, plan: Plan, outcome: Outcome, seconds: float) -> list[int]:
        if outcome == "ok":
            for sequence, row, _ in plan.parts:
                self._tokens.charge(sequence.flow, len(row.tokens))
                task = sequence.parent.task
                pooled = self._backend.pooled(row.seq, task.normalize)
                if isinstance(pooled, list) and task.dimensions:
                    pooled = _shortened(pooled, task.dimensions, task.normalize)
                self.roster.finish(sequence, "stop", pooled)
        elif outcome == "failed":
            self._suspects.see_failure(plan.parts, self._backend.last_error, self.roster)
        if outcome != "aborted":
            self._backend.clear()
        return [0] * len(plan.parts)

    def cache_status(self) -> CacheStatus:
        return CacheStatus(cells=self._backend.traits.cells)

    def close(self) -> None:
        pass


def _shortened(vector: list[float], dimensions: int, normalize: bool) -> list[float]:
    length = math.hypot(*vector[:dimensions]) if normalize else 1.0
    return [value / (length or 1.0) for value in vector[:dimensions]]


def _detach(sequence: Sequence, change: Change) -> None:
    if sequence.attached:
        sequence.change("detach")
