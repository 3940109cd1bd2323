"""Opens all that llama.cpp holds for an engine: the model, its draft model, projector, contexts and adapters.

The weights come first and the contexts last, so that a context is planned from the memory that all the rest has left.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from callboard.protocols.errors import ModelError

from ..cache.disk.identity import Files
from ..machine import can_start_threads
from ..settings import ProgressCallback, Settings
from . import sizing
from .adapters import LlamaAdapters
from .context import ContextPlan, LlamaContext, open_context
from .draft import check_vocabularies
from .files import GgufFiles, ModelFiles, do_without_projector, refuse_additions
from .library import llama
from .memory import require_memory
from .model import Model, open_model
from .projector import Projector, open_projector
from .repacking import weight_layouts
from .vocabulary import LlamaVocabulary

_POSITIONS_IN_TWO_DIMENSIONS = (llama.LLAMA_ROPE_TYPE_MROPE, llama.LLAMA_ROPE_TYPE_IMROPE)
_SMALL_CONTEXT_BYTES = 32 * 2**20
_SMALLER_CONTEXT = "set a smaller ctx_size, fewer slots or a quantised cache_type"


class Parts(NamedTuple):
    vocabulary: LlamaVocabulary
    kind: sizing.ModelKind
    slots: int
    plan: ContextPlan
    contexts: list[LlamaContext]
    """The model's, and then the draft model's if there is one."""
    projector: Projector | None
    adapters: LlamaAdapters | None

    @property
    def compute_bytes(self) -> int:
        return _compute_bytes(self.contexts, self.projector)


class _Examined(NamedTuple):
    model: Model
    vocabulary: LlamaVocabulary
    kind: sizing.ModelKind


def open_parts(
    files: ModelFiles,
    settings: Settings,
    progress: ProgressCallback,
    cleanup: ExitStack,
    announce: Callable[[str], None] = lambda stage: None,
) -> Parts:
    """Opens the parts, which `cleanup` frees. `announce` gets each stage's name before the stage begins."""

    def open_weights(weights: GgufFiles) -> _Examined:
        announce(f"loading {weights.path.name}")
        files.check_unchanged()
        repack = settings.repack is not False
        model = cleanup.enter_context(
            open_model(weights, settings.gpu_layers, progress, mmap=settings.mmap, repack=repack)
        )
        files.check_unchanged()
        # Under a limit on address space, even mapping the file may have taken what there was.
        require_memory(_SMALL_CONTEXT_BYTES, f"running {weights.path}")
        vocabulary = LlamaVocabulary(model)
        if not can_start_threads((threads := sizing.threads(settings)) - 1):
            raise ModelError(
                f"{threads} compute threads cannot be started. Raise the limit, or set fewer threads."
            )
        # Checked again, because the vocabulary has taken memory since.
        require_memory(_SMALL_CONTEXT_BYTES, f"running {weights.path}")
        announce(f"decoding a token with {weights.path.name}")
        return _Examined(model, vocabulary, sizing.examine(model, settings))

    main = open_weights(files.weights)
    generates = main.kind.pooling is None
    if not generates:
        refuse_additions(main.model.path, settings)
    draft = _checked_draft(main, open_weights(files.draft)) if files.draft else None
    projector = None
    if files.projector and generates:
        announce(f"loading the projector {files.projector.path}")
        files.check_unchanged()
        projector = _open_projector(files.projector, main, settings, cleanup)
    announce("creating a context")
    slots = settings.slots or (sizing.DEFAULT_SLOTS if generates else sizing.DEFAULT_POOLING_SLOTS)
    adapter_bytes = sum(each.size for each in files.adapters.values())
    plan, contexts = _open_contexts(main, draft, projector, adapter_bytes, settings, slots, cleanup)
    adapters = None
    if files.adapters:
        announce("loading the adapters")
        files.check_unchanged()
        adapters = LlamaAdapters({name: each.path for name, each in files.adapters.items()}, contexts[0])
    if settings.repack is None:
        announce("comparing the layouts of the weights")
        contexts[0].layouts = weight_layouts(main.model, sizing.EFFICIENT_BATCH)
    files.check_unchanged()
    return Parts(main.vocabulary, main.kind, slots, plan, contexts, projector, adapters)


def _checked_draft(main: _Examined, draft: _Examined) -> _Examined:
    check_vocabularies(main.vocabulary, draft.vocabulary)
    if draft.kind.pooling is not None:
        raise ModelError(f"{draft.model.path} does not generate text, so it cannot be a draft model")
    if any(each.kind.memory not in ("attention", "sliding_window") for each in (main, draft)):
        raise ModelError("a draft model needs both models to take tokens back, which recurrent state cannot")
    return draft


def _open_projector(
    files: Files, main: _Examined, settings: Settings, cleanup: ExitStack
) -> Projector | None:
    try:
        if llama.llama_model_rope_type(main.model.pointer) in _POSITIONS_IN_TWO_DIMENSIONS:
            # The pool, the caches and the batches all take a cell's place for its position.
            raise ModelError(
                f"cannot serve images on {main.model.path}: it uses M-RoPE, which is not supported"
            )
        require_memory(0 if main.model.on_gpu else files.size, f"the projector {files.path}")
        return cleanup.enter_context(
            open_projector(
                files.path, main.model, main.vocabulary, sizing.threads(settings), sizing.MAX_BATCH
            )
        )
    except ModelError as error:
        do_without_projector(error, settings)
        return None


def _open_contexts(
    main: _Examined,
    draft: _Examined | None,
    projector: Projector | None,
    adapter_bytes: int,
    settings: Settings,
    slots: int,
    cleanup: ExitStack,
) -> tuple[ContextPlan, list[LlamaContext]]:
    """Opens the contexts by the first plan that fits. Only trying shows whether a plan is too much for a GPU."""
    reserved = adapter_bytes + _compute_bytes([], projector)
    both = main.kind._replace(
        bytes_per_token=sum(each.kind.bytes_per_token for each in (main, draft) if each)
    )
    failure = ""
    for plan in sizing.plans(main.model, both, settings, slots, reserved):
        planned = [(main, plan)]
        if draft:
            planned.append((draft, sizing.plan_draft(draft.model, draft.kind, settings, plan, slots)))
        what = f"a context of {plan.ctx_size:,} tokens for {main.model.path}"
        with ExitStack() as attempt:
            try:
                size = sum(sizing.context_bytes(each.model, each.kind, its) for each, its in planned)
                require_memory(reserved + size, what, _SMALLER_CONTEXT)
                contexts = [attempt.enter_context(open_context(each.model, its)) for each, its in planned]
                require_memory(
                    adapter_bytes + _compute_bytes(contexts, projector),
                    f"computing in {what}",
                    _SMALLER_CONTEXT,
                )
            except ModelError as error:
                failure = str(error)
                continue
            cleanup.push(attempt.pop_all())
        sizing.warn_if_short(main.model, plan, settings)
        return plan, contexts
    raise ModelError(failure)


def _compute_bytes(contexts: list[LlamaContext], projector: Projector | None) -> int:
    """The compute buffers' size. The system counts them as used only once a large batch has touched them."""
    return sum(context.compute_bytes for context in contexts) + (projector.compute_bytes if projector else 0)
