"""Serves the chat page and the live board. The files hold no secrets: the page asks for the API key."""

import hashlib
from functools import cache
from pathlib import Path
from typing import NamedTuple

import anyio.to_thread
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

_FOLDER = Path(__file__).parent / "static"
# Not `mimetypes`, whose answers depend on the machine: a module with the wrong type does not load.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'self'",
    # With no policy allowed, the browser refuses every way of turning a string into markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    # Revalidated on every load, so that an upgrade never mixes old and new modules.
    "Cache-Control": "no-cache",
}


class _File(NamedTuple):
    body: bytes
    media_type: str
    etag: str


def page_routes() -> list[BaseRoute]:
    return [Route("/", _index), Route("/static/{name}", _static)]


async def _index(request: Request) -> Response:
    return await _respond(request, "index.html")


async def _static(request: Request) -> Response:
    return await _respond(request, request.path_params["name"])


async def _respond(request: Request, name: str) -> Response:
    file = (await anyio.to_thread.run_sync(_read_files)).get(name)
    if file is None:
        raise HTTPException(404)
    headers = {**_HEADERS, "ETag": file.etag}
    if request.headers.get("if-none-match") == file.etag:
        return Response(status_code=304, headers=headers)
    return Response(file.body, media_type=file.media_type, headers=headers)


@cache
def _read_files() -> dict[str, _File]:
    """A request only ever picks from these, so its path never reaches the file system."""
    bodies = {path: path.read_bytes() for path in _FOLDER.iterdir() if path.suffix in _TYPES}
    return {
        path.name: _File(body, _TYPES[path.suffix], f'"{hashlib.sha256(body).hexdigest()[:16]}"')
        for path, body in bodies.items()
    }
