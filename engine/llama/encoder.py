"""Encodes a slice a little at a time.

The library encodes in one call that takes seconds. So that call has a thread of its own, which waits between two
operations whenever its time is up. The decode thread waits while it works, so the two never compete for the cores.
A GPU encodes a slice without a pause.

Each slice gets a new thread. OpenMP keeps a team for as long as its thread lives, and stops spinning at barriers
while its threads outnumber the cores, which would slow every decode.
"""

import threading
import time
from collections.abc import Sequence

import numpy as np

from ..backend import CoreLock, Outcome, Row, Vectors
from ..machine import can_start_threads
from ..tasks import Slice
from .context import LlamaContext
from .library import llama
from .projector import Chunks, Projector


class _Encoding(threading.Thread):
    def __init__(
        self, projector: Projector, part: Slice, chunks: Chunks | None, earlier: threading.Thread | None
    ) -> None:
        super().__init__(name="callboard-encode", daemon=True)
        self._projector = projector
        self._earlier = earlier
        self._changed = threading.Condition()
        self._until = 0.0
        self._computing = self._abandoned = False
        self._outcome: Vectors | Exception | None = None
        self.part = part
        self.chunks = chunks

    def work(self, seconds: float) -> Vectors | Exception | None:
        with self._changed:
            self._until = time.monotonic() + seconds
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._outcome is not None, seconds)
            # Cutting up an image cannot pause, but takes only one core, so it goes on beside the next step.
            self._changed.wait_for(lambda: not self._computing)
            return self._outcome

    def abandon(self) -> None:
        with self._changed:
            self._abandoned, self.chunks = True, None
            self._changed.notify_all()

    def run(self) -> None:
        outcome: Vectors | Exception | None
        try:
            outcome = self._encode()
        except Exception as error:
            outcome = error
        with self._changed:
            self._outcome, self._computing = outcome, False
            if self._abandoned:
                self._outcome = self.chunks = None
            self._changed.notify_all()

    def _encode(self) -> Vectors | None:
        if self._earlier:
            self._earlier.join()
            self._earlier = None
        if (chunks := self.chunks) is None:
            # Neither reading nor cutting can be interrupted.
            pixels = None if self._abandoned else self.part.image.read()
            if pixels is None or self._abandoned:
                return None
            chunks = self.chunks = self._projector.cut(pixels)
        return self._projector.encode(chunks, self.part.number, self._go_on) if self._go_on() else None

    def _go_on(self) -> bool:
        with self._changed:
            while not self._abandoned and time.monotonic() >= self._until:
                self._computing = False
                self._changed.notify_all()
                self._changed.wait()
            self._computing = not self._abandoned
            return self._computing


class LlamaEncoder:
    def __init__(self, projector: Projector, context: LlamaContext) -> None:
        self._projector = projector
        self._context = context
        self._latest: _Encoding | None = None

    def begin(self, part: Slice) -> None:
        earlier = self._latest
        chunks = earlier.chunks if earlier and earlier.part.image.digest == part.image.digest else None
        self.stop()
        if not can_start_threads(self._projector.threads):
            raise RuntimeError("no thread can be started to encode the image")
        encoding = _Encoding(self._projector, part, chunks, earlier)
        encoding.start()
        self._latest = encoding

    def work(self, seconds: float, core_lock: CoreLock) -> Vectors | None:
        assert self._latest and self._latest.native_id
        core_lock.is_helped_by(self._latest.native_id, self._projector.threads)
        outcome = self._latest.work(seconds)
        if isinstance(outcome, Exception):
            raise outcome
        if outcome is not None and not np.isfinite(outcome).all():
            raise ValueError("the projector's output for this image is not finite")
        return outcome

    def stop(self) -> None:
        if self._latest:
            self._latest.abandon()

    def decode(self, rows: Sequence[Row], vectors: list[Vectors]) -> tuple[Outcome, float]:
        llama.llama_set_causal_attn(self._context.pointer, not self._projector.whole_slices)
        try:
            if not self._projector.has_grids:
                return self._context.decode(rows, np.concatenate(vectors))
            grids = [each[:, -2:].astype(np.int32) for each in vectors]
            return self._context.decode(rows, np.concatenate([each[:, :-2] for each in vectors]), grids)
        finally:
            llama.llama_set_causal_attn(self._context.pointer, True)

    def close(self) -> None:
        self.stop()
        if self._latest:
            self._latest.join()
