"""What planning decides about one step."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from ..backend import Row
from .sequence import Sequence


class BatchKey(NamedTuple):
    """All that has to be equal for sequences to share a step."""

    work: Literal["tokens", "rows", "encode"] = "tokens"
    adapter: str | None = None


class Part(NamedTuple):
    """A sequence's row. Its last `drafted` tokens are guesses. In a step that encodes, the row has no tokens."""

    sequence: Sequence
    row: Row
    drafted: int = 0


class Plan(NamedTuple):
    parts: list[Part]
    seconds: dict[int, float]
    """What each priority is expected to add to the step."""
    key: BatchKey = BatchKey()

    @property
    def expected_seconds(self) -> float:
        return sum(self.seconds.values())

    @property
    def has_only_streams(self) -> bool:
        return all(part.sequence.state == "generating" for part in self.parts)


def mean_depth(parts: Iterable[Part]) -> tuple[int, float]:
    """The number of tokens, and their mean position."""
    tokens, positions = 0, 0.0
    for _, row, _ in parts:
        count = len(row.tokens) + row.filler
        tokens += count
        positions += count * (row.start + count / 2)
    return tokens, positions / tokens
