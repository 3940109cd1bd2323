"""Converting a safetensors model to GGUF, without torch."""

import json
from pathlib import Path
from typing import Any

import msgspec
from gguf import GGML_QUANT_VERSION, GGMLQuantizationType, GGUFWriter, LlamaFileType

from ...progress import Progress
from .. import embedding_prompts
from ..quants import Quantisation
from .bert import Bert
from .checkpoint import Checkpoint
from .idefics import Idefics
from .llama import Llama
from .weights import Weights
from .writing import write_gguf

# The converter writes these itself. The others take llama.cpp's quantiser.
_DIRECT = ("F32", "F16", "BF16", "Q8_0")


class _Identity(msgspec.Struct):
    model_type: str | None = None
    architectures: list[str] | None = None
    quantization_config: dict[str, Any] | None = None


def convert(
    checkpoint: Checkpoint, destination: Path, progress: Progress, quant: Quantisation | None = None
) -> None:
    """Write the model, and its projector if it has one, into the folder `destination`."""
    model, projector = _recognise(checkpoint)
    # Metadata first: a model that cannot be converted is refused before its weights are downloaded.
    writer = _described(model, checkpoint)
    prompts = checkpoint.read_optional(embedding_prompts.FILE, embedding_prompts.SentenceTransformersConfig)
    writer.add_string(embedding_prompts.KEY, json.dumps(prompts.texts))
    weights = Weights(checkpoint)
    wanted = quant.name if quant else model.storage.name
    # A quantiser starts from the weights as they were published, so that they are rounded only once.
    model.storage = GGMLQuantizationType[wanted if wanted in _DIRECT else weights.precision()]

    def write(part: Llama | Bert | Idefics, writer: GGUFWriter, name: str) -> Path:
        writer.add_file_type(_file_type(part.storage.name))
        path = destination / f"{name}-{part.storage.name}.gguf"
        try:
            write_gguf(path, writer, list(part.tensors(weights)), f"Converting {name}", progress)
        except UnicodeEncodeError as error:
            checkpoint.fail(f"its name, vocabulary or chat template is not valid Unicode ({error})")
        return path

    written = write(model, writer, checkpoint.name)
    if quant and wanted not in _DIRECT:
        quant.quantise(
            written, destination / f"{checkpoint.name}-{wanted}.gguf", _file_type(wanted), progress
        )
        written.unlink()
    if projector:
        write(projector, _described(projector, checkpoint), f"mmproj-{checkpoint.name}")


def _described(part: Llama | Bert | Idefics, checkpoint: Checkpoint) -> GGUFWriter:
    writer = GGUFWriter(None, part.architecture)
    writer.add_name(checkpoint.name)
    writer.add_quantization_version(GGML_QUANT_VERSION)
    part.describe(writer)
    return writer


def _file_type(name: str) -> LlamaFileType:
    return LlamaFileType.ALL_F32 if name == "F32" else LlamaFileType[f"MOSTLY_{name}"]


def _recognise(checkpoint: Checkpoint) -> tuple[Llama | Bert, Idefics | None]:
    identity = checkpoint.read("config.json", _Identity)
    named = identity.architectures[0] if identity.architectures else None
    if identity.quantization_config:
        checkpoint.unsupported("its weights are already quantised for another runtime")
    if named in Idefics.classes:
        projector = Idefics(checkpoint)
        return projector.text, projector
    for family in (Llama, Bert):
        if named in family.classes or (named is None and identity.model_type == family.architecture):
            return family(checkpoint), None
    checkpoint.unsupported(
        f"its architecture is {named or identity.model_type or 'not given in config.json'}, "
        "and only Llama, SmolVLM and Idefics3 models and BERT and XLM-RoBERTa embedders and rerankers are converted"
    )
