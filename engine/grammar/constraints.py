"""Holds generation to a grammar, with llguidance."""

import re
import threading
from functools import cached_property

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from callboard.protocols.errors import CallboardError, InvalidRequestError
from callboard.protocols.requests import Generation

from ..chat import ChatPrompt
from ..chat.control import ControlTokens
from ..vocabulary import Vocabulary
from .grammars import Grammar, grammar_for

# Verbose errors would quote the output so far, which must stay out of logs.
_LIMITS = LLParserLimits(verbose_errors=False, step_max_items=400_000)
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


class Constraint:
    """Where one choice stands in its grammar. For one thread at a time."""

    def __init__(self, matcher: LLMatcher, end_tokens: frozenset[int]) -> None:
        self._matcher = matcher
        self._end_tokens = end_tokens

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._end_tokens)

    @property
    def finished(self) -> bool:
        """Whether nothing but the end of generation can follow."""
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def mask(self, logits: NDArray[np.float32]) -> None:
        """Sets the logit of every forbidden token to minus infinity."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        np.minimum(logits, _CEILINGS.take(bits, axis=0).ravel()[: len(logits)], out=logits)

    def accept(self, token: int) -> None:
        if self.finished and token in self._end_tokens:
            return
        if not self._matcher.consume_token(token):
            self._check()

    def forced(self) -> list[int]:
        """The next tokens that the grammar leaves no choice about. Each is still to be accepted."""
        return self._matcher.compute_ff_tokens()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise CallboardError(f"The constraint could not be followed: {_reason(self._matcher)}")


class _Tokens:
    """A vocabulary as llguidance takes it. It calls this to spell the text that a grammar forces."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.tokens = list(vocabulary.pieces)
        self.eos_token_id = min(vocabulary.end_of_generation, default=0)
        self.special_token_ids = sorted(vocabulary.control | vocabulary.end_of_generation)
        self._special = frozenset(self.special_token_ids)
        # SentencePiece puts a space before a text. After a line break it does not.
        self._lead = "\n" if vocabulary.adds_space else ""
        self._lead_length = len(vocabulary.tokenize(self._lead)) if self._lead else 0

    def __call__(self, data: bytes) -> list[int]:
        """Never raises, and always spells `data` exactly: anything else makes the library print a panic."""
        try:
            tokens = self._vocabulary.tokenize(self._lead + data.decode())[self._lead_length :]
        except Exception:
            return self._longest_first(data)
        exact = b"".join(self.tokens[token] for token in tokens) == data
        return tokens if exact and self._special.isdisjoint(tokens) else self._longest_first(data)

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        return {piece: token for token, piece in enumerate(self.tokens) if token not in self._special}

    def _longest_first(self, data: bytes) -> list[int]:
        tokens, start = [], 0
        while start < len(data):
            ends = range(min(len(data), start + 32), start, -1)
            end = next((end for end in ends if data[start:end] in self._ids), None)
            if end is None:
                break
            tokens.append(self._ids[data[start:end]])
            start = end
        return tokens


class ConstraintCompiler:
    """Safe to use from any thread."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._lock = threading.Lock()
        self._tokenizer: LLTokenizer | None = None

    def compile(self, request: Generation, chat: ChatPrompt | None) -> Constraint | None:
        """The request's constraint, if it has one."""
        grammar = grammar_for(request, chat.layout if chat else None, lambda: self._control)
        if grammar is None:
            return None
        if request.ignore_eos:
            raise InvalidRequestError(
                f"ignore_eos cannot be combined with {grammar.subject}, which ends the output"
            )
        return Constraint(self._matcher(grammar), self._vocabulary.end_of_generation)

    def prepare(self) -> None:
        """Does the work of the first `compile` ahead of time. It holds the GIL for some tenths of a second."""
        self._shared_tokenizer()

    def spell(self, text: str) -> list[int]:
        """The tokens of exactly this text, with no space before it."""
        return self._tokens(text.encode())

    def spell_markers(self, text: str) -> list[int]:
        """Like `spell`, for a template's text, in which the names of control tokens count."""
        tokens = []
        for index, part in enumerate(self._control.split(text)):
            tokens += [self._control.ids[part]] if index % 2 else self.spell(part)
        return tokens

    @cached_property
    def _tokens(self) -> _Tokens:
        return _Tokens(self._vocabulary)

    @cached_property
    def _control(self) -> ControlTokens:
        return ControlTokens(self._vocabulary)

    def _matcher(self, grammar: Grammar) -> LLMatcher:
        matcher = LLMatcher(self._shared_tokenizer(), grammar.source, log_level=0, limits=_LIMITS)
        if not matcher.is_error():
            # Some grammars prove empty or too complex only at their first step.
            trial = matcher.deep_copy()
            trial.consume_tokens(trial.compute_ff_tokens())
            trial.compute_bitmask()
            matcher = trial if trial.is_error() else matcher
        problem = _reason(matcher) if matcher.is_error() else "; ".join(matcher.get_grammar_warnings())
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
                plain = LLTokenizer(TokenizerWrapper(self._tokens), eos_token=ends, slices=[])
                self._tokenizer = plain.with_slices(LLTokenizer.json_slices())
            return self._tokenizer
