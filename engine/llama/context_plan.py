"""The sizes and options of a llama context, and the library's parameters for them."""

from typing import Any, Self

from msgspec import Struct

from ..backend import Traits
from ..machine import available_cores
from ..settings import CacheType, Settings
from .library import llama

_GGML_TYPES: dict[CacheType, int] = {"f32": 0, "f16": 1, "q4_0": 2, "q8_0": 8, "bf16": 30}
_FLASH_ATTENTION = {None: -1, False: 0, True: 1}


class ContextPlan(Struct, frozen=True, kw_only=True):
    traits: Traits
    ctx_size: int
    slots: int
    threads: int
    cache_type: CacheType
    flash_attention: bool | None = None
    pooling: int | None = None
    """The library's pooling type, for a context that embeds."""
    small_window_cache: bool = False
    """The window layers have cells for one window in each sequence, which is fewer than the pool has."""
    grid_images: bool = False
    """An image's rows have places in a grid, and not one position each."""

    @classmethod
    def of(cls, settings: Settings, traits: Traits, ctx_size: int, **others: Any) -> Self:
        return cls(
            traits=traits,
            ctx_size=ctx_size,
            threads=threads(settings),
            cache_type=settings.cache_type,
            flash_attention=settings.flash_attention,
            **others,
        )

    def parameters(self) -> Any:
        traits, params = self.traits, llama.llama_context_default_params()
        params.n_ctx = max(self.ctx_size, traits.max_batch)
        # With one micro-batch a decode, an abort is all or nothing, and pooling sees whole inputs.
        params.n_batch = params.n_ubatch = traits.max_batch
        params.n_seq_max, params.n_rs_seq = traits.sequence_ids, traits.rollback
        params.n_outputs_max = traits.max_outputs
        params.n_threads = params.n_threads_batch = self.threads
        params.type_k = params.type_v = _GGML_TYPES[self.cache_type]
        params.flash_attn_type = _FLASH_ATTENTION[self.flash_attention]
        params.kv_unified = params.no_perf = True
        params.swa_full = not self.small_window_cache
        if self.pooling is not None:
            params.embeddings, params.pooling_type = True, self.pooling
        return params


def threads(settings: Settings) -> int:
    return settings.threads or available_cores()
