"""Random scenarios against the real scheduler. Replay a seed with `python -m tests.simulation --seed N`."""

import pytest

from tests.simulation import __main__ as command
from tests.simulation.bugs import PLANTED
from tests.simulation.campaign import run_seeds
from tests.simulation.library import KINDS
from tests.simulation.workload import scenario

SEEDS = range(600)
SITUATIONS = {
    *(f"memory: {kind}" for kind in (*KINDS, "none")),
    *(f"cache hit: {kind}" for kind in (*KINDS, "salted")),
    *(f"library: {call}" for call in ("copy", "save", "restore", "failed copy")),
    *(f"abort: {cause}" for cause in ("all cancelled", "with survivors", "for an arrival")),
    *(
        f"{end}: {stage}"
        for end in ("cancelled", "timeout")
        for stage in ("queued", "in prefill", "generating")
    ),
    *(f"error: {cause}" for cause in ("in prefill", "generating", "writer", "poison")),
    *(f"cancel {when}" for when in ("when planned", "when decoded", "after a pause", "crosses the end")),
    *(f"paused for {cause}" for cause in ("cells", "urgent work", "a slow reader")),
    *(f"draft {fate}" for fate in ("accepted", "rejected", "lost")),
    *("cancel waits for the step", "the step was not published", "failed decode: innocents survive"),
    *("group in waves", "named group", "private group", "group requeued", "group ends partly early"),
    *(
        "slots held back for a group",
        "a slot on credit",
        "resumed",
        "slow reader resumes",
        "fills the pool alone",
    ),
    *("prompt scored", "no tokens wanted", "forced tokens", "streams beside a prompt"),
    *(f"{end}: in preparation" for end in ("cancelled", "timeout", "invalid_request", "too_large")),
    *("overloaded: at the door", "results outgrow the budget", "prepared in several quanta"),
    *("a prompt fails its request", "filled"),
    *("paused by its caller", "another priority in its slot"),
    "held with others of its connection",
}


@pytest.fixture(scope="module")
def findings():
    return run_seeds(SEEDS)


def test_no_seed_breaks_a_rule(findings):
    assert findings.failures == {}


def test_seeds_reach_every_situation(findings):
    assert {name for name in SITUATIONS if not findings.reached[name]} == set()


def test_seed_replays_exactly(capsys):
    traces = []
    for _ in range(2):
        command.replay(11)
        traces.append(capsys.readouterr().out)
    assert traces[0] == traces[1]
    assert traces[0].count(" decode ") == len(scenario(11).run().decodes) > 0


@pytest.mark.parametrize("bug", PLANTED)
def test_checkers_catch_a_planted_bug(bug, monkeypatch):
    rule, plant = PLANTED[bug]
    plant(monkeypatch)
    broken = (found for seed in range(1500) for found, _ in run_seeds([seed]).failures.values())
    assert rule in broken
