"""The calls that `Engine` and `Client` share, each built on protocol requests."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, closing
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar, Unpack, overload

from callboard.protocols.channel import Channel
from callboard.protocols.checking import converted, is_one_prompt, plain
from callboard.protocols.dialects.classify import ranked_labels
from callboard.protocols.errors import CallboardError, InvalidRequestError, error_from
from callboard.protocols.events import Done, Failed, ModelInfo, Progress, Record, Tokenized, Usage
from callboard.protocols.limits import Limits
from callboard.protocols.replies import Choice, Parsed, Reply
from callboard.protocols.requests import (
    Chat,
    Complete,
    Detokenize,
    Embed,
    Generation,
    Infill,
    Request,
    RequestId,
    Rerank,
    Tokenize,
)

from . import bulk, images, pieces, typed_output
from .bulk import Result, Results
from .options import (
    ChatOptions,
    ClassifyOptions,
    CompletionOptions,
    EmbedOptions,
    InfillOptions,
    PinOptions,
    SchedulingOptions,
    StreamOptions,
    TokenizeOptions,
)
from .streams import Stream
from .tools import Toolbox

if TYPE_CHECKING:
    from numpy.typing import NDArray

Item = TypeVar("Item")
Messages = Sequence[Mapping[str, Any]]
Prompt: TypeAlias = "str | Sequence[int] | Sequence[str] | Sequence[Sequence[int]] | NDArray[Any]"
Inputs: TypeAlias = "Iterable[str | Sequence[int] | NDArray[Any]]"
OnProgress = Callable[[Progress], object]
Functions = dict[str, Callable[..., Any]]

_FUNCTIONS = ("logits_processor", "stop_when")


class Ranked(Record, frozen=True):
    """A document's place in the list that was given, and its score. Higher is more relevant."""

    index: int
    score: float
    document: str


class Calls(ABC):
    """Cancelling the calling task cancels the request. A misspelt option is a `TypeError`."""

    @property
    @abstractmethod
    def models(self) -> list[ModelInfo]: ...

    @property
    @abstractmethod
    def _limits(self) -> Limits: ...

    @abstractmethod
    async def _send(self, request: Request, functions: Functions) -> Channel: ...

    async def chat(self, messages: Messages, **options: Unpack[ChatOptions[Parsed]]) -> Reply[Parsed]:
        """Answers a conversation, and returns when the answer is whole. Cancelling the task cancels the request.

            reply = await engine.chat([{"role": "user", "content": "Hi"}], max_tokens=32)

        Args:
            messages: In the shape of OpenAI's chat completions. Parts may be images, as bytes, paths or Pillow's.
            **options: Scheduling (`priority`, `tenant`, `timeout`), length (`max_tokens`, `stop`), sampling
                (`temperature`, `seed`), typed output (`response_format`), `tools` and more. See `ChatOptions`.

        Raises:
            InvalidRequestError: A value is bad or past a limit. `ContextOverflowError` if the prompt is too long.
            OverloadedError: The queue is full.
            RequestTimeoutError: `timeout` ran out. The error has the reply so far.
        """
        return await self._whole(Chat, options, 1, messages=messages)

    async def complete(self, prompt: Prompt, **options: Unpack[CompletionOptions[Parsed]]) -> Reply[Parsed]:
        """Continues text or token ids, with no chat template. It has the options and errors of `chat`.

        With a list of prompts, choice `i * n + j` answers prompt `i`.
        """
        pieces.refuse_table(prompt, "prompt")
        return await self._whole(
            Complete, options, 1 if is_one_prompt(prompt) else len(prompt), prompt=prompt
        )

    async def infill(
        self, prefix: str, suffix: str, **options: Unpack[InfillOptions[Parsed]]
    ) -> Reply[Parsed]:
        """Writes what goes between `prefix` and `suffix`. `extra` lists other files, as `filename` and `text`."""
        return await self._whole(Infill, options, 1, prefix=prefix, suffix=suffix)

    def stream(
        self,
        *,
        messages: Messages | None = None,
        prompt: "Prompt | None" = None,
        suffix: str | None = None,
        on_progress: OnProgress | None = None,
        **options: Unpack[StreamOptions[Parsed]],
    ) -> Stream[Parsed]:
        """Streams a chat, a completion, or with `prompt` and `suffix` an infill. It has the options of those calls.

            async with engine.stream(messages=messages) as stream:
                async for delta in stream:
                    print(delta.text, end="")

        Args:
            on_progress: Gets a `Progress` for each part of the prompt that is computed, while the stream is read.
                It may be async.
        """
        if (messages is None) == (prompt is None) or (messages is not None and suffix is not None):
            raise TypeError("give either `messages`, or `prompt` with or without `suffix`")
        if messages is not None:
            return self._stream(Chat, options, on_progress, messages=messages)
        if suffix is not None:
            return self._stream(Infill, options, on_progress, prefix=prompt, suffix=suffix)
        return self._stream(Complete, options, on_progress, prompt=prompt)

    @asynccontextmanager
    async def pin(self, messages: Messages, **options: Unpack[PinOptions]) -> AsyncIterator[Usage]:
        """Computes what every chat that starts with these messages begins with, and keeps that cached for the block.

            async with engine.pin([{"role": "system", "content": manual}], tools=tools):
                await serve_users()

        Args:
            **options: Give the `tools`, `tenant`, `cache_salt`, `adapter` and `chat_template_kwargs` of those chats.

        Raises:
            OverloadedError: Pins would hold over half of the context, or there are too many.
            InvalidRequestError: This one alone is too long, or a value is bad.
        """
        async with self._pinning(messages, options) as stream:
            yield await stream._until_finished()

    async def classify(
        self, messages: Messages, labels: Sequence[str], **options: Unpack[ClassifyOptions]
    ) -> dict[str, float]:
        """The probability of each label as the answer, the likeliest first. They add up to 1.

        The labels share one prefill, and nothing is sampled. Name them in the prompt.
        """
        names = [] if isinstance(labels, str) else pieces.listed(labels, "labels")
        if not names:
            raise InvalidRequestError("must be a list of one or more strings", path="labels")
        if len(names) > (most := self._limits.max_choices):
            raise InvalidRequestError(f"there are {len(names)} labels, and `max_choices` is {most}")
        reply = await self._whole(Chat, options, 1, messages=messages, labels=names, n=len(names))
        return {names[index]: probability for index, probability in ranked_labels(_finished(reply))}

    @overload
    async def embed(self, inputs: str, **options: Unpack[EmbedOptions]) -> list[float]: ...  # type: ignore[overload-overlap]

    @overload
    async def embed(self, inputs: Inputs, **options: Unpack[EmbedOptions]) -> list[list[float]]: ...

    async def embed(
        self, inputs: "str | Inputs", **options: Unpack[EmbedOptions]
    ) -> list[float] | list[list[float]]:
        """One vector for a string, or a list of them for any number of texts or lists of token ids.

            vectors = await engine.embed(texts, input_type="document", dimensions=256)

        They are sent as requests of up to 256, and an error names the input's index.

        Args:
            **options: `input_type`, `dimensions`, `normalize`, `truncate` and scheduling. See `EmbedOptions`.
        """
        many, given = (
            [inputs] if isinstance(inputs, str | bytes) else inputs,
            _given(options, EmbedOptions.__optional_keys__),
        )
        scheduling = {name: given.pop(name) for name in given.keys() & SchedulingOptions.__optional_keys__}
        choices = await self._in_pieces(Embed, scheduling, "inputs", many, **given)
        vectors = [choice.embedding or [] for choice in choices]
        return vectors[0] if isinstance(inputs, str) else vectors

    async def rerank(
        self,
        query: str,
        documents: "Sequence[str] | NDArray[Any]",
        *,
        top_n: int | None = None,
        truncate: bool = False,
        **options: Unpack[SchedulingOptions],
    ) -> list[Ranked]:
        """Scores each document against the query, and returns the `top_n` most relevant, or all, the best first."""
        if top_n is not None and top_n < 0:
            raise ValueError(f"top_n must not be negative, but is {top_n}")
        if isinstance(documents, str):
            raise InvalidRequestError("must be a list of strings, and not one string", path="documents")
        texts = pieces.listed(documents, "documents")
        choices = await self._in_pieces(Rerank, options, "documents", texts, query=query, truncate=truncate)
        ranked = [
            Ranked(index, each.score or 0.0, plain(texts[index], self._limits))
            for index, each in enumerate(choices)
        ]
        return sorted(ranked, key=lambda each: -each.score)[:top_n]

    @overload
    def map(
        self,
        work: Callable[[Item], Awaitable[Result]],
        items: Iterable[Item] | AsyncIterable[Item],
        *,
        ordered: bool = True,
        progress: bool = False,
        return_exceptions: Literal[False] = False,
    ) -> Results[Result]: ...

    @overload
    def map(
        self,
        work: Callable[[Item], Awaitable[Result]],
        items: Iterable[Item] | AsyncIterable[Item],
        *,
        ordered: bool = True,
        progress: bool = False,
        return_exceptions: bool,
    ) -> Results[Result | Exception]: ...

    def map(
        self,
        work: Callable[[Item], Awaitable[Any]],
        items: Iterable[Item] | AsyncIterable[Item],
        *,
        ordered: bool = True,
        progress: bool = False,
        return_exceptions: bool = False,
    ) -> Results[Any]:
        """Awaits `work(item)` for each item, as many at once as keep the slots full. Reads `items` lazily.

            async with engine.map(summarise, rows) as results:
                async for reply in results:
                    print(reply.text)

        It runs two items for each slot. To leave room for other callers, their calls wait once they fill a quarter of
        the queue, or up to half where that would leave slots empty. Leaving the block cancels the rest.

        Args:
            ordered: Whether results come in the items' order, or as they finish.
            progress: Whether to show a bar on standard error.
            return_exceptions: Whether an item's exception is yielded in place of its result, or raised. Either way it
                has the attributes `item` and `item_index`.
        """
        pieces.refuse_table(items, "items")
        quota = self._quota()
        return Results(
            work,
            items,
            bulk.Window(quota.items, ordered, return_exceptions),
            quota,
            bulk.Tally(items, progress),
        )

    async def tokenize(
        self, text: str, *, add_special: bool = False, parse_special: bool = True, model: str = ""
    ) -> list[int]:
        """The text's token ids. `add_special` adds those that begin and end an input, and `parse_special` reads
        the names of control tokens in the text."""
        request = Tokenize(
            id=_new_id(), model=model, input=text, add_special=add_special, parse_special=parse_special
        )
        return (await self._translate(request))[0].tokens

    async def detokenize(self, tokens: "Sequence[int] | NDArray[Any]", *, model: str = "") -> str:
        """The text that these token ids spell."""
        request = Detokenize(id=_new_id(), model=model, tokens=list(tokens))
        return (await self._translate(request))[0].text

    async def apply_template(self, messages: Messages, **options: Unpack[TokenizeOptions]) -> str:
        """The prompt that `chat` would give the model."""
        return (await self._translate(await self._tokenizing(messages, options)))[0].text

    async def count_tokens(self, messages: Messages | str, **options: Unpack[TokenizeOptions]) -> int:
        """The length of the prompt that `chat` would make of messages, or `complete` of text."""
        return (await self._translate(await self._tokenizing(messages, options)))[1].usage.prompt_tokens

    def _pinning(self, messages: Messages, options: Mapping[str, Any]) -> Stream:
        return self._stream(Chat, _given(options, PinOptions.__optional_keys__), messages=messages, pin=True)

    def _quota(self) -> bulk.QueueQuota:
        """That of the `map` whose work is calling, else a new one."""
        quota = bulk.current_quota.get()
        if quota and quota.target is self:
            return quota
        return bulk.QueueQuota(self, max(model.slots for model in self.models), self._limits)

    async def _whole(
        self, kind: type[Request], options: Mapping[str, Any], prompts: int, **content: Any
    ) -> Reply:
        async with (
            bulk.room_for(prompts, self, options.get("timeout")) as timeout,
            self._stream(kind, {**options, "timeout": timeout}, **content) as stream,
        ):
            return await stream.reply()

    async def _in_pieces(
        self,
        kind: type[Request],
        options: Mapping[str, Any],
        field: str,
        items: Iterable[Any],
        **content: Any,
    ) -> list[Choice]:
        async def send(piece: list[Any], options: Mapping[str, Any]) -> list[Choice]:
            return _finished(await self._whole(kind, options, len(piece), **{field: piece}, **content))

        many = pieces.listed(items, field)
        return await pieces.send_all(send, field, many, options, self._quota(), self._limits) if many else []

    def _stream(
        self,
        kind: type[Request],
        options: Mapping[str, Any],
        on_progress: OnProgress | None = None,
        **content: Any,
    ) -> Stream:
        fields = {**_given(options), **content}
        request_id = converted(
            plain(fields.pop("request_id", _new_id()), self._limits), RequestId, "request_id"
        )
        toolbox = _take_tools(fields)
        shape, functions = None, {}
        if issubclass(kind, Generation):
            functions = {name: given for name in _FUNCTIONS if (given := fields.pop(name, None)) is not None}
            shape = _take_format(fields)
        if isinstance(fields.get("stop"), str):
            fields["stop"] = [fields["stop"]]
        if on_progress:
            fields["progress"] = True
        request = kind(id=request_id, **fields)
        return Stream(
            partial(self._open, request, functions),
            request_id,
            fields.get("timeout"),
            shape,
            toolbox,
            self._limits,
            on_progress,
        )

    async def _open(self, request: Request, functions: Functions) -> Channel:
        if isinstance(request, Chat):
            request = await images.with_data_urls(request, self._limits.max_body_bytes)
        return await self._send(request, functions)

    async def _tokenizing(self, messages: Messages | str, options: Mapping[str, Any]) -> Tokenize:
        fields = {**_given(options), "messages": messages}
        _take_tools(fields)
        chat = await images.with_data_urls(Chat(id="chat", **fields), self._limits.max_body_bytes)
        if isinstance(messages, str):
            return Tokenize(id=_new_id(), model=chat.model, input=messages, add_special=True)
        return Tokenize(id=_new_id(), model=chat.model, input=chat)

    async def _translate(self, request: Tokenize | Detokenize) -> tuple[Tokenized, Done]:
        with closing(await self._send(request, {})) as channel:
            events = [await channel.receive()]
            if isinstance(events[0], Tokenized):
                events.append(await channel.receive())
        if isinstance(events[-1], Failed):
            raise error_from(events[-1])
        assert isinstance(events[0], Tokenized) and isinstance(events[1], Done)
        return events[0], events[1]


def unpicklable(owner: object) -> TypeError:
    return TypeError(
        f"{type(owner).__name__} cannot be pickled or copied, because it lives in this process. Start one in "
        "each process, or run `callboard serve` and start a client in each."
    )


def _finished(reply: Reply) -> list[Choice]:
    """For calls whose result has no place to say that a part of it is missing."""
    for choice in reply.choices:
        if choice.finish_reason != "stop":
            raise CallboardError(f"choice {choice.index} ended early, with {choice.finish_reason!r}")
    return reply.choices


def _given(
    options: Mapping[str, Any], known: frozenset[str] = StreamOptions.__optional_keys__
) -> dict[str, Any]:
    """`None` means the default, as `null` does on the wire."""
    if unknown := options.keys() - known:
        raise TypeError(f"Unexpected keyword argument {min(unknown)!r}")
    return {name: value for name, value in options.items() if value is not None}


def _take_tools(fields: dict[str, Any]) -> Toolbox:
    """Puts each function's definition in its place."""
    if isinstance(fields.get("tools"), str) or not isinstance(fields.get("tools"), Sequence):
        return Toolbox(())
    toolbox = Toolbox(fields["tools"])
    fields["tools"] = toolbox.definitions
    return toolbox


def _take_format(fields: dict[str, Any]) -> typed_output.Shape | None:
    """Puts `json_schema` in the place of `response_format`."""
    if (response_format := fields.pop("response_format", None)) is None:
        return None
    if fields.get("json_schema") is not None:
        raise TypeError("give `response_format` or `json_schema`, not both")
    if shape := typed_output.shape_of_format(response_format):
        fields["json_schema"] = shape.schema
    return shape


def _new_id() -> str:
    return secrets.token_hex(8)
