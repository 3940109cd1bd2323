"""The routes of the HTTP API."""

import time
from collections.abc import Callable
from typing import Any

from starlette.datastructures import QueryParams, URLPath
from starlette.routing import BaseRoute, Match, NoMatchFound
from starlette.types import Receive, Scope, Send

from callboard.protocols.dialects import server_info
from callboard.protocols.dialects.anthropic_messages import AnthropicMessage, AnthropicTokenCount
from callboard.protocols.dialects.embeddings import Embeddings, LlamaEmbeddings
from callboard.protocols.dialects.errors import error_response_for
from callboard.protocols.dialects.llama_completion import LlamaCompletion, LlamaInfill
from callboard.protocols.dialects.llama_tokens import (
    ChatRendering,
    Detokenization,
    TemplateApplication,
    Tokenization,
)
from callboard.protocols.dialects.openai_chat import ChatCompletion
from callboard.protocols.dialects.openai_completions import Completion
from callboard.protocols.dialects.openai_responses import OpenAIResponse
from callboard.protocols.dialects.rerank import Reranking
from callboard.protocols.dialects.translation import Translation, encode
from callboard.protocols.errors import CallboardError, OverloadedError, UnavailableError, failure_from
from callboard.protocols.events import Failed

from ..service import Service
from .bodies import JSON, Header, read_body, send_early, send_whole
from .relay import Relay, error_headers

_POSTS: dict[str, type[Translation]] = {
    "chat/completions": ChatCompletion,
    "chat/completions/render": ChatRendering,
    "completions": Completion,
    "responses": OpenAIResponse,
    "messages": AnthropicMessage,
    "messages/count_tokens": AnthropicTokenCount,
    "embeddings": Embeddings,
    "rerank": Reranking,
    "reranking": Reranking,
    "completion": LlamaCompletion,
    "infill": LlamaInfill,
    "embedding": LlamaEmbeddings,
    "tokenize": Tokenization,
    "detokenize": Detokenization,
    "apply-template": TemplateApplication,
}
_PROMETHEUS = b"text/plain; version=0.0.4; charset=utf-8"


def api_routes(service: Service, *, ping_interval: float | None) -> list[BaseRoute]:
    """They also answer for any path that no other route has, wherever they stand in the list."""
    return [_Api(service, ping_interval)]


def _route_name(scope: Scope) -> str:
    """Base URLs come with and without `/v1` and a final slash, and a redirect would lose many clients' bodies."""
    path: str = scope["path"]
    if path.startswith((root := scope.get("root_path", "")) + "/"):
        path = path[len(root) :]
    return "/".join(filter(None, path.split("/"))).removeprefix("v1/").removeprefix("v1/")


class _Api(BaseRoute):
    def __init__(self, service: Service, ping_interval: float | None) -> None:
        self._service = service
        self._ping_interval = ping_interval
        self._created = int(time.time())
        self._gets: dict[str, Callable[[Scope], bytes]] = {
            "health": self._health,
            "slots": self._slots,
            "metrics": lambda _: service.render_metrics(),
            "props": lambda _: encode(server_info.props(service.info)),
            "models": lambda _: encode(server_info.model_list(service.info, self._created)),
        }

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        if scope["type"] != "http":
            return Match.NONE, {}
        name = _route_name(scope)
        return Match.FULL if name in _POSTS or self._getter(name) else Match.PARTIAL, {}

    def url_path_for(self, name: str, /, **path_params: Any) -> URLPath:
        raise NoMatchFound(name, path_params)

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        name, method = _route_name(scope), scope["method"]
        kind, getter = _POSTS.get(name), self._getter(name)
        if kind and method == "POST":
            await Relay(self._service, kind, scope, receive, send).run(self._ping_interval)
        elif getter and method in ("GET", "HEAD"):
            await self._get(getter, _PROMETHEUS if name == "metrics" else JSON, scope, receive, send)
        else:
            allowed = "POST" if kind else "GET, HEAD" if getter else ""
            message = (
                f"this route takes {allowed}" if allowed else f"there is nothing at {scope['path'][:200]}"
            )
            failure = Failed(id=None, code="invalid_request", message=message)
            headers: list[Header] = [(b"allow", allowed.encode())] if allowed else []
            await send_early(
                receive, send, *error_response_for(scope["path"], failure, 405 if allowed else 404), headers
            )

    async def _get(
        self,
        getter: Callable[[Scope], bytes],
        content_type: bytes,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        try:
            await read_body(scope, receive, self._service.settings.limits)
        except CallboardError as error:
            await send_early(receive, send, *error_response_for(scope["path"], failure_from(error, None)), [])
            return
        try:
            await send_whole(send, 200, getter(scope), content_type=content_type)
        except CallboardError as error:
            failure = failure_from(error, None)
            await send_whole(send, *error_response_for(scope["path"], failure), error_headers(failure))

    def _getter(self, name: str) -> Callable[[Scope], bytes] | None:
        # A request may name any model and gets the one that is loaded, so the same holds here.
        return self._model if name.startswith("models/") else self._gets.get(name)

    def _model(self, scope: Scope) -> bytes:
        return encode(server_info.model_card(self._service.info, self._created))

    def _health(self, scope: Scope) -> bytes:
        if problem := self._service.problem():
            raise UnavailableError(problem)
        return b'{"status":"ok"}'

    def _slots(self, scope: Scope) -> bytes:
        status = self._service.status()
        insists = QueryParams(scope["query_string"]).get("fail_on_no_slot", "0") not in ("", "0", "false")
        if insists and all(slot.state != "idle" for slot in status.slots):
            raise OverloadedError("no slot is free")
        return encode(server_info.slots(self._service.info, status))
