"""The times that follow from `step_budget`."""

from typing import NamedTuple, Self

from ..costs import LONGEST_STEP_SECONDS


class StepTimes(NamedTuple):
    """All in seconds."""

    prefill: float
    """What a step may spend on each waiting prompt while streams wait."""
    longest_step: float
    """The cap on that for a burst of prompts, and the length of a step that keeps no stream waiting."""
    sampling: float
    """What a step may spend on masks and sampling."""
    slow_mask: float
    """A single mask that takes longer goes to another thread."""
    encoding: float
    """One step of the image encoder. It cannot be aborted, so this bounds the delay of a cancel."""
    arrival: float
    """What an arrival waits for the running step. A step that would take longer is aborted."""
    ahead: float
    """A step of work ahead, where it cannot be aborted."""
    delivery: float
    """The longest that a stream's tokens wait to share a wake-up of the loop."""

    @classmethod
    def of(cls, step_budget: float) -> Self:
        return cls(
            prefill=step_budget,
            longest_step=max(step_budget, LONGEST_STEP_SECONDS),
            sampling=step_budget,
            # Handing over anything quicker than 20 ms would cost about as much as it saves.
            slow_mask=max(0.02, step_budget / 2),
            encoding=min(step_budget, 0.1),
            arrival=step_budget,
            ahead=step_budget / 2,
            delivery=step_budget,
        )
