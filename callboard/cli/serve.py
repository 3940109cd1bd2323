"""`callboard serve`."""

import os
import pkgutil
import socket
import sys
from contextlib import ExitStack, suppress
from typing import Any

import anyio
import click

from callboard.actors.ingress.http.app import build_app
from callboard.actors.ingress.http.guards import is_loopback
from callboard.actors.ingress.serving.access import Access, Authenticate
from callboard.actors.ingress.serving.connections import MAX_CLOSING
from callboard.actors.ingress.serving.listening import listen_on_tcp, listen_on_unix
from callboard.actors.ingress.serving.models import Service
from callboard.asgi import DEFAULT_PING_INTERVAL
from callboard.cli.server import Server
from callboard.local import Engine
from callboard.page import page_routes
from callboard.protocols.errors import CallboardError
from callboard.protocols.events import ModelInfo
from callboard.protocols.limits import Limits

from .engine_options import EngineCommand, Seconds, engine_options, limit_options
from .lifetime import Lifetime
from .logs import LoadingProgress, configure_logging

_PORT = click.IntRange(0, 65535)
_OTHER_FILES = 256


@click.command(cls=EngineCommand)
@engine_options
@click.option("--host", default="127.0.0.1", help="The address to listen on.")
@click.option("--port", type=_PORT, default=8080, help="For HTTP and the WebSocket. 0 picks a free one.")
@click.option("--socket", "socket_path", metavar="PATH", help="Also speak the protocol on this Unix socket.")
@click.option("--protocol-port", type=_PORT, help="Also speak the protocol on this TCP port.")
@click.option(
    "--api-key", envvar="CALLBOARD_API_KEY", show_envvar=True, help="Require this key at every door."
)
@click.option(
    "--no-api-key",
    is_flag=True,
    help="Listen beyond loopback without a key, so that anyone there can use it.",
)
@click.option(
    "--authenticate",
    metavar="MODULE:FUNCTION",
    callback=lambda _context, _option, name: name and _imported_function(name),
    help="A function that maps a key to its tenant, or to None to refuse it.",
)
@click.option(
    "--allow-origin", multiple=True, metavar="ORIGIN", help="Let pages from this site call the server."
)
@click.option("--allow-host", multiple=True, metavar="NAME", help="Answer to this public name without a key.")
@click.option(
    "--sse-ping-interval",
    type=float,
    default=DEFAULT_PING_INTERVAL,
    help="Seconds of silence after which an event stream gets a comment. 0 or less sends none.",
)
@click.option(
    "--drain-seconds",
    type=Seconds(min=0),
    default=25.0,
    help="The time that open requests get after SIGTERM or Ctrl-C.",
)
@click.option("--log-level", type=click.Choice(["debug", "info", "warning", "error"]), default="info")
@limit_options
def serve(
    engine_arguments: list[dict[str, Any]],
    limits: Limits,
    host: str,
    port: int,
    socket_path: str | None,
    protocol_port: int | None,
    api_key: str | None,
    no_api_key: bool,
    authenticate: Authenticate | None,
    allow_origin: tuple[str, ...],
    allow_host: tuple[str, ...],
    sse_ping_interval: float,
    drain_seconds: float,
    log_level: str,
) -> None:
    """Serve models: the HTTP API, the chat page and the message protocol.

    Repeat --model to serve several. The flags for a model's template, draft model, projector, adapters, RPC workers,
    pooling and embedding prompts belong to the model that they follow, and the others apply to all.
    """
    progress = LoadingProgress()
    try:
        engines = [Engine(**each, limits=limits, on_progress=progress) for each in engine_arguments]
        service = Service([each._system for each in engines])
        access = Access(api_key, authenticate)
        if no_api_key and not access.is_open:
            raise ValueError("--no-api-key contradicts --api-key, CALLBOARD_API_KEY and --authenticate")
        app = build_app(
            service,
            page_routes(),
            access=access,
            allowed_origins=allow_origin,
            allowed_hosts=allow_host,
            ping_interval=sse_ping_interval if sse_ping_interval > 0 else None,
        )
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    configure_logging(log_level)
    _allow_open_files(limits.max_connections + MAX_CLOSING + _OTHER_FILES)
    with ExitStack() as opened:
        http, *protocol = _listen(opened, host, port, protocol_port, socket_path)
        if access.is_open and not no_api_key and not is_loopback(http.getsockname()[0]):
            raise click.UsageError(
                f"--host {host} is beyond loopback, where anyone could use the server. Give it a key with "
                "CALLBOARD_API_KEY, --api-key or --authenticate, or allow that with --no-api-key."
            )
        addresses = [_address(http, "http"), *(_address(each, "tcp") for each in protocol)]
        server = Server(service, app, access)

        async def run() -> None:
            async with server.listening(http, protocol):
                await Lifetime(service, server, drain_seconds, socket_path).run(announce)

        def announce() -> None:
            progress.close()
            loaded = [model.known for model in service.models() if model.known]
            click.echo(f"Serving {', '.join(map(_chosen_for, loaded))} at {' and '.join(addresses)}")

        try:
            with progress:
                anyio.run(run)
        except CallboardError as error:
            raise click.ClickException(str(error)) from None


def _imported_function(name: str) -> object:
    # A console script, unlike `python -m`, does not look in the current folder.
    sys.path.append(os.getcwd())
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise click.BadParameter(f"{name} cannot be imported: {error}") from None
    if not callable(function):
        raise click.BadParameter(f"{name} is not a function")
    return function


def _listen(
    opened: ExitStack, host: str, port: int, protocol_port: int | None, socket_path: str | None
) -> list[socket.socket]:
    listeners = []
    try:
        for flag, number in (("--port", port), ("--protocol-port", protocol_port)):
            if number is not None:
                place = f"{host}:{number} (--host, {flag})"
                listeners.append(opened.enter_context(listen_on_tcp(host, number)))
        if socket_path is not None:
            place = f"{socket_path} (--socket)"
            listeners.append(opened.enter_context(listen_on_unix(socket_path)))
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise click.ClickException(f"cannot listen on {place}: {reason}") from None
    return listeners


def _address(listener: socket.socket, scheme: str) -> str:
    if listener.family not in (socket.AF_INET, socket.AF_INET6):
        return f"unix:{os.path.abspath(listener.getsockname())}"
    host, port = listener.getsockname()[:2]
    # A browser will not open the wildcard address.
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def _allow_open_files(wanted: int) -> None:
    """The usual soft limit, 1024 or less, would be reached before `max_connections`."""
    try:
        import resource
    except ImportError:
        return  # Windows has no such limit on sockets.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError, OverflowError):
            most = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))


def _chosen_for(model: ModelInfo) -> str:
    sizes = [f"{model.slots} slots", f"{model.ctx_size:,} tokens"]
    sizes += [f"{model.gpu_layers} GPU layers"] * bool(model.gpu_layers)
    sizes += [f"the experts of {model.cpu_expert_layers} on the CPU"] * bool(model.cpu_expert_layers)
    return f"{model.name} on {' and '.join(model.devices)} ({', '.join(sizes)})"
