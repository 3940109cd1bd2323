"""Which workloads run on which servers, and in what order."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from . import conversations, natural, pictures, replays, synthetic
from .results import Side
from .session import Metrics, Session

EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass(frozen=True)
class Workload:
    """`peers` run it too. Without `run`, it needs no server and runs in a process of its own."""

    name: str
    run: Callable[[Session], Awaitable[Metrics]] | None
    peers: tuple[Side, ...] = ("peer",)


@dataclass(frozen=True)
class Group:
    """Workloads that share one run of a server, those that leave least in its cache first.

    Greedy text that ignores its end tends to loop, and speculation guesses a loop perfectly. So it is off
    wherever such text could shorten a time or relieve the pool, and on, as by default, everywhere else.
    """

    name: str
    workloads: tuple[Workload, ...]
    speculation: bool = True
    slots: int = synthetic.SLOTS
    ctx_size: int = 8192
    embedding: bool = False
    vision: bool = False
    chat_template: str | None = None
    peer_flags: tuple[str, ...] = ()
    max_pairs: int | None = None
    """For what is slow to measure and hardly varies, or is already a median of many requests."""
    earlier: Callable[[Session], Awaitable[Metrics]] | None = None
    """Runs on a server that is then stopped. Callboard's two servers share a `--cache-dir`."""
    any_server: bool = False
    """Whether it means something on a server that was not set up for it."""

    def model(self, chosen: str) -> str:
        return EMBEDDING_MODEL if self.embedding else pictures.VISION_MODEL if self.vision else chosen


_TUNED: tuple[Side, ...] = ("peer", "tuned")
_NGRAM: tuple[Side, ...] = ("peer", "ngram")

GROUPS = (
    Group(
        "throughput",
        (
            Workload("solo", synthetic.solo),
            Workload("batch", synthetic.batch),
            Workload("constrained", natural.constrained, peers=()),
            Workload("prefix", synthetic.prefix),
            Workload("turns", synthetic.turns),
        ),
        speculation=False,
        any_server=True,
    ),
    Group(
        "latency",
        (
            Workload("prefill", synthetic.prefill, _TUNED),
            Workload("urgent", synthetic.urgent),
            Workload("overtake", synthetic.overtake, _TUNED),
            Workload("cancel", synthetic.cancel, _TUNED),
            Workload("stall", synthetic.stall, _TUNED),
        ),
        any_server=True,
    ),
    Group(
        "text",
        (
            Workload("chat", natural.chat, _NGRAM),
            Workload("extract", natural.extract, _NGRAM),
            Workload("edit", natural.edit, _NGRAM),
            Workload("chats", natural.chats, _NGRAM),
        ),
        any_server=True,
    ),
    Group("foreground", (Workload("foreground", synthetic.foreground),), speculation=False, any_server=True),
    Group("deep", (Workload("deep", synthetic.deep),), speculation=False, any_server=True),
    Group(
        "rewrite",
        (Workload("rewrite", conversations.rewrite, ("peer", "reuse")),),
        chat_template=conversations.REWRITING_TEMPLATE,
        peer_flags=("--reasoning-format", "none"),
        max_pairs=3,
    ),
    Group("cut", (Workload("cut", conversations.cut, peers=()),), ctx_size=1024, max_pairs=3),
    Group("busy", (Workload("busy", synthetic.busy),), speculation=False),
    Group("restart", (Workload("restart", synthetic.restart),), earlier=synthetic.before_restart),
    Group("streams", (Workload("streams", synthetic.streams, _NGRAM),), speculation=False, slots=64),
    Group("pressure", (Workload("pressure", synthetic.pressure),), speculation=False, slots=4, ctx_size=1024),
    Group(
        "embeddings",
        (Workload("embeddings", natural.embeddings),),
        embedding=True,
        # Its default of 4 slots leaves batches nearly empty, and larger batches than these are no faster.
        peer_flags=("--embeddings", "-np", "32", "-kvu", "-b", "512", "-ub", "512", "--cache-ram", "0"),
    ),
    Group(
        "pictures",
        (
            Workload("picture", pictures.picture),
            Workload("picture-cancel", pictures.picture_cancel),
            Workload("picture-stall", pictures.picture_stall),
        ),
        speculation=False,
        vision=True,
        max_pairs=3,
    ),
    Group("returning", (Workload("returning", synthetic.returning, peers=()),), ctx_size=4096, max_pairs=1),
    # The peer's prompt cache would count against it, and it can do without.
    Group("memory", (Workload("memory", synthetic.memory),), peer_flags=("--cache-ram", "0"), max_pairs=1),
    Group("host", (Workload("busy-host", None, peers=()), Workload("loop-lag", None, peers=())), max_pairs=3),
)

NAMES = [workload.name for group in GROUPS for workload in group.workloads]
REPLAYS = {"trace": "--trace", "heavy-trace": "--trace", "agents": "--conversations"}
"""The workloads that need a file, and the flag that gives it."""
LOCAL_ONLY = {
    "busy",
    "restart",
    "picture",
    "picture-cancel",
    "picture-stall",
    "memory",
    "busy-host",
    "loop-lag",
}


def clients_group(count: int) -> Group:
    return Group(
        "clients", (Workload("clients", partial(synthetic.clients, count=count)),), speculation=False
    )


def trace_groups(path: Path, stretch: float) -> list[Group]:
    run = partial(replays.arrivals, trace=replays.read_arrivals(path), stretch=stretch)
    return [
        Group(name, (Workload(name, partial(run, name=name, shrink=shrink), _TUNED),), speculation=False)
        for name, shrink in (("trace", 4), ("heavy-trace", 2))
    ]


def agents_group(path: Path) -> Group:
    run = partial(replays.agents, conversations=replays.read_conversations(path))
    return Group("agents", (Workload("agents", run),), speculation=False, ctx_size=16384)
