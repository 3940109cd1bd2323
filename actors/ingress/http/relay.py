"""The one path from an HTTP request to the engine and back, whatever the dialect."""

import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain, takewhile

import anyio
from msgspec.structs import replace
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from callboard.engine.log import get_logger
from callboard.protocols.checking import plain
from callboard.protocols.decoding import decode_object
from callboard.protocols.dialects.embeddings import Embeddings, LlamaEmbeddings
from callboard.protocols.dialects.encoding import Pieces, json_pieces
from callboard.protocols.dialects.errors import error_response_for
from callboard.protocols.dialects.fields import Body
from callboard.protocols.dialects.llama_completion import LlamaInfill
from callboard.protocols.dialects.llama_tokens import Detokenization, Tokenization
from callboard.protocols.dialects.openai_completions import Completion
from callboard.protocols.dialects.rerank import Reranking
from callboard.protocols.dialects.translation import (
    Context,
    ReplyTranslation,
    StreamTranslation,
    TokenTranslation,
    Translation,
)
from callboard.protocols.errors import (
    CallboardError,
    RequestTimeoutError,
    UnavailableError,
    failure_from,
    renamed,
    without_frames,
)
from callboard.protocols.events import (
    Accepted,
    Delta,
    Done,
    Failed,
    Finished,
    ModelTask,
    RequestEvent,
    Tokenized,
)
from callboard.protocols.replies import ReplyBuilder
from callboard.protocols.requests import JsonObject, Request

from ..channel import LocalChannel
from ..serving.arriving import Reservation
from ..serving.models import Service, Target
from ..serving.parsing import parse
from .bodies import Batches, Header, read_body, send_batches, send_early, send_whole
from .guards import caller_of
from .sse import EventStream
from .updates import updatable

log = get_logger(__name__)

_TASKS: dict[type[Translation], ModelTask | None] = {
    Tokenization: None,
    Detokenization: None,
    Embeddings: "embed",
    LlamaEmbeddings: "embed",
    Reranking: "rerank",
    LlamaInfill: "infill",
}
DEFAULTS = "callboard.defaults"
"""The key in a scope of the fields that count where the body has none."""
_MAX_ID_LENGTH = 128
# As nginx logs it.
_CLIENT_LEFT = 499
_MANY_VALUES = 4096
_VALUES_PER_LOGPROB = 8


def error_headers(failure: Failed) -> list[Header]:
    if failure.code in ("overloaded", "unavailable"):
        return [(b"retry-after", b"1")]
    # The SDKs would repeat a request whose own time limit has passed.
    return [(b"x-should-retry", b"false")] if failure.code == "timeout" else []


class Relay:
    """Serves one request."""

    def __init__(
        self, service: Service, kind: type[Translation], scope: Scope, receive: Receive, send: Send
    ) -> None:
        self._service = service
        self._kind = kind
        self._scope = scope
        self._receive = receive
        self._send = send
        self._id = _callers_id(scope) or kind.id_prefix + secrets.token_hex(12)
        self._target: Target | None = None
        # OpenAI's SDK reads the first, and Anthropic's the second.
        self._headers = [(b"x-request-id", self._id.encode()), (b"request-id", self._id.encode())]
        self._stream = EventStream(send, self._headers)
        self._reply = ReplyBuilder()
        self._tokenized: Tokenized | None = None
        self._expired: list[Finished] = []
        self._values = 0
        self._client_left = False

    async def run(self, ping_interval: float | None) -> None:
        with Reservation(self._service.arriving) as reservation:
            if (read := await self._read(reservation)) is None:
                return
            translation, target = read
            engine, caller = target.model.engine, caller_of(self._scope)
            assert caller is not None
            with ExitStack() as until_sent:
                try:
                    reservation.hold(translation.kept_bytes)
                    channel = until_sent.enter_context(closing(engine.connect(caller.tenant)))
                    until_sent.enter_context(updatable(self._service, caller, self._id, channel))
                    await channel.send(
                        caller.signed(self._request(translation, target), engine.settings.limits)
                    )
                except CallboardError as error:
                    await send_whole(self._send, *self._error(self._refusal(error)))
                else:
                    await self._answer(channel, translation, ping_interval)

    async def _read(self, reservation: Reservation) -> tuple[Translation, Target] | None:
        """None if the client has left, or has been refused."""
        data = None
        try:
            data = await read_body(self._scope, self._receive, reservation)
            if data is not None:
                return await parse(len(data), partial(self._translate, data))
            await self._answer_nobody()
            return None
        except CallboardError as error:
            answer = self._error(
                self._refusal(error), 408 if isinstance(error, RequestTimeoutError) else None
            )
        arrived = data is not None
        del data
        reservation.hold(0)
        if arrived:
            await send_whole(self._send, *answer)
        else:
            await send_early(self._receive, self._send, *answer)
        return None

    def _translate(self, data: bytes) -> tuple[Translation, Target]:
        body, target = addressed(self._service, self._kind, data, self._scope.get(DEFAULTS, {}))
        self._target = target
        # As in vLLM, the response has the adapter's name, and the dialect's prefix before a caller's id.
        model = replace(target.model.info, name=target.adapter or target.model.name)
        response_id = self._kind.id_prefix + self._id.removeprefix(self._kind.id_prefix)
        return self._kind(body, Context(response_id, model, int(time.time()), time.monotonic)), target

    def _request(self, translation: Translation, target: Target) -> Request:
        return target.addressed(replace(translation.request, id=self._id))

    async def _answer(
        self, channel: LocalChannel, translation: Translation, ping_interval: float | None
    ) -> None:
        streamed = (
            translation if isinstance(translation, StreamTranslation) and translation.streaming else None
        )
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._watch_client, channel)
            if streamed:
                interval = ping_interval if streamed.ping_interval is None else streamed.ping_interval
                if interval and interval > 0:
                    tasks.start_soon(self._stream.ping, interval)
            try:
                last = await self._follow(channel, translation, streamed)
            except UnavailableError as error:
                last = failure_from(error, self._id)
            await self._stream.stop_pings()
            await (self._answer_nobody() if self._client_left else self._conclude(translation, last))
            tasks.cancel_scope.cancel()

    async def _answer_nobody(self) -> None:
        """The client has left, but a host's middleware logs an error unless a response goes through it."""
        if self._stream.opened:
            await self._stream.write(Batches(tuple, heavy=False), last=True)
        else:
            await send_whole(self._send, _CLIENT_LEFT, b"")

    async def _watch_client(self, channel: LocalChannel) -> None:
        """No server cancels a handler whose client has left. Closing the channel cancels the request."""
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._client_left = True
        channel.close()

    async def _follow(
        self, channel: LocalChannel, translation: Translation, streamed: StreamTranslation | None
    ) -> Done | Failed:
        while not (self._client_left or self._stream.broken):
            event = await channel.receive_to_forward()
            if isinstance(event, Done | Failed):
                return event
            if isinstance(translation, ReplyTranslation):
                if isinstance(event, Delta):
                    event = translation.trimmed(event)
                    if translation.satisfied:
                        channel.cancel(self._id)
                elif isinstance(event, Accepted):
                    translation.accept(event)
                elif isinstance(event, Finished):
                    translation.see_end(event)
            assert isinstance(event, RequestEvent)
            self._values += _values_in(event)
            if streamed:
                await self._forward(streamed, event)
            else:
                self._keep(event)
        raise UnavailableError("the client has left")

    async def _forward(self, translation: StreamTranslation, event: RequestEvent) -> None:
        if isinstance(event, Finished) and event.finish_reason in ("timeout", "error"):
            # The last event decides what these become.
            self._expired.append(event)
        else:
            await self._stream.write(self._batches(lambda: translation.stream(event), _values_in(event)))

    def _keep(self, event: RequestEvent) -> None:
        self._reply.add(event)
        if isinstance(event, Tokenized):
            self._tokenized = event

    async def _conclude(self, translation: Translation, last: Done | Failed) -> None:
        if isinstance(last, Failed):
            last = renamed(last, translation.client_paths)
        if isinstance(last, Failed) and not self._stream.opened:
            # The key was good, so it is a hook that forbids this request.
            await send_whole(self._send, *self._error(last, 403 if last.code == "unauthorized" else None))
        elif isinstance(translation, StreamTranslation) and translation.streaming:
            timed_out = isinstance(last, Failed) and last.code == "timeout"
            events: list[RequestEvent] = (
                [*self._expired, Done(id=self._id, usage=last.usage)] if timed_out else [last]
            )
            ending = self._batches(lambda: chain.from_iterable(map(translation.stream, events)), self._values)
            await self._stream.write(ending, last=True)
        else:
            self._reply.add(last)
            body = self._batches(lambda: self._whole(translation), self._values)
            await send_batches(self._send, body, self._headers)

    def _batches(self, make: Callable[[], Pieces], values: int) -> Batches:
        return Batches(lambda: takewhile(lambda _: not self._client_left, make()), values > _MANY_VALUES)

    def _whole(self, translation: Translation) -> Pieces:
        if isinstance(translation, ReplyTranslation):
            return json_pieces(translation.whole(self._reply.reply()))
        assert isinstance(translation, TokenTranslation) and self._tokenized
        return json_pieces(translation.whole(self._tokenized))

    def _refusal(self, error: CallboardError) -> Failed:
        log.info("request refused", request_id=self._id, outcome=error.code)
        self._service.count_refusal(error.code, self._target)
        return failure_from(without_frames(error), self._id)

    def _error(self, failure: Failed, status: int | None = None) -> tuple[int, bytes, list[Header]]:
        return *error_response_for(self._scope["path"], failure, status), self._headers + error_headers(
            failure
        )


def addressed(
    service: Service, kind: type[Translation], data: bytes, defaults: JsonObject
) -> tuple[Body, Target]:
    """The body, and the model that it is for."""
    fields = plain(decode_object(data, service.limits), service.limits)
    body = Body(fields | {name: value for name, value in defaults.items() if fields.get(name) is None})
    return body, service.find(_text_at(body, "model"), _task_of(kind, body), _text_at(body, "adapter"))


def _callers_id(scope: Scope) -> str | None:
    """One that could not stand in a log or a header is replaced, not refused: a proxy may have added it."""
    given = Headers(scope=scope).get("x-request-id", "")
    return given if 0 < len(given) <= _MAX_ID_LENGTH and given.isascii() and given.isprintable() else None


def _text_at(body: Body, key: str) -> str:
    """Clients put anything in `model`, and a server of one model has never minded."""
    return value if isinstance(value := body.raw(key), str) else ""


def _task_of(kind: type[Translation], body: Body) -> ModelTask | None:
    """The model must be known before the body is translated, so this cannot come from the native request."""
    if issubclass(kind, Completion) and body.raw("suffix"):
        return "infill"
    return _TASKS.get(kind, "generate")


def _values_in(event: RequestEvent) -> int:
    """Roughly what it costs to translate and encode."""
    if isinstance(event, Delta):
        entries = len(event.logprobs) * (1 + len(event.logprobs[-1].top)) if event.logprobs else 0
        return entries * _VALUES_PER_LOGPROB
    if isinstance(event, Finished):
        return 64 + len(event.embedding or ())
    return len(event.tokens) if isinstance(event, Tokenized) else 0
