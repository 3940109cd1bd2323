"""Finding the projector: the file that turns an image into a model's input."""

from pathlib import Path

from callboard.protocols.errors import ModelError

from ..log import get_logger
from ..progress import Progress
from . import cache
from .gguf_files import (
    GENERIC_FAMILIES,
    choose_projector,
    choose_quant,
    family_in,
    family_of,
    first_shard,
    models_among,
    projectors_among,
)
from .header import read_header, read_value
from .resolve import converted, resolve_model
from .sources import File, Folder, Remote, Source, getting, parse

log = get_logger("callboard.models")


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


def projector_in(files: list[str], model: Path) -> str | None:
    """The model's projector among a repository's files. They belong together, so any will do but another model's."""
    others = {family_of(name) for name in models_among(files)} - {family_of(model.name), *GENERIC_FAMILIES}
    projectors = [name for name in projectors_among(files) if family_of(name) not in others]
    return choose_projector(projectors, model.name)


def _own(source: File | Folder | Remote, model: Path, progress: Progress) -> Path | None:
    if isinstance(source, Remote) and (known := cache.recall_projector(source.repo, model)):
        return known
    if cache.holds(model) and not isinstance(source, File):
        return _beside(model)
    if not isinstance(source, Remote):
        return _related(model, in_own_folder=isinstance(source, Folder))
    if cache.lacks_projector(source.repo, model):
        return None
    from .hub import Repository

    repository = Repository(source.repo, progress)
    chosen = projector_in(repository.files, model)
    path = repository.any_revision([chosen]) if chosen else None
    if repository.reached:
        cache.remember(source.repo, cache.projector_key(model), path)
    return path


def _related(model: Path, in_own_folder: bool) -> Path | None:
    """The projector in a user's folder that is tied to the model. Another model's could load and be wrong."""
    names = [file.name for file in model.parent.iterdir()]
    family = family_of(model.name)
    is_alone = in_own_folder and {family_of(name) for name in models_among(names)} == {family}

    def belongs(projector: str) -> bool:
        if family_of(projector) == family and family not in GENERIC_FAMILIES:
            return True
        if not (is_alone or family_of(projector) == family):
            return False
        titles = {_title(model), _title(model.with_name(projector))}
        if titles.isdisjoint(GENERIC_FAMILIES):
            return len(titles) == 1
        return family_of(projector) in GENERIC_FAMILIES

    projectors = projectors_among(names)
    chosen = choose_projector(list(filter(belongs, projectors)), model.name)
    if projectors and in_own_folder and not chosen:
        log.warning(
            "the model will take no images",
            reason=f"nothing shows that {' or '.join(projectors)} was made for {model.name}. "
            "If it was, give it as `projector` or --mmproj.",
        )
    return model.with_name(chosen) if chosen else None


def _title(path: Path) -> str:
    """The model that a file's header names, which a converter writes into both of its files."""
    try:
        return family_in(str(read_value(path, "general.name") or ""))
    except (ModelError, OSError):
        return ""


def _beside(model: Path) -> Path | None:
    """The projector beside a model in an entry of our cache, which holds nothing unrelated."""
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
    key = cache.named_projector_key(quant)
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
