"""An answer as a run of parts, one open at a time, which is how Anthropic's messages and OpenAI's responses stream."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Literal

import msgspec

from ..events import Delta, Logprob, ToolCall
from ..replies import Choice, join_tool_calls
from ..requests import JsonObject
from .encoding import Pieces, named_event
from .fields import Body
from .translation import Context, StreamTranslation

PartKind = Literal["reasoning", "text", "call"]
Events = Iterator[JsonObject]


@dataclass(slots=True)
class Part:
    kind: PartKind
    position: int
    call: ToolCall
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def arguments(self) -> JsonObject | None:
        """A call's arguments. None if they are unfinished or no object, in which case the call must not be run."""
        try:
            return msgspec.json.decode(self.text, type=JsonObject)
        except (msgspec.DecodeError, RecursionError):
            return None

    @property
    def is_broken_call(self) -> bool:
        return self.kind == "call" and self.arguments is None


_NO_CALL = ToolCall(index=-1)


def _pieces(change: Delta | Choice) -> Iterator[tuple[PartKind, ToolCall, str]]:
    """A merged delta has lost its order, but the rest of an open call can only have come first."""
    calls = join_tool_calls(change.tool_calls) if change.tool_calls else []
    yield from (("call", call, call.arguments) for call in calls if not call.id)
    if change.reasoning:
        yield "reasoning", _NO_CALL, change.reasoning
    if change.text:
        yield "text", _NO_CALL, change.text
    yield from (("call", call, call.arguments) for call in calls if call.id)


class PartsTranslation(StreamTranslation):
    def __init__(self, body: Body, context: Context) -> None:
        super().__init__(body, context)
        self.parts: list[Part] = []
        self._started = False
        self._unshown: list[Logprob] = []

    @abstractmethod
    def opening(self) -> Events:
        """The events that come before any other."""

    @abstractmethod
    def open_part(self, part: Part) -> Events: ...

    @abstractmethod
    def extend_part(self, part: Part, text: str, logprobs: list[Logprob]) -> Events: ...

    @abstractmethod
    def close_part(self, part: Part) -> Events: ...

    def encoded(self, event: JsonObject) -> Pieces:
        return named_event(event)

    def emit(self, events: Events) -> Pieces:
        """The stream opens with the first thing to show, so that until then a failure can be a status."""
        if self._started:
            return chain.from_iterable(map(self.encoded, events))
        if not (waiting := list(events)):
            return ()
        self._started = True
        return chain.from_iterable(map(self.encoded, [*self.opening(), *waiting]))

    def on_delta(self, delta: Delta) -> Pieces:
        return self.emit(self._add(delta))

    def add_whole(self, choice: Choice) -> None:
        for _ in self._add(choice):
            pass

    def close_last_part(self) -> Events:
        if self.parts:
            yield from self.close_part(self.parts[-1])

    def _add(self, change: Delta | Choice) -> Events:
        # The logprobs of a split character, or of text held back, wait for their text.
        self._unshown += change.logprobs
        for kind, call, text in _pieces(change):
            if not self.parts or (self.parts[-1].kind, self.parts[-1].call.index) != (kind, call.index):
                yield from self.close_last_part()
                self.parts.append(Part(kind, len(self.parts), call))
                yield from self.open_part(self.parts[-1])
            part, logprobs = self.parts[-1], self._unshown if kind == "text" else []
            part.pieces.append(text)
            part.logprobs += logprobs
            if text and self.streaming:
                yield from self.extend_part(part, text, logprobs)
            if kind == "text" or not change.text:
                self._unshown = []
