"""Gives a prompt's images their place in it.

A projector cuts an image into slices, and encodes each slice as rows that take cells as tokens do. In a prompt a row
is a negative key, drawn from a hash of the pixels, so the caches tell images apart as they do texts.

Sizes follow from a file's header. So a prompt is laid out, truncated and checked with placeholders for the keys, and
only the images that are left in it are decoded.
"""

import hashlib
import threading
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from callboard.protocols.errors import InvalidRequestError
from callboard.protocols.limits import Limits
from callboard.protocols.requests import JsonObject

from ..chat import See
from ..preparation import checkpoint
from ..tasks import Image, Pixels, Slice
from .image_files import ImageFile, read_data_url

Layout = list[list[int] | int]
"""An image in a prompt: runs of tokens, and for each slice the number of its rows."""

_LONGEST_SIDE = 2048
# Projectors round sizes, and some round a thin strip down to nothing.
_SHORTEST_SIDE = 32
_LOW_DETAIL_SIDES = (512, 448, 384, 336, 224)
_LOOKED_AT_FACTOR = 64
_DETAILS = (None, "auto", "low", "high", "original")


class Slicer(Protocol):
    whole_slices: bool
    """A slice's rows see each other, so they have to be in one batch."""
    max_rows: int
    """The most rows that one slice may have."""

    def lay_out(self, width: int, height: int) -> Layout: ...

    def overview(self, layout: Layout) -> Layout:
        """The end of the layout, where that shows the whole image by itself. Otherwise all of it."""


class Images:
    """What all requests' images have in common."""

    def __init__(self, slicer: Slicer | None, limits: Limits) -> None:
        self.slicer = slicer
        self.limits = limits
        # A large image takes hundreds of megabytes while it is decoded, so only one is decoded at a time.
        self._decoding = threading.Lock()

    def digest(self, read: Callable[[], Pixels]) -> bytes:
        with self._decoding:
            checkpoint()
            pixels = read()
        digest = hashlib.sha256(b"%d %d " % (pixels.width, pixels.height))
        digest.update(pixels.rgb)
        return digest.digest()


class _Placeholder(NamedTuple):
    read: Callable[[], Pixels]
    number: int
    rows: int


class PromptImages:
    """The images of one request."""

    def __init__(self, images: Images, *, truncates: bool = False) -> None:
        self._images = images
        self._slicer = images.slicer
        self._limits = images.limits
        self._seen = 0
        # Truncation looks at images that it then drops.
        self._most_seen = self._limits.max_images * (_LOOKED_AT_FACTOR if truncates else 1)
        self._placeholders: list[_Placeholder] = []

    @property
    def see(self) -> See | None:
        """The function that lays out an image, or None for a model without a projector."""
        return self._see if self._slicer else None

    def _see(self, part: JsonObject) -> list[int]:
        """The tokens of an `image_url` part, with placeholders for its rows."""
        assert self._slicer
        checkpoint()
        if self._seen >= self._most_seen:
            raise InvalidRequestError(self._too_many(), "too_large")
        url, detail = _read_part(part)
        file = ImageFile(read_data_url(url), self._limits.max_image_pixels)
        size, layout, skipped = _plan(self._slicer, file.size, low_detail=detail == "low")
        self._seen += 1
        read, number = partial(file.pixels, size), skipped
        tokens: list[int] = []
        for piece in layout:
            if isinstance(piece, list):
                tokens += piece
            else:
                self._placeholders.append(_Placeholder(read, number, piece))
                tokens += [-len(self._placeholders)] * piece
                number += 1
        return tokens

    def fill(self, prompt: list[int]) -> tuple[list[int], tuple[Slice, ...]]:
        """Decodes the prompt's images, and returns it with their keys."""
        if self._slicer is None or not self._placeholders:
            return prompt, ()
        placed = self._placed(prompt)
        if excess := self._excess(placed):
            raise InvalidRequestError(excess, "too_large")
        prompt, slices = prompt.copy(), []
        images: dict[object, Image] = {}
        for start, (read, number, rows) in placed:
            if read not in images:
                images[read] = Image(self._images.digest(read), read)
            prompt[start : start + rows] = _keys(images[read].digest, number, rows)
            slices.append(Slice(start, start + rows, images[read], number, self._slicer.whole_slices))
        return prompt, tuple(slices)

    def holds(self, prompt: list[int]) -> bool:
        """Whether the prompt's images are within the limits."""
        return not (self._placeholders and self._excess(self._placed(prompt)))

    def _excess(self, placed: list[tuple[int, _Placeholder]]) -> str | None:
        if len({placeholder.read for _, placeholder in placed}) > self._limits.max_images:
            return self._too_many()
        if (tokens := sum(placeholder.rows for _, placeholder in placed)) > (
            most := self._limits.max_image_tokens
        ):
            return f'the images take {tokens} tokens, and the limit is {most}: send fewer, or set `detail` to "low"'
        return None

    def _too_many(self) -> str:
        return f"the prompt has more than the limit of {self._limits.max_images} images"

    def _placed(self, prompt: list[int]) -> list[tuple[int, _Placeholder]]:
        placed, position = [], 0
        while position < len(prompt):
            if prompt[position] < 0:
                placeholder = self._placeholders[-prompt[position] - 1]
                placed.append((position, placeholder))
                position += placeholder.rows
            else:
                position += 1
        return placed


def _read_part(part: JsonObject) -> tuple[str, str | None]:
    image = part.get("image_url")
    fields = image if isinstance(image, dict) else {"url": image}
    url, detail = fields.get("url"), fields.get("detail") or part.get("detail")
    if not isinstance(url, str):
        raise InvalidRequestError("an image part needs `image_url.url`, as a string")
    if detail not in _DETAILS:
        raise InvalidRequestError(f'an image\'s `detail` must be "low", "high" or "auto", not {detail!r:.40}')
    return url, detail


def _plan(slicer: Slicer, size: tuple[int, int], *, low_detail: bool) -> tuple[tuple[int, int], Layout, int]:
    """The size to give the projector, the layout to use, and how many slices come before that layout's first."""
    plans = []
    for side in _LOW_DETAIL_SIDES if low_detail else (_LONGEST_SIDE, 1024, *_LOW_DETAIL_SIDES):
        fitted = _fitted(size, side)
        full = slicer.lay_out(*fitted)
        layout = slicer.overview(full) if low_detail else full
        if max(_rows(layout)) <= slicer.max_rows:
            plans.append((fitted, layout, len(_rows(full)) - len(_rows(layout))))
            if not low_detail:
                break
    if not plans:
        raise InvalidRequestError("this model's projector cannot take an image of this shape", "unsupported")
    return min(plans, key=lambda plan: len(_rows(plan[1])))


def _rows(layout: Layout) -> list[int]:
    return [piece for piece in layout if isinstance(piece, int)]


def _fitted(size: tuple[int, int], longest: int) -> tuple[int, int]:
    scale = min(max(1.0, _SHORTEST_SIDE / min(size)), longest / max(size))
    width, height = (max(_SHORTEST_SIDE, round(side * scale)) for side in size)
    return width, height


def _keys(digest: bytes, number: int, rows: int) -> list[int]:
    """Each row has 63 bits of its own, so a match of one row says nothing of the next."""
    drawn = np.frombuffer(hashlib.shake_256(b"%b %d" % (digest, number)).digest(8 * rows), "<i8")
    keys: list[int] = (drawn | np.int64(-(2**63))).tolist()
    return keys
