"""Finds out what kind of model this is, by trying it in a small context.

That answers for architectures that we have never heard of. The state's size after one token and after two gives the
bytes for each token and for each sequence.
"""

from typing import NamedTuple

from callboard.protocols.events import MemoryKind

from ..backend import Row, Traits
from ..settings import Settings
from .context import LlamaContext, open_context
from .context_plan import ContextPlan
from .library import llama
from .model import Model

_CELLS = 256
_POOLING: dict[str | None, int] = {
    "mean": llama.LLAMA_POOLING_TYPE_MEAN,
    "cls": llama.LLAMA_POOLING_TYPE_CLS,
    "last": llama.LLAMA_POOLING_TYPE_LAST,
}


class ModelKind(NamedTuple):
    memory: MemoryKind
    pooling: int | None = None
    bytes_per_token: int = 0
    bytes_per_sequence: int = 0
    bytes_per_window_token: int = 0
    """The part of `bytes_per_token` that is needed only while the token is in the sliding window."""
    can_roll_back: bool = False
    """Whether the library can keep earlier copies of the recurrent state, to take a few tokens back."""


def examine(model: Model, settings: Settings) -> ModelKind:
    """In a dry run nothing can be decoded, so the sizes are left at 0."""
    traits = Traits(
        cells=_CELLS,
        sequence_ids=1,
        max_batch=8,
        max_outputs=8,
        efficient_batch=8,
        abortable=False,
        rewinds=False,
        trims=False,
        rollback=1,
    )
    with open_context(model, ContextPlan.of(settings, traits, _CELLS, slots=1)) as context:
        pooling = _POOLING.get(settings.pooling) or llama.llama_pooling_type(context.pointer)
        remembers = llama.llama_get_memory(context.pointer) and llama.llama_get_causal_attn(context.pointer)
        if not remembers and pooling <= llama.LLAMA_POOLING_TYPE_NONE:
            pooling = (
                llama.LLAMA_POOLING_TYPE_RANK if model.has_classifier() else llama.LLAMA_POOLING_TYPE_MEAN
            )
        pools = pooling > llama.LLAMA_POOLING_TYPE_NONE
        if not remembers or model.is_dry_run:
            return ModelKind("none", pooling) if pools else ModelKind(_memory_kind(model, rewinds=True))
        (one, window_one), (two, window_two) = (_sizes_after(context, at, int(not pools)) for at in range(2))
        if pools:
            return ModelKind("none", pooling, two - one, 2 * one - two)
        memory = _memory_kind(model, context.try_truncate(0, 1))
        window = window_two - window_one if memory == "sliding_window" else 0
        can_roll_back = model.is_stateful and llama.llama_n_rs_seq(context.pointer) > 0
        return ModelKind(memory, None, two - one, 2 * one - two, window, can_roll_back)


def _sizes_after(context: LlamaContext, position: int, outputs: int) -> tuple[int, int]:
    context.try_decoding([Row(0, position, [0], outputs)])
    return context.state_size(0), context.partial_state_size(0)


def _memory_kind(model: Model, rewinds: bool) -> MemoryKind:
    if llama.llama_model_is_recurrent(model.pointer):
        return "recurrent"
    if model.is_stateful or not rewinds:
        return "hybrid"
    return "sliding_window" if model.window else "attention"
