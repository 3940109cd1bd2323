"""What to run, and in which order."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .catalog import (
    GROUPS,
    LOCAL_ONLY,
    NAMES,
    REPLAYS,
    Group,
    Workload,
    agents_group,
    clients_group,
    trace_groups,
)
from .client import BenchError
from .results import Side

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REFERENCE_PAIRS = 2
"""How often the peer's other settings run."""
_SIDES: tuple[Side, ...] = ("subject", "peer", "tuned", "ngram", "reuse")


@dataclass(frozen=True)
class Options:
    model: str | None = None
    url: str | None = None
    api_key: str | None = None
    peer: Path | None = None
    threads: int = 2
    pairs: int = 5
    only: tuple[str, ...] = ()
    clients: int | None = None
    trace: Path | None = None
    stretch: float = 2.0
    conversations: Path | None = None
    workload_seconds: float = 600.0


@dataclass(frozen=True)
class Job:
    """One side's run of one group, on a fresh server unless it is behind a URL."""

    pair: int
    group: Group
    side: Side
    workloads: tuple[Workload, ...]


def plan(options: Options) -> list[Job]:
    """The sides alternate, so that a change in the machine's speed falls on both halves of a pair."""
    _check(options)
    chosen = list(_choose(options))
    return [
        Job(pair, group, side, own)
        for pair in range(options.pairs)
        for group, workloads in chosen
        if pair < (group.max_pairs or options.pairs)
        for side in (_SIDES if options.peer else _SIDES[:1])
        if (own := tuple(each for each in workloads if _takes_part(side, each, pair)))
    ]


def _takes_part(side: Side, workload: Workload, pair: int) -> bool:
    return side in ("subject", *workload.peers) and (side in ("subject", "peer") or pair < REFERENCE_PAIRS)


def _check(options: Options) -> None:
    if unknown := set(options.only) - {*NAMES, *REPLAYS}:
        raise BenchError(
            f"no workload is called {', '.join(sorted(unknown))}. Choose from {', '.join(NAMES)}"
        )
    for name in REPLAYS.keys() & options.only:
        if not (options.conversations if name == "agents" else options.trace):
            raise BenchError(f"{name} needs {REPLAYS[name]}")
    if options.url and (local := LOCAL_ONLY.intersection(options.only)):
        raise BenchError(f"{', '.join(sorted(local))} cannot be measured through --url")


def _choose(options: Options) -> Iterator[tuple[Group, tuple[Workload, ...]]]:
    replays = trace_groups(options.trace, options.stretch) if options.trace else []
    replays += [agents_group(options.conversations)] if options.conversations else []
    for group in (*GROUPS, *replays):
        if group in replays and not options.only:
            yield group, group.workloads
        elif options.only or options.clients or replays:
            yield group, tuple(each for each in group.workloads if each.name in options.only)
        elif group.any_server or not options.url:
            yield group, group.workloads
    if options.clients:
        group = clients_group(options.clients)
        yield group, group.workloads
