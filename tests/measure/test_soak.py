import pytest

from tests.measure.soak import soak


@pytest.mark.slow
def test_a_short_soak(tiny, monkeypatch):
    monkeypatch.setattr("tests.measure.soak.PATIENCE", 120)
    figures = soak(tiny(), seconds=10, clients=200)
    assert all(figures["overloaded"][name] for name in ("finished", "disconnected", "refused with 400"))
    assert figures["working"]["finished"] and figures["pauses"]
