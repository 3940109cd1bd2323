"""Bounds how deep definitions that refer to each other can lead.

llguidance follows references on the native stack, and a stack overflow kills the process.
"""

from collections.abc import Mapping, Set
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter


def acyclic_depths(heights: Mapping[str, int], references: Mapping[str, Set[str]]) -> dict[str, int]:
    """The depth of each definition that leads to no recursion, given the height of each by itself."""
    order = TopologicalSorter(references)
    with suppress(CycleError):
        order.prepare()
    depths: dict[str, int] = {}
    while ready := order.get_ready():
        for name in ready:
            depths[name] = heights[name] + max((depths[other] for other in references[name]), default=0)
        order.done(*ready)
    return depths


def greatest_depth(heights: Mapping[str, int], references: Mapping[str, Set[str]]) -> int:
    """At worst, a path passes once through every recursive definition and then down the deepest other."""
    depths = acyclic_depths(heights, references)
    return max(depths.values(), default=0) + sum(heights[name] for name in heights if name not in depths)
