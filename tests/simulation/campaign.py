"""Runs seeds, and says what they reached and which failed."""

from collections import Counter
from typing import NamedTuple

from . import disk, keyed, workload
from .checks import Violation
from .library import Misuse
from .situations import situations

# A slow encoder can take over 10,000 short steps for the waves of one request.
MAX_STEPS = 30_000
SCENARIOS = {"plain": workload.scenario, "keyed": keyed.scenario, "disk": disk.scenario}


class Findings(NamedTuple):
    failures: dict
    """For each seed that failed, the rule that it broke and how."""
    reached: Counter
    steps: int


def run_seeds(seeds, kind="plain"):
    failures, reached, steps = {}, Counter(), 0
    for seed in seeds:
        if (world := SCENARIOS[kind](seed)) is None:
            continue
        try:
            world.run(MAX_STEPS)
        except Violation as violation:
            failures[seed] = (violation.rule, str(violation.args[1]))
        except (Misuse, Exception) as error:
            failures[seed] = ("crash", repr(error))
        else:
            reached.update(situations(world))
        steps += len(world.steps)
    return Findings(failures, reached, steps)
