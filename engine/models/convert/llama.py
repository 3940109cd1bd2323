"""The Llama architecture, from transformers' terms to llama.cpp's."""

import math
from collections.abc import Iterator

import msgspec
import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter, RopeScalingType

from .checkpoint import Checkpoint, Positive, Size
from .tokenizer import add_decoder_tokenizer
from .weights import Floats, Weights
from .writing import Tensor, storage_for

LAYER_MODULES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
ROTATED = ("attn_q", "attn_k")


def interleave(rows: Floats, head_size: int) -> Floats:
    """transformers rotates a head's row i with row i + half; llama.cpp rotates neighbouring rows."""
    order = np.arange(len(rows)).reshape(-1, 2, head_size // 2).transpose(0, 2, 1)
    return rows[order.ravel()]


class _Rope(msgspec.Struct):
    rope_type: str | None = None
    type: str | None = None
    rope_theta: Positive | None = None
    factor: Positive = 1.0
    original_max_position_embeddings: Size | None = None
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_fast: float | None = None
    beta_slow: float | None = None
    attention_factor: float | None = None
    mscale_all_dim: float | None = None

    @property
    def kind(self) -> str:
        tuned = self.attention_factor or self.mscale_all_dim
        tuned = tuned or self.beta_fast not in (None, 32) or self.beta_slow not in (None, 1)
        kind = self.rope_type or self.type or "default"
        return "yarn with tuned parameters" if kind == "yarn" and tuned else kind


class LlamaConfig(msgspec.Struct):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    rms_norm_eps: Positive = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    rope_theta: Positive = 10000.0
    rope_scaling: _Rope | None = None
    rope_parameters: _Rope | None = None  # the name since transformers 5
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None


class _Generation(msgspec.Struct):
    eos_token_id: int | list[int] | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None


class Llama:
    architecture = "llama"
    classes = ("LlamaForCausalLM", "LLaMAForCausalLM")
    storage = GGMLQuantizationType.Q8_0

    def __init__(self, checkpoint: Checkpoint, config: LlamaConfig | None = None) -> None:
        self._checkpoint = checkpoint
        self._config = config = config or checkpoint.read("config.json", LlamaConfig)
        self._rope = config.rope_scaling or config.rope_parameters or _Rope()
        self._theta = self._rope.rope_theta or config.rope_theta
        self._trained_length = self._rope.original_max_position_embeddings or config.max_position_embeddings
        self._kv_heads = config.num_key_value_heads or config.num_attention_heads
        self._head_size = config.head_dim or config.hidden_size // config.num_attention_heads
        if config.hidden_act not in ("silu", "swish"):
            checkpoint.unsupported(f"its activation is {config.hidden_act}")
        if config.num_attention_heads % self._kv_heads or self._head_size % 2 or not self._head_size:
            checkpoint.fail("the numbers and the size of the attention heads in config.json do not fit")

    def describe(self, writer: GGUFWriter) -> None:
        config = self._config
        writer.add_vocab_size(config.vocab_size)
        writer.add_context_length(config.max_position_embeddings)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(self._kv_heads)
        writer.add_key_length(self._head_size)
        writer.add_value_length(self._head_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        self._describe_rope(writer)
        generation = self._checkpoint.read_optional("generation_config.json", _Generation)
        _add_sampling_defaults(writer, generation)
        endings = _as_list(generation.eos_token_id) or _as_list(config.eos_token_id)
        add_decoder_tokenizer(writer, self._checkpoint, config.vocab_size, config.bos_token_id, endings)

    def _describe_rope(self, writer: GGUFWriter) -> None:
        rope = self._rope
        writer.add_rope_dimension_count(self._head_size)
        writer.add_rope_freq_base(self._theta)
        if rope.kind in ("linear", "yarn"):
            writer.add_rope_scaling_type(RopeScalingType(rope.kind))
            writer.add_rope_scaling_factor(rope.factor)
            writer.add_rope_scaling_orig_ctx_len(self._trained_length)
        # Dynamic scaling starts only beyond the context length, and llama3's is a tensor.
        elif rope.kind not in ("default", "dynamic", "llama3"):
            self._checkpoint.unsupported(f"its rope scaling is {rope.kind}")

    def tensors(self, weights: Weights) -> Iterator[Tensor]:
        config = self._config
        table = (config.vocab_size, config.hidden_size)
        yield from self._module(weights, "embed_tokens", "token_embd", table)
        for layer in range(config.num_hidden_layers):
            for source, target, shape in self._layer_modules():
                yield from self._module(weights, f"layers.{layer}.{source}", f"blk.{layer}.{target}", shape)
        yield from self._module(weights, "norm", "output_norm", (config.hidden_size,))
        if not config.tie_word_embeddings:
            yield from self._module(weights, "lm_head", "output", table)
        if self._rope.kind == "llama3":
            yield Tensor("rope_freqs.weight", (self._head_size // 2,), [self._llama3_divisors()])

    def _layer_modules(self) -> list[tuple[str, str, tuple[int, ...]]]:
        width, inner = self._config.hidden_size, self._config.intermediate_size
        queries, keys = self._config.num_attention_heads * self._head_size, self._kv_heads * self._head_size
        shapes: dict[str, tuple[int, ...]] = {
            "attn_norm": (width,),
            "attn_q": (queries, width),
            "attn_k": (keys, width),
            "attn_v": (keys, width),
            "attn_output": (width, queries),
            "ffn_norm": (width,),
            "ffn_gate": (inner, width),
            "ffn_up": (inner, width),
            "ffn_down": (width, inner),
        }
        return [(source, target, shapes[target]) for source, target in LAYER_MODULES.items()]

    def _module(self, weights: Weights, source: str, target: str, shape: tuple[int, ...]) -> Iterator[Tensor]:
        parts = {"weight": shape, "bias": shape[:1]} if f"{source}.bias" in weights else {"weight": shape}
        for part, size in parts.items():
            chunks = weights.get(f"{source}.{part}", size).chunks(size[0], self._head_size)
            if target.endswith(ROTATED):
                chunks = (interleave(rows, self._head_size) for rows in chunks)
            yield Tensor(f"{target}.{part}", size, chunks, storage_for(size, self.storage))

    def _llama3_divisors(self) -> Floats:
        """Slow frequencies are divided by the factor, fast ones are kept, and those between are blended."""
        rope = self._rope
        frequencies = self._theta ** -(np.arange(0, self._head_size, 2) / self._head_size)
        rotations = self._trained_length * frequencies / math.tau
        kept = np.interp(rotations, [rope.low_freq_factor, rope.high_freq_factor], [0, 1])
        return np.asarray(1 / (kept + (1 - kept) / rope.factor), dtype=np.float32)


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else ids or []


def _add_sampling_defaults(writer: GGUFWriter, generation: _Generation) -> None:
    if generation.top_k is not None and 0 <= generation.top_k < 2**31:
        writer.add_sampling_top_k(generation.top_k)
    for add, value, highest in (
        (writer.add_sampling_temp, generation.temperature, 100),
        (writer.add_sampling_top_p, generation.top_p, 1),
        (writer.add_sampling_min_p, generation.min_p, 1),
        (writer.add_sampling_penalty_repeat, generation.repetition_penalty, 100),
    ):
        if value is not None and 0 <= value <= highest:
            add(value)
