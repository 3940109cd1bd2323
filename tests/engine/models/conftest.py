import pytest

from tests.support.stand_in_hub import standing_in


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CALLBOARD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def hub(cache, tmp_path, monkeypatch):
    with standing_in(monkeypatch, tmp_path / "huggingface") as hub:
        yield hub
