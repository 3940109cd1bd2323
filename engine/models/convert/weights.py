"""Reading safetensors a few rows at a time, as float32."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from .checkpoint import Checkpoint

Floats = NDArray[np.float32]

# NumPy has no bfloat16, so the safetensors package cannot hand it over. It is the top half of a float32.
_STORED_AS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_CHUNK_VALUES = 1 << 20


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def chunks(self, rows: int, group: int = 1) -> Iterator[Floats]:
        """The first `rows` rows, in pieces that hold whole groups of rows."""
        width = math.prod(self.shape[1:])
        step = max(1, _CHUNK_VALUES // (width * group)) * group
        with self.file.open("rb") as stream:
            stream.seek(self.offset)
            for start in range(0, rows, step):
                values = np.fromfile(stream, _STORED_AS[self.dtype], min(step, rows - start) * width)
                if self.dtype == "BF16":
                    values = (values.astype(np.uint32) << 16).view(np.float32)
                yield values.astype(np.float32, copy=False).reshape(-1, *self.shape[1:])


class Weights:
    def __init__(self, checkpoint: Checkpoint, stem: str = "model") -> None:
        self._checkpoint = checkpoint
        self._tensors: dict[str, StoredTensor] = {}
        for file in self._files(stem):
            self._add(checkpoint.require(file))

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._tensors[name].shape

    def precision(self) -> str:
        """The smallest of F16, BF16 and F32 that holds every matrix as it is."""
        kinds = {tensor.dtype for tensor in self._tensors.values() if len(tensor.shape) > 1}
        return kinds.pop() if kinds in ({"F16"}, {"BF16"}) else "F32"

    def get(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        tensor = self._tensors.get(name) or self._checkpoint.fail(f"the tensor {name} is missing")
        if tensor.dtype not in _STORED_AS:
            self._checkpoint.unsupported(f"the tensor {name} is stored as {tensor.dtype}")
        if tensor.shape != shape:
            self._checkpoint.fail(f"{name} has the shape {tensor.shape}, and config.json implies {shape}")
        return tensor

    def _files(self, stem: str) -> list[str]:
        whole, index = f"{stem}.safetensors", f"{stem}.safetensors.index.json"
        if self._checkpoint.find(whole):
            return [whole]
        if self._checkpoint.find(index):
            return sorted(set(self._checkpoint.read(index, _Index).weight_map.values()))
        self._checkpoint.unsupported(f"it has neither {whole} nor {index}")

    def _add(self, file: Path) -> None:
        try:
            with safe_open(file, "numpy"):  # checks the header against the file
                pass
        except SafetensorError as error:
            self._checkpoint.fail(f"{file.name} is damaged, incomplete or a Git LFS pointer ({error})")
        with file.open("rb") as stream:
            header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
            start = stream.tell()
        header.pop("__metadata__", None)
        for name, entry in header.items():
            offset = start + entry["data_offsets"][0]
            self._tensors[_plain(name)] = StoredTensor(file, offset, entry["dtype"], tuple(entry["shape"]))


def _plain(name: str) -> str:
    """One spelling, whether or not the model was saved with its head, or by an early transformers."""
    name = (
        name.removeprefix("model.").removeprefix("bert.").removeprefix("roberta.").removeprefix("text_model.")
    )
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
