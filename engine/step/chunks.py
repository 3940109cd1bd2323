"""How many tokens of prompt to put in a step.

A chunk is the largest power of two that fits the time allowed, and at least the size that the library's kernels are
efficient at. Two kinds of machine call for another: one whose larger batches have proved far cheaper, as when weights
are uploaded for each batch, and one so slow that the efficient size would stall everyone for seconds.
"""

from typing import NamedTuple

from ..backend import Traits
from ..costs import StepCosts

# Past the time allowed, each doubling of a chunk has to bring a token's cost down to this fraction.
_BULK_DISCOUNT = 0.75
_STALL_SECONDS = 4.0
_SMALLEST_SIZE = 16


class Situation(NamedTuple):
    start: int
    """Where the prompt continues."""
    seconds: float
    """How long the step may be."""
    tokens: int = 0
    """A chunk of this size is allowed however long it takes."""
    beside: int = 0
    """The streams' tokens in the same step."""
    stall_seconds: float = _STALL_SECONDS
    """An efficient chunk that takes longer is made smaller all the same."""


def chunk_size(at: Situation, traits: Traits, costs: StepCosts) -> int:
    def seconds(size: int) -> float:
        return costs.seconds(size + at.beside, at.start + size / 2)

    size = min(traits.efficient_batch, traits.max_batch)
    while 2 * size <= traits.max_batch and (2 * size <= at.tokens or seconds(2 * size) <= at.seconds):
        size *= 2
    larger, needed = size, seconds(size) / size
    while (larger := 2 * larger) <= traits.max_batch:
        needed *= _BULK_DISCOUNT
        if costs.has_measured(larger + at.beside) and seconds(larger) / larger <= needed:
            size, needed = larger, seconds(larger) / larger
    # Where a decode cannot be aborted, no lone prompt gets long chunks, so the next size is measured here, once.
    is_next_unknown = costs.has_measured(size + at.beside) and not costs.has_measured(2 * size + at.beside)
    if (
        is_next_unknown
        and not traits.abortable
        and 2 * size <= traits.max_batch
        and seconds(size) > at.seconds
    ):
        return 2 * size
    # The half is asked too, since it is what gets measured from here on. So one stall does not keep chunks small.
    while max(at.tokens, _SMALLEST_SIZE) < size <= traits.efficient_batch:
        if min(seconds(size), 2 * seconds(size // 2)) <= max(at.seconds, at.stall_seconds):
            break
        size //= 2
    return size


def chunk_size_ahead(start: int, seconds: float, traits: Traits, costs: StepCosts) -> int:
    """Work ahead gives way at once. An abort loses the chunk, and where there is none, an arrival waits for it."""
    size = min(traits.efficient_batch, traits.max_batch) if traits.abortable else 1
    while 2 * size <= traits.max_batch and costs.seconds(2 * size, start + size) <= seconds:
        size *= 2
    return size
