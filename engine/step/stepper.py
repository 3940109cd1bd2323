"""One pass of the decode thread.

This is continuous batching, also called iteration-level scheduling: who is in the batch is decided anew for every
decode. A pass reads the gate's inbox, waits for the cores, has its runner plan a step, publishes the plan so that a
cancel can abort it, computes it, has the runner apply the outcome, and returns all that happened as one message.
"""

from collections.abc import Callable
from typing import Literal, Protocol

from callboard.protocols.events import CacheStatus, Step, StepPart

from ..backend import Outcome
from ..messages import Posted
from .gate import RunningRow
from .plan import Part, Plan, mean_depth
from .roster import Counts, Roster
from .sequence import RunningTask
from .setup import StepSetup

# Or a flood of cancels could keep the others from being decoded.
MAX_EARLY_POSTS = 4
_ASK_AGAIN_SECONDS = 0.25
_Kind = Literal["encode", "prefill", "generate"]
_KINDS: dict[str, _Kind] = {"encoding": "encode", "generating": "generate"}


class Runner(Protocol):
    """What differs between a model that writes text and one that embeds or scores."""

    roster: Roster
    is_stalled: bool
    """Every sequence waits for another thread, which will wake the gate."""

    def catch_up(self) -> None:
        """Takes in what other threads have done since the last pass."""

    def plan(self) -> Plan | None: ...

    def compute(self, plan: Plan) -> tuple[Outcome, float]:
        """Returns the seconds that it took too."""

    def apply(self, plan: Plan, outcome: Outcome, seconds: float) -> list[int]:
        """Returns how many drafted tokens of each part were right."""

    def cache_status(self) -> CacheStatus: ...

    def close(self) -> None: ...


class Stepper:
    def __init__(self, setup: StepSetup, runner: Runner) -> None:
        self.backend, self.costs, self.gate = setup.backend, setup.costs, setup.gate
        self.times, self.core_lock = setup.times, setup.core_lock
        self.runner, self.roster = runner, runner.roster
        self._clock = setup.clock
        self._steps = 0
        self._early_posts = 0
        self._lacks_cores = False
        """Only work ahead is left, and another engine has the cores."""
        self._unused_priority: int | None = None
        """We hold the cores at this priority and have not decoded yet. Asking again would give them away."""

    @property
    def busy(self) -> bool:
        """Otherwise the thread sleeps until the gate is woken."""
        return bool(self.roster.in_slots) and not (self.runner.is_stalled or self._lacks_cores)

    def step(self, before_computing: Callable[[float], None] = lambda _: None) -> Posted:
        """`before_computing` is told how many seconds the planned step should take."""
        self._lacks_cores = False
        self._read_inbox()
        if self.busy and not self._should_post_early:
            self._acquire_cores()
        if self._lacks_cores:
            self.gate.rest()
            self.gate.wake(_ASK_AGAIN_SECONDS)
            return self._post(None)
        if self._should_post_early:
            self._early_posts += 1
            return self._post(None)
        self._early_posts, self._unused_priority = 0, None
        plan = self.runner.plan()
        step = self._run(plan, before_computing) if plan else None
        if not (plan and self.busy):
            self.release_cores()
        if not self.busy:
            self.gate.rest()
        return self._post(step)

    def release_cores(self) -> None:
        self._unused_priority = None
        self.core_lock.release()

    def close(self) -> None:
        """From here on the gate leaves the abort flag alone, which is about to be freed."""
        self.gate.retire()
        self.gate.rest()
        self.release_cores()
        self.runner.close()

    def _run(self, plan: Plan, before_computing: Callable[[float], None]) -> Step | None:
        parts = plan.parts
        before_computing(plan.expected_seconds)
        if not self.gate.publish(list(map(_running_row, parts)), plan.expected_seconds):
            return None
        started, kinds = self._clock(), [_KINDS.get(part.sequence.state, "prefill") for part in parts]
        try:
            outcome, seconds = self.runner.compute(plan)
        finally:
            self.gate.retire()
        if outcome == "ok":
            self._count_service(parts, seconds)
        if plan.key.work != "encode":
            self._learn(parts, outcome, seconds)
        accepted = self.runner.apply(plan, outcome, seconds)
        self._steps += 1
        counts, self.roster.counts = self.roster.counts, Counts()
        return Step(
            number=self._steps,
            started=started,
            seconds=seconds,
            outcome=outcome,
            parts=list(map(_describe, parts, kinds, accepted)),
            cached_tokens=counts.cached_tokens,
            ahead_tokens_used=counts.ahead_tokens_used,
            pauses=counts.pauses,
        )

    @property
    def _should_post_early(self) -> bool:
        """The wait for the cores and the next decode may take seconds, and ended callers have no part in them."""
        return self.busy and self.roster.results.has_endings and self._early_posts < MAX_EARLY_POSTS

    def _acquire_cores(self) -> None:
        sequences = self.roster.in_slots.values()
        priority = min([sequence.priority for sequence in sequences])
        if priority != self._unused_priority:
            tokens = min(self.backend.traits.efficient_batch, sum([sequence.gap for sequence in sequences]))
            if self.core_lock.acquire(priority, self.gate.make_way, self.costs.seconds(max(1, tokens), 0)):
                self._unused_priority = priority
                # The wait may have been long.
                self._read_inbox()
            else:
                self._lacks_cores = True

    def _post(self, step: Step | None) -> Posted:
        return self.roster.post(step, self.runner.cache_status(), self.core_lock.threads)

    def _read_inbox(self) -> None:
        for command in self.gate.take():
            self.roster.handle(command)
        self.runner.catch_up()

    def _learn(self, parts: list[Part], outcome: Outcome, seconds: float) -> None:
        for running in {part.sequence.parent for part in parts}:
            running.steps_lost = running.steps_lost + 1 if outcome == "aborted" else 0
        if outcome == "ok":
            self.costs.observe(*mean_depth(parts), seconds)

    def _count_service(self, parts: list[Part], seconds: float) -> None:
        counts: dict[RunningTask, tuple[int, int]] = {}
        for sequence, row, drafted in parts:
            end = row.start + len(row.tokens) - drafted if row.tokens else 0
            repeated, total = counts.get(sequence.parent, (0, 0))
            repeated += max(0, min(end, sequence.furthest) - row.start)
            counts[sequence.parent] = repeated, total + max(1, end - row.start)
            sequence.furthest = max(sequence.furthest, end)
        for running, (repeated, total) in counts.items():
            self.roster.serve(running, seconds, seconds * repeated / total)


def _running_row(part: Part) -> RunningRow:
    sequence, running = part.sequence, part.sequence.parent
    tokens = len(part.row.tokens) or sequence.stretch
    return RunningRow(running.task.id, tokens, sequence.gap, running.job.priority, running.steps_lost)


def _describe(part: Part, kind: _Kind, accepted: int) -> StepPart:
    return StepPart(
        slot=part.row.seq,
        job=part.sequence.parent.task.id,
        kind=kind,
        tokens=len(part.row.tokens),
        drafted=part.drafted,
        accepted=accepted,
        ahead=part.sequence.parent.task.ahead,
    )
