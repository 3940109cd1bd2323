"""The code of the tutorial and the README, run as a reader would."""

import re
import subprocess
import sys

import pytest

from tests.conftest import CHAT_MODEL, ROOT


@pytest.fixture
def python(tmp_path):
    """Runs Python in a folder that has the tutorial's files."""
    tutorial = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    blocks = re.findall(r'```python title="(.+?)"\n(.*?)```', tutorial, re.DOTALL)
    assert len(blocks) == tutorial.count("```python")
    for name, code in blocks:
        with (tmp_path / name).open("a", encoding="utf-8") as file:
            file.write(code)

    def run(*arguments, input=""):
        result = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, input=input, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


def test_the_tutorials_tests_pass(python):
    assert "2 passed" in python("-m", "pytest")


@pytest.mark.slow
def test_the_help_desk_answers_and_sorts_its_tickets(python):
    _, *answer, moods = python("desk.py", CHAT_MODEL, input="Where is order 17?\n").splitlines()
    assert "".join(answer).strip()
    assert len(re.findall(r": '(happy|unhappy)'", moods)) == 3


@pytest.mark.slow
def test_the_readmes_example_runs(python):
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    assert python("-c", code.replace("HuggingFaceTB/SmolLM2-360M-Instruct", CHAT_MODEL)).strip()
