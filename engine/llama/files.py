"""The files that an engine loads, found before the library is."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from callboard.protocols.errors import ModelError

from ..cache.disk.identity import Files
from ..log import get_logger
from ..models.gguf_files import shards_of
from ..models.header import Outline, read_outline
from ..models.projectors import resolve_projector
from ..models.resolve import resolve_model
from ..settings import ModelSource, ProgressCallback, Settings
from .quantising import quantise

log = get_logger(__name__)


class GgufFiles(Files):
    """The shards of one GGUF, in order."""

    @cached_property
    def outline(self) -> Outline:
        return read_outline(self.path)


@dataclass(frozen=True, slots=True)
class ModelFiles:
    weights: GgufFiles
    draft: GgufFiles | None = None
    projector: Files | None = None
    adapters: dict[str, Files] = field(default_factory=dict)

    def all(self) -> list[Files]:
        return [each for each in (self.weights, self.draft, self.projector, *self.adapters.values()) if each]

    def check_unchanged(self) -> None:
        """Raises if a file has changed since it was found: we must load what was tried, and not a mixture."""
        if changed := [path for files in self.all() for path in files.changed()]:
            raise ModelError(f"{changed[0]} changed while it was being loaded. Start again once it is whole.")


def find_model(source: ModelSource, progress: ProgressCallback) -> Path:
    return resolve_model(source, progress, quantise)


def find_files(settings: Settings, progress: ProgressCallback) -> ModelFiles:
    """Downloads and converts whatever is not on this machine yet."""
    weights = files_of(find_model(settings.model, progress))
    if pools := weights.outline.pools or settings.pooling is not None:
        refuse_additions(weights.path, settings)
    draft = None if settings.draft_model is None else files_of(find_model(settings.draft_model, progress))
    adapters = {name: _find_adapter(each, weights.path, progress) for name, each in settings.adapters.items()}
    # The model's own projector is not downloaded if the model could not use it.
    is_wanted = settings.projector is not False and not pools
    projector = _find_projector(settings, progress) if is_wanted else None
    return ModelFiles(weights, draft, files_of(projector) if projector else None, adapters)


def files_of(path: Path) -> GgufFiles:
    return GgufFiles(path.with_name(name) for name in shards_of(path.name))


def refuse_additions(model: Path, settings: Settings) -> None:
    """Raises if the settings give a draft model, projector or adapter to a model that embeds or reranks."""
    if settings.draft_model is not None or settings.projector or settings.adapters:
        unused = "a projector or an adapter" if settings.draft_model is None else "a draft model"
        raise ModelError(f"{model} does not generate text, so it has no use for {unused}")


def do_without_projector(error: ModelError, settings: Settings) -> None:
    """Raises `error` if the user named the projector. Otherwise only warns, so that the model still serves text."""
    if settings.projector:
        raise error
    log.warning("the model will take no images", reason=str(error))


def _find_adapter(source: ModelSource, model: Path, progress: ProgressCallback) -> Files:
    # Most engines have no adapter, and start sooner without the gguf package.
    from ..models.adapters import resolve_adapter

    return files_of(resolve_adapter(source, model, progress))


def _find_projector(settings: Settings, progress: ProgressCallback) -> Path | None:
    try:
        return resolve_projector(settings.model, settings.projector or None, progress)
    except ModelError as error:
        do_without_projector(error, settings)
        return None
