"""A llama context, as the scheduler's backend. One thread creates it, uses it and frees it."""

import ctypes
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from typing import Any

import numpy as np
from msgspec.structs import replace

from callboard.protocols.errors import ModelError

from ..backend import Outcome, Row, Vectors
from ..log import get_logger
from ..machine import can_start_threads
from ..output.sampling import Logits
from . import library
from .batch import Batch
from .context_plan import ContextPlan
from .library import llama
from .log import capture_log, flush_log, reservations
from .model import Model
from .positions import Grid, continues_an_image
from .repacking import WeightLayouts
from .sequences import Sequences

log = get_logger(__name__)

_OUTCOMES: dict[int, Outcome] = {0: "ok", 2: "aborted"}


class LlamaContext(Sequences):
    def __init__(self, model: Model, plan: ContextPlan, abort_flag: int, threadpool: int | None) -> None:
        super().__init__(model, plan)
        self.last_error = ""
        self.checks_chunks = False
        """Whether a chunk that needs no logits gets them all the same, to show that its cells are finite."""
        self.layouts = WeightLayouts([], 0)
        self._has_logits = plan.pooling is None
        self._poisoned = False
        self._device_failed = False
        self._team = plan.threads
        self._abort_flag = abort_flag
        self._threadpool = threadpool
        self._batch = Batch(plan.traits)
        self._logits_type: Any = ctypes.c_float * model.vocab_size
        self._moved: dict[int, int | Logits] | None = None
        self._ranks = plan.pooling == llama.LLAMA_POOLING_TYPE_RANK
        self._pooled_type: Any = ctypes.c_float * llama.llama_model_n_embd_out(model.pointer)
        self._create()
        self._compute = llama.llama_decode if self._memory else llama.llama_encode
        self.traits = replace(plan.traits, attends_to_idle_cells=self.reserved.attends_to_idle_cells)

    def _create(self) -> None:
        capture_log()
        self.pointer = llama.llama_init_from_model(self.model.pointer, self._plan.parameters())
        reason, self.reserved = flush_log(expected=True), reservations()
        if not self.pointer:
            size, path = self._plan.ctx_size, self.model.path
            raise ModelError(f"cannot create a context of {size} tokens for {path}: {reason}")
        self._memory = llama.llama_get_memory(self.pointer)
        library.set_abort_callback(self.pointer, library.ABORT_CALLBACK, self._abort_flag)
        if self._threadpool:
            library.attach_threadpool(self.pointer, self._threadpool, self._threadpool)

    def close(self) -> None:
        if self.pointer:
            llama.llama_free(self.pointer)
            self.pointer = self._memory = 0

    def decode(
        self, rows: Sequence[Row], vectors: Vectors | None = None, grids: Sequence[Grid] = ()
    ) -> tuple[Outcome, float]:
        """`vectors` stand in for the tokens. Under M-RoPE they come with a grid for each row."""
        self._moved = None
        if self.checks_chunks:
            rows = _with_last_logits(rows, self.traits.max_outputs)
        started = time.perf_counter()
        self._stop_sharing_a_window()
        if self._damage:
            self.last_error, self._device_failed = self._damage, self.model.on_gpu
            return "failed", time.perf_counter() - started
        capture_log()
        split = vectors is None and self._should_split(rows)
        code = self._two_passes(rows) if split else self._pass(rows, vectors, grids)
        seconds = time.perf_counter() - started
        reason = flush_log(expected=code == 2)
        # Metal only logs the failure of a command buffer, and the decode returns 0.
        outcome = "failed" if reason and not code else _OUTCOMES.get(code, "failed")
        self.model.check_whole()
        if outcome == "failed":
            self.last_error, self._device_failed = reason or f"llama.cpp returned {code}", self.model.on_gpu
        elif outcome == "ok" and self._has_logits and self._any_nan(rows):
            outcome, self._poisoned = "failed", True
            self.last_error = (
                "the logits are not finite, so the model's weights or the adapter may be damaged"
            )
        return outcome, seconds

    def clear(self) -> None:
        """Empties every sequence. After a device's failure this makes the context again, or raises `ModelError`."""
        if self._device_failed:
            self._rebuild()
        if self._memory:
            # Attention reads free cells too, so a NaN in one has to be wiped.
            llama.llama_memory_clear(self._memory, self._poisoned)
        self._poisoned = False
        self._forget_sequences()

    def _rebuild(self) -> None:
        """A backend that has failed once can fail for ever, and a new context has a new backend."""
        log.warning("the device has failed, so the context is made again", reason=self.last_error)
        self._device_failed = False
        self._forget_sequences()
        self.close()
        self._create()
        self.try_decoding([Row(0, 0, [0], 1)], "no longer runs, because its device has failed")

    def try_decoding(self, rows: Sequence[Row], problem: str = "does not run") -> float:
        """Decodes while the model loads, when a failure is a `ModelError`. Returns the seconds taken."""
        outcome, seconds = self.decode(rows)
        if outcome != "ok":
            raise ModelError(f"{self.model.path} {problem}: {self.last_error}")
        return seconds

    def _any_nan(self, rows: Sequence[Row]) -> bool:
        """Whether any logits are NaN. A NaN in one cell fills its sequence's later logits, and passes the mask too."""
        end = 0
        for row in rows:
            end += len(row.tokens)
            if row.outputs and math.isnan(self.logits(end - 1)[0]):
                return True
        return False

    def _pass(self, rows: Sequence[Row], vectors: Vectors | None = None, grids: Sequence[Grid] = ()) -> int:
        positions = self._positions
        self._batch.fill(
            [row._replace(start=positions.of(row.seq, row.start)) for row in rows]
            if positions.images
            else rows
        )
        batch = self._batch.native
        if vectors is not None:
            batch = self._batch.with_vectors(vectors, positions.of_rows(rows, grids) if grids else None)
        self.layouts.select_for(batch.n_tokens)
        # An abort takes back whole positions, and so all that earlier steps computed of the image.
        with self._without_aborts() if any(map(continues_an_image, grids)) else nullcontext():
            code: int = self._compute(self.pointer, batch)
        if self.model.on_gpu:
            # Otherwise the first getter would wait for the GPU, holding the GIL.
            llama.llama_synchronize(self.pointer)
        if not code:
            for row, grid in zip(rows, grids, strict=False):
                positions.add(row, grid)
            for row in rows:
                self._rolled_back.discard(row.seq)
                if row.filler:
                    self.truncate(row.seq, row.start + len(row.tokens))
        return code

    @contextmanager
    def _without_aborts(self) -> Iterator[None]:
        library.set_abort_callback(self.pointer, None, None)
        try:
            yield
        finally:
            library.set_abort_callback(self.pointer, library.ABORT_CALLBACK, self._abort_flag)

    def _should_split(self, rows: Sequence[Row]) -> bool:
        """Whether chunks and single tokens are quicker in two passes than in one.

        Beside a chunk, the CPU's tiled attention reads every stream's cells for a whole tile of tokens. That costs far
        more than a second pass: 63 streams with 2 prompt tokens take three times as long as 64 streams.
        """
        if len(rows) < 2 or self.model.on_gpu or not self.traits.rewinds:
            return False
        lengths = [len(row.tokens) + row.filler for row in rows]
        return min(lengths) == 1 < max(lengths) and sum(lengths) >= self.traits.efficient_batch

    def _two_passes(self, rows: Sequence[Row]) -> int:
        """Chunks first, then single tokens. Only the first pass can be aborted, so a decode is all or nothing."""
        if code := self._pass([row for row in rows if len(row.tokens) > 1]):
            return code
        moved: dict[int, int | Logits] = {}
        singles: list[Row] = []
        end = 0
        for row in rows:
            end += len(row.tokens)
            if len(row.tokens) == 1:
                moved[end - 1] = len(singles)
                singles.append(row)
            else:
                moved |= {at: self.logits(at - len(singles)).copy() for at in range(end - row.outputs, end)}
        self._moved = moved
        with self._without_aborts():
            return self._pass(singles)

    def set_threads(self, threads: int) -> None:
        """Sets the number of compute threads, which must not exceed the plan's: the library's pool has no more."""
        # OpenMP ends the threads that a smaller team does not need. One thread works without a team.
        if threads > 1:
            if can_start_threads(threads - self._team):
                self._team = threads
            threads = self._team
        llama.llama_set_n_threads(self.pointer, threads, threads)

    def set_abort(self, raised: bool) -> None:
        library.ggml_set_no_alloc(self._abort_flag, raised)

    def native_row(self, row: int) -> int | None:
        """The library's index of this row's logits, or None if a second pass has left only our copy."""
        place = self._moved[row] if self._moved else row
        return place if isinstance(place, int) else None

    def logits(self, row: int) -> Logits:
        """A view of this row's logits, which is valid until the next decode."""
        if self._moved:
            if not isinstance(place := self._moved[row], int):
                return place
            row = place
        address = library.get_logits(self.pointer, row)
        if not address:
            raise RuntimeError(f"position {row} of the batch has no logits")
        return np.frombuffer(self._logits_type.from_address(address), np.float32)

    def pooled(self, seq: int, normalize: bool) -> list[float] | float:
        address = library.get_pooled(self.pointer, seq)
        if not address:
            raise RuntimeError(f"sequence {seq} has no pooled output")
        if self._ranks:
            return ctypes.c_float.from_address(address).value
        vector = np.frombuffer(self._pooled_type.from_address(address), np.float32)
        values: list[float] = (
            vector / (math.sqrt(vector.dot(vector)) or 1.0) if normalize else vector
        ).tolist()
        return values


def _with_last_logits(rows: Sequence[Row], max_outputs: int) -> Sequence[Row]:
    checked = [row if row.outputs else row._replace(outputs=1) for row in rows]
    return checked if sum([row.outputs for row in checked]) <= max_outputs else rows


@contextmanager
def open_context(model: Model, plan: ContextPlan) -> Iterator[LlamaContext]:
    with ExitStack() as cleanup:
        abort_flag = library.ggml_init(library.GgmlInitParams())
        cleanup.callback(library.ggml_free, abort_flag)
        if threadpool := library.new_threadpool(plan.threads):
            cleanup.callback(threadpool[1])
        context = LlamaContext(model, plan, abort_flag, threadpool[0] if threadpool else None)
        yield cleanup.enter_context(closing(context))
