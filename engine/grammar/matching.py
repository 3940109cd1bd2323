"""Where one choice stands in its grammar, with llguidance's matcher.

All copies of a matcher share one lexer. The lexer grows with every text that any copy reads, an error in the lexer
fails every copy, and a copy waits for another's mask without giving up the GIL. So a choice keeps its tokens, and
can move to a matcher of its own by replaying them.
"""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from operator import methodcaller
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from callboard.protocols.errors import CallboardError

from ..tasks import Work
from .grammars import Grammar
from .intersection import Matcher
from .lexer_memory import MOST_BYTES, LexerMemory, touched_bytes

T = TypeVar("T")

# The quickest growth of a lexer that was measured is this much for a second of work.
_BYTES_PER_SECOND = 150 * 2**20
# Past this, new choices get a new lexer.
_MOST_GROWTH = 48 * 2**20
# While it is paused, a choice lets go of a lexer that may have grown by more.
PAUSED_CONSTRAINT_BYTES = 512 * 1024
_LOCATION = re.compile(r"^(at )?\d+\(\d+\): |^ *\d+ \|.*", re.MULTILINE)
# For each byte of a bit mask, the ceilings of its eight logits.
_CEILINGS = np.where(
    np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little"), np.inf, -np.inf
).astype(np.float32)


def error_of(matcher: Matcher) -> str:
    """Without the places in a grammar that the caller never wrote."""
    error = matcher.get_error().partition("<backtrace>")[0].replace("<non-verbose/>", "")
    if error.startswith("NoExtension"):
        return "no text can satisfy it"
    if re.match(r"panic|lexer |[pP]arser [eE]rror", error):
        return f"it is too complex ({error.partition(';')[0].strip()[:200]})"
    lines = _LOCATION.sub("", error).splitlines()
    return " ".join([line.strip()[:200] for line in lines if line.strip(" ^|")][:6])


@dataclass(eq=False)
class Compiled:
    """A matcher at its grammar's start."""

    matcher: Matcher
    grammar: Grammar
    memory: LexerMemory
    growth: float = 0.0
    """The most bytes that the matcher's copies may have added to the lexer."""
    touched: int = 0
    """The bytes that the copies are known to have added."""

    @property
    def is_oversized(self) -> bool:
        return self.growth >= _MOST_GROWTH

    def run(self, action: Callable[[Matcher], T], matcher: Matcher) -> tuple[T, float]:
        """Runs `action` on a copy of the matcher, and counts the growth. Returns the result and the seconds taken."""
        started, touched = time.thread_time(), touched_bytes()
        result = action(matcher)
        seconds = time.thread_time() - started
        self.growth += seconds * _BYTES_PER_SECOND
        self.touched += touched_bytes() - touched
        if matcher.is_error():
            problem = error_of(matcher)
        elif not self.memory.allows(self, self.touched):
            problem = f"it is too complex (the running constraints may take {MOST_BYTES} bytes together)"
        else:
            return result, seconds
        self.growth = max(self.growth, _MOST_GROWTH)
        raise CallboardError(f"The constraint could not be followed: {problem}")


class Constraint:
    """One choice's position in its grammar. For one thread at a time."""

    def __init__(
        self, shared: Compiled, compile_again: Callable[[], Compiled], end_tokens: frozenset[int]
    ) -> None:
        self.grammar = shared.grammar
        self.mask_seconds = 0.0
        """The most that a recent mask took."""
        self._compile_again = compile_again
        self._end_tokens = end_tokens
        self._tokens: list[int] = []
        self._bits: bytes | None = None
        self._position: tuple[Compiled, Matcher] | None = shared, shared.matcher.deep_copy()
        self._shares = True

    @property
    def finished(self) -> bool:
        """Whether nothing but the end of generation can follow."""
        matcher = self._current()[1]
        return matcher.is_stopped() and not matcher.is_error()

    def deferral(self, slow_seconds: float) -> Work | None:
        """The next mask, if it is slow or needs a matcher first."""
        is_slow = self.mask_seconds > slow_seconds or self._position is None
        return self._compute_mask_alone if is_slow and self._bits is None else None

    def pause(self) -> None:
        if self._position and self._position[0].growth > PAUSED_CONSTRAINT_BYTES:
            self._leave_matcher()

    def compute_mask(self) -> bytes:
        """Computes and keeps the bits for `mask`. In an ambiguous grammar, the time for that grows with the text."""
        if self._bits is None:
            self._bits, seconds = self._timed(lambda matcher: matcher.compute_bitmask())
            self.mask_seconds = max(seconds, self.mask_seconds * 3 / 4)
        return self._bits

    def mask(self, logits: NDArray[np.float32]) -> None:
        """Sets the logit of every forbidden token to minus infinity."""
        bits = np.frombuffer(self.compute_mask(), np.uint8)
        np.minimum(logits, _CEILINGS.take(bits, axis=0).ravel()[: len(logits)], out=logits)

    def accept(self, token: int) -> None:
        self._bits = None
        if not (token in self._end_tokens and self.finished):
            self._timed(methodcaller("consume_token", token))
            self._tokens.append(token)

    def allows(self, tokens: list[int]) -> bool:
        return self._timed(lambda matcher: matcher.validate_tokens(tokens))[0] == len(tokens)

    def forced(self) -> list[int]:
        """The next tokens that the grammar leaves no choice about. Each is still to be accepted."""
        return self._timed(lambda matcher: matcher.compute_ff_tokens())[0]

    def _compute_mask_alone(self) -> None:
        if self._shares:
            self._leave_matcher()
        self.compute_mask()

    def _timed(self, action: Callable[[Matcher], T]) -> tuple[T, float]:
        """Runs `action`, and once more on a matcher of its own if the shared one fails."""
        compiled, matcher = self._current()
        try:
            return compiled.run(action, matcher)
        except CallboardError:
            if not self._shares:
                raise
        # Other texts may have filled the lexer.
        del compiled, matcher
        self._leave_matcher()
        return self._timed(action)

    def _leave_matcher(self) -> None:
        self._position, self._bits, self._shares = None, None, False

    def _current(self) -> tuple[Compiled, Matcher]:
        if self._position is None:
            own = self._compile_again()
            # One by one, since each call holds the GIL.
            for token in self._tokens:
                own.run(methodcaller("consume_token", token), own.matcher)
            self._position = own, own.matcher
        return self._position
