"""Finding the projector: the file that turns a picture into a model's input."""

from pathlib import Path

from callboard.protocols.errors import ModelError

from ..progress import Progress
from . import cache
from .gguf_files import choose_projector, choose_quant, family_of, first_shard, models_among, projectors_among
from .header import read_header
from .resolve import converted, resolve_model
from .sources import File, Folder, Remote, Source, getting, parse


def resolve_projector(
    model: Source, projector: Source | None = None, progress: Progress | None = None
) -> Path | None:
    """The projector that is named, or else the one that comes with `model`, which is already resolved."""
    if projector is None:
        path = resolve_model(model, progress)
        with getting("projector of", model, progress) as report:
            return _own(parse(model), path, report)
    with getting("projector", projector, progress) as report:
        found = _named(parse(projector, "projector"), report)
        if found is None:
            raise ModelError(f"{projector} holds no projector: its file would have mmproj in its name.")
        if read_header(first_shard(found)).values.get("general.architecture") != "clip":
            raise ModelError(f"{found} is not a projector.")
        return found


def _own(source: File | Folder | Remote, model: Path, progress: Progress) -> Path | None:
    if isinstance(source, File):
        # People keep unrelated models in one folder, and another model's projector can load and be wrong.
        beside = _beside(model)
        return beside if beside and family_of(beside.name) == family_of(model.name) else None
    if isinstance(source, Folder) or cache.holds(model):
        return _beside(model)
    key = cache.projector_key(model.name)
    if cache.is_known_to_lack(source.repo, key):
        return None
    if known := cache.recall(source.repo, key):
        return known
    from .hub import Repository

    repository = Repository(source.repo, progress)
    chosen = choose_projector(projectors_among(repository.files), model.name)
    path = repository.any_revision([chosen]) if chosen else None
    if repository.reached:
        cache.remember(source.repo, key, path)
    return path


def _beside(model: Path) -> Path | None:
    chosen = choose_projector(projectors_among(file.name for file in model.parent.iterdir()), model.name)
    return model.with_name(chosen) if chosen else None


def _named(source: File | Folder | Remote, progress: Progress) -> Path | None:
    match source:
        case File(path):
            return path
        case Folder(path, quant):
            if projectors := projectors_among(source.names()):
                return path / _choose(str(path), projectors, quant)
            return (
                _beside(converted(Folder(path, None), progress)) if "config.json" in source.names() else None
            )
        case Remote(repo, quant):
            return _from_repository(repo, quant, progress)


def _from_repository(repo: str, quant: str | None, progress: Progress) -> Path | None:
    key = f"named-projector-{quant or 'default'}"
    if known := cache.recall(repo, key):
        return known
    if model := cache.model_in(cache.converted_entry(repo)):
        return _beside(model)
    from .fetch import fetch_converted
    from .hub import Repository

    repository = Repository(repo, progress)
    if projectors := projectors_among(repository.files):
        path = repository.any_revision([_choose(repo, projectors, quant)])
        cache.remember(repo, key, path)
        return path
    return None if models_among(repository.files) else _beside(fetch_converted(repository, None, progress))


def _choose(source: str, projectors: list[str], quant: str | None) -> str:
    if quant:
        return choose_quant(source, projectors, quant)
    if chosen := choose_projector(projectors, ""):
        return chosen
    raise ModelError(
        f"{source} holds several projectors. Write {source}:FILE with one of: {', '.join(projectors)}."
    )
