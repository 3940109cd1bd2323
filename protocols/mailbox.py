"""One caller's unread events."""

from collections import deque
from collections.abc import Callable, Hashable
from typing import cast

from .events import Delta, Event, Finished, Progress, Status, Step
from .replies import join_deltas

FAR_BEHIND_TOKENS = 1024
MAX_UNREAD_STEPS = 256
MAX_UNREAD_EVENTS = 65_536
# A delta takes ten times the memory of its token.
_LONGEST_RUN = 64


class Mailbox:
    """Grows with requests and not with time: deltas merge, states replace each other, and steps are dropped."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._unread: deque[Event | list[Delta] | list[Progress | Status]] = deque()
        self._deltas: dict[Hashable, list[Delta]] = {}
        self._states: dict[Hashable, list[Progress | Status]] = {}
        self._tokens = 0
        self._steps = 0
        self._on_drained: Callable[[], None] | None = None

    def __len__(self) -> int:
        return len(self._unread)

    @property
    def far_behind(self) -> bool:
        return self._tokens > FAR_BEHIND_TOKENS

    def when_drained(self, callback: Callable[[], None]) -> None:
        self._on_drained = callback

    def put(self, event: Event) -> None:
        if isinstance(event, Delta):
            self._put_delta(event)
        elif isinstance(event, Progress | Status):
            self._put_state(event)
        elif isinstance(event, Finished):
            # A later request with the same id must not merge into what is unread of this one.
            self._deltas.pop(_subject(event), None)
            self._states.pop(_subject(event), None)
            self._unread.append(event)
        elif not isinstance(event, Step):
            self._unread.append(event)
        elif self._steps < MAX_UNREAD_STEPS:
            self._steps += 1
            self._unread.append(event)
        self._wake()

    def take(self) -> Event:
        entry = self._unread.popleft()
        if not isinstance(entry, list):
            self._steps -= isinstance(entry, Step)
            return entry
        last = entry[-1]
        merging = self._deltas if isinstance(last, Delta) else self._states
        if merging.get(subject := _subject(last)) is entry:
            del merging[subject]
        return self._take_deltas(cast("list[Delta]", entry)) if isinstance(last, Delta) else last

    def _put_delta(self, delta: Delta) -> None:
        self._tokens += len(delta.tokens)
        run = self._deltas.setdefault(_subject(delta), [])
        if not run:
            self._unread.append(run)
        run.append(delta)
        if len(run) > _LONGEST_RUN:
            run[:] = [join_deltas(run)]

    def _put_state(self, state: Progress | Status) -> None:
        latest = self._states.setdefault(_subject(state), [])
        if not latest:
            self._unread.append(latest)
        latest[:] = [state]

    def _take_deltas(self, run: list[Delta]) -> Delta:
        delta = join_deltas(run)
        self._tokens -= len(delta.tokens)
        if self._on_drained and self._tokens <= FAR_BEHIND_TOKENS // 2:
            callback, self._on_drained = self._on_drained, None
            callback()
        return delta


def _subject(event: Delta | Finished | Progress | Status) -> Hashable:
    return None if isinstance(event, Status) else (event.id, event.index)
