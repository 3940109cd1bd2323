"""The side-by-side chart, as SVG."""

from collections.abc import Iterator
from html import escape
from typing import get_args

from .client import BenchError
from .results import Results, Side
from .rows import quantity
from .summary import Summary, summarise

_MARGIN, _PANEL, _GUTTER, _TOP = 24, 400, 40, 120
_WIDTH = 2 * (_MARGIN + _PANEL) + _GUTTER
_LONGEST_BAR, _BAR_PITCH, _ROW_PADDING = 310, 13, 30

# The chart brings its own background, because a page's theme need not be the one that the browser reports.
_STYLE = """
text { font: 13px -apple-system, "Segoe UI", Helvetica, Arial, sans-serif; fill: #1f2328 }
.card { fill: #ffffff; stroke: #d1d9e0 } .strong { font-weight: 600 } .heading { font-size: 15px }
.quiet { fill: #59636e } .small { font-size: 11px }
.subject { fill: #0969da } .peer { fill: #818b98 } .tuned { fill: #d4a72c } .ngram { fill: #b58ae8 }
.reuse { fill: #4ac26b }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc } .card { fill: #0d1117; stroke: #3d444d } .quiet { fill: #9198a1 }
  .subject { fill: #4493f8 } .peer { fill: #757e8a } .tuned { fill: #bb8009 } .ngram { fill: #9a6fd6 }
  .reuse { fill: #3fa35a }
}
"""


def render_chart(results: Results) -> str:
    """Each row has a scale of its own, from zero. Losses are drawn like wins."""
    shown = [each for each in summarise(results) if _is_drawn(each)]
    if not shown:
        raise BenchError("these results have no row to draw")
    panels = {
        "Time: shorter is better": [each for each in shown if each.row.unit == "s"],
        "Work done: longer is better": [each for each in shown if each.row.unit != "s"],
    }
    parts, bottom, x = list(_header(results, shown)), _TOP, _MARGIN
    for heading, summaries in panels.items():
        if summaries:
            parts.append(_text(x, _TOP - 10, heading, "strong heading"))
            y = _TOP + 14
            for summary in summaries:
                parts += _row(summary, x, y)
                y += _ROW_PADDING + _BAR_PITCH * len(summary.sides)
            bottom, x = max(bottom, y), x + _PANEL + _GUTTER
    return _document(results, parts, bottom)


def _is_drawn(summary: Summary) -> bool:
    return summary.row.charted and summary.flaw != "void" and "subject" in summary.sides


def _header(results: Results, shown: list[Summary]) -> Iterator[str]:
    x = _MARGIN
    for side in get_args(Side):
        if any(side in each.sides for each in shown):
            label = _legend(results, side)
            yield f'<rect class="{side}" x="{x}" y="23" width="12" height="12" rx="2"/>'
            yield _text(x + 18, 34, label, "strong" if side == "subject" else "")
            x += 46 + round(6.6 * len(label))
    runs = max(each.sides["subject"].count for each in shown)
    basis = f"Medians of up to {runs} runs" if runs > 1 else "One run"
    yield _text(_MARGIN, 58, f"{results.setting()}.", "quiet small")
    note = f"{basis}. Each row has its own scale."
    if any("peer" in each.sides for each in shown):
        note += f" Factors compare with {results.label('peer')} in grey."
    yield _text(_MARGIN, 74, note, "quiet small")


def _legend(results: Results, side: Side) -> str:
    label = results.label(side)
    return label if side in ("subject", "peer") else f"{results.label('peer')} {label}"


def _row(summary: Summary, x: int, y: int) -> Iterator[str]:
    yield _text(x, y, summary.row.title)
    yield _text(x + _PANEL, y, _advantage(summary), "strong", anchor="end")
    largest = max(value.median for value in summary.sides.values()) or 1
    for index, (side, value) in enumerate(summary.sides.items()):
        top, length = y + 6 + _BAR_PITCH * index, max(_LONGEST_BAR * value.median / largest, 1)
        yield f'<rect class="{side}" x="{x}" y="{top}" width="{length:.1f}" height="10" rx="2"/>'
        yield _text(x + length + 6, top + 9, quantity(value.median, summary.row.unit), "quiet small")


def _advantage(summary: Summary) -> str:
    """The ratio to the peer at its defaults, in words."""
    ratio = summary.ratio
    if summary.flaw == "failed":
        return "failed in some runs"
    if not ratio or not ratio.median or summary.row.unit == "of 4":
        return ""
    speed = 1 / ratio.median if summary.row.unit == "s" else ratio.median
    factor = max(speed, 1 / speed)
    # Pairs that disagree on the winner show no more than noise.
    if factor < 1.005 or ratio.low < 1 < ratio.high:
        return "level"
    digits = 0 if factor >= 10 else 1 if factor >= 2 else 2
    return f"{factor:.{digits}f}× {'faster' if speed > 1 else 'slower'}"


def _text(x: float, y: float, content: str, classes: str = "", anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" class="{classes}" text-anchor="{anchor}">{escape(content)}</text>'


def _document(results: Results, parts: list[str], height: int) -> str:
    size = f'width="{_WIDTH}" height="{height}" viewBox="0 0 {_WIDTH} {height}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} role="img">',
        f"<title>Benchmark: {escape(results.setting())}</title>",
        f"<style>{_STYLE}</style>",
        f'<rect class="card" x="0.5" y="0.5" width="{_WIDTH - 1}" height="{height - 1}" rx="8"/>',
        *parts,
        "</svg>\n",
    ]
    return "\n".join(lines)
