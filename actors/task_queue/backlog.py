"""The task queue's decisions: order, deadlines and deferral.

Tasks wait in one line for each shape, so a task that cannot be placed hides nobody who can. The queue offers the
front of each line, and the task dispatcher says which it placed.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, assert_never

from msgspec.structs import replace

from callboard.engine.heap import Deadlines
from callboard.engine.messages import (
    CancelTasks,
    Candidate,
    EarlyEnd,
    Ended,
    EndWave,
    Enqueue,
    Hold,
    Offer,
    Pause,
    Placed,
    Release,
    Reprioritise,
    Resize,
    Results,
    Room,
    StepReport,
    Tick,
    ToTaskDispatcher,
    ToTaskQueue,
)
from callboard.engine.policy import Job, Policy
from callboard.engine.tasks import Task

from .ageing import Ageing, Wait
from .fairness import FairLine, Shares


class Shape(NamedTuple):
    """Tasks of one shape fit wherever the first of them does."""

    pinned_slot: int | None
    width: int
    aged: bool


@dataclass(slots=True)
class QueuedTask:
    task: Task
    job: Job
    width: int
    choices: int
    """Those that had not ended when it last joined the queue."""
    wait: Wait
    has_slots: bool = False
    started: bool = False
    """Whether it has ever had slots."""
    held: bool = False
    """Whether its reader is far behind."""

    @property
    def shape(self) -> Shape:
        return Shape(self.task.slot, self.width, self.job.priority != self.task.priority)

    @property
    def in_line(self) -> bool:
        return not (self.has_slots or self.held)


class Backlog:
    """Knows every task until it ends, running ones too, so a cancel or a deadline always finds it."""

    def __init__(
        self,
        policy: Policy,
        clock: Callable[[], float],
        to_dispatcher: Callable[[ToTaskDispatcher], None],
        to_results: Callable[[Results], None],
    ) -> None:
        self._slots = self._free_slots = 0
        self._policy = policy
        self._clock = clock
        self._to_dispatcher = to_dispatcher
        self._to_results = to_results
        self.tasks: dict[int, QueuedTask] = {}
        self.waiting = 0
        self.paused = 0
        self._shares = Shares()
        self._lines: dict[Shape, FairLine] = {}
        self._deadlines = Deadlines()
        self._ageing = Ageing(clock())
        # The tasks of the one offer that has no answer yet.
        self._offered: set[int] = set()
        # The answer says where these end: at the slots, or here, with no wait for the running step.
        self._cancelled_in_offer: defaultdict[EarlyEnd, list[int]] = defaultdict(list)
        self._worth_offering = False
        self._in_waves: dict[int, QueuedTask] = {}

    @property
    def next_deadline(self) -> float | None:
        return self._deadlines.next

    def handle(self, message: ToTaskQueue) -> None:
        # After an offer that placed nothing, the next has to wait for news.
        self._worth_offering |= not isinstance(message, Placed) or bool(message.tasks)
        match message:
            case Resize(slots):
                self._slots = self._free_slots = slots
                self._to_dispatcher(message)
            case Enqueue(tasks):
                for task in tasks:
                    self._enqueue(task)
            case CancelTasks(tasks, reason):
                self._cancel(tasks, reason)
            case Placed():
                self._see_placed(message)
            case Room():
                self._free_slots = message.free_slots
                if message.report:
                    self._read_report(message.report)
            case Hold(task):
                self._hold(task)
            case Release(tasks):
                for serial in tasks:
                    self._release(serial)
            case Tick():
                pass
            case _:
                assert_never(message)
        if expired := self._deadlines.take_due(self._clock()):
            self._cancel(expired, "timeout")
        if self._ageing.is_due(self._clock()):
            self._age()
        if self._lines and self._worth_offering and not self._offered:
            self._offer()
        if self._in_waves:
            self._end_waves()

    def _enqueue(self, task: Task) -> None:
        job = Job(
            serial=task.id,
            priority=task.priority,
            tenant=task.tenant,
            tenant_tokens=0.0,
            arrival=task.arrival,
            deadline=task.deadline,
            prompt_tokens=len(task.prompt),
            max_tokens=task.max_tokens,
            choices=task.n,
        )
        self._shares.join(task.tenant, any(line.has(task.tenant) for line in self._lines.values()))
        if task.deadline is not None:
            self._deadlines.set(task.id, task.deadline)
        wait = Wait(task, self._clock(), task.priority)
        self.tasks[task.id] = QueuedTask(task, job, min(task.n, self._slots), task.n, wait)
        self._start_waiting(self.tasks[task.id])

    def _offer(self) -> None:
        best, *others = sorted(self._lines.values(), key=FairLine.first_rank)
        shape = self.tasks[best.first().serial].shape
        count = self._free_slots // shape.width if shape.pinned_slot is None else 1
        fronts = [best.front(count, others[0].first_rank() if others else None)]
        fronts += [[line.first()] for line in others]
        self._offered, self._worth_offering = {job.serial for front in fronts for job in front}, False
        self._to_dispatcher(Offer([list(map(self._candidate, front)) for front in fronts]))

    def _end_waves(self) -> None:
        """A task that hands its slots from choice to choice comes back to let a rival go, or for more slots."""
        rival = min(self._lines.values(), key=FairLine.first_rank).first() if self._lines else None
        for queued in list(self._in_waves.values()):
            job = replace(queued.job, tenant_tokens=self._shares.tokens[queued.task.tenant])
            if self._goes_before(rival, job) if rival else self._free_slots:
                self._end_wave(job.serial)

    def _end_wave(self, task: int) -> None:
        del self._in_waves[task]
        self._to_dispatcher(EndWave(task))

    def _goes_before(self, rival: Job, running: Job) -> bool:
        theirs, ours = self._policy.rank(rival), self._policy.rank(running)
        # The running task's latest tokens are not counted yet, so another tenant wins a tie.
        wins_a_tie = rival.tenant != running.tenant or rival.serial < running.serial
        return theirs < ours or (theirs == ours and wins_a_tie)

    def _candidate(self, job: Job) -> Candidate:
        queued = self.tasks[job.serial]
        return Candidate(queued.task, job, queued.width, queued.choices)

    def _see_placed(self, placed: Placed) -> None:
        self._offered, self._free_slots = set(), placed.free_slots
        while self._cancelled_in_offer:
            reason, tasks = self._cancelled_in_offer.popitem()
            self._end_early(tasks, reason, reached_the_slots=set(placed.tasks))
        # A task that is gone was cancelled after the offer.
        for queued in filter(None, map(self.tasks.get, placed.tasks)):
            self._stop_waiting(queued)
            # A more urgent group comes back for these slots.
            for group in list(self._in_waves.values()):
                if group.task.priority < queued.job.priority:
                    self._end_wave(group.task.id)
            if queued.choices > queued.width:
                self._in_waves[queued.task.id] = queued
            if not queued.started:
                queued.started = True
                self._shares.begin_quantum(queued.task.tenant)
                self._charge(queued.task.tenant, len(queued.task.prompt))
            elif queued.task.id in self._in_waves:
                # Or another tenant that is level could stand unseen behind this tenant's next task.
                self._charge(queued.task.tenant, 1)

    def _read_report(self, report: StepReport) -> None:
        for task, service in report.served.items():
            self._charge(service.task.tenant, service.tokens)
            queued = self.tasks.get(task)
            self._ageing.observe(service, queued.wait if queued else None, self._clock())
            if queued:
                self._follow_ageing(queued)
        for requeue in report.paused:
            if queued := self.tasks.get(requeue.task):
                queued.width, queued.choices = requeue.width, requeue.choices
                self._in_waves.pop(requeue.task, None)
                self._start_waiting(queued)
        for task in report.ended:
            self._forget(task)

    def _may_have_slots(self, queued: QueuedTask) -> bool:
        return queued.has_slots or queued.task.id in self._offered

    def _hold(self, task: int) -> None:
        queued = self.tasks.get(task)
        if queued and not queued.held:
            if self._may_have_slots(queued):
                self._to_dispatcher(Pause(task))
            self._leave_line(queued)
            queued.held = True

    def _release(self, task: int) -> None:
        queued = self.tasks.get(task)
        if queued and queued.held:
            queued.held = False
            self._join_line(queued)

    def _cancel(self, tasks: list[int], reason: EarlyEnd) -> None:
        started: set[int] = set()
        ending: list[int] = []
        for queued in filter(None, map(self._forget, tasks)):
            task = queued.task.id
            if queued.started:
                started.add(task)
            is_undecided = task in self._offered and not queued.started
            (self._cancelled_in_offer[reason] if is_undecided else ending).append(task)
        self._end_early(ending, reason, reached_the_slots=started)

    def _end_early(self, tasks: list[int], reason: EarlyEnd, reached_the_slots: set[int]) -> None:
        if onward := [task for task in tasks if task in reached_the_slots]:
            self._to_dispatcher(CancelTasks(onward, reason))
        if here := [task for task in tasks if task not in reached_the_slots]:
            self._to_results(Results([Ended(task, reason) for task in here]))

    def _age(self) -> None:
        eager = [queued for queued in self.tasks.values() if not queued.held]
        self._ageing.end_period((queued.wait for queued in eager), self._clock())
        for queued in eager:
            self._follow_ageing(queued)

    def _follow_ageing(self, queued: QueuedTask) -> None:
        if (priority := queued.wait.priority) != queued.job.priority:
            self._leave_line(queued)
            queued.job, self._worth_offering = replace(queued.job, priority=priority), True
            self._join_line(queued)
            if self._may_have_slots(queued):
                self._to_dispatcher(Reprioritise(queued.task.id, priority))

    def _charge(self, tenant: str, tokens: int) -> None:
        self._shares.charge(tenant, tokens)
        for line in self._lines.values():
            line.refresh(tenant)

    def _forget(self, task: int) -> QueuedTask | None:
        queued = self.tasks.pop(task, None)
        if queued:
            if not queued.has_slots:
                self._stop_waiting(queued)
            self._deadlines.discard(task)
            self._in_waves.pop(task, None)
            self._shares.leave(queued.task.tenant)
        return queued

    def _start_waiting(self, queued: QueuedTask) -> None:
        queued.has_slots = False
        self.waiting += 1
        self.paused += queued.started
        self._join_line(queued)

    def _stop_waiting(self, queued: QueuedTask) -> None:
        self._leave_line(queued)
        queued.has_slots = True
        self.waiting -= 1
        self.paused -= queued.started

    def _join_line(self, queued: QueuedTask) -> None:
        if queued.in_line:
            if queued.shape not in self._lines:
                self._lines[queued.shape] = FairLine(self._policy, self._shares)
            self._lines[queued.shape].add(queued.job)

    def _leave_line(self, queued: QueuedTask) -> None:
        if queued.in_line:
            line = self._lines[queued.shape]
            line.remove(queued.task.id)
            if not line:
                del self._lines[queued.shape]
