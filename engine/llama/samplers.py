"""The library's samplers, chained in llama-server's order."""

import ctypes
import math
import secrets
import time
import weakref
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from callboard.protocols.requests import Generation

from ..output.repetition import Dry
from ..output.sampling import (
    Bias,
    Logits,
    Penalties,
    Sampler,
    SamplingSettings,
    check_finite,
    nucleus,
    top_k_superset,
)
from . import library
from .context import LlamaContext
from .library import llama
from .vocabulary import LlamaVocabulary

# Below this, dividing logits by the temperature overflows.
_MIN_TEMPERATURE = 1e-6
# The library reads the highest 32-bit seed as "random".
_SEEDS = 2**32 - 1
_SEED_STRIDE = 0x9E3779B1
_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])

# NumPy narrows a vocabulary down much sooner than the library, but gives up the GIL to do so. A pick this slow
# had to win it back from a busy host, and then the library is the quicker way for a while.
_CONTENDED_SECONDS = 0.003
_PICKS_AFTER_CONTENTION = 64


class _Native:
    """Frees a sampler with its last reference. A chain frees its members."""

    def __init__(self, pointer: int) -> None:
        self.pointer = pointer
        weakref.finalize(self, library.sampler_free, pointer).atexit = False


class LlamaSamplers:
    def __init__(
        self, context: LlamaContext, vocabulary: LlamaVocabulary, defaults: SamplingSettings, max_length: int
    ) -> None:
        self.context = context
        self._vocabulary = vocabulary
        self._defaults = defaults
        self._max_length = max_length
        self._suppressed = vocabulary.suppressed_tokens()
        self.pieces = vocabulary.pieces
        self.vocab_size = len(vocabulary.pieces)
        self.picks_without_numpy = 0
        records = np.zeros(self.vocab_size, _CANDIDATE)
        self.record_fields, self.records_address = (records["id"], records["logit"]), records.ctypes.data

    def prepare(self, request: Generation) -> Callable[[list[int], int], Sampler]:
        settings = self._defaults.overridden_by(request)
        banned = [*self._suppressed, *(self._vocabulary.end_of_generation if request.ignore_eos else ())]
        offsets = request.logit_bias | dict.fromkeys(banned, -math.inf)
        seed = secrets.randbits(32) if request.seed in (None, -1) else request.seed
        bias = Bias(offsets) if offsets else None
        return partial(LlamaSampler, self, settings, bias, seed or 0)

    def window(self, last_n: int) -> int:
        """The length of a penalty's window: never more than the context, because a window is allocated up front."""
        return self._max_length if last_n < 0 else min(last_n, self._max_length)


class LlamaSampler:
    def __init__(
        self,
        factory: LlamaSamplers,
        settings: SamplingSettings,
        bias: Bias | None,
        seed: int,
        prompt: list[int],
        number: int,
    ) -> None:
        self._factory = factory
        self._context = factory.context
        self._settings = settings
        self._bias = bias
        self._penalties: list[Penalties | Dry] = []
        if Penalties.needed(settings):
            self._penalties.append(Penalties(settings, factory.window(settings.repeat_last_n), prompt))
        if Dry.needed(settings):
            self._penalties.append(
                Dry(settings, factory.window(settings.dry_penalty_last_n), prompt, factory.pieces)
            )
        greedy = self._greedy = settings.temperature < _MIN_TEMPERATURE
        self._uses_top_k = 0 < settings.top_k < factory.vocab_size
        # These two samplers take the logarithm of every probability, so they must not see a banned token's zero.
        self._needs_finite = not greedy and bool(settings.mirostat or settings.typical_p < 1)
        # The library's top-p sorts the whole vocabulary when no top-k comes before it.
        self._own_nucleus = settings.top_p < 1 and not (greedy or self._uses_top_k or self._needs_finite)
        self._can_narrow = greedy or (self._uses_top_k and not self._needs_finite)
        self._chain = _Native(library.chain_init(llama.llama_sampler_chain_params(no_perf=True)))
        seed = (seed + number * _SEED_STRIDE) % _SEEDS
        for name, *arguments in [("greedy",)] if greedy else self._stages(seed, factory.vocab_size):
            library.chain_add(self._chain.pointer, library.sampler_constructor(name)(*arguments))

    def logits(self, row: int) -> Logits:
        logits = self._context.logits(row)
        # A fault in any layer spoils the whole row, so one logit shows it. Reading all would give up the GIL.
        check_finite(logits[0])
        return logits

    def pick(self, row: int) -> int:
        # This raises for a row without logits, where the library's sampler would end the process.
        logits = self.logits(row)
        if self._bias:
            self._bias.apply(logits)
        for penalty in self._penalties:
            penalty.apply(logits)
        if self._own_nucleus:
            token = self._pick_among(nucleus(logits, self._settings.top_p, self._settings.min_p), logits)
        elif self._needs_finite:
            token = self._pick_among(np.flatnonzero(np.isfinite(logits)), logits)
        elif self._can_narrow and self._factory.picks_without_numpy <= 0:
            token = self._pick_narrowly(logits)
        elif (native_row := self._context.native_row(row)) is None:
            token = self._pick_among(np.arange(len(logits)), logits)
        else:
            self._factory.picks_without_numpy -= 1
            token = library.sampler_sample(self._chain.pointer, self._context.pointer, native_row)
        check_finite(logits[token])
        for penalty in self._penalties:
            penalty.accept(token)
        return token

    def accept(self, token: int) -> None:
        library.sampler_accept(self._chain.pointer, token)
        for penalty in self._penalties:
            penalty.accept(token)

    def interrupt(self, tokens: list[int]) -> None:
        for token in tokens:
            self.accept(token)

    def _pick_narrowly(self, logits: Logits) -> int:
        started = time.perf_counter()
        if self._greedy:
            token = int(logits.argmax())
        else:
            token = self._pick_among(top_k_superset(logits, self._settings.top_k), logits)
        if time.perf_counter() - started > _CONTENDED_SECONDS:
            self._factory.picks_without_numpy = _PICKS_AFTER_CONTENTION
        return token

    def _pick_among(self, tokens: NDArray[np.intp], logits: Logits) -> int:
        if not len(tokens):
            raise RuntimeError("no token is left to sample")
        count, (ids, values) = len(tokens), self._factory.record_fields
        ids[:count], values[:count] = tokens, logits[tokens]
        candidates = library.Candidates(self._factory.records_address, count, -1, False)
        library.sampler_apply(self._chain.pointer, candidates)
        if not 0 <= candidates.selected < candidates.size:
            raise RuntimeError("the sampler picked no token")
        token = ctypes.c_int32.from_address(candidates.data + candidates.selected * _CANDIDATE.itemsize).value
        library.sampler_accept(self._chain.pointer, token)
        return token

    def _stages(self, seed: int, vocab_size: int) -> Iterator[tuple[str, *tuple[float, ...]]]:
        settings = self._settings
        if settings.mirostat:
            yield ("temp", settings.temperature)
            target = (settings.mirostat_tau, settings.mirostat_eta)
            yield (
                ("mirostat", vocab_size, seed, *target, 100)
                if settings.mirostat == 1
                else ("mirostat_v2", seed, *target)
            )
            return
        if self._uses_top_k:
            yield ("top_k", settings.top_k)
        if settings.typical_p < 1:
            yield ("typical", settings.typical_p, 1)
        if settings.top_p < 1 and not self._own_nucleus:
            yield ("top_p", settings.top_p, 1)
        if settings.min_p and not self._own_nucleus:
            yield ("min_p", settings.min_p, 1)
        if settings.xtc_probability:
            # At a threshold of zero XTC would keep only the least likely token, even a banned one.
            yield ("xtc", settings.xtc_probability, max(settings.xtc_threshold, 1e-30), 1, seed)
        yield ("temp", settings.temperature)
        yield ("dist", seed)
