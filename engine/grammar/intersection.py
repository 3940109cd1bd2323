"""Follows several grammars at once, for output that has to fit them all."""

import numpy as np
from llguidance import LLMatcher


class Intersection:
    """Has the methods of `LLMatcher` that a constraint uses."""

    def __init__(self, matchers: list[LLMatcher]) -> None:
        self._matchers = matchers
        self._is_stuck = False

    def deep_copy(self) -> "Intersection":
        return Intersection([matcher.deep_copy() for matcher in self._matchers])

    def is_stopped(self) -> bool:
        return any(matcher.is_stopped() for matcher in self._matchers)

    def is_error(self) -> bool:
        return self._is_stuck or any(matcher.is_error() for matcher in self._matchers)

    def get_error(self) -> str:
        if self._is_stuck:
            return "every key that begins this way has been written"
        return next((matcher.get_error() for matcher in self._matchers if matcher.is_error()), "")

    def consume_token(self, token: int) -> bool:
        return all(matcher.consume_token(token) for matcher in self._matchers)

    def validate_tokens(self, tokens: list[int]) -> int:
        return min(matcher.validate_tokens(tokens) for matcher in self._matchers)

    def compute_ff_tokens(self) -> list[int]:
        return max((matcher.compute_ff_tokens() for matcher in self._matchers), key=len)

    def compute_bitmask(self) -> bytes:
        masks = [np.frombuffer(matcher.compute_bitmask(), np.uint8) for matcher in self._matchers]
        bits = np.bitwise_and.reduce(masks)
        if not bits.any():
            # A grammar allows only one spelling of the text that it forces, and two may spell it differently.
            forced = self.compute_ff_tokens()[:1]
            self._is_stuck = not (forced and self.validate_tokens(forced))
            for token in forced:
                bits[token // 8] = 1 << token % 8
        return bytes(bits)


Matcher = LLMatcher | Intersection
