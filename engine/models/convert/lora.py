"""LoRA adapters, from PEFT's terms to llama.cpp's."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import numpy as np
from gguf import GGUFWriter

from ...progress import Progress
from ..header import Header
from . import bert, llama
from .checkpoint import Checkpoint
from .weights import Floats, Weights
from .writing import Tensor, write_gguf

_HALF = re.compile(r"(?P<module>.+)\.lora_(?:embedding_)?(?P<half>[AB])(?:\.default)?(?:\.weight)?")
_LAYER = re.compile(r"(?:^|\.)layers?\.(\d+)\.(.+)")
_LAYER_MODULES = {"llama": llama.LAYER_MODULES, "bert": bert.LAYER_MODULES}
_TABLES = {"embed_tokens": "token_embd", "word_embeddings": "token_embd", "lm_head": "output"}
# These starting points change the base model too, unless the adapter is saved as a plain LoRA.
_CHANGES_BASE = ("pissa", "olora", "corda", "loftq")


class _Config(msgspec.Struct):
    peft_type: str = "LORA"
    lora_alpha: float = 8
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False
    use_dora: bool = False
    init_lora_weights: bool | str = True
    layer_replication: Any = None
    alora_invocation_tokens: Any = None


def convert_adapter(checkpoint: Checkpoint, model: Header, destination: Path, progress: Progress) -> None:
    """Write the adapter for `model` into the folder `destination`."""
    adapter = _Adapter(checkpoint, model)
    writer = GGUFWriter(None, adapter.architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    # The file has one alpha for all modules. Zero turns it off, and each module's own factor is in its B.
    writer.add_float32("adapter.lora.alpha", 0.0)
    path = destination / f"{checkpoint.name}-LoRA.gguf"
    write_gguf(path, writer, list(adapter.tensors()), f"Converting {checkpoint.name}", progress)


class _Adapter:
    def __init__(self, checkpoint: Checkpoint, model: Header) -> None:
        self._checkpoint, self._model = checkpoint, model
        self._config = config = checkpoint.read("adapter_config.json", _Config)
        self.architecture = str(model.values.get("general.architecture"))
        if self.architecture not in _LAYER_MODULES:
            checkpoint.fail(
                f"the model's architecture is {self.architecture}, and only adapters for Llama and BERT "
                "models are converted. Use a GGUF of this adapter instead"
            )
        for present, feature in (
            (config.peft_type != "LORA", f"it is of the kind {config.peft_type}, not LoRA"),
            (config.use_dora, "it uses DoRA"),
            (config.layer_replication, "it repeats layers"),
            (config.alora_invocation_tokens, "it is an activated LoRA"),
            (
                str(config.init_lora_weights).lower().startswith(_CHANGES_BASE),
                f"{config.init_lora_weights} changes the base model too",
            ),
        ):
            if present:
                self._unsupported(feature)
        self._weights = Weights(checkpoint, "adapter_model")

    def tensors(self) -> Iterator[Tensor]:
        pairs: dict[str, dict[str, str]] = {}
        for name in self._weights:
            if match := _HALF.fullmatch(name):
                pairs.setdefault(match["module"].removeprefix("base_model.model."), {})[match["half"]] = name
            elif not name.endswith(".base_layer.weight"):  # PEFT saves a copy of any table that it adapts
                self._unsupported(f"it holds {name}, which is no part of a LoRA pair")
        if not pairs:
            self._checkpoint.fail("it has no LoRA weights")
        for module, halves in sorted(pairs.items()):
            if len(halves) < 2:
                self._checkpoint.fail(f"half of the pair for {module} is missing")
            yield from self._pair(module, halves["A"], halves["B"])

    def _pair(self, module: str, name_a: str, name_b: str) -> Iterator[Tensor]:
        target = self._target(module)
        base = self._model.tensors.get(f"{target}.weight")
        if base is None or len(base.shape) != 2:
            self._unsupported(f"it changes {module}, which the model has no matrix of its own for")
        outputs, inputs = base.shape[::-1] if target == "token_embd" else base.shape
        shape_a, shape_b = self._weights.shape(name_a), self._weights.shape(name_b)
        rank = shape_a[0] if shape_a else 0
        if not rank or (shape_a, shape_b) != ((rank, inputs), (outputs, rank)):
            self._checkpoint.fail(
                f"the pair for {module} has the shapes {shape_a} and {shape_b}, which do not fit the "
                f"model's {base.shape}. It may have been made for another model"
            )
        a: Iterator[Floats] = self._whole(name_a)
        factor = self._factor(module, rank)
        b: Iterator[Floats] = (rows * factor for rows in self._whole(name_b))
        if target == "token_embd":
            a, shape_a = (np.ascontiguousarray(rows.T) for rows in a), shape_a[::-1]
        if self.architecture == "llama" and target.endswith(llama.ROTATED):
            head_size = self._head_size()
            b = (llama.interleave(rows, head_size) for rows in b)
        yield Tensor(f"{target}.weight.lora_a", shape_a, a)
        yield Tensor(f"{target}.weight.lora_b", shape_b, b)

    def _whole(self, name: str) -> Iterator[Floats]:
        shape = self._weights.shape(name)
        return self._weights.get(name, shape).chunks(shape[0], group=shape[0])

    def _target(self, module: str) -> str:
        modules = _LAYER_MODULES[self.architecture]
        if "vision_model" not in module and (match := _LAYER.search(module)) and match[2] in modules:
            return f"blk.{match[1]}.{modules[match[2]]}"
        return _TABLES.get(module.rpartition(".")[2]) or self._unsupported(
            f"it changes {module}, which llama.cpp cannot adapt"
        )

    def _factor(self, module: str, rank: int) -> float:
        """`rank_pattern` needs no reading: the rank is in the pair's shape."""
        alpha = self._config.lora_alpha
        for pattern, own_alpha in (self._config.alpha_pattern or {}).items():
            try:
                matches = re.fullmatch(rf"(.*\.)?({pattern})", module)
            except re.error as error:
                self._checkpoint.fail(f"{pattern!r} in alpha_pattern is not a regular expression ({error})")
            if matches:
                alpha = own_alpha
                break
        if not abs(alpha) < 1e30:
            self._checkpoint.fail(f"its alpha is {alpha}")
        return alpha / (math.sqrt(rank) if self._config.use_rslora else rank)

    def _head_size(self) -> int:
        heads = self._model.values.get("llama.attention.head_count")
        if not isinstance(heads, int) or not heads:
            self._unsupported("the model's layers differ in their number of attention heads")
        return self._model.tensors["blk.0.attn_q.weight"].shape[0] // heads

    def _unsupported(self, feature: str) -> NoReturn:
        self._checkpoint.fail(f"{feature}. Merge the adapter into its model instead")
