"""Sampling settings, and the parts of sampling that need no library."""

import math
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from callboard.protocols.errors import CallboardError
from callboard.protocols.requests import Generation

Logits = NDArray[np.float32]

_LOWEST_LOGIT = np.finfo(np.float32).min


class NonFiniteLogitsError(CallboardError):
    """What the sequence has in memory is likely to be as bad as its logits."""


def check_finite(logit: float) -> None:
    """Minus infinity passes, because it is how a token is banned."""
    if not logit < math.inf:
        raise NonFiniteLogitsError(
            "The model computed logits that are not finite. Its weights or its adapter may be damaged."
        )


class SamplingSettings(msgspec.Struct, frozen=True, kw_only=True):
    """The defaults are llama-server's."""

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    typical_p: float = 1.0
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = 64
    dry_sequence_breakers: Sequence[str] = ("\n", ":", '"', "*")
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    mirostat: int = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1

    def overridden_by(self, request: Generation) -> "SamplingSettings":
        given = {name: getattr(request, name) for name in self.__struct_fields__}
        return msgspec.structs.replace(
            self, **{name: value for name, value in given.items() if value is not None}
        )

    def numbers(self) -> dict[str, float]:
        return {
            name: value
            for name, value in msgspec.structs.asdict(self).items()
            if isinstance(value, int | float)
        }


class Sampler(Protocol):
    """One choice's sampler. `row` is a position in the latest batch."""

    def logits(self, row: int) -> Logits:
        """The row itself: `pick` sees what is written to it."""

    def pick(self, row: int) -> int:
        """Adjusts the row, then picks a token and remembers it."""

    def accept(self, token: int) -> None:
        """Remembers a token that was forced."""

    def interrupt(self, tokens: list[int]) -> None:
        """Remembers the tokens that close a thought which has run out of budget."""


class Samplers(Protocol):
    def prepare(self, request: Generation) -> Callable[[list[int], int], Sampler]:
        """Runs on a worker thread. The result takes a prompt and a choice's number, on the decode thread."""


class Bias:
    def __init__(self, offsets: Mapping[int, float]) -> None:
        self._tokens = np.array(list(offsets), np.intp)
        self._offsets = np.array(list(offsets.values()), np.float32)

    def apply(self, logits: Logits) -> None:
        logits[self._tokens] += self._offsets


class Penalties:
    """The library's formulas, applied to the tokens in the window and not by a look-up for every token."""

    def __init__(self, settings: SamplingSettings, window: int, prompt: list[int]) -> None:
        self._settings = settings
        self._recent = deque(prompt[-window:], window)
        self._counts = Counter(self._recent)

    @staticmethod
    def needed(settings: SamplingSettings) -> bool:
        neutral = (
            settings.repeat_penalty == 1 and not settings.frequency_penalty and not settings.presence_penalty
        )
        return bool(settings.repeat_last_n) and not neutral

    def accept(self, token: int) -> None:
        if len(self._recent) == self._recent.maxlen:
            oldest = self._recent[0]
            self._counts[oldest] -= 1
            if not self._counts[oldest]:
                del self._counts[oldest]
        self._recent.append(token)
        self._counts[token] += 1

    def apply(self, logits: Logits) -> None:
        settings = self._settings
        tokens = np.fromiter(self._counts, np.intp)
        counts = np.fromiter(self._counts.values(), np.float32)
        seen = logits[tokens]
        seen = np.where(seen > 0, seen / settings.repeat_penalty, seen * settings.repeat_penalty)
        logits[tokens] = seen - counts * settings.frequency_penalty - settings.presence_penalty


def nucleus(logits: Logits, top_p: float, min_p: float) -> NDArray[np.intp]:
    """The tokens that top-p and min-p keep. Sorts bare values, which NumPy does with vector instructions."""
    weights = relative_weights(logits)
    total = float(weights.sum())
    check_finite(total)
    # All tokens below this bound together weigh less than what top-p leaves out.
    tokens = np.flatnonzero(weights >= max(min_p, (1 - top_p) * total / (len(logits) + 1)))
    weights = weights[tokens]
    ordered = np.sort(weights)[::-1]
    count = min(len(ordered), int(np.searchsorted(np.cumsum(ordered, dtype=np.float64), top_p * total)) + 1)
    above = tokens[weights > ordered[count - 1]]
    return np.concatenate([above, tokens[weights == ordered[count - 1]][: count - len(above)]])


def top_k_superset(logits: Logits, k: int) -> NDArray[np.intp]:
    """A few more tokens than top-k keeps. The k-th highest of many groups' maxima is a bound that k reach."""
    groups = max(256, 4 * k)
    if len(logits) < 2 * groups:
        return np.arange(len(logits))
    maxima = logits[: len(logits) // groups * groups].reshape(-1, groups).max(axis=0)
    maxima.sort()
    check_finite(maxima[-1])
    return (logits >= max(maxima[-k], _LOWEST_LOGIT)).nonzero()[0]


def relative_weights(logits: Logits) -> Logits:
    """Probabilities over that of the likeliest token."""
    with np.errstate(all="ignore"):
        weights: Logits = logits - logits.max()
        return np.exp(weights, out=weights)
