"""What goes into one step: every stream's next token, and as much prompt as the time budget allows."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from ..backend import Row, Traits
from ..costs import LONGEST_STEP_SECONDS, StepCosts
from .chunks import ChunkSizer, Situation
from .rationing import PromptAllowance, Rationing
from .sequence import Sequence

# The steps for which the oldest prompt lets shorter ones go first, and more urgent ones.
PATIENCE = 3
PATIENCE_WITH_URGENT = 15


class Part(NamedTuple):
    """A sequence's row. Its last `drafted` tokens are guesses."""

    sequence: Sequence
    row: Row
    drafted: int = 0


def mean_depth(rows: Iterable[Row]) -> tuple[int, float]:
    """The number of tokens, and their mean position."""
    tokens, positions = 0, 0.0
    for row in rows:
        count = len(row.tokens) + row.filler
        tokens += count
        positions += count * (row.start + count / 2)
    return tokens, positions / tokens


class Batcher:
    def __init__(self, traits: Traits, costs: StepCosts, step_budget: float) -> None:
        self._traits = traits
        self._costs = costs
        self._step_budget = step_budget
        self._rationing = Rationing(step_budget)
        self._allowance = PromptAllowance()
        self.chunks = ChunkSizer(traits, costs)

    def plan(
        self, attached: list[Sequence], seated: Iterable[Sequence], alone: bool, others_wait: bool = False
    ) -> list[Part]:
        """`alone` says that no other engine waits for the cores. `others_wait` with another batch key."""
        # After a failed decode its rows run alone, which finds the one at fault.
        suspect = next((each for each in attached if each.computed < each.suspect_until), None)
        parts: list[Part] = []
        prompts: list[Sequence] = []
        spare = self._traits.max_batch - len(attached)
        chosen = [suspect] if suspect else self._rationing.choose(attached)
        others_wait |= len(chosen) < len(attached)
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
            ordered, without_chunks = in_turn(prompts, seated), parts.copy()
            urgent = _count_as_urgent_as_streams(prompts, parts)
            self._add_prompts(parts, ordered, self._situation(parts, ordered[0], urgent, alone, others_wait))
            if not urgent and not self._can_afford(parts, without_chunks):
                # All wait alike, so none has been left out.
                return without_chunks
            included = {part.sequence for part in parts}
            for sequence in prompts:
                sequence.steps_left_out = 0 if sequence in included else sequence.steps_left_out + 1
        return parts

    def fill(self, parts: list[Part], free_cells: int) -> None:
        """Fills a step's only chunk or verification up to the efficient size, where that is cheaper."""
        long = [index for index, part in enumerate(parts) if len(part.row.tokens) > 1]
        if len(long) == 1 and not parts[long[0]].sequence.current_slice:
            sequence, row, drafted = parts[long[0]]
            filler = self._costs.filler(len(row.tokens), row.start)
            if 0 < filler <= min(free_cells, self._traits.max_batch - len(row.tokens) - len(parts) + 1):
                parts[long[0]] = Part(sequence, row._replace(filler=filler), drafted)

    def _situation(
        self, parts: list[Part], first: Sequence, urgent_prompts: int, alone: bool, others_wait: bool
    ) -> Situation:
        longest = max(self._step_budget, LONGEST_STEP_SECONDS)
        if not (parts or others_wait):
            # With no stream to keep waiting, a step may be long, provided that an arrival can abort it.
            return Situation(
                first.computed, longest, first.longest_chunk if alone and self._traits.abortable else 0
            )
        # Each waiting prompt brings its own budget, or a burst would trickle in over many half-empty steps.
        budget = min(self._step_budget * max(1, urgent_prompts), longest)
        budget = max(budget / 4, budget - sum([part.sequence.write_seconds for part in parts]))
        return Situation(first.computed, budget, beside=sum([len(part.row.tokens) for part in parts]))

    def _add_prompts(self, parts: list[Part], prompts: list[Sequence], situation: Situation) -> None:
        size = self._chunk_size(prompts[0], situation)
        room = min(size, self._traits.max_batch - situation.beside)
        outputs = self._traits.max_outputs - len(parts)
        # All but the last token of a prompt can come from the cache.
        answers_a_prompt = not all(part.sequence.state == "generating" for part in parts)
        for position, sequence in enumerate(prompts):
            # A prompt that this step completes should not wait for a chunk of a long one, nor of a deep one.
            follows_another = position or (answers_a_prompt and sequence.steps_left_out < PATIENCE)
            is_long = sequence.gap > 2 * max(self._traits.efficient_batch, min(size, prompts[0].gap))
            if follows_another and (
                is_long or self.chunks.best(replace(situation, start=sequence.computed)) < size // 2
            ):
                break
            count = min(stretch := sequence.stretch, room)
            if not position and sequence.computed == sequence.cached and stretch > room:
                # An odd-sized chunk is slow in proportion to its depth, so it comes first and not last.
                count -= -stretch % max(1, min(room, self._traits.efficient_batch))
            if sequence.checkpoints:
                count = min(count, sequence.checkpoints[0] - sequence.computed)
            if sequence.unscored is not None:
                count = min(count, max(0, sequence.unscored - sequence.computed) + outputs)
            if (part := sequence.current_slice) and part.whole:
                fits = stretch <= (room if position else self._traits.max_batch - situation.beside)
                count = stretch if fits else 0
            if count <= 0 or outputs <= 0:
                break
            chunk = _part(sequence, count)
            has_to_run = not position and sequence.steps_left_out >= PATIENCE_WITH_URGENT
            if not has_to_run and self._delays_a_more_urgent_prompt(chunk, parts):
                break
            parts.append(chunk)
            room -= count
            outputs -= chunk.row.outputs

    def _chunk_size(self, prompt: Sequence, situation: Situation) -> int:
        if not prompt.parent.was_outranked:
            # An equal cannot abort a second step in a row, so that one is no place to try a longer chunk.
            return self.chunks.choose(situation, 0 if prompt.parent.steps_lost else prompt.stretch)
        # More urgent arrivals may follow. Each either loses this chunk or has to wait for it.
        efficient = self._traits.efficient_batch
        most = efficient * max(1, prompt.longest_chunk // efficient)
        return min(most, self.chunks.choose(situation, min(most, prompt.stretch)))

    def _delays_a_more_urgent_prompt(self, chunk: Part, parts: list[Part]) -> bool:
        priority = chunk.sequence.parent.job.priority
        prompts = [part.sequence for part in parts if part.sequence.state != "generating"]
        if all(prompt.parent.job.priority >= priority for prompt in prompts):
            return False
        return self._seconds([*parts, chunk]) > self._step_budget

    def _can_afford(self, parts: list[Part], without_chunks: list[Part]) -> bool:
        if len(parts) == len(without_chunks):
            # No chunk got in, so what has been saved for one is kept.
            return True
        stream_seconds = self._seconds(without_chunks)
        return self._allowance.affords(self._seconds(parts) - stream_seconds, stream_seconds)

    def _seconds(self, parts: list[Part]) -> float:
        return self._costs.seconds(*mean_depth(part.row for part in parts))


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


def in_turn(prompts: list[Sequence], seated: Iterable[Sequence]) -> list[Sequence]:
    """The most urgent first, then the one nearest to a first token, its own or a follower's."""
    distance = {sequence: sequence.gap for sequence in prompts}
    for follower in seated:
        if follower.leader and follower.leader in distance:
            through_leader = len(follower.tokens) - follower.leader.computed
            distance[follower.leader] = min(distance[follower.leader], through_leader)
    ordered = sorted(prompts, key=lambda each: (each.parent.job.priority, distance[each], each.parent.rank))
    # Not by arrival, or a task with many waves would stay the oldest and keep a long prompt out of every one.
    oldest = min(prompts, key=lambda each: (each.started_at or 0.0, each.parent.job.serial))
    outranked = oldest.parent.job.priority > ordered[0].parent.job.priority
    if oldest.steps_left_out >= (PATIENCE_WITH_URGENT if outranked else PATIENCE):
        ordered.remove(oldest)
        ordered.insert(0, oldest)
    return ordered
