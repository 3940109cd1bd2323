"""DRY, which penalises a token that would make a repeated run longer.

The library's sampler first builds a table from the whole vocabulary, which for long breakers takes tens of
megabytes in every choice. Looking for breakers in the text as it comes needs none.
"""

import math
from collections.abc import Sequence

import numpy as np

from .sampling import Logits, SamplingSettings

# Runs within a prompt are followed back this far. At any base over 1.15 the penalty has reached its ceiling by then.
_REPLAYED_TOKENS = 512
_MAX_PENALTY = 1e30


class Dry:
    def __init__(
        self, settings: SamplingSettings, window: int, prompt: list[int], pieces: Sequence[bytes]
    ) -> None:
        self._settings = settings
        self._window = window
        self._pieces = pieces
        self._breakers = [breaker.encode() for breaker in settings.dry_sequence_breakers if breaker]
        self._longest_breaker = max(map(len, self._breakers), default=0)
        self._tail = b""
        self._since_breaker = window
        prompt = prompt[-window:]
        # Newest first.
        self._recent = np.array(prompt[:-_REPLAYED_TOKENS][::-1], np.int32)
        # For each distance, how many of the latest tokens equal those that far before them.
        self._runs = np.zeros(window, np.int32)
        for token in prompt[-_REPLAYED_TOKENS:]:
            self.accept(token)

    @staticmethod
    def needed(settings: SamplingSettings) -> bool:
        return bool(settings.dry_multiplier and settings.dry_penalty_last_n)

    def accept(self, token: int) -> None:
        runs = self._runs[: len(self._recent)]
        runs += 1
        runs *= self._recent == token
        self._recent = np.concatenate([np.array([token], np.int32), self._recent[: self._window - 1]])
        text = self._tail + self._pieces[token]
        broken = any(
            breaker in text[max(0, len(self._tail) - len(breaker) + 1) :] for breaker in self._breakers
        )
        self._since_breaker = 0 if broken else self._since_breaker + 1
        self._tail = text[len(text) - min(len(text), self._longest_breaker) :]

    def apply(self, logits: Logits) -> None:
        settings, count = self._settings, len(self._recent) - 1
        if self._since_breaker < settings.dry_allowed_length or count <= 0:
            return
        # A run reaches back neither past a breaker nor out of the window.
        lengths = np.minimum(self._runs[:count], np.arange(count, 0, -1)).clip(max=self._since_breaker)
        long = np.flatnonzero(lengths >= settings.dry_allowed_length)
        long = long[np.argsort(-lengths[long])]
        # What followed a run the last time is at the same place in `_recent`.
        tokens, longest = np.unique(self._recent[long], return_index=True)
        for token, length in zip(tokens.tolist(), lengths[long[longest]].tolist(), strict=True):
            if not any(breaker in self._pieces[token] for breaker in self._breakers):
                growth = (length - settings.dry_allowed_length) * math.log(settings.dry_base)
                logits[token] -= min(_MAX_PENALTY, settings.dry_multiplier * math.exp(min(growth, 88)))
