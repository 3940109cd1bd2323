"""The task queue's decisions: who is next for slots, whom it may preempt, and deadlines.

The queue offers the front of each line, and the task dispatcher says which it placed. One offer is open at a time.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import assert_never

from msgspec.structs import replace

from callboard.engine.fair import IDLE_PRIORITY
from callboard.engine.heap import Deadlines, Rank
from callboard.engine.messages import (
    CancelTasks,
    Candidate,
    EarlyEnd,
    Ended,
    EndWave,
    Enqueue,
    Hold,
    Occupancy,
    Offer,
    Pause,
    Placed,
    Release,
    Reprioritise,
    Resize,
    Results,
    StepReport,
    Tick,
    ToTaskDispatcher,
    ToTaskQueue,
    UpdateTasks,
)
from callboard.engine.policy import QUANTUM_SECONDS, Job, Policy
from callboard.engine.tasks import Task

from .lines import Lines, Shape
from .slot_shares import SlotShares, Tenure, flow_of


@dataclass(slots=True)
class QueuedTask:
    task: Task
    job: Job
    width: int
    choices: int
    """Those that had not ended when it last joined the queue."""
    tenure: Tenure | None = None
    """Set while it has slots."""
    started: bool = False
    """Whether it has ever had slots."""
    held: bool = False
    """Whether its reader is far behind."""
    paused: bool = False
    """Whether its caller has paused it."""

    @property
    def shape(self) -> Shape:
        return Shape(self.task.slot, self.width)

    @property
    def in_line(self) -> bool:
        return not (self.tenure or self.held or self.paused)


class Backlog:
    """Knows every task until it ends, running ones too, so a cancel or a deadline always finds it."""

    def __init__(
        self,
        policy: Policy,
        clock: Callable[[], float],
        to_dispatcher: Callable[[ToTaskDispatcher], None],
        to_results: Callable[[Results], None],
    ) -> None:
        self._policy = policy
        self._clock = clock
        self._to_dispatcher = to_dispatcher
        self._to_results = to_results
        self._occupants: tuple[Job | None, ...] = ()
        self._shares = SlotShares(policy, clock())
        self._lines = Lines(self._shares.fair)
        self._deadlines = Deadlines()
        # The tasks of the one offer that has no answer yet.
        self._offered: dict[int, Candidate] = {}
        # The answer says where these end: at the slots, or here, with no wait for the running step.
        self._cancelled_in_offer: defaultdict[EarlyEnd, list[int]] = defaultdict(list)
        self._worth_offering = False
        self._offered_at = 0.0
        self._in_waves: dict[int, QueuedTask] = {}
        self.tasks: dict[int, QueuedTask] = {}
        self.waiting = 0
        self.paused = 0

    @property
    def next_deadline(self) -> float | None:
        # Shares change with time alone, so while any task waits there is an offer twice a quantum.
        offer = self._offered_at + QUANTUM_SECONDS / 2 if self._lines and not self._offered else None
        return min([each for each in (self._deadlines.next, offer) if each is not None], default=None)

    def handle(self, message: ToTaskQueue) -> None:
        self._shares.advance(self._clock())
        # After an offer that placed nothing, the next has to wait for news.
        self._worth_offering |= not isinstance(message, Placed) or bool(message.tasks)
        match message:
            case Resize(slots):
                self._occupants = (None,) * slots
                self._to_dispatcher(message)
            case Enqueue(tasks, update):
                for task in tasks:
                    self._enqueue(task)
                if update:
                    self._update(update)
            case UpdateTasks():
                self._update(message)
            case CancelTasks(tasks, reason):
                self._cancel(tasks, reason)
            case Placed():
                self._see_placed(message)
            case Occupancy(occupants, report):
                self._see_occupants(occupants)
                if report:
                    self._read_report(report)
            case Hold(task):
                self._change(task, held=True)
            case Release(tasks):
                for serial in tasks:
                    self._change(serial, held=False)
            case Tick():
                pass
            case _:
                assert_never(message)
        if expired := self._deadlines.take_due(self._clock()):
            self._cancel(expired, "timeout")
        if self._lines and self._worth_offering and not self._offered:
            self._offer()
        if self._in_waves:
            self._end_waves()

    def _enqueue(self, task: Task) -> None:
        job = Job(
            serial=task.id,
            request_id=task.request_id,
            priority=IDLE_PRIORITY if task.ahead else task.priority,
            tenant=task.tenant,
            arrival=task.arrival,
            deadline=task.deadline,
            prompt_tokens=len(task.prompt),
            max_tokens=task.max_tokens,
            choices=task.n,
        )
        if task.deadline is not None:
            self._deadlines.set(task.id, task.deadline)
        self.tasks[task.id] = QueuedTask(task, job, min(task.n, len(self._occupants)), task.n)
        self._start_waiting(self.tasks[task.id])

    def _offer(self) -> None:
        running = [self.tasks.get(serial) for serial in {job.serial: None for job in self._occupants if job}]
        tenures = [(each.job, each.tenure) for each in running if each and each.tenure]
        fronts = self._lines.fronts(self._occupants.count(None))
        lines = [[self._candidate(self.tasks[task], tenures) for task in front] for front in fronts]
        lines += self._within_their_flows(tenures, offered={line[0].task.id for line in lines})
        self._offered = {candidate.task.id: candidate for line in lines for candidate in line}
        self._worth_offering, self._offered_at = False, self._clock()
        self._to_dispatcher(Offer(lines))

    def _within_their_flows(
        self, running: list[tuple[Job, Tenure]], offered: set[int]
    ) -> list[list[Candidate]]:
        """A flow that is not next may still pause its own tasks, which takes nobody's share."""
        by_flow = defaultdict(list)
        for job, tenure in running:
            by_flow[flow_of(job)].append((job, tenure))
        firsts = [(task, own) for flow, own in by_flow.items() for task in self._lines.firsts(flow)]
        candidates = [self._candidate(self.tasks[task], own) for task, own in firsts if task not in offered]
        return [[candidate] for candidate in candidates if candidate.victims]

    def _candidate(self, queued: QueuedTask, running: list[tuple[Job, Tenure]]) -> Candidate:
        fits = queued.task.slot is None and queued.choices <= self._occupants.count(None)
        victims = [] if fits else self._shares.victims(queued.job, running)
        on_credit = self._shares.fair.has_credit(queued.job.priority)
        # Credit buys one slot. Holding free ones back for a group would cost the more urgent far more.
        width, choices = (1, 1) if on_credit and not fits else (queued.width, queued.choices)
        return Candidate(queued.task, queued.job, width, choices, victims, on_credit)

    def _end_waves(self) -> None:
        """A task that hands its slots from choice to choice comes back to let a rival go, or for more slots."""
        rival = self.tasks[next(self._lines.fronts(0))[0]] if self._lines else None
        for queued in list(self._in_waves.values()):
            if self._goes_before(rival.job, queued.job) if rival else None in self._occupants:
                self._end_wave(queued.task.id)

    def _end_wave(self, task: int) -> None:
        del self._in_waves[task]
        self._to_dispatcher(EndWave(task))

    def _goes_before(self, rival: Job, running: Job) -> bool:
        fair = self._shares.fair
        if rival.priority != running.priority:
            return rival.priority < running.priority or fair.has_credit(rival.priority)
        if rival.tenant != running.tenant:
            return fair.tag(flow_of(rival)) <= fair.tag(flow_of(running))
        return self._rank(rival) < self._rank(running)

    def _rank(self, job: Job) -> Rank:
        return self._policy.rank(job), job.serial

    def _see_occupants(self, occupants: tuple[Job | None, ...]) -> None:
        self._occupants = occupants
        self._shares.see_occupants(occupants)

    def _see_placed(self, placed: Placed) -> None:
        offered, self._offered = self._offered, {}
        self._see_occupants(placed.occupants)
        while self._cancelled_in_offer:
            reason, tasks = self._cancelled_in_offer.popitem()
            self._end_early(tasks, reason, reached_the_slots=set(placed.tasks))
        # A task that is gone was cancelled after the offer.
        for queued in filter(None, map(self.tasks.get, placed.tasks)):
            candidate = offered[queued.task.id]
            self._stop_waiting(queued)
            queued.tenure = Tenure(self._clock(), candidate.on_credit, is_fresh=not queued.started)
            queued.started = True
            if candidate.on_credit:
                self._shares.fair.spend_credit(candidate.job.priority, QUANTUM_SECONDS)
            # A more urgent group comes back for these slots.
            for group in list(self._in_waves.values()):
                if group.job.priority < queued.job.priority:
                    self._end_wave(group.task.id)
            if queued.choices > candidate.width:
                self._in_waves[queued.task.id] = queued

    def _read_report(self, report: StepReport) -> None:
        for task, progress in report.served.items():
            if (queued := self.tasks.get(task)) and queued.tenure:
                queued.job = replace(queued.job, generated_tokens=progress.generated_tokens)
                queued.tenure.is_fresh, queued.tenure.in_quantum = False, progress.in_quantum
                queued.tenure.is_protected &= progress.is_protected
        for requeue in report.paused:
            if queued := self.tasks.get(requeue.task):
                # It has its prompt in the cache by now, so its choices gain nothing by starting together.
                queued.width, queued.choices, queued.tenure = 1, requeue.choices, None
                self._in_waves.pop(requeue.task, None)
                self._start_waiting(queued)
        for task in report.ended:
            self._forget(task)

    def _update(self, update: UpdateTasks) -> None:
        for task in update.tasks:
            self._change(task, priority=update.priority, paused=update.paused)

    def _change(
        self, task: int, *, priority: int | None = None, paused: bool | None = None, held: bool | None = None
    ) -> None:
        if (queued := self.tasks.get(task)) is None:
            return
        may_have_slots, was_stopped = queued.tenure or task in self._offered, queued.held or queued.paused
        self._leave_line(queued)
        queued.paused = queued.paused if paused is None else paused
        queued.held = queued.held if held is None else held
        if priority is not None and priority != queued.job.priority:
            queued.job = replace(queued.job, priority=priority)
            if may_have_slots:
                self._to_dispatcher(Reprioritise(task, priority))
        if may_have_slots and not was_stopped and (queued.held or queued.paused):
            self._to_dispatcher(Pause(task))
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

    def _forget(self, task: int) -> QueuedTask | None:
        queued = self.tasks.pop(task, None)
        if queued:
            if not queued.tenure:
                self._stop_waiting(queued)
            self._deadlines.discard(task)
            self._in_waves.pop(task, None)
        return queued

    def _start_waiting(self, queued: QueuedTask) -> None:
        self.waiting += 1
        self.paused += queued.started
        self._join_line(queued)

    def _stop_waiting(self, queued: QueuedTask) -> None:
        self._leave_line(queued)
        self.waiting -= 1
        self.paused -= queued.started

    def _join_line(self, queued: QueuedTask) -> None:
        if queued.in_line:
            self._lines.add(queued.task.id, flow_of(queued.job), queued.shape, self._rank(queued.job))

    def _leave_line(self, queued: QueuedTask) -> None:
        if queued.in_line:
            self._lines.remove(queued.task.id, flow_of(queued.job), queued.shape)
