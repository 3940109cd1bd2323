"""Turns runs into medians, ratios and verdicts."""

from dataclasses import dataclass
from typing import Literal, get_args

from .results import Results, Side
from .rows import MIN_PROOF, ROWS, Row, Target
from .stats import Spread, spread

Verdict = Literal["met", "missed", "failed", "void", ""]
"""`failed`: the subject broke in some run. `void`: a side did not do the task. Empty: nothing to judge."""


@dataclass(frozen=True)
class Comparison:
    """`value` is what the target bounds. A row without a target still gets its ratio to the peer."""

    target: Target | None
    value: Spread | None
    verdict: Verdict


@dataclass(frozen=True)
class Summary:
    row: Row
    sides: dict[Side, Spread]
    comparisons: list[Comparison]


def summarise(results: Results) -> list[Summary]:
    summaries = (_summarise(results, row) for row in ROWS)
    return [each for each in summaries if each.sides or any(c.verdict for c in each.comparisons)]


def _summarise(results: Results, row: Row) -> Summary:
    samples = {side: results.samples(row.metric, side) for side in get_args(Side)}
    sides = {side: spread(values.values()) for side, values in samples.items() if values}
    comparisons = [_judge(results, row, target) for target in row.targets]
    return Summary(row, sides, comparisons or [Comparison(None, _compare(results, row, "peer"), "")])


def _compare(results: Results, row: Row, against: Side | None, excess: bool = False) -> Spread | None:
    """Pair by pair: the two runs of a pair saw much the same machine, and two medians need not have."""
    own = results.samples(row.metric, "subject")
    if against is None:
        values = list(own.values())
    else:
        other = results.samples(row.metric, against)
        pairs = [(own[pair], other[pair]) for pair in own if pair in other]
        values = [a - b for a, b in pairs] if excess else [a / b for a, b in pairs if b]
    return spread(values) if values else None


def _judge(results: Results, row: Row, target: Target) -> Comparison:
    value = _compare(results, row, target.against, target.excess)
    if any(row.workload in run.errors for run in results.runs if run.side == "subject"):
        return Comparison(target, value, "failed")
    if value is None:
        return Comparison(target, None, "")
    compared: list[Side] = ["subject", target.against or "subject"]
    if row.proof and not all(_proven(results, row.proof, side) for side in compared):
        return Comparison(target, value, "void")
    return Comparison(target, value, "met" if target.holds(value.median) else "missed")


def _proven(results: Results, proof: str, side: Side) -> bool:
    return min(results.samples(proof, side).values(), default=0) >= MIN_PROOF
