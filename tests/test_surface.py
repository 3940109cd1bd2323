from tests import surface


def test_nothing_that_was_released_has_gone():
    assert surface.recorded() - set(surface.lines()) == set()


def test_nothing_became_public_by_accident():
    assert set(surface.lines()) - surface.recorded() == set(), "if this is meant, run python -m tests.surface"
