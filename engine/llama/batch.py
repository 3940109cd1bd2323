"""The batch that the library decodes."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..backend import Row, Traits, Vectors
from .library import llama


class Batch:
    """Arrays that the library reads in place, so that a step is one call whatever its size."""

    def __init__(self, traits: Traits) -> None:
        size, sequence_ids = traits.max_batch, traits.sequence_ids
        self._max_outputs = traits.max_outputs
        self._tokens: Any = (ctypes.c_int32 * size)()
        # A row of a grid image has four positions.
        self._positions: Any = (ctypes.c_int32 * (4 * size))()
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

    def with_vectors(self, vectors: Vectors, positions: NDArray[np.int32] | None) -> Any:
        """The batch as filled, but with these in place of its tokens. `positions` has a row for each of four axes."""
        assert len(vectors) == self.native.n_tokens and vectors.flags.c_contiguous
        if positions is not None:
            self._positions[: positions.size] = positions.ravel().tolist()
        native = llama.llama_batch.from_buffer_copy(self.native)
        native.token, native.embd = None, vectors.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        return native
