"""How many tokens of prompt to put in a step.

The usual size is the largest that fits the time allowed, and at least the efficient one. Another size replaces it
only on a recent measurement near this position. Such measurements are bought with a small share of the time spent
on prompts, so a size that was once avoided gets another chance.
"""

from dataclasses import dataclass

from ..backend import Traits
from ..costs import LONGEST_STEP_SECONDS, StepCosts

# Past the budget, a step twice as long has to make a token a quarter cheaper.
_OVERRUN_EXPONENT = 0.45
# Below the efficient size, a step half as long may make a token 7% dearer.
_UNDERSIZE_EXPONENT = 0.1
# Larger batches are seldom worse, so a smaller one has to win by more than noise.
_LARGER_EXPONENT = 0.05
_BULK_DISCOUNT = 1.2
_SMALLEST_SIZE = 16
_EXPLORING_SHARE = 0.02


@dataclass(frozen=True, slots=True)
class Situation:
    start: int
    """Where the prompt continues."""
    seconds: float
    """How long the step may be."""
    tokens: int = 0
    """A chunk of this size is allowed however long it takes."""
    beside: int = 0
    """The streams' tokens in the same step."""


class ChunkSizer:
    def __init__(self, traits: Traits, costs: StepCosts) -> None:
        self._costs = costs
        self._efficient = min(traits.efficient_batch, traits.max_batch)
        self._max_batch = traits.max_batch
        # Just past a limit, half the tokens can take as long. So a step that can be aborted may overrun it.
        self._longest = LONGEST_STEP_SECONDS * (2 if traits.abortable else 1)
        self._credit = 0.0
        # The size on trial, and the best known one.
        self._trial: tuple[int, int, Situation] | None = None

    def best(self, at: Situation) -> int:
        usual = self._usual(at)
        known = [size for size in self._sizes(at) if size == usual or self._is_measured(size, at)]
        return min(known, key=lambda size: self._badness(size, at))

    def choose(self, at: Situation, wanted: int) -> int:
        """The best size, or now and then its neighbour, if `wanted` tokens are enough to measure that."""
        best, self._trial = self.best(at), None
        if self._credit < 0 or not self._is_measured(best, at):
            return best
        for size in (self._usual(at), 2 * best, best // 2):
            untried = not self._is_measured(size, at) or self._costs.was_surprised(size + at.beside)
            if untried and max(size, best) <= wanted and self._is_worth_trying(size, best, at):
                self._trial = (size, best, at)
                return size
        return best

    def account(self, seconds: float) -> None:
        """Called when a step with a chunk has been measured."""
        self._credit = min(self._credit + _EXPLORING_SHARE * seconds, max(seconds, self._longest))
        if self._trial:
            (size, best, at), self._trial = self._trial, None
            if (worse := self._badness(size, at) / self._badness(best, at)) > 1:
                # It has cost either throughput, or a longer wait.
                self._credit -= max(seconds - seconds / worse, seconds - self._seconds(best, at))

    def _is_worth_trying(self, size: int, best: int, at: Situation) -> bool:
        sizes = self._sizes(at)
        if size == best or size not in sizes:
            return False
        tokens = size + at.beside
        # A measurement from nearer the start flatters a size. If it loses even so, there is nothing to learn.
        flattered = self._costs.has_measured(tokens, 0) and not self._costs.was_surprised(tokens)
        if flattered and self._badness(size, at) > self._badness(best, at):
            return False
        if size == self._usual(at):
            return True
        if size < best:
            # A step that is far too long is reason enough. Otherwise the credit has to cover the likely loss.
            return size < self._efficient or self._credit >= self._seconds(size, at) / 4
        if best == self._efficient == sizes[0] or self._overrun(size, at) == 1:
            return True
        # A longer step keeps others waiting, so it takes a sign that tokens get cheaper in bulk.
        return 2 * self._seconds(best // 2, at) > _BULK_DISCOUNT * self._seconds(best, at)

    def _usual(self, at: Situation) -> int:
        usual = self._efficient
        while 2 * usual <= self._max_batch and self._overrun(2 * usual, at) == 1:
            usual *= 2
        return usual

    def _sizes(self, at: Situation) -> list[int]:
        sizes = [self._efficient]
        too_long = (
            self._overrun(self._efficient, at) > 1 and self._seconds(self._efficient, at) > self._longest
        )
        while too_long and sizes[0] // 2 >= _SMALLEST_SIZE:
            sizes.insert(0, sizes[0] // 2)
        while 2 * sizes[-1] <= self._max_batch:
            sizes.append(2 * sizes[-1])
        return sizes

    def _badness(self, size: int, at: Situation) -> float:
        """Seconds a token at one position, weighted by how long others wait for the step."""
        cost = self._costs.seconds(size + at.beside, at.start + self._efficient) / size
        cost *= self._overrun(max(size, self._efficient), at) ** _OVERRUN_EXPONENT
        if size >= self._efficient:
            return float(cost * (self._efficient / size) ** _LARGER_EXPONENT)
        shortened = max(self._seconds(size, at), self._longest) / self._seconds(self._efficient, at)
        return float(cost * shortened**_UNDERSIZE_EXPONENT)

    def _overrun(self, size: int, at: Situation) -> float:
        if size <= at.tokens:
            return 1.0
        return max(
            1.0, self._seconds(size, at) / max(at.seconds, self._seconds(at.tokens, at) if at.tokens else 0)
        )

    def _seconds(self, size: int, at: Situation) -> float:
        return self._costs.seconds(size + at.beside, at.start + size / 2)

    def _is_measured(self, size: int, at: Situation) -> bool:
        return self._costs.has_measured(size + at.beside, at.start)
