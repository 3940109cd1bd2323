"""The tasks that the decode thread knows, and the life of their choices: in a slot, paused and finished."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import assert_never

from msgspec.structs import replace

from callboard.protocols.errors import CallboardError, failure_from
from callboard.protocols.events import CacheStatus, Failed, Finished, FinishReason, SlotStatus, Step, Usage

from ..log import get_logger
from ..messages import (
    Admit,
    CancelTasks,
    Command,
    EarlyEnd,
    Ended,
    EndWave,
    Pause,
    Posted,
    Reprioritise,
    Requeue,
    Results,
    Service,
    StepReport,
)
from ..policy import QUANTUM_SECONDS, Job, Policy
from ..tasks import Task, Window, Writer
from .sequence import Change, RunningTask, Sequence

log = get_logger(__name__)


# How old the count of a job's generated tokens may be.
REPORT_SECONDS = 0.5
_RECOMPUTE_FACTOR = 2


@dataclass(slots=True)
class Counts:
    """What has happened since the last step."""

    cached_tokens: int = 0
    ahead_tokens_used: int = 0
    pauses: int = 0


class Roster:
    def __init__(
        self,
        slots: int,
        policy: Policy,
        clock: Callable[[], float],
        on_vacate: Callable[[Sequence, Change], None],
        on_end: Callable[[Task], None],
    ) -> None:
        self._policy = policy
        self._clock = clock
        self._on_vacate = on_vacate
        self._on_end = on_end
        self._idle_slots = [SlotStatus(id=slot) for slot in range(slots)]
        self.tasks: dict[int, RunningTask] = {}
        self.in_slots: dict[int, Sequence] = {}
        self.results = Results([])
        self.report = StepReport([], [], [], {})
        self.counts = Counts()
        self._served: dict[int, RunningTask] = {}
        self._report_due = 0.0

    def handle(self, command: Command) -> None:
        match command:
            case Admit():
                self._admit(command)
            case Pause(task):
                self._pause(task)
            case EndWave(task):
                if running := self.tasks.get(task):
                    running.last_wave = True
            case Reprioritise(task, priority):
                if running := self.tasks.get(task):
                    self._rank(running, replace(running.job, priority=priority))
            case CancelTasks(tasks, reason):
                for serial in tasks:
                    self.end(serial, reason)
            case _:
                assert_never(command)

    def finish(
        self, sequence: Sequence, reason: FinishReason, pooled: list[float] | float | None = None
    ) -> None:
        """Ends one choice, and hands its slot to the task's next."""
        running, slot = sequence.parent, sequence.slot
        self._announce_end(sequence, reason, pooled)
        self._vacate(sequence, "end")
        if running.remaining > len(running.in_slots) and not running.last_wave:
            self._assign_next(running, slot)
            return
        self.report.freed.append((running.task.id, slot))
        if not running.remaining:
            self._close(running)
        elif not running.in_slots:
            self._requeue(running)

    def end(self, task: int, reason: EarlyEnd, failure: Failed | None = None) -> None:
        if running := self.tasks.get(task):
            for sequence in [*running.in_slots, *running.paused]:
                self._announce_end(sequence, reason)
            for sequence in list(running.in_slots):
                self.report.freed.append((task, sequence.slot))
                self._vacate(sequence, "end")
            for sequence in running.paused:
                sequence.change("end")
            self._close(running)
        self.results.items.append(Ended(task, reason, failure))

    def fail(self, task: Task, error: Exception) -> None:
        log.error("request failed", request_id=task.request_id, exc_info=error)
        ours = (
            error if isinstance(error, CallboardError) else CallboardError(f"{type(error).__name__}: {error}")
        )
        self.end(task.id, "error", replace(failure_from(ours, None), code="internal"))

    def serve(self, running: RunningTask, seconds: float, recomputing: float = 0.0) -> None:
        """`recomputing` lost cells lengthens a quantum, so that most time goes to progress, whoever preempts."""
        self._served[running.task.id] = running
        before = _service(running)
        running.protection_left -= seconds
        if running.quantum_left > 0:
            running.quantum_left += _RECOMPUTE_FACTOR * recomputing - (seconds - recomputing)
        if _service(running) != before:
            self._report_due = 0.0

    def post(self, step: Step | None, cache: CacheStatus, threads: int) -> Posted:
        """Hands over all that has happened since the last call."""
        results, self.results = self.results, Results([])
        report = None
        if self.report.changes_slots or (self._served and self._clock() >= self._report_due):
            while self._served:
                task, running = self._served.popitem()
                self.report.served[task] = _service(running)
            self._report_due = self._clock() + REPORT_SECONDS
            report, self.report = self.report, StepReport([], [], [], {})
        slots = self._idle_slots.copy()
        for slot, sequence in self.in_slots.items():
            slots[slot] = _describe(sequence)
        return Posted(results, report, step, slots, cache, threads)

    def _admit(self, admit: Admit) -> None:
        running = self.tasks.setdefault(admit.task.id, RunningTask(admit.task, admit.job))
        running.quantum_left, running.last_wave = QUANTUM_SECONDS, False
        running.protection_left = QUANTUM_SECONDS if admit.on_credit else 0.0
        self._rank(running, admit.job)
        for slot in admit.slots:
            self._assign_next(running, slot)

    def _rank(self, running: RunningTask, job: Job) -> None:
        running.job, running.rank = job, ((job.priority, *self._policy.rank(job)), job.serial)

    def _pause(self, task: int) -> None:
        running = self.tasks.get(task)
        if running and running.in_slots:
            self._requeue(running)
            self.counts.pauses += 1
            for sequence in reversed(running.in_slots.copy()):
                self._vacate(sequence, "pause")
                running.paused.appendleft(sequence)

    def _requeue(self, running: RunningTask) -> None:
        self.report.paused.append(Requeue(running.task.id, running.remaining))

    def _assign_next(self, running: RunningTask, slot: int) -> None:
        if running.paused:
            sequence = running.paused.popleft()
        else:
            task = running.task
            window = Window(task.prompt, task.slices, task.dropped_messages)
            sequence = Sequence(running, running.begun, window, task.prompt)
            sequence.unscored = 0 if task.scores_prompt else None
            running.begun += 1
        sequence.slot = slot
        sequence.change("assign")
        running.in_slots.append(sequence)
        self.in_slots[slot] = sequence

    def _vacate(self, sequence: Sequence, change: Change) -> None:
        self._on_vacate(sequence, change)
        sequence.change(change)
        sequence.parent.in_slots.remove(sequence)
        del self.in_slots[sequence.slot]

    def _close(self, running: RunningTask) -> None:
        del self.tasks[running.task.id]
        self.report.ended.append(running.task.id)
        self._on_end(running.task)

    def _announce_end(
        self, sequence: Sequence, reason: FinishReason, pooled: list[float] | float | None = None
    ) -> None:
        task, writer = sequence.parent.task, sequence.writer
        if writer:
            self._flush(task, writer, reason)
            reason = writer.finish_reason or reason
        finished = Finished(
            id=task.request_id,
            index=task.first_index + sequence.number,
            finish_reason=reason,
            usage=self._usage(sequence),
            stop_string=writer.stop_string if writer else None,
            constraint_failed=bool(writer and writer.constraint_failed),
            dropped_messages=sequence.window.dropped_messages,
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
        now, task = self._clock(), sequence.parent.task
        sequence.resume(now)
        started = now if sequence.started_at is None else sequence.started_at
        first_token = now if sequence.first_token_at is None else sequence.first_token_at
        return Usage(
            prompt_tokens=len(task.prompt),
            completion_tokens=sequence.generated,
            cached_tokens=sequence.cached,
            reasoning_tokens=sequence.writer.reasoning_tokens if sequence.writer else 0,
            queue_seconds=started - sequence.paused_seconds - task.arrival,
            paused_seconds=sequence.paused_seconds,
            prompt_seconds=first_token - started,
            generation_seconds=now - first_token,
            cache_miss=sequence.cache_miss,
        )


def _service(running: RunningTask) -> Service:
    return Service(running.generated, running.quantum_left > 0, running.is_protected)


def _describe(sequence: Sequence) -> SlotStatus:
    job = sequence.parent.job
    assert sequence.state != "slotless" and sequence.state != "ended"
    return SlotStatus(
        id=sequence.slot,
        state=sequence.state,
        job=job.serial,
        priority=job.priority,
        prompt_tokens=len(sequence.window.prompt),
        computed_tokens=sequence.computed,
        generated_tokens=sequence.generated,
        ahead=sequence.parent.task.ahead,
    )
