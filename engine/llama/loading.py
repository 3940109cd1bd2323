"""Puts a loaded model, the scheduler and the preparer together."""

import dataclasses
import os
import time
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from callboard.protocols.events import ModelInfo, ModelTask

from ..backend import CoreLock, Row
from ..chat import ChatFormatter
from ..chat.prompt.formatter import extra_variables
from ..chat.prompt.template_files import template_in
from ..cores.lock import SharedCoreLock
from ..costs import StepCosts
from ..log import get_logger, warn
from ..models.embedding_prompts import own_prompts
from ..prepare.layouts import FIM_ROLES
from ..prepare.preparer import Preparer
from ..settings import ProgressCallback, Settings
from ..step.generating import GeneratingRunner
from ..step.ngrams import NgramDrafter
from ..step.pooling import PoolingRunner
from ..step.runtime import Runtime, new_workers
from ..step.setup import StepSetup
from ..step.speculation import Drafter
from ..step.stepper import Stepper
from . import devices, disk_cache, sizing
from .context import LlamaContext
from .draft import ModelDrafter
from .encoder import LlamaEncoder
from .files import ModelFiles
from .library import llama
from .parts import Parts, open_parts
from .samplers import LlamaSamplers

log = get_logger(__name__)


def load(files: ModelFiles, settings: Settings, progress: ProgressCallback, cleanup: ExitStack) -> Runtime:
    """The files have to have passed a trial. `cleanup` frees it all."""
    parts = open_parts(files, settings, progress, cleanup)
    context, vocabulary = parts.contexts[0], parts.vocabulary
    model = context.model
    info, variables = _describe(parts, settings), extra_variables(settings.chat_template_kwargs)
    if settings.chat_template is not None:
        ChatFormatter(vocabulary, info.chat_template).check(variables)
    core_lock = (
        CoreLock()
        if model.on_gpu
        else SharedCoreLock(parts.plan.threads, partial(_set_threads, parts.contexts))
    )
    setup = StepSetup.of(
        settings, context, parts.plan.slots, workers := new_workers(), core_lock, time.monotonic
    )
    generates = parts.kind.pooling is None
    runner = (
        _generating_runner(setup, parts, files, settings, info.name, cleanup)
        if generates
        else PoolingRunner(setup)
    )
    if not model.on_gpu:
        if settings.cache_type in ("q8_0", "q4_0"):
            log.warning("a quantised cache makes long prompts up to three times slower on a CPU")
        if settings.gpu_layers:
            warn(
                f"gpu_layers is {settings.gpu_layers}, but llama.cpp has no GPU, so the model runs on the CPU. "
                "`callboard doctor` says why."
            )
    _warm_up(context, setup.costs)
    samplers = LlamaSamplers(context, vocabulary, model.sampling_defaults(), info.max_length)
    preparer = Preparer(
        info, vocabulary, samplers, settings.limits, model.rerank_layout(), parts.projector, variables
    )
    return Runtime(info, preparer, Stepper(setup, runner), workers)


def _generating_runner(
    setup: StepSetup, parts: Parts, files: ModelFiles, settings: Settings, name: str, cleanup: ExitStack
) -> GeneratingRunner:
    context, drafter, adapters = parts.contexts[0], _drafter(parts, settings), parts.adapters
    encoder = (
        cleanup.enter_context(closing(LlamaEncoder(parts.projector, context))) if parts.projector else None
    )
    host_cache_bytes = sizing.host_cache(settings, parts.compute_bytes)
    in_use = files if parts.projector else dataclasses.replace(files, projector=None)
    store = cleanup.enter_context(disk_cache.open_store(settings, name, context, in_use))
    runner = GeneratingRunner(setup, host_cache_bytes, drafter, store, encoder, adapters)
    cleanup.callback(disk_cache.flush, runner)
    return runner


def _drafter(parts: Parts, settings: Settings) -> Drafter | None:
    if settings.draft_model is None:
        return NgramDrafter(parts.vocabulary.end_of_generation) if settings.speculation else None
    model = parts.contexts[1].model
    vocab_size = min(model.vocab_size, len(parts.vocabulary.pieces))
    return ModelDrafter(parts.contexts[1], vocab_size, model.trained_length)


def _set_threads(contexts: list[LlamaContext], threads: int) -> None:
    for context in contexts:
        context.set_threads(threads)


def _warm_up(context: LlamaContext, costs: StepCosts) -> None:
    """Touches the weights and starts the compute threads, then gives the scheduler its first cost."""
    for _ in range(2):
        seconds = context.try_decoding([Row(0, 0, [0], 1)])
        context.clear()
    costs.observe(1, 0, seconds)


def _embedding_prompts(model: Path, settings: Settings) -> dict[str, str] | None:
    return own_prompts(model) if settings.embedding_prompts is None else dict(settings.embedding_prompts)


def _describe(parts: Parts, settings: Settings) -> ModelInfo:
    model, vocabulary, kind, plan = parts.contexts[0].model, parts.vocabulary, parts.kind, parts.plan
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
    placement = model.placement
    uses_cpu = placement.host_share or placement.offload.cpu_expert_layers
    used = [part.device for part in placement.devices] + (devices.cpus() if uses_cpu else [])
    return ModelInfo(
        # A local path is the operator's business.
        name=source.resolve().name if source.exists() else os.fspath(settings.model),
        tasks=tasks,
        memory=kind.memory,
        slots=parts.plan.slots,
        ctx_size=plan.ctx_size,
        # A position past a learned table would end the process.
        max_length=min(plan.ctx_size, model.trained_length),
        vocab_size=model.vocab_size,
        embedding_size=llama.llama_model_n_embd_out(model.pointer),
        chat_template=model.template()
        if settings.chat_template is None
        else template_in(settings.chat_template),
        bos_token=names.get("bos", ""),
        eos_token=names.get("eos", ""),
        sampling_defaults=model.sampling_defaults().numbers(),
        vision=parts.projector is not None,
        adapters=list(settings.adapters),
        devices=[device.name for device in used],
        gpu_layers=placement.offload.gpu_layers,
        embedding_prompts=_embedding_prompts(model.path, settings) if tasks == ["embed"] else {},
        cpu_expert_layers=placement.offload.cpu_expert_layers,
    )
