"""How many guessed tokens to verify in a step.

A guess is accepted only if the ordinary sampler then picks that very token, so the output is what it would have
been. Guesses are added, likeliest first, as far as they raise the expected tokens per second of the step.
"""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from ..backend import Row, Traits
from ..costs import StepCosts
from .plan import Part, mean_depth

MAX_DRAFT = 63
_MIN_CHANCE = 0.1
_MIN_SPEEDUP = 1.05
_MIN_TOKENS_TO_FILL = 8
# A drafter that costs time is tried this often even when it does not seem to pay, in case that has changed.
_PROBE_STEPS = 64
# Starting points for the chance that a guess is right, by the bit length of the evidence behind it.
_INITIAL_RATES = (0.7, 0.7, 0.3, 0.5, 0.75, 0.93, 0.98, 0.99)


class Guess(NamedTuple):
    evidence: int
    """The tokens that the guess is known to have had right so far."""
    length: int


class Drafter(Protocol):
    seconds_per_token: float

    def guess(self, slot: int, tokens: list[int]) -> Guess | None:
        """Says, at next to no cost, whether it could draft. `tokens` only grows until `forget`."""

    def draft(self, slot: int, tokens: list[int], count: int) -> list[int]:
        """Up to `count` tokens for the latest guess."""

    def forget(self, slot: int) -> None: ...


class _Rates:
    """One sequence's recent record, leaning on that of all sequences."""

    def __init__(self, shared: list[float]) -> None:
        self._shared = shared
        self._hits = [0.0] * len(shared)
        self._trials = [0.0] * len(shared)

    def chance(self, evidence: int) -> float:
        kind = self._kind(evidence)
        return (self._hits[kind] + 4 * self._shared[kind]) / (self._trials[kind] + 4)

    def record(self, evidence: int, right: bool) -> None:
        kind = self._kind(evidence)
        self._hits[kind] = 0.97 * self._hits[kind] + right
        self._trials[kind] = 0.97 * self._trials[kind] + 1
        self._shared[kind] += (right - self._shared[kind]) / 64

    def _kind(self, evidence: int) -> int:
        return min(evidence.bit_length(), len(self._shared) - 1)


class Speculator:
    def __init__(self, drafter: Drafter, traits: Traits, costs: StepCosts) -> None:
        self._drafter = drafter
        self._traits = traits
        self._costs = costs
        self._shared_rates = list(_INITIAL_RATES)
        self._rates: dict[int, _Rates] = {}
        self._open: dict[int, tuple[int, list[int]]] = {}
        self._steps = 0

    def with_drafts(self, parts: list[Part], free_cells: int) -> list[Part]:
        """Takes a batch of streams."""
        self._open.clear()
        self._steps += 1
        tokens, depth = mean_depth(parts)
        # The tiled kernel is quick for one sequence's tokens, but slow for a mix of many.
        largest = min(self._traits.max_batch, self._traits.efficient_batch - (len(parts) > 1))
        limit = min(MAX_DRAFT, free_cells, self._traits.max_outputs - len(parts), largest - tokens)
        if not self._traits.rewinds:
            # Rows of different lengths would each be a pass over the weights, and move each other's earlier states.
            largest = min(largest, self._traits.rollback + 1 if len(parts) == 1 else 0)
            limit = min(limit, largest - tokens)
        base = self._costs.seconds(tokens, depth)
        if limit <= 0 or not base:
            return parts
        # Under load an extra token costs what a certain one does, and even looking for guesses is waste.
        if self._costs.seconds(largest, depth) / largest * _MIN_SPEEDUP > base / tokens:
            return parts
        # Guesses lengthen the step for everyone in it.
        most_urgent = min([part.sequence.priority for part in parts])
        guesses = {
            index: guess
            for index, (sequence, row, _) in enumerate(parts)
            if sequence.priority == most_urgent
            and row.outputs
            and (guess := self._drafter.guess(row.seq, sequence.tokens))
        }
        if not guesses:
            return parts
        chances = [
            (chance, index) for index in guesses for chance in self._chances(parts[index], guesses[index])
        ]
        chances.sort(reverse=True)
        del chances[self._best_count([chance for chance, _ in chances[:limit]], len(parts), tokens, depth) :]
        chosen = [index for _, index in chances]
        return [
            self._with_draft(part, guesses[index], chosen.count(index)) if index in guesses else part
            for index, part in enumerate(parts)
        ]

    def learn(self, slot: int, produced: list[int]) -> None:
        evidence, guessed = self._open.pop(slot, (0, []))
        for offset, (guess, token) in enumerate(zip(guessed, produced, strict=False)):
            self._rates[slot].record(evidence + offset, guess == token)
            if guess != token:
                break

    def forget(self, slot: int) -> None:
        self._rates.pop(slot, None)
        self._open.pop(slot, None)
        self._drafter.forget(slot)

    def _chances(self, part: Part, guess: Guess) -> Iterator[float]:
        sequence = part.sequence
        if sequence.slot not in self._rates:
            self._rates[sequence.slot] = _Rates(self._shared_rates)
        rates, chance = self._rates[sequence.slot], 1.0
        for offset in range(min(guess.length, sequence.tokens_left - 1)):
            chance *= rates.chance(guess.evidence + offset)
            if chance < _MIN_CHANCE:
                return
            yield chance

    def _best_count(self, chances: list[float], streams: int, tokens: int, depth: float) -> int:
        best, best_rate = 0, _MIN_SPEEDUP * streams / self._costs.seconds(tokens, depth)
        expected = float(streams)
        for count, chance in enumerate(chances, 1):
            expected += chance
            size = tokens + count
            if streams == 1 and size > _MIN_TOKENS_TO_FILL:
                size += self._costs.filler(size, int(depth))
            seconds = self._costs.seconds(size, depth) + count * self._drafter.seconds_per_token
            if expected / seconds > best_rate:
                best, best_rate = count, expected / seconds
        return best

    def _with_draft(self, part: Part, guess: Guess, count: int) -> Part:
        sequence, row, _ = part
        # One token more than is verified can be checked against the output for nothing.
        free = not self._drafter.seconds_per_token or (not count and self._steps % _PROBE_STEPS == 0)
        guessed = self._drafter.draft(row.seq, sequence.tokens, count + free) if count + free else []
        self._open[row.seq] = (guess.evidence, guessed)
        draft = guessed[:count]
        return Part(
            sequence, Row(row.seq, row.start, row.tokens + draft, row.outputs + len(draft)), len(draft)
        )
