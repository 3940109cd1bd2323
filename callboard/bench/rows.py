"""The rows of the report."""

from dataclasses import dataclass
from typing import Literal

Unit = Literal["tok/s", "texts/s", "s", "MB", "of 4", "tokens", ""]


@dataclass(frozen=True)
class Row:
    """`metric` starts with its workload's name. Sides are compared only if each reaches `proof`."""

    metric: str
    title: str
    unit: Unit
    proof: str | None = None
    charted: bool = True

    @property
    def workload(self) -> str:
        return self.metric.partition(".")[0]


MIN_PROOF = 0.9

ROWS = (
    Row("solo", "One stream", "tok/s"),
    Row("batch", "8 streams", "tok/s"),
    Row("streams", "64 streams", "tok/s"),
    Row("prefill", "A 1,500-token prompt", "s"),
    Row("cancel", "First token after a cancel", "s"),
    Row("prefix", "8 requests, one cold prefix", "s"),
    Row("turns", "12 conversations of 3 turns", "s"),
    Row("stall.gap", "Worst gap beside a long prompt", "s"),
    Row("stall.short", "Short request just behind it", "s"),
    Row("stall.long", "The long prompt itself", "s"),
    Row("overtake", "Short request during a long prompt", "s"),
    Row("urgent", "Urgent request, all slots busy", "s"),
    Row("foreground", "A stream's speed, beside 7 less urgent / alone", ""),
    Row("foreground.others", "Those 7 meanwhile", "tok/s", charted=False),
    Row("busy.solo", "One stream, with one core busy", "tok/s"),
    Row("busy.batch", "8 streams, with one core busy", "tok/s"),
    Row("deep.first", "First token, 2,000 tokens in", "s"),
    Row("deep.rate", "The tokens after it", "tok/s"),
    Row("rewrite", "First token, after an answer is rewritten", "s"),
    Row("cut", "First token with `truncate`, worst / median", "", charted=False),
    Row("cut.median", "The median", "s", charted=False),
    *(
        Row(f"{name}.{metric}", f"{load}: {title}", "s")
        for name, load in (("trace", "Light trace"), ("heavy-trace", "Heavy trace"))
        for metric, title in (
            ("first", "median first token"),
            ("gap", "worst gap, p90"),
            ("finish", "mean time"),
        )
    ),
    Row("agents.first", "4 agents: median first token", "s"),
    Row("agents.total", "4 agents: total time", "s"),
    Row("restart", "First token after a restart", "s"),
    Row("picture", "First token after a picture", "s"),
    Row("picture.tokens", "Length of its prompt", "tokens", charted=False),
    Row("picture-stall.gap", "Worst gap beside a picture", "s"),
    Row("picture-stall.picture", "The picture itself", "s", charted=False),
    Row("picture-cancel", "First token after a cancelled picture", "s"),
    Row("pressure", "Finished when the pool fills", "of 4"),
    Row("edit", "Edit a function", "tok/s", proof="edit.fidelity"),
    Row("edit.seconds", "With its prompt", "s", proof="edit.fidelity", charted=False),
    Row("edit.fidelity", "Fraction of it reproduced", "", charted=False),
    Row("extract", "Extract 8 JSON fields", "s"),
    Row("extract.tokens", "Length of the answer", "tokens", charted=False),
    Row("chat", "Open-ended chat", "tok/s"),
    Row("chats", "8 open-ended chats", "tok/s"),
    Row("embeddings", "Embed 256 short texts", "texts/s"),
    Row("memory", "Resident after batch and prefill", "MB", charted=False),
    Row("returning", "First token, returning / cold", "", charted=False),
    Row("returning.worst", "Slowest return", "s", charted=False),
    Row("constrained", "Speed, with a schema / without", "", charted=False),
    Row("busy-host", "Time, beside busy Python / alone", "", charted=False),
    Row("loop-lag", "Loop's p99 lag in a prefill", "s", charted=False),
    Row("clients", "Clients behind one system prompt", "tok/s"),
    *(Row(f"clients.ttft.p{rank}", f"First token, p{rank}", "s") for rank in (50, 90, 99)),
    *(Row(f"clients.gap.p{rank}", f"Between tokens, p{rank}", "s") for rank in (50, 90, 99)),
)


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def quantity(value: float, unit: Unit) -> str:
    if unit == "s" and value < 0.9995:
        return f"{number(value * 1000)} ms"
    return f"{value:g} {unit}" if unit in ("of 4", "tokens") else f"{number(value)} {unit}".strip()
