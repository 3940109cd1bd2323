"""A llama context, as the scheduler's backend. One thread creates it, uses it and frees it."""

import ctypes
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from msgspec import Struct

from callboard.protocols.errors import ModelError

from ..backend import Outcome, Row, Traits, Vectors
from ..machine import can_start_threads
from ..output.sampling import Logits
from ..settings import CacheType
from . import library
from .library import llama
from .log import capture_log, compute_bytes, flush_log
from .model import Model
from .repacking import WeightLayouts

_GGML_TYPES: dict[CacheType, int] = {"f32": 0, "f16": 1, "q4_0": 2, "q8_0": 8, "bf16": 30}
_FLASH_ATTENTION = {None: -1, False: 0, True: 1}
_OUTCOMES: dict[int, Outcome] = {0: "ok", 2: "aborted"}


class ContextPlan(Struct, frozen=True, kw_only=True):
    traits: Traits
    ctx_size: int
    threads: int
    cache_type: CacheType
    flash_attention: bool | None = None
    pooling: int | None = None
    """The library's pooling type, for a context that embeds."""


class _Batch:
    """Arrays that the library reads in place, so that a step is one call whatever its size."""

    def __init__(self, traits: Traits) -> None:
        size, sequence_ids = traits.max_batch, traits.sequence_ids
        self._max_outputs = traits.max_outputs
        self._tokens: Any = (ctypes.c_int32 * size)()
        self._positions: Any = (ctypes.c_int32 * size)()
        self._id_counts = (ctypes.c_int32 * size)(*[1] * size)
        self._ids = (ctypes.c_int32 * sequence_ids)(*range(sequence_ids))
        self._id_addresses = [ctypes.addressof(self._ids) + 4 * seq for seq in range(sequence_ids)]
        self._id_pointers = (ctypes.c_void_p * size)()
        self._outputs: Any = (ctypes.c_int8 * size)()
        self.native = llama.llama_batch(
            token=self._tokens,
            pos=self._positions,
            n_seq_id=self._id_counts,
            seq_id=ctypes.cast(self._id_pointers, ctypes.POINTER(ctypes.POINTER(ctypes.c_int32))),
            logits=self._outputs,
        )

    def fill(self, rows: Sequence[Row]) -> None:
        """Raises if the rows do not fit, where the library would end the process."""
        if sum([row.outputs for row in rows]) > self._max_outputs:
            raise ValueError(f"a batch can have at most {self._max_outputs} outputs")
        end = 0
        for seq, position, tokens, outputs, filler in rows:
            count = len(tokens) + filler
            start, end = end, end + count
            self._tokens[start:end] = tokens + [0] * filler
            self._positions[start:end] = range(position, position + count)
            self._id_pointers[start:end] = [self._id_addresses[seq]] * count
            self._outputs[start:end] = [0] * (len(tokens) - outputs) + [1] * outputs + [0] * filler
        self.native.n_tokens = end

    def with_vectors(self, vectors: Vectors) -> Any:
        """The batch as filled, but with these in place of its tokens."""
        assert len(vectors) == self.native.n_tokens and vectors.flags.c_contiguous
        native = llama.llama_batch.from_buffer_copy(self.native)
        native.token, native.embd = None, vectors.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        return native


class LlamaContext:
    def __init__(
        self, model: Model, plan: ContextPlan, pointer: int, abort_flag: int, compute_bytes: int
    ) -> None:
        self.traits = plan.traits
        self.pointer = pointer
        self.compute_bytes = compute_bytes
        """The host memory that is reserved for a full batch."""
        self.last_error = ""
        self.checks_chunks = False
        """Whether a chunk that needs no logits gets them all the same, to show that its cells are finite."""
        self.layouts = WeightLayouts([], 0)
        self.model = model
        self._has_logits = plan.pooling is None
        self._poisoned = False
        self._team = plan.threads
        self._abort_flag = abort_flag
        self._memory = llama.llama_get_memory(pointer)
        self._compute = llama.llama_decode if self._memory else llama.llama_encode
        self._batch = _Batch(plan.traits)
        self._logits_type: Any = ctypes.c_float * model.vocab_size
        self._moved: dict[int, int | Logits] | None = None
        self._ranks = plan.pooling == llama.LLAMA_POOLING_TYPE_RANK
        self._pooled_type: Any = ctypes.c_float * llama.llama_model_n_embd_out(model.pointer)

    def decode(self, rows: Sequence[Row], vectors: Vectors | None = None) -> tuple[Outcome, float]:
        self._moved = None
        if self.checks_chunks:
            rows = _with_last_logits(rows, self.traits.max_outputs)
        capture_log()
        started = time.perf_counter()
        split = vectors is None and self._should_split(rows)
        code = self._two_passes(rows) if split else self._pass(rows, vectors)
        seconds = time.perf_counter() - started
        outcome = _OUTCOMES.get(code, "failed")
        reason = flush_log(expected=outcome == "aborted")
        self.model.check_whole()
        if outcome == "failed":
            self.last_error = reason or f"llama.cpp returned {code}"
        elif outcome == "ok" and self._has_logits and self._any_nan(rows):
            outcome, self._poisoned = "failed", True
            self.last_error = (
                "the logits are not finite, so the model's weights or the adapter may be damaged"
            )
        return outcome, seconds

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

    def _pass(self, rows: Sequence[Row], vectors: Vectors | None = None) -> int:
        self._batch.fill(rows)
        batch = self._batch.native if vectors is None else self._batch.with_vectors(vectors)
        self.layouts.select_for(batch.n_tokens)
        code: int = self._compute(self.pointer, batch)
        if self.model.on_gpu:
            # Otherwise the first getter would wait for the GPU, holding the GIL.
            llama.llama_synchronize(self.pointer)
        for row in rows:
            if row.filler and not code:
                self.truncate(row.seq, row.start + len(row.tokens))
        return code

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
        library.set_abort_callback(self.pointer, None, None)
        try:
            return self._pass(singles)
        finally:
            library.set_abort_callback(self.pointer, library.ABORT_CALLBACK, self._abort_flag)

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

    def can_resume(self, seq: int, length: int) -> bool:
        if self.traits.trims or library.seq_last_position(self._memory, seq) == length - 1:
            return True
        # A sliding window's cells are recycled once they fall out of it. Recurrent state exists only at the end.
        window_start = max(0, length - self.model.window)
        return self.traits.rewinds and 0 <= library.seq_first_position(self._memory, seq) <= window_start

    def copy(self, source: int, target: int, length: int) -> None:
        library.seq_copy(self._memory, source, target, 0, length)

    def copy_range(self, source: int, target: int, start: int, end: int) -> None:
        library.seq_copy(self._memory, source, target, start, end)

    def truncate(self, seq: int, length: int) -> None:
        if not self.try_truncate(seq, length):
            raise RuntimeError(f"sequence {seq} cannot be cut to {length} tokens")

    def try_truncate(self, seq: int, length: int) -> bool:
        return bool(library.seq_remove(self._memory, seq, length or -1, -1))

    def clear(self) -> None:
        if self._memory:
            # Attention reads free cells too, so a NaN in one has to be wiped.
            llama.llama_memory_clear(self._memory, self._poisoned)
            self._poisoned = False

    def state_size(self, seq: int) -> int:
        return int(llama.llama_state_seq_get_size(self.pointer, seq))

    def save(self, seq: int) -> object | None:
        try:
            # Unlike a ctypes array, this is not filled with zeros first, under the GIL.
            state = np.empty(self.state_size(seq), np.uint8)
        except MemoryError:
            return None
        return (
            state if llama.llama_state_seq_get_data(self.pointer, _bytes_of(state), state.size, seq) else None
        )

    def restore(self, seq: int, state: Any) -> bool:
        if llama.llama_state_seq_set_data(self.pointer, _bytes_of(state), state.size, seq):
            return True
        self.truncate(seq, 0)
        return False


def _with_last_logits(rows: Sequence[Row], max_outputs: int) -> Sequence[Row]:
    checked = [row if row.outputs else row._replace(outputs=1) for row in rows]
    return checked if sum([row.outputs for row in checked]) <= max_outputs else rows


def _bytes_of(state: Any) -> Any:
    return ctypes.cast(state.ctypes.data, ctypes.POINTER(ctypes.c_uint8))


@contextmanager
def open_context(model: Model, plan: ContextPlan) -> Iterator[LlamaContext]:
    with ExitStack() as cleanup:
        abort_flag = library.ggml_init(library.GgmlInitParams())
        cleanup.callback(library.ggml_free, abort_flag)
        if threadpool := library.new_threadpool(plan.threads):
            cleanup.callback(threadpool[1])
        capture_log()
        pointer = llama.llama_init_from_model(model.pointer, _parameters(plan, abort_flag))
        reason = flush_log(expected=True)
        if not pointer:
            raise ModelError(f"cannot create a context of {plan.ctx_size} tokens for {model.path}: {reason}")
        cleanup.callback(llama.llama_free, pointer)
        if threadpool:
            library.attach_threadpool(pointer, threadpool[0], threadpool[0])
        yield LlamaContext(model, plan, pointer, abort_flag, compute_bytes())


def _parameters(plan: ContextPlan, abort_flag: int) -> Any:
    traits, params = plan.traits, llama.llama_context_default_params()
    params.n_ctx = max(plan.ctx_size, traits.max_batch)
    # With one micro-batch a decode, an abort is all or nothing, and pooling sees whole inputs.
    params.n_batch = params.n_ubatch = traits.max_batch
    params.n_seq_max = traits.sequence_ids
    params.n_outputs_max = traits.max_outputs
    params.n_threads = params.n_threads_batch = plan.threads
    params.type_k = params.type_v = _GGML_TYPES[plan.cache_type]
    params.flash_attn_type = _FLASH_ATTENTION[plan.flash_attention]
    params.kv_unified = params.no_perf = True
    # A reduced window cache can be pinned whole by forks, and then fails decodes that our count says fit.
    params.swa_full = True
    params.abort_callback = ctypes.cast(library.ABORT_CALLBACK, llama.ggml_abort_callback)
    params.abort_callback_data = abort_flag
    if plan.pooling is not None:
        params.embeddings, params.pooling_type = True, plan.pooling
    return params
