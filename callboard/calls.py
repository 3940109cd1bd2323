"""The calls that `Engine` and `Client` share. Each is one protocol request."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any, Unpack, overload

from msgspec import Struct

from callboard.protocols.errors import error_from
from callboard.protocols.events import Failed, Tokenized
from callboard.protocols.replies import Reply
from callboard.protocols.requests import Chat, Complete, Detokenize, Embed, Infill, Request, Rerank, Tokenize

from . import typed_output
from .options import (
    ChatOptions,
    CompletionOptions,
    InfillOptions,
    SchedulingOptions,
    StreamOptions,
    TemplateOptions,
)
from .streams import Exchange, Stream

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int] | Sequence[str] | Sequence[Sequence[int]]


class Ranked(Struct, frozen=True):
    """A document's place in the list that was given, and its score. Higher is more relevant."""

    index: int
    score: float
    document: str


class Calls(ABC):
    """Cancelling the calling task cancels the request. A misspelt option is a `TypeError`."""

    @abstractmethod
    async def _send(self, request: Request) -> Exchange: ...

    async def chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> Reply:
        """Answers a conversation."""
        return await _whole(self._stream(Chat, options, messages=messages))

    async def complete(self, prompt: Prompt, **options: Unpack[CompletionOptions]) -> Reply:
        """Continues text or token ids. With several prompts, choice `i * n + j` answers prompt `i`."""
        return await _whole(self._stream(Complete, options, prompt=prompt))

    async def infill(self, prefix: str, suffix: str, **options: Unpack[InfillOptions]) -> Reply:
        """Writes what goes between `prefix` and `suffix`."""
        return await _whole(self._stream(Infill, options, prefix=prefix, suffix=suffix))

    def stream(
        self,
        *,
        messages: Messages | None = None,
        prompt: Prompt | None = None,
        suffix: str | None = None,
        **options: Unpack[StreamOptions],
    ) -> Stream:
        """Streams a chat, a completion, or with `prompt` and `suffix` an infill."""
        if (messages is None) == (prompt is None) or (messages is not None and suffix is not None):
            raise TypeError("give either `messages`, or `prompt` with or without `suffix`")
        if messages is not None:
            return self._stream(Chat, options, messages=messages)
        if suffix is not None:
            return self._stream(Infill, options, prefix=prompt, suffix=suffix)
        return self._stream(Complete, options, prompt=prompt)

    @overload
    async def embed(  # type: ignore[overload-overlap]
        self,
        inputs: str,
        *,
        normalize: bool = True,
        truncate: bool = False,
        **options: Unpack[SchedulingOptions],
    ) -> list[float]: ...

    @overload
    async def embed(
        self,
        inputs: Sequence[str | Sequence[int]],
        *,
        normalize: bool = True,
        truncate: bool = False,
        **options: Unpack[SchedulingOptions],
    ) -> list[list[float]]: ...

    async def embed(
        self,
        inputs: str | Sequence[str | Sequence[int]],
        *,
        normalize: bool = True,
        truncate: bool = False,
        **options: Unpack[SchedulingOptions],
    ) -> list[float] | list[list[float]]:
        """One vector for a string, or a list of them for a list of inputs."""
        many = [inputs] if isinstance(inputs, str) else list(inputs)
        if not many:
            return []
        reply = await _whole(
            self._stream(Embed, options, inputs=many, normalize=normalize, truncate=truncate)
        )
        vectors = [choice.embedding or [] for choice in reply.choices]
        return vectors[0] if isinstance(inputs, str) else vectors

    async def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        top_n: int | None = None,
        truncate: bool = False,
        **options: Unpack[SchedulingOptions],
    ) -> list[Ranked]:
        """The documents, the most relevant first."""
        if top_n is not None and top_n < 0:
            raise ValueError(f"top_n must not be negative, but is {top_n}")
        if not documents:
            return []
        reply = await _whole(
            self._stream(Rerank, options, query=query, documents=documents, truncate=truncate)
        )
        ranked = [Ranked(each.index, each.score or 0.0, documents[each.index]) for each in reply.choices]
        return sorted(ranked, key=lambda each: -each.score)[:top_n]

    async def tokenize(
        self, text: str, *, add_special: bool = False, parse_special: bool = True
    ) -> list[int]:
        request = Tokenize(id=_new_id(), input=text, add_special=add_special, parse_special=parse_special)
        return (await self._translate(request)).tokens

    async def detokenize(self, tokens: Sequence[int]) -> str:
        return (await self._translate(Detokenize(id=_new_id(), tokens=list(tokens)))).text

    async def apply_template(self, messages: Messages, **options: Unpack[TemplateOptions]) -> str:
        """The prompt that `chat` would give the model."""
        fields: dict[str, Any] = {"messages": messages, **_given(Chat, options)}
        return (await self._translate(Tokenize(id=_new_id(), input=Chat(id="chat", **fields)))).text

    def _stream(self, kind: type[Request], options: Mapping[str, Any], **content: Any) -> Stream:
        fields = {**_given(kind, options), **content}
        if isinstance(fields.get("stop"), str):
            fields["stop"] = [fields["stop"]]
        if (response_format := fields.pop("response_format", None)) is not None:
            if fields.get("json_schema") is not None:
                raise TypeError("give `response_format` or `json_schema`, not both")
            fields["json_schema"] = typed_output.schema_of(response_format)
        return Stream(self._send, kind(id=_new_id(), **fields), response_format)

    async def _translate(self, request: Tokenize | Detokenize) -> Tokenized:
        with closing(await self._send(request)) as exchange:
            event = await exchange.receive()
            if isinstance(event, Failed):
                raise error_from(event)
            assert isinstance(event, Tokenized)
            await exchange.receive()
            return event


async def _whole(stream: Stream) -> Reply:
    async with stream:
        return await stream.reply()


def _given(kind: type[Request], options: Mapping[str, Any]) -> dict[str, Any]:
    """`None` means the default, as `null` does on the wire. A misspelt name stays, to be refused."""
    known = kind.__struct_fields__
    return {name: value for name, value in options.items() if value is not None or name not in known}


def _new_id() -> str:
    return secrets.token_hex(8)
