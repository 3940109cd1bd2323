"""The result queue's decisions: route events, end every choice once, and hold back for slow readers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import assert_never

from callboard.engine.messages import Drained, Ended, Hold, Release, Results, Route, Settled, ToResultQueue
from callboard.engine.tasks import Task
from callboard.engine.usage import total_usage
from callboard.protocols.events import Delta, Finished, Progress, Usage
from callboard.protocols.mailbox import Mailbox


@dataclass(slots=True)
class _Stream:
    task: Task
    mailbox: Mailbox
    finished: dict[int, Usage] = field(default_factory=dict)


class Router:
    def __init__(
        self,
        to_self: Callable[[Drained], None],
        to_queue: Callable[[Hold | Release], None],
        to_ingress: Callable[[Settled], None],
    ) -> None:
        self._to_self = to_self
        self._to_queue = to_queue
        self._to_ingress = to_ingress
        self.streams: dict[int, _Stream] = {}
        self.held: dict[Mailbox, set[int]] = {}

    def handle(self, message: ToResultQueue) -> None:
        match message:
            case Results(items):
                for item in items:
                    if isinstance(item, Ended):
                        self._end(item)
                    else:
                        self._deliver(*item)
            case Route(tasks, mailbox):
                self.streams.update((task.id, _Stream(task, mailbox)) for task in tasks)
            case Drained(mailbox):
                if held := self.held.pop(mailbox, None):
                    self._to_queue(Release(sorted(held)))
            case _:
                assert_never(message)

    def end_all(self, message: str) -> None:
        for task in list(self.streams):
            self._end(Ended(task, "error", message))

    def _deliver(self, task: int, event: Delta | Progress | Finished) -> None:
        stream = self.streams.get(task)
        if stream is None:
            return
        stream.mailbox.put(event)
        if isinstance(event, Finished):
            stream.finished[event.index] = event.usage
            # After an early end, the task's `Ended` follows and says why.
            if len(stream.finished) == stream.task.n and event.finish_reason not in _EARLY:
                self._settle(stream, None)
        elif stream.mailbox.far_behind:
            self._hold(task, stream.mailbox)

    def _hold(self, task: int, mailbox: Mailbox) -> None:
        held = self.held.setdefault(mailbox, set())
        if task not in held:
            held.add(task)
            mailbox.when_drained(lambda: self._to_self(Drained(mailbox)))
            self._to_queue(Hold(task))

    def _end(self, end: Ended) -> None:
        stream = self.streams.get(end.task)
        if stream is None:
            return
        task = stream.task
        usage = Usage(prompt_tokens=len(task.prompt))
        for index in range(task.first_index, task.first_index + task.n):
            if index not in stream.finished:
                stream.finished[index] = usage
                stream.mailbox.put(
                    Finished(id=task.request_id, index=index, finish_reason=end.reason, usage=usage)
                )
        self._settle(stream, end)

    def _settle(self, stream: _Stream, early_end: Ended | None) -> None:
        task = stream.task
        del self.streams[task.id]
        if held := self.held.get(stream.mailbox):
            held.discard(task.id)
            if not held:
                del self.held[stream.mailbox]
        first = stream.finished.pop(task.first_index)
        siblings = (
            Usage(completion_tokens=usage.completion_tokens, generation_seconds=usage.generation_seconds)
            for usage in stream.finished.values()
        )
        self._to_ingress(Settled(task.id, total_usage([first, *siblings]), early_end))


_EARLY = frozenset({"cancelled", "timeout", "error"})
