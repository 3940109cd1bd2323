"""Plans a context that suits the model and the memory that its weights have left.

Each layer's state lies beside its weights, so the host and each device have a budget, and a plan has to fit them all.
Sequence ids cost nothing with plain attention, but each takes a recurrent state or a window's cells. The budget is
spent in this order:

1. The fewest ids that can work, and then the longest context.
2. Up to a sixth of that length is given back for the ids of the default slots, and then for speculation's rollback.
3. What little more is left buys ids for the cache.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..backend import Traits
from ..log import get_logger
from ..machine import available_memory, obtainable_memory
from ..settings import Settings
from .context_plan import ContextPlan
from .devices import Device
from .kinds import ModelKind
from .model import Model, mapped_weights

log = get_logger("callboard.engine")

MAX_LAYERS = 512
DEFAULT_SLOTS = 8
MIN_DEFAULT_SLOTS = 2
DEFAULT_POOLING_SLOTS = 128
MAX_SEQUENCE_IDS = 256
# Each id reserves a row of logits. Entries beyond these go to host memory.
MAX_CACHE_IDS = 56
USUAL_CACHE_IDS = 4
MIN_CACHE_IDS = 2
MAX_ROLLBACK = 7
MAX_BATCH = 512
# The CPU's tiled attention kernel starts here: at depth, 63 tokens take far longer than 64.
EFFICIENT_BATCH = 64
# On a CPU, attention over a larger batch of inputs costs more than the batch saves.
CPU_POOLING_BATCH = 256
GPU_POOLING_BATCH = 2048
USABLE_CONTEXT = 4096
MAX_DEFAULT_CPU_CONTEXT = 32768
MAX_DEFAULT_GPU_CONTEXT = 131072
MAX_DEFAULT_POOLING_LENGTH = 8192
MAX_DEFAULT_HOST_CACHE = 2 * 2**30
# CUDA takes scratch memory as it goes, and ends the process if there is none.
_MAX_MARGIN = 2**30
_CELL_STEP = 256
_BOOKKEEPING_PER_CELL = 64


class Examined(NamedTuple):
    model: Model
    kind: ModelKind


class Reserved(NamedTuple):
    """Memory that still looks free, but is not."""

    host: int = 0
    device: int = 0


class _Sizes(NamedTuple):
    ctx_size: int
    ids: int
    rollback: int = 0


class _Memory(NamedTuple):
    """The host's or one device's."""

    cost: Callable[[_Sizes], float]
    usual: float
    most: float
    """The bytes that may be taken to reach a usable context and the default slots."""


def margin(device: Device) -> int:
    return min(_MAX_MARGIN, device.total // 8)


def free_bytes(device: Device) -> int:
    return device.free if device.total else available_memory()


def plans(
    models: Sequence[Examined], settings: Settings, reserved: Reserved, sees_images: bool = False
) -> Iterator[ContextPlan]:
    """The first model's plan, then smaller ones, for when it cannot be allocated after all."""
    main, memories = models[0], _memories(models, settings, reserved)
    if main.kind.pooling is not None:
        yield from _pooling_plans(main, settings)
        return
    usable = _Sizes(settings.ctx_size or USABLE_CONTEXT, (settings.slots or DEFAULT_SLOTS) + USUAL_CACHE_IDS)
    memories = [each._replace(most=max(each.usual, min(each.most, each.cost(usable)))) for each in memories]
    cache_ids, previous = MAX_CACHE_IDS, None
    while (sizes := _spend(main, settings, memories, cache_ids)) != previous:
        yield _generating_plan(main, settings, sizes, sees_images and main.model.uses_mrope)
        memories = [_Memory(each.cost, *[each.cost(sizes) / 2] * 2) for each in memories]
        cache_ids, previous = max(USUAL_CACHE_IDS, cache_ids // 2), sizes


def extreme_plans(model: Model, kind: ModelKind, settings: Settings) -> list[ContextPlan]:
    """With the fewest ids, the plans for the shortest context that we would choose and for the longest."""
    examined = Examined(model, kind)
    if kind.pooling is not None:
        return [next(_pooling_plans(examined, settings))] * 2
    lengths = settings.ctx_size or USABLE_CONTEXT, _longest(model, settings)
    return [_generating_plan(examined, settings, _Sizes(each, _fewest_ids(settings))) for each in lengths]


def plan_draft(draft: Examined, settings: Settings, main: ContextPlan) -> ContextPlan:
    return _generating_plan(draft, settings, _Sizes(main.ctx_size, main.slots + MIN_CACHE_IDS))


def host_bytes(examined: Examined, plan: ContextPlan) -> int:
    """The host memory that creating this context takes. Its compute buffers come on top."""
    traits, model = plan.traits, examined.model
    sizes = _Sizes(max(plan.ctx_size, traits.max_batch), traits.sequence_ids, traits.rollback)
    cells = 0 if examined.kind.memory == "recurrent" else sizes.ctx_size
    logits = 4 * model.vocab_size * traits.sequence_ids
    state = _state_bytes(examined, sizes) * model.placement.host_share
    return int(state) + cells * _BOOKKEEPING_PER_CELL + logits


def warn_if_short(model: Model, plan: ContextPlan, settings: Settings) -> None:
    if not settings.ctx_size and plan.ctx_size < min(USABLE_CONTEXT, model.trained_length):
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


def _spare_host_memory(reserved: int) -> int:
    return max(0, available_memory() - mapped_weights() - reserved)


def _memories(models: Sequence[Examined], settings: Settings, reserved: Reserved) -> list[_Memory]:
    def on_host(sizes: _Sizes) -> float:
        return sum(_state_bytes(each, sizes) * each.model.placement.share_of_host_memory for each in models)

    def on_device(device: Device) -> _Memory:
        users = [(each, part) for each in models for part in each.model.placement.on(device)]
        placements = [each.model.placement for each, _ in users]
        per_token = sum(placement.compute_bytes_per_token for placement in placements)

        def cost(sizes: _Sizes) -> float:
            state = sum(_state_bytes(each, sizes) * part.share for each, part in users)
            return state + per_token * max(0, sizes.ctx_size - (settings.ctx_size or USABLE_CONTEXT))

        free: float = free_bytes(device.now()) - sum(placement.compute_bytes for placement in placements)
        free -= reserved.device * sum(part.share for part in models[0].model.placement.on(device))
        return _Memory(cost, share * (free - margin(device)), share * (free - min(free, margin(device)) / 2))

    share, spare = settings.memory_share, _spare_host_memory(reserved.host)
    devices = {part.device.pointer: part.device for each in models for part in each.model.placement.devices}
    # The application needs the host's memory too.
    return [_Memory(on_host, share * spare / 4, share * spare * 2 / 3), *map(on_device, devices.values())]


def _state_bytes(examined: Examined, sizes: _Sizes) -> int:
    kind = examined.kind
    window = kind.bytes_per_window_token * _window_cells(examined, sizes)
    cells = (kind.bytes_per_token - kind.bytes_per_window_token) * sizes.ctx_size
    # With plain attention a sequence's own bytes are only the header of a saved state.
    states = (
        kind.bytes_per_sequence * sizes.ids * (1 + sizes.rollback)
        if kind.memory in ("hybrid", "recurrent")
        else 0
    )
    return cells + window + states


def _window_cells(examined: Examined, sizes: _Sizes) -> int:
    model, kind = examined
    # With M-RoPE a window is counted in positions, and one position can hold a whole image.
    if kind.memory != "sliding_window" or model.uses_mrope:
        return sizes.ctx_size
    return min(sizes.ctx_size, -(-(model.window * sizes.ids + MAX_BATCH) // _CELL_STEP) * _CELL_STEP)


def _longest(model: Model, settings: Settings) -> int:
    cap = MAX_DEFAULT_GPU_CONTEXT if model.on_gpu else MAX_DEFAULT_CPU_CONTEXT
    return settings.ctx_size or min(max(model.trained_length, USABLE_CONTEXT), cap)


def _fewest_ids(settings: Settings) -> int:
    return (settings.slots or MIN_DEFAULT_SLOTS) + MIN_CACHE_IDS


def _spend(main: Examined, settings: Settings, memories: list[_Memory], cache_ids: int) -> _Sizes:
    cap, slots = _longest(main.model, settings), settings.slots or DEFAULT_SLOTS
    lengths = [cap] if settings.ctx_size else [*range(MAX_BATCH, cap, _CELL_STEP), cap]
    sizes = _Sizes(lengths[0], _fewest_ids(settings))

    def grown(field: str, values: Sequence[int], limits: list[float]) -> _Sizes:
        """The sizes with the last of these values that fits. What adds no cost always does."""

        def is_too_much(value: int) -> bool:
            larger = sizes._replace(**{field: value})
            return any(
                each.cost(larger) > max(limit, each.cost(sizes))
                for each, limit in zip(memories, limits, strict=True)
            )

        return sizes._replace(**{field: values[max(0, bisect_left(values, True, key=is_too_much) - 1)]})

    usual, most = [each.usual for each in memories], [each.most for each in memories]
    sizes = grown("ctx_size", [each for each in lengths if each <= USABLE_CONTEXT] or lengths, most)
    longest = grown("ctx_size", [each for each in lengths if each >= sizes.ctx_size], usual).ctx_size
    lengths = [each for each in lengths if each >= max(sizes.ctx_size, longest * 5 / 6)]
    sizes = sizes._replace(ctx_size=lengths[0])
    sizes = grown("ids", range(sizes.ids, slots + USUAL_CACHE_IDS + 1), most)
    if main.kind.can_roll_back and settings.speculation:
        sizes = grown("rollback", range(MAX_ROLLBACK + 1), usual)
    sizes = grown("ctx_size", lengths, usual)
    limits = [min(each.usual, each.cost(sizes) + each.usual / 4) for each in memories]
    return grown(
        "ids", range(sizes.ids, max(sizes.ids, min(MAX_SEQUENCE_IDS, slots + cache_ids)) + 1), limits
    )


def _generating_plan(
    examined: Examined, settings: Settings, sizes: _Sizes, grid_images: bool = False
) -> ContextPlan:
    (model, kind), (ctx_size, ids, rollback) = examined, sizes
    rewinds = kind.memory in ("attention", "sliding_window")
    # The rows of a grid image share one position, so a sequence cannot be cut among them.
    trims = kind.memory == "attention" and not grid_images
    traits = Traits(
        # Recurrent state is the same size at any length, so only the ids run out.
        cells=ctx_size * ids if kind.memory == "recurrent" else ctx_size,
        sequence_ids=ids,
        max_batch=MAX_BATCH,
        max_outputs=max(ids, DEFAULT_SLOTS + MAX_CACHE_IDS),
        efficient_batch=EFFICIENT_BATCH,
        # An abort leaves recurrent state half updated, with no error. GPU backends ignore the flag.
        abortable=rewinds and not model.on_gpu,
        rewinds=rewinds,
        trims=trims,
        rollback=rollback,
        # A filled chunk beside streams relies on their having a pass of their own, which only a CPU gives them.
        fill_limit=model.trained_length if trims and not model.on_gpu else 0,
    )
    return ContextPlan.of(
        settings,
        traits,
        ctx_size,
        slots=settings.slots or min(DEFAULT_SLOTS, max(ids // 2, ids - USUAL_CACHE_IDS)),
        small_window_cache=_window_cells(examined, sizes) < ctx_size,
        grid_images=grid_images,
    )


def _pooling_plans(examined: Examined, settings: Settings) -> Iterator[ContextPlan]:
    model, slots = examined.model, settings.slots or DEFAULT_POOLING_SLOTS
    length = min(model.trained_length, settings.ctx_size or MAX_DEFAULT_POOLING_LENGTH)
    batch = max(length, GPU_POOLING_BATCH if model.on_gpu else MAX_BATCH)
    while True:
        traits = Traits(
            cells=length,
            sequence_ids=slots,
            max_batch=batch,
            max_outputs=batch,
            efficient_batch=min(batch, GPU_POOLING_BATCH if model.on_gpu else CPU_POOLING_BATCH),
            abortable=not (model.is_stateful or model.on_gpu),
            rewinds=False,
            trims=False,
        )
        yield ContextPlan.of(settings, traits, length, slots=slots, pooling=examined.kind.pooling)
        shortest = length if settings.ctx_size else min(length, MAX_BATCH)
        if (smaller := max(shortest, batch // 2, MAX_BATCH)) == batch:
            return
        length, batch = min(length, smaller), smaller
