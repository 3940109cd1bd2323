"""How often steps that only continue streams may wake the event loop.

With a compute thread on every core, each iteration of the loop stalls them all, which costs a quick step a twentieth of
its time. So wake-ups come from a token bucket. Pauses between requests fill it, and under light load every token goes
out at once. Under sustained load it runs dry, and a few steps share each wake-up.
"""

import math

# What the bucket holds, and what a wake-up takes from it for each stream that it serves.
_CAPACITY_SECONDS = 4.0
_SECONDS_PER_STREAM = 0.025


class WakeUps:
    def __init__(self, longest_wait: float) -> None:
        self._longest_wait = longest_wait
        self._full_at = -math.inf

    def can_wait_until(self, time: float) -> bool:
        return time < self._full_at - _CAPACITY_SECONDS

    def take(self, now: float, streams: int) -> None:
        cost = min(self._longest_wait, _SECONDS_PER_STREAM * max(2, streams))
        self._full_at = min(max(self._full_at, now), now + _CAPACITY_SECONDS) + cost
