"""Bringing a repository onto this machine: one of its GGUFs as it is, or its safetensors converted."""

from pathlib import Path
from typing import TYPE_CHECKING

from callboard.protocols.errors import ModelError

from ..progress import Progress
from . import cache
from .gguf_files import choose_quant, first_shard, models_among, projectors_among, quant_of, shards_of
from .hub import Repository
from .quants import Quantisation, Quantiser, quantisation
from .resolve import not_a_model

if TYPE_CHECKING:
    from .convert.checkpoint import Checkpoint


def fetch_model(repo: str, quant: str | None, progress: Progress, quantise: Quantiser) -> Path:
    repository = Repository(repo, progress)
    if models_among(repository.files):
        return fetch_gguf(repository, quant)
    return fetch_converted(repository, quantisation(repo, quant, quantise), progress)


def fetch_gguf(repository: Repository, quant: str | None) -> Path:
    repo, models = repository.name, models_among(repository.files)
    chosen = choose_quant(repo, models, quant)
    shards = shards_of(chosen)
    if missing := [shard for shard in shards if shard not in repository.files]:
        raise ModelError(f"{chosen} is split into {len(shards)} files, and {repo} lacks {missing[0]}.")
    model = first_shard(repository.any_revision(shards))
    # A choice among only the files that happen to be here must not outlast the outage.
    if repository.reached:
        cache.remember(repo, quant, model)
        if choose_quant(repo, models, quant_of(chosen)) == chosen:
            cache.remember(repo, quant_of(chosen), model)
        if not projectors_among(repository.files):
            cache.remember(repo, cache.projector_key(model.name), None)
    return model


def fetch_converted(repository: Repository, quant: Quantisation | None, progress: Progress) -> Path:
    if "config.json" not in repository.files:
        raise not_a_model(repository.name, repository.files)

    def build(staging: Path) -> None:
        from .convert import convert

        convert(checkpoint_of(repository), staging, progress, quant)

    return cache.get_or_build(
        cache.converted_entry(repository.name, quant.name if quant else None), build, progress
    )


def checkpoint_of(repository: Repository) -> "Checkpoint":
    from .convert.checkpoint import Checkpoint

    def locate(name: str) -> Path | None:
        return repository.download(name) if name in repository.files else None

    return Checkpoint(repository.name, repository.name.split("/")[1], locate)
