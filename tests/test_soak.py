from tests.soak import soak


def test_a_short_soak(tiny):
    figures = soak(tiny(), seconds=12, clients=200)
    assert all(figures[name] for name in ("finished", "disconnected", "refused with 400", "pauses"))
