"""Which slice the encoder works on, and the slices that it has finished.

The encoder holds one unfinished slice. A more urgent one displaces it, but no task loses two in a row.
"""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..backend import CoreLock, Encoder, Outcome, Vectors
from ..tasks import Slice, Task
from .batching import prefill_order
from .plan import Part
from .residency import Following
from .sequence import RunningTask, Sequence

CACHE_BYTES = 256 * 2**20


class SliceKey(NamedTuple):
    """An adapter does not touch the encoder, so it is no part of this."""

    salt: str | int
    owner: str
    digest: bytes
    number: int


@dataclass(slots=True)
class _Chosen:
    part: Slice
    key: SliceKey
    running: RunningTask
    gives_way: bool
    begun: bool = False
    done: bool = False


class Encodings:
    def __init__(self, encoder: Encoder, cache_bytes: int = CACHE_BYTES) -> None:
        self._encoder = encoder
        self._cache_bytes = cache_bytes
        self._chosen: _Chosen | None = None
        self.finished: OrderedDict[SliceKey, Vectors] = OrderedDict()

    def sort(self, sequence: Sequence) -> Literal["tokens", "rows", "encode"]:
        """Returns the work that the sequence needs next, and brings its state up to date."""
        if sequence.state == "generating" or (key := _reached(sequence)) is None:
            return "tokens"
        encoded = key in self.finished
        if encoded == (sequence.state == "encoding"):
            sequence.change("encoded" if encoded else "encode")
        return "rows" if encoded else "encode"

    def choose(self, waiting: list[Sequence], followers: dict[Sequence, Following]) -> Sequence:
        """Settles which slice `work` is for, and returns the sequence that the step counts for."""
        first, chosen = prefill_order(waiting, followers)[0], self._chosen
        if chosen and not chosen.done:
            served = [sequence for sequence in waiting if _reached(sequence) == chosen.key]
            outranked = all(first.priority < each.priority for each in served)
            if first in served or not (outranked and chosen.gives_way):
                return served[0] if served else first
            chosen.running.lost_a_slice = True
        for sequence in waiting:
            sequence.times_passed = 0 if sequence is first else sequence.times_passed + 1
        running, part = first.parent, first.current_slice
        assert part
        # One that goes ahead of more urgent ones has waited long enough.
        in_order = all(running.job.priority <= each.priority for each in waiting)
        self._chosen = _Chosen(part, _key(running.task, part), running, in_order and not running.lost_a_slice)
        return first

    def work(
        self, seconds: float, core_lock: CoreLock, attached: list[Sequence]
    ) -> tuple[Task, Exception] | None:
        """If the slice cannot be encoded, returns its task and the reason."""
        chosen = self._chosen
        assert chosen
        try:
            if not chosen.begun:
                chosen.begun = True
                self._encoder.begin(chosen.part)
            vectors = self._encoder.work(seconds, core_lock)
        except Exception as error:
            self._stop()
            return chosen.running.task, error
        if vectors is not None:
            chosen.done, chosen.running.lost_a_slice = True, False
            self.finished[chosen.key] = vectors
            self._evict({_reached(sequence) for sequence in attached})
        return None

    def decode(self, parts: list[Part]) -> tuple[Outcome, float]:
        """Decodes parts that each lie within one finished slice."""
        vectors = []
        for sequence, row, _ in parts:
            part = sequence.current_slice
            assert part
            self.finished.move_to_end(key := _key(sequence.parent.task, part))
            first = row.start - part.start
            vectors.append(self.finished[key][first : first + len(row.tokens)])
        return self._encoder.decode([part.row for part in parts], vectors)

    def forget(self, task: Task, others: Iterable[RunningTask]) -> None:
        """Called when a task has ended."""
        if task.slices and not task.cache_prompt:
            for key in [key for key in self.finished if key.salt == task.id]:
                del self.finished[key]
        if (chosen := self._chosen) and chosen.running.task is task:
            heirs = (
                each
                for each in others
                if any(_key(each.task, part) == chosen.key for part in each.task.slices)
            )
            if heir := next(heirs, None):
                chosen.running = heir
            else:
                self._stop()

    def _stop(self) -> None:
        self._chosen = None
        self._encoder.stop()

    def _evict(self, in_use: set[SliceKey | None]) -> None:
        size = sum(vectors.nbytes for vectors in self.finished.values())
        for key in list(self.finished):
            if size > self._cache_bytes and key not in in_use:
                size -= self.finished.pop(key).nbytes


def _key(task: Task, part: Slice) -> SliceKey:
    return SliceKey(task.cache_key.salt, task.owner, part.image.digest, part.number)


def _reached(sequence: Sequence) -> SliceKey | None:
    part = sequence.current_slice
    return _key(sequence.parent.task, part) if part else None
