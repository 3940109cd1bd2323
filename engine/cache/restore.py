"""A prefix on its way from a tier into a slot, piece by piece."""

from collections import deque
from typing import Any

from ..tasks import CacheKey
from .tier import Read, Span, Tier


class Restore:
    def __init__(
        self, tier: Tier[Any], spans: list[Span[Any]], cache_key: CacheKey, tokens: list[int], deadline: float
    ) -> None:
        self.tier = tier
        self.spans = deque(spans)
        self.cache_key = cache_key
        self.tokens = tokens
        self.deadline = deadline
        """The time to give up, at which a prefill would have been as quick."""
        self._reads: deque[Read] = deque()

    def take(self) -> tuple[Span[Any], Any] | None:
        """The next span and its state, if that has come. Reads ahead as far as the tier allows."""
        spans, reads = self.spans, self._reads
        while len(reads) < len(spans) and (read := self.tier.read(spans[len(reads)].piece)):
            reads.append(read)
        if not (reads and reads[0].done):
            return None
        self.tier.release(read := reads.popleft())
        return spans.popleft(), read.state

    def stop(self) -> None:
        self.spans.clear()
        while self._reads:
            self.tier.release(self._reads.popleft())
