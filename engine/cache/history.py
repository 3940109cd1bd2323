"""The prompts that were computed lately, whether or not they are still cached, which explains a miss.

Like the ghost lists of ARC, it keeps tokens and no cells.
"""

from collections import deque
from itertools import count
from typing import NamedTuple

from callboard.protocols.events import CacheMiss

from ..tasks import Prefix
from .prefix_tree import PrefixTree, common_length

_MOST_PROMPTS = 256
_MOST_TOKENS = 2**20
_MOST_AHEAD = 32


class _Ahead(NamedTuple):
    """Work ahead computed the prefix from `start` on, and no request has used that yet."""

    prefix: Prefix
    start: int


class PromptHistory:
    def __init__(self) -> None:
        self._tree = PrefixTree()
        self._numbers = count()
        self._ahead: deque[_Ahead] = deque(maxlen=_MOST_AHEAD)

    def add(self, prefix: Prefix) -> None:
        tree = self._tree
        superseded = tree.match(*prefix, len(prefix.tokens), tree.ends_at).holder
        tree.insert(next(self._numbers), *prefix)
        if superseded is not None:
            tree.truncate(superseded, 0)
        while len(tree.leaves) > _MOST_PROMPTS or tree.cells > _MOST_TOKENS:
            tree.truncate(next(iter(tree.leaves)), 0)

    def add_ahead(self, prefix: Prefix, start: int) -> None:
        if start < len(prefix.tokens):
            self._ahead.append(_Ahead(prefix, start))

    def take_ahead(self, prompt: Prefix, cached: int) -> int:
        """How many of the prompt's `cached` tokens are work ahead that is used for the first time."""
        total = 0
        for ahead in [each for each in self._ahead if each.prefix.cache_key == prompt.cache_key]:
            if (used := min(cached, common_length(ahead.prefix.tokens, prompt.tokens)) - ahead.start) > 0:
                total += used
                self._ahead.remove(ahead)
        return total

    def explain(self, prompt: Prefix, cached: int, in_pool: int) -> CacheMiss | None:
        """`in_pool` is the longest prefix that the pool holds, usable or not. The last token is always computed."""
        limit = len(prompt.tokens) - 1
        if cached >= limit:
            return None
        if in_pool > cached:
            return CacheMiss(reason="not_resumable", token=in_pool)
        earlier = self._tree.match(*prompt, limit, self._tree.ends_at)
        if earlier.seen > cached:
            return CacheMiss(reason="evicted", token=earlier.seen)
        # One token in common is only the mark that every prompt begins with.
        has_parted = 1 < cached == earlier.seen > earlier.length
        return CacheMiss(reason="diverged" if has_parted else "new", token=cached)
