"""Reads log probabilities from logits."""

import math
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from callboard.protocols.events import Logprob

from .sampling import Logits, check_finite, relative_weights

# JSON has no infinity.
_LOWEST = -9999.0


def log_total(logits: Logits) -> float:
    """The logarithm of the sum of the logits' exponentials."""
    highest = float(logits.max())
    check_finite(highest)
    return highest if highest == -math.inf else highest + math.log(relative_weights(logits).sum())


class Logprobs:
    """Makes one request's entries. Alternatives repeat their tokens often, so they share all but the number."""

    def __init__(self, pieces: Sequence[bytes], alternatives: int) -> None:
        self._pieces = pieces
        self._count = min(alternatives, len(pieces))
        self._seen: dict[int, Logprob] = {}

    def read(self, logits: Logits, token: int) -> Logprob:
        total = log_total(logits)
        likeliest = np.argpartition(logits, -self._count)[-self._count :].tolist() if self._count else []
        likeliest.sort(key=lambda candidate: -logits[candidate])
        top = [self._alternative(candidate, float(logits[candidate]) - total) for candidate in likeliest]
        return self.entry(token, float(logits[token]) - total, top)

    def entry(self, token: int, logprob: float | None, top: Sequence[Logprob] = ()) -> Logprob:
        piece = self._pieces[token]
        return Logprob(
            token=token,
            text=piece.decode(errors="replace"),
            bytes=list(piece),
            logprob=None if logprob is None else max(_LOWEST, logprob),
            top=list(top),
        )

    def _alternative(self, token: int, logprob: float) -> Logprob:
        if token in self._seen:
            return replace(self._seen[token], logprob=max(_LOWEST, logprob))
        self._seen[token] = self.entry(token, logprob)
        return self._seen[token]
