"""Translates between cells and positions, for models with M-RoPE.

The scheduler counts cells, and the library names them by their positions. With text the two are the same. But under
M-RoPE all rows of an image share one position, and have a line and a column beside it. The text after the image goes on
as far from there as the image's longer side.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..backend import Row

Grid = NDArray[np.int32]
"""The line and the column of each of an image's rows."""


class _Image(NamedTuple):
    """As much of an image as a sequence holds: its cells, and the positions that they take."""

    start: int
    end: int
    extent: int


class Positions:
    def __init__(self) -> None:
        self.images: dict[int, list[_Image]] = {}

    def of(self, seq: int, cell: int) -> int:
        shift = 0
        for image in self.images.get(seq, ()):
            if cell < image.end:
                return min(cell, image.start) - shift
            shift += image.end - image.start - image.extent
        return cell - shift

    def after(self, seq: int, length: int) -> int:
        """The first position that the first `length` cells do not have."""
        return self.of(seq, length - 1) + 1

    def can_cut(self, seq: int, length: int) -> bool:
        return not any(image.start < length < image.end for image in self.images.get(seq, ()))

    def of_rows(self, rows: Sequence[Row], grids: Sequence[Grid]) -> NDArray[np.int32]:
        """The four axes of these images' rows, as the library wants them: position, line, column and 0."""
        blocks = []
        for row, grid in zip(rows, grids, strict=True):
            first = self.of(row.seq, row.start - continues_an_image(grid))
            blocks.append([np.full(len(grid), first), *(first + grid.T), np.zeros(len(grid))])
        return np.concatenate(blocks, axis=1).astype(np.int32)

    def add(self, row: Row, grid: Grid) -> None:
        images = self.images.setdefault(row.seq, [])
        start, _, extent = images.pop() if continues_an_image(grid) else (row.start, 0, 0)
        images.append(_Image(start, row.start + len(grid), max(extent, int(grid.max()) + 1)))

    def copy(self, source: int, target: int, length: int) -> None:
        if kept := [image for image in self.images.get(source, ()) if image.end <= length]:
            self.images[target] = kept
        else:
            self.images.pop(target, None)

    def saved(self, seq: int) -> bytes:
        """What follows the library's state when a sequence is saved: three numbers for each image, and their count."""
        images = self.images.get(seq, [])
        return np.array([*np.ravel(images), len(images)], "<i4").tobytes()

    def restore(self, seq: int, state: NDArray[np.uint8]) -> None:
        count = int.from_bytes(state[-4:], "little")
        numbers = np.frombuffer(state[len(state) - 4 - 12 * count : -4].tobytes(), "<i4")
        self.images[seq] = [_Image(*each) for each in numbers.reshape(-1, 3).tolist()]


def continues_an_image(grid: Grid) -> bool:
    return bool(grid[0].any())
