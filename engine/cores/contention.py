"""How many compute threads the machine has room for.

Compute threads meet at a barrier after every operation, so one that shares its core with other work holds up all
of them. One thread too few costs little, and one too many costs most of the speed.
"""

import math
from typing import NamedTuple

# Below this share of a core, other work is cheaper to put up with than to leave a core to.
_TOLERATED_LOAD = 0.45
_SHORTEST_PATIENCE_SECONDS = 2.0
_LONGEST_PATIENCE_SECONDS = 60.0


class Load(NamedTuple):
    """The mean number of cores in use over `seconds`."""

    seconds: float
    asked: float
    """By our compute threads, had each had a core to itself."""
    ours: float
    """By our compute threads."""
    others: float
    niced: float = 0.0
    """The part of `others` that runs at a low priority, and may give way to us."""


class ThreadLimit:
    """Follows two readings in a row, so that a blip changes nothing."""

    def __init__(self, cores: int) -> None:
        self._cores = self.value = self._last_fit = cores
        self._patience = _SHORTEST_PATIENCE_SECONDS
        self._since_change = 0.0
        self._on_trial = False

    def observe(self, load: Load) -> None:
        self._since_change += load.seconds
        # Where threads outnumber cores each gets a like share, so others want more than they got, as we do.
        share = min(1.0, max(0.25, load.ours / load.asked)) if load.asked > 0.5 else 1.0
        fit = self._fit(load.others / share)
        low, high = sorted((fit, self._last_fit))
        self._last_fit = fit
        if high < self.value:
            failed = self._on_trial and self._since_change < _SHORTEST_PATIENCE_SECONDS
            doubled = min(2 * self._patience, _LONGEST_PATIENCE_SECONDS)
            self._patience = doubled if failed else _SHORTEST_PATIENCE_SECONDS
            self._change(high)
        elif low > self.value:
            self._change(low)
        elif self._since_change >= self._patience and (hope := self._fit(load.others - load.niced)) > max(
            fit, self.value
        ):
            # Only trying tells whether low-priority work gives way.
            self._change(hope, on_trial=True)

    def _fit(self, others: float) -> int:
        return max(1, self._cores - max(0, math.ceil(others - _TOLERATED_LOAD)))

    def _change(self, value: int, on_trial: bool = False) -> None:
        self.value, self._on_trial, self._since_change = value, on_trial, 0.0
