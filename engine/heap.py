"""A heap whose items can be re-ranked and removed."""

import heapq
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)
Rank = tuple[tuple[float, ...], int]
"""The number makes it unique, so that items are never compared."""


class Heap(Generic[Item]):
    """Outdated entries stay where they are until they surface, or until they outnumber the rest."""

    def __init__(self) -> None:
        self._ranks: dict[Item, Rank] = {}
        self._entries: list[tuple[Rank, Item]] = []

    def __len__(self) -> int:
        return len(self._ranks)

    def __contains__(self, item: Item) -> bool:
        return item in self._ranks

    def __iter__(self) -> Iterator[Item]:
        """In order of rank, sorting only as far as it is read. Change nothing while iterating."""
        if not self._ranks:
            return
        frontier, entries = [(self._top()[0], 0)], self._entries
        while frontier:
            rank, index = heapq.heappop(frontier)
            if self._ranks.get(item := entries[index][1]) is rank:
                yield item
            for child in range(2 * index + 1, min(2 * index + 3, len(entries))):
                heapq.heappush(frontier, (entries[child][0], child))

    def set(self, item: Item, rank: Rank) -> None:
        if self._ranks.get(item) != rank:
            self._ranks[item] = rank
            heapq.heappush(self._entries, (rank, item))
            self._compact()

    def discard(self, item: Item) -> None:
        self._ranks.pop(item, None)
        self._compact()

    def first(self) -> Item:
        return self._top()[1]

    def first_rank(self) -> Rank:
        return self._top()[0]

    def _top(self) -> tuple[Rank, Item]:
        entries = self._entries
        while self._ranks.get(entries[0][1]) is not entries[0][0]:
            heapq.heappop(entries)
        return entries[0]

    def _compact(self) -> None:
        if len(self._entries) > 2 * len(self._ranks) + 16:
            self._entries = [(rank, item) for item, rank in self._ranks.items()]
            heapq.heapify(self._entries)


class Deadlines:
    """When each of some serial numbers runs out."""

    def __init__(self) -> None:
        self._heap: Heap[int] = Heap()

    @property
    def next(self) -> float | None:
        if not self._heap:
            return None
        (deadline,), _ = self._heap.first_rank()
        return deadline

    def set(self, serial: int, deadline: float) -> None:
        self._heap.set(serial, ((deadline,), serial))

    def discard(self, serial: int) -> None:
        self._heap.discard(serial)

    def take_due(self, now: float) -> list[int]:
        due = []
        while (deadline := self.next) is not None and deadline <= now:
            due.append(self._heap.first())
            self.discard(due[-1])
        return due
