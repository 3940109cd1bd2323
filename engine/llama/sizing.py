"""Finds out what kind of model this is, and plans a context that suits the model and the machine.

The state's size after one token and after two gives the bytes for each token and for each sequence. The first plan
fits those to the spare memory. Each later plan halves the cache's sequence ids, and a context size that we chose.
"""

from collections.abc import Iterator
from typing import NamedTuple

from callboard.protocols.events import MemoryKind

from ..backend import Row, Traits
from ..log import get_logger
from ..machine import available_cores, available_memory, obtainable_memory
from ..settings import Settings
from . import devices
from .context import ContextPlan, LlamaContext, open_context
from .library import llama
from .model import Model, mapped_weights

log = get_logger("callboard.engine")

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
MAX_DEFAULT_HOST_CACHE = 2 * 2**30
_BOOKKEEPING_PER_CELL = 64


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
        remembers = llama.llama_get_memory(context.pointer) and llama.llama_get_causal_attn(context.pointer)
        if not remembers and pooling <= llama.LLAMA_POOLING_TYPE_NONE:
            pooling = (
                llama.LLAMA_POOLING_TYPE_RANK if model.has_classifier() else llama.LLAMA_POOLING_TYPE_MEAN
            )
        if not remembers:
            return ModelKind("none", pooling)
        pools = pooling > llama.LLAMA_POOLING_TYPE_NONE
        one, two = (_state_after_token(context, position, outputs=int(not pools)) for position in range(2))
        if pools:
            return ModelKind("none", pooling, two - one, 2 * one - two)
        return ModelKind(_memory_kind(model, context.try_truncate(0, 1)), None, two - one, 2 * one - two)


def plans(
    model: Model, kind: ModelKind, settings: Settings, slots: int, reserved: int = 0
) -> Iterator[ContextPlan]:
    """The plan that suits the free memory, then smaller ones, for when it cannot be allocated after all.

    `reserved` is host memory that still looks free, but is not.
    """
    spare = int(_spare_memory(model, reserved) * settings.memory_share)
    ctx_size = settings.ctx_size or _default_context(model, kind, spare)
    # Recurrent state takes at most a sixteenth of what is spare.
    cache_ids = min(CACHE_IDS, max(MIN_CACHE_IDS, spare // 16 // max(1, kind.bytes_per_sequence) - slots))
    previous = None
    while True:
        if kind.pooling is None:
            plan = _plan_generation(model, kind, settings, ctx_size, slots + cache_ids)
        else:
            plan = _plan_pooling(model, kind, settings, ctx_size, slots)
        if plan == previous:
            return
        yield plan
        previous = plan
        ctx_size = settings.ctx_size or min(plan.ctx_size, max(MAX_BATCH, plan.ctx_size // 2))
        cache_ids = max(MIN_CACHE_IDS, cache_ids // 2)


def plan_draft(
    model: Model, kind: ModelKind, settings: Settings, main: ContextPlan, slots: int
) -> ContextPlan:
    return _plan_generation(model, kind, settings, main.ctx_size, slots + MIN_CACHE_IDS)


def context_bytes(model: Model, kind: ModelKind, plan: ContextPlan) -> int:
    """The host memory that creating this context takes. Its compute buffers come on top."""
    traits = plan.traits
    cells = 0 if kind.memory == "recurrent" else max(plan.ctx_size, traits.max_batch)
    state = cells * kind.bytes_per_token + traits.sequence_ids * kind.bytes_per_sequence
    logits = 4 * model.vocab_size * traits.sequence_ids
    return int(state * model.host_share) + cells * _BOOKKEEPING_PER_CELL + logits


def warn_if_short(model: Model, plan: ContextPlan, settings: Settings) -> None:
    if not settings.ctx_size and plan.ctx_size < min(DEFAULT_CONTEXT_RANGE[0], model.trained_length):
        log.warning(
            f"Memory is short, so the context holds only {plan.ctx_size} tokens. "
            "Free some memory, or set ctx_size or cache_type."
        )


def host_cache(settings: Settings, reserved: int = 0) -> int:
    """The most bytes for evicted sequences. They are taken only later, when a refusal would help nobody."""
    if settings.cache_ram is None:
        return int(min(MAX_DEFAULT_HOST_CACHE, _spare_host_memory(reserved) // 8) * settings.memory_share)
    asked, most = settings.cache_ram * 2**20, max(0, obtainable_memory() - reserved) * 3 // 4
    if asked > most:
        log.warning(f"Memory is short, so cache_ram is {most // 2**20} MiB and not {settings.cache_ram}.")
    return min(asked, most)


def threads(settings: Settings) -> int:
    return settings.threads or available_cores()


def _spare_host_memory(reserved: int) -> int:
    return max(0, available_memory() - mapped_weights() - reserved)


def _spare_memory(model: Model, reserved: int) -> int:
    """What the weights leave, where the context will be: each layer's cache lies beside its weights."""
    device = devices.free_gpu_memory() if model.on_gpu else None
    if device is None:
        return _spare_host_memory(reserved)
    return min(device, _spare_host_memory(reserved)) if model.host_share else device


def _default_context(model: Model, kind: ModelKind, spare: int) -> int:
    if kind.pooling is not None:
        return MAX_DEFAULT_POOLING_LENGTH
    shortest, longest = DEFAULT_CONTEXT_RANGE
    tokens = spare // max(1, kind.bytes_per_token)
    # Take a quarter, because the application needs memory too, or up to two thirds to reach a usable length.
    affordable = max(tokens // 4, min(tokens * 2 // 3, shortest), MAX_BATCH) // 256 * 256
    return min(max(model.trained_length, shortest), longest, affordable)


def _plan_generation(
    model: Model, kind: ModelKind, settings: Settings, ctx_size: int, ids: int
) -> ContextPlan:
    ids = min(MAX_SEQUENCE_IDS, ids)
    # Recurrent state is the same size at any length, so only the ids run out.
    cells = ctx_size * ids if kind.memory == "recurrent" else ctx_size
    traits = _traits(kind.memory, model, cells=cells, sequence_ids=ids, max_batch=MAX_BATCH, max_outputs=ids)
    return _plan(traits, ctx_size, settings)


def _plan_pooling(
    model: Model, kind: ModelKind, settings: Settings, ctx_size: int, slots: int
) -> ContextPlan:
    length = min(model.trained_length, ctx_size)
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
    return ContextPlan(
        traits=traits,
        ctx_size=ctx_size,
        threads=threads(settings),
        cache_type=settings.cache_type,
        flash_attention=settings.flash_attention,
        pooling=pooling,
    )


def _state_after_token(context: LlamaContext, position: int, outputs: int) -> int:
    context.try_decoding([Row(0, position, [0], outputs)])
    return context.state_size(0)


def _memory_kind(model: Model, rewinds: bool) -> MemoryKind:
    if llama.llama_model_is_recurrent(model.pointer):
        return "recurrent"
    if llama.llama_model_is_hybrid(model.pointer) or not rewinds:
        return "hybrid"
    return "sliding_window" if model.window else "attention"
