"""The models on this machine: fetching one ahead of time, listing them and removing one."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from huggingface_hub import scan_cache_dir

from callboard.protocols.errors import ModelError

from ..progress import Progress
from . import cache, hub_cache
from .gguf_files import choose_quant, models_among, projectors_among, quant_of, shards_of, stem_of
from .hub import Repository
from .projectors import resolve_projector
from .quants import Quantiser, canonical, no_quantiser
from .resolve import resolve_model
from .sources import Remote, Source, getting, parse
from .update import update

Kind = Literal["downloaded", "converted", "projector", "adapter", "source", "partial"]


@dataclass(frozen=True)
class Stored:
    name: str
    """What `remove` takes. A model's name also loads the model."""
    kind: Kind
    size: int
    path: Path
    files: tuple[Path, ...]


class Pulled(NamedTuple):
    path: Path
    is_updated: bool = False
    """Whether an earlier version was replaced."""
    is_unchecked: bool = False
    """Whether the hub did not answer, so that the model may be out of date."""


def pull(source: Source, progress: Progress | None = None, quantise: Quantiser = no_quantiser) -> Pulled:
    """Fetches the latest version of a model and its projector, so that they load with no network."""
    is_updated = is_unchecked = False
    with getting("model", source, progress) as report:
        if isinstance(remote := parse(source), Remote):
            if repository := _reach(remote, report):
                is_updated = update(repository, remote.quant, report, quantise)
            is_unchecked = repository is None
    model = resolve_model(source, progress, quantise)
    resolve_projector(source, None, progress)
    return Pulled(model, is_updated, is_unchecked)


def _reach(remote: Remote, progress: Progress) -> Repository | None:
    """None if the hub does not answer, and what is on this machine can stand in."""
    try:
        repository = Repository(remote.repo, progress)
    except ModelError:
        if cache.repository_model(remote.repo, remote.quant):
            return None
        raise
    return repository if repository.reached else None


def stored() -> list[Stored]:
    try:
        found = [*_converted(), *_downloaded_earlier(), *_in_hub_cache()]
    except OSError as error:
        raise ModelError(f"Could not list the models: {error}") from error
    return sorted(found, key=lambda entry: (entry.name.lower(), entry.path))


def remove(name: str) -> list[Stored]:
    """Removes every copy of the one thing that `name` stands for, and returns those."""
    chosen = _named(name, stored())
    try:
        for entry in chosen:
            _delete(entry)
    except OSError as error:
        raise ModelError(f"Could not remove {name}: {error}") from error
    return chosen


def _named(name: str, entries: list[Stored]) -> list[Stored]:
    repo, colon, quant = name.partition(":")
    related = [entry for entry in entries if entry.name.partition(":")[0] == repo]
    models = [entry for entry in related if entry.kind in ("downloaded", "converted")]
    folder, local_quant = (name, None) if os.path.isdir(name) else name.rpartition(":")[::2]
    conversions = cache.folder_entry(Path(folder).resolve(), local_quant) if os.path.isdir(folder) else None
    usual = cache.repository_model(repo, None) if models and not colon else None
    # From the exact name to the looser ones that would load the same model.
    for matches in (
        [entry for entry in entries if name in (entry.name, str(entry.path))],
        [entry for entry in related if quant and entry.name.upper() == f"{repo}:{quant}".upper()],
        [entry for entry in models if quant and quant_of(entry.path.name) == canonical(quant)],
        models if any(entry.path == usual for entry in models) else [],
        [entry for entry in entries if conversions and entry.path.is_relative_to(conversions)],
    ):
        if len({entry.name for entry in matches}) == 1:
            return matches
    if related:
        names = ", ".join(dict.fromkeys(entry.name for entry in related))
        raise ModelError(
            f"{name} does not name one stored model, so nothing was removed. Write one of: {names}."
        )
    raise ModelError(f"{name} is not among the stored models, so nothing was removed.")


def _delete(entry: Stored) -> None:
    if cache.holds(entry.path):
        shutil.rmtree(entry.path.parent)
        return
    if entry.kind == "partial":
        for file in entry.files:
            file.unlink()
        return
    # The hub knows which contents other revisions and repositories share.
    scan = scan_cache_dir(hub_cache.root())
    wanted = {file.parent.resolve() / file.name for file in entry.files}
    files = [file for repo in scan.repos for revision in repo.revisions for file in revision.files]
    scan.delete_files(*(file for file in files if file.file_path in wanted)).execute()
    if left := [file for file in entry.files if file.exists()]:
        raise OSError(f"{left[0]} is read-only or in use, or its repository's folder is damaged")


def _entry(name: str, kind: Kind, files: list[Path]) -> Stored:
    # Two names can lead to one file.
    sizes = {(stat.st_dev, stat.st_ino): stat.st_size for stat in map(os.stat, files)}
    return Stored(name, kind, sum(sizes.values()), files[0], tuple(files))


def _entries(root: Path, depth: int) -> Iterator[tuple[tuple[str, ...], list[Path]]]:
    """The folders of our cache that hold a model, each with its files, the model first."""
    for folder in root.glob("/".join("*" * depth)):
        if model := cache.model_in(folder):
            yield (
                folder.relative_to(root).parts,
                [model, *(file for file in folder.iterdir() if file != model)],
            )


def _converted() -> Iterator[Stored]:
    for (org, repo), files in _entries(cache.conversions() / "hub", 2):
        yield _entry(f"{org}/{repo}", "converted", files)
    for (org, repo, quant), files in _entries(cache.conversions() / "quantised", 3):
        yield _entry(f"{org}/{repo}:{quant}", "converted", files)
    for _, files in _entries(cache.conversions() / "folders", 2):
        yield _entry(str(files[0]), "converted", files)
    for (org, repo, _), files in _entries(cache.adapters() / "hub", 3):
        yield _entry(f"{org}/{repo}", "adapter", files)
    for _, files in _entries(cache.adapters() / "folders", 2):
        yield _entry(str(files[0]), "adapter", files)


def _downloaded_earlier() -> Iterator[Stored]:
    found = list(_entries(cache.downloads(), 3))
    for (org, repo, stem), files in found:
        siblings = [f"{parts[2]}.gguf" for parts, _ in found if parts[:2] == (org, repo)]
        yield _entry(f"{org}/{repo}:{_tag(f'{stem}.gguf', siblings)}", "downloaded", files)


def _in_hub_cache() -> Iterator[Stored]:
    """Every GGUF, and the weights that we fetched to convert. The rest belongs to other programs."""
    for repo in hub_cache.repositories():
        snapshots = {snapshot: hub_cache.files_in(snapshot) for snapshot in hub_cache.snapshots(repo)}
        models = models_among(name for names in snapshots.values() for name in names)
        for snapshot, names in snapshots.items():
            for model in models_among(names):
                shards = [snapshot / shard for shard in shards_of(model) if shard in names]
                yield _entry(f"{repo}:{_tag(model, models)}", "downloaded", shards)
            for projector in projectors_among(names):
                yield _entry(f"{repo}:{stem_of(projector)}", "projector", [snapshot / projector])
        weights = [
            at / name for at, names in snapshots.items() for name in names if name.endswith(".safetensors")
        ]
        if weights and cache.has_fetched(repo, ".safetensors"):
            yield _entry(f"{repo}:safetensors", "source", weights)
        partial = sorted(hub_cache.folder_of(repo).glob("blobs/*.incomplete"))
        if partial and any(cache.has_fetched(repo, suffix) for suffix in (".gguf", ".safetensors")):
            yield _entry(f"{repo}:partial", "partial", partial)


def _tag(model: str, models: list[str]) -> str:
    return quant_of(model) if choose_quant("", models, quant_of(model)) == model else stem_of(model)
