"""What a step costs, learnt from the steps that have run.

Cost is not linear in a batch's size: the kernels change with it. So each size (exact while small, then by
powers of two) has a line of its own, of seconds per token against the tokens' mean position.
"""

from dataclasses import dataclass

from .backend import Traits

# Bounds the delay of a cancel or an arrival where a decode cannot be aborted.
LONGEST_STEP_SECONDS = 0.5

_EXACT_SIZES = 16
_MEMORY = 0.85
# The spread of positions at which a line's own slope counts as much as the shared one.
_SLOPE_TRUST = 100.0**2
# A small size that is avoided for its cost is never measured again, unless it is forgotten.
_FORGET_AFTER_STEPS = 1000
# Small batches wait for the weights rather than for arithmetic: 8 tokens cost about 3 times what 1 does.
_SMALL_BATCH_EXPONENT = 0.55
_TOLERATED_WASTE = 1.25


@dataclass(slots=True)
class _Line:
    depth: float
    cost: float
    seen_at: int
    weight: float = 1.0
    variance: float = 0.0
    covariance: float = 0.0

    def slope(self, shared: float) -> float:
        return max(0.0, (self.covariance + _SLOPE_TRUST * shared) / (self.variance + _SLOPE_TRUST))

    def at(self, depth: float, shared_slope: float) -> float:
        return max(self.cost / 8, self.cost + self.slope(shared_slope) * (depth - self.depth))

    def add(self, depth: float, cost: float) -> None:
        self.weight = self.weight * _MEMORY + 1
        share = 1 / self.weight
        depth_change, cost_change = depth - self.depth, cost - self.cost
        self.depth += share * depth_change
        self.cost += share * cost_change
        self.variance = (1 - share) * (self.variance + share * depth_change**2)
        self.covariance = (1 - share) * (self.covariance + share * depth_change * cost_change)


def _size_class(tokens: int) -> int:
    return tokens if tokens <= _EXACT_SIZES else max(_EXACT_SIZES + 1, 1 << tokens.bit_length() - 1)


def _typical_token_cost(size: int) -> float:
    return float(min(size, _EXACT_SIZES) ** (_SMALL_BATCH_EXPONENT - 1))


class StepCosts:
    def __init__(self, traits: Traits) -> None:
        self._traits = traits
        self._lines: dict[int, _Line] = {}
        self._shared_slope = 0.0
        self._steps = 0

    def observe(self, tokens: int, depth: float, seconds: float) -> None:
        self._steps += 1
        size, cost = _size_class(tokens), seconds / tokens
        if line := self._lines.get(size):
            # A step that the machine held up says little about the next.
            line.add(depth, min(cost, 2 * line.at(depth, self._shared_slope)))
            line.seen_at = self._steps
            if size > _EXACT_SIZES:
                self._shared_slope = line.slope(self._shared_slope)
        else:
            self._lines[size] = _Line(depth, max(cost, 1e-9), self._steps)
        if self._steps % _FORGET_AFTER_STEPS == 0:
            self._lines = {
                size: line
                for size, line in self._lines.items()
                if size >= self._traits.efficient_batch or line.seen_at > self._steps - _FORGET_AFTER_STEPS
            }

    def seconds(self, tokens: int, depth: float) -> float:
        """Zero until a step has been measured."""
        size = _size_class(tokens)
        if line := self._lines.get(size):
            return tokens * line.at(depth, self._shared_slope)
        if not self._lines:
            return 0.0
        nearest = min(self._lines, key=lambda known: max(known / size, size / known))
        scale = _typical_token_cost(size) / _typical_token_cost(nearest)
        return tokens * scale * self._lines[nearest].at(depth, self._shared_slope)

    def prefill_seconds(self, tokens: int, end: int) -> float:
        """The time to compute the `tokens` before position `end`."""
        batch = self._traits.efficient_batch
        return tokens * self.seconds(batch, end - tokens / 2) / batch

    def batch_size(self, start: int, budget: float) -> int:
        """The tokens to spend on a step that continues a prompt from `start`."""
        size = min(self._traits.efficient_batch, self._traits.max_batch)
        seconds = self.seconds(size, start + size / 2)
        if not seconds:
            return size
        # Just past the limit, half the tokens can take as long. So a step that can be aborted may overrun it.
        longest = max(budget, LONGEST_STEP_SECONDS * (2 if self._traits.abortable else 1))
        if seconds > longest:
            return self._smaller_size(size, start, longest)
        while 2 * size <= self._traits.max_batch:
            growth = self._shared_slope * size * size
            seconds = min(2 * seconds + growth, self.seconds(2 * size, start + size))
            if seconds > budget:
                break
            size *= 2
        return size

    def _smaller_size(self, size: int, start: int, budget: float) -> int:
        """Goes below the efficient size only while that wastes little."""
        limit = _TOLERATED_WASTE * self.seconds(size, start) / size
        while size > 1 and self.seconds(size, start) > budget:
            half = size // 2
            if self.seconds(half, start) / half > limit:
                break
            size = half
        return size
