"""Finds the stretches of zeros that a stopped download leaves in a GGUF file of the right size.

GGUF has no checksum, and llama.cpp runs such a file without complaint. A whole model can hold long runs of zeros too:
biases, the rows that pad a vocabulary, a matrix that a merge has switched off. Those runs begin and end with a row or a
tensor. A download knows nothing of rows, so a run that cuts through a row is taken for a hole.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from callboard.protocols.errors import ModelError

from ..progress import Progress
from .header import read_header

_BLOCK_BYTES = 4096
_CHUNK_BYTES = 2**22
_SHORTEST_HOLE = 4 * _BLOCK_BYTES
# The values beside a run can have zero bytes by chance.
_CHANCE_BYTES = 16
_PADDING_BYTES = 32 + _CHANCE_BYTES
_MOST_EMPTY_MATRICES = 2


class _Matrix(NamedTuple):
    start: int
    end: int
    rows: int

    def cuts_a_row(self, edge: int, inwards: int) -> bool:
        row_bytes = max(1, (self.end - self.start) // self.rows)
        return self.start < edge < self.end and not _is_on_grid(edge - self.start, inwards, row_bytes)


def check_for_holes(path: Path, progress: Progress) -> None:
    """Raises `ModelError` if the file has a hole. This reads the whole file."""
    header, size = read_header(path), path.stat().st_size
    tensors = sorted(header.tensors.values(), key=lambda tensor: tensor.offset)
    starts = [header.data_start + tensor.offset for tensor in tensors]
    matrices = [
        _Matrix(start, end, rows)
        for tensor, start, end in zip(tensors, starts, [*starts[1:], size], strict=False)
        if (rows := math.prod(tensor.shape[:-1])) > 1
    ]
    for start, end in _zero_runs(path, size, progress):
        if end > header.data_start and _is_hole(start, end, size, starts, matrices):
            raise ModelError(
                f"{path} is incomplete, as after a download that was stopped: "
                f"{end - start:,} bytes of its weights are all zero, from byte {start:,} on. Get the file again."
            )


def _is_hole(start: int, end: int, size: int, starts: list[int], matrices: list[_Matrix]) -> bool:
    if sum(start <= matrix.start and matrix.end <= end for matrix in matrices) > _MOST_EMPTY_MATRICES:
        # A layer that was pruned is a run of whole tensors, with others on both sides.
        return not all(
            any(abs(edge - each) <= _PADDING_BYTES for each in starts[1:]) for edge in (start, end)
        )
    in_whole_blocks = _is_on_grid(start, 1, _BLOCK_BYTES) and _is_on_grid(end, -1, _BLOCK_BYTES)
    for matrix in matrices:
        # One such edge may be a row of tiny values that were rounded to zero, so it takes a second sign.
        cuts = matrix.cuts_a_row(start, 1) + matrix.cuts_a_row(end, -1)
        leaves_it = start < matrix.start - _CHANCE_BYTES or end > matrix.end + _CHANCE_BYTES or end == size
        if cuts == 2 or (cuts and (leaves_it or in_whole_blocks)):
            return True
    return False


def _is_on_grid(edge: int, inwards: int, spacing: int) -> bool:
    """Whether an edge of a run of zeros is at a multiple of `spacing`, allowing for bytes that are zero by chance.

    `inwards` points into the run: it is 1 for the run's start, and -1 for the run's end.
    """
    return -inwards * edge % spacing <= _CHANCE_BYTES


def _zero_runs(path: Path, size: int, progress: Progress) -> Iterator[tuple[int, int]]:
    """The start and end of each long run of zero bytes."""
    start = place = 0
    with path.open("rb") as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            for first, last in _filled_spans(chunk):
                if place + first - start >= _SHORTEST_HOLE:
                    yield start, place + first
                start = place + last
            place += len(chunk)
            progress(f"Checking {path.name}", place, size)
    if place - start >= _SHORTEST_HOLE:
        yield start, place


def _filled_spans(chunk: bytes) -> Iterator[tuple[int, int]]:
    """The start and end of each stretch that no block of zeros interrupts."""
    data = np.frombuffer(chunk + bytes(-len(chunk) % _BLOCK_BYTES), np.uint8).reshape(-1, _BLOCK_BYTES)
    filled = data.view(np.uint64).max(axis=1) > 0
    edges = np.flatnonzero(np.diff(filled, prepend=False, append=False))
    for first, last in zip(edges[::2], edges[1::2] - 1, strict=True):
        yield (
            int(first * _BLOCK_BYTES + np.flatnonzero(data[first])[0]),
            int(last * _BLOCK_BYTES + np.flatnonzero(data[last])[-1] + 1),
        )
