"""Tiny LoRA adapters as PEFT would save them, and the same weights merged into their model."""

import numpy as np

from callboard.engine.models.convert import convert
from callboard.engine.models.convert.checkpoint import Checkpoint
from callboard.engine.models.quants import Quantisation, no_quantiser
from tests.support.tiny_checkpoints import edit_json, llama_shapes, write_json, write_llama, write_safetensors
from tests.support.tiny_models import CHATML

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def write_base(folder, changes=None, **config):
    """A float32 GGUF of the tiny Llama checkpoint, with `changes` added to its weights."""
    weights = write_llama(folder, **{"max_position_embeddings": 4096} | config)
    edit_json(folder / "tokenizer_config.json", chat_template=CHATML)
    changed = {
        name: (values + (changes or {}).get(name, 0)).astype(np.float32) for name, values in weights.items()
    }
    write_safetensors(folder / "model.safetensors", changed)
    convert(Checkpoint.in_folder(folder), folder, lambda *_: None, Quantisation("F32", no_quantiser))
    return folder / f"{folder.name}-F32.gguf"


def write_adapter(folder, *, seed=1, modules=PROJECTIONS, r=4, lora_alpha=8, **config):
    """A PEFT folder for `write_base`'s model. Returns what merging it adds to each weight."""
    config = {"peft_type": "LORA", "r": r, "lora_alpha": lora_alpha, "target_modules": modules} | config
    write_json(folder / "adapter_config.json", config)
    random, tensors, changes = np.random.default_rng(seed), {}, {}
    for name, shape in llama_shapes({"intermediate_size": 96}).items():
        module = name.removesuffix(".weight")
        if not module.endswith(tuple(modules)):
            continue
        rank = _own(config.get("rank_pattern"), module, r)
        alpha = _own(config.get("alpha_pattern"), module, lora_alpha)
        is_table = module.endswith("embed_tokens")
        outputs, inputs = shape[::-1] if is_table else shape
        a, b = (random.normal(0, 0.1, size).astype(np.float32) for size in ((rank, inputs), (outputs, rank)))
        key = f"base_model.model.{module}." + ("lora_embedding_{}" if is_table else "lora_{}.weight")
        tensors |= {key.format("A"): a, key.format("B"): b}
        change = b @ a * alpha / (rank**0.5 if config.get("use_rslora") else rank)
        changes[name] = change.T if is_table else change
    write_safetensors(folder / "adapter_model.safetensors", tensors)
    return changes


def write_adapted(folder, **options):
    """Returns the paths of a base GGUF, a PEFT folder, and a GGUF of the two merged."""
    changes = write_adapter(folder / "adapter", **options)
    return write_base(folder / "base"), folder / "adapter", write_base(folder / "merged", changes)


def _own(patterns, module, default):
    return next((value for end, value in (patterns or {}).items() if module.endswith(f".{end}")), default)
