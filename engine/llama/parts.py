"""Opens all that llama.cpp holds for an engine: the model, its draft model, projector, contexts and adapters.

The models are fitted to the devices before anything is loaded. Then the weights come first and the contexts last, so
that a context is planned from the memory that all the rest has left.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from callboard.protocols.errors import ModelError

from ..cache.disk.identity import Files
from ..machine import can_start_threads
from ..settings import ProgressCallback, Settings
from . import devices, sizing
from .adapters import LlamaAdapters
from .context import LlamaContext, open_context
from .context_plan import ContextPlan, threads
from .draft import check_draft
from .files import GgufFiles, ModelFiles, do_without_projector, refuse_additions
from .fitting import fit
from .kinds import ModelKind, examine
from .memory import require_memory
from .model import ON_HOST, Model, Placement, open_model
from .projector import Projector, open_projector
from .repacking import weight_layouts
from .sizing import Examined, Reserved
from .vocabulary import LlamaVocabulary

_SMALL_CONTEXT_BYTES = 32 * 2**20
_SMALLER_CONTEXT = "set a smaller ctx_size, fewer slots or a quantised cache_type"
# The library has no dry run for a projector, so its compute buffer is taken to be half the size of its weights.
_PROJECTOR_FACTOR = 1.5


class Parts(NamedTuple):
    vocabulary: LlamaVocabulary
    kind: ModelKind
    plan: ContextPlan
    contexts: list[LlamaContext]
    """The model's, and then the draft model's if there is one."""
    projector: Projector | None
    adapters: LlamaAdapters | None

    @property
    def compute_bytes(self) -> int:
        return _compute_bytes(self.contexts, self.projector)


def open_parts(
    files: ModelFiles,
    settings: Settings,
    progress: ProgressCallback,
    cleanup: ExitStack,
    announce: Callable[[str], None] = lambda stage: None,
) -> Parts:
    """Opens the parts, which `cleanup` frees. `announce` gets each stage's name before the stage begins."""

    def open_weights(weights: GgufFiles, placement: Placement) -> tuple[Examined, LlamaVocabulary]:
        announce(f"loading {weights.path.name}")
        files.check_unchanged()
        repack = settings.repack is not False
        model = cleanup.enter_context(
            open_model(weights, placement, progress, mmap=settings.mmap, repack=repack)
        )
        files.check_unchanged()
        # Under a limit on address space, even mapping the file may have taken what there was.
        require_memory(_SMALL_CONTEXT_BYTES, f"running {weights.path}")
        vocabulary = LlamaVocabulary(model)
        if not can_start_threads((count := threads(settings)) - 1):
            raise ModelError(
                f"{count} compute threads cannot be started. Raise the limit, or set fewer threads."
            )
        # Checked again, because the vocabulary has taken memory since.
        require_memory(_SMALL_CONTEXT_BYTES, f"running {weights.path}")
        announce(f"decoding a token with {weights.path.name}")
        return Examined(model, examine(model, settings)), vocabulary

    announce("fitting the model to the devices")
    placement, draft_placement = _placements(files, settings)
    main, vocabulary = open_weights(files.weights, placement)
    models, generates = [main], main.kind.pooling is None
    if not generates:
        refuse_additions(main.model.path, settings)
    if files.draft:
        draft, draft_vocabulary = open_weights(files.draft, draft_placement)
        check_draft(vocabulary, draft, draft_vocabulary)
        models.append(draft)
    projector = None
    if files.projector and generates:
        announce(f"loading the projector {files.projector.path}")
        files.check_unchanged()
        projector = _open_projector(files.projector, main.model, vocabulary, settings, cleanup)
    announce("creating a context")
    plan, contexts = _open_contexts(models, projector, _adapter_bytes(files), settings, cleanup)
    if files.draft and not (plan.traits.rewinds or plan.traits.rollback):
        reason = "there is no memory to spare for that" if main.kind.can_roll_back else "this one cannot"
        raise ModelError(
            f"a draft model needs the model to take tokens back out of its recurrent state, and {reason}"
        )
    adapters = None
    if files.adapters:
        announce("loading the adapters")
        files.check_unchanged()
        adapters = LlamaAdapters({name: each.path for name, each in files.adapters.items()}, contexts[0])
    if settings.repack is None:
        announce("comparing the layouts of the weights")
        contexts[0].layouts = weight_layouts(main.model, sizing.EFFICIENT_BATCH)
    files.check_unchanged()
    return Parts(vocabulary, main.kind, plan, contexts, projector, adapters)


def _placements(files: ModelFiles, settings: Settings) -> tuple[Placement, Placement]:
    """The model's and the draft model's. The draft model is small and runs most often, so it has the first claim."""
    # With the workers first, the output is on this machine, and no logits have to travel.
    usable = [*devices.of_workers(settings.rpc), *(devices.gpus() if settings.gpu_layers != 0 else ())]
    draft = fit(files.draft, settings, usable[-1:]) if files.draft else ON_HOST
    reserved = draft.device_weights + draft.state_bytes + draft.compute_bytes + _adapter_bytes(files)
    reserved += int(_PROJECTOR_FACTOR * files.projector.size) if files.projector else 0
    return fit(files.weights, settings, usable, reserved), draft


def _adapter_bytes(files: ModelFiles) -> int:
    return sum(each.size for each in files.adapters.values())


def _open_projector(
    files: Files, model: Model, vocabulary: LlamaVocabulary, settings: Settings, cleanup: ExitStack
) -> Projector | None:
    try:
        require_memory(0 if model.on_gpu else files.size, f"the projector {files.path}")
        return cleanup.enter_context(
            open_projector(files.path, model, vocabulary, threads(settings), sizing.MAX_BATCH)
        )
    except ModelError as error:
        do_without_projector(error, settings)
        return None


def _open_contexts(
    models: list[Examined],
    projector: Projector | None,
    adapter_bytes: int,
    settings: Settings,
    cleanup: ExitStack,
) -> tuple[ContextPlan, list[LlamaContext]]:
    """Opens the contexts by the first plan that can be allocated."""
    main, *drafts = models
    reserved = Reserved(adapter_bytes + _compute_bytes([], projector), adapter_bytes)
    failure = ""
    for plan in sizing.plans(models, settings, reserved, sees_images=projector is not None):
        planned = [(main, plan), *((draft, sizing.plan_draft(draft, settings, plan)) for draft in drafts)]
        what = f"a context of {plan.ctx_size:,} tokens for {main.model.path}"
        with ExitStack() as attempt:
            try:
                size = sum(sizing.host_bytes(each, its) for each, its in planned)
                require_memory(reserved.host + size, what, _SMALLER_CONTEXT)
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
    """The compute buffers in host memory. The system counts them as used only once a large batch has touched them."""
    return sum(each.reserved.host_compute for each in contexts) + (
        projector.compute_bytes if projector else 0
    )
