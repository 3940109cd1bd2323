"""Which goes next, among sequences that cannot share a step.

Equals go round-robin. Less urgent work gets a quarter of the time, so that nothing starves. Changing the adapter
costs time, so each change is followed by a run of steps that makes it worth while.
"""

import math
from collections.abc import Mapping

from .plan import BatchKey

# The most urgent work gets this many seconds for each one that goes to the rest.
URGENT_SHARE = 3
# A run lasts this many times as long as the change of adapter before it.
RUN_FACTOR = 15


class BatchKeyScheduler:
    def __init__(self, switch_seconds: float, head_start: float) -> None:
        self._run_seconds = RUN_FACTOR * switch_seconds
        self._head_start = head_start
        self._line: list[BatchKey] = []
        self._adapter: str | None = None
        self._run_left = 0.0
        self._owed_to_urgent = 0.0
        self._most_urgent = math.inf
        self._serves_urgent = True

    def choose(self, priorities: Mapping[BatchKey, int]) -> BatchKey:
        """Takes each waiting key's most urgent priority. `account` follows the step."""
        most_urgent = min(priorities.values())
        if most_urgent < self._most_urgent:
            self._owed_to_urgent, self._run_left = self._head_start, 0.0
        self._most_urgent = most_urgent
        # Newcomers go behind those that wait, and before the one that has just run.
        newcomers = [key for key in priorities if key not in self._line]
        line = [key for key in self._line[:-1] + newcomers + self._line[-1:] if key in priorities]
        eligible = [key for key in line if self._run_left <= 0 or not self._switches(key)] or line
        urgent = [key for key in eligible if priorities[key] == most_urgent]
        rest = [key for key in eligible if priorities[key] > most_urgent]
        self._serves_urgent = bool(urgent) and (self._owed_to_urgent > 0 or not rest)
        chosen = urgent[0] if self._serves_urgent else rest[0]
        self._line = [*(key for key in line if key != chosen), chosen]
        if self._switches(chosen):
            self._adapter, self._run_left = chosen.adapter, self._run_seconds
        return chosen

    def account(self, seconds: float) -> None:
        self._run_left -= seconds
        owed = self._owed_to_urgent + (-seconds if self._serves_urgent else URGENT_SHARE * seconds)
        self._owed_to_urgent = max(0.0, owed)

    def _switches(self, key: BatchKey) -> bool:
        return key.work != "encode" and key.adapter != self._adapter
