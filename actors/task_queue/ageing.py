"""Keeps low priorities from starving, and does no more than that.

A task starves when it gets next to no steps for a whole period, while more urgent work that started after it
began to wait gets many. It makes no difference whether it waits for a slot, for cells or for room in the batch.
Each such period moves it halfway to that work's priority. The boost ends when nothing passes the task any more, or
when it has had a quantum.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from callboard.engine.messages import Service
from callboard.engine.policy import AGED_QUANTUM_SECONDS, AGEING_PERIOD_SECONDS
from callboard.engine.tasks import Task

# Work that runs for less of a period is passing through, and starves nobody.
_SUSTAINED_SECONDS = AGEING_PERIOD_SECONDS / 2
# Work that advances for this much of a period is slow, and not starving.
_PROGRESS_SECONDS = AGEING_PERIOD_SECONDS / 10


@dataclass(slots=True)
class Wait:
    """One task's wait to be served."""

    task: Task
    since: float
    priority: int
    advanced_seconds: float = 0.0

    def restart(self, now: float) -> None:
        self.since, self.priority, self.advanced_seconds = now, self.task.priority, 0.0


@dataclass(slots=True)
class _Served:
    """What a task has had in this period. It outlives the task, and so does not hold its prompt."""

    priority: int
    assigned_at: float
    seconds: float = 0.0
    advancing_seconds: float = 0.0

    @property
    def is_enough(self) -> bool:
        return self.seconds >= _SUSTAINED_SECONDS or self.advancing_seconds >= _PROGRESS_SECONDS


class Ageing:
    def __init__(self, now: float) -> None:
        self._period_began = now
        self._served: dict[int, _Served] = {}

    def observe(self, service: Service, wait: Wait | None, now: float) -> None:
        """`wait` is None for a task that has ended."""
        total = self._served.setdefault(service.task.id, _Served(service.task.priority, service.assigned_at))
        total.assigned_at, total.seconds = service.assigned_at, total.seconds + service.seconds
        total.advancing_seconds += service.advancing_seconds
        if wait:
            wait.advanced_seconds += service.advancing_seconds
            if wait.advanced_seconds >= AGED_QUANTUM_SECONDS:
                wait.restart(now)

    def is_due(self, now: float) -> bool:
        return now - self._period_began >= AGEING_PERIOD_SECONDS

    def end_period(self, waits: Iterable[Wait], now: float) -> None:
        """Sets the priority of each wait. They come in order of arrival."""
        newcomers: defaultdict[int, float] = defaultdict(float)
        earlier = []
        for service in self._served.values():
            if service.assigned_at >= self._period_began:
                newcomers[service.priority] += service.seconds
            else:
                earlier.append(service)
        for wait in self._starving(waits):
            passers = [(each.priority, each.seconds) for each in earlier if each.assigned_at >= wait.since]
            target = _typical_priority([*passers, *newcomers.items()], wait.task.priority)
            wait.priority = (
                max(target, (wait.priority + target) // 2) if target < wait.task.priority else target
            )
        self._period_began, self._served = now, {}

    def _starving(self, waits: Iterable[Wait]) -> Iterator[Wait]:
        """Only a tenant's oldest task of each priority, or a long backlog would outrank other tenants."""
        seen = set()
        for wait in waits:
            task, service = wait.task, self._served.get(wait.task.id)
            served = service and service.is_enough
            if wait.since <= self._period_began and not served and (task.tenant, task.priority) not in seen:
                seen.add((task.tenant, task.priority))
                yield wait


def _typical_priority(served: list[tuple[int, float]], own: int) -> int:
    """The median priority, by seconds served, of the work more urgent than `own`. With little of that, `own`."""
    urgent = sorted((priority, seconds) for priority, seconds in served if priority < own)
    total, so_far = sum(seconds for _, seconds in urgent), 0.0
    for priority, seconds in urgent if total >= _SUSTAINED_SECONDS else ():
        so_far += seconds
        if so_far > total / 2:
            return priority
    return own
