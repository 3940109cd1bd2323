"""Prompts of an exact length that share no prefix."""

from collections.abc import Sequence
from itertools import cycle, islice
from random import Random

Token = int | str
"""A token id or, for a server that does not tokenise on request, a word with its leading space."""


def words(text: str) -> list[Token]:
    return [f" {word}" for word in text.split()]


class Prompts:
    """Cuts prompts out of a tokenised text. The same seed gives the same prompts."""

    def __init__(self, text: Sequence[Token], seed: int) -> None:
        self._text = text
        self._random = Random(seed)
        distinct = list(dict.fromkeys(text))
        self._openers = cycle(self._random.sample(distinct, len(distinct)))

    def take(self, count: int) -> list[Token]:
        """Each opens with a token of its own. The text has more of those than any server run uses."""
        start = self._random.randrange(len(self._text))
        return [next(self._openers), *islice(cycle(self._text), start, start + count - 1)]
