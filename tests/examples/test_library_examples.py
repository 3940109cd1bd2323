"""The examples of the Python API, run as a user would."""

import re
import subprocess
import sys

import pytest

from tests.conftest import CHAT_MODEL, ROOT

EXAMPLES = ROOT / "examples"


def output_of(name):
    command = [sys.executable, EXAMPLES / f"{name}.py", CHAT_MODEL]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("with_asyncio", "What is the capital of Italy? The capital of Italy is Rome."),
        ("with_trio", "The capital of Italy is Rome."),
        ("retrieval", "Where is the spare key?\n  note: The spare key is under the blue flowerpot."),
    ],
)
@pytest.mark.slow
def test_example(name, expected):
    assert expected in output_of(name)


@pytest.mark.slow
def test_requests_that_are_due_sooner_pause_the_report():
    """Either may finish first, since the one that is prepared first keeps the slot for a quantum."""
    output = output_of("custom_policy")
    assert set(re.findall(r"finished the (\w+)", output)) == {"reply", "summary"}
    assert float(re.search(r"paused for (\S+) s", output)[1]) > 0


@pytest.mark.slow
def test_the_voice_loop_fills_the_cache_and_is_interrupted():
    turns = re.findall(r"\[(\w+): (\d+) of (\d+) prompt tokens", output_of("voice_loop"))
    assert turns[0][0] == "cancelled" and turns[1][0] != "cancelled"
    assert all(int(ready) > int(total) / 2 for _, ready, total in turns)
