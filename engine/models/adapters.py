"""From what the user calls an adapter to a GGUF file that is safe to give to llama.cpp."""

from pathlib import Path

from callboard.protocols.errors import ModelError

from ..progress import Progress
from . import cache
from .gguf_files import first_shard, models_among, shards_of
from .header import Header, read_header
from .resolve import gguf_in
from .sources import File, Folder, Remote, Source, getting, parse

_CONVERTED = ("llama", "bert")


def resolve_adapter(source: Source, model: Path, progress: Progress | None = None) -> Path:
    """Return the GGUF for a GGUF or PEFT adapter, checked against the GGUF `model`. This blocks."""
    from .adapter_checks import check_adapter

    with getting("adapter", source, progress) as report:
        header = _whole_header(model)
        match parse(source, "adapter"):
            case File(path):
                adapter = path
            case Folder() as folder:
                adapter = _from_folder(folder, header, report)
            case Remote(repo, quant):
                adapter = _from_repository(repo, quant, header, report)
        check_adapter(first_shard(adapter), header)
        return adapter


def _whole_header(model: Path) -> Header:
    header = read_header(model)
    for shard in shards_of(model.name)[1:]:
        header.tensors.update(read_header(model.with_name(shard)).tensors)
    return header


def _from_folder(folder: Folder, model: Header, progress: Progress) -> Path:
    from .convert.checkpoint import Checkpoint
    from .convert.lora import convert_adapter

    if not _is_peft(str(folder.path), folder.names(), folder.quant, model) and (gguf := gguf_in(folder)):
        return gguf
    path = folder.path.resolve()
    entry = cache.adapters() / "folders" / cache.digest((str(path), _layout(model)))
    return cache.latest_conversion(
        entry,
        path,
        lambda staging: convert_adapter(Checkpoint.in_folder(path), model, staging, progress),
        progress,
    )


def _from_repository(repo: str, quant: str | None, model: Header, progress: Progress) -> Path:
    entry = cache.adapters() / "hub" / repo / _layout(model)
    if known := (None if quant else cache.model_in(entry)) or cache.recall(repo, quant):
        return known
    from .convert.lora import convert_adapter
    from .fetch import checkpoint_of, fetch_gguf
    from .hub import Repository

    repository = Repository(repo, progress)
    if not _is_peft(repo, repository.files, quant, model):
        return fetch_gguf(repository, quant)
    return cache.get_or_build(
        entry, lambda staging: convert_adapter(checkpoint_of(repository), model, staging, progress), progress
    )


def _is_peft(source: str, names: list[str], quant: str | None, model: Header) -> bool:
    """Whether to convert PEFT's files. We do if we can, as a GGUF beside them is often the merged model."""
    if not models_among(names):
        if "adapter_config.json" not in names:
            raise ModelError(f"{source} holds neither a GGUF adapter nor PEFT's adapter_config.json.")
        return True
    convertible = model.values.get("general.architecture") in _CONVERTED
    return convertible and quant is None and "adapter_model.safetensors" in names


def _layout(model: Header) -> str:
    """A digest of all that a conversion depends on, so that one conversion serves every quantisation of a model."""
    shapes = sorted((name, tensor.shape) for name, tensor in model.tensors.items())
    return cache.digest((shapes, model.values.get("llama.attention.head_count")))
