"""Starts and stops the servers under test, on loopback."""

import asyncio
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile

import psutil

from .catalog import Group
from .client import BenchError, Client
from .results import Side

# A first start of a large model includes its trial.
_START_SECONDS = 900
_STOP_SECONDS = 5
_SIDE_FLAGS = {
    "peer": [],
    "tuned": ["-b", "64", "-ub", "64"],
    "ngram": ["--spec-type", "ngram-simple"],
    "reuse": ["--cache-reuse", "32"],
}


def own_command(group: Group, model: Path, threads: int) -> list[str]:
    command = [sys.executable, "-m", "callboard", "serve", "--model", str(model), "--threads", str(threads)]
    if not group.embedding:
        command += ["--slots", str(group.slots), "--ctx-size", str(group.ctx_size)]
    return command if group.speculation else [*command, "--no-speculation"]


def peer_command(program: Path, side: Side, group: Group, model: Path, threads: int) -> list[str]:
    command = [str(program), "-m", str(model), "-t", str(threads)]
    if not group.embedding:
        command += ["-np", str(group.slots), "-c", str(group.ctx_size), "--kv-unified"]
    return [*command, *group.peer_flags, *_SIDE_FLAGS[side]]


def peer_version(program: Path) -> str:
    try:
        done = subprocess.run([program, "--version"], capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError) as error:
        raise BenchError(f"the peer does not run: {error}") from None
    lines = (done.stdout + done.stderr).splitlines()
    return next((line.removeprefix("version:").strip() for line in lines if line.startswith("version:")), "")


@dataclass
class Server:
    client: Client
    process: subprocess.Popen[bytes]

    def resident_mb(self) -> float:
        try:
            root = psutil.Process(self.process.pid)
            return sum(each.memory_info().rss for each in [root, *root.children(recursive=True)]) / 1e6
        except psutil.Error as error:
            raise BenchError(f"the server's memory cannot be read: {error}") from None


@contextmanager
def serving(command: list[str]) -> Iterator[Server]:
    port = _free_port()
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    # llama-server takes settings from these, and they would not show in the results.
    env = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    with TemporaryFile() as log:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env)
        try:
            server = Server(Client(f"http://127.0.0.1:{port}"), process)
            if not asyncio.run(_becomes_healthy(server)):
                log.seek(0)
                raise BenchError(f"the server did not start: {log.read()[-600:].decode(errors='replace')}")
            yield server
        finally:
            _stop(process)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


async def _becomes_healthy(server: Server) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(_START_SECONDS):
            while server.process.poll() is None:
                with suppress(BenchError):
                    await server.client.fetch("/health")
                    return True
                await asyncio.sleep(0.05)
    return False


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
    finally:
        process.kill()
        process.wait()
