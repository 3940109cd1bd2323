"""One pass of the decode thread: read the inbox, plan, decode, take the outputs, and post one message."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Self

from msgspec import Struct

from callboard.protocols.events import CacheStatus, Step, StepPart

from ..backend import Backend, Outcome, Turn
from ..costs import StepCosts
from ..log import get_logger
from ..messages import Posted
from ..policy import Policy
from ..settings import Settings
from ..tasks import Task
from .batching import Part, mean_depth
from .chores import Chores
from .gate import Gate, RunningRow
from .roster import Roster
from .sequence import RunningTask, Sequence

log = get_logger(__name__)

MAX_FAILURES_ALONE = 2
# Or a flood of cancels could keep the others from being decoded.
MAX_EARLY_POSTS = 4


class StepperSettings(Struct, frozen=True, kw_only=True):
    slots: int
    policy: Policy
    step_budget: float
    host_cache_bytes: int = 0

    @classmethod
    def of(cls, settings: Settings, slots: int, host_cache_bytes: int = 0) -> Self:
        return cls(
            slots=slots,
            policy=settings.scheduling_policy(),
            step_budget=settings.step_budget,
            host_cache_bytes=host_cache_bytes,
        )


class Stepper(ABC):
    def __init__(self, backend: Backend, settings: StepperSettings, clock: Callable[[], float]) -> None:
        self.backend = backend
        self.clock = clock
        self.costs = StepCosts(backend.traits)
        self.gate = Gate(backend, settings.step_budget, clock)
        self.roster = Roster(settings.slots, settings.policy, clock, self._leave_slot, self._forget_task)
        self.chores = Chores(settings.step_budget, self.gate.wake)
        self.turn = Turn()
        self._steps = 0
        self._cached_tokens = 0
        self._early_posts = 0
        self._unused_turn: int | None = None
        """The priority of a turn that has had no step yet. To take it again would give way to a waiting equal."""

    @property
    def busy(self) -> bool:
        return bool(self.roster.seated)

    def step(self) -> Posted:
        self._read_inbox()
        if self.busy and not self._should_post_early:
            self._take_turn()
        if self._should_post_early:
            self._early_posts += 1
            return self._post(None)
        self._early_posts, self._unused_turn = 0, None
        parts = self._plan()
        step = self._run(parts) if parts else None
        if not (parts and self.busy):
            self.release_turn()
        if not self.busy:
            self.gate.rest()
        return self._post(step)

    def release_turn(self) -> None:
        self._unused_turn = None
        self.turn.release()

    @property
    def _should_post_early(self) -> bool:
        """The wait for the cores and the next decode may take seconds, and ended callers have no part in them."""
        return self.busy and self.roster.has_endings and self._early_posts < MAX_EARLY_POSTS

    def _take_turn(self) -> None:
        priority = min([sequence.parent.job.priority for sequence in self.roster.seated.values()])
        if priority != self._unused_turn:
            self.turn.take(priority, self.gate.make_way)
            self._unused_turn = priority
            # The wait may have been long.
            self._read_inbox()

    def _post(self, step: Step | None) -> Posted:
        return self.roster.post(step, self._cache_status(), self.turn.threads)

    def _read_inbox(self) -> None:
        for command in self.gate.take():
            self.roster.handle(command)
        self._catch_up()

    def _run(self, parts: list[Part]) -> Step | None:
        rows = [part.row for part in parts]
        tokens, depth = mean_depth(rows)
        if not self.gate.publish([_running_row(part) for part in parts], self.costs.seconds(tokens, depth)):
            return None
        started = self.clock()
        try:
            outcome, seconds = self._decode(parts)
        finally:
            self.gate.retire()
        self._count_service(parts, seconds, outcome == "ok")
        streaming = [part.sequence.state == "generating" for part in parts]
        accepted = [0] * len(parts)
        for running in {part.sequence.parent for part in parts}:
            running.steps_lost = running.steps_lost + 1 if outcome == "aborted" else 0
        if outcome == "aborted":
            for part in parts:
                part.sequence.longest_chunk = 0
                part.sequence.parent.was_outranked |= self.gate.outranked
        elif outcome == "ok":
            longest = max(rows, key=lambda row: len(row.tokens))
            self.costs.observe(tokens, depth, seconds, longest.start + len(longest.tokens))
            accepted = self._take_outputs(parts, seconds)
        elif outcome == "failed":
            self._recover(parts)
        return self._record(started, seconds, outcome, list(map(_describe, parts, streaming, accepted)))

    def _decode(self, parts: list[Part]) -> tuple[Outcome, float]:
        return self.backend.decode([part.row for part in parts])

    def _record(self, started: float, seconds: float, outcome: Outcome, parts: list[StepPart]) -> Step:
        self._steps += 1
        cached, self._cached_tokens = self._cached_tokens, 0
        pauses, self.roster.pauses = self.roster.pauses, 0
        return Step(
            number=self._steps,
            started=started,
            seconds=seconds,
            outcome=outcome,
            parts=parts,
            cached_tokens=cached,
            pauses=pauses,
        )

    def _count_service(self, parts: list[Part], seconds: float, computed: bool) -> None:
        advanced: dict[RunningTask, bool] = {}
        for sequence, row, drafted in parts:
            end = row.start + len(row.tokens) - drafted
            advanced.setdefault(sequence.parent, False)
            if computed and end > sequence.furthest:
                if sequence.number and not sequence.generated:
                    # The queue charges a prompt once, but each further choice computes some of it again.
                    self.roster.service(sequence.parent).tokens += end - max(row.start, sequence.furthest)
                sequence.furthest, advanced[sequence.parent] = end, True
        for running, did_advance in advanced.items():
            self.roster.service(running).add_seconds(seconds, did_advance)

    def _recover(self, parts: list[Part]) -> None:
        """Nobody is blamed for a failed decode until it has failed alone, twice."""
        log.error("decode failed", reason=self.backend.last_error, sequences=len(parts))
        self._lose_memory()
        for sequence, row, _ in parts:
            sequence.suspect_until = max(sequence.suspect_until, row.start + len(row.tokens))
            sequence.failures_alone += len(parts) == 1
            if sequence.failures_alone >= MAX_FAILURES_ALONE:
                self.roster.end(
                    sequence.parent.task.id, "error", f"decoding failed: {self.backend.last_error}"
                )

    def _catch_up(self) -> None:  # noqa: B027
        """Takes in what other threads have done since the last pass."""

    @abstractmethod
    def _plan(self) -> list[Part]: ...

    @abstractmethod
    def _take_outputs(self, parts: list[Part], seconds: float) -> list[int]:
        """Returns how many drafted tokens of each part were right."""

    @abstractmethod
    def _lose_memory(self) -> None: ...

    @abstractmethod
    def _leave_slot(self, sequence: Sequence) -> None: ...

    @abstractmethod
    def _forget_task(self, task: Task) -> None: ...

    @abstractmethod
    def _cache_status(self) -> CacheStatus: ...


def _running_row(part: Part) -> RunningRow:
    running = part.sequence.parent
    return RunningRow(
        running.task.id, len(part.row.tokens), part.sequence.gap, running.job.priority, running.steps_lost
    )


def _describe(part: Part, streaming: bool, accepted: int) -> StepPart:
    return StepPart(
        slot=part.row.seq,
        job=part.sequence.parent.task.id,
        kind="generate" if streaming else "prefill",
        tokens=len(part.row.tokens),
        drafted=part.drafted,
        accepted=accepted,
    )
