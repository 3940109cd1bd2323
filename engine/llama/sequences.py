"""The sequences in a llama context: copying, cutting, saving and restoring them.

A copy shares its source's memory, with two exceptions. Each is mended by giving the copy its own *partial state*, which
is the library's word for the window's cells and the recurrent state.

- A small window cache has room for one window in each sequence, and reuses the cells that fall out of it, but never
  shared ones. So sequences must not go on sharing them.
- A recurrent state that was rolled back is still in a spare place, which a copy would know nothing of.
"""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import library
from .context_plan import ContextPlan
from .library import llama
from .log import capture_log, flush_log
from .model import Model
from .positions import Positions

State = NDArray[np.uint8]
_WHOLE, _PARTIAL = 0, llama.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY


class Sequences:
    pointer: int
    _memory: int

    def __init__(self, model: Model, plan: ContextPlan) -> None:
        self.model = model
        self.traits = plan.traits
        self._plan = plan
        self._forget_sequences()

    def _forget_sequences(self) -> None:
        self._positions = Positions()
        self._rolled_back: set[int] = set()
        self._sharing_a_window: tuple[int, ...] = ()
        """The latest copy's source and target. Usually the source is emptied next, and then nothing has to be
        copied."""
        self._damage = ""
        """Why some sequence's state is wrong. Nothing may then be decoded or saved until all are cleared."""

    def can_resume(self, seq: int, length: int) -> bool:
        if self.traits.trims:
            return True
        self._stop_sharing_a_window()
        if not self._positions.can_cut(seq, length):
            return False
        end = self._positions.after(seq, length)
        if library.seq_last_position(self._memory, seq) == end - 1:
            return True
        # A sliding window's cells are recycled once they fall out of it. Recurrent state exists only at the end.
        window_start = max(0, end - self.model.window)
        return self.traits.rewinds and 0 <= library.seq_first_position(self._memory, seq) <= window_start

    def copy(self, source: int, target: int, length: int) -> None:
        self._stop_sharing_a_window()
        library.seq_copy(self._memory, source, target, 0, self._positions.after(source, length))
        self._positions.copy(source, target, length)
        if source in self._rolled_back:
            self._copy_partial_state(source, target)
        elif self._plan.small_window_cache:
            self._sharing_a_window = source, target

    def copy_range(self, source: int, target: int, start: int, end: int) -> None:
        library.seq_copy(self._memory, source, target, start, end)

    def truncate(self, seq: int, length: int) -> None:
        if not self.try_truncate(seq, length):
            raise RuntimeError(f"sequence {seq} cannot be cut to {length} tokens")

    def try_truncate(self, seq: int, length: int) -> bool:
        if not library.seq_remove(self._memory, seq, self._positions.after(seq, length) or -1, -1):
            return False
        self._positions.copy(seq, seq, length)
        if not length:
            self._rolled_back.discard(seq)
            if seq in self._sharing_a_window:
                self._sharing_a_window = ()
        elif self.traits.rollback:
            self._rolled_back.add(seq)
        return True

    def state_size(self, seq: int) -> int:
        return self._size(seq, _WHOLE) + len(self._trailer(seq))

    def partial_state_size(self, seq: int) -> int:
        return self._size(seq, _PARTIAL)

    def save(self, seq: int) -> object | None:
        return None if self._damage else self._read(seq, _WHOLE, self._trailer(seq))

    def restore(self, seq: int, state: Any) -> bool:
        self._stop_sharing_a_window()
        if not self._write(seq, _WHOLE, state):
            self.truncate(seq, 0)
            return False
        if self._plan.grid_images:
            self._positions.restore(seq, state)
        return True

    def _trailer(self, seq: int) -> bytes:
        return self._positions.saved(seq) if self._plan.grid_images else b""

    def _stop_sharing_a_window(self) -> None:
        if self._sharing_a_window:
            (_, target), self._sharing_a_window = self._sharing_a_window, ()
            self._copy_partial_state(target, target)

    def _copy_partial_state(self, source: int, target: int) -> None:
        if (state := self._read(source, _PARTIAL)) is None or not self._write(target, _PARTIAL, state):
            self._damage = "a sequence's state could not be copied"

    def _size(self, seq: int, flags: int) -> int:
        return int(llama.llama_state_seq_get_size_ext(self.pointer, seq, flags))

    def _read(self, seq: int, flags: int, trailer: bytes = b"") -> State | None:
        size = self._size(seq, flags)
        try:
            # Unlike a ctypes array, this is not filled with zeros first, under the GIL.
            state = np.empty(size + len(trailer), np.uint8)
        except MemoryError:
            return None
        state[size:] = np.frombuffer(trailer, np.uint8)
        capture_log()
        count = llama.llama_state_seq_get_data_ext(self.pointer, _address(state), size, seq, flags)
        return state if not flush_log() and count else None

    def _write(self, seq: int, flags: int, state: State) -> bool:
        capture_log()
        count = llama.llama_state_seq_set_data_ext(self.pointer, _address(state), state.size, seq, flags)
        return not flush_log() and bool(count)


def _address(state: State) -> Any:
    return ctypes.cast(state.ctypes.data, ctypes.POINTER(ctypes.c_uint8))
