"""Bringing a repository onto this machine: one of its GGUFs as it is, or its safetensors converted."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from callboard.protocols.errors import ModelError

from ..progress import Progress
from . import cache
from .gguf_files import choose_quant, first_shard, models_among, projectors_among, quant_of, shards_of
from .hub import Repository
from .quants import Quantisation, Quantiser, quantisation
from .sources import require_config

if TYPE_CHECKING:
    from .convert.checkpoint import Checkpoint


def fetch_model(repo: str, quant: str | None, progress: Progress, quantise: Quantiser) -> Path:
    repository = Repository(repo, progress)
    if models_among(repository.files):
        return fetch_gguf(repository, quant)
    return fetch_converted(repository, quantisation(repo, quant, quantise), progress)


def fetch_gguf(repository: Repository, quant: str | None) -> Path:
    shards = choose_shards(repository, quant)
    model = first_shard(repository.any_revision(shards))
    # A choice among only the files that happen to be here must not outlast the outage.
    if repository.reached:
        remember_gguf(repository, quant, shards[0], model)
    return model


def choose_shards(repository: Repository, quant: str | None) -> list[str]:
    repo = repository.name
    chosen = choose_quant(repo, models_among(repository.files), quant)
    shards = shards_of(chosen)
    if missing := [shard for shard in shards if shard not in repository.files]:
        raise ModelError(f"{chosen} is split into {len(shards)} files, and {repo} lacks {missing[0]}.")
    return shards


def remember_gguf(repository: Repository, quant: str | None, chosen: str, model: Path) -> None:
    """Notes that `model` is the repository's file `chosen`, under each name that leads there."""
    repo = repository.name
    cache.remember(repo, quant, model)
    if choose_quant(repo, models_among(repository.files), quant_of(chosen)) == chosen:
        cache.remember(repo, quant_of(chosen), model)
    if not projectors_among(repository.files):
        cache.remember(repo, cache.projector_key(model), None)


def fetch_converted(repository: Repository, quant: Quantisation | None, progress: Progress) -> Path:
    require_config(repository.name, repository.files)
    return cache.get_or_build(
        cache.converted_entry(repository.name, quant.name if quant else None),
        lambda staging: convert_repository(repository, staging, quant, progress),
        progress,
    )


def convert_repository(
    repository: Repository, staging: Path, quant: Quantisation | None, progress: Progress
) -> None:
    """Converts into the folder `staging`, with a record of the files that this took."""
    from .convert import convert

    checkpoint = checkpoint_of(repository)
    etags: dict[str, str | None] = {}

    def locate(name: str) -> Path | None:
        path = checkpoint.locate(name)
        etags[name] = repository.etag(name) if path else None
        return path

    convert(replace(checkpoint, locate=locate), staging, progress, quant)
    cache.record_origin(staging, cache.Origin(repository.revision, etags))


def checkpoint_of(repository: Repository) -> "Checkpoint":
    from .convert.checkpoint import Checkpoint

    def locate(name: str) -> Path | None:
        return repository.download(name) if name in repository.files else None

    return Checkpoint(repository.name, repository.name.split("/")[1], locate)
