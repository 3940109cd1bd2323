"""Which of the sequences in slots have cells.

A sequence is attached when all that it knows fits beside what the others were promised, with headroom to
grow. When growth overruns the pool all the same, one is detached: its cells become cache, and it waits in its
slot until it fits again. That takes another's end and not just the next step, so nothing thrashes.

A prefix that is on the disk comes while its sequence is attached, so its cells are promised and others can wait for it.
"""

from bisect import insort
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from ..backend import Traits
from ..cache.disk.tier import PIECE_TOKENS
from ..cache.history import PromptHistory
from ..cache.pool import Pool
from ..cache.prefix_tree import common_length
from ..policy import QUANTUM_SECONDS, Job, Policy
from ..tasks import Prefix
from .sequence import Sequence

HEADROOM_TOKENS = 32
# Computing fewer tokens twice is cheaper than a step spent waiting, or than a checkpoint.
MIN_TOKENS_TO_SHARE = 16
# How many others may get cells ahead of the first that does not fit, or of the oldest.
MAX_PASSES = 16
# How many that do not fit a step looks past, which keeps planning quick while the pool is full.
MAX_REFUSALS = 8


class Following(NamedTuple):
    """A sequence waits for its leader to compute the prefix that they share."""

    leader: Sequence
    length: int


class Residency:
    def __init__(
        self, memory: Pool, traits: Traits, policy: Policy, on_detach: Callable[[Sequence], None]
    ) -> None:
        self._memory = memory
        self._traits = traits
        self._policy = policy
        self._on_detach = on_detach
        self.history = PromptHistory()
        self.attached: list[Sequence] = []
        self.followers: dict[Sequence, Following] = {}
        self.checkpoints: dict[Sequence, list[int]] = {}
        """For memory that cannot be cut, the positions to come at which each sequence's state is to be kept."""
        self._detachments = 0
        self._restoring: list[Sequence] = []
        # How much the disk has been offered of each prompt that is being computed.
        self._offered: dict[Sequence, int] = {}
        # The gaps and headroom of the attached. Holds until the next step or detachment.
        self._reserved: int | None = None

    @property
    def room(self) -> int:
        """Cells that are neither in use nor promised."""
        return self._memory.spare - sum([len(other.tokens) - other.computed for other in self.attached])

    @property
    def runnable(self) -> list[Sequence]:
        """The attached sequences that can be in a batch."""
        return (
            [each for each in self.attached if each.state != "restoring"]
            if self._restoring
            else self.attached
        )

    def settle(self, waiting: list[Sequence]) -> list[Sequence]:
        """Makes the attached sequences fit, then attaches what else does. Returns those that can now begin."""
        self._reserved = None
        self._offer_computed_prompts()
        self._memory.exchange_with_disk()
        newcomers = [sequence for sequence in self._restoring.copy() if self._continue_restore(sequence)]
        while self.room < 0:
            self._detach_one(
                [each for each in self.attached if not each.parent.is_protected] or self.attached
            )
        newcomers += self._attach_what_fits(waiting) if waiting else []
        if self._traits.attends_to_idle_cells and any(not each.parent.task.ahead for each in newcomers):
            self._memory.move_idle_to_host()
        return [sequence for sequence in newcomers if sequence.attached and sequence.state != "restoring"]

    def clear_room_for(self, sequence: Sequence) -> bool:
        match = self._memory.find(sequence.parent.task.cache_key, sequence.tokens, len(sequence.tokens))
        return self._memory.clear_room(len(sequence.tokens) - match.length)

    def take_detachments(self) -> int:
        count, self._detachments = self._detachments, 0
        return count

    def advance(self, sequence: Sequence, tokens: list[int]) -> None:
        """A step has computed these."""
        sequence.computed += len(tokens)
        self._memory.tree.extend(sequence.slot, sequence.parent.task.cache_key, tokens)
        if sequence.computed - len(tokens) < len(sequence.window.prompt) <= sequence.computed:
            self._remember(sequence)
        while (positions := self.checkpoints.get(sequence)) and positions[0] <= sequence.computed:
            del positions[0]
            self._memory.checkpoint(sequence.slot, _cache_priority(sequence))

    def detach(self, sequence: Sequence, resumes: bool = True) -> None:
        if sequence.attached:
            self._offer(sequence)
            self._remember(sequence)
            if sequence.parent.task.ahead and sequence.started_at is not None:
                self.history.add_ahead(_computed(sequence), sequence.cached)
            self._memory.release(sequence.slot, _cache_priority(sequence), resumes)
            self._mark_detached(sequence)
        self.followers.pop(sequence, None)

    def lose_all(self) -> None:
        self._memory.reset()
        for sequence in self.attached.copy():
            self._mark_detached(sequence)

    def offer_all(self) -> None:
        """Before the engine closes."""
        for sequence in self.attached:
            self._offer(sequence)
        self._memory.offer_pins()

    def _remember(self, sequence: Sequence) -> None:
        if sequence.parent.task.cache_prompt and sequence.computed:
            self.history.add(_computed(sequence))

    def _attach_what_fits(self, waiting: list[Sequence]) -> list[Sequence]:
        waiting.sort(key=lambda each: (not each.parent.is_protected, each.parent.rank, each.number))
        attached: list[Sequence] = []
        refused: list[Sequence] = []
        for sequence in waiting:
            if refused and (refused[0].times_passed >= MAX_PASSES or len(refused) >= MAX_REFUSALS):
                break
            if not self._follows(sequence):
                (attached if self._attach(sequence) else refused).append(sequence)
        if refused and attached:
            left = [each for each in waiting if not (each.attached or each in self.followers)]
            oldest = min(left, key=lambda each: each.parent.job.serial, default=refused[0])
            for sequence in dict.fromkeys([refused[0], oldest]):
                sequence.times_passed += len(attached)
                if sequence.times_passed >= MAX_PASSES and not sequence.parent.is_protected:
                    sequence.parent.protection_left = QUANTUM_SECONDS
        return attached

    def _offer_computed_prompts(self) -> None:
        """Piece by piece, so that no step has a long prompt to copy."""
        for sequence, offered in list(self._offered.items()):
            whole_pieces = sequence.computed // PIECE_TOKENS * PIECE_TOKENS
            if sequence.computed >= len(sequence.window.prompt):
                del self._offered[sequence]
                self._offer(sequence)
            elif whole_pieces > offered:
                self._offered[sequence] = whole_pieces
                self._offer(sequence, whole_pieces)

    def _offer(self, sequence: Sequence, end: int | None = None) -> None:
        """The pool itself offers the checkpoints of memory that cannot be cut."""
        if self._memory.disk and self._traits.trims:
            task, end = sequence.parent.task, end or sequence.computed
            # The next turn will begin with this answer, but a short one is not worth a file.
            if end < len(sequence.window.prompt) + MIN_TOKENS_TO_SHARE:
                end = min(end, len(sequence.window.prompt))
            self._memory.disk.offer(task.cache_key, sequence.tokens[:end])

    def _continue_restore(self, sequence: Sequence) -> bool:
        """Returns whether it has ended."""
        sequence.computed = self._memory.continue_restore(sequence.slot)
        if sequence.slot in self._memory.restores:
            return False
        self._restoring.remove(sequence)
        sequence.change("restored")
        if not self._traits.trims:
            self._memory.checkpoint(sequence.slot, _cache_priority(sequence))
            self.checkpoints[sequence] = [
                each for each in self.checkpoints[sequence] if each > sequence.computed
            ]
        return True

    def _mark_detached(self, sequence: Sequence) -> None:
        self.attached.remove(sequence)
        self._offered.pop(sequence, None)
        self.checkpoints.pop(sequence, None)
        if sequence.state == "restoring":
            self._restoring.remove(sequence)
        self._reserved = None
        sequence.change("detach")
        sequence.computed = sequence.times_passed = 0
        self._on_detach(sequence)

    def _follows(self, sequence: Sequence) -> bool:
        """Whether to wait for a prefix that another sequence is about to compute."""
        leader, length = self.followers.get(sequence, (None, 0))
        # The caller of either may have changed its priority.
        as_urgent = leader and leader.priority <= sequence.priority
        if leader and as_urgent and leader.attached and leader.computed < length:
            return True
        self.followers.pop(sequence, None)
        task, tokens, limit = sequence.parent.task, sequence.tokens, _reuse_limit(sequence)
        shared = [
            (min(limit, common_length(other.tokens, tokens)), other)
            for other in self.attached
            if other.state != "generating"
            and other.computed < min(limit, len(other.tokens))
            and other.tokens[other.computed] == tokens[other.computed]
            and other.parent.task.cache_key == task.cache_key
            and other.priority <= sequence.priority
        ]
        to_come = [(length, other) for length, other in shared if length > other.computed]
        if not to_come:
            return False
        length, leader = max(to_come, key=lambda pair: pair[0])
        gain = length - self._memory.find(task.cache_key, tokens, limit).length
        if gain < (1 if leader.parent is sequence.parent else MIN_TOKENS_TO_SHARE):
            return False
        self.followers[sequence] = Following(leader, length)
        if not self._traits.trims and length not in self.checkpoints[leader]:
            insort(self.checkpoints[leader], length)
        return True

    def _attach(self, sequence: Sequence) -> bool:
        cache_key, limit = sequence.parent.task.cache_key, _reuse_limit(sequence)
        while True:
            match = self._memory.find(cache_key, sequence.tokens, limit)
            room = self._room_for(sequence)
            if len(sequence.tokens) - match.active <= room:
                break
            if not self._make_way_for(sequence):
                return False
        sequence.computed = self._memory.attach(sequence.slot, cache_key, sequence.tokens, limit, room)
        sequence.change("attach")
        sequence.times_passed = 0
        if sequence.slot in self._memory.restores:
            sequence.change("restore")
            self._restoring.append(sequence)
        disk = self._memory.disk
        if not self._traits.trims:
            seen_on_disk = disk.seen(cache_key, sequence.tokens[:limit]) if disk else 0
            self.checkpoints[sequence] = _checkpoints(sequence, max(match.seen, seen_on_disk))
        elif disk:
            self._offered[sequence] = sequence.computed
        self.attached.append(sequence)
        if self._reserved is not None:
            self._reserved += sequence.gap + self._headroom([sequence])
        return True

    def _room_for(self, sequence: Sequence) -> int:
        if not self.attached:
            return self.room
        if self._reserved is None:
            self._reserved = self._memory.spare - self.room + self._headroom(self.attached)
        return self._memory.spare - self._reserved - self._headroom([sequence])

    def _make_way_for(self, sequence: Sequence) -> bool:
        """Detaches one less urgent sequence, if detaching them all would be enough."""
        weaker = [
            other
            for other in self.attached
            if other.priority > sequence.priority
            and not other.parent.is_protected
            and self._policy.preempts(_job(sequence), _job(other))
        ]
        if not weaker:
            return False
        staying = [other for other in self.attached if other not in weaker]
        needed = self._memory.cells_held_by(other.slot for other in staying) + len(sequence.tokens)
        needed += sum(other.gap for other in staying)
        if staying and needed + self._headroom([sequence, *staying]) > self._traits.cells:
            return False
        self._detach_one(weaker)
        return True

    def _detach_one(self, candidates: list[Sequence]) -> None:
        jobs = {sequence.parent.job.serial: _job(sequence) for sequence in candidates}
        serial = self._policy.victim(list(jobs.values())).serial
        of_victim = (sequence for sequence in candidates if sequence.parent.job.serial == serial)
        self.detach(max(of_victim, key=lambda sequence: sequence.number))
        self._detachments += 1

    def _headroom(self, sequences: list[Sequence]) -> int:
        return sum(min(HEADROOM_TOKENS, each.tokens_left) for each in sequences)


def _job(sequence: Sequence) -> Job:
    return replace(sequence.parent.job, generated_tokens=sequence.parent.generated)


def _reuse_limit(sequence: Sequence) -> int:
    """A token has to be decoded again if its logits are needed."""
    if sequence.unscored is not None:
        return sequence.unscored
    return len(sequence.tokens) - (sequence.parent.task.new_writer is not None)


def _computed(sequence: Sequence) -> Prefix:
    return Prefix(sequence.parent.task.cache_key, sequence.tokens[: sequence.computed])


def _cache_priority(sequence: Sequence) -> int:
    return sequence.parent.task.priority if sequence.parent.task.ahead else sequence.priority


def _checkpoints(sequence: Sequence, seen_before: int) -> list[int]:
    """Where memory that cannot be cut is worth keeping, because later prompts are likely to part there."""
    task, prompt = sequence.parent.task, sequence.window.prompt
    if task.new_writer is None:
        # Its whole point is the state at its end.
        return []
    chosen, boundaries = [sequence.computed], task.boundaries if prompt is task.prompt else ()
    if task.cache_prompt:
        for position in sorted({seen_before, *boundaries[:1], *boundaries[-2:]}):
            if chosen[-1] + MIN_TOKENS_TO_SHARE <= position < len(prompt):
                chosen.append(position)
    if (task.cache_prompt or task.n > 1) and chosen[-1] < len(prompt) - 1:
        chosen.append(len(prompt) - 1)
    return chosen[1:]
