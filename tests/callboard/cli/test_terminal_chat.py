"""`callboard chat`, typed at through a terminal."""

import os
import pty
import re
import select
import subprocess
import sys
from contextlib import contextmanager

import pytest

from callboard.testing import ScriptedEngine
from tests.conftest import CHAT_MODEL
from tests.support.probes import PATIENCE, wait_until
from tests.support.serving import START_SECONDS
from tests.support.sites import recording, site

CHAT = [sys.executable, "-m", "callboard", "chat"]
# Makes the terminal the child's own, so that Ctrl-C is a signal. A background job would inherit it as ignored.
LOGIN = (
    "import os, signal, sys; os.login_tty(0); signal.signal(signal.SIGINT, signal.SIG_DFL);"
    "os.execv(sys.argv[1], sys.argv[1:])"
)
PROMPT = r"\n[^\n]*> $"


class Terminal:
    def __init__(self, descriptor, process):
        self._descriptor = descriptor
        self.process = process

    def type(self, keys, until=PROMPT, seconds=PATIENCE):
        os.write(self._descriptor, keys.encode())
        output = b""
        while not re.search(until, output.decode(errors="replace")):
            assert select.select([self._descriptor], [], [], seconds)[0], output
            output += os.read(self._descriptor, 4096)
        return output.decode()


@contextmanager
def terminal(*flags):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-c", LOGIN, *CHAT, *flags]
    with subprocess.Popen(command, stdin=theirs, env={**os.environ, "TERM": "xterm"}) as process:
        os.close(theirs)
        try:
            session = Terminal(ours, process)
            session.type("", seconds=START_SECONDS)
            yield session
        finally:
            process.kill()
            os.close(ours)


@pytest.mark.slow
def test_ctrl_c_stops_a_real_answer_and_keeps_the_conversation():
    with terminal("-m", CHAT_MODEL, "-t", "1", "--temperature", "0") as chat:
        chat.type(
            "My dog is called Biscuit. Write a long story about a lighthouse.\n", until=r"\x1b\[K(\w+\W+){4}"
        )
        assert "Stopped." in chat.type("\x03")
        assert "Biscuit" in chat.type("What is my dog called?\n", until=f"Biscuit|{PROMPT}")
        chat.type("\x03")
        chat.type("\x04", until="\n")
        assert chat.process.wait(60) == 0


@pytest.mark.slow
def test_against_a_server():
    engine, prompts = recording("partly " * 40, "Hi \x1b]0;title\x07there", token_delay=0.02, ctx_size=512)
    with (
        site(engine, api_key="key") as url,
        terminal("--connect", url, "--api-key", "key", "--system", "Obey") as chat,
    ):
        chat.type("One\n", until="partly")
        assert "Stopped." in chat.type("\x03")
        assert "Ctrl-D leaves" in chat.type("\x03")
        assert "/new starts again" in chat.type("x" * 600 + "\n", until=r"(?s)context.*" + PROMPT)
        assert "Hi ]0;titlethere" in chat.type("Two\\\nlines\n")
        assert re.search(r"Obey.*One.*partly.*Two\nlines", prompts[-1], re.DOTALL)
        assert "xxx" not in prompts[-1]
        wait_until(lambda: all(slot.state == "idle" for slot in engine.status().slots))
        chat.type("/new\n")
        chat.type("Three\n")
        assert "Obey" in prompts[-1] and "One" not in prompts[-1]
        chat.type("/exit\n", until="\n")
        assert chat.process.wait(60) == 0


@pytest.mark.slow
def test_in_a_pipe_it_prints_only_answers():
    with site(ScriptedEngine(["A", "B"])) as url:
        result = subprocess.run(
            [*CHAT, "--connect", url], input=b"a\xff\n\nb", capture_output=True, timeout=60
        )
    assert (result.returncode, result.stdout, result.stderr) == (0, b"A\nB\n", b"")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--connect", "unix:missing.sock"], "could not connect"),
        (["--connect", "unix:missing.sock", "-m", "a.gguf"], "the server has chosen"),
        (["-m", "./missing.gguf"], "missing.gguf"),
    ],
)
@pytest.mark.slow
def test_mistakes_get_a_message(flags, cause, tmp_path):
    result = subprocess.run(
        [*CHAT, *flags], input="", capture_output=True, text=True, cwd=tmp_path, timeout=60
    )
    assert result.returncode and cause in result.stderr and "Traceback" not in result.stderr
