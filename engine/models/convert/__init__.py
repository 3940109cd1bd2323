"""Converting a safetensors model to GGUF, without torch."""

from pathlib import Path
from typing import Any

import msgspec
from gguf import GGML_QUANT_VERSION, GGUFWriter, LlamaFileType

from ...progress import Progress
from .bert import Bert
from .checkpoint import Checkpoint
from .llama import Llama
from .weights import Weights
from .writing import write_gguf


class _Identity(msgspec.Struct):
    model_type: str | None = None
    architectures: list[str] | None = None
    quantization_config: dict[str, Any] | None = None


def convert_folder(folder: Path, destination: Path, progress: Progress) -> None:
    def locate(name: str) -> Path | None:
        return folder / name if (folder / name).is_file() else None

    convert(Checkpoint(str(folder), folder.name, locate), destination, progress)


def convert(checkpoint: Checkpoint, destination: Path, progress: Progress) -> None:
    """Write the model into the folder `destination`."""
    model = _recognise(checkpoint)
    writer = GGUFWriter(None, model.architecture)
    writer.add_name(checkpoint.name)
    writer.add_file_type(LlamaFileType[f"MOSTLY_{model.storage.name}"])
    writer.add_quantization_version(GGML_QUANT_VERSION)
    # Metadata first: a model that cannot be converted is refused before its weights are downloaded.
    model.describe(writer)
    tensors = list(model.tensors(Weights(checkpoint)))
    path = destination / f"{checkpoint.name}-{model.storage.name}.gguf"
    try:
        write_gguf(path, writer, tensors, f"Converting {checkpoint.name}", progress)
    except UnicodeEncodeError as error:
        checkpoint.fail(f"its name, vocabulary or chat template is not valid Unicode ({error})")


def _recognise(checkpoint: Checkpoint) -> Llama | Bert:
    identity = checkpoint.read("config.json", _Identity)
    named = identity.architectures[0] if identity.architectures else None
    if identity.quantization_config:
        checkpoint.unsupported("its weights are already quantised for another runtime")
    for family in (Llama, Bert):
        if named in family.classes or (named is None and identity.model_type == family.architecture):
            return family(checkpoint)
    checkpoint.unsupported(
        f"its architecture is {named or identity.model_type or 'not given in config.json'}, "
        "and only Llama models and BERT embedders and rerankers are converted"
    )
