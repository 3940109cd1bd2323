"""What a model is loaded with: its projector and its adapters."""

from contextlib import ExitStack, closing
from typing import NamedTuple

from callboard.protocols.errors import ModelError

from ..log import get_logger
from ..models.adapters import resolve_adapter
from ..models.projectors import resolve_projector
from ..settings import ProgressCallback, Settings
from ..vocabulary import Vocabulary
from .adapters import LlamaAdapters
from .context import ContextPlan, LlamaContext
from .disk_cache import Sources, files_of
from .encoder import LlamaEncoder
from .library import llama
from .model import Model
from .projector import Projector, open_projector

log = get_logger(__name__)

_POSITIONS_IN_TWO_DIMENSIONS = (llama.LLAMA_ROPE_TYPE_MROPE, llama.LLAMA_ROPE_TYPE_IMROPE)


class Additions(NamedTuple):
    projector: Projector | None = None
    encoder: LlamaEncoder | None = None
    adapters: LlamaAdapters | None = None


def load_additions(
    model: Model,
    vocabulary: Vocabulary,
    context: LlamaContext,
    plan: ContextPlan,
    settings: Settings,
    progress: ProgressCallback,
    sources: Sources,
    cleanup: ExitStack,
) -> Additions:
    """Notes their files in `sources`."""
    if plan.pooling is not None:
        if settings.projector or settings.adapters:
            raise ModelError(
                f"{model.path} does not generate text, so it has no use for a projector or an adapter"
            )
        return Additions()
    paths = {
        name: resolve_adapter(source, model.path, progress) for name, source in settings.adapters.items()
    }
    sources.adapters = {name: files_of(path) for name, path in paths.items()}
    adapters = LlamaAdapters(paths, model, context) if paths else None
    projector = _load_projector(model, vocabulary, plan, settings, progress, sources, cleanup)
    encoder = cleanup.enter_context(closing(LlamaEncoder(projector, context))) if projector else None
    return Additions(projector, encoder, adapters)


def _load_projector(
    model: Model,
    vocabulary: Vocabulary,
    plan: ContextPlan,
    settings: Settings,
    progress: ProgressCallback,
    sources: Sources,
    cleanup: ExitStack,
) -> Projector | None:
    """A projector that nobody asked for does not keep its model from serving text."""
    if llama.llama_model_rope_type(model.pointer) in _POSITIONS_IN_TWO_DIMENSIONS:
        # The pool, the caches and the batches all take a cell's place for its position.
        if settings.projector is not None:
            raise ModelError(f"cannot serve images on {model.path}: it uses M-RoPE, which is not supported")
        return None
    try:
        path = resolve_projector(settings.model, settings.projector, progress)
        sources.projector = files_of(path) if path else None
        return cleanup.enter_context(open_projector(path, model, vocabulary, plan)) if path else None
    except ModelError as error:
        if settings.projector is not None:
            raise
        log.warning("the model will take no images", reason=str(error))
        return None
