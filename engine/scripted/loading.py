"""Puts a script behind the real scheduler and preparer."""

import time
from typing import Literal

from callboard.protocols.events import ModelInfo

from ..backend import CoreLock, Traits
from ..chat.prompt.template import CHATML
from ..output.sampling import SamplingSettings
from ..prepare.layouts import RerankLayout
from ..prepare.preparer import Preparer
from ..settings import Settings
from ..step.generating import GeneratingRunner
from ..step.pooling import PoolingRunner
from ..step.runtime import Runtime, new_workers
from ..step.setup import StepSetup
from ..step.stepper import Stepper
from .backend import EMBEDDING_SIZE, ScriptedBackend
from .script import Script
from .vocabulary import SIZE

ScriptedTask = Literal["generate", "embed", "rerank"]

_DEFAULT_SLOTS = 8
_DEFAULT_CTX_SIZE = 32768
_CACHE_IDS = 56
_BATCH = 512
# A template that names these tags has them parsed as reasoning.
_TEMPLATE = CHATML + "{# <think></think> #}"
_RERANK_LAYOUT = RerankLayout("{query}<|im_end|>{document}")


def scripted_runtime(settings: Settings, script: Script, task: ScriptedTask, token_delay: float) -> Runtime:
    info = _describe(settings, task)
    backend = ScriptedBackend(_traits(info), token_delay, ranks=task == "rerank")
    setup = StepSetup.of(settings, backend, info.slots, workers := new_workers(), CoreLock(), time.monotonic)
    return Runtime(
        info,
        Preparer(info, script.vocabulary, script, settings.limits, _RERANK_LAYOUT),
        Stepper(setup, GeneratingRunner(setup) if task == "generate" else PoolingRunner(setup)),
        workers,
    )


def _describe(settings: Settings, task: ScriptedTask) -> ModelInfo:
    generates, ctx_size = task == "generate", settings.ctx_size or _DEFAULT_CTX_SIZE
    return ModelInfo(
        name="scripted",
        tasks=["generate", "infill"] if generates else [task],
        memory="attention" if generates else "none",
        slots=settings.slots or _DEFAULT_SLOTS,
        ctx_size=ctx_size,
        max_length=ctx_size,
        vocab_size=SIZE,
        embedding_size=EMBEDDING_SIZE,
        chat_template=_TEMPLATE if generates else None,
        eos_token="<|im_end|>",
        sampling_defaults=SamplingSettings().numbers(),
    )


def _traits(info: ModelInfo) -> Traits:
    return Traits(
        cells=info.ctx_size,
        sequence_ids=info.slots + _CACHE_IDS,
        max_batch=_BATCH,
        max_outputs=_BATCH,
        efficient_batch=_BATCH,
        abortable=True,
        rewinds=True,
        trims=True,
    )
