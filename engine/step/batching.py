"""What goes into one step: every stream's next token, and as much prompt as the time budget allows."""

from collections.abc import Iterable
from typing import NamedTuple

from ..backend import Row, Traits
from ..costs import LONGEST_STEP_SECONDS, StepCosts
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
        count = len(row.tokens)
        tokens += count
        positions += count * (row.start + count / 2)
    return tokens, positions / tokens


class Batcher:
    def __init__(self, traits: Traits, costs: StepCosts, step_budget: float) -> None:
        self._traits = traits
        self._costs = costs
        self._step_budget = step_budget

    def plan(self, attached: list[Sequence], seated: Iterable[Sequence]) -> list[Part]:
        # After a failed decode its rows run alone, which finds the one at fault.
        suspect = next((each for each in attached if each.computed < each.suspect_until), None)
        parts: list[Part] = []
        prompts: list[Sequence] = []
        spare = self._traits.max_batch - len(attached)
        for sequence in [suspect] if suspect else attached:
            gap = len(sequence.tokens) - sequence.computed
            if gap == 1:
                parts.append(Part(sequence, Row(sequence.slot, sequence.computed, sequence.tokens[-1:], 1)))
            elif sequence.state == "generating":
                parts.append(_part(sequence, min(gap, spare + 1)))
                spare -= len(parts[-1].row.tokens) - 1
            else:
                prompts.append(sequence)
        if prompts:
            self._add_prompts(parts, _in_turn(prompts, seated))
            included = {part.sequence for part in parts}
            for sequence in prompts:
                sequence.steps_left_out = 0 if sequence in included else sequence.steps_left_out + 1
        return parts

    def _add_prompts(self, parts: list[Part], prompts: list[Sequence]) -> None:
        streaming = sum(len(part.row.tokens) for part in parts)
        # With no stream to keep waiting, a step may be long: a short arrival aborts it. And each waiting prompt
        # brings its own budget, or a burst would trickle in over many half-empty steps.
        longest = max(self._step_budget, LONGEST_STEP_SECONDS)
        budget = min(self._step_budget * len(prompts), longest) if parts else longest
        size = self._costs.batch_size(prompts[0].computed, budget)
        room = min(size, self._traits.max_batch - streaming)
        outputs = self._traits.max_outputs - len(parts)
        # All but the last token of a prompt can come from the cache.
        answers_a_prompt = not all(part.sequence.state == "generating" for part in parts)
        for position, sequence in enumerate(prompts):
            # A prompt that this step completes should not wait for a chunk of a long one, nor of a deep one.
            follows_another = position or (answers_a_prompt and sequence.steps_left_out < PATIENCE)
            is_long = sequence.gap > 2 * size
            if follows_another and (is_long or self._costs.batch_size(sequence.computed, budget) < size // 2):
                break
            count = min(sequence.gap, room)
            if not position and sequence.computed == sequence.cached and sequence.gap > room:
                # An odd-sized chunk is slow in proportion to its depth, so it comes first and not last.
                count -= -sequence.gap % max(1, min(room, self._traits.efficient_batch))
            if sequence.checkpoints:
                count = min(count, sequence.checkpoints[0] - sequence.computed)
            if sequence.unscored is not None:
                count = min(count, max(0, sequence.unscored - sequence.computed) + outputs)
            if count <= 0 or outputs <= 0:
                break
            parts.append(_part(sequence, count))
            room -= count
            outputs -= parts[-1].row.outputs


def _part(sequence: Sequence, count: int) -> Part:
    start, end = sequence.computed, sequence.computed + count
    if sequence.unscored is not None:
        outputs = max(0, end - max(start, sequence.unscored))
    else:
        outputs = int(end == len(sequence.tokens))
    return Part(sequence, Row(sequence.slot, start, sequence.tokens[start:end], outputs))


def _in_turn(prompts: list[Sequence], seated: Iterable[Sequence]) -> list[Sequence]:
    """The most urgent first, then the one nearest to a first token, its own or a follower's."""
    distance = {sequence: sequence.gap for sequence in prompts}
    for follower in seated:
        if follower.leader and follower.leader in distance:
            through_leader = len(follower.tokens) - follower.leader.computed
            distance[follower.leader] = min(distance[follower.leader], through_leader)
    ordered = sorted(prompts, key=lambda each: (each.parent.job.priority, distance[each], each.parent.rank))
    oldest = min(prompts, key=lambda each: each.parent.job.serial)
    outranked = oldest.parent.job.priority > ordered[0].parent.job.priority
    if oldest.steps_left_out >= (PATIENCE_WITH_URGENT if outranked else PATIENCE):
        ordered.remove(oldest)
        ordered.insert(0, oldest)
    return ordered
