"""A request's events, gathered into one result."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from msgspec import field

from .events import (
    Delta,
    Done,
    Failed,
    Finished,
    FinishReason,
    Logprob,
    Record,
    RequestEvent,
    ToolCall,
    Usage,
)


class Choice(Record, frozen=True, kw_only=True):
    """One whole answer. `parsed` is the typed object, if one was asked for and the answer is complete."""

    index: int
    finish_reason: FinishReason
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    usage: Usage = Usage()
    stop_string: str | None = None
    embedding: list[float] | None = None
    score: float | None = None
    parsed: Any = None


class Reply(Record, frozen=True, kw_only=True):
    """All of a request's choices, in order. The properties are those of the first."""

    choices: list[Choice]
    usage: Usage

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def finish_reason(self) -> FinishReason:
        return self.choices[0].finish_reason

    @property
    def reasoning(self) -> str:
        return self.choices[0].reasoning

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self.choices[0].tool_calls

    @property
    def parsed(self) -> Any:
        return self.choices[0].parsed


def join_tool_calls(pieces: Iterable[ToolCall]) -> list[ToolCall]:
    by_index: defaultdict[int, list[ToolCall]] = defaultdict(list)
    for piece in pieces:
        by_index[piece.index].append(piece)
    return [
        ToolCall(
            index=index,
            id="".join(part.id for part in parts),
            name="".join(part.name for part in parts),
            arguments="".join(part.arguments for part in parts),
        )
        for index, parts in by_index.items()
    ]


def join_deltas(deltas: Sequence[Delta]) -> Delta:
    """Merges deltas of one choice."""
    if len(deltas) == 1:
        return deltas[0]
    return Delta(
        id=deltas[0].id,
        index=deltas[0].index,
        text="".join(delta.text for delta in deltas),
        reasoning="".join(delta.reasoning for delta in deltas),
        tool_calls=join_tool_calls(chain.from_iterable(delta.tool_calls for delta in deltas)),
        tokens=[token for delta in deltas for token in delta.tokens],
        logprobs=[logprob for delta in deltas for logprob in delta.logprobs],
    )


class ReplyBuilder:
    """Takes one request's events in order."""

    def __init__(self) -> None:
        self._deltas: defaultdict[int, list[Delta]] = defaultdict(list)
        self._choices: dict[int, Choice] = {}
        self._usage = Usage()

    def add(self, event: RequestEvent) -> None:
        if isinstance(event, Delta):
            self._deltas[event.index].append(event)
        elif isinstance(event, Finished):
            self._finish(event)
        elif isinstance(event, Done | Failed):
            self._usage = event.usage

    def reply(self) -> Reply:
        """The choices that have finished so far."""
        return Reply(choices=[self._choices[index] for index in sorted(self._choices)], usage=self._usage)

    def _finish(self, end: Finished) -> None:
        whole = join_deltas(self._deltas.pop(end.index, [Delta(id=end.id, index=end.index)]))
        self._choices[end.index] = Choice(
            index=end.index,
            finish_reason=end.finish_reason,
            text=whole.text,
            reasoning=whole.reasoning,
            tool_calls=whole.tool_calls,
            tokens=whole.tokens,
            logprobs=whole.logprobs,
            usage=end.usage,
            stop_string=end.stop_string,
            embedding=end.embedding,
            score=end.score,
        )
