"""The task dispatcher's decisions: which task holds which slot.

The best-ranked group that does not fit holds free slots back. That reservation is worked out afresh for every
offer and never stored, so two groups cannot wait for each other.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple, assert_never

from msgspec.structs import replace

from callboard.engine.messages import (
    Admit,
    CancelTasks,
    Candidate,
    Command,
    EndWave,
    Occupancy,
    Offer,
    Pause,
    Placed,
    Reprioritise,
    Resize,
    StepReport,
    ToTaskDispatcher,
)
from callboard.engine.policy import Job, Policy


class Placement(NamedTuple):
    slots: tuple[int, ...]
    victims: list[int]


class SlotTable:
    """A slot is free from the moment its task is told to leave: the decode thread takes commands in order."""

    def __init__(
        self,
        policy: Policy,
        to_queue: Callable[[Occupancy | Placed], None],
        to_slots: Callable[[Command], None],
    ) -> None:
        self.occupants: list[Job | None] = []
        self._policy = policy
        self._to_queue = to_queue
        self._to_slots = to_slots

    def handle(self, message: ToTaskDispatcher) -> None:
        match message:
            case Resize(slots):
                self.occupants = [None] * slots
            case Offer(lines):
                self._to_queue(Placed(self._place_best(lines), tuple(self.occupants)))
            case CancelTasks(tasks):
                self._dismiss(tasks, message)
            case Pause(task) | Reprioritise(task) if not any(
                job and job.serial == task for job in self.occupants
            ):
                # The task was only offered, or has been preempted since.
                pass
            case Pause(task):
                self._dismiss([task], message)
            case EndWave():
                self._to_slots(message)
            case Reprioritise(task, priority):
                self._replace([task], lambda job: replace(job, priority=priority))
                self._to_slots(message)
                self._to_queue(Occupancy(tuple(self.occupants)))
            case StepReport():
                self._free(message.freed)
                self._to_queue(Occupancy(tuple(self.occupants), message))
            case _:
                assert_never(message)

    def _place_best(self, lines: list[list[Candidate]]) -> list[int]:
        """Serves only one line, since what stands behind its front may outrank the other lines."""
        wanted = {line[0].task.slot for line in lines}
        held_back: set[int] | None = None
        for line in lines:
            placed = []
            for candidate in line:
                if not (placement := self._plan(candidate, held_back or set(), wanted)):
                    break
                self._launch(candidate, placement)
                placed.append(candidate.task.id)
            if placed:
                return placed
            if held_back is None and line[0].width > 1:
                held_back = self._slots_to_hold_back(line[0])
        return []

    def _plan(self, candidate: Candidate, held_back: set[int], wanted: set[int | None]) -> Placement | None:
        """Finds all of a task's slots, and whom to pause for them. Slots that are `wanted` are taken last."""
        named, running = candidate.task.slot, {job.serial for job in self.occupants if job}
        holder = None if named is None else self.occupants[named]
        weaker = {job.serial: job for job in candidate.victims if job.serial in running}
        if named in held_back or (holder and holder.serial not in weaker):
            return None
        victims = [weaker.pop(holder.serial).serial] if holder else []
        most = min(candidate.choices, len(self.occupants))
        while True:
            free = [
                slot
                for slot, job in enumerate(self.occupants)
                if (job.serial in victims if job else slot not in held_back)
            ]
            if len(free) >= (most if weaker else candidate.width):
                free.sort(key=lambda slot: (slot != named, slot in wanted))
                return Placement(tuple(free[: candidate.choices]), victims)
            if not weaker:
                return None
            victims.append(self._policy.victim(list(weaker.values())).serial)
            del weaker[victims[-1]]

    def _slots_to_hold_back(self, group: Candidate) -> set[int]:
        named = group.task.slot
        others = [slot for slot, job in enumerate(self.occupants) if job is None and slot != named]
        if named is None:
            return set(others)
        return set(others[: group.width - 1] + ([] if self.occupants[named] else [named]))

    def _launch(self, candidate: Candidate, placement: Placement) -> None:
        for victim in placement.victims:
            self._replace([victim], lambda job: None)
            self._to_slots(Pause(victim))
        for slot in placement.slots:
            self.occupants[slot] = candidate.job
        self._to_slots(Admit(candidate.task, candidate.job, placement.slots, candidate.on_credit))

    def _dismiss(self, tasks: list[int], command: CancelTasks | Pause) -> None:
        self._replace(set(tasks), lambda job: None)
        self._to_slots(command)
        self._to_queue(Occupancy(tuple(self.occupants)))

    def _replace(self, tasks: Collection[int], change: Callable[[Job], Job | None]) -> None:
        self.occupants = [change(job) if job and job.serial in tasks else job for job in self.occupants]

    def _free(self, freed: list[tuple[int, int]]) -> None:
        for task, slot in freed:
            holder = self.occupants[slot]
            if holder and holder.serial == task:
                self.occupants[slot] = None
