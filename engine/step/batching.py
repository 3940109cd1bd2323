"""What goes into one step: every stream's next token, and as much prompt as the time budget allows.

This is chunked prefill with stall-free batching, as in Sarathi-Serve, but the budget is in measured seconds and not in
tokens. Tenants share the time by weight. One tenant's prompts go shortest remaining first, and its oldest may be passed
only so often.
"""

from collections import defaultdict

from ..backend import Outcome, Row
from ..fair import FairShares
from .chunks import Situation, chunk_size, chunk_size_ahead
from .plan import Part, Plan
from .residency import Following, Residency
from .sequence import Sequence
from .setup import StepSetup

# How often shorter prompts, or more urgent slices at the encoder, may go ahead of the oldest.
MAX_PASSES = 4


class Batcher:
    def __init__(self, setup: StepSetup, residency: Residency) -> None:
        self._traits = setup.backend.traits
        self._costs = setup.costs
        self._times = setup.times
        self._residency = residency
        self._prompt_time = FairShares(setup.times.prefill, setup.policy.weight)
        self._prompts: list[Sequence] = []
        self._chunk_caps: dict[Sequence, int] = {}
        """Cap on a lone prompt's next chunk. It starts at half the prompt, drops to 0 on an abort, and grows by each
        finished chunk."""

    def begin(self, sequence: Sequence) -> None:
        self._chunk_caps[sequence] = 0 if sequence.parent.steps_lost else sequence.gap // 2

    def forget(self, sequence: Sequence) -> None:
        self._chunk_caps.pop(sequence, None)

    def see_ready(self, ready: list[Sequence]) -> None:
        self._prompts = [sequence for sequence in ready if sequence.state == "prefill"]
        self._prompt_time.set_waiting(dict.fromkeys([each.flow for each in self._prompts]))

    def see_step(self, plan: Plan, outcome: Outcome, seconds: float, outranked: bool) -> None:
        for sequence, row, _ in plan.parts:
            self._chunk_caps[sequence] = (
                0 if outcome == "aborted" else self._chunk_caps[sequence] + len(row.tokens)
            )
            sequence.parent.was_outranked |= outranked and outcome == "aborted"
        chunks = {sequence: len(row.tokens) for sequence, row, _ in plan.parts if sequence.state == "prefill"}
        for sequence, tokens in chunks.items():
            self._prompt_time.charge(sequence.flow, seconds * tokens / sum(chunks.values()))
        served, prompts, self._prompts = {each.flow for each in chunks}, self._prompts, []
        for sequence in prompts:
            if sequence.flow in served:
                sequence.times_passed = 0 if sequence in chunks else sequence.times_passed + 1

    def plan(
        self, beside: list[Part], chosen: list[Sequence], sampling: float, others_wait: bool
    ) -> list[Part]:
        """Adds sequences of one priority and batch key to the more urgent streams `beside` them.

        `sampling` is what they take after the decode, and `others_wait` says that a long step would hold someone up.
        """
        parts, prompts = beside.copy(), defaultdict(list)
        spare = self._traits.max_batch - len(chosen) - sum([len(part.row.tokens) for part in beside])
        for sequence in chosen:
            gap = len(sequence.tokens) - sequence.computed
            if gap == 1:
                parts.append(Part(sequence, Row(sequence.slot, sequence.computed, sequence.tokens[-1:], 1)))
            elif sequence.state == "generating":
                parts.append(_part(sequence, min(gap, spare + 1)))
                spare -= len(parts[-1].row.tokens) - 1
            else:
                prompts[sequence.flow].append(sequence)
        lines = [prefill_order(line, self._residency.followers) for line in prompts.values()]
        lines.sort(key=lambda line: (self._prompt_time.tag(line[0].flow), line[0].gap))
        if ordered := [sequence for line in lines for sequence in line]:
            if parts or others_wait:
                situation = self._beside_others(ordered[0], parts, 1 if beside else len(ordered), sampling)
            else:
                situation = self._by_itself(ordered[0])
            if beside:
                # A more urgent stream's smoothness counts for more than this prompt's speed.
                situation = situation._replace(stall_seconds=self._times.longest_step)
            self._add_prompts(parts, ordered, situation)
        return parts

    def padded(self, parts: list[Part], free_cells: int) -> list[Part]:
        """Pads a step's only chunk or verification to the efficient size, where that is cheaper."""
        long = [part for part in parts if len(part.row.tokens) > 1]
        if len(long) != 1 or long[0].sequence.current_slice:
            return parts
        row = long[0].row
        filler = self._costs.filler(len(row.tokens), row.start)
        if not 0 < filler <= min(free_cells, self._traits.max_batch - len(row.tokens) - len(parts) + 1):
            return parts
        return [part._replace(row=row._replace(filler=filler)) if part is long[0] else part for part in parts]

    def _by_itself(self, first: Sequence) -> Situation:
        """With no stream to keep waiting, a step may be long, provided that an arrival can abort it."""
        # Memory that cannot be cut may not be able to take back a part of an image either.
        is_abortable = self._traits.abortable and (self._traits.trims or not first.current_slice)
        cap = self._chunk_caps[first] if is_abortable else 0
        return Situation(first.computed, self._times.longest_step, cap)

    def _beside_others(self, first: Sequence, parts: list[Part], prompts: int, sampling: float) -> Situation:
        # Each waiting prompt brings its own budget, or a burst would trickle in over many half-empty steps.
        budget = min(self._times.prefill * prompts, self._times.longest_step)
        budget = max(budget / 4, budget - sampling)
        return Situation(first.computed, budget, beside=sum([len(part.row.tokens) for part in parts]))

    def _add_prompts(self, parts: list[Part], prompts: list[Sequence], situation: Situation) -> None:
        size = self._chunk_size(prompts[0], situation)
        room = min(size, self._traits.max_batch - situation.beside)
        outputs = self._traits.max_outputs - len(parts)
        # All but the last token of a prompt can come from the cache.
        answers_a_prompt = not all(part.sequence.state == "generating" for part in parts)
        for position, sequence in enumerate(prompts):
            # A prompt that this step completes should not wait for a chunk of a long one, nor of a deep one.
            follows_another = position or (answers_a_prompt and sequence.times_passed < MAX_PASSES)
            is_long = sequence.gap > 2 * max(self._traits.efficient_batch, min(size, prompts[0].gap))
            if follows_another and (is_long or self._chunk_size(sequence, situation) < size // 2):
                break
            count = min(stretch := sequence.stretch, room)
            if not position and sequence.computed == sequence.cached and stretch > room:
                # An odd-sized chunk is slow in proportion to its depth, so it comes first and not last.
                count -= -stretch % max(1, min(room, self._traits.efficient_batch))
            if checkpoints := self._residency.checkpoints.get(sequence):
                count = min(count, checkpoints[0] - sequence.computed)
            if sequence.unscored is not None:
                count = min(count, max(0, sequence.unscored - sequence.computed) + outputs)
            if (part := sequence.current_slice) and part.whole:
                fits = stretch <= (room if position else self._traits.max_batch - situation.beside)
                count = stretch if fits else 0
            if count <= 0 or outputs <= 0:
                break
            parts.append(chunk := _part(sequence, count))
            room -= count
            outputs -= chunk.row.outputs

    def _chunk_size(self, prompt: Sequence, situation: Situation) -> int:
        if prompt.parent.task.ahead:
            return chunk_size_ahead(prompt.computed, self._times.ahead, self._traits, self._costs)
        size = chunk_size(situation._replace(start=prompt.computed), self._traits, self._costs)
        if not prompt.parent.was_outranked:
            return size
        # More urgent arrivals may follow. Each either loses this chunk or has to wait for it.
        efficient = self._traits.efficient_batch
        return min(size, efficient * max(1, self._chunk_caps[prompt] // efficient))


def _part(sequence: Sequence, count: int) -> Part:
    start, end = sequence.computed, sequence.computed + count
    if sequence.unscored is not None:
        outputs = max(0, end - max(start, sequence.unscored))
    else:
        outputs = int(end == len(sequence.tokens) and sequence.parent.task.new_writer is not None)
    return Part(sequence, Row(sequence.slot, start, sequence.tokens[start:end], outputs))


def prefill_order(prompts: list[Sequence], followers: dict[Sequence, Following]) -> list[Sequence]:
    """By priority and the policy's rank, then the one nearest to a first token, its own or a follower's."""
    distance = {sequence: sequence.gap for sequence in prompts}
    for follower, (leader, _) in followers.items():
        if leader in distance:
            distance[leader] = min(distance[leader], len(follower.tokens) - leader.computed)
    ordered = sorted(prompts, key=lambda each: (each.parent.rank[0], distance[each], each.parent.job.serial))
    # Not by arrival, or a task with many waves would stay the oldest and keep a long prompt out of every one.
    oldest = min(prompts, key=lambda each: (each.started_at or 0.0, each.parent.job.serial))
    if oldest.times_passed >= MAX_PASSES:
        ordered.remove(oldest)
        ordered.insert(0, oldest)
    return ordered
