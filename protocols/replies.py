"""A request's events, gathered into one result."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, Generic, Protocol, cast

from msgspec import field, json
from msgspec.structs import replace
from typing_extensions import TypeVar

from .events import (
    Accepted,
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
from .sizes import logprob_bytes

Parsed = TypeVar("Parsed", default=Any)


class RunsTools(Protocol):
    async def run(self, calls: Sequence[ToolCall]) -> list[dict[str, Any]]: ...


class Choice(Record, Generic[Parsed], frozen=True, kw_only=True):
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
    constraint_failed: bool = False
    parsed: Parsed = cast("Any", None)

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to add to the conversation."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        extras = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {key: it for key, it in extras.items() if it}

    def to_dict(self) -> dict[str, Any]:
        """The fields, as plain JSON values. `parsed` is the JSON that the model wrote."""
        parsed = None if self.parsed is None else json.decode(self.text)
        return Record.to_dict(replace(self, parsed=parsed))


class Reply(Record, Generic[Parsed], frozen=True, kw_only=True, dict=True):
    """All of a request's choices, in order. The properties are those of the first."""

    choices: list[Choice[Parsed]]
    usage: Usage
    id: str = ""
    dropped_messages: int = 0

    @property
    def text(self) -> str:
        """The answer, without its reasoning and tool calls."""
        return self.choices[0].text

    @property
    def finish_reason(self) -> FinishReason:
        """Why the answer ended: "stop", "length", "tool_calls", "cancelled" or "timeout"."""
        return self.choices[0].finish_reason

    @property
    def reasoning(self) -> str:
        """What the model thought before it answered."""
        return self.choices[0].reasoning

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The calls that the model made. `call_tools` runs them."""
        return self.choices[0].tool_calls

    @property
    def parsed(self) -> Parsed:
        """The answer as the type in `response_format`. It is None unless the answer ended with "stop"."""
        return self.choices[0].parsed

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to add to the conversation."""
        return self.choices[0].message

    async def call_tools(self) -> list[dict[str, Any]]:
        """Runs the functions that the model called, in order, and returns a message with each result."""
        return await self._toolbox().run(self.tool_calls) if self.tool_calls else []

    def to_dict(self) -> dict[str, Any]:
        """The fields, as plain JSON values."""
        choices = [choice.to_dict() for choice in self.choices]
        return Record.to_dict(replace(self, choices=[])) | {"choices": choices}

    def _keep(self, toolbox: RunsTools) -> None:
        """Outside the fields, so that a reply can still be compared, encoded and pickled."""
        vars(self)["toolbox"] = toolbox

    def _toolbox(self) -> RunsTools:
        if "toolbox" not in vars(self):
            raise TypeError("only the reply that the call itself returned has its functions")
        return cast("RunsTools", vars(self)["toolbox"])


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


def split_delta(delta: Delta, most_bytes: int) -> list[Delta]:
    """The first part has all but the later logprobs. Together they join to `delta` again."""
    entries = delta.logprobs
    count = max(1, most_bytes // logprob_bytes(len(entries[-1].top))) if entries else 0
    if len(entries) <= count:
        return [delta]
    return [
        replace(
            delta if not start else Delta(id=delta.id, index=delta.index),
            logprobs=entries[start : start + count],
        )
        for start in range(0, len(entries), count)
    ]


class ReplyBuilder:
    """Takes one request's events in order."""

    def __init__(self) -> None:
        self._deltas: defaultdict[int, list[Delta]] = defaultdict(list)
        self._choices: dict[int, Choice] = {}
        self._usage = Usage()
        self._id = ""
        self._dropped_messages = 0
        self._choice_count = 0

    def add(self, event: RequestEvent) -> None:
        if isinstance(event, Accepted):
            self._id, self._dropped_messages = event.id, event.dropped_messages
            self._choice_count = event.choices
        elif isinstance(event, Delta):
            self._deltas[event.index].append(event)
        elif isinstance(event, Finished):
            self._dropped_messages = max(self._dropped_messages, event.dropped_messages)
            self._finish(event)
        elif isinstance(event, Done | Failed):
            self._usage = event.usage

    def time_out(self) -> None:
        """Ends the open choices with what they have, for when the engine does not."""
        for index in set(range(self._choice_count)) - self._choices.keys():
            self._finish(Finished(id=self._id, index=index, finish_reason="timeout"))

    def reply(self) -> Reply:
        """The choices that have finished so far."""
        choices = [self._choices[index] for index in sorted(self._choices)]
        return Reply(choices=choices, usage=self._usage, id=self._id, dropped_messages=self._dropped_messages)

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
            constraint_failed=end.constraint_failed,
        )
