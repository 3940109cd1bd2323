"""The tasks that the decode thread knows, and the life of their choices: seated, paused and finished."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import assert_never

from msgspec.structs import replace

from callboard.protocols.events import CacheStatus, Finished, FinishReason, SlotStatus, Step, Usage

from ..heap import Rank
from ..log import get_logger
from ..messages import (
    Admit,
    CancelTasks,
    Command,
    EarlyEnd,
    Ended,
    Pause,
    Posted,
    Requeue,
    Results,
    StepReport,
)
from ..policy import AGEING_SECONDS, Job, Policy, aged
from ..tasks import Task, Writer

log = get_logger(__name__)


@dataclass(slots=True, eq=False)
class Group:
    """A task's choices. Those beyond its slots run in later waves."""

    task: Task
    job: Job
    rank: Rank = ((), 0)
    begun: int = 0
    seated: "list[Sequence]" = field(default_factory=list)
    parked: "deque[Sequence]" = field(default_factory=deque)
    aborted_before: bool = False
    outranked_seconds: float = 0.0

    @property
    def remaining(self) -> int:
        return len(self.seated) + len(self.parked) + self.task.n - self.begun


@dataclass(slots=True, eq=False)
class Sequence:
    """One choice. It has tokens known and tokens computed, and steps close the gap."""

    group: Group
    number: int
    tokens: list[int]
    writer: Writer | None = None
    slot: int = -1
    attached: bool = False
    """Whether it has memory. Without, it waits in its slot."""
    computed: int = 0
    streaming: bool = False
    """Whether it has sampled since it was attached."""
    unscored: int | None = None
    """The first position whose logits are still needed for prompt logprobs."""
    checkpoints: list[int] = field(default_factory=list)
    leader: "Sequence | None" = None
    meets_leader_at: int = 0
    passed_over: int = 0
    suspect_until: int = 0
    failures_alone: int = 0
    cached: int = 0
    started_at: float | None = None
    first_token_at: float | None = None

    @property
    def gap(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.group.task.prompt)


class Roster:
    def __init__(
        self,
        slots: int,
        policy: Policy,
        clock: Callable[[], float],
        on_unseat: Callable[[Sequence], None] = lambda sequence: None,
        on_end: Callable[[Task], None] = lambda task: None,
    ) -> None:
        self._policy = policy
        self._clock = clock
        self._on_unseat = on_unseat
        self._on_end = on_end
        self._idle_slots = [SlotStatus(id=slot) for slot in range(slots)]
        self.groups: dict[int, Group] = {}
        self.seated: dict[int, Sequence] = {}
        self.results = Results([])
        self.report = StepReport([], [], [], {})
        self.pauses = 0

    def obey(self, command: Command) -> None:
        match command:
            case Admit():
                self._admit(command)
            case Pause(task):
                self._pause(task)
            case CancelTasks(tasks, reason):
                for serial in tasks:
                    self.end(serial, reason)
            case _:
                assert_never(command)

    def finish(
        self, sequence: Sequence, reason: FinishReason, pooled: list[float] | float | None = None
    ) -> None:
        """Ends one choice, and hands its slot to the group's next."""
        group, slot = sequence.group, sequence.slot
        self._announce_end(sequence, reason, pooled)
        self._unseat(sequence)
        if group.remaining > len(group.seated):
            self._seat_next(group, slot)
            return
        self.report.freed.append((group.task.id, slot))
        if not group.remaining:
            self._close(group)

    def end(self, task: int, reason: EarlyEnd, message: str = "") -> None:
        if group := self.groups.get(task):
            for sequence in [*group.seated, *group.parked]:
                self._announce_end(sequence, reason)
            for sequence in list(group.seated):
                self.report.freed.append((task, sequence.slot))
                self._unseat(sequence)
            self._close(group)
        self.results.items.append(Ended(task, reason, message))

    def fail(self, task: Task, error: Exception) -> None:
        log.error("request failed", request_id=task.request_id, exc_info=error)
        self.end(task.id, "error", f"{type(error).__name__}: {error}")

    def age(self, ran: list[Sequence], seconds: float) -> None:
        """A slot is no promise of cells, or of a place in the batch, so waiting in one ages a task too."""
        if len(ran) == len(self.seated):
            return
        served = {sequence.group for sequence in ran}
        urgent = min([group.job.priority for group in served])
        for group in {sequence.group for sequence in self.seated.values()} - served:
            if group.job.priority > urgent:
                group.outranked_seconds += seconds
                if group.outranked_seconds >= AGEING_SECONDS:
                    group.outranked_seconds = 0.0
                    self._rank(group, aged(group.job, urgent))

    def post(self, step: Step | None, cache: CacheStatus) -> Posted:
        """Hands over all that has happened since the last call."""
        results, self.results = self.results, Results([])
        report = None
        if self.report.freed or self.report.paused or self.report.ended:
            report, self.report = self.report, StepReport([], [], [], {})
        slots = self._idle_slots.copy()
        for slot, sequence in self.seated.items():
            slots[slot] = _describe(sequence)
        return Posted(results, report, step, slots, cache)

    def _admit(self, admit: Admit) -> None:
        task, job = admit.ticket.task, admit.ticket.job
        group = self.groups.setdefault(task.id, Group(task, job))
        self._rank(group, replace(job, priority=min(job.priority, group.job.priority)))
        for slot in admit.slots:
            self._seat_next(group, slot)

    def _rank(self, group: Group, job: Job) -> None:
        group.job, group.rank = job, (self._policy.rank(job), job.serial)

    def _pause(self, task: int) -> None:
        group = self.groups.get(task)
        if group and group.seated:
            self.report.paused.append(Requeue(task, len(group.seated)))
            self.pauses += 1
            for sequence in reversed(group.seated.copy()):
                self._unseat(sequence)
                group.parked.appendleft(sequence)

    def _seat_next(self, group: Group, slot: int) -> None:
        if group.parked:
            sequence = group.parked.popleft()
        else:
            sequence = Sequence(group, group.begun, list(group.task.prompt))
            sequence.unscored = 0 if group.task.scores_prompt else None
            group.begun += 1
        sequence.slot = slot
        group.seated.append(sequence)
        self.seated[slot] = sequence

    def _unseat(self, sequence: Sequence) -> None:
        self._on_unseat(sequence)
        sequence.group.seated.remove(sequence)
        del self.seated[sequence.slot]

    def _close(self, group: Group) -> None:
        del self.groups[group.task.id]
        self.report.ended.append(group.task.id)
        self._on_end(group.task)

    def _announce_end(
        self, sequence: Sequence, reason: FinishReason, pooled: list[float] | float | None = None
    ) -> None:
        task, writer = sequence.group.task, sequence.writer
        if writer:
            self._flush(task, writer, reason)
            reason = writer.finish_reason or reason
        finished = Finished(
            id=task.request_id,
            index=task.first_index + sequence.number,
            finish_reason=reason,
            usage=self._usage(sequence),
            stop_string=writer.stop_string if writer else None,
            embedding=pooled if isinstance(pooled, list) else None,
            score=None if isinstance(pooled, list) else pooled,
        )
        self.results.items.append((task.id, finished))

    def _flush(self, task: Task, writer: Writer, reason: FinishReason) -> None:
        try:
            if writer.finish_reason is None or reason == "error":
                writer.end(reason)
            if delta := writer.drain():
                self.results.items.append((task.id, delta))
        except Exception:
            log.exception("held-back text was lost", request_id=task.request_id)

    def _usage(self, sequence: Sequence) -> Usage:
        now, task = self._clock(), sequence.group.task
        started = now if sequence.started_at is None else sequence.started_at
        first_token = now if sequence.first_token_at is None else sequence.first_token_at
        return Usage(
            prompt_tokens=len(task.prompt),
            completion_tokens=sequence.generated,
            cached_tokens=sequence.cached,
            queue_seconds=started - task.arrival,
            prompt_seconds=first_token - started,
            generation_seconds=now - first_token,
        )


def _describe(sequence: Sequence) -> SlotStatus:
    job = sequence.group.job
    return SlotStatus(
        id=sequence.slot,
        state="generating" if sequence.streaming else "prefill" if sequence.attached else "waiting",
        job=job.serial,
        priority=job.priority,
        prompt_tokens=job.prompt_tokens,
        computed_tokens=sequence.computed,
        generated_tokens=len(sequence.tokens) - job.prompt_tokens,
    )
