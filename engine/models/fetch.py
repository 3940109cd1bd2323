"""Bringing a repository into the cache: one of its GGUFs as it is, or its safetensors converted."""

import shutil
from pathlib import Path, PurePosixPath

from callboard.protocols.errors import ModelError

from ..progress import Progress
from . import cache
from .gguf_files import choose_quant, first_shard, models_among, quant_of, shards_of, stem_of
from .hub import Repository


def fetch(repo: str, quant: str | None, progress: Progress) -> Path:
    progress(f"Looking up {repo}", 0, 0)
    repository = Repository(repo)
    if models := models_among(repository.files):
        return _download_gguf(repository, models, quant, progress)
    if "config.json" not in repository.files:
        raise ModelError(f"{repo} holds neither a GGUF file nor a config.json with safetensors weights.")
    if quant is not None:
        raise ModelError(
            f"{repo} has no GGUF files to choose {quant} from. Leave out :{quant} to convert it."
        )
    entry = cache.converted_entry(repo)
    return cache.get_or_build(entry, lambda staging: _convert(repository, staging, progress), progress)


def _download_gguf(repository: Repository, models: list[str], quant: str | None, progress: Progress) -> Path:
    repo = repository.name
    chosen = choose_quant(repo, models, quant)
    shards = shards_of(chosen)
    if missing := [shard for shard in shards if shard not in repository.files]:
        raise ModelError(f"{chosen} is split into {len(shards)} files, and {repo} lacks {missing[0]}.")

    def build(staging: Path) -> None:
        targets = [staging / Path(shard).with_suffix(".gguf").name for shard in shards]
        for shard, target in zip(shards, targets, strict=True):
            repository.download(shard, target, progress)
        first_shard(targets[0])

    # Folders are part of the entry's name: some repositories call every quantisation model.gguf.
    stem = "--".join([*PurePosixPath(chosen).parts[:-1], stem_of(chosen)]).replace("\\", "--")
    model = cache.get_or_build(cache.downloaded_entry(repo, stem), build, progress)
    cache.remember(repo, quant, stem)
    if quant is None and choose_quant(repo, models, quant_of(chosen)) == chosen:
        cache.remember(repo, quant_of(chosen), stem)
    return model


def _convert(repository: Repository, staging: Path, progress: Progress) -> None:
    from .convert import convert
    from .convert.checkpoint import Checkpoint

    sources = staging / "sources"

    def locate(name: str) -> Path | None:
        if name not in repository.files:
            return None
        if not (sources / name).exists():
            repository.download(name, sources / name, progress)
        return sources / name

    convert(Checkpoint(repository.name, repository.name.split("/")[1], locate), staging, progress)
    shutil.rmtree(sources)
