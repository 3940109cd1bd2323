"""The task queue's decisions: order, ageing, deadlines and deferral.

Tasks wait in one line for each shape (pinned slot and width), so a task that cannot be placed hides nobody
who can. The best-ranked group that does not fit holds free slots back. That reservation is worked out afresh
in every round and never stored, so two groups cannot wait for each other.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import assert_never

from callboard.engine.heap import Heap
from callboard.engine.messages import (
    CancelTasks,
    Claim,
    EarlyEnd,
    Ended,
    Enqueue,
    Hold,
    Offer,
    Pause,
    Release,
    Requeue,
    Results,
    Room,
    Tick,
    ToTaskQueue,
)
from callboard.engine.policy import AGEING_SECONDS, Job, Policy, aged
from callboard.engine.tasks import Task, Ticket

from ..task_dispatcher.placement import occupy, plan, slots_to_hold_back
from .fairness import FairLine, Shares

Shape = tuple[int | None, int]


@dataclass(slots=True)
class _Entry:
    task: Task
    job: Job
    width: int
    waiting_since: float | None = None
    """None while the task is with the dispatchers."""
    waited: float = 0.0
    """Earlier waits count towards ageing, or a task that is paused as soon as it starts would never age."""
    started: bool = False
    held: bool = False

    @property
    def shape(self) -> Shape:
        return (self.task.slot, self.width)

    @property
    def in_line(self) -> bool:
        return self.waiting_since is not None and not self.held

    def time_in_line(self, now: float) -> float:
        return 0.0 if self.waiting_since is None or self.held else now - self.waiting_since


class Backlog:
    """Knows every task until it ends, running ones too, so a cancel or a deadline always finds it."""

    def __init__(
        self,
        slots: int,
        policy: Policy,
        clock: Callable[[], float],
        to_dispatcher: Callable[[Offer | CancelTasks | Pause], None],
        to_results: Callable[[Results], None],
    ) -> None:
        self._slots = slots
        self._policy = policy
        self._clock = clock
        self._to_dispatcher = to_dispatcher
        self._to_results = to_results
        self.entries: dict[int, _Entry] = {}
        self.waiting = 0
        self.paused = 0
        self._shares = Shares()
        self._lines: dict[Shape, FairLine] = {}
        self._deadlines: Heap[int] = Heap()
        self._room: tuple[Job | None, ...] | None = (None,) * slots
        self._offers_sent = 0
        self._aged_at = clock()
        self._most_urgent_served: int | None = None

    @property
    def next_deadline(self) -> float | None:
        return self._deadlines.first()[0][0][0] if self._deadlines else None

    def handle(self, message: ToTaskQueue) -> None:
        match message:
            case Enqueue(tasks):
                for task in tasks:
                    self._enqueue(task)
            case CancelTasks(tasks, reason):
                self._cancel(tasks, reason)
            case Room():
                self._see(message)
            case Requeue(task, width):
                self._requeue(task, width)
            case Hold(task):
                self._hold(task)
            case Release(tasks):
                for serial in tasks:
                    self._release(serial)
            case Tick():
                pass
            case _:
                assert_never(message)
        self._expire()
        self._age()
        self._offer()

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
            self._deadlines.set(task.id, ((task.deadline,), task.id))
        self.entries[task.id] = _Entry(task, job, min(task.n, self._slots))
        self._start_waiting(self.entries[task.id])

    def _requeue(self, task: int, width: int) -> None:
        # A task that is gone was cancelled on its way here.
        if entry := self.entries.get(task):
            entry.width = width
            self._start_waiting(entry)

    def _hold(self, task: int) -> None:
        entry = self.entries.get(task)
        if entry and not entry.held:
            if entry.in_line:
                self._leave_line(entry)
            else:
                self._to_dispatcher(Pause(task))
            entry.held = True

    def _release(self, task: int) -> None:
        entry = self.entries.get(task)
        if entry and entry.held:
            entry.held = False
            if entry.in_line:
                self._join_line(entry)

    def _cancel(self, tasks: list[int], reason: EarlyEnd) -> None:
        entries = [entry for task in tasks if (entry := self._forget(task))]
        if started := [entry.task.id for entry in entries if entry.started]:
            self._to_dispatcher(CancelTasks(started, reason))
        if len(started) < len(entries):
            self._to_results(
                Results([Ended(entry.task.id, reason) for entry in entries if not entry.started])
            )

    def _expire(self) -> None:
        now, expired = self._clock(), []
        while (deadline := self.next_deadline) is not None and deadline <= now:
            expired.append(self._deadlines.first()[1])
            self._deadlines.discard(expired[-1])
        if expired:
            self._cancel(expired, "timeout")

    def _see(self, room: Room) -> None:
        for tenant, tokens in room.served.items():
            self._charge(tenant, tokens)
        for task in room.ended:
            self._forget(task)
        if room.offers_seen == self._offers_sent:
            self._room = room.occupants

    def _age(self) -> None:
        """Moves a task that more urgent work has passed over halfway to that work's priority.

        Only a tenant's oldest task of each priority moves, or a long backlog would outrank other tenants.
        """
        if self._clock() - self._aged_at < AGEING_SECONDS:
            return
        now = self._aged_at = self._clock()
        target, self._most_urgent_served = self._most_urgent_served, None
        if target is None:
            return
        oldest: dict[tuple[str, int], _Entry] = {}
        for entry in self.entries.values():
            if entry.task.priority > target and (entry.in_line or entry.waited >= AGEING_SECONDS):
                oldest.setdefault((entry.task.tenant, entry.task.priority), entry)
        for entry in oldest.values():
            if entry.waited + entry.time_in_line(now) >= AGEING_SECONDS:
                entry.waited = 0.0
                if entry.job.priority > target:
                    entry.job = aged(entry.job, target)
                if entry.in_line:
                    self._join_line(entry)

    def _offer(self) -> None:
        if self._room is None or not self._lines:
            return
        occupants = list(self._room)
        claims: list[Claim] = []
        while claim := self._place_next(occupants):
            claims.append(claim)
        if claims:
            self._room = None
            self._offers_sent += 1
            self._to_dispatcher(Offer(claims))

    def _place_next(self, occupants: list[Job | None]) -> Claim | None:
        """Seats the best-ranked task that fits."""
        wanted = frozenset(slot for slot, _ in self._lines if slot is not None)
        held_back: frozenset[int] | None = None
        for line in sorted(self._lines.values(), key=FairLine.first_rank):
            job = line.first()
            entry = self.entries[job.serial]
            claim = Claim(Ticket(entry.task, job, entry.width), held_back or frozenset(), wanted)
            if placement := plan(occupants, claim, self._policy):
                occupy(occupants, job, placement)
                self._begin_turn(entry)
                return claim
            if held_back is None and entry.width > 1:
                held_back = slots_to_hold_back(occupants, claim.ticket)
        return None

    def _begin_turn(self, entry: _Entry) -> None:
        task = entry.task
        self._stop_waiting(entry)
        if self._most_urgent_served is None or task.priority < self._most_urgent_served:
            self._most_urgent_served = task.priority
        if not entry.started:
            entry.started = True
            self._shares.begin_turn(task.tenant)
            self._charge(task.tenant, len(task.prompt))

    def _charge(self, tenant: str, tokens: int) -> None:
        self._shares.charge(tenant, tokens)
        for line in self._lines.values():
            line.refresh(tenant)

    def _forget(self, task: int) -> _Entry | None:
        entry = self.entries.pop(task, None)
        if entry:
            if entry.waiting_since is not None:
                self._stop_waiting(entry)
            self._deadlines.discard(task)
            self._shares.leave(entry.task.tenant)
        return entry

    def _start_waiting(self, entry: _Entry) -> None:
        entry.waiting_since = self._clock()
        self.waiting += 1
        self.paused += entry.started
        if entry.in_line:
            self._join_line(entry)

    def _stop_waiting(self, entry: _Entry) -> None:
        if entry.in_line:
            self._leave_line(entry)
            entry.waited += entry.time_in_line(self._clock())
        entry.waiting_since = None
        self.waiting -= 1
        self.paused -= entry.started

    def _join_line(self, entry: _Entry) -> None:
        if entry.shape not in self._lines:
            self._lines[entry.shape] = FairLine(self._policy, self._shares)
        self._lines[entry.shape].add(entry.job)

    def _leave_line(self, entry: _Entry) -> None:
        line = self._lines[entry.shape]
        line.remove(entry.task.id)
        if not line:
            del self._lines[entry.shape]
