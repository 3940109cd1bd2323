"""What goes into one step: every stream's next token, and as much prompt as the time budget allows.

This is chunked prefill with stall-free batching, as in Sarathi-Serve, but the budget is in measured seconds and not in
tokens. Prompts go shortest remaining first, and the oldest may be passed only so often.
"""

import math

from ..backend import Row, Traits
from ..costs import StepCosts
from .chunks import Situation, chunk_size
from .plan import Part, mean_depth
from .rationing import PromptAllowance
from .residency import Following, Residency
from .sequence import Sequence
from .times import StepTimes

# The steps for which the oldest prompt lets shorter ones go first, and more urgent ones.
PATIENCE = 3
PATIENCE_WITH_URGENT = 15


class Batcher:
    def __init__(self, traits: Traits, costs: StepCosts, times: StepTimes, residency: Residency) -> None:
        self._traits = traits
        self._costs = costs
        self._times = times
        self._residency = residency
        self._allowance = PromptAllowance()
        self._chunk_caps: dict[Sequence, int] = {}
        """Cap on a lone prompt's next chunk. It starts at half the prompt, drops to 0 on an abort, and grows by each
        finished chunk."""

    def begin(self, sequence: Sequence) -> None:
        self._chunk_caps[sequence] = 0 if sequence.parent.steps_lost else sequence.gap // 2

    def forget(self, sequence: Sequence) -> None:
        self._chunk_caps.pop(sequence, None)

    def see_success(self, parts: list[Part]) -> None:
        for sequence, row, _ in parts:
            self._chunk_caps[sequence] += len(row.tokens)

    def see_abort(self, parts: list[Part], outranked: bool) -> None:
        for sequence, _, _ in parts:
            self._chunk_caps[sequence] = 0
            sequence.parent.was_outranked |= outranked

    def plan(
        self, chosen: list[Sequence], sampling_seconds: dict[Sequence, float], alone: bool, others_wait: bool
    ) -> list[Part]:
        """`alone` says that no other engine waits for the cores, and `others_wait` that some sequence sits out."""
        parts: list[Part] = []
        prompts: list[Sequence] = []
        spare = self._traits.max_batch - len(chosen)
        for sequence in chosen:
            gap = len(sequence.tokens) - sequence.computed
            if gap == 1:
                parts.append(Part(sequence, Row(sequence.slot, sequence.computed, sequence.tokens[-1:], 1)))
            elif sequence.state == "generating":
                parts.append(_part(sequence, min(gap, spare + 1)))
                spare -= len(parts[-1].row.tokens) - 1
            else:
                prompts.append(sequence)
        if prompts:
            ordered, without_chunks = prefill_order(prompts, self._residency.followers), parts.copy()
            urgent = _count_as_urgent_as_streams(prompts, parts)
            if parts or others_wait:
                sampling = sum([sampling_seconds.get(part.sequence, 0.0) for part in parts])
                situation = self._beside_others(ordered[0], parts, urgent, sampling)
            else:
                situation = self._by_itself(ordered[0], alone)
            self._add_prompts(parts, ordered, situation)
            if not urgent and not self._can_afford(parts, without_chunks):
                # All wait alike, so none has been left out.
                return without_chunks
            included = {part.sequence for part in parts}
            for sequence in prompts:
                sequence.times_passed = 0 if sequence in included else sequence.times_passed + 1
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

    def _by_itself(self, first: Sequence, alone: bool) -> Situation:
        """With no stream to keep waiting, a step may be long, provided that an arrival can abort it."""
        cap = self._chunk_caps[first] if alone and self._traits.abortable else 0
        return Situation(first.computed, self._times.longest_step, cap)

    def _beside_others(
        self, first: Sequence, parts: list[Part], urgent_prompts: int, sampling: float
    ) -> Situation:
        # Each waiting prompt brings its own budget, or a burst would trickle in over many half-empty steps.
        budget = min(self._times.prefill * max(1, urgent_prompts), self._times.longest_step)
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
            follows_another = position or (answers_a_prompt and sequence.times_passed < PATIENCE)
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
            chunk = _part(sequence, count)
            has_to_run = not position and sequence.times_passed >= PATIENCE_WITH_URGENT
            if not has_to_run and self._delays_a_more_urgent_prompt(chunk, parts):
                break
            parts.append(chunk)
            room -= count
            outputs -= chunk.row.outputs

    def _chunk_size(self, prompt: Sequence, situation: Situation) -> int:
        size = chunk_size(situation._replace(start=prompt.computed), self._traits, self._costs)
        if not prompt.parent.was_outranked:
            return size
        # More urgent arrivals may follow. Each either loses this chunk or has to wait for it.
        efficient = self._traits.efficient_batch
        return min(size, efficient * max(1, self._chunk_caps[prompt] // efficient))

    def _delays_a_more_urgent_prompt(self, chunk: Part, parts: list[Part]) -> bool:
        priority = chunk.sequence.parent.job.priority
        prompts = [part.sequence for part in parts if part.sequence.state != "generating"]
        if all(prompt.parent.job.priority >= priority for prompt in prompts):
            return False
        return self._seconds([*parts, chunk]) > self._times.prefill

    def _can_afford(self, parts: list[Part], without_chunks: list[Part]) -> bool:
        if len(parts) == len(without_chunks):
            # No chunk got in, so what has been saved for one is kept.
            return True
        stream_seconds = self._seconds(without_chunks)
        return self._allowance.affords(self._seconds(parts) - stream_seconds, stream_seconds)

    def _seconds(self, parts: list[Part]) -> float:
        return self._costs.seconds(*mean_depth(parts))


def _count_as_urgent_as_streams(prompts: list[Sequence], parts: list[Part]) -> int:
    streams = [part.sequence for part in parts if part.sequence.state == "generating"]
    most_urgent = min([stream.parent.job.priority for stream in streams], default=math.inf)
    return sum([prompt.parent.job.priority <= most_urgent for prompt in prompts])


def _part(sequence: Sequence, count: int) -> Part:
    start, end = sequence.computed, sequence.computed + count
    if sequence.unscored is not None:
        outputs = max(0, end - max(start, sequence.unscored))
    else:
        outputs = int(end == len(sequence.tokens))
    return Part(sequence, Row(sequence.slot, start, sequence.tokens[start:end], outputs))


def prefill_order(prompts: list[Sequence], followers: dict[Sequence, Following]) -> list[Sequence]:
    """The most urgent first, then the one nearest to a first token, its own or a follower's."""
    distance = {sequence: sequence.gap for sequence in prompts}
    for follower, (leader, _) in followers.items():
        if leader in distance:
            distance[leader] = min(distance[leader], len(follower.tokens) - leader.computed)
    ordered = sorted(prompts, key=lambda each: (each.parent.job.priority, distance[each], each.parent.rank))
    # Not by arrival, or a task with many waves would stay the oldest and keep a long prompt out of every one.
    oldest = min(prompts, key=lambda each: (each.started_at or 0.0, each.parent.job.serial))
    outranked = oldest.parent.job.priority > ordered[0].parent.job.priority
    if oldest.times_passed >= (PATIENCE_WITH_URGENT if outranked else PATIENCE):
        ordered.remove(oldest)
        ordered.insert(0, oldest)
    return ordered
