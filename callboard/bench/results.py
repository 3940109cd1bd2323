"""What a benchmark records. Tables and charts are derived from this alone."""

import os
import platform
from pathlib import Path
from typing import Literal

import msgspec
import psutil
from msgspec import Struct, field

from callboard.engine.machine import processor

from .client import BenchError

Side = Literal["subject", "peer", "tuned", "ngram", "reuse"]
"""The server under test; then llama-server at its defaults, tuned for latency, guessing, and shifting its cache."""


class Run(Struct, kw_only=True):
    """What one side measured on one group of workloads. `errors` says why a workload has no metrics."""

    pair: int
    group: str
    side: Side
    seed: int
    command: list[str] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    exact_tokens: bool = True
    resident_mb: float | None = None
    seconds: float = 0.0


class Hardware(Struct, kw_only=True):
    cpu: str
    cores: int
    memory_gb: float
    system: str
    load_at_start: float


class Results(Struct, kw_only=True):
    """With `url`, `hardware` is only that of the load generator."""

    started: str
    hardware: Hardware
    versions: dict[str, str]
    model: str
    url: str | None
    threads: int
    pairs: int
    clients: int | None = None
    runs: list[Run] = field(default_factory=list)

    def label(self, side: Side) -> str:
        return {
            "subject": "server" if self.url else "Callboard",
            "peer": "llama-server",
            "tuned": "-b 64 -ub 64",
            "ngram": "ngram-simple",
            "reuse": "--cache-reuse 32",
        }[side]

    def setting(self) -> str:
        where = self.url or f"{self.threads} thread{'s' * (self.threads != 1)} on {self.hardware.cpu}"
        return f"{self.model}, {where}"

    def samples(self, metric: str, side: Side) -> dict[int, float]:
        """A metric's value in each pair that measured it."""
        return {
            run.pair: run.metrics[metric] for run in self.runs if run.side == side and metric in run.metrics
        }


def load(path: Path) -> Results:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Results)
    except msgspec.DecodeError as error:
        raise BenchError(f"{path} does not hold benchmark results: {error}") from None


def save(results: Results, path: Path) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(results), indent=1) + b"\n")


def this_hardware() -> Hardware:
    return Hardware(
        cpu=processor().name,
        cores=len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1,
        memory_gb=round(psutil.virtual_memory().total / 1e9, 1),
        system=f"{platform.system()} {platform.machine()}",
        load_at_start=round(psutil.getloadavg()[0], 2),
    )
