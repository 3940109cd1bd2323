"""The tasks that wait for slots, in the order in which they are to get them.

Tasks wait in one line for each flow and shape, so a task that cannot be placed hides nobody who can.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from callboard.engine.fair import FairShares, Flow
from callboard.engine.heap import Heap, Rank


class Shape(NamedTuple):
    """Tasks of one shape fit into the same free slots."""

    named_slot: int | None
    width: int


class Lines:
    def __init__(self, shares: FairShares) -> None:
        self._shares = shares
        self._lines: dict[Flow, dict[Shape, Heap[int]]] = {}
        self._lines_of_shape = Counter[Shape]()

    def __bool__(self) -> bool:
        return bool(self._lines)

    def add(self, task: int, flow: Flow, shape: Shape, rank: Rank) -> None:
        lines = self._lines.setdefault(flow, {})
        if shape not in lines:
            lines[shape] = Heap()
            self._lines_of_shape[shape] += 1
        lines[shape].set(task, rank)
        self._shares.wait(flow)

    def remove(self, task: int, flow: Flow, shape: Shape) -> None:
        lines = self._lines[flow]
        lines[shape].discard(task)
        if not lines[shape]:
            del lines[shape]
            self._lines_of_shape -= Counter([shape])
        if not lines:
            del self._lines[flow]
            self._shares.leave(flow)

    def firsts(self, flow: Flow) -> list[int]:
        """The flow's next task of each shape."""
        return [line.first() for line in self._lines.get(flow, {}).values()]

    def fronts(self, free_slots: int) -> Iterator[list[int]]:
        """The next task of each shape, the first to go first. A line with no rival gives as many as would fit."""
        seen: set[tuple[Shape, bool]] = set()
        unseen = set(self._lines_of_shape)
        for flow in self._shares.order():
            # One that goes ahead on credit preempts nobody more urgent, so the next of its shape is offered too.
            on_credit = self._shares.has_credit(flow.priority)
            for shape, line in sorted(self._lines[flow].items(), key=lambda each: each[1].first_rank()):
                if (shape, on_credit) not in seen:
                    seen.add((shape, on_credit))
                    is_alone = len(self._lines) == len(self._lines_of_shape) == 1 and not on_credit
                    most = free_slots // shape.width if is_alone and shape.named_slot is None else 1
                    yield list(islice(line, max(1, most)))
                if not on_credit:
                    unseen.discard(shape)
            if not unseen:
                return
