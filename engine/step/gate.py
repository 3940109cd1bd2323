"""The one place where the event loop and the decode thread meet.

The decode thread cannot read its inbox during a decode, so whoever posts a command also decides whether it
should abort that decode. One lock covers the inbox, the running step and the flag. Publishing a step looks
at the unread commands again, so an early cancel never misses its step. Retiring it lowers the flag, so a late
cancel never reaches the next.
"""

import math
import threading
from collections.abc import Callable
from typing import NamedTuple

from callboard.protocols.events import Phase

from ..backend import Backend
from ..costs import LONGEST_STEP_SECONDS
from ..fair import IDLE_PRIORITY
from ..messages import Admit, CancelTasks, Command, Reprioritise
from ..policy import Job
from ..tasks import Prefix

# An arrival is short if the prompt that it would interrupt has this many times more left to compute.
_SHORT_FACTOR = 4
# A step may take this many times as long as was expected, on busy cores or at a new depth.
_OVERRUN_FACTOR = 1.5


class RunningRow(NamedTuple):
    """One row of the running step."""

    task: int
    tokens: int
    gap: int
    priority: int
    steps_lost: int


class RunningStep(NamedTuple):
    rows: list[RunningRow]
    started: float
    expected_seconds: float


class Gate:
    def __init__(self, backend: Backend, patience: float, clock: Callable[[], float]) -> None:
        self._backend = backend
        self._patience = patience
        """How long an arrival waits for the running step."""
        self._clock = clock
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        # Bounded by admission: a task has one `Admit` and one `Pause` outstanding, and is cancelled once.
        self._inbox: list[Command] = []
        self._cancelled: set[int] = set()
        self._wake_at = math.inf
        self.running: RunningStep | None = None
        self.phase: Phase = "idle"
        self.closed = False
        self.pins: tuple[Prefix, ...] = ()
        """The loop replaces it, and the decode thread reads it when it has to evict."""
        self.outranked = False
        """Whether the last step was aborted for more urgent work."""

    @property
    def has_mail(self) -> bool:
        return bool(self._inbox)

    def post(self, command: Command) -> None:
        with self._lock:
            if isinstance(command, Reprioritise):
                # Or a caller could fill the inbox during one long decode.
                self._inbox = [
                    each
                    for each in self._inbox
                    if not (isinstance(each, Reprioritise) and each.task == command.task)
                ]
            self._inbox.append(command)
            if isinstance(command, CancelTasks):
                self._cancelled.update(command.tasks)
            if self.running and self._worth_aborting(self.running, command):
                self._abort(self._outranks(command, self.running))
            self._changed.notify()

    def make_way(self, outranked: bool) -> None:
        """Aborts a long step, because the cores are needed or have changed."""
        with self._lock:
            if (step := self.running) and outranked and step.rows[0].priority == IDLE_PRIORITY:
                self._abort(outranked)
            elif step and _may_lose_a_step(step.rows, outranked):
                is_long = self._may_outlast_patience(step) if outranked else self._is_far_from_done(step)
                if is_long:
                    self._abort(outranked)

    def close(self) -> None:
        with self._lock:
            self.closed = True
            if self.running:
                self._abort(outranked=False)
            self._changed.notify()

    def wake(self, after: float = 0.0) -> None:
        """Asks for a step in `after` seconds at the latest. Any thread may call it, and any step answers it."""
        with self._lock:
            self._wake_at = min(self._wake_at, self._clock() + after)
            self._changed.notify()

    def wait(self) -> None:
        """Blocks the decode thread until it has something to read, or is woken."""
        with self._lock:
            while not (self._inbox or self.closed) and (left := self._wake_at - self._clock()) > 0:
                self._changed.wait(None if left == math.inf else left)

    def take(self) -> list[Command]:
        with self._lock:
            commands, self._inbox = self._inbox, []
            self._cancelled.clear()
            self._wake_at = math.inf
            return commands

    def publish(self, rows: list[RunningRow], expected_seconds: float) -> bool:
        """Starts a step, unless unread commands have made it pointless."""
        step = RunningStep(rows, self._clock(), expected_seconds)
        with self._lock:
            if self.closed or (self._inbox and self._overtaken(step)):
                return False
            self.running, self.phase, self.outranked = step, "decoding", False
            return True

    def retire(self) -> None:
        with self._lock:
            if self.phase == "aborting":
                self._backend.set_abort(False)
            # The phase stays "decoding" between the steps of a busy engine.
            self.running, self.phase = None, "decoding"

    def rest(self) -> None:
        self.phase = "idle"

    def _overtaken(self, step: RunningStep) -> bool:
        return any(row.task in self._cancelled for row in step.rows) or any(
            self._worth_aborting(step, command) for command in self._inbox
        )

    def _abort(self, outranked: bool) -> None:
        self.outranked |= outranked
        if self._backend.traits.abortable and self.phase != "aborting":
            self.phase = "aborting"
            self._backend.set_abort(True)

    def _worth_aborting(self, step: RunningStep, command: Command) -> bool:
        survivors = [row for row in step.rows if row.task not in self._cancelled]
        if not survivors:
            return True
        outranked = self._outranks(command, step)
        if not _may_lose_a_step(survivors, outranked):
            return False
        elapsed = self._clock() - step.started
        if isinstance(command, Admit):
            is_long = step.expected_seconds - elapsed > self._patience
            is_long |= outranked and self._may_outlast_patience(step)
            return is_long and self._overtakes(command.job, step)
        # Aborting saves the cancelled share of what remains, and wastes the survivors' share of what is done.
        cancelled = 1 - sum(row.tokens for row in survivors) / sum(row.tokens for row in step.rows)
        return cancelled > 0.5 and elapsed <= cancelled * (step.expected_seconds or float("inf"))

    def _outranks(self, command: Command, step: RunningStep) -> bool:
        return isinstance(command, Admit) and all(
            command.job.priority < row.priority for row in step.rows if row.task not in self._cancelled
        )

    def _overtakes(self, arrival: Job, step: RunningStep) -> bool:
        chunk = max(step.rows, key=lambda row: row.tokens)
        if chunk.gap == 1 or arrival.priority != chunk.priority:
            return chunk.gap > 1 and arrival.priority < chunk.priority
        # A long arrival may turn out to be cached, so it does not sit out a long step either.
        return arrival.prompt_tokens * _SHORT_FACTOR <= chunk.gap or self._is_far_from_done(step)

    def _may_outlast_patience(self, step: RunningStep) -> bool:
        elapsed = self._clock() - step.started
        return _OVERRUN_FACTOR * max(step.expected_seconds, elapsed) - elapsed > self._patience

    def _is_far_from_done(self, step: RunningStep) -> bool:
        elapsed = self._clock() - step.started
        return step.expected_seconds - elapsed > max(elapsed, 2 * LONGEST_STEP_SECONDS)


def _may_lose_a_step(rows: list[RunningRow], outranked: bool) -> bool:
    """Everyone advances: only more urgent work takes a second step in a row, and nothing takes a third."""
    return max(row.steps_lost for row in rows) < (2 if outranked else 1)
