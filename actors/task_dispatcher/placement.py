"""The task dispatcher's decisions: which task holds which slot."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, assert_never

from callboard.engine.messages import (
    Admit,
    CancelTasks,
    Claim,
    Command,
    Offer,
    Pause,
    Requeue,
    Room,
    StepReport,
    ToTaskDispatcher,
)
from callboard.engine.policy import Job, Policy
from callboard.engine.tasks import Ticket

Occupants = Sequence[Job | None]


class Placement(NamedTuple):
    slots: tuple[int, ...]
    victims: tuple[int, ...]


def plan(occupants: Occupants, claim: Claim, policy: Policy) -> Placement | None:
    """Finds all the slots that a ticket needs, pausing less urgent jobs if it must. Changes nothing."""
    ticket, pinned = claim.ticket, claim.ticket.task.slot
    holder = None if pinned is None else occupants[pinned]
    if pinned in claim.held_back or (holder and holder.priority <= ticket.job.priority):
        return None
    weaker = {job.serial: job for job in occupants if job and job.priority > ticket.job.priority}
    victims = [weaker.pop(holder.serial).serial] if holder else []
    while True:
        free = [
            slot
            for slot, job in enumerate(occupants)
            if (job.serial in victims if job else slot not in claim.held_back)
        ]
        if len(free) >= ticket.width:
            free.sort(key=lambda slot: (slot != pinned, slot in claim.wanted))
            return Placement(tuple(free[: ticket.width]), tuple(victims))
        if not weaker:
            return None
        victims.append(weaker.pop(policy.victim(list(weaker.values())).serial).serial)


def slots_to_hold_back(occupants: Occupants, ticket: Ticket) -> frozenset[int]:
    """The free slots that a group which does not fit yet will need."""
    pinned = ticket.task.slot
    others = [slot for slot, job in enumerate(occupants) if job is None and slot != pinned]
    if pinned is None:
        return frozenset(others)
    return frozenset(others[: ticket.width - 1] + [pinned] * (occupants[pinned] is None))


def vacate(occupants: list[Job | None], tasks: Sequence[int]) -> None:
    leaving = set(tasks)
    occupants[:] = [None if job and job.serial in leaving else job for job in occupants]


def occupy(occupants: list[Job | None], job: Job, placement: Placement) -> None:
    if placement.victims:
        vacate(occupants, placement.victims)
    for slot in placement.slots:
        occupants[slot] = job


class SlotTable:
    """A slot is free from the moment its task is told to leave: the slot dispatcher obeys in order."""

    def __init__(
        self,
        slots: int,
        policy: Policy,
        to_queue: Callable[[Room | Requeue], None],
        to_slots: Callable[[Command], None],
    ) -> None:
        self.occupants: list[Job | None] = [None] * slots
        self._policy = policy
        self._to_queue = to_queue
        self._to_slots = to_slots
        self._offers_seen = 0

    def handle(self, message: ToTaskDispatcher) -> None:
        ended: list[int] = []
        served: dict[str, int] = {}
        match message:
            case Offer(claims):
                self._offers_seen += 1
                for claim in claims:
                    self._place(claim)
            case CancelTasks(tasks):
                vacate(self.occupants, tasks)
                self._to_slots(message)
            case Pause(task):
                vacate(self.occupants, [task])
                self._to_slots(message)
            case StepReport(freed, paused, ended, served):
                self._free(freed)
                for requeue in paused:
                    self._to_queue(requeue)
            case _:
                assert_never(message)
        self._to_queue(Room(tuple(self.occupants), self._offers_seen, ended, served))

    def _place(self, claim: Claim) -> None:
        placement = plan(self.occupants, claim, self._policy)
        if placement is None:
            self._to_queue(Requeue(claim.ticket.task.id, claim.ticket.width))
        else:
            self._launch(claim.ticket, placement)

    def _launch(self, ticket: Ticket, placement: Placement) -> None:
        occupy(self.occupants, ticket.job, placement)
        for victim in placement.victims:
            self._to_slots(Pause(victim))
        self._to_slots(Admit(ticket, placement.slots))

    def _free(self, freed: list[tuple[int, int]]) -> None:
        for task, slot in freed:
            holder = self.occupants[slot]
            if holder and holder.serial == task:
                self.occupants[slot] = None
