"""A radix tree over tokens, as in SGLang's RadixAttention, that mirrors which cells of the KV cache are shared.

A node is a run of cells, and its holders are the sequences that contain them. Equal tokens that were computed
apart occupy different cells, so they are different nodes, and siblings may begin alike. Each holder ends
exactly at the end of a node, and a node is merged with an only child that has the same holders. So a holder's
last node is what it does not have in common with any branch or shorter holder.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..tasks import CacheKey


@dataclass(slots=True, eq=False)
class Node:
    cache_key: CacheKey
    parent: "Node | None"
    start: int
    tokens: list[int]
    holders: set[int]
    users: int = 0
    children: "list[Node]" = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Match(NamedTuple):
    holder: int | None
    length: int
    active: int
    """How much of `length` running sequences hold."""
    seen: int
    """The longest prefix in the tree, usable or not."""


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of the common prefix. It bisects, because comparing slices runs in C."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


class PrefixTree:
    """The tree, with counts of its cells. Holders below `running_ids` are users, whose cells are active."""

    def __init__(self, running_ids: int = 0) -> None:
        self._running_ids = running_ids
        self._roots: dict[CacheKey, list[Node]] = {}
        self.leaves: dict[int, Node] = {}
        self.cells = 0
        self.active = 0

    def length(self, holder: int) -> int:
        leaf = self.leaves.get(holder)
        return leaf.end if leaf else 0

    def path(self, holder: int) -> Iterator[Node]:
        """From the holder's last node to its first."""
        node = self.leaves.get(holder)
        while node:
            yield node
            node = node.parent

    def tokens(self, holder: int) -> list[int]:
        return [token for node in reversed(list(self.path(holder))) for token in node.tokens]

    def match(
        self, cache_key: CacheKey, tokens: list[int], limit: int, usable: Callable[[int, int], bool]
    ) -> Match:
        """The longest prefix of at most `limit` tokens for which `usable(holder, length)` holds."""
        reached = sorted(self._reach(cache_key, tokens, limit), key=lambda found: found[:2], reverse=True)
        seen = reached[0][0] if reached else 0
        for length, active, node in reached:
            for holder in node.holders:
                if usable(holder, length):
                    return Match(holder, length, active, seen)
        return Match(None, 0, 0, seen)

    def extend(self, holder: int, cache_key: CacheKey, tokens: list[int]) -> None:
        """Adds new cells."""
        leaf, users = self.leaves.get(holder), holder < self._running_ids
        if leaf and len(leaf.holders) == 1:
            leaf.tokens += tokens
        else:
            node = Node(cache_key, leaf, leaf.end if leaf else 0, list(tokens), {holder}, users)
            self._siblings(node).append(node)
            self.leaves[holder] = node
        self.cells += len(tokens)
        self.active += users * len(tokens)

    def insert(self, holder: int, cache_key: CacheKey, tokens: list[int]) -> None:
        """Adds a holder that shares all that it can. This is for a tree that indexes tokens, and mirrors no cells."""
        known = self.match(cache_key, tokens, len(tokens), lambda holder, length: True)
        if known.holder is not None:
            self.share(known.holder, holder, known.length)
        if known.length < len(tokens):
            self.extend(holder, cache_key, tokens[known.length :])

    def ends_at(self, holder: int, length: int) -> bool:
        return self.length(holder) == length

    def share(self, source: int, target: int, length: int) -> None:
        self.leaves[target] = self._cut(source, length)
        for node in self.path(target):
            node.holders.add(target)
            if target < self._running_ids:
                self.active += 0 if node.users else len(node.tokens)
                node.users += 1

    def truncate(self, holder: int, length: int) -> None:
        kept = self._cut(holder, length) if length else None
        left = [node for node in self.path(holder) if node.start >= length]
        for node in left:
            self._leave(node, holder)
        if kept:
            self.leaves[holder] = kept
        else:
            self.leaves.pop(holder, None)
        for node in left:
            if len(node.children) == 1 and len(node.children[0].holders) == len(node.holders):
                self._merge(node, node.children[0])

    def _reach(self, cache_key: CacheKey, tokens: list[int], limit: int) -> Iterator[tuple[int, int, Node]]:
        first = tokens[0] if limit else None
        pending = [(node, 0) for node in self._roots.get(cache_key, ()) if node.tokens[0] == first]
        while pending:
            node, active = pending.pop()
            length = node.start + common_length(node.tokens, tokens[node.start : min(node.end, limit)])
            active = length if node.users else active
            yield length, active, node
            if length == node.end < limit:
                following = tokens[length]
                pending += [(child, active) for child in node.children if child.tokens[0] == following]

    def _siblings(self, node: Node) -> list[Node]:
        return node.parent.children if node.parent else self._roots.setdefault(node.cache_key, [])

    def _cut(self, holder: int, length: int) -> Node:
        """Returns the holder's node that ends at `length`, splitting one if need be."""
        node = next(node for node in self.path(holder) if node.start < length)
        if node.end == length:
            return node
        at = length - node.start
        upper = Node(
            node.cache_key, node.parent, node.start, node.tokens[:at], set(node.holders), node.users, [node]
        )
        siblings = self._siblings(node)
        siblings[siblings.index(node)] = upper
        node.parent, node.start, node.tokens = upper, length, node.tokens[at:]
        return upper

    def _leave(self, node: Node, holder: int) -> None:
        node.holders.remove(holder)
        if holder < self._running_ids:
            node.users -= 1
            self.active -= 0 if node.users else len(node.tokens)
        if not node.holders:
            self.cells -= len(node.tokens)
            siblings = self._siblings(node)
            siblings.remove(node)
            if not siblings and node.parent is None:
                del self._roots[node.cache_key]

    def _merge(self, node: Node, child: Node) -> None:
        siblings = self._siblings(node)
        siblings[siblings.index(node)] = child
        child.parent, child.start, child.tokens = node.parent, node.start, node.tokens + child.tokens
