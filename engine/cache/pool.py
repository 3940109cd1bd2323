"""All accounting of the pool: what it holds, what may be shared, and what to evict.

A running sequence uses its slot's number as its id, which keeps a batch's ids dense. The ids above those hold
idle entries: finished or paused sequences, and checkpoints. Every idle entry can be evicted.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from callboard.protocols.events import CacheStatus

from ..backend import Backend
from ..costs import StepCosts
from ..tasks import CacheKey
from .host import HostCache
from .prefix_tree import Match, PrefixTree

# A snapshot holds a whole sequence, which is too much to spend on saving fewer tokens than this.
MIN_TOKENS_TO_SAVE = 16


@dataclass(slots=True)
class _Idle:
    used_at: int
    offered_to_host: bool = False


class Pool:
    def __init__(
        self, backend: Backend, slots: int, host_limit: int, costs: StepCosts, clock: Callable[[], float]
    ) -> None:
        self._backend = backend
        self._traits = backend.traits
        self._slots = slots
        self._costs = costs
        self._host = HostCache(backend, host_limit, clock)
        self._uses = 0
        self._start_empty()

    def _start_empty(self) -> None:
        self.tree = PrefixTree(self._slots)
        self.idle: dict[int, _Idle] = {}
        self.free_ids = list(range(self._traits.sequence_ids - 1, self._slots - 1, -1))
        # Once the pool is full every step evicts a little, and need not choose a victim each time.
        self._being_trimmed: int | None = None

    @property
    def spare(self) -> int:
        """Cells that are free or can be freed."""
        return self._traits.cells - self.tree.pinned

    def cells_held_by(self, slots: Iterable[int]) -> int:
        return sum(len(node.tokens) for node in {node for slot in slots for node in self.tree.path(slot)})

    def status(self) -> CacheStatus:
        tree = self.tree
        return CacheStatus(
            cells=self._traits.cells,
            active=tree.pinned,
            cached=tree.cells - tree.pinned,
            host_bytes=self._host.size,
        )

    def find(self, cache_key: CacheKey, tokens: list[int], limit: int) -> Match:
        return self.tree.match(cache_key, tokens, limit, self._backend.can_resume)

    def attach(self, slot: int, cache_key: CacheKey, tokens: list[int], limit: int, room: int) -> int:
        """Gives the slot the longest known prefix of up to `limit` tokens, and returns its length.

        A restored prefix shares no cells, so it is used only if the whole sequence fits in `room`.
        """
        self._being_trimmed = None
        match = self.find(cache_key, tokens, limit)
        if saved := self._host.find(cache_key, tokens, limit):
            snapshot, length = saved
            recompute = self._costs.prefill_seconds(length - match.length, length)
            fits = max(len(snapshot.tokens), len(tokens)) <= room
            if fits and self._host.copy_seconds(snapshot.size) < recompute:
                self.make_room(len(snapshot.tokens))
                if self._backend.restore(slot, snapshot.state):
                    if length < len(snapshot.tokens):
                        self._backend.truncate(slot, length)
                    self.tree.extend(slot, cache_key, tokens[:length])
                    return length
                match = self.find(cache_key, tokens, limit)
        if match.holder is not None:
            self._share(match.holder, slot, match.length)
            if match.holder in self.idle and match.length > self.tree.leaves[match.holder].start:
                self._touch_if_mostly_reused(match.holder, match.length)
        return match.length

    def checkpoint(self, slot: int) -> None:
        """Keeps what the slot now holds as an idle entry."""
        leaf = self.tree.leaves.get(slot)
        if leaf is None:
            return
        self._uses += 1
        self._being_trimmed = None
        length = leaf.end
        for holder in leaf.holders:
            if holder in self.idle and (self._traits.trims or self.tree.length(holder) == length):
                self.idle[holder].used_at = self._uses
                return
        if self._traits.trims:
            path = set(self.tree.path(slot))
            for superseded in [seq for seq in self.idle if self.tree.leaves[seq] in path]:
                self._drop(superseded)
        if not self.free_ids:
            self._evict(max(self.idle, key=self._staleness), None)
        seq = self.free_ids.pop()
        self._share(slot, seq, length)
        self.idle[seq] = _Idle(self._uses)

    def release(self, slot: int) -> None:
        """Empties the slot. Its cells stay cached."""
        self.checkpoint(slot)
        self._truncate(slot, 0)

    def forget(self, cache_key: CacheKey) -> None:
        for seq in [seq for seq in self.idle if self.tree.leaves[seq].cache_key == cache_key]:
            self._drop(seq)
        self._host.forget(cache_key)

    def make_room(self, cells: int) -> None:
        """Evicts until `cells` are free. The caller has checked `spare`."""
        while (missing := self.tree.cells + cells - self._traits.cells) > 0:
            if self._being_trimmed is None:
                self._being_trimmed = self._choose_victim()
            self._evict(self._being_trimmed, missing)

    def reset(self) -> None:
        self._backend.clear()
        self._start_empty()

    def _touch_if_mostly_reused(self, seq: int, length: int) -> None:
        # Sharing a system prompt is no sign that the rest of an entry is in use.
        leaf = self.tree.leaves[seq]
        if 2 * length >= leaf.start + leaf.end:
            self.idle[seq].used_at = self._uses

    def _choose_victim(self) -> int:
        leaves = self.tree.leaves
        unpinned = [seq for seq in self.idle if not leaves[seq].pins]
        return max(unpinned, key=lambda seq: (len(leaves[seq].holders) == 1, self._staleness(seq)))

    def _staleness(self, seq: int) -> float:
        """Age over the work that would be lost, so that many short requests displace each other first."""
        return (self._uses - self.idle[seq].used_at + 1) / len(self.tree.leaves[seq].tokens)

    def _evict(self, seq: int, cells: int | None) -> None:
        """Frees `cells` from the entry's end where that is possible, and otherwise drops it."""
        leaf, entry = self.tree.leaves[seq], self.idle[seq]
        own = len(leaf.tokens)
        if own >= MIN_TOKENS_TO_SAVE and not entry.offered_to_host:
            entry.offered_to_host = True
            self._host.save(
                seq, leaf.cache_key, self.tree.tokens(seq), self._costs.prefill_seconds(own, leaf.end)
            )
        if self._traits.trims and cells is not None and cells < own and len(leaf.holders) == 1:
            self._truncate(seq, leaf.end - cells)
        else:
            self._drop(seq)

    def _drop(self, seq: int) -> None:
        self._truncate(seq, 0)
        del self.idle[seq]
        self.free_ids.append(seq)
        self._being_trimmed = None

    def _share(self, source: int, target: int, length: int) -> None:
        self._backend.copy(source, target, length)
        self.tree.share(source, target, length)

    def _truncate(self, seq: int, length: int) -> None:
        self._backend.truncate(seq, length)
        self.tree.truncate(seq, length)
