"""One choice on the decode thread, and the states that it goes through.

A choice needs two things to run. The task dispatcher gives it a slot, which is the right to be in the batch, and
can take that away: a *pause*. The pool gives it cells, and can take those away: it is *detached*, and waits in its
slot. A choice gives up its cells before its slot. Its tokens and its writer outlive both.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import Literal

from callboard.protocols.events import CacheMiss

from ..fair import Flow
from ..heap import Rank
from ..policy import Job
from ..tasks import Slice, Task, Window, Writer

State = Literal["slotless", "waiting", "restoring", "encoding", "prefill", "generating", "ended"]
Change = Literal[
    "assign", "attach", "restore", "restored", "encode", "encoded", "sample", "detach", "pause", "end"
]

TRANSITIONS: dict[tuple[State, Change], State] = {
    ("slotless", "assign"): "waiting",
    ("slotless", "end"): "ended",
    ("waiting", "attach"): "prefill",
    ("waiting", "pause"): "slotless",
    ("waiting", "end"): "ended",
    ("prefill", "restore"): "restoring",
    ("restoring", "restored"): "prefill",
    ("restoring", "detach"): "waiting",
    ("prefill", "encode"): "encoding",
    ("encoding", "encoded"): "prefill",
    ("encoding", "detach"): "waiting",
    ("prefill", "sample"): "generating",
    ("prefill", "detach"): "waiting",
    ("generating", "detach"): "waiting",
}


@dataclass(slots=True, eq=False)
class RunningTask:
    """A task that has had slots. Choices beyond its slots run in later waves."""

    task: Task
    job: Job
    rank: Rank = ((), 0)
    quantum_left: float = 0.0
    """The seconds of progress for which it may still keep its slots."""
    protection_left: float = 0.0
    """The seconds of steps for which it is first for cells, and more urgent work does not take them."""
    generated: int = 0
    begun: int = 0
    in_slots: "list[Sequence]" = field(default_factory=list)
    paused: "deque[Sequence]" = field(default_factory=deque)
    steps_lost: int = 0
    """How many of its steps in a row have been aborted."""
    was_outranked: bool = False
    """Whether more urgent work has ever aborted one."""
    lost_a_slice: bool = False
    last_wave: bool = False
    """Whether it has been told to go back to the queue before it begins more choices."""

    @property
    def is_protected(self) -> bool:
        return self.protection_left > 0

    @property
    def remaining(self) -> int:
        return len(self.in_slots) + len(self.paused) + self.task.n - self.begun


@dataclass(slots=True, eq=False, weakref_slot=True)
class Sequence:
    """One choice. It has tokens known and tokens computed, and steps close the gap.

    The parts of a step keep what only they need of it in records of their own.
    """

    parent: RunningTask
    number: int
    window: Window
    """The task's prompt, or a shorter one after an overflow."""
    tokens: list[int]
    """The prompt itself, until the choice has written something."""
    state: State = "slotless"
    """Only `change` sets it."""
    slot: int = -1
    computed: int = 0
    furthest: int = 0
    """The most that has ever been computed."""

    writer: Writer | None = None
    unscored: int | None = None
    """The first position whose logits are still needed for prompt logprobs."""

    times_passed: int = 0
    """How often others have gone ahead of it: for cells while it has none, and for prefill or the encoder after."""
    # For its usage.
    cached: int = 0
    cache_miss: CacheMiss | None = None
    started_at: float | None = None
    first_token_at: float | None = None
    """Both move on by the length of each later pause."""
    paused_at: float | None = None
    paused_seconds: float = 0.0

    def extend(self, tokens: list[int]) -> None:
        if self.generated:
            self.tokens += tokens
        else:
            self.tokens = self.tokens + tokens

    def change(self, change: Change) -> None:
        self.state = TRANSITIONS[self.state, change]

    def resume(self, now: float) -> None:
        if self.paused_at is not None and self.started_at is not None:
            pause, self.paused_at = now - self.paused_at, None
            self.paused_seconds += pause
            self.started_at += pause
            if self.first_token_at is not None:
                self.first_token_at += pause

    @property
    def priority(self) -> int:
        return self.parent.job.priority

    @property
    def flow(self) -> Flow:
        return Flow(self.parent.job.priority, self.parent.job.tenant)

    @property
    def attached(self) -> bool:
        return self.state in ("generating", "prefill", "encoding", "restoring")

    @property
    def gap(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def current_slice(self) -> Slice | None:
        """The slice that its next cell is in."""
        return next((part for part in self.window.slices if part.start <= self.computed < part.end), None)

    @property
    def stretch(self) -> int:
        """The part of the gap that is all text or all one slice, which is the most that one step can take."""
        for part in self.window.slices:
            if self.computed < part.end:
                return (part.start if self.computed < part.start else part.end) - self.computed
        return self.gap

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.window.prompt)

    @property
    def tokens_left(self) -> int:
        """How many more it can write before it ends or overflows."""
        task = self.parent.task
        left = task.max_tokens - self.generated
        return min(left, task.overflow.length - len(self.tokens)) if task.overflow else left
