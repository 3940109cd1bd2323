"""What the actors say to each other."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from callboard.protocols.events import (
    Accepted,
    CacheStatus,
    Delta,
    Failed,
    Finished,
    Progress,
    RequestEvent,
    SlotStatus,
    Step,
    Usage,
)
from callboard.protocols.mailbox import Mailbox
from callboard.protocols.replies import Choice
from callboard.protocols.requests import Subscribe

from .policy import Job
from .tasks import Prefix, Task

EarlyEnd = Literal["cancelled", "timeout", "error"]


class Internal(Struct, frozen=True, tag=True):
    pass


class Load(Internal, frozen=True):
    """Answered by `Loaded` or `LoadFailed`."""


class LoadFailed(Internal, frozen=True):
    error: BaseException | None


class Unload(Internal, frozen=True):
    """No request needs the model, and it is to be freed."""


class KeepCached(Internal, frozen=True):
    """All the prefixes that are pinned now."""

    prefixes: tuple[Prefix, ...]


class Resize(Internal, frozen=True):
    """A model with this many slots has been loaded. The message takes the path of tasks, so it comes before them."""

    slots: int


class UpdateTasks(Internal, frozen=True):
    """What the tasks' caller now wants of them."""

    tasks: list[int]
    priority: int
    paused: bool


class Enqueue(Internal, frozen=True):
    tasks: list[Task]
    update: UpdateTasks | None = None
    """What their caller has changed while they were being prepared."""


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


class Candidate(Struct, frozen=True):
    """A waiting task that needs `width` slots at once, and takes what it can get for up to its `choices`."""

    task: Task
    job: Job
    width: int
    choices: int
    victims: list[Job]
    """The running tasks that it may preempt."""
    on_credit: bool = False


class Offer(Internal, frozen=True):
    """The front of each line, the best-ranked line first. Answered by one `Placed`."""

    lines: list[list[Candidate]]


class Placed(Internal, frozen=True):
    """Which of the offered tasks got their slots."""

    tasks: list[int]
    occupants: tuple[Job | None, ...]


class Requeue(Struct, frozen=True):
    """A task has lost its slots, and has this many choices left."""

    task: int
    choices: int


class Admit(Internal, frozen=True):
    task: Task
    job: Job
    slots: tuple[int, ...]
    on_credit: bool = False
    """For a quantum of steps, more urgent work takes neither its slots nor its cells."""


class Pause(Internal, frozen=True):
    """Takes a task's slots away."""

    task: int


class EndWave(Internal, frozen=True):
    """A task with more choices than slots is to finish those that have begun, and queue again for the rest."""

    task: int


class Reprioritise(Internal, frozen=True):
    """The caller has changed the priority of a task that may hold slots."""

    task: int
    priority: int


class Service(Struct, frozen=True):
    """How far a task has come that was served since the last report."""

    generated_tokens: int
    in_quantum: bool
    is_protected: bool


class StepReport(Internal, frozen=True):
    """How the use of slots changed, and who was served."""

    freed: list[tuple[int, int]]
    """Pairs of task and slot."""
    paused: list[Requeue]
    ended: list[int]
    served: dict[int, Service]

    @property
    def changes_slots(self) -> bool:
        return bool(self.freed or self.paused or self.ended)


class Occupancy(Internal, frozen=True):
    """Who holds each slot now, with the report that says why if there is one."""

    occupants: tuple[Job | None, ...]
    report: StepReport | None = None


class Ended(Internal, frozen=True):
    """Whichever of the task's choices are still open end for this reason."""

    task: int
    reason: EarlyEnd
    failure: Failed | None = None
    """What went wrong, if the reason is an error."""


class Results(Internal, frozen=True):
    items: list[tuple[int, Delta | Progress | Finished] | Ended]
    """Events with their task, in order."""

    @property
    def has_endings(self) -> bool:
        """Whether a task or a choice has ended."""
        return any(isinstance(item, Ended) or isinstance(item[1], Finished) for item in self.items)


class Route(Internal, frozen=True):
    """Says where the events of a request's tasks go."""

    accepted: Accepted
    tasks: list[Task]
    mailbox: Mailbox


class Conclude(Internal, frozen=True):
    """A request's last events. `on_written` frees its id, at the moment that the caller can know."""

    events: list[RequestEvent]
    mailbox: Mailbox
    on_written: Callable[[], object]


class Watch(Internal, frozen=True):
    mailbox: Mailbox
    subscription: Subscribe


class Drained(Internal, frozen=True):
    """A reader that was far behind has caught up."""

    mailbox: Mailbox


class Wrote(Internal, frozen=True):
    """A task's results, with what its open choices hold, have changed by this many bytes."""

    task: int
    size: int


class Began(Internal, frozen=True):
    """A task has written its first token."""

    task: int


class Answer(Struct, frozen=True):
    """All that a task with a `conversation` has written."""

    task: Task
    choice: Choice


class Settled(Internal, frozen=True):
    """All of a task's choices have finished."""

    task: int
    usage: Usage
    early_end: Ended | None
    unreported_bytes: int = 0
    answer: Answer | None = None


class Posted(Internal, frozen=True):
    """All that one pass of the decode thread has to say."""

    results: Results
    report: StepReport | None
    step: Step | None
    slots: list[SlotStatus]
    cache: CacheStatus
    threads: int


ToTaskQueue = Resize | Enqueue | UpdateTasks | CancelTasks | Hold | Release | Tick | Occupancy | Placed
ToTaskDispatcher = Resize | Offer | CancelTasks | Pause | EndWave | Reprioritise | StepReport
Command = Admit | Pause | EndWave | Reprioritise | CancelTasks
ToResultQueue = Route | Conclude | Results | Drained
