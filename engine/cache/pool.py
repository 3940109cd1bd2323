"""The accounts of the KV cache: what it holds, what may be shared, and what to evict.

A running sequence uses its slot's number as its id, which keeps a batch's ids dense. The ids above those hold
idle entries: finished or paused sequences, and checkpoints. A new sequence takes its longest prefix from the
`PrefixTree`, or restores a longer one from host memory or the disk when copying is quicker than a prefill.

Eviction is by priority, and then LRU weighted by cost. The victim is the least urgent idle entry, and among equals the
one with the greatest age for each token that only it holds. It is offered to the host cache, and then loses just the
cells that are needed, from its end. Memory that cannot be trimmed, such as a recurrent state, is dropped whole.
The cells of a pinned prefix go last, so only when running sequences need them.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from callboard.protocols.events import CacheStatus

from ..backend import Backend
from ..costs import StepCosts
from ..tasks import CacheKey
from .disk.tier import DiskCache, Store
from .host import HostCache, PinnedPrefixes
from .prefix_tree import Match, PrefixTree
from .restore import Restore
from .tier import Claim, Span, Tier, least_urgent

# A snapshot holds a whole sequence, which is too much to spend on saving fewer tokens than this.
MIN_TOKENS_TO_SAVE = 16
# A restore is given up once computing would have been as quick, but a disk may need a moment to start.
MIN_RESTORE_TIMEOUT_SECONDS = 2.0


@dataclass(slots=True)
class _Idle:
    used_at: int
    claim: Claim
    offered_to_host: bool = False


class Pool:
    def __init__(
        self,
        backend: Backend,
        slots: int,
        host_limit: int,
        costs: StepCosts,
        clock: Callable[[], float],
        store: Store | None = None,
        wake: Callable[..., None] = lambda after=0.0: None,
        pins: PinnedPrefixes = tuple,
    ) -> None:
        """`wake` asks for a step, at once or after some seconds."""
        self._backend = backend
        self._traits = backend.traits
        self._slots = slots
        self._costs = costs
        self.host = HostCache(backend, host_limit, clock, pins)
        self._pins = pins
        self._clock = clock
        self._wake = wake
        self.disk = DiskCache(store, backend, clock, wake) if store else None
        self._tiers: list[Tier[Any]] = [self.host, self.disk] if self.disk else [self.host]
        # Pieces pass through a sequence of their own on their way to and from the disk.
        self._ids_kept_free = int(self.disk is not None and self._traits.trims)
        self.restores: dict[int, Restore] = {}
        """The restores that still wait for their tier, by slot."""
        self._uses = 0
        self._start_empty()

    def _start_empty(self) -> None:
        self.tree = PrefixTree(self._slots)
        self.idle: dict[int, _Idle] = {}
        self.free_ids = list(range(self._traits.sequence_ids - 1, self._slots - 1, -1))
        # Once the pool is full every step evicts a little, and need not choose a victim each time.
        self._being_trimmed: int | None = None
        self._trim_floor = 0

    @property
    def spare(self) -> int:
        """Cells that are free or can be freed."""
        return self._traits.cells - self.tree.active

    def cells_held_by(self, slots: Iterable[int]) -> int:
        return sum(len(node.tokens) for node in {node for slot in slots for node in self.tree.path(slot)})

    def status(self) -> CacheStatus:
        tree = self.tree
        return CacheStatus(
            cells=self._traits.cells,
            active=tree.active,
            cached=tree.cells - tree.active,
            host_bytes=self.host.size,
            disk_bytes=self.disk.size if self.disk else 0,
        )

    def clear_room(self, cells: int) -> bool:
        """Evicts what has long been unused. Says whether a new entry then at most moves others to the host."""

        def is_short() -> bool:
            return self.tree.cells + cells > self._traits.cells or len(self.free_ids) <= self._ids_kept_free

        pinned, now = self._pinned(), self._clock()
        for seq in sorted(self.idle, key=self._staleness, reverse=True):
            if is_short() and not (seq in pinned or self.idle[seq].claim.is_recent(now)):
                self._evict(seq, None)
        if not is_short():
            return True
        if not self.idle or cells + self.cells_held_by(pinned) > self._traits.cells:
            return False
        # An entry is saved whole, even if it loses only its end.
        longest = max(self.idle, key=self.tree.length)
        missing = max(0, self.tree.cells + cells - self._traits.cells)
        return (
            self._backend.state_size(longest) * (1 + missing / self.tree.length(longest))
            <= self.host.spare_bytes
        )

    def find(self, cache_key: CacheKey, tokens: list[int], limit: int) -> Match:
        return self.tree.match(cache_key, tokens, limit, self._backend.can_resume)

    def attach(self, slot: int, cache_key: CacheKey, tokens: list[int], limit: int, room: int) -> int:
        """Gives the slot the longest known prefix of up to `limit` tokens, and returns its length.

        If a longer one has yet to come from a tier, the slot is left in `restores`.
        """
        self._being_trimmed = None
        match = self.find(cache_key, tokens, limit)
        self._share_match(slot, match)
        most_saved = 0.0
        for tier in self._tiers:
            spans = tier.find(cache_key, tokens, match.length, limit)
            # A first piece replaces what the slot shares, so the whole sequence needs cells of its own.
            if not spans or (spans[0].piece.start == 0 and max(spans[0].piece.end, len(tokens)) > room):
                continue
            recompute = self._costs.prefill_seconds(spans[-1].end - match.length, spans[-1].end)
            saved = recompute - tier.copy_seconds(sum(span.piece.size for span in spans))
            if saved > most_saved:
                most_saved, deadline = saved, self._clock() + max(recompute, MIN_RESTORE_TIMEOUT_SECONDS)
                self.restores[slot] = Restore(tier, spans, cache_key, tokens[:limit], deadline)
        return self.continue_restore(slot) if slot in self.restores else match.length

    def continue_restore(self, slot: int) -> int:
        """Puts in the pieces that have come, and returns the slot's length."""
        restore, before = self.restores[slot], self.tree.length(slot)
        while arrival := restore.take():
            if not self._put_in(slot, restore, *arrival):
                restore.stop()
        length, left = self.tree.length(slot), restore.deadline - self._clock()
        if restore.spans and (left > 0 or length > before):
            self._wake(max(left, MIN_RESTORE_TIMEOUT_SECONDS / 2))
        else:
            self._stop_restore(slot)
        return length

    def checkpoint(self, slot: int, priority: int, resumes: bool = False) -> None:
        """Keeps what the slot now holds as an idle entry."""
        leaf = self.tree.leaves.get(slot)
        if leaf is None:
            return
        self._uses += 1
        self._being_trimmed = None
        length, claim = leaf.end, Claim(priority, self._clock(), resumes)
        if self.disk and not self._traits.trims:
            self.disk.offer(leaf.cache_key, self.tree.tokens(slot))
        for holder in leaf.holders:
            if holder in self.idle and (self._traits.trims or self.tree.length(holder) == length):
                entry = self.idle[holder]
                entry.used_at, entry.claim = self._uses, entry.claim.joined(claim)
                return
        if self._traits.trims:
            path = set(self.tree.path(slot))
            for superseded in [seq for seq in self.idle if self.tree.leaves[seq] in path]:
                claim = self.idle[superseded].claim.joined(claim)
                self._drop(superseded)
        if len(self.free_ids) <= self._ids_kept_free:
            pinned = self._pinned()
            droppable = [seq for seq in self.idle if seq not in pinned] or self.idle
            self._evict(max(self._least_urgent(droppable), key=self._staleness), None)
        seq = self.free_ids.pop()
        self._share(slot, seq, length)
        self.idle[seq] = _Idle(self._uses, claim)

    def release(self, slot: int, priority: int, resumes: bool) -> None:
        """Empties the slot. Its cells stay cached."""
        self._stop_restore(slot)
        self.checkpoint(slot, priority, resumes)
        self._truncate(slot, 0)

    def forget(self, cache_key: CacheKey) -> None:
        for seq in [seq for seq in self.idle if self.tree.leaves[seq].cache_key == cache_key]:
            self._drop(seq)
        self.host.forget(cache_key)

    def make_room(self, cells: int) -> None:
        """Evicts until `cells` are free. The caller has checked `spare`."""
        while (missing := self.tree.cells + cells - self._traits.cells) > 0:
            if self._being_trimmed is None:
                self._being_trimmed, self._trim_floor = self._choose_victim()
            self._evict(self._being_trimmed, missing, self._trim_floor)

    def move_idle_to_host(self) -> None:
        """Evicts the entries that no running sequence builds on, unless they are needed or too large for the host."""
        pinned = self._pinned()
        for seq in sorted(self.idle, key=self.tree.length, reverse=True):
            is_needed = seq in pinned or self.idle[seq].claim.is_needed or self.tree.leaves[seq].users
            if not is_needed and self._backend.state_size(seq) <= self.host.limit:
                self._evict(seq, None)

    def reset(self) -> None:
        for slot in list(self.restores):
            self._stop_restore(slot)
        # In this order, so that nothing is left to save if the backend cannot recover.
        self._start_empty()
        self._backend.clear()

    def offer_pins(self) -> None:
        if self.disk:
            for pin in self._pins():
                self.disk.offer(*pin)

    def exchange_with_disk(self) -> None:
        if self.disk:
            self.disk.update()
            self.disk.save(self.tree, self.free_ids[-1] if self._ids_kept_free else -1)

    def _put_in(self, slot: int, restore: Restore, span: Span[Any], state: object) -> bool:
        piece, cache_key, tokens = span.piece, restore.cache_key, restore.tokens
        if state is None:
            restore.tier.discard(piece)
            return False
        if piece.start == 0:
            self._truncate(slot, 0)
        have = self.tree.length(slot)
        fits = piece.end - piece.start <= self.spare
        if fits and self._restore(slot, have, span, state):
            self.tree.extend(slot, cache_key, tokens[have : span.end])
            return True
        if fits:
            restore.tier.discard(piece)
        if not have:
            self._share_match(slot, self.find(cache_key, tokens, len(tokens)))
        return False

    def _restore(self, slot: int, have: int, span: Span[Any], state: object) -> bool:
        """The library restores only into an empty sequence, so a later piece goes through a scratch one."""
        backend, piece = self._backend, span.piece
        self.make_room(piece.end - piece.start)
        target = self.free_ids[-1] if have else slot
        if not backend.restore(target, state):
            return False
        if have:
            backend.copy_range(target, slot, have, span.end)
            backend.truncate(target, 0)
        elif span.end < piece.end:
            backend.truncate(slot, span.end)
        return True

    def _stop_restore(self, slot: int) -> None:
        if restore := self.restores.pop(slot, None):
            restore.stop()

    def _share_match(self, slot: int, match: Match) -> None:
        if match.holder is not None:
            self._share(match.holder, slot, match.length)
            if match.holder in self.idle and match.length > self.tree.leaves[match.holder].start:
                self._touch_if_mostly_reused(match.holder, match.length)

    def _touch_if_mostly_reused(self, seq: int, length: int) -> None:
        # Sharing a system prompt is no sign that the rest of an entry is in use.
        leaf = self.tree.leaves[seq]
        if 2 * length >= leaf.start + leaf.end:
            self.idle[seq].used_at = self._uses

    def _choose_victim(self) -> tuple[int, int]:
        """An entry, and how much of it a pin keeps."""
        leaves, pinned = self.tree.leaves, self._pinned()
        evictable = [seq for seq in self.idle if not leaves[seq].users]
        if not (unpinned := [seq for seq in evictable if leaves[seq].end > pinned.get(seq, 0)]):
            unpinned, pinned = evictable, {}
        victim = max(
            self._least_urgent(unpinned),
            key=lambda seq: (len(leaves[seq].holders) == 1, self._staleness(seq)),
        )
        return victim, pinned.get(victim, 0)

    def _pinned(self) -> dict[int, int]:
        """The idle entries that hold the pinned prefixes, each with the length that has to stay."""
        pinned: dict[int, int] = {}
        for cache_key, tokens in self._pins():
            seq, length, *_ = self.tree.match(
                cache_key,
                tokens,
                len(tokens),
                lambda seq, at: seq in self.idle and self._backend.can_resume(seq, at),
            )
            if seq is not None:
                pinned[seq] = max(pinned.get(seq, 0), length if self._traits.trims else self.tree.length(seq))
        return pinned

    def _least_urgent(self, entries: Iterable[int]) -> list[int]:
        return least_urgent({seq: self.idle[seq].claim for seq in entries}, self._clock())

    def _staleness(self, seq: int) -> float:
        """Age over the work that would be lost, so that many short requests displace each other first."""
        return (self._uses - self.idle[seq].used_at + 1) / len(self.tree.leaves[seq].tokens)

    def _evict(self, seq: int, cells: int | None, floor: int = 0) -> None:
        """Frees `cells` from the entry's end where that is possible, and otherwise all of it after `floor`."""
        leaf, entry = self.tree.leaves[seq], self.idle[seq]
        own = len(leaf.tokens)
        if own >= MIN_TOKENS_TO_SAVE and not entry.offered_to_host:
            entry.offered_to_host = True
            self.host.save(
                seq,
                leaf.cache_key,
                self.tree.tokens(seq),
                self._costs.prefill_seconds(own, leaf.end),
                entry.claim._replace(is_needed=True) if seq in self._pinned() else entry.claim,
            )
        if (
            self._traits.trims
            and cells is not None
            and cells < min(own, leaf.end - floor)
            and len(leaf.holders) == 1
        ):
            self._truncate(seq, leaf.end - cells)
        elif floor:
            self._truncate(seq, floor)
            self._being_trimmed = None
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
