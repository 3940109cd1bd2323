"""Bringing a repository's model up to date.

Everything new is fetched beside the old, and a rename then switches to it. So a failure leaves the old model
as it was, and an engine that has the old file open keeps it.
"""

from pathlib import Path

from ..progress import Progress
from . import cache
from .fetch import choose_shards, convert_repository, remember_gguf
from .gguf_files import first_shard, models_among, projectors_among, quant_of
from .hub import Repository
from .projectors import projector_in
from .quants import Quantiser, quantisation
from .sources import require_config


def update(repository: Repository, quant: str | None, progress: Progress, quantise: Quantiser) -> bool:
    """Makes `repo:quant` lead to the hub's latest content. Returns whether that replaced an earlier version."""
    old = cache.repository_model(repository.name, quant)
    conversion = old.parent if old and old.is_relative_to(cache.conversions()) else None
    has_weights = any(name.endswith(".safetensors") for name in repository.files)
    if models_among(repository.files) and not (conversion and has_weights):
        changed = _update_gguf(repository, quant, old)
        if conversion:
            cache.discard(conversion, progress)
    else:
        changed = _update_conversion(repository, quant, conversion, progress, quantise)
    if changed:
        repository.move_main()
    return changed and old is not None


def _update_gguf(repository: Repository, quant: str | None, old: Path | None) -> bool:
    repo, shards = repository.name, choose_shards(repository, quant)
    old_projector = cache.recall_projector(repo, old) if old else None
    model = first_shard(repository.latest(shards, old))
    chosen = projector_in(repository.files, model)
    projector = first_shard(repository.latest([chosen], old_projector)) if chosen else None
    notes = cache.notes(repo)
    named = {
        key: first_shard(repository.latest([name], path))
        for key, path in notes.items()
        for name in projectors_among(repository.files)
        if cache.is_named_projector_key(key) and Path(name).name == path.name
    }
    # The projector's note belongs to this one file, so the model's note switches to both at once.
    cache.write_note(repo, cache.projector_key(model), projector)
    for key, path in named.items():
        cache.write_note(repo, key, path)
    if model != old:
        # Other names for the old file follow, unless they ask for a quantisation that the new file is not.
        is_successor = old is not None and quant_of(old.name) == quant_of(model.name)
        for alias in [*(key for key, path in notes.items() if is_successor and path == old), quant]:
            cache.write_note(repo, alias, model)
        remember_gguf(repository, quant, shards[0], model)
    return (model, projector) != (old, old_projector)


def _update_conversion(
    repository: Repository, quant: str | None, entry: Path | None, progress: Progress, quantise: Quantiser
) -> bool:
    repo = repository.name
    require_config(repo, repository.files)
    # `repo:Q8_0` leads to the usual conversion, if that is its type.
    wanted = quantisation(repo, None if entry == cache.converted_entry(repo) else quant, quantise)
    return cache.refresh(
        cache.converted_entry(repo, wanted.name if wanted else None),
        lambda model: _is_current(repository, model),
        lambda staging: convert_repository(repository, staging, wanted, progress),
        progress,
    )


def _is_current(repository: Repository, conversion: Path) -> bool:
    if (origin := cache.origin_of(conversion.parent)) is None:
        # An earlier release recorded nothing, but it converted the latest commit that it knew.
        return repository.was_fetched_before("config.json", conversion.stat().st_mtime)
    return origin.revision == repository.revision or all(
        etag == (repository.etag(name) if name in repository.files else None)
        for name, etag in origin.etags.items()
    )
