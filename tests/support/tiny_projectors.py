"""Tiny projectors with random weights, for the tiny models, and images to show them."""

import base64
import io

import numpy as np
from gguf import GGUFWriter
from PIL import Image, ImageDraw

from .tiny_models import WIDTH

# What llama.cpp puts around the slices of an "idefics3" projector.
IDEFICS_TOKENS = (
    *("<fake_token_around_image>", "<global-img>", "\n\n"),
    *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
)
SIDE, PATCH, MERGE, INNER, LAYERS = 64, 8, 2, 32, 2
ROWS = (SIDE // PATCH // MERGE) ** 2


def write_tiny_projector(path, kind="idefics3", width=WIDTH, gain=1.0):
    """An "idefics3" cuts a square into four slices and an overview. A "gemma3" has one, which is not causal.

    A "qwen3vl_merger" has one too, with a row for every 16 by 16 pixels.
    """
    writer = GGUFWriter(path, "clip")
    writer.add_type("mmproj")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(kind)
    writer.add_vision_projection_dim(width)
    writer.add_vision_projector_scale_factor(MERGE)
    writer.add_vision_image_size(SIDE)
    writer.add_vision_preproc_image_size(2 * SIDE)
    writer.add_vision_patch_size(PATCH)
    writer.add_vision_embedding_length(INNER)
    writer.add_vision_feed_forward_length(2 * INNER)
    writer.add_vision_block_count(LAYERS)
    writer.add_vision_head_count(2)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_use_gelu(True)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    for name, tensor in _tensors(kind, width, gain).items():
        writer.add_tensor(name, np.ascontiguousarray(tensor, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _tensors(kind, width, gain):
    random = np.random.default_rng(0)

    def matrix(*shape):
        return random.normal(0, np.prod(shape[1:]) ** -0.5, shape)

    weights = {"v.patch_embd": matrix(INNER, 3, PATCH, PATCH), "v.post_ln": np.ones(INNER)}
    for layer in range(LAYERS):
        parts = {"qkv": 3, "out": 1} if kind == "qwen3vl_merger" else dict.fromkeys(("q", "k", "v", "out"), 1)
        block = {f"attn_{part}": matrix(count * INNER, INNER) for part, count in parts.items()}
        block |= {"ffn_up": matrix(2 * INNER, INNER), "ffn_down": matrix(INNER, 2 * INNER)}
        block |= {"ln1": np.ones(INNER), "ln2": np.ones(INNER)}
        weights |= {f"v.blk.{layer}.{name}": tensor for name, tensor in block.items()}
    tensors = {f"{name}.bias": np.zeros(len(tensor)) for name, tensor in weights.items()}
    weights["v.position_embd"] = matrix((SIDE // PATCH) ** 2, INNER)
    if kind == "idefics3":
        weights["mm.model.fc"] = gain * matrix(width, INNER * MERGE**2)
    elif kind == "qwen3vl_merger":
        weights |= {"mm.0": matrix(4 * INNER, 4 * INNER), "mm.2": gain * matrix(width, 4 * INNER)}
        tensors |= {"mm.0.bias": np.zeros(4 * INNER), "mm.2.bias": np.zeros(width)}
        tensors["v.patch_embd.weight.1"] = matrix(INNER, 3, PATCH, PATCH)
    else:
        weights |= {"mm.input_projection": gain * matrix(width, INNER).T, "mm.soft_emb_norm": np.ones(INNER)}
    return tensors | {f"{name}.weight": tensor for name, tensor in weights.items()}


def drawing(colour="red", shape="ellipse", size=(128, 128)):
    """A shape on white, off the centre so that a turn shows."""
    image = Image.new("RGB", size, "white")
    box = [size[0] * 0.1, size[1] * 0.1, size[0] * 0.75, size[1] * 0.75]
    getattr(ImageDraw.Draw(image), shape)(box, fill=colour)
    return image


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def image_part(image, **fields):
    """An OpenAI content part, from a Pillow image or a file's bytes."""
    data = base64.b64encode(image if isinstance(image, bytes) else saved(image)).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}", **fields}}
