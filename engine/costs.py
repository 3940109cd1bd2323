"""What a step costs, learnt from the steps that have run.

A token costs a base, which depends on the batch's size, and a share that grows with its position. Neither is
smooth: the library changes kernels with the size. So each size (exact while small, then by powers of two) has a
base of its own, and there is one slope for batches below the efficient size and one for the rest.
"""

from dataclasses import dataclass

from .backend import Traits

# Bounds the delay of a cancel or an arrival where a decode cannot be aborted.
LONGEST_STEP_SECONDS = 0.5

_EXACT_SIZES = 16
_MEMORY = 0.75
# Small batches wait for the weights rather than for arithmetic: 8 tokens cost about 3 times what 1 does.
_SMALL_BATCH_EXPONENT = 0.55
# Until it is measured. Being wrong costs one filled batch, which measures it.
_UNTILED_SLOPE_FACTOR = 2.0
# A change of position by the first counts as much as the guess at a slope. One by the second halves all before it.
_SLOPE_PRIOR_POSITIONS = 150.0
_SLOPE_MEMORY_POSITIONS = 2000.0
# One step that is this many times slower than expected is taken for a stall, and two in a row for the truth.
_SURPRISE = 2.0
_FRESH_SECONDS = 60.0
_FRESH_STEPS = 1000


@dataclass(slots=True)
class _Measure:
    """The recent mean of one size's seconds a token, at their mean position."""

    depth: float
    cost: float
    weight: float = 1.0
    surprised: bool = False
    seen_at_step: int = 0
    seen_at_seconds: float = 0.0


@dataclass(slots=True)
class _Slope:
    """A regression of cost on position, within each size."""

    products: float = 0.0
    squares: float = 0.0

    def add(self, depth_change: float, cost_change: float) -> None:
        kept = 1 / (1 + (depth_change / _SLOPE_MEMORY_POSITIONS) ** 2)
        self.products = kept * self.products + depth_change * cost_change
        self.squares = kept * self.squares + depth_change**2

    def value(self, guess: float) -> float:
        prior = _SLOPE_PRIOR_POSITIONS**2
        return max(0.0, (self.products + prior * guess) / (self.squares + prior))


def _size_class(tokens: int) -> int:
    return tokens if tokens < _EXACT_SIZES else 1 << tokens.bit_length() - 1


def _typical_base(size: int) -> float:
    return float(min(size, _EXACT_SIZES) ** (_SMALL_BATCH_EXPONENT - 1))


class StepCosts:
    def __init__(self, traits: Traits) -> None:
        self._traits = traits
        self._measures: dict[int, _Measure] = {}
        self._tiled, self._untiled = _Slope(), _Slope()
        self._tiled_slope = self._untiled_slope = 0.0
        self._steps = 0
        self._busy_seconds = 0.0

    def observe(self, tokens: int, depth: float, seconds: float) -> None:
        """`depth` is the mean position of the tokens."""
        size, cost, expected = _size_class(tokens), max(seconds / tokens, 1e-9), self._cost(tokens, depth)
        measure = self._measures.get(size)
        # Far from where a size was measured, more of a difference can be put down to the position.
        distance = abs(depth - measure.depth) / (measure.depth + 512) if measure else 0.0
        ceiling = expected * _SURPRISE * (1 + distance) or cost
        if (
            measure is None
            or (measure.surprised and cost > ceiling)
            or cost * _SURPRISE * (1 + distance) < expected
        ):
            measure = self._measures[size] = _Measure(depth, cost if measure else min(cost, ceiling))
        else:
            self._average(measure, size, depth, min(cost, ceiling))
        self._steps += 1
        self._busy_seconds += min(seconds, tokens * ceiling)
        measure.surprised = cost > ceiling
        measure.seen_at_step, measure.seen_at_seconds = self._steps, self._busy_seconds
        if self._steps % _FRESH_STEPS == 0:
            # Speculation avoids a size that once looked dear, and would never measure it again.
            self._measures = {
                size: measure
                for size, measure in self._measures.items()
                if size >= self._traits.efficient_batch or self._is_fresh(measure)
            }

    def seconds(self, tokens: int, depth: float) -> float:
        """Zero until a step has been measured."""
        return tokens * self._cost(tokens, depth)

    def prefill_seconds(self, tokens: int, end: int) -> float:
        """The time to compute the `tokens` before position `end`."""
        return tokens * self._cost(self._traits.efficient_batch, end - tokens / 2)

    def has_measured(self, tokens: int) -> bool:
        return _size_class(tokens) in self._measures

    def filler(self, tokens: int, start: int) -> int:
        """How many more tokens would make one sequence's batch cheaper."""
        tile = self._traits.efficient_batch
        if not 1 < tokens < tile or start + tile > self._traits.fill_limit:
            return 0
        depth = start + tile / 2
        return tile - tokens if 1.1 * self.seconds(tile, depth) < self.seconds(tokens, depth) else 0

    def _cost(self, tokens: int, depth: float) -> float:
        size = _size_class(tokens)
        if measure := self._measures.get(size):
            return max(measure.cost / 8, measure.cost + self._slope(size) * (depth - measure.depth))
        if not self._measures:
            return 0.0
        nearest = min(self._measures, key=lambda known: max(known / size, size / known))
        base = self._cost(nearest, 0) * _typical_base(size) / _typical_base(nearest)
        return base + self._slope(size) * depth

    def _slope(self, size: int) -> float:
        return self._tiled_slope if size >= self._traits.efficient_batch else self._untiled_slope

    def _average(self, measure: _Measure, size: int, depth: float, cost: float) -> None:
        depth_change, cost_change = depth - measure.depth, cost - measure.cost
        (self._tiled if size >= self._traits.efficient_batch else self._untiled).add(
            depth_change, cost_change
        )
        self._tiled_slope = self._tiled.value(self._untiled.value(0.0) / _UNTILED_SLOPE_FACTOR)
        self._untiled_slope = self._untiled.value(self._tiled.value(0.0) * _UNTILED_SLOPE_FACTOR)
        measure.weight = measure.weight * _MEMORY + 1 if self._is_fresh(measure) else 1.0
        measure.depth += depth_change / measure.weight
        measure.cost += cost_change / measure.weight

    def _is_fresh(self, measure: _Measure) -> bool:
        # On a slow model a minute is only a few steps.
        steps, seconds = self._steps - measure.seen_at_step, self._busy_seconds - measure.seen_at_seconds
        return steps < _FRESH_STEPS and (seconds < _FRESH_SECONDS or steps < 50)
