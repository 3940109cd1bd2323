"""The one rule for who goes next.

1. The most urgent priority that has work gets at least four fifths of what is contested. The less urgent ones divide
   the rest by the same rule.
2. Within a priority, tenants share by weight.
3. What one does not use, the others get, and being idle earns no credit.

This is hierarchical fair queueing. Each resource has an instance, which is told who waits, says who is next, and is
charged what each use cost, in the resource's own unit.

Between tenants it is start-time fair queueing (Goyal, Vin and Cheng, 1996). A tenant's *tag* is the service that it has
had, divided by its weight, and the lowest tag goes next. A tenant that starts to wait has its tag raised to a virtual
clock, which runs among the tags of those who wait.

Between priorities it is a deficit counter, so that the urgent have their share at every moment and not only in the long
run. Service to one priority earns the next less urgent one *credit*, and that one goes ahead when its credit covers
its next use.
"""

from bisect import bisect_right, insort
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

from .heap import Heap

# A little over four fifths, since changing between kinds of work has costs that nobody is charged.
URGENT_SHARE = 5 / 6
# Below any that a request can have. Like Linux's SCHED_IDLE, it earns no credit.
IDLE_PRIORITY = 2**31
# The priorities, and the tenants of each, whose debts are remembered although they do not wait.
_REMEMBERED = 64
# A flow gets further ahead only with what those who wait cannot use, as when they wait for one slot. That is free.
_MOST_USES_AHEAD = 16


class Flow(NamedTuple):
    """Those who share one account."""

    priority: int
    tenant: Hashable


@dataclass(slots=True)
class _Level:
    """One priority's accounts."""

    next_cost: float
    credit: float = 0.0
    clock: float = 0.0
    tags: dict[Hashable, float] = field(default_factory=dict)
    deposits: dict[Hashable, float] = field(default_factory=dict)
    waiting: Heap[Hashable] = field(default_factory=Heap)
    furthest_ahead: Heap[Hashable] = field(default_factory=Heap)


class FairShares:
    """One resource's accounts. A use is taken to cost `usual_cost`, until `affords` says otherwise."""

    def __init__(
        self,
        usual_cost: float,
        weight: Callable[[Any], float] = lambda _: 1.0,
        urgent_share: float = URGENT_SHARE,
    ) -> None:
        self._usual_cost = usual_cost
        self._urgent_share = urgent_share
        self._levels: dict[int, _Level] = {}
        self._priorities: list[int] = []
        """Those that wait, the most urgent first."""
        self._in_credit: set[int] = set()
        self._levels_in_use = 0
        self._ties = count()
        self.weight = weight
        self.waiting: set[Flow] = set()

    def wait(self, flow: Flow) -> None:
        """The flow has work that it could do now."""
        if flow not in self.waiting:
            level = self._level(flow.priority)
            tag = self._no_further_behind(level, flow, level.clock)
            if not level.waiting:
                insort(self._priorities, flow.priority)
            self.waiting.add(flow)
            self._set_tag(level, flow, tag)
            self._add_credit(flow.priority, 0.0)

    def leave(self, flow: Flow) -> None:
        """The flow keeps its account, and earns nothing more."""
        if flow in self.waiting:
            self.waiting.remove(flow)
            level = self._levels[flow.priority]
            level.waiting.discard(flow.tenant)
            level.furthest_ahead.discard(flow.tenant)
            if not level.waiting:
                del self._priorities[bisect_right(self._priorities, flow.priority) - 1]
                self._in_credit.discard(flow.priority)
            self._forget_old(level)

    def set_waiting(self, flows: Collection[Flow]) -> None:
        for flow in flows:
            self.wait(flow)
        if len(self.waiting) > len(flows):
            for flow in self.waiting.difference(flows):
                self.leave(flow)

    def order(self) -> Iterator[Flow]:
        """Every flow that waits, the next first. Change nothing while iterating."""
        on_credit = [priority for priority in sorted(self._in_credit) if self.has_credit(priority)]
        for priority in on_credit:
            yield from (Flow(priority, tenant) for tenant in self._levels[priority].waiting)
        for priority in self._priorities:
            if priority not in on_credit:
                yield from (Flow(priority, tenant) for tenant in self._levels[priority].waiting)

    @property
    def most_urgent(self) -> int | None:
        return self._priorities[0] if self._priorities else None

    def credit(self, priority: int) -> float:
        return self._levels[priority].credit if priority in self._in_credit else 0.0

    def has_credit(self, priority: int) -> bool:
        """Whether the priority may go ahead of more urgent work."""
        return priority in self._in_credit and self.credit(priority) >= self._levels[priority].next_cost

    def affords(self, priority: int, cost: float) -> bool:
        """Says what the priority's next use costs, so that it can save up for that. Returns `has_credit`."""
        self._level(priority).next_cost = cost
        return self.has_credit(priority)

    def tag(self, flow: Flow) -> float:
        """Comparable between the tenants of one priority. It includes the flow's deposit."""
        level = self._level(flow.priority)
        return self._service(level, flow) + level.deposits.get(flow.tenant, 0.0)

    def set_deposit(self, flow: Flow, cost: float) -> None:
        """Counts what the flow is about to use towards its place in the order, and not as service."""
        level = self._level(flow.priority)
        level.deposits.pop(flow.tenant, None)
        if cost:
            level.deposits[flow.tenant] = cost / self.weight(flow.tenant)
        if flow in self.waiting:
            self._set_tag(level, flow, level.tags[flow.tenant])

    def spend_credit(self, priority: int, cost: float) -> None:
        level = self._level(priority)
        level.credit = max(level.credit, -_MOST_USES_AHEAD * max(self._usual_cost, level.next_cost))
        self._add_credit(priority, -cost)

    def charge(self, flow: Flow, cost: float) -> None:
        level = self._level(flow.priority)
        if self._priorities and self._priorities[0] < flow.priority:
            self.spend_credit(flow.priority, cost)
        else:
            # What no more urgent work wanted leaves no debt.
            self.spend_credit(flow.priority, min(cost, max(0.0, level.credit)))
        self._pay_less_urgent(flow.priority, cost * (1 - self._urgent_share) / self._urgent_share)
        if not level.waiting:
            level.tags.clear()
            return
        service = cost / self.weight(flow.tenant)
        first = level.waiting.first()
        furthest = level.tags[first] + _MOST_USES_AHEAD * self._usual_cost / self.weight(first)
        self._set_tag(level, flow, min(self._service(level, flow), furthest) + service)
        # The clock moves with all service, or a stream of new tenants could keep an old one waiting for ever.
        earliest, latest = level.tags[level.waiting.first()], level.tags[level.furthest_ahead.first()]
        level.clock = max(earliest, min(level.clock + service / len(level.waiting), latest))

    def _pay_less_urgent(self, priority: int, earned: float) -> None:
        """Pays the next priority that waits. Those behind it earn when it is served, and get what it cannot use."""
        for index in range(bisect_right(self._priorities, priority), len(self._priorities)):
            if not earned or self._priorities[index] == IDLE_PRIORITY:
                break
            level, is_last = self._levels[self._priorities[index]], index == len(self._priorities) - 1
            unused = max(0.0, level.credit - 2 * level.next_cost)
            self._add_credit(
                self._priorities[index], earned * (1 if is_last else self._urgent_share) - unused
            )
            earned = unused

    def _add_credit(self, priority: int, amount: float) -> None:
        level = self._level(priority)
        level.credit += amount
        if level.credit > 0 and level.waiting:
            self._in_credit.add(priority)
        else:
            self._in_credit.discard(priority)

    def _service(self, level: _Level, flow: Flow) -> float:
        if flow in self.waiting:
            return level.tags[flow.tenant]
        return self._no_further_behind(
            level, flow, level.tags[level.waiting.first()] if level.waiting else level.clock
        )

    def _no_further_behind(self, level: _Level, flow: Flow, others: float) -> float:
        """The tag of a flow that does not wait. It may be two uses behind, as one is between two of its requests."""
        if not level.waiting or flow.tenant not in level.tags:
            return max(others, level.tags.get(flow.tenant, others))
        return max(
            level.tags[flow.tenant], others - 2 * self._usual_cost / self.weight(level.waiting.first())
        )

    def _set_tag(self, level: _Level, flow: Flow, tag: float) -> None:
        level.tags[flow.tenant] = tag
        if flow in self.waiting:
            level.waiting.set(flow.tenant, ((tag + level.deposits.get(flow.tenant, 0.0),), next(self._ties)))
            level.furthest_ahead.set(flow.tenant, ((-tag,), next(self._ties)))

    def _level(self, priority: int) -> _Level:
        if priority not in self._levels:
            if len(self._levels) > 2 * self._levels_in_use + _REMEMBERED:
                self._levels = {
                    each: level for each, level in self._levels.items() if level.waiting or level.deposits
                }
                self._levels_in_use = len(self._levels)
            self._levels[priority] = _Level(self._usual_cost)
        return self._levels[priority]

    def _forget_old(self, level: _Level) -> None:
        if len(level.tags) > 2 * len(level.waiting) + 2 * _REMEMBERED:
            away = [tenant for tenant in level.tags if tenant not in level.waiting]
            for tenant in away[:-_REMEMBERED]:
                del level.tags[tenant]
