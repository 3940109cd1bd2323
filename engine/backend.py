"""What the scheduler needs of a llama context. Every difference between kinds of model is a trait here."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from .tasks import Slice

Outcome = Literal["ok", "aborted", "failed"]
Vectors = NDArray[np.float32]
"""What stands in for the tokens' embeddings where a prompt has an image: one row for each cell."""


class Traits(Struct, frozen=True, kw_only=True):
    cells: int
    """The pool that all sequences share."""
    sequence_ids: int
    max_batch: int
    max_outputs: int
    efficient_batch: int
    """The library's kernels are at their best on multiples of this many tokens."""
    abortable: bool
    """An aborted decode leaves memory as it was."""
    rewinds: bool
    """Tokens of the latest decode can be taken back."""
    trims: bool
    """Any prefix of a sequence is as good as one that was computed by itself."""
    rollback: int = 0
    """Without `rewinds`: so many tokens can be taken back, if the latest decode was one row of at most one more."""
    attends_to_idle_cells: bool = False
    """Attention spans all that the pool holds, so idle entries slow every step."""
    fill_limit: int = 0
    """A row may be filled up as far as this position."""


class Row(NamedTuple):
    """One sequence's part of a batch. The last `outputs` of its tokens produce logits."""

    seq: int
    start: int
    tokens: list[int]
    outputs: int
    filler: int = 0
    """Tokens to compute after these and take back at once, because the larger batch is cheaper."""


class Backend(Protocol):
    """Only `set_abort` may be called from another thread."""

    traits: Traits
    last_error: str

    def decode(self, rows: Sequence[Row]) -> tuple[Outcome, float]:
        """Returns the seconds spent computing too. After "failed", memory is in an unknown state."""

    def set_abort(self, raised: bool) -> None: ...

    def can_resume(self, seq: int, length: int) -> bool:
        """Whether a copy of the first `length` tokens of `seq` can be continued."""

    def copy(self, source: int, target: int, length: int) -> None:
        """Shares cells with the empty sequence `target`."""

    def copy_range(self, source: int, target: int, start: int, end: int) -> None:
        """Adds the cells from `start` to `end` to `target`, which has none of those positions. Needs `trims`."""

    def truncate(self, seq: int, length: int) -> None: ...

    def clear(self) -> None:
        """Empties every sequence, and recovers from a failure. Raises if the backend can never run again."""

    def state_size(self, seq: int) -> int: ...

    def save(self, seq: int) -> object | None: ...

    def restore(self, seq: int, state: object) -> bool:
        """Fills the empty `seq` with cells of its own. On failure it stays empty."""

    def pooled(self, seq: int, normalize: bool) -> list[float] | float:
        """The embedding or the score that the latest decode gave `seq`."""


class Encoder(Protocol):
    """A backend's way with images. It works on one slice at a time, and only during `work`."""

    def begin(self, part: Slice) -> None:
        """Takes up this slice, in place of any other."""

    def work(self, seconds: float, core_lock: "CoreLock") -> Vectors | None:
        """Returns after about this long, or with the slice's rows. Raises if it cannot be encoded."""

    def stop(self) -> None:
        """Drops its slice, and all that it keeps of the image."""

    def decode(self, rows: Sequence[Row], vectors: list[Vectors]) -> tuple[Outcome, float]:
        """As the backend's, with these vectors in place of each row's tokens."""


class Adapters(Protocol):
    switch_seconds: float
    """What a change adds to the next decode."""

    def use(self, name: str | None) -> None:
        """Sets the adapter of all later decodes."""


OtherWork = Literal["preparation", "deferrals"]
MakeWay = Callable[[bool], None]
"""Asks for a long decode to be aborted, and says whether that is for more urgent work."""


class CoreLock:
    """An engine's share of the machine's cores. This one needs none, as on a GPU, and never waits."""

    threads = 0
    takes_every_core = False

    @property
    def is_wanted(self) -> bool:
        """Whether an engine that is at least as urgent is waiting."""
        return False

    def acquire(self, priority: int, make_way: MakeWay, seconds: float = 0.0) -> bool:
        """Called before each step, with the least that it will take. Until the next, any thread may call `make_way`.

        It waits for the cores, except at the idle priority, which might wait for ever and gets False instead.
        """
        return True

    def is_helped_by(self, thread: int, threads: int) -> None:
        """Says that this step is computed by the thread with this native id, in a team of `threads`."""

    def leave_cores(self, work: OtherWork, count: int) -> None:
        """Says how many cores this work needs from now on. For each kind, only one thread may call it."""

    def release(self) -> None:
        """Called when no step follows. It may be repeated."""
