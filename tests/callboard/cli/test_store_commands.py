"""`callboard pull`, `list` and `rm`, against a stand-in for the hub."""

import anyio
import pytest
from click.testing import CliRunner
from huggingface_hub import constants

from callboard import Engine
from callboard.cli import main
from tests.support.stand_in_hub import gguf, standing_in


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setenv("CALLBOARD_CACHE", str(tmp_path / "ours"))
    monkeypatch.setattr("callboard.cli.store.configure_logging", lambda level: None)
    with standing_in(monkeypatch, tmp_path / "hub") as hub:
        yield hub


def run(*words, exit_code=0):
    result = CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


def rows(output):
    return [line.split() for line in output.splitlines()[1:]]


def test_what_is_pulled_is_listed_and_only_what_is_named_is_removed(hub):
    assert "No model" in run("list")
    hub.offer("m-Q4_0.gguf", "m-Q8_0.gguf")
    assert "m-Q8_0.gguf" in run("pull", "org/repo:Q4_0", "org/repo:Q8_0")
    size = f"{len(gguf('m-Q4_0.gguf')) / 1000:.2f}kB"
    assert rows(run("list")) == [["org/repo:Q4_0", "downloaded", size], ["org/repo:Q8_0", "downloaded", size]]
    assert "org/repo:Q4_0, org/repo:Q8_0" in run("rm", "org/repo", exit_code=1)
    assert "Removed org/repo:Q4_0" in run("rm", "org/repo:Q4_0")
    assert [row[0] for row in rows(run("list"))] == ["org/repo:Q8_0"]
    assert "org/other" in run("pull", "org/other", exit_code=1)


def test_a_pull_says_whether_it_updated_and_whether_it_could_look(hub, monkeypatch):
    hub.offer("m.gguf")
    assert "updated" not in run("pull", "org/repo") + run("pull", "org/repo")
    hub.commit({"m.gguf": gguf("new")})
    assert "was updated" in run("pull", "org/repo")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "may be out of date" in run("pull", "org/repo")


def test_the_list_shows_a_prompt_cache(hub, tiny, tmp_path):
    async def compute_a_prompt():
        async with Engine(tiny(), threads=1, cache_dir=folder) as engine:
            await engine.complete([97, 98, 99] * 500, max_tokens=1)

    (folder := tmp_path / "prompts").mkdir()
    assert "holds no prompts" in run("list", "--cache-dir", folder)
    anyio.run(compute_a_prompt)
    model, tokens, *_ = rows(run("list", "--cache-dir", folder))[-1]
    assert model == "tiny.gguf" and int(tokens.replace(",", "")) > 1000
