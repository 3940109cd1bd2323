"""What every route that reaches the engine has in common.

A `Translation` reads one client's body into a native request, and then writes the native events in the client's
dialect, whole or as server-sent events. It does no I/O: the HTTP relay carries both directions.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, NamedTuple

import msgspec

from ..events import Accepted, Delta, Done, Failed, Finished, ModelInfo, Progress, RequestEvent, Tokenized
from ..replies import Reply
from ..requests import Chat, JsonObject, Request
from .encoding import Pieces
from .fields import Body, RequestBuilder

_PingInterval = Annotated[int, msgspec.Meta(le=10**9)]


class Context(NamedTuple):
    """All that a dialect knows of the world. `id` is the response's."""

    id: str
    model: ModelInfo
    created: int
    clock: Callable[[], float]


class Translation(ABC):
    """One HTTP request. Making it reads the body, and raises `InvalidRequestError` for a bad one."""

    id_prefix: ClassVar[str] = "req-"
    kept_bytes = 0
    """The bytes of the body that are kept until the answer is sent, beside the request."""

    def __init__(self, body: Body, context: Context) -> None:
        self.context = context
        builder = self.read(body)
        self.request: Request = builder.build()
        self._names, self._origins = builder.names, builder.origins

    @abstractmethod
    def read(self, body: Body) -> RequestBuilder[Any]: ...

    @property
    def client_paths(self) -> dict[str, str]:
        """Maps paths in the native request to those in the client's body, for `errors.renamed`."""
        field = self._names.get("messages", "messages")
        return {
            f"messages[{at}]": f"{field}[{origin}]" for at, origin in enumerate(self._origins)
        } | self._names


class TokenTranslation(Translation):
    """A request that needs only the tokeniser."""

    @abstractmethod
    def whole(self, result: Tokenized) -> object: ...


class ReplyTranslation(Translation):
    """A request that the model answers."""

    choices = prompt_tokens = _dropped = 0
    satisfied = False
    """Set once the dialect has all that it will show, so that the rest can be cancelled."""

    @abstractmethod
    def whole(self, reply: Reply) -> object: ...

    def accept(self, accepted: Accepted) -> None:
        self.choices, self.prompt_tokens = accepted.choices, accepted.prompt_tokens
        self._dropped = accepted.dropped_messages

    def see_end(self, end: Finished) -> None:
        self._dropped = max(self._dropped, end.dropped_messages)

    @property
    def dropped(self) -> JsonObject:
        """The field that says how many of the client's messages `truncate` has dropped."""
        count, request = self._dropped, self.request
        if count and self._origins and isinstance(request, Chat):
            roles = [message["role"] for message in request.messages]
            lead = next((at for at, role in enumerate(roles) if role not in ("system", "developer")), 0)
            # A hook may have added messages.
            count = self._origins[min(lead + count, len(roles) - 1)] - self._origins[lead]
        return {"dropped_messages": count} if count or getattr(request, "truncate", False) else {}

    def listing(self, **fields: object) -> JsonObject:
        """The response of a route that answers with a list of results."""
        return {"id": self.context.id, "object": "list", "model": self.context.model.name, **fields}

    def trimmed(self, delta: Delta) -> Delta:
        """The delta as the dialect will show it. Every delta passes through here first, streamed or not."""
        return delta


class StreamTranslation(ReplyTranslation):
    """A request for text. Each `on_` method returns the server-sent events for one native event, if any."""

    def __init__(self, body: Body, context: Context) -> None:
        self.streaming = body.flag("stream")
        self.ping_interval = body.get("sse_ping_interval", _PingInterval)
        super().__init__(body, context)

    def stream(self, event: RequestEvent) -> Pieces:
        match event:
            case Delta():
                return self.on_delta(event)
            case Progress():
                return self.on_progress(event)
            case Finished():
                return self.on_finished(event)
            case Done():
                return self.on_done(event)
            case Failed():
                return self.on_failed(event)
        return ()

    def on_progress(self, progress: Progress) -> Pieces:
        return ()

    @abstractmethod
    def on_delta(self, delta: Delta) -> Pieces: ...

    @abstractmethod
    def on_finished(self, end: Finished) -> Pieces: ...

    @abstractmethod
    def on_done(self, done: Done) -> Pieces: ...

    @abstractmethod
    def on_failed(self, failure: Failed) -> Pieces: ...
