"""The rows of the report, and their targets."""

from dataclasses import dataclass
from typing import Literal

from .results import Side

Unit = Literal["tok/s", "texts/s", "s", "MB", "of 4", "tokens", ""]


@dataclass(frozen=True)
class Target:
    """Bounds the subject's ratio to a side, its excess over a side, or with no side its own value."""

    sign: Literal[">=", "<="]
    bound: float
    against: Side | None = "peer"
    excess: bool = False

    def holds(self, value: float) -> bool:
        return value >= self.bound if self.sign == ">=" else value <= self.bound


@dataclass(frozen=True)
class Row:
    """`metric` starts with its workload's name. Sides are compared only if each reaches `proof`."""

    metric: str
    title: str
    unit: Unit
    targets: tuple[Target, ...] = ()
    proof: str | None = None

    @property
    def workload(self) -> str:
        return self.metric.partition(".")[0]


MIN_PROOF = 0.9

ROWS = (
    Row("solo", "One stream", "tok/s", (Target(">=", 0.97),)),
    Row("batch", "8 streams", "tok/s", (Target(">=", 0.97),)),
    Row("streams", "64 streams", "tok/s", (Target(">=", 1.0),)),
    Row("prefill", "A 1,500-token prompt", "s", (Target("<=", 1.05),)),
    Row("cancel", "First token after a cancel", "s", (Target("<=", 0.02),)),
    Row("prefix", "8 requests, one cold prefix", "s", (Target("<=", 0.22),)),
    Row("turns", "12 conversations of 3 turns", "s", (Target("<=", 0.45),)),
    Row("stall.gap", "Worst gap beside a long prompt", "s", (Target("<=", 0.10),)),
    Row("stall.short", "Short request just behind it", "s", (Target("<=", 0.10),)),
    Row("stall.long", "The long prompt itself", "s", (Target("<=", 1.35),)),
    Row("overtake", "Short request during a long prompt", "s", (Target("<=", 0.08),)),
    Row("urgent", "Urgent request, all slots busy", "s", (Target("<=", 0.03),)),
    Row("pressure", "Finished when the pool fills", "of 4", (Target(">=", 4, None),)),
    Row("edit", "Edit a function", "tok/s", (Target(">=", 2.5), Target(">=", 1.0, "ngram")), "edit.fidelity"),
    Row("edit.seconds", "With its prompt", "s", proof="edit.fidelity"),
    Row("edit.fidelity", "Share of it reproduced", ""),
    Row("extract", "Extract 8 JSON fields", "s", (Target("<=", 0.7),)),
    Row("extract.tokens", "Length of the answer", "tokens"),
    Row("chat", "Open-ended chat", "tok/s", (Target(">=", 0.98),)),
    Row("chats", "8 open-ended chats", "tok/s", (Target(">=", 0.98),)),
    Row("embeddings", "Embed 256 short texts", "texts/s", (Target(">=", 0.97),)),
    Row("memory", "Resident after batch and prefill", "MB", (Target("<=", 150, excess=True),)),
    Row("returning", "First token, returning / cold", "", (Target("<=", 0.2, None),)),
    Row("returning.worst", "Slowest return", "s"),
    Row("constrained", "Speed, with a schema / without", "", (Target(">=", 0.9, None),)),
    Row("busy-host", "Time, beside busy Python / alone", "", (Target("<=", 2.5, None),)),
    Row("loop-lag", "Loop's p99 lag in a prefill", "s", (Target("<=", 0.010, None),)),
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
