"""The routes of the HTTP API."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from starlette.datastructures import QueryParams, URLPath
from starlette.routing import BaseRoute, Match, NoMatchFound
from starlette.types import Receive, Scope, Send

from callboard.protocols.dialects.anthropic_messages import AnthropicMessage, AnthropicTokenCount
from callboard.protocols.dialects.classify import Classification
from callboard.protocols.dialects.embeddings import Embeddings, LlamaEmbeddings
from callboard.protocols.dialects.errors import error_response_for
from callboard.protocols.dialects.llama_completion import LlamaCompletion, LlamaInfill
from callboard.protocols.dialects.llama_tokens import (
    ChatRendering,
    ChatTokenCount,
    Detokenization,
    TemplateApplication,
    Tokenization,
)
from callboard.protocols.dialects.openai_chat import ChatCompletion
from callboard.protocols.dialects.openai_completions import Completion
from callboard.protocols.dialects.openai_responses import OpenAIResponse, ResponseTokenCount
from callboard.protocols.dialects.rerank import Reranking
from callboard.protocols.dialects.translation import Translation
from callboard.protocols.errors import CallboardError, failure_from
from callboard.protocols.events import Failed

from ..serving.arriving import Reservation
from ..serving.models import ServedEngine, Service
from .bodies import JSON, Header, read_body, send_early, send_whole
from .guards import caller_of
from .relay import Relay, addressed, error_headers
from .reports import Query, Report, Reports
from .updates import answer_update, is_about_a_request_of

_POSTS: dict[str, type[Translation]] = {
    "chat/completions": ChatCompletion,
    "chat/completions/render": ChatRendering,
    "chat/completions/input_tokens": ChatTokenCount,
    "completions": Completion,
    "responses": OpenAIResponse,
    "responses/input_tokens": ResponseTokenCount,
    "classify": Classification,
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
_UPDATE = "update"
_PROMETHEUS = b"text/plain; version=0.0.4; charset=utf-8"


def api_routes(service: Service, *, ping_interval: float | None) -> list[BaseRoute]:
    """They also answer for any path that no other route has, wherever they stand in the list."""
    return [_Api(service, ping_interval)]


def is_for(engine: ServedEngine, service: Service, path: str, data: bytes) -> bool:
    """Whether this body has to go to this engine, whose loop serves `service`. False if any will do."""
    name = _route_name({"path": path})
    with suppress(CallboardError):
        if kind := _POSTS.get(name):
            return addressed(service, kind, data, {})[1].model.engine is engine
        return name == _UPDATE and is_about_a_request_of(service, data)
    return False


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
        self._gets = Reports(service).by_route

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        if scope["type"] != "http":
            return Match.NONE, {}
        name = _route_name(scope)
        return Match.FULL if name in (*_POSTS, _UPDATE) or self._report_at(name) else Match.PARTIAL, {}

    def url_path_for(self, name: str, /, **path_params: Any) -> URLPath:
        raise NoMatchFound(name, path_params)

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        name, method = _route_name(scope), scope["method"]
        kind, report = _POSTS.get(name), self._report_at(name)
        if kind and method == "POST":
            await Relay(self._service, kind, scope, receive, send).run(self._ping_interval)
        elif name == _UPDATE and method == "POST" and (caller := caller_of(scope)):
            await self._answer(partial(answer_update, self._service, caller), JSON, scope, receive, send)
        elif report and method in ("GET", "HEAD"):
            query = Query(name, QueryParams(scope["query_string"]), caller_of(scope) is not None)
            await self._answer(
                lambda _: report(query), _PROMETHEUS if name == "metrics" else JSON, scope, receive, send
            )
        else:
            allowed = "POST" if kind or name == _UPDATE else "GET, HEAD" if report else ""
            message = (
                f"this route takes {allowed}" if allowed else f"there is nothing at {scope['path'][:200]}"
            )
            failure = Failed(id=None, code="invalid_request", message=message)
            headers: list[Header] = [(b"allow", allowed.encode())] if allowed else []
            await send_early(
                receive, send, *error_response_for(scope["path"], failure, 405 if allowed else 404), headers
            )

    def _report_at(self, name: str) -> Report | None:
        return self._gets.get("models/{id}" if name.startswith("models/") else name)

    async def _answer(
        self,
        make: Callable[[bytes], bytes],
        content_type: bytes,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        try:
            with Reservation(self._service.arriving) as reservation:
                body = await read_body(scope, receive, reservation)
        except CallboardError as error:
            await send_early(receive, send, *error_response_for(scope["path"], failure_from(error, None)), [])
            return
        try:
            await send_whole(send, 200, make(body or b""), content_type=content_type)
        except CallboardError as error:
            failure = failure_from(error, None)
            await send_whole(send, *error_response_for(scope["path"], failure), error_headers(failure))
