"""One caller's unread events."""

from collections import deque
from collections.abc import Callable, Hashable

from callboard.protocols.events import Delta, Event, Progress, Status, Step
from callboard.protocols.replies import join_deltas

FAR_BEHIND_TOKENS = 1024
MAX_UNREAD_STEPS = 256


class Mailbox:
    """Grows with requests and not with time: deltas merge, states replace each other, and steps are dropped."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._unread: deque[Event | list[Delta] | list[Progress | Status]] = deque()
        self._deltas: dict[tuple[str, int], list[Delta]] = {}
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
        if isinstance(last, Delta):
            return self._take_deltas(self._deltas.pop((last.id, last.index)))
        return self._states.pop(_subject(last))[-1]

    def _put_delta(self, delta: Delta) -> None:
        self._tokens += len(delta.tokens)
        run = self._deltas.setdefault((delta.id, delta.index), [])
        if not run:
            self._unread.append(run)
        run.append(delta)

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


def _subject(state: Progress | Status) -> Hashable:
    return (state.id, state.index) if isinstance(state, Progress) else None
