"""Drafts without a model: what followed the last time that the text ended like this."""

from collections.abc import Iterable

from .speculation import MAX_DRAFT, Guess

_SUFFIX_LENGTHS = (2, 4, 8, 16, 32, 64)
# Stands for any row of an image, which no model can write.
_ROW = chr(0x10FFFF)


class NgramDrafter:
    """Keeps each sequence as a string with one character a token, so that searching runs in C."""

    seconds_per_token = 0.0

    def __init__(self, end_tokens: Iterable[int] = ()) -> None:
        self._ends = [*map(chr, end_tokens), _ROW]
        self._texts: dict[int, str] = {}
        self._continues_at: dict[int, int] = {}

    def guess(self, slot: int, tokens: list[int]) -> Guess | None:
        text = self._texts.get(slot, "")
        added = [_ROW if token < 0 else chr(token) for token in tokens[len(text) :]]
        text = self._texts[slot] = text + "".join(added)
        evidence, end = 0, len(text) - 1
        for length in _SUFFIX_LENGTHS:
            found = text.rfind(text[-length:], 0, end)
            if found < 0:
                break
            evidence, end = length, found + length
        if not evidence:
            return None
        self._continues_at[slot] = end
        following = text[end : end + MAX_DRAFT]
        # An answer that copies a message as far as its end token stops there.
        for token in self._ends:
            following = following.partition(token)[0]
        return Guess(evidence, len(following))

    def draft(self, slot: int, tokens: list[int], count: int) -> list[int]:
        start = self._continues_at[slot]
        return tokens[start : start + count]

    def forget(self, slot: int) -> None:
        self._texts.pop(slot, None)
