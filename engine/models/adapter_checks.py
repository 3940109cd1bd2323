"""Checking a GGUF adapter against its model. llama.cpp checks little, and the rest ends the process."""

import math
from pathlib import Path
from typing import NoReturn

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize

from callboard.protocols.errors import ModelError

from ..log import get_logger
from .header import FLOAT32, Header, TensorInfo, read_header

log = get_logger("callboard.models")

EMBEDDINGS = "token_embd.weight"
_KINDS = {GGMLQuantizationType[name].value for name in ("F32", "F16", "BF16", "Q8_0")}


def check_adapter(path: Path, model: Header) -> None:
    _Adapter(path, model).check()


class _Adapter:
    def __init__(self, path: Path, model: Header) -> None:
        self._path, self._model, self._header = path, model, read_header(path)

    def check(self) -> None:
        self._check_metadata()
        targets = set()
        for name, tensor in self._header.tensors.items():
            if name.endswith((".lora_a", ".lora_b")):
                targets.add(name.rpartition(".")[0])
                self._check_values(name, tensor)
            elif not name.endswith("_norm.weight"):
                self._fail(f"the tensor {name} is no part of a LoRA pair")
        if not targets:
            self._fail("it has no LoRA weights")
        for target in sorted(targets):
            self._check_pair(target)
        if len(self._header.tensors) > 2 * len(targets):
            log.warning("llama.cpp ignores this adapter's norm weights", adapter=str(self._path))

    def _check_metadata(self) -> None:
        values = self._header.values
        if (values.get("general.type"), values.get("adapter.type")) != ("adapter", "lora"):
            self._fail("it is not a LoRA adapter")
        own, wanted = (header.values.get("general.architecture") for header in (self._header, self._model))
        if own != wanted:
            self._fail(f"it is for the architecture {own}, and the model's is {wanted}")
        alpha = values.get("adapter.lora.alpha", 0.0)
        stored_as = self._header.types.get("adapter.lora.alpha", FLOAT32)
        if stored_as != FLOAT32 or not isinstance(alpha, float) or not math.isfinite(alpha):
            self._fail("adapter.lora.alpha is not a finite float32")
        if "adapter.alora.invocation_tokens" in values:
            self._fail("it is an activated LoRA, which is not supported")

    def _check_pair(self, target: str) -> None:
        a, b = (self._header.tensors.get(f"{target}.lora_{half}") for half in "ab")
        if a is None or b is None:
            self._fail(f"half of the pair for {target} is missing")
        base = self._model.tensors.get(target)
        if base is None or len(base.shape) < 2:
            self._fail(f"the model has no matrix {target}. Was the adapter made for another model?")
        *experts, rows, columns = base.shape
        rank = b.shape[-1]
        expected = (*experts, rank, columns), (*experts, rows, rank)
        if target == EMBEDDINGS:
            expected = (rows, rank), (columns, rank)
        if (a.shape, b.shape) != expected:
            self._fail(
                f"the pair for {target} has the shapes {a.shape} and {b.shape}, which do not fit the "
                f"model's {base.shape}. Was the adapter made for another model?"
            )
        # llama.cpp would apply the pair to the output too, the wrong way round, and fail an assertion.
        tied = "output.weight" not in self._model.tensors and "token_types.weight" not in self._model.tensors
        if target == EMBEDDINGS and tied:
            self._fail("it changes the embeddings, which this model also uses for its output")

    def _check_values(self, name: str, tensor: TensorInfo) -> None:
        if tensor.kind not in _KINDS:
            self._fail(f"{name} is not stored as F32, F16, BF16 or Q8_0")
        kind = GGMLQuantizationType(tensor.kind)
        block_values, block_bytes = GGML_QUANT_SIZES[kind]
        if not tensor.shape or 0 in tensor.shape or tensor.shape[-1] % block_values:
            self._fail(f"{name} has the shape {tensor.shape}")
        start = self._header.data_start + tensor.offset
        size = math.prod(tensor.shape) // block_values * block_bytes
        if start + size > self._path.stat().st_size:
            self._fail(f"the file ends inside {name}")
        with np.errstate(all="ignore"):
            values = dequantize(np.fromfile(self._path, np.uint8, size, offset=start), kind)
        if not np.isfinite(values).all():
            self._fail(f"the weights of {name} are not all finite")

    def _fail(self, problem: str) -> NoReturn:
        raise ModelError(f"Cannot use the adapter {self._path}: {problem}.")
