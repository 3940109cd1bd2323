"""Compiles constraints for constrained decoding with llguidance, and keeps the recent ones in an LRU cache.

A schema, a GBNF grammar, a regex, a list of choices and the tools' parameters all become llguidance grammars
(`grammars`). llguidance runs an Earley parser over a lazily built lexer, and gives a bit mask of the tokens that may
come next (`matching`). Where a schema demands what no grammar can, the grammar is relaxed (`relaxing`), and the
finished output is validated against the whole schema (`checking`).
"""

import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from hashlib import sha256
from weakref import WeakValueDictionary

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from callboard.protocols.errors import InvalidRequestError
from callboard.protocols.requests import Generation

from ..chat import ChatPrompt
from ..chat.formats import OutputLayout
from ..vocabulary import Vocabulary
from .exact_tokenizer import ExactTokenizer
from .grammars import KINDS, Grammar, grammar_for, is_constrained
from .intersection import Intersection, Matcher
from .lexer_memory import LexerMemory
from .matching import Compiled, Constraint, error_of
from .schemas import Subject

# Verbose errors would quote the output so far, which must stay out of logs.
# A row needs room for the end of an object, which completes an item for each of up to 2,000 keys.
_LIMITS = LLParserLimits(verbose_errors=False, step_max_items=400_000, max_items_in_row=2100)
_CACHE_BYTES = 96 * 2**20
# llguidance does not tell a matcher's size. These are a little more than ordinary grammars take.
_BYTES_EACH = 256 * 1024
_BYTES_PER_CHARACTER = 128


def _size(compiled: Compiled) -> float:
    return _BYTES_EACH + _BYTES_PER_CHARACTER * sum(map(len, compiled.grammar.sources)) + compiled.growth


def _warnings(matcher: LLMatcher) -> list[str]:
    # `oneOf` is read as `anyOf` on purpose, and checked at the end.
    return [warning for warning in matcher.get_grammar_warnings() if "oneOf" not in warning]


class _Cache:
    """Compiled grammars: the recent ones, and any that a choice still uses. Safe to use from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.kept: OrderedDict[bytes, Compiled] = OrderedDict()
        self._in_use = WeakValueDictionary[bytes, Compiled]()

    def find(self, key: bytes) -> Compiled | None:
        with self._lock:
            compiled = self._in_use.get(key)
            self.kept.pop(key, None)
            if compiled is None or compiled.is_oversized:
                return None
            return self._keep(key, compiled)

    def add(self, key: bytes, compiled: Compiled) -> Compiled:
        with self._lock:
            self._in_use[key] = compiled
            return self._keep(key, compiled)

    def _keep(self, key: bytes, compiled: Compiled) -> Compiled:
        """Marks an entry as the newest. Entries grow as they are used, so a hit may evict others too."""
        self.kept[key] = compiled
        size = sum(map(_size, self.kept.values()))
        while len(self.kept) > 1 and size > _CACHE_BYTES:
            size -= _size(self.kept.popitem(last=False)[1])
        return compiled


@dataclass(frozen=True, slots=True)
class ConstraintMaker:
    """Makes each choice's constraint. It holds nothing compiled: what has left the cache is compiled again."""

    cache: _Cache
    key: bytes
    compile: Callable[[], Compiled]
    end_tokens: frozenset[int]

    def __call__(self) -> Constraint:
        return Constraint(self.make(), self.compile, self.end_tokens)

    def find(self) -> Compiled | None:
        return self.cache.find(self.key)

    def make(self) -> Compiled:
        return self.find() or self.cache.add(self.key, self.compile())


class ConstraintCompiler:
    """Compiles constraints for one vocabulary. Safe to use from any thread."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._cache = _Cache()
        self._memory = LexerMemory()

    def compile(self, request: Generation, chat: ChatPrompt | None) -> ConstraintMaker | None:
        layout = chat.layout if chat else OutputLayout()
        if not is_constrained(request, layout):
            return None
        key = sha256(repr([layout, *(getattr(request, kind) for kind in KINDS)]).encode()).digest()
        compile_it = partial(self._compiled, request, layout)
        maker = ConstraintMaker(self._cache, key, compile_it, self._vocabulary.end_of_generation)
        maker.make()
        return maker

    def prepare(self) -> None:
        """Does the work of the first `compile` ahead of time. It holds the GIL for some tenths of a second."""
        _ = self._tokenizer

    @cached_property
    def exact_tokenizer(self) -> ExactTokenizer:
        return ExactTokenizer(self._vocabulary)

    def _compiled(self, request: Generation, layout: OutputLayout) -> Compiled:
        grammar = grammar_for(request, layout, self.exact_tokenizer.control)
        try:
            matcher = self._matcher(grammar)
        except InvalidRequestError:
            if not layout.tools:
                raise
            # Trying each tool by itself finds those at fault.
            grammar = grammar_for(request, layout, self.exact_tokenizer.control, self._matcher)
            matcher = self._matcher(grammar)
        return Compiled(matcher, grammar, self._memory)

    def _matcher(self, grammar: Grammar) -> Matcher:
        matchers = [self._matcher_of(source, grammar.subject) for source in grammar.sources]
        return matchers[0] if len(matchers) == 1 else Intersection(matchers)

    def _matcher_of(self, source: str, subject: Subject) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, source, log_level=0, limits=_LIMITS)
        if not matcher.is_error():
            # Some grammars prove empty or too complex only at their first step.
            trial = matcher.deep_copy()
            trial.consume_tokens(trial.compute_ff_tokens())
            trial.compute_bitmask()
            matcher = trial if trial.is_error() else matcher
        problem = error_of(matcher) if matcher.is_error() else "; ".join(_warnings(matcher))
        if problem:
            raise subject.refusal(problem)
        return matcher

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        ends = sorted(self._vocabulary.end_of_generation)
        if not ends:
            raise InvalidRequestError("Constraints need a model with an end token", "unsupported")
        # Each of these calls holds the GIL, so they are two short ones and not one long one.
        plain = LLTokenizer(TokenizerWrapper(self.exact_tokenizer), eos_token=ends, slices=[])
        return plain.with_slices(LLTokenizer.json_slices())
