"""Real servers on loopback: in this process around a given engine, or the command in a subprocess."""

import json
import logging
import os
import re
import select
import subprocess
import sys
from contextlib import ExitStack, asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import anycorn
import anyio
import sniffio

from callboard import create_app
from callboard.actors.ingress.http.app import build_app
from callboard.actors.ingress.serving.access import Access
from callboard.actors.ingress.serving.listening import listen_on_tcp, listen_on_unix
from callboard.actors.ingress.serving.models import Service
from callboard.cli.server import Server
from tests.conftest import CHAT_MODEL

# Long enough to download and convert a model.
START_SECONDS = 600
STOP_SECONDS = 60


@dataclass(kw_only=True)
class Doors:
    url: str
    tcp: str | None = None
    unix: str | None = None

    @property
    def port(self):
        return int(self.url.rpartition(":")[2])

    @property
    def ws(self):
        return f"ws://127.0.0.1:{self.port}/ws"


@dataclass(kw_only=True)
class Served(Doors):
    server: Server


@asynccontextmanager
async def serving(engine, *, app=None, service=None, **options):
    """Serves `create_app(engine, **options)`, or `app`, on the running loop. The engine is the caller's.

    On asyncio that is the server of `callboard serve`. On trio, HTTP is left to anycorn, as a user would leave it.
    """
    app = app or create_app(engine, **options)
    engines = engine if isinstance(engine, list) else [engine]
    access = Access(options.get("api_key"), options.get("authenticate"))
    server = Server(service or Service([each._system for each in engines]), app, access)
    with ExitStack() as opened:
        # Not pytest's tmp_path, which can be too long for a socket.
        path = f"{opened.enter_context(TemporaryDirectory())}/socket"
        http, tcp = (opened.enter_context(listen_on_tcp("127.0.0.1", 0)) for _ in range(2))
        unix = opened.enter_context(listen_on_unix(path))
        url, address = f"http://127.0.0.1:{http.getsockname()[1]}", f"tcp://127.0.0.1:{tcp.getsockname()[1]}"
        on_trio = sniffio.current_async_library() == "trio"
        async with (
            server.listening(None if on_trio else http, [tcp, unix]),
            _anycorn(app, http) if on_trio else nullcontext(),
        ):
            yield Served(url=url, tcp=address, unix=f"unix:{path}", server=server)


@asynccontextmanager
async def serving_one_service(engine):
    """As `callboard serve` does, where all doors share one account of arriving bytes. Gives the doors and that."""
    service = Service([engine._system])
    app = build_app(service, [], access=Access(), allowed_origins=(), allowed_hosts=(), ping_interval=None)
    async with serving(engine, app=app, service=service) as doors:
        yield doors, service.arriving


@asynccontextmanager
async def _anycorn(app, listener):
    async def without_lifespan(scope, receive, send):
        if scope["type"] != "lifespan":
            return await app(scope, receive, send)
        for _ in ("startup", "shutdown"):
            await send({"type": (await receive())["type"] + ".complete"})

    config = anycorn.Config.from_mapping(
        bind=f"fd://{listener.detach()}",
        errorlog=logging.getLogger("anycorn"),
        keep_alive_timeout=60,
        graceful_timeout=0,
        websocket_max_message_size=2**26,
    )
    failure, stop = None, anyio.Event()
    async with anyio.create_task_group() as tasks:
        await tasks.start(partial(anycorn.serve, without_lifespan, config, shutdown_trigger=stop.wait))
        try:
            yield
        except Exception as error:
            failure = error
        finally:
            stop.set()
    if failure:
        raise failure


@dataclass(kw_only=True)
class Command(Doors):
    process: subprocess.Popen
    log_file: Path

    def log(self):
        return [json.loads(line) for line in self.log_file.read_text().splitlines()]


@contextmanager
def child_process(command, **options):
    """Ends with the block. `Popen` alone would wait there for as long as the process lives."""
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(STOP_SECONDS)
            finally:
                process.kill()


def next_line(process):
    """Gives "" if the process ends. It reads by the byte, since `select` does not see what a buffer holds."""
    line = b""
    while not line.endswith(b"\n"):
        assert select.select([process.stdout], [], [], START_SECONDS)[0], f"{process.args} says nothing"
        if not (byte := os.read(process.stdout.fileno(), 1)):
            break
        line += byte
    return line.decode()


@contextmanager
def serve_command(*flags, model=CHAT_MODEL, env=None):
    """Runs `callboard serve` on a free port, with one thread, until the block ends. Later flags win."""
    command = [sys.executable, "-m", "callboard", "serve", "-m", model, "-t", 1, "--port", 0, *flags]
    with TemporaryDirectory() as folder, open(log_file := Path(folder, "log"), "wb") as log:
        process = subprocess.Popen(
            [str(part) for part in command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env={**os.environ, **(env or {})},
        )
        with process:
            try:
                ready = select.select([process.stdout], [], [], START_SECONDS)[0]
                line = process.stdout.readline() if ready else ""
                found = {match[1]: match[0] for match in re.finditer(r"\b(http|tcp|unix):\S+", line)}
                assert found, f"the server did not start:\n{log_file.read_text()}"
                doors = {"url": found["http"], "tcp": found.get("tcp"), "unix": found.get("unix")}
                yield Command(**doors, process=process, log_file=log_file)
            finally:
                process.kill()
