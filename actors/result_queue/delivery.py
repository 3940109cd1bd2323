"""The result queue's decisions: route events, end every choice once, and hold back for slow readers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import assert_never

from callboard.engine.messages import (
    Answer,
    Began,
    Conclude,
    Drained,
    Ended,
    Hold,
    Release,
    Results,
    Route,
    Settled,
    ToResultQueue,
    Wrote,
)
from callboard.engine.tasks import Task
from callboard.engine.usage import total_usage
from callboard.protocols.events import Delta, Finished, Progress, Usage
from callboard.protocols.mailbox import Mailbox
from callboard.protocols.replies import ReplyBuilder
from callboard.protocols.sizes import event_bytes

# The ingress hears of results in steps of this size, and not of every token.
REPORT_BYTES = 64 * 1024
# A task is held when it writes. Past this many, the reader's other tasks are held before they begin.
MAX_HELD_ONE_BY_ONE = 32


@dataclass(slots=True)
class RoutedTask:
    task: Task
    mailbox: Mailbox
    finished: dict[int, Usage] = field(default_factory=dict)
    writing: set[int] = field(default_factory=set)
    """The choices that have begun and not finished."""
    unreported_bytes: int = 0
    answer: ReplyBuilder | None = None

    def weigh(self, event: Delta | Progress | Finished) -> None:
        before = len(self.writing)
        if isinstance(event, Delta):
            self.writing.add(event.index)
        elif isinstance(event, Finished):
            self.writing.discard(event.index)
        self.unreported_bytes += event_bytes(event) + (len(self.writing) - before) * self.task.choice_bytes


class Delivery:
    def __init__(
        self,
        to_self: Callable[[Drained], None],
        to_queue: Callable[[Hold | Release], None],
        to_ingress: Callable[[Began | Settled | Wrote], None],
    ) -> None:
        self._to_self = to_self
        self._to_queue = to_queue
        self._to_ingress = to_ingress
        self.routes: dict[int, RoutedTask] = {}
        self.held: dict[Mailbox, set[int]] = {}

    def handle(self, message: ToResultQueue) -> None:
        match message:
            case Results(items):
                for item in items:
                    if isinstance(item, Ended):
                        self._end(item)
                    else:
                        self._deliver(*item)
                for item in items:
                    if not isinstance(item, Ended):
                        self._report_size(item[0])
            case Conclude(events, mailbox, on_written):
                on_written()
                for event in events:
                    mailbox.put(event)
            case Route(accepted, tasks, mailbox):
                mailbox.put(accepted)
                self.routes.update(
                    (task.id, RoutedTask(task, mailbox, answer=ReplyBuilder() if task.conversation else None))
                    for task in tasks
                )
                if mailbox.far_behind and len(self.held.get(mailbox, ())) > MAX_HELD_ONE_BY_ONE:
                    self._hold([task.id for task in tasks], mailbox)
            case Drained(mailbox):
                if held := self.held.pop(mailbox, None):
                    self._to_queue(Release(sorted(held)))
            case _:
                assert_never(message)

    def end_all(self) -> None:
        for task in list(self.routes):
            self._end(Ended(task, "error"))

    def _deliver(self, task: int, event: Delta | Progress | Finished) -> None:
        routed = self.routes.get(task)
        if routed is None:
            return
        if isinstance(event, Delta) and not (routed.writing or routed.finished):
            self._to_ingress(Began(task))
        routed.mailbox.put(event)
        routed.weigh(event)
        if routed.answer:
            routed.answer.add(event)
        if isinstance(event, Finished):
            routed.finished[event.index] = event.usage
            # After an early end, the task's `Ended` follows and says why.
            if len(routed.finished) == routed.task.n and event.finish_reason not in _EARLY:
                self._settle(routed, None)
        elif routed.mailbox.far_behind:
            self._hold_writer(task, routed.mailbox)

    def _report_size(self, task: int) -> None:
        routed = self.routes.get(task)
        if routed and abs(routed.unreported_bytes) >= REPORT_BYTES:
            self._to_ingress(Wrote(task, routed.unreported_bytes))
            routed.unreported_bytes = 0

    def _hold_writer(self, task: int, mailbox: Mailbox) -> None:
        held = self.held.get(mailbox, ())
        if task in held:
            return
        if len(held) < MAX_HELD_ONE_BY_ONE:
            self._hold([task], mailbox)
        else:
            of_reader = [each for each, routed in self.routes.items() if routed.mailbox is mailbox]
            self._hold([each for each in of_reader if each not in held], mailbox)

    def _hold(self, tasks: list[int], mailbox: Mailbox) -> None:
        self.held.setdefault(mailbox, set()).update(tasks)
        mailbox.when_drained(lambda: self._to_self(Drained(mailbox)))
        for task in tasks:
            self._to_queue(Hold(task))

    def _end(self, end: Ended) -> None:
        routed = self.routes.get(end.task)
        if routed is None:
            return
        task = routed.task
        usage = Usage(prompt_tokens=len(task.prompt))
        for index in range(task.first_index, task.first_index + task.n):
            if index not in routed.finished:
                routed.finished[index] = usage
                routed.mailbox.put(
                    Finished(id=task.request_id, index=index, finish_reason=end.reason, usage=usage)
                )
        self._settle(routed, end)

    def _settle(self, routed: RoutedTask, early_end: Ended | None) -> None:
        task = routed.task
        del self.routes[task.id]
        if held := self.held.get(routed.mailbox):
            held.discard(task.id)
            if not held:
                del self.held[routed.mailbox]
        first = routed.finished.pop(task.first_index)
        siblings = (
            Usage(
                completion_tokens=usage.completion_tokens,
                reasoning_tokens=usage.reasoning_tokens,
                generation_seconds=usage.generation_seconds,
                paused_seconds=usage.paused_seconds,
            )
            for usage in routed.finished.values()
        )
        usage = total_usage([first, *siblings])
        unreported = routed.unreported_bytes - len(routed.writing) * task.choice_bytes
        answer = Answer(task, routed.answer.reply().choices[0]) if routed.answer and not early_end else None
        self._to_ingress(Settled(task.id, usage, early_end, unreported, answer))


_EARLY = frozenset({"cancelled", "timeout", "error"})
