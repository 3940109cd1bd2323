"""Holds generation to a grammar, with llguidance."""

import re
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from functools import cached_property, partial
from hashlib import sha256

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from callboard.protocols.errors import CallboardError, InvalidRequestError
from callboard.protocols.requests import Generation

from ..chat import ChatPrompt
from ..chat.formats import Layout
from ..tasks import Work
from ..vocabulary import Vocabulary
from .grammars import KINDS, Grammar, grammar_for, is_constrained
from .spelling import Speller

# Verbose errors would quote the output so far, which must stay out of logs.
_LIMITS = LLParserLimits(verbose_errors=False, step_max_items=400_000)
_CACHE_BYTES = 96 * 2**20
# llguidance does not tell a matcher's size. These are a little more than ordinary grammars take.
_BYTES_EACH = 256 * 1024
_BYTES_PER_CHARACTER = 128
# A choice's copy shares the grammar, and grows by the states that its text leads to.
CHOICE_CONSTRAINT_BYTES = 512 * 1024
_LOCATION = re.compile(r"^(at )?\d+\(\d+\): |^ *\d+ \|.*", re.MULTILINE)
# For each byte of a bit mask, the ceilings of its eight logits.
_CEILINGS = np.where(
    np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little"), np.inf, -np.inf
).astype(np.float32)


def _reason(matcher: LLMatcher) -> str:
    """The matcher's error, without the places in a grammar that the caller never wrote."""
    error = matcher.get_error().partition("<backtrace>")[0].replace("<non-verbose/>", "")
    if error.startswith("NoExtension"):
        return "no text can satisfy it"
    if re.match(r"panic|lexer |[pP]arser [eE]rror", error):
        return f"it is too complex ({error.partition(';')[0].strip()[:200]})"
    lines = _LOCATION.sub("", error).splitlines()
    return " ".join([line.strip()[:200] for line in lines if line.strip(" ^|")][:6])


def _warnings(matcher: LLMatcher) -> list[str]:
    # `oneOf` is read as `anyOf` on purpose, and checked at the end.
    return [warning for warning in matcher.get_grammar_warnings() if "oneOf" not in warning]


class Constraint:
    """Where one choice stands in its grammar. For one thread at a time."""

    def __init__(self, matcher: LLMatcher, grammar: Grammar, end_tokens: frozenset[int]) -> None:
        self._matcher = matcher
        self.grammar = grammar
        self._end_tokens = end_tokens
        self.size = _BYTES_EACH + _BYTES_PER_CHARACTER * len(grammar.source)
        self.mask_seconds = 0.0
        """The most that a recent mask took."""
        self._bits: bytes | None = None

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self.grammar, self._end_tokens)

    @property
    def finished(self) -> bool:
        """Whether nothing but the end of generation can follow."""
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def compute_mask(self) -> bytes:
        """It may be called ahead of `mask`. In an ambiguous grammar, its time grows with the text."""
        if self._bits is None:
            started = time.thread_time()
            self._bits = self._matcher.compute_bitmask()
            self.mask_seconds = max(time.thread_time() - started, self.mask_seconds * 3 / 4)
        return self._bits

    def mask(self, logits: NDArray[np.float32]) -> None:
        """Sets the logit of every forbidden token to minus infinity."""
        bits = np.frombuffer(self.compute_mask(), np.uint8)
        self._check()
        np.minimum(logits, _CEILINGS.take(bits, axis=0).ravel()[: len(logits)], out=logits)

    def accept(self, token: int) -> None:
        self._bits = None
        if self.finished and token in self._end_tokens:
            return
        if not self._matcher.consume_token(token):
            self._check()

    def allows(self, tokens: list[int]) -> bool:
        return self._matcher.validate_tokens(tokens) == len(tokens)

    def forced(self) -> list[int]:
        """The next tokens that the grammar leaves no choice about. Each is still to be accepted."""
        return self._matcher.compute_ff_tokens()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise CallboardError(f"The constraint could not be followed: {_reason(self._matcher)}")


class ConstraintMaker:
    """Makes each choice's constraint. It holds nothing compiled: what has left the cache is compiled again."""

    def __init__(self, start: Callable[[], Constraint], is_kept: Callable[[], bool]) -> None:
        self._start = start
        self._is_kept = is_kept

    def __call__(self) -> Constraint:
        return self._start().copy()

    def chore(self) -> Work | None:
        return None if self._is_kept() else self._start


class ConstraintCompiler:
    """Safe to use from any thread."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._lock = threading.Lock()
        self._tokenizer: LLTokenizer | None = None
        self._kept_lock = threading.Lock()
        self._kept: OrderedDict[bytes, Constraint] = OrderedDict()

    def compile(self, request: Generation, chat: ChatPrompt | None) -> ConstraintMaker | None:
        layout = chat.layout if chat else Layout()
        if not is_constrained(request, layout):
            return None
        key = sha256(repr([layout, *(getattr(request, kind) for kind in KINDS)]).encode()).digest()
        start = partial(self._start, key, request, layout)
        start()
        return ConstraintMaker(start, lambda: key in self._kept)

    def prepare(self) -> None:
        """Does the work of the first `compile` ahead of time. It holds the GIL for some tenths of a second."""
        self._shared_tokenizer()

    @cached_property
    def speller(self) -> Speller:
        return Speller(self._vocabulary)

    def _start(self, key: bytes, request: Generation, layout: Layout) -> Constraint:
        with self._kept_lock:
            if key in self._kept:
                self._kept.move_to_end(key)
                return self._kept[key]
        start = self._compiled(request, layout)
        with self._kept_lock:
            self._kept[key] = start
            while len(self._kept) > 1 and sum(each.size for each in self._kept.values()) > _CACHE_BYTES:
                self._kept.popitem(last=False)
        return start

    def _compiled(self, request: Generation, layout: Layout) -> Constraint:
        grammar = grammar_for(request, layout, self.speller.control)
        try:
            matcher = self._matcher(grammar)
        except InvalidRequestError:
            if not layout.tools:
                raise
            # Trying each tool by itself finds those at fault.
            grammar = grammar_for(request, layout, self.speller.control, self._matcher)
            matcher = self._matcher(grammar)
        return Constraint(matcher, grammar, self._vocabulary.end_of_generation)

    def _matcher(self, grammar: Grammar) -> LLMatcher:
        matcher = LLMatcher(self._shared_tokenizer(), grammar.source, log_level=0, limits=_LIMITS)
        if not matcher.is_error():
            # Some grammars prove empty or too complex only at their first step.
            trial = matcher.deep_copy()
            trial.consume_tokens(trial.compute_ff_tokens())
            trial.compute_bitmask()
            matcher = trial if trial.is_error() else matcher
        problem = _reason(matcher) if matcher.is_error() else "; ".join(_warnings(matcher))
        if problem:
            raise InvalidRequestError(f"Cannot enforce {grammar.subject}: {problem}")
        return matcher

    def _shared_tokenizer(self) -> LLTokenizer:
        with self._lock:
            if self._tokenizer is None:
                ends = sorted(self._vocabulary.end_of_generation)
                if not ends:
                    raise InvalidRequestError("Constraints need a model with an end token", "unsupported")
                # Each of these calls holds the GIL, so they are two short ones and not one long one.
                plain = LLTokenizer(TokenizerWrapper(self.speller), eos_token=ends, slices=[])
                self._tokenizer = plain.with_slices(LLTokenizer.json_slices())
            return self._tokenizer
