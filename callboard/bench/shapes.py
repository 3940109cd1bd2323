"""The shapes of published models: their sizes, and the tensors that llama.cpp expects of each architecture."""

from collections.abc import Callable
from dataclasses import dataclass, replace

Tensors = dict[str, tuple[int, ...]]
"""Shapes by name, in NumPy's order."""
Metadata = dict[str, int | float | list[int] | list[bool]]

_LINEAR_HEAD_SIZE = 128
_CONVOLUTION = 4


@dataclass(frozen=True, kw_only=True)
class Shape:
    architecture: str
    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    context_length: int
    experts: int = 0
    experts_used: int = 0
    expert_feed_forward: int = 0
    window: int = 0
    linear_heads: tuple[int, int] = (0, 0)
    """The heads for keys and for values in a layer of linear attention."""

    def metadata(self) -> Metadata:
        """Keys without the architecture's name before them."""
        common: Metadata = {
            "block_count": self.layers,
            "context_length": self.context_length,
            "embedding_length": self.width,
            "feed_forward_length": self.feed_forward,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "rope.freq_base": 1e6,
        }
        if self.experts:
            common["expert_count"], common["expert_used_count"] = self.experts, self.experts_used
            common["expert_feed_forward_length"] = self.expert_feed_forward
        if self.window:
            common["attention.sliding_window"] = self.window
        return common | _ARCHITECTURES[self.architecture][0](self)

    def tensors(self) -> Tensors:
        table = (self.vocab_size, self.width)
        tensors: Tensors = {"token_embd.weight": table, "output_norm.weight": (self.width,)}
        if self.architecture == "gemma4":
            tensors["rope_freqs.weight"] = (self.head_size,)
        else:
            tensors["output.weight"] = table
        for layer in range(self.layers):
            for name, shape in _ARCHITECTURES[self.architecture][1](self, layer).items():
                tensors[f"blk.{layer}.{name}" + ("" if "." in name or name == "ssm_a" else ".weight")] = shape
        return tensors


def _attention(shape: Shape, head_size: int, kv_heads: int) -> Tensors:
    return {
        "attn_q": (shape.heads * head_size, shape.width),
        "attn_k": (kv_heads * head_size, shape.width),
        "attn_v": (kv_heads * head_size, shape.width),
        "attn_output": (shape.width, shape.heads * head_size),
    }


def _feed_forward(shape: Shape) -> Tensors:
    inner = (shape.feed_forward, shape.width)
    return {"ffn_gate": inner, "ffn_up": inner, "ffn_down": inner[::-1]}


def _experts(shape: Shape) -> Tensors:
    inner = (shape.experts, shape.expert_feed_forward, shape.width)
    return {
        "ffn_gate_inp": (shape.experts, shape.width),
        "ffn_gate_exps": inner,
        "ffn_up_exps": inner,
        "ffn_down_exps": (shape.experts, shape.width, shape.expert_feed_forward),
    }


def _vectors(size: int, *names: str) -> Tensors:
    return dict.fromkeys(names, (size,))


def _llama_layer(shape: Shape, layer: int) -> Tensors:
    norms = _vectors(shape.width, "attn_norm", "ffn_norm")
    return _attention(shape, shape.head_size, shape.kv_heads) | _feed_forward(shape) | norms


def _gpt_oss_layer(shape: Shape, layer: int) -> Tensors:
    matrices = _attention(shape, shape.head_size, shape.kv_heads) | _experts(shape)
    biases = {f"{name}.bias": matrix[:-1] for name, matrix in matrices.items()}
    norms = _vectors(shape.width, "attn_norm", "post_attention_norm")
    return matrices | biases | norms | _vectors(shape.heads, "attn_sinks")


def _gemma_heads(shape: Shape, layer: int) -> tuple[bool, int, int]:
    """Whether the layer has a window, the size of its heads, and its heads for keys. Every sixth sees everything."""
    if (layer + 1) % 6:
        return True, shape.head_size, shape.kv_heads
    return False, 2 * shape.head_size, max(1, shape.kv_heads // 4)


def _gemma_metadata(shape: Shape) -> Metadata:
    layers = [_gemma_heads(shape, layer) for layer in range(shape.layers)]
    sizes = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    return {
        "attention.sliding_window_pattern": [has_window for has_window, _, _ in layers],
        "attention.head_count_kv": [kv_heads for _, _, kv_heads in layers],
        "embedding_length_per_layer_input": 0,
        **dict.fromkeys(sizes, 2 * shape.head_size),
        **{f"{size}_swa": shape.head_size for size in sizes},
    }


def _gemma_layer(shape: Shape, layer: int) -> Tensors:
    has_window, head_size, kv_heads = _gemma_heads(shape, layer)
    attention = _attention(shape, head_size, kv_heads) | _vectors(head_size, "attn_q_norm", "attn_k_norm")
    if not has_window:
        del attention["attn_v"]
    norms = _vectors(shape.width, "attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")
    norms |= _vectors(
        shape.width, "ffn_gate_inp.scale", "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"
    )
    return attention | _feed_forward(shape) | _experts(shape) | norms


def _qwen_metadata(shape: Shape) -> Metadata:
    key_heads, value_heads = shape.linear_heads
    pairs = shape.head_size // 8
    return {
        "rope.dimension_count": 2 * pairs,
        "rope.dimension_sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0],
        "ssm.conv_kernel": _CONVOLUTION,
        "ssm.state_size": _LINEAR_HEAD_SIZE,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": value_heads * _LINEAR_HEAD_SIZE,
    }


def _qwen_layer(shape: Shape, layer: int) -> Tensors:
    """Every fourth layer has ordinary attention, and the others a recurrent state."""
    common = _feed_forward(shape) | _vectors(shape.width, "attn_norm", "post_attention_norm")
    if (layer + 1) % 4 == 0:
        gated: Tensors = {"attn_q": (2 * shape.heads * shape.head_size, shape.width)}
        norms = _vectors(shape.head_size, "attn_q_norm", "attn_k_norm")
        return common | _attention(shape, shape.head_size, shape.kv_heads) | gated | norms
    key_heads, value_heads = shape.linear_heads
    values, mixed = value_heads * _LINEAR_HEAD_SIZE, (2 * key_heads + value_heads) * _LINEAR_HEAD_SIZE
    return common | {
        "attn_qkv": (mixed, shape.width),
        "attn_gate": (values, shape.width),
        "ssm_conv1d": (mixed, _CONVOLUTION),
        "ssm_alpha": (value_heads, shape.width),
        "ssm_beta": (value_heads, shape.width),
        "ssm_out": (shape.width, values),
        "ssm_norm": (_LINEAR_HEAD_SIZE,),
        **_vectors(value_heads, "ssm_dt.bias", "ssm_a"),
    }


_ARCHITECTURES: dict[str, tuple[Callable[[Shape], Metadata], Callable[[Shape, int], Tensors]]] = {
    "llama": (lambda shape: {}, _llama_layer),
    "gpt-oss": (lambda shape: {}, _gpt_oss_layer),
    "gemma4": (_gemma_metadata, _gemma_layer),
    "qwen35": (_qwen_metadata, _qwen_layer),
}
_QWEN_9B = Shape(
    architecture="qwen35",
    layers=32,
    width=4096,
    feed_forward=12288,
    heads=16,
    kv_heads=4,
    head_size=256,
    vocab_size=248320,
    context_length=262144,
    linear_heads=(16, 32),
)
SHAPES = {
    "llama-8b": Shape(
        architecture="llama",
        layers=32,
        width=4096,
        feed_forward=14336,
        heads=32,
        kv_heads=8,
        head_size=128,
        vocab_size=128256,
        context_length=131072,
    ),
    "gemma-4-26b": Shape(
        architecture="gemma4",
        layers=30,
        width=2816,
        feed_forward=2112,
        heads=16,
        kv_heads=8,
        head_size=256,
        vocab_size=262144,
        context_length=262144,
        experts=128,
        experts_used=8,
        expert_feed_forward=704,
        window=1024,
    ),
    "gpt-oss-20b": Shape(
        architecture="gpt-oss",
        layers=24,
        width=2880,
        feed_forward=2880,
        heads=64,
        kv_heads=8,
        head_size=64,
        vocab_size=201088,
        context_length=131072,
        experts=32,
        experts_used=4,
        expert_feed_forward=2880,
        window=128,
    ),
    "qwen3.5-9b": _QWEN_9B,
    "qwen3.5-27b": replace(
        _QWEN_9B, layers=64, width=5120, feed_forward=17408, heads=24, linear_heads=(16, 48)
    ),
}
