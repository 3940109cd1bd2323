"""Scores labels. Each is a choice that is led through its tokens, so all share the prompt's cells.

A label's probability is that of an answer which begins with it. Asking for the end of the turn as well would
punish a label for the full stop that a model likes to put after it. So only a label that begins another has one
more entry, under the end token: the probability that the answer does not go on into the longer one.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from callboard.protocols.errors import InvalidRequestError
from callboard.protocols.events import Delta, FinishReason, Logprob

from .logprobs import Logprobs, log_total
from .sampling import Sampler


def label_tokens(labels: list[str], tokenize: Callable[[str], list[int]]) -> list[list[int]]:
    token_lists: dict[tuple[int, ...], str] = {}
    for index, label in enumerate(labels):
        tokens = tuple(tokenize(label))
        if not label or not tokens:
            raise InvalidRequestError("must not be empty", path=f"labels[{index}]")
        if tokens in token_lists:
            raise InvalidRequestError(
                f"has {token_lists[tokens][:100]!r} and {label[:100]!r}, which are the same to the model",
                path="labels",
            )
        token_lists[tokens] = label
    return [list(tokens) for tokens in token_lists]


@dataclass(frozen=True, slots=True, kw_only=True)
class LabelFactory:
    request_id: str
    first_index: int
    prompt: list[int]
    max_tokens: int
    new_sampler: Callable[[list[int], int], Sampler]
    logprobs: Logprobs
    labels: list[str]
    token_lists: list[list[int]]
    lead: list[int]
    """What comes between the prompt and a label without being scored, such as an empty thought."""
    end_token: int
    scores_prompt: bool = False
    choice_bytes: int = 0
    prerequisites: None = None

    def new_writer(self, number: int) -> "LabelWriter":
        return LabelWriter(self, number)


class LabelWriter:
    check = None

    def __init__(self, factory: LabelFactory, number: int) -> None:
        self._factory = factory
        self._number = number
        self._sampler = factory.new_sampler(factory.prompt, number)
        self._lead = factory.lead
        self._tokens = factory.token_lists[number]
        length = len(self._tokens)
        longer = [other for other in factory.token_lists if len(other) > length]
        self._continuations = [other[length] for other in longer if other[:length] == self._tokens]
        self._entries: list[Logprob] = []
        self.finish_reason: FinishReason | None = None
        self.stop_string: str | None = None
        self.constraint_failed = False
        self.reasoning_tokens = 0

    def score(self, row: int) -> None:
        raise AssertionError("the prompt of labels is not scored")

    def sample(self, row: int) -> list[int]:
        if self._lead:
            lead, self._lead = self._lead, []
            return list(lead)
        logits, logprobs = self._sampler.logits(row), self._factory.logprobs
        if len(self._entries) < len(self._tokens):
            token = self._tokens[len(self._entries)]
            self._entries.append(logprobs.read(logits, token))
            self._sampler.accept(token)
        else:
            token, others = self._factory.end_token, logits.copy()
            others[self._continuations] = -math.inf
            self._entries.append(logprobs.entry(token, log_total(others) - log_total(logits)))
        if len(self._entries) == len(self._tokens) + bool(self._continuations):
            self.finish_reason = "stop"
        return [token]

    def deferral(self, slow_seconds: float) -> None:
        return None

    def pause(self) -> None:
        pass

    def end(self, reason: FinishReason) -> None:
        self.finish_reason = reason

    def drain(self) -> Delta | None:
        if self.finish_reason != "stop" or not self._entries:
            return None
        entries, self._entries = self._entries, []
        return Delta(
            id=self._factory.request_id,
            index=self._factory.first_index + self._number,
            text=self._factory.labels[self._number],
            tokens=[entry.token for entry in entries],
            logprobs=entries,
        )
