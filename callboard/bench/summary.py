"""Reduces runs to medians and ratios."""

from dataclasses import dataclass
from statistics import median
from typing import Literal, get_args

from .results import Results, Side
from .rows import MIN_PROOF, ROWS, Row
from .stats import Spread, spread

Flaw = Literal["failed", "void", ""]
"""`failed`: the subject broke in some run. `void`: a side did not do the task."""


@dataclass(frozen=True)
class Summary:
    row: Row
    sides: dict[Side, Spread]
    ratio: Spread | None
    """The subject's median over the peer's, with the range of the pairs' own ratios."""
    flaw: Flaw


def summarise(results: Results) -> list[Summary]:
    summaries = (_summarise(results, row) for row in ROWS)
    return [each for each in summaries if each.sides or each.flaw]


def _summarise(results: Results, row: Row) -> Summary:
    samples = {side: results.samples(row.metric, side) for side in get_args(Side)}
    own, peer = samples["subject"], samples["peer"]
    pairs = own.keys() & peer.keys()
    ratio = None
    if pairs:
        # The two runs of a pair saw much the same machine, so a run without its partner is left out.
        own = samples["subject"] = {pair: own[pair] for pair in pairs}
        peer = samples["peer"] = {pair: peer[pair] for pair in pairs}
    if pairs and all(peer.values()):
        ratios = [own[pair] / peer[pair] for pair in pairs]
        ratio = Spread(median(own.values()) / median(peer.values()), min(ratios), max(ratios), len(pairs))
    sides = {side: spread(values.values()) for side, values in samples.items() if values}
    return Summary(row, sides, ratio, _flaw(results, row))


def _flaw(results: Results, row: Row) -> Flaw:
    if any(row.workload in run.errors for run in results.runs if run.side == "subject"):
        return "failed"
    compared = [run for run in results.runs if run.side in ("subject", "peer") and row.metric in run.metrics]
    return "void" if row.proof and any(run.metrics.get(row.proof, 0) < MIN_PROOF for run in compared) else ""
