"""Published models' architectures at a size that a test can run, in float32."""

from dataclasses import replace

from callboard.bench.random_models import write_random_model
from callboard.bench.shapes import SHAPES

from .tiny_models import WIDTH

VISION_TOKENS = ("<|vision_start|>", "<|vision_end|>")
_SMALL = {"width": WIDTH, "feed_forward": 256, "heads": 4, "kv_heads": 2, "head_size": 32, "vocab_size": 512}
_MIXTURE = {"experts": 8, "experts_used": 2, "expert_feed_forward": 256}
SMALL_SHAPES = {
    "dense": replace(SHAPES["llama-8b"], layers=8, **_SMALL),
    "gemma4": replace(SHAPES["gemma-4-26b"], layers=6, window=32, **_SMALL, **_MIXTURE),
    "gpt-oss": replace(SHAPES["gpt-oss-20b"], layers=4, window=32, **_SMALL, **_MIXTURE),
    "qwen35": replace(SHAPES["qwen3.5-9b"], layers=4, linear_heads=(1, 2), **_SMALL),
}


def write_small_model(path, name, **changes):
    shape = replace(SMALL_SHAPES[name], **changes)
    return write_random_model(path, shape, quantised=False, controls=VISION_TOKENS)
