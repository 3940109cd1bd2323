"""`callboard serve`, as a process with the real model."""

import io
import json
import os
import signal
import socket
import subprocess
import sys
from tempfile import TemporaryDirectory

import anyio
import click
import httpx
import msgspec
import pytest
from click.testing import CliRunner

from callboard import Client, InvalidRequestError, Limits, UnavailableError
from callboard.cli import main
from callboard.cli.engine_options import EngineCommand, engine_options
from callboard.cli.logs import LoadingProgress
from callboard.cli.serve import serve
from tests.conftest import EMBEDDING_MODEL
from tests.support.peers import PATIENCE, eventually, peer
from tests.support.serving import serve_command

pytestmark = pytest.mark.anyio
AS_ON_WINDOWS = """
import asyncio, socket, sys
import psutil  # Its Linux half needs what is taken away here.

sys.modules["resource"] = None
del socket.AF_UNIX, asyncio.SelectorEventLoop.add_signal_handler
pair = socket.socketpair
socket.socketpair = lambda family=1, *rest: pair(family, *rest)
"""


@pytest.fixture
def anyio_backend():
    """The server is another process, so the loop of the test makes no difference to it."""
    return "asyncio"


def get(url):
    return httpx.get(url, trust_env=False, timeout=PATIENCE)


def failure_of(*flags, env=None):
    command = [sys.executable, "-m", "callboard", "serve", "--threads", "1", *flags]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=PATIENCE, env={**os.environ, **(env or {})}
    )
    assert done.returncode and "Traceback" not in done.stderr
    return done.stderr


async def exit_code(server):
    return await anyio.to_thread.run_sync(server.process.wait, PATIENCE)


async def test_flags_take_effect_and_sigterm_lets_open_requests_finish(tmp_path):
    (template := tmp_path / "template").write_text("{% for m in messages %}[{{ m.content }}]{% endfor %}")
    flags = ["-np", 3, "-c", 512, "-ngl", 0, "--chat-template-file", template, "--min-priority", 0]
    env = {"CALLBOARD_API_KEY": "hunter2"}
    with (
        TemporaryDirectory() as folder,
        serve_command(*flags, "--protocol-port", 0, "--socket", f"{folder}/s", env=env) as server,
    ):
        assert [get(server.url + path).status_code for path in ("/health", "/", "/slots")] == [200, 200, 401]
        async with Client(server.unix, api_key="hunter2") as client:
            assert (client.model.slots, client.model.ctx_size) == (3, 512)
            assert await client.apply_template([{"role": "user", "content": "Hi"}]) == "[Hi]"
            with pytest.raises(InvalidRequestError, match="priority"):
                await client.complete("Hi", priority=-1)
            async with client.stream(prompt="A private matter", max_tokens=40, ignore_eos=True) as stream:
                server.process.terminate()
                assert (await stream.reply()).usage.completion_tokens == 40
        assert await exit_code(server) == 0
        assert not os.listdir(folder)
        log = server.log()
    assert [each["completion_tokens"] for each in log if each.get("outcome") == "done"][-1] == 40
    assert "private" not in json.dumps(log) and "hunter2" not in json.dumps(log)
    assert {each["level"] for each in log} == {"info"}


async def test_the_drain_has_a_deadline_that_a_deaf_client_cannot_extend():
    with serve_command("-c", 4096, "--drain-seconds", 0.2, "--protocol-port", 0) as server:
        async with Client(server.url) as client, peer(server) as deaf:
            await deaf.send(type="tokenize", id="a", input="1" * 1_000_000)
            await deaf.stream.receive(1)
            async with client.stream(prompt="Once", ignore_eos=True) as stream:
                server.process.send_signal(signal.SIGINT)
                with pytest.raises(UnavailableError, match="engine is closed"):
                    await stream.reply()
            assert await exit_code(server) == 0


async def test_health_fails_while_draining_and_a_second_signal_aborts():
    with serve_command("-c", 4096, "--drain-seconds", 600) as server:
        async with Client(server.url) as client, client.stream(prompt="Once", ignore_eos=True):
            server.process.terminate()
            await eventually(lambda: get(f"{server.url}/health").status_code == 503)
            with pytest.raises(UnavailableError, match="shutting down"):
                await client.complete("Hi")
            server.process.terminate()
            assert await exit_code(server) == 128 + signal.SIGTERM


def test_a_taken_port_is_reported_before_the_model_is_looked_at():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        message = failure_of("--model", "./missing.gguf", "--port", str(port))
    assert f"cannot listen on 127.0.0.1:{port}" in message and "in use" in message


def test_a_bad_model_is_reported_and_an_open_address_may_be_allowed():
    message = failure_of("--model", "./missing.gguf", "--host", "0.0.0.0", "--no-api-key", "--port", "0")
    assert "missing.gguf" in message and "key" not in message


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--ctx-size", "2"], "ctx_size"),
        (["--max-queue", "0"], "--max-queue"),
        (["--max-send-seconds", "nan"], "--max-send-seconds"),
        (["--api-key", ""], "empty"),
        (["--api-key", "secret\n"], "newline"),
        (["--no-speculation", "-md", "x"], "speculation"),
        (["--adapter", "org/repo"], "NAME=SOURCE"),
        (["--adapter", "a=x", "--adapter", "a=y"], "two adapters"),
        (["--max-tokens", "0"], "--max-tokens"),
        (["--authenticate", "json:nothing"], "cannot be imported"),
    ],
)
def test_a_bad_flag_is_a_usage_error(flags, cause):
    result = CliRunner().invoke(main, ["serve", *flags])
    assert result.exit_code == 2 and cause in result.output


@pytest.mark.parametrize(("total", "shown"), [(4_000_000, "25%"), (0, "1.00MB")])
def test_a_download_that_began_without_a_size_shows_its_progress(monkeypatch, total, shown):
    monkeypatch.setattr(sys, "stderr", terminal := io.StringIO())
    terminal.isatty = lambda: True
    with LoadingProgress() as progress:
        progress("Downloading", 0, 0)
        progress("Downloading", 1_000_000, total)
        progress._bar.refresh()
    assert shown in terminal.getvalue()


def test_flags_that_name_a_file_belong_to_the_model_before_them():
    command = click.command(cls=EngineCommand)(engine_options(lambda engine_arguments: engine_arguments))
    flags = "--mmproj eye -m a --adapter x=1 -fa off -m b --adapter x=2 -md small -cram 100 -m b"
    first, second = command.main(flags.split(), standalone_mode=False)
    both = {"flash_attention": False, "cache_ram": 50}
    assert first.items() >= {"model": "a", "projector": "eye", "adapters": {"x": "1"}, **both}.items()
    assert second.items() >= {"model": "b", "draft_model": "small", "adapters": {"x": "2"}, **both}.items()
    assert "draft_model" not in first and "projector" not in second


@pytest.mark.slow
async def test_several_models_without_what_windows_lacks(tiny, tmp_path):
    """One is missing, the others are unloaded when idle, and a key has a tenant."""
    (tmp_path / "tenants.py").write_text("find = {'k': 'ann'}.get")
    (tmp_path / "sitecustomize.py").write_text(AS_ON_WINDOWS)
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    flags = [
        "-m",
        tmp_path / "missing.gguf",
        "-m",
        EMBEDDING_MODEL,
        "--idle-unload",
        0.1,
        "--protocol-port",
        0,
    ]
    with serve_command(*flags, "--authenticate", "tenants:find", model=tiny(), env=env) as server:
        await eventually(lambda: server.log_file.read_text().count("model unloaded") == 2)
        assert get(f"{server.url}/health").json() == {"status": "degraded"}
        async with Client(server.tcp, api_key="k") as client:
            assert (await client.complete("Hi", max_tokens=3, ignore_eos=True)).usage.completion_tokens == 3
            assert len((await client.embed(["Hi"]))[0]) == 384
            with pytest.raises(UnavailableError, match=r"missing\.gguf"):
                await client.complete("Hi", model="missing.gguf")
        server.process.terminate()
        assert await exit_code(server) == 0
        assert [each["event"] for each in server.log() if each["level"] == "error"] == [
            "model failed to load"
        ]
    assert "no Unix sockets" in failure_of("--port", "0", "--socket", "s", env=env)


def test_every_limit_is_a_described_flag():
    described = {option.name for option in serve.params if option.help}
    assert {field.name for field in msgspec.structs.fields(Limits)} <= described


def test_help_lists_the_commands():
    listed = CliRunner().invoke(main, ["--help"]).output.partition("Commands:")[2]
    assert [line.split()[0] for line in listed.strip().splitlines()] == [
        "serve",
        "chat",
        "pull",
        "list",
        "rm",
        "doctor",
        "bench",
        "schema",
    ]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--host", "0.0.0.0", "--port", "0"], "--no-api-key"),
        (["--no-api-key", "--api-key", "k"], "contradicts"),
        (["--chat-template-kwargs", "[1]"], "JSON object"),
    ],
)
def test_a_server_does_not_start_with_these(flags, cause):
    assert cause in failure_of("--model", "./missing.gguf", *flags)
