"""Puts a model, its context, the scheduler and the preparer together."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from callboard.protocols.errors import ModelError
from callboard.protocols.events import ModelInfo, ModelTask

from ..backend import Row
from ..chat import ChatFormatter
from ..cores.turns import CoreTurn
from ..log import get_logger
from ..prepare.layouts import FIM_ROLES
from ..prepare.preparer import Preparer
from ..settings import ProgressCallback, Settings
from ..step.generating import GeneratingStepper
from ..step.keyed import KeyedStepper
from ..step.ngrams import NgramDrafter
from ..step.pooling import PoolingStepper
from ..step.runtime import Runtime
from ..step.speculation import Drafter
from ..step.stepper import Stepper, StepperSettings
from . import disk_cache, sizing
from .additions import load_additions
from .context import ContextPlan, LlamaContext, open_context
from .draft import ModelDrafter, check_vocabularies
from .library import llama
from .model import Model, find_model, open_model
from .repacking import weight_layouts
from .samplers import LlamaSamplers
from .vocabulary import LlamaVocabulary

log = get_logger(__name__)


@contextmanager
def load(settings: Settings, progress: ProgressCallback) -> Iterator[Runtime]:
    with ExitStack() as cleanup:
        path = find_model(settings.model, progress)
        sources = disk_cache.Sources(disk_cache.files_of(path))
        model = _open(path, settings, progress, cleanup)
        vocabulary = LlamaVocabulary(model)
        if settings.chat_template is not None:
            ChatFormatter(vocabulary, settings.chat_template)
        kind = sizing.examine(model, settings)
        generates = kind.pooling is None
        if settings.draft_model is not None and not generates:
            raise ModelError(f"{model.path} does not generate text, so it has no use for a draft model")
        slots = settings.slots or (sizing.DEFAULT_SLOTS if generates else sizing.DEFAULT_POOLING_SLOTS)
        context, plan = _open_context(model, kind, settings, slots, cleanup)
        projector, encoder, adapters = load_additions(
            model, vocabulary, context, plan, settings, progress, sources, cleanup
        )
        info = _describe(model, vocabulary, kind, plan, settings, slots, vision=projector is not None)
        stepper: Stepper
        contexts = [context]
        if generates:
            drafter = _drafter(vocabulary, plan, settings, slots, progress, cleanup)
            contexts += [drafter.context] if isinstance(drafter, ModelDrafter) else []
            planning = StepperSettings.of(settings, slots, sizing.host_cache(settings))
            store = cleanup.enter_context(disk_cache.open_store(settings, info.name, model, context, sources))
            if encoder or adapters:
                stepper = KeyedStepper(context, planning, time.monotonic, drafter, encoder, adapters, store)
            else:
                stepper = GeneratingStepper(context, planning, time.monotonic, drafter, store)
            cleanup.callback(disk_cache.flush, stepper)
        else:
            stepper = PoolingStepper(context, StepperSettings.of(settings, slots), time.monotonic)
        if not model.on_gpu:
            stepper.turn = CoreTurn(plan.threads, partial(_set_threads, contexts))
            if settings.cache_type in ("q8_0", "q4_0"):
                log.warning("a quantised cache makes long prompts up to three times slower on a CPU")
        if settings.repack is None:
            context.layouts = weight_layouts(model, sizing.EFFICIENT_BATCH)
        _warm_up(context, stepper)
        samplers = LlamaSamplers(context, vocabulary, model.sampling_defaults(), info.max_length)
        preparer = Preparer(info, vocabulary, samplers, settings.limits, model.rerank_layout(), projector)
        yield Runtime(info, preparer, stepper)


def _open(path: Path, settings: Settings, progress: ProgressCallback, cleanup: ExitStack) -> Model:
    repack = settings.repack is not False
    return cleanup.enter_context(
        open_model(path, settings.gpu_layers, progress, mmap=settings.mmap, repack=repack)
    )


def _open_context(
    model: Model, kind: sizing.ModelKind, settings: Settings, slots: int, cleanup: ExitStack
) -> tuple[LlamaContext, ContextPlan]:
    failures = []
    for plan in sizing.plans(model, kind, settings, slots):
        try:
            return cleanup.enter_context(open_context(model, plan)), plan
        except ModelError as error:
            # A size that we chose may be too much for a GPU.
            failures.append(error)
    raise failures[-1]


def _drafter(
    vocabulary: LlamaVocabulary,
    plan: ContextPlan,
    settings: Settings,
    slots: int,
    progress: ProgressCallback,
    cleanup: ExitStack,
) -> Drafter | None:
    if settings.draft_model is None:
        return NgramDrafter(vocabulary.end_of_generation) if settings.speculation else None
    model = _open(find_model(settings.draft_model, progress), settings, progress, cleanup)
    check_vocabularies(vocabulary, LlamaVocabulary(model))
    kind = sizing.examine(model, settings)
    if kind.pooling is not None:
        raise ModelError(f"{model.path} does not generate text, so it cannot be a draft model")
    if not plan.traits.rewinds or kind.memory not in ("attention", "sliding_window"):
        raise ModelError("a draft model needs both models to take tokens back, which recurrent state cannot")
    context, _ = _open_context(model, kind, replace(settings, ctx_size=plan.ctx_size), slots, cleanup)
    return ModelDrafter(context, min(model.vocab_size, len(vocabulary.pieces)), model.trained_length)


def _set_threads(contexts: list[LlamaContext], threads: int) -> None:
    for context in contexts:
        context.set_threads(threads)


def _warm_up(context: LlamaContext, stepper: Stepper) -> None:
    """Touches the weights and starts the compute threads, then gives the scheduler its first cost."""
    for _ in range(2):
        outcome, seconds = context.decode([Row(0, 0, [0], 1)])
        if outcome != "ok":
            raise ModelError(f"the model does not run: {context.last_error}")
        context.clear()
    stepper.costs.observe(1, 0, seconds)


def _describe(
    model: Model,
    vocabulary: LlamaVocabulary,
    kind: sizing.ModelKind,
    plan: ContextPlan,
    settings: Settings,
    slots: int,
    vision: bool,
) -> ModelInfo:
    tasks: list[ModelTask]
    if kind.pooling is None:
        tasks = (
            ["generate", "infill"] if all(role in vocabulary.roles for role in FIM_ROLES) else ["generate"]
        )
    else:
        tasks = ["rerank" if kind.pooling == llama.LLAMA_POOLING_TYPE_RANK else "embed"]
    source = Path(settings.model)
    names = {
        role: vocabulary.pieces[token].decode(errors="replace") for role, token in vocabulary.roles.items()
    }
    return ModelInfo(
        # A local path is the operator's business.
        name=source.resolve().name if source.exists() else os.fspath(settings.model),
        tasks=tasks,
        memory=kind.memory,
        slots=slots,
        ctx_size=plan.ctx_size,
        # A position past a learned table would end the process.
        max_length=min(plan.ctx_size, model.trained_length),
        vocab_size=model.vocab_size,
        embedding_size=llama.llama_model_n_embd_out(model.pointer),
        chat_template=model.template() if settings.chat_template is None else settings.chat_template,
        bos_token=names.get("bos", ""),
        eos_token=names.get("eos", ""),
        sampling_defaults=model.sampling_defaults().numbers(),
        vision=vision,
        adapters=list(settings.adapters),
    )
