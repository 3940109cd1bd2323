"""From what the user calls a model to a GGUF file on this machine.

The hub client and the converter are imported only when needed: a cached model costs neither.
"""

from pathlib import Path

from callboard.protocols.errors import ModelError

from ..progress import Progress
from . import cache
from .gguf_files import choose_quant, first_shard, models_among
from .quants import Quantiser, no_quantiser, quantisation
from .sources import File, Folder, Remote, Source, getting, parse, require_config


def resolve_model(
    source: Source, progress: Progress | None = None, quantise: Quantiser = no_quantiser
) -> Path:
    """Return the GGUF for a path or for `org/repo[:quant]`, downloading and converting it if need be.

    This blocks. Whatever `progress` raises stops the work, and is raised here.
    """
    with getting("model", source, progress) as report:
        match parse(source):
            case File(path):
                return first_shard(path)
            case Folder() as folder:
                return gguf_in(folder) or converted(folder, report, quantise)
            case Remote(repo, quant):
                if model := cache.repository_model(repo, quant):
                    return first_shard(model)
                from .fetch import fetch_model

                return first_shard(fetch_model(repo, quant, report, quantise))


def gguf_in(folder: Folder) -> Path | None:
    models = models_among(folder.names())
    if not models:
        return None
    if len(models) > 1 and folder.quant is None:
        raise ModelError(f"{folder.path} holds several models. Give the path of one: {', '.join(models)}.")
    return first_shard(folder.path / choose_quant(str(folder.path), models, folder.quant))


def converted(folder: Folder, progress: Progress, quantise: Quantiser = no_quantiser) -> Path:
    require_config(str(folder.path), folder.names())
    path, quant = folder.path.resolve(), quantisation(str(folder.path), folder.quant, quantise)

    def build(staging: Path) -> None:
        from .convert import convert
        from .convert.checkpoint import Checkpoint

        convert(Checkpoint.in_folder(path), staging, progress, quant)

    return cache.latest_conversion(cache.folder_entry(path, folder.quant), path, build, progress)
