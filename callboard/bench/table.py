"""The report as a Markdown table that also reads well in a terminal."""

from collections import Counter
from collections.abc import Iterator
from typing import get_args

from .results import Results, Side
from .rows import MIN_PROOF, Row, number, quantity
from .summary import Comparison, Summary, summarise


def render_table(results: Results) -> str:
    summaries = summarise(results)
    sides = [side for side in get_args(Side) if any(side in each.sides for each in summaries)]
    header = ["Workload", "Measure", *map(results.label, sides), "Ratio (range)", "Runs", "Target", "Result"]
    lines = [line for each in summaries for line in _lines(results, each, sides)]
    return "\n".join([results.setting(), "", *_align(header, lines), "", *_notes(results, summaries)]).strip()


def _lines(results: Results, summary: Summary, sides: list[Side]) -> Iterator[list[str]]:
    row, measured = summary.row, summary.sides
    start = [row.workload, row.title]
    start += [quantity(measured[side].median, row.unit) if side in measured else "" for side in sides]
    for index, comparison in enumerate(summary.comparisons):
        if index and comparison.value is None:
            continue
        counted = comparison.value or measured.get("subject")
        judgement = [
            str(counted.count) if counted else "",
            _target(results, row, comparison),
            comparison.verdict,
        ]
        yield [*([""] * len(start) if index else start), _value(row, comparison), *judgement]


def _value(row: Row, comparison: Comparison) -> str:
    value, target = comparison.value, comparison.target
    if value is None:
        return ""
    if target and target.against is None:
        return f"({quantity(value.low, row.unit)} to {quantity(value.high, row.unit)})" * (
            value.low < value.high
        )
    if target and target.excess:
        return f"{value.median:+.0f} {row.unit}" + f" ({value.low:+.0f} to {value.high:+.0f})" * (
            value.count > 1
        )
    return number(value.median) + f" ({number(value.low)} to {number(value.high)})" * (value.count > 1)


def _target(results: Results, row: Row, comparison: Comparison) -> str:
    target = comparison.target
    if target is None or not comparison.verdict:
        return ""
    if target.against is None:
        return f"{target.sign} {quantity(target.bound, row.unit)}"
    if target.excess:
        return f"{target.sign} {target.bound:+g} {row.unit}"
    return f"{target.sign} {target.bound:g}" + f" of {results.label(target.against)}" * (
        target.against != "peer"
    )


def _align(header: list[str], lines: list[list[str]]) -> Iterator[str]:
    columns = [column for column in zip(header, *lines, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    padded = [[cell.ljust(width) for cell in column] for column, width in zip(columns, widths, strict=True)]
    for index, line in enumerate(zip(*padded, strict=True)):
        yield f"| {' | '.join(line)} |"
        if index == 0:
            yield f"| {' | '.join('-' * width for width in widths)} |"


def _notes(results: Results, summaries: list[Summary]) -> Iterator[str]:
    verdicts = Counter(c.verdict for each in summaries for c in each.comparisons if c.verdict)
    if verdicts:
        yield f"{verdicts['met']} of {verdicts.total()} targets met. Figures are medians."
    for side in get_args(Side)[2:]:
        if counts := sorted({each.sides[side].count for each in summaries if side in each.sides}):
            runs = " or ".join(map(str, counts))
            yield f"{results.label(side)} is llama-server with that setting. Runs for each row: {runs}."
    if verdicts["void"]:
        yield f"void: a side reproduced less than {MIN_PROOF:.0%} of the passage, so its speed is moot."
    if not all(run.exact_tokens for run in results.runs):
        yield "The server has no /tokenize, so prompt lengths were counted in words."
    if results.url:
        yield "Greedy text tends to loop, which flatters a server that speculates."
    failures = Counter((run.side, *error) for run in results.runs for error in run.errors.items())
    for (side, workload, message), count in failures.items():
        yield f"{workload} failed on {results.label(side)} in {count} run{'s' * (count > 1)}: {message}"
