"""Finds out what kind of model this is, and plans a context that suits it and the machine."""

from typing import NamedTuple

from callboard.protocols.errors import ModelError
from callboard.protocols.events import MemoryKind

from ..backend import Row, Traits
from ..machine import available_cores, available_memory
from ..settings import Settings
from .context import ContextPlan, LlamaContext, open_context
from .library import llama
from .model import Model

DEFAULT_SLOTS = 8
DEFAULT_POOLING_SLOTS = 128
MAX_SEQUENCE_IDS = 256
# Each id reserves a row of logits. Entries beyond these go to host memory.
CACHE_IDS = 56
MIN_CACHE_IDS = 4
MAX_BATCH = 512
# The CPU's tiled attention kernel starts here: at depth, 63 tokens take far longer than 64.
EFFICIENT_BATCH = 64
POOLING_BATCH = 256
DEFAULT_CONTEXT_RANGE = (4096, 32768)
MAX_DEFAULT_POOLING_LENGTH = 8192


class ModelKind(NamedTuple):
    memory: MemoryKind
    pooling: int | None = None
    bytes_per_token: int = 0
    bytes_per_sequence: int = 0


def examine(model: Model, settings: Settings) -> ModelKind:
    """Tries the model in a small context, which answers for architectures that we have never heard of."""
    traits = _traits("recurrent", model, cells=256, sequence_ids=1, max_batch=8, max_outputs=8)
    with open_context(model, _plan(traits, 256, settings)) as context:
        pooling = llama.llama_pooling_type(context.pointer)
        if pooling > llama.LLAMA_POOLING_TYPE_NONE:
            return ModelKind("none", pooling)
        if not llama.llama_get_memory(context.pointer) or not llama.llama_get_causal_attn(context.pointer):
            ranks = model.has_classifier()
            return ModelKind(
                "none", llama.LLAMA_POOLING_TYPE_RANK if ranks else llama.LLAMA_POOLING_TYPE_MEAN
            )
        one, two = (_state_after_token(context, position) for position in range(2))
        return ModelKind(_memory_kind(model, context.try_truncate(0, 1)), None, two - one, 2 * one - two)


def plan_generation(model: Model, kind: ModelKind, settings: Settings, slots: int) -> ContextPlan:
    # We are a guest: the pool takes at most a quarter of what the weights leave, and recurrent state a sixteenth.
    spare = max(0, available_memory() - (0 if model.on_gpu else llama.llama_model_size(model.pointer)))
    shortest, longest = DEFAULT_CONTEXT_RANGE
    affordable = max(MAX_BATCH, spare // 4 // max(1, kind.bytes_per_token) // 256 * 256)
    ctx_size = settings.ctx_size or min(max(model.trained_length, shortest), longest, affordable)
    cache_ids = min(CACHE_IDS, max(MIN_CACHE_IDS, spare // 16 // max(1, kind.bytes_per_sequence) - slots))
    ids = min(MAX_SEQUENCE_IDS, slots + cache_ids)
    # Recurrent state is the same size at any length, so only the ids run out.
    cells = ctx_size * ids if kind.memory == "recurrent" else ctx_size
    traits = _traits(kind.memory, model, cells=cells, sequence_ids=ids, max_batch=MAX_BATCH, max_outputs=ids)
    return _plan(traits, ctx_size, settings)


def plan_pooling(model: Model, kind: ModelKind, settings: Settings, slots: int) -> ContextPlan:
    length = min(model.trained_length, settings.ctx_size or MAX_DEFAULT_POOLING_LENGTH)
    batch = max(length, MAX_BATCH)
    traits = _traits("none", model, cells=length, sequence_ids=slots, max_batch=batch, max_outputs=batch)
    return _plan(traits, length, settings, kind.pooling)


def _traits(memory: MemoryKind, model: Model, **sizes: int) -> Traits:
    rewinds = memory in ("attention", "sliding_window")
    stateful = llama.llama_model_is_recurrent(model.pointer) or llama.llama_model_is_hybrid(model.pointer)
    return Traits(
        efficient_batch=POOLING_BATCH if memory == "none" else EFFICIENT_BATCH,
        # An abort leaves recurrent state half updated, with no error. GPU backends ignore the flag.
        abortable=(rewinds or memory == "none") and not stateful and not model.on_gpu,
        rewinds=rewinds,
        trims=memory == "attention",
        # A filled chunk beside streams relies on their having a pass of their own, which only a CPU gives them.
        fill_limit=model.trained_length if memory == "attention" and not model.on_gpu else 0,
        **sizes,
    )


def _plan(traits: Traits, ctx_size: int, settings: Settings, pooling: int | None = None) -> ContextPlan:
    threads = settings.threads or available_cores()
    return ContextPlan(
        traits=traits,
        ctx_size=ctx_size,
        threads=threads,
        cache_type=settings.cache_type,
        flash_attention=settings.flash_attention,
        pooling=pooling,
    )


def _state_after_token(context: LlamaContext, position: int) -> int:
    if context.decode([Row(0, position, [0], 1)])[0] != "ok":
        raise ModelError(f"the model does not run: {context.last_error}")
    return context.state_size(0)


def _memory_kind(model: Model, rewinds: bool) -> MemoryKind:
    if llama.llama_model_is_recurrent(model.pointer):
        return "recurrent"
    if llama.llama_model_is_hybrid(model.pointer) or not rewinds:
        return "hybrid"
    return "sliding_window" if model.window else "attention"
