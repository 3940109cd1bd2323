"""What to run, and in which order."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .catalog import GROUPS, LOCAL_ONLY, NAMES, Group, Workload, clients_group
from .client import BenchError
from .results import Side

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REFERENCE_PAIRS = 2
"""How often the peer's other settings run."""
_SIDES: tuple[Side, ...] = ("subject", "peer", "tuned", "ngram")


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
    if unknown := set(options.only) - set(NAMES):
        raise BenchError(
            f"no workload is called {', '.join(sorted(unknown))}. Choose from {', '.join(NAMES)}"
        )
    if options.url and (local := LOCAL_ONLY.intersection(options.only)):
        raise BenchError(f"{', '.join(sorted(local))} cannot be measured through --url")


def _choose(options: Options) -> Iterator[tuple[Group, tuple[Workload, ...]]]:
    for group in GROUPS:
        if options.only or options.clients:
            yield group, tuple(each for each in group.workloads if each.name in options.only)
        elif group.any_server or not options.url:
            yield group, group.workloads
    if options.clients:
        group = clients_group(options.clients)
        yield group, group.workloads
