"""A vision model's projector, through the library's mtmd."""

import ctypes
import importlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from callboard.protocols.errors import InvalidRequestError, ModelError

from ..backend import Vectors
from ..prepare.images import Layout
from ..tasks import Pixels
from ..vocabulary import Vocabulary
from .library import llama
from .log import LOG_CALLBACK, capture_log, flush_log, reservations
from .model import Model
from .positions import Grid

# The encoder asks us whether to go on after this many operations. Each question needs the GIL.
_OPERATIONS_AT_ONCE = 4
_TRIAL_SIZE = (640, 480)
# An image is enlarged, and its slices are held as floats. SmolVLM's 17 take 82 MiB.
_IMAGE_BYTES = 96 * 2**20
# Idefics and SmolVLM enlarge every image and cut it up, then add an overview after this token.
_OVERVIEW_TOKEN = b"<global-img>"


@cache
def _mtmd() -> Any:
    """Loaded on first use: a text model has no need of this library, and a build may leave it out."""
    try:
        module = importlib.import_module("llama_cpp.mtmd_cpp")
    except (OSError, RuntimeError) as error:
        raise ModelError(f"this build of llama-cpp-python cannot see images: {error}") from None
    module.mtmd_helper_log_set(LOG_CALLBACK, None)
    return module


class Chunks:
    """An image as the library has cut it up. It takes tens of megabytes, until it is collected."""

    def __init__(self, pointer: int) -> None:
        self.pointer = pointer
        weakref.finalize(self, _mtmd().mtmd_input_chunks_free, pointer).atexit = False

    def all(self) -> list[int]:
        count = _mtmd().mtmd_input_chunks_size(self.pointer)
        return [_mtmd().mtmd_input_chunks_get(self.pointer, index) for index in range(count)]

    def slices(self) -> list[int]:
        mtmd = _mtmd()
        return [
            each
            for each in self.all()
            if mtmd.mtmd_input_chunk_get_type(each) != mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT
        ]

    def layout(self) -> Layout:
        slices = self.slices()
        return [
            _mtmd().mtmd_input_chunk_get_n_tokens(each) if each in slices else _tokens(each)
            for each in self.all()
        ]


def _tokens(chunk: int) -> list[int]:
    count = ctypes.c_size_t()
    tokens = _mtmd().mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(count))
    return list(tokens[: count.value])


def _grid(chunk: int) -> Grid:
    count, image = (
        _mtmd().mtmd_input_chunk_get_n_tokens(chunk),
        _mtmd().mtmd_input_chunk_get_tokens_image(chunk),
    )
    columns = _mtmd().mtmd_image_tokens_get_decoder_pos(image, 0, count - 1).x + 1
    return np.stack(np.divmod(np.arange(count, dtype=np.int32), columns), axis=1)


def _is_a_plain_grid(chunk: int) -> bool:
    """Whether the library would place the chunk's rows as `positions` does."""
    mtmd, grid = _mtmd(), _grid(chunk)
    places = (mtmd.mtmd_decoder_pos * len(grid))()
    mtmd.mtmd_helper_image_get_decoder_pos(mtmd.mtmd_input_chunk_get_tokens_image(chunk), 1, places)
    expected = [(1, 1 + line, 1 + column, 0) for line, column in grid.tolist()]
    is_as_long = mtmd.mtmd_input_chunk_get_n_pos(chunk) == int(grid.max()) + 1
    return bool(is_as_long) and [(each.t, each.y, each.x, each.z) for each in places] == expected


class Projector:
    """Makes images into a model's input. Any thread may lay out and cut, and one thread at a time may encode."""

    def __init__(
        self, path: Path, model: Model, vocabulary: Vocabulary, threads: int, max_batch: int
    ) -> None:
        mtmd = _mtmd()
        self.path = path
        self.threads = threads
        self._vocabulary = vocabulary
        self._width: int = llama.llama_model_n_embd_inp(model.pointer)
        self._go_on: Callable[[], bool] = lambda: True
        self._operations = 0
        self._callback = llama.ggml_backend_sched_eval_callback(self._between_operations)
        params = mtmd.mtmd_context_params_default()
        params.use_gpu, params.n_threads, params.print_timings = model.on_gpu, threads, False
        if model.on_gpu:
            # Each call of a callback would wait for the GPU, which encodes a whole slice in a step's time anyway.
            params.device = model.placement.devices[-1].device.pointer
        else:
            params.cb_eval = self._callback
        self.has_grids = model.uses_mrope
        """Whether each row of an image comes with two more columns: its line and column in the image's grid."""
        self._load = partial(mtmd.mtmd_init_from_file, os.fsencode(path), model.pointer, params)
        # Only on a GPU is it ever loaded again, while other threads may be cutting.
        self._loading = threading.Lock() if model.on_gpu else None
        self._open()
        self.compute_bytes = reservations().host_compute + _IMAGE_BYTES
        """The host memory that cutting up and encoding an image takes."""
        self.whole_slices: bool = mtmd.mtmd_decode_use_non_causal(self.pointer, None)
        self.max_rows = max_batch if self.whole_slices else 2**31

    def _open(self) -> None:
        capture_log()
        self.pointer = self._load()
        reason = flush_log(expected=True)
        if not self.pointer:
            raise ModelError(f"cannot load the projector {self.path}: {reason}")

    @contextmanager
    def _opened(self) -> Iterator[int]:
        with self._loading or nullcontext():
            if not self.pointer:
                self._open()
            yield self.pointer

    def close(self) -> None:
        """A later use loads it again."""
        with self._loading or nullcontext():
            if self.pointer:
                _mtmd().mtmd_free(self.pointer)
                self.pointer = 0

    def lay_out(self, width: int, height: int) -> Layout:
        return self._cut(width, height, None).layout()

    def overview(self, layout: Layout) -> Layout:
        pieces = self._vocabulary.pieces
        for index, tokens in enumerate(layout):
            if isinstance(tokens, list) and pieces[tokens[-1]] == _OVERVIEW_TOKEN:
                return [[token for token in tokens if pieces[token].strip()], *layout[index + 1 :]]
        return layout

    def cut(self, pixels: Pixels) -> Chunks:
        # The library trusts the length.
        assert len(pixels.rgb) == 3 * pixels.width * pixels.height
        return self._cut(pixels.width, pixels.height, pixels.rgb)

    def encode(self, chunks: Chunks, number: int, go_on: Callable[[], bool]) -> Vectors:
        """On a CPU, `go_on` is called every few operations, and may block. If it says no, the result is garbage."""
        mtmd, chunk = _mtmd(), chunks.slices()[number]
        self._go_on, self._operations = go_on, 0
        with self._opened() as pointer:
            capture_log()
        code = mtmd.mtmd_encode_chunk(pointer, chunk)
        reason = flush_log()
        self._go_on = lambda: True
        if code or reason:
            if self._loading:
                # A backend that has failed once can fail for ever.
                self.close()
            raise RuntimeError(reason or f"llama.cpp returned {code}")
        shape = (mtmd.mtmd_input_chunk_get_n_tokens(chunk), self._width)
        rows = np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(self.pointer), shape)
        return np.hstack([rows, _grid(chunk)] if self.has_grids else [rows], dtype=np.float32)

    def try_encoding(self, side: int) -> None:
        """Encodes one slice of a grey square. Some flaws end the process only then."""
        self.encode(self._cut(side, side, b"\x80" * (3 * side * side)), 0, lambda: True)

    def flaw(self) -> str | None:
        """Why images could not be served correctly, if that is so."""
        if not _mtmd().mtmd_support_vision(self.pointer):
            return "it takes no images"
        chunks = self._cut(*_TRIAL_SIZE, None)
        if self.has_grids and not all(map(_is_a_plain_grid, chunks.slices())):
            return "it gives an image's rows other positions than Qwen-VL does, which is not supported"
        layout = chunks.layout()
        if any(isinstance(tokens, list) and min(tokens) < 0 for tokens in layout):
            return "the model lacks the tokens that go around an image, so the two do not belong together"
        if _flat(self._cut(*_TRIAL_SIZE, None, copies=2).layout()) != 2 * _flat(layout):
            return "it lays out an image according to what comes before it, which is not supported"
        return None

    def _between_operations(self, tensor: int, asking: bool, _: object) -> bool:
        """The library asks before each operation whether to call again after it. False to that call stops it."""
        if not asking:
            return self._go_on()
        self._operations += 1
        return self._operations % _OPERATIONS_AT_ONCE == 0

    def _cut(self, width: int, height: int, rgb: bytes | None, copies: int = 1) -> Chunks:
        """Cuts an image up, or without `rgb` only counts. No text goes in, so none can be taken for a marker."""
        mtmd = _mtmd()
        chunks = Chunks(mtmd.mtmd_input_chunks_init())
        bitmap = mtmd.mtmd_bitmap_init(
            width, height, ctypes.cast(ctypes.c_char_p(rgb), ctypes.POINTER(ctypes.c_uint8))
        )
        part = mtmd.mtmd_input_part(bitmap=bitmap)
        parts = (ctypes.POINTER(mtmd.mtmd_input_part) * copies)(*[ctypes.pointer(part)] * copies)
        try:
            with self._opened() as pointer:
                capture_log()
                code = mtmd.mtmd_tokenize_from_parts(pointer, chunks.pointer, parts, copies, False)
                reason = flush_log(expected=True)
        finally:
            mtmd.mtmd_bitmap_free(bitmap)
        if code:
            raise InvalidRequestError(
                f"the projector cannot take an image of {width} by {height} pixels: {reason}"
            )
        return chunks


def _flat(layout: Layout) -> list[int]:
    return [token for piece in layout for token in (piece if isinstance(piece, list) else [-1] * piece)]


@contextmanager
def open_projector(
    path: Path, model: Model, vocabulary: Vocabulary, threads: int, max_batch: int
) -> Iterator[Projector]:
    projector = Projector(path, model, vocabulary, threads, max_batch)
    try:
        if flaw := projector.flaw():
            raise ModelError(f"cannot use the projector {path}: {flaw}")
        yield projector
    finally:
        projector.close()
