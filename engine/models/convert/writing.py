"""Writing a GGUF without ever holding a whole tensor."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFWriter, quantize

from callboard.protocols.errors import ModelError

from ...progress import Progress
from .weights import Floats


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    chunks: Iterable[Floats]
    kind: GGMLQuantizationType = GGMLQuantizationType.F32

    @property
    def size(self) -> int:
        block_values, block_bytes = GGML_QUANT_SIZES[self.kind]
        return math.prod(self.shape) // block_values * block_bytes


def storage_for(shape: tuple[int, ...], wanted: GGMLQuantizationType) -> GGMLQuantizationType:
    """ggml needs norms and biases in float32, and quantises only rows made of whole blocks."""
    if len(shape) == 1:
        return GGMLQuantizationType.F32
    return GGMLQuantizationType.F16 if shape[-1] % GGML_QUANT_SIZES[wanted][0] else wanted


def write_gguf(path: Path, writer: GGUFWriter, tensors: list[Tensor], stage: str, progress: Progress) -> None:
    done, total = 0, sum(tensor.size for tensor in tensors)
    progress(stage, done, total)
    _write_metadata(path, writer, tensors)
    # The package's own writer takes only whole tensors, and one can be gigabytes.
    with path.open("ab") as stream:
        for tensor in tensors:
            writer.write_padding(stream, stream.tell())
            for chunk in tensor.chunks:
                done += stream.write(_encode(tensor, chunk))
                progress(stage, done, total)
        writer.write_padding(stream, stream.tell())


def _write_metadata(path: Path, writer: GGUFWriter, tensors: list[Tensor]) -> None:
    for tensor in tensors:
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.size, tensor.kind)
    try:
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()


def _encode(tensor: Tensor, chunk: Floats) -> bytes:
    if not np.isfinite(chunk).all():
        raise ModelError(f"Cannot convert the model: the weights for {tensor.name} are not all finite.")
    with np.errstate(all="ignore"):  # NumPy would print a warning for a block of denormal numbers
        return quantize(chunk, tensor.kind).tobytes()
