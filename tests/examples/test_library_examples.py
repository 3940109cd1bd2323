"""The examples of the Python API, run as a user would."""

import subprocess
import sys

import pytest

from tests.conftest import CHAT_MODEL, ROOT

EXAMPLES = ROOT / "examples"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("with_asyncio", "What is the capital of Italy? The capital of Italy is Rome."),
        ("with_trio", "The capital of Italy is Rome."),
        ("custom_policy", "finished 4 tokens\nfinished 24 tokens\nfinished 48 tokens"),
        ("retrieval", "Where is the spare key?\n  note: The spare key is under the blue flowerpot."),
    ],
)
@pytest.mark.slow
def test_example(name, expected):
    command = [sys.executable, EXAMPLES / f"{name}.py", CHAT_MODEL]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr) == (0, "")
    assert expected in result.stdout
