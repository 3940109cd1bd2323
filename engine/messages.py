"""What the actors say to each other."""

from typing import Literal

from msgspec import Struct

from callboard.protocols.events import CacheStatus, Delta, Finished, Progress, SlotStatus, Step, Usage
from callboard.protocols.mailbox import Mailbox
from callboard.protocols.requests import Subscribe

from .policy import Job
from .tasks import Task, Ticket

EarlyEnd = Literal["cancelled", "timeout", "error"]


class Internal(Struct, frozen=True, tag=True):
    pass


class Enqueue(Internal, frozen=True):
    tasks: list[Task]


class CancelTasks(Internal, frozen=True):
    """Takes the same path as the tasks did, so it never overtakes them."""

    tasks: list[int]
    reason: EarlyEnd = "cancelled"


class Hold(Internal, frozen=True):
    """The task's reader is far behind."""

    task: int


class Release(Internal, frozen=True):
    tasks: list[int]


class Tick(Internal, frozen=True):
    """A deadline may have passed."""


class Claim(Struct, frozen=True):
    ticket: Ticket
    held_back: frozenset[int] = frozenset()
    """Free slots that are kept for a waiting group."""
    wanted: frozenset[int] = frozenset()
    """Slots that pinned tasks wait for, to be taken last."""


class Offer(Internal, frozen=True):
    claims: list[Claim]


class Room(Internal, frozen=True):
    """Who holds each slot. Out of date unless it has seen every offer."""

    occupants: tuple[Job | None, ...]
    offers_seen: int
    ended: list[int]
    served: dict[str, int]


class Requeue(Internal, frozen=True):
    task: int
    width: int


class Admit(Internal, frozen=True):
    ticket: Ticket
    slots: tuple[int, ...]


class Pause(Internal, frozen=True):
    task: int


class StepReport(Internal, frozen=True):
    """How the use of slots changed, and the tokens generated for each tenant since the last report."""

    freed: list[tuple[int, int]]
    """Pairs of task and slot."""
    paused: list[Requeue]
    ended: list[int]
    served: dict[str, int]


class Ended(Internal, frozen=True):
    """Whichever of the task's choices are still open end for this reason."""

    task: int
    reason: EarlyEnd
    message: str = ""


class Results(Internal, frozen=True):
    items: list[tuple[int, Delta | Progress | Finished] | Ended]
    """Events with their task, in order."""


class Route(Internal, frozen=True):
    tasks: list[Task]
    mailbox: Mailbox


class Watch(Internal, frozen=True):
    mailbox: Mailbox
    wish: Subscribe


class Drained(Internal, frozen=True):
    """A reader that was far behind has caught up."""

    mailbox: Mailbox


class Settled(Internal, frozen=True):
    """All of a task's choices have finished."""

    task: int
    usage: Usage
    early_end: Ended | None


class Posted(Internal, frozen=True):
    """All that one pass of the decode thread has to say."""

    results: Results
    report: StepReport | None
    step: Step | None
    slots: list[SlotStatus]
    cache: CacheStatus


ToTaskQueue = Enqueue | CancelTasks | Hold | Release | Tick | Room | Requeue
ToTaskDispatcher = Offer | CancelTasks | Pause | StepReport
Command = Admit | Pause | CancelTasks
ToResultQueue = Route | Results | Drained
