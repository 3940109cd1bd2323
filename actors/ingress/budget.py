"""The bytes that admitted requests hold, from their arrival until their results have been read."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from callboard.engine.fair import Flow
from callboard.engine.preparation import Cost
from callboard.protocols.errors import InvalidRequestError, OverloadedError

from .bound import Bound

# Answers grow after they are admitted. Without room for that, a full queue would end the ones that are running.
HEADROOM = 1.125
# A few large requests, or a few results that nobody reads, must not keep everyone else out.
ORDINARY_BYTES = 2**20
LARGE_SHARE = 0.75


@dataclass(slots=True)
class Holding:
    flow: Flow
    inputs: int = 0
    reserved: int = 0
    """For results that are sure to come."""
    written: int = 0
    """Results, and what the choices that are writing them hold."""
    past_limit: int = 0
    """What it has got from the reserves."""

    @property
    def size(self) -> int:
        return self.inputs + max(self.reserved, self.written)


class Budget:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._large_limit = max(int(LARGE_SHARE * limit), min(limit, ORDINARY_BYTES))
        self._bound = Bound(limit)
        self._held_by_large = self._past_limit = 0

    @property
    def held(self) -> int:
        return self._bound.held

    def reserve(self, holding: Holding, cost: Cost) -> None:
        """Raises if there is no room."""
        more = cost.inputs + cost.results
        size = holding.size + more
        if size > self._large_limit:
            raise InvalidRequestError(
                f"the request and its results need at least {size} bytes of memory, and `max_held_bytes` allows "
                f"one {self._large_limit}: send fewer prompts, or lower `n` or `logprobs`",
                "too_large",
            )
        if more and not self._bound.has_room(holding.flow, more):
            raise OverloadedError(
                f"the queue is full: its requests and unread results hold `max_held_bytes`, {self._limit} bytes"
            )
        large_others = self._held_by_large - _if_large(holding.size)
        if more and size > ORDINARY_BYTES and large_others + size > self._large_limit:
            raise OverloadedError(
                f"the queue is full for requests of over {ORDINARY_BYTES} bytes: they and their unread results hold "
                f"their share of `max_held_bytes`, {self._large_limit} bytes"
            )
        past_limit = min(more, max(0, self.held + more - self._limit))
        holding.past_limit += past_limit
        self._past_limit += past_limit
        with self._changing(holding):
            holding.inputs += cost.inputs
            holding.reserved += cost.results

    def move(self, holding: Holding, flow: Flow) -> None:
        self._bound.move(holding.flow, flow, holding.size)
        holding.flow = flow

    def write(self, holding: Holding, size: int) -> None:
        with self._changing(holding):
            holding.written += size

    def release(self, holding: Holding) -> None:
        self._past_limit -= holding.past_limit
        with self._changing(holding):
            holding.inputs = holding.reserved = holding.written = holding.past_limit = 0

    def is_overdrawn_by(self, holding: Holding) -> bool:
        """An answer of ordinary size goes on, whatever the large ones hold."""
        if holding.written > ORDINARY_BYTES and self._held_by_large > HEADROOM * self._large_limit:
            return True
        # What the reserves have let in must not end a request that was there before.
        return self.held - self._past_limit > HEADROOM * self._limit

    def overdraft(self) -> OverloadedError:
        return OverloadedError(
            f"results have outgrown `max_held_bytes`, {self._limit} bytes, and this request's were the "
            "largest: lower `max_tokens`, `n` or `logprobs`"
        )

    @contextmanager
    def _changing(self, holding: Holding) -> Iterator[None]:
        before = holding.size
        yield
        self._bound.add(holding.flow, holding.size - before)
        self._held_by_large += _if_large(holding.size) - _if_large(before)


def _if_large(size: int) -> int:
    return size if size > ORDINARY_BYTES else 0
