"""One choice's way from logits to deltas: constrain, sample, detokenise, parse and stop.

Each step masks the logits and samples one token. Tokens that the grammar then forces are appended without a
prediction, which is jump-forward decoding. The tokens' bytes pass through an incremental UTF-8 decoder, the output
parser and the stop matcher, each of which holds back what later text may change. `drain` takes what is ready.
"""

import math
from codecs import getincrementaldecoder
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from callboard.protocols.errors import CallboardError
from callboard.protocols.events import Delta, FinishReason, Logprob, ToolCall
from callboard.protocols.replies import join_tool_calls

from ..chat import OutputParser, Parsed
from ..grammar.constraints import ConstraintMaker
from ..grammar.matching import PAUSED_CONSTRAINT_BYTES
from ..tasks import Callbacks, Prerequisites, Work
from ..vocabulary import Vocabulary
from .callbacks import Processor, StopCondition
from .final_check import FinalCheck
from .logprobs import Logprobs
from .sampling import Logits, Sampler
from .stops import StopMatcher

# Keeps a step short for the other streams. The rest of a longer run follows in later steps.
MAX_FORCED_TOKENS = 32

_Utf8Decoder = getincrementaldecoder("utf-8")


class ReasoningBudget(NamedTuple):
    tokens: int
    closing: list[int]
    """What is written for the model to end its thought."""


@dataclass(frozen=True, slots=True, kw_only=True)
class WriterFactory:
    """What the choices of one prompt have in common."""

    vocabulary: Vocabulary
    request_id: str
    first_index: int
    prompt: list[int]
    """The prompt's tokens, without the keys of images."""
    max_tokens: int
    new_sampler: Callable[[list[int], int], Sampler]
    stop: list[str]
    hidden_tokens: frozenset[int]
    shown_tokens: frozenset[int] = frozenset()
    """The exceptions to `hidden_tokens`, which all requests share."""
    stop_tokens: frozenset[int] = frozenset()
    min_tokens: int = 0
    budget: ReasoningBudget | None = None
    logprobs: Logprobs | None = None
    echo: str | None = None
    new_constraint: ConstraintMaker | None = None
    new_parser: Callable[[], OutputParser] | None = None
    callbacks: Callbacks = field(default_factory=Callbacks)
    prompt_scores: list[Logprob] = field(default_factory=list)
    """Filled in by whichever choice is furthest through the prompt."""

    @property
    def scores_prompt(self) -> bool:
        return self.echo is not None and self.logprobs is not None

    @property
    def choice_bytes(self) -> int:
        """The memory that one choice takes: its list of tokens, its penalties' window and its constraint."""
        return 16 * len(self.prompt) + (PAUSED_CONSTRAINT_BYTES if self.new_constraint else 0)

    @property
    def prerequisites(self) -> Prerequisites | None:
        return self.new_constraint

    def new_writer(self, number: int) -> "ChoiceWriter":
        return ChoiceWriter(self, number)


class ChoiceWriter:
    def __init__(self, factory: WriterFactory, number: int) -> None:
        self._factory = factory
        self._index = factory.first_index + number
        self._sampler = factory.new_sampler(factory.prompt, number)
        self._constraint = factory.new_constraint() if factory.new_constraint else None
        self._parser = factory.new_parser() if factory.new_parser else None
        self._stops = StopMatcher(factory.stop) if factory.stop else None
        self._decoder = _Utf8Decoder("replace")
        self._written = 0
        self._closing: list[int] = []
        self._cut_short = False
        # All of the output, if it is to be checked at its end.
        self._output: list[Parsed] | None = (
            [] if self._constraint and self._constraint.grammar.checks else None
        )
        self._check: FinalCheck | None = None
        self._text = factory.echo or ""
        self._reasoning = ""
        self._tool_calls: list[ToolCall] = []
        self._tokens: list[int] = []
        self._logprobs: list[Logprob] = []
        if factory.echo is not None and factory.logprobs:
            self._logprobs.append(factory.logprobs.entry(factory.prompt[0], None))
        process, stop_when = factory.callbacks.logits_processor, factory.callbacks.stop_when
        self._processor = None if process is None else Processor(process, factory.prompt)
        self._stop_condition = None if stop_when is None else StopCondition(stop_when)
        self.finish_reason: FinishReason | None = None
        self.stop_string: str | None = None
        self.constraint_failed = False
        self.reasoning_tokens = 0

    @property
    def check(self) -> Work | None:
        return self._check.run if self._check else None

    def score(self, row: int) -> None:
        factory, position = self._factory, len(self._logprobs)
        assert factory.logprobs
        if position > len(factory.prompt_scores):
            factory.prompt_scores.append(
                factory.logprobs.read(self._sampler.logits(row), factory.prompt[position])
            )
        self._logprobs.append(factory.prompt_scores[position - 1])

    def sample(self, row: int) -> list[int]:
        factory = self._factory
        raw = self._sampler.logits(row).copy() if factory.logprobs else None
        if self._closing or self._close_thought():
            token = self._closing.pop(0)
        else:
            if self._processor or self._constraint or self._written < factory.min_tokens:
                self._restrict(self._sampler.logits(row))
            token = self._sampler.pick(row)
            self._count_reasoning()
        if factory.logprobs and raw is not None:
            self._logprobs.append(factory.logprobs.read(raw, token))
        self._write(token)
        # A forced token is never predicted, so it would have no logprob.
        if (self._closing or self._constraint) and not factory.logprobs and not self._is_complete:
            return [token, *self._force()]
        return [token]

    def deferral(self, slow_seconds: float) -> Work | None:
        return self._constraint.deferral(slow_seconds) if self._constraint else None

    def pause(self) -> None:
        if self._constraint:
            self._constraint.pause()

    def end(self, reason: FinishReason) -> None:
        if not self._check:
            self._complete(reason)
        if self._check and reason == "stop":
            self._stop(self._check.has_passed())
        elif self._check:
            self.finish_reason = reason

    def drain(self) -> Delta | None:
        # An echo is kept back until all of the prompt has been scored.
        if not (self._tokens or (self.finish_reason and (self._text or self._reasoning or self._tool_calls))):
            return None
        delta = Delta(
            id=self._factory.request_id,
            index=self._index,
            text=self._text,
            reasoning=self._reasoning,
            tool_calls=join_tool_calls(self._tool_calls) if self._tool_calls else [],
            tokens=self._tokens,
            logprobs=self._logprobs,
        )
        self._text = self._reasoning = ""
        self._tool_calls, self._tokens, self._logprobs = [], [], []
        return delta

    @property
    def _is_complete(self) -> bool:
        return bool(self.finish_reason or self._check)

    def _restrict(self, logits: Logits) -> None:
        factory = self._factory
        if self._processor:
            self._processor.apply(logits)
        if self._constraint:
            self._constraint.mask(logits)
        if self._written < factory.min_tokens:
            ends = [*factory.vocabulary.end_of_generation, *factory.stop_tokens]
            before, logits[ends] = logits[ends], -math.inf
            if logits.max() == -math.inf:
                logits[ends] = before
        if self._processor and logits.max() == -math.inf:
            raise CallboardError("left no token that may be written", path="logits_processor")

    def _count_reasoning(self) -> None:
        if self._parser and self._parser.thinking:
            self.reasoning_tokens += 1

    def _close_thought(self) -> bool:
        """Begins to close the thought, if the budget is spent and no character is half written."""
        budget = self._factory.budget
        if not (budget and self.reasoning_tokens >= budget.tokens and self._parser and self._parser.thinking):
            return False
        if self._decoder.getstate()[0] or (self._constraint and not self._constraint.allows(budget.closing)):
            return False
        self._closing = list(budget.closing)
        self._sampler.interrupt(budget.closing)
        return bool(self._closing)

    def _force(self) -> list[int]:
        closing, self._closing = self._closing, []
        written = []
        for token in closing or (self._constraint.forced()[:MAX_FORCED_TOKENS] if self._constraint else []):
            if not closing:
                self._sampler.accept(token)
                self._count_reasoning()
            self._write(token)
            written.append(token)
            if self._is_complete:
                break
        return written

    def _write(self, token: int) -> None:
        factory = self._factory
        self._tokens.append(token)
        self._written += 1
        if self._processor:
            self._processor.accept(token)
        ends = token in factory.vocabulary.end_of_generation
        self._cut_short = token in factory.stop_tokens and not ends
        if not self._cut_short and (token not in factory.hidden_tokens or token in factory.shown_tokens):
            self._take_text(self._decoder.decode(factory.vocabulary.pieces[token]))
        if ends or self._cut_short or self.stop_string is not None:
            self._complete("stop")
            return
        if self._constraint:
            self._constraint.accept(token)
        if self._constraint and self._constraint.finished:
            self._complete("stop")
        elif self._stop_condition and self._written >= factory.min_tokens and self._stop_condition.is_met():
            self._cut_short = True
            self._complete("stop")
        elif self._written >= factory.max_tokens:
            self._complete("length")

    def _take_text(self, text: str) -> None:
        if text and self.stop_string is None:
            self._take(self._parser.feed(text) if self._parser else Parsed(text))

    def _take(self, parsed: Parsed) -> None:
        """Stop strings see only the answer's text."""
        if self._stops and self._written > self._factory.min_tokens:
            text, self.stop_string = self._stops.feed(parsed.text)
            text += self._stops.release() if parsed.tool_calls else ""
            parsed = Parsed(text, parsed.reasoning, parsed.tool_calls)
        self._add(parsed)

    def _add(self, parsed: Parsed) -> None:
        self._text += parsed.text
        self._reasoning += parsed.reasoning
        self._tool_calls += parsed.tool_calls
        if self._stop_condition:
            self._stop_condition.add(parsed.text)
        if self._output is not None:
            self._output.append(parsed)

    def _complete(self, reason: FinishReason) -> None:
        """Releases held-back text. An answer that has to be checked is left for `end` to finish."""
        self._take_text(self._decoder.decode(b"", final=True))
        if self._parser and self.stop_string is None:
            self._take(self._parser.finish(cut_off=reason != "stop" or self._cut_short))
        if self._stops:
            self._add(Parsed(self._stops.release()))
        if reason == "length" and self.stop_string is not None:
            reason = "stop"
        grammar = self._constraint.grammar if self._constraint else None
        if reason != "stop":
            self.finish_reason = reason
        elif grammar and not grammar.free_text and (self._cut_short or self.stop_string is not None):
            self._stop(meets_constraint=False)
        elif grammar and self._output is not None:
            text = "".join([part.text for part in self._output])
            calls = join_tool_calls(call for part in self._output for call in part.tool_calls)
            self._check = FinalCheck(partial(grammar.checks.passed_by, text, calls))
        else:
            self._stop(meets_constraint=True)

    def _stop(self, meets_constraint: bool) -> None:
        if not meets_constraint:
            # "stop" promises output that meets the constraint.
            self.finish_reason, self.constraint_failed = "length", True
        else:
            self.finish_reason = "tool_calls" if self._parser and self._parser.called_tools else "stop"
