"""The report as a Markdown table that also reads well in a terminal."""

from collections import Counter
from collections.abc import Iterator
from typing import get_args

from .results import Results, Side
from .rows import MIN_PROOF, number, quantity
from .summary import Summary, summarise


def render_table(results: Results) -> str:
    summaries = summarise(results)
    sides = [side for side in get_args(Side) if any(side in each.sides for each in summaries)]
    header = ["Workload", "Measure", *map(results.label, sides), "Ratio (range)", "Runs", "Note"]
    lines = [_line(each, sides) for each in summaries]
    return "\n".join([results.setting(), "", *_align(header, lines), "", *_notes(results, summaries)]).strip()


def _line(summary: Summary, sides: list[Side]) -> list[str]:
    row, measured, ratio = summary.row, summary.sides, summary.ratio
    figures = [quantity(measured[side].median, row.unit) if side in measured else "" for side in sides]
    counted, compared = ratio or measured.get("subject"), ""
    if ratio:
        compared = number(ratio.median) + f" ({number(ratio.low)} to {number(ratio.high)})" * (
            ratio.count > 1
        )
    elif counted and counted.low < counted.high:
        compared = f"({quantity(counted.low, row.unit)} to {quantity(counted.high, row.unit)})"
    return [row.workload, row.title, *figures, compared, str(counted.count) if counted else "", summary.flaw]


def _align(header: list[str], lines: list[list[str]]) -> Iterator[str]:
    columns = [column for column in zip(header, *lines, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    padded = [[cell.ljust(width) for cell in column] for column, width in zip(columns, widths, strict=True)]
    for index, line in enumerate(zip(*padded, strict=True)):
        yield f"| {' | '.join(line)} |"
        if index == 0:
            yield f"| {' | '.join('-' * width for width in widths)} |"


def _notes(results: Results, summaries: list[Summary]) -> Iterator[str]:
    yield "Figures are medians. A ratio divides the first by the second, and its range is that of the pairs."
    for side in get_args(Side)[2:]:
        if counts := sorted({each.sides[side].count for each in summaries if side in each.sides}):
            runs = " or ".join(map(str, counts))
            yield f"{results.label(side)} is llama-server with that setting. Runs for each row: {runs}."
    if any(each.flaw == "void" for each in summaries):
        yield f"void: a side reproduced less than {MIN_PROOF:.0%} of the passage, so its speed is moot."
    if not all(run.exact_tokens for run in results.runs):
        yield "The server has no /tokenize, so prompt lengths were counted in words."
    if results.url:
        yield "Greedy text tends to loop, which flatters a server that speculates."
    failures = Counter((run.side, *error) for run in results.runs for error in run.errors.items())
    for (side, workload, message), count in failures.items():
        yield f"{workload} failed on {results.label(side)} in {count} run{'s' * (count > 1)}: {message}"
