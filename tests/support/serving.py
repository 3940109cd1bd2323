"""Real servers on loopback: in this process around a given engine, or the command in a subprocess."""

import json
import os
import re
import select
import subprocess
import sys
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from callboard import create_app
from callboard.actors.ingress.server import Server
from callboard.actors.ingress.sockets.listeners import listen_on_tcp, listen_on_unix
from tests.conftest import CHAT_MODEL

# Long enough to download and convert a model.
START_SECONDS = 600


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
async def serving(engine, *, app=None, **options):
    """Serves `create_app(engine, **options)`, or `app`, on the running loop. The engine is the caller's."""
    server = Server(engine._system, app or create_app(engine, **options), options.get("api_key"))
    with ExitStack() as opened:
        # Not pytest's tmp_path, which can be too long for a socket.
        path = f"{opened.enter_context(TemporaryDirectory())}/socket"
        http, tcp = (opened.enter_context(listen_on_tcp("127.0.0.1", 0)) for _ in range(2))
        unix = opened.enter_context(listen_on_unix(path))
        url, address = f"http://127.0.0.1:{http.getsockname()[1]}", f"tcp://127.0.0.1:{tcp.getsockname()[1]}"
        async with server.listening(http, [tcp, unix]):
            yield Served(url=url, tcp=address, unix=f"unix:{path}", server=server)


@dataclass(kw_only=True)
class Command(Doors):
    process: subprocess.Popen
    log_file: Path

    def log(self):
        return [json.loads(line) for line in self.log_file.read_text().splitlines()]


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
