"""Summaries of repeated measurements."""

from collections.abc import Collection
from math import ceil
from statistics import median

from msgspec import Struct


class Spread(Struct, frozen=True):
    median: float
    low: float
    high: float
    count: int


def spread(values: Collection[float]) -> Spread:
    return Spread(median(values), min(values), max(values), len(values))


def percentile(values: Collection[float], rank: float) -> float:
    """By nearest rank, so that the result is a value that was really seen."""
    return sorted(values)[max(ceil(rank * len(values) / 100), 1) - 1]
