"""Tiny float32 models with random weights, one for each kind of memory that llama.cpp has.

They write nonsense, but the nonsense depends on the whole context, so a damaged state shows in the logprobs.
Greedy decoding gives printable ASCII and never ends by itself; `logit_bias` reaches the other tokens.
"""

from pathlib import Path

import numpy as np
from gguf import GGUFWriter, LlamaFileType, PoolingType, TokenType

ARCHITECTURES = ("llama", "lfm2", "mamba", "olmo3")
LAYERS, WIDTH, CONTEXT_LENGTH, SLIDING_WINDOW = 4, 128, 4096, 16
HEADS, KV_HEADS, HEAD_SIZE, FEED_FORWARD = 4, 2, 32, 256

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
FIM_TOKENS = {
    "pre": "<|fim_prefix|>",
    "suf": "<|fim_suffix|>",
    "mid": "<|fim_middle|>",
    "rep": "<|repo_name|>",
    "sep": "<|file_sep|>",
}


def write_tiny_model(
    path,
    architecture,
    *,
    fim=False,
    chat_template=CHATML,
    seed=0,
    spm=False,
    pooling=None,
    splitter="smollm",
    extra_controls=(),
) -> Path:
    """Write a model to `path`. In both vocabularies, token n is the byte n, for n below 256."""
    assert architecture in (*ARCHITECTURES, "qwen3vl"), architecture
    # To llama.cpp, OLMo 3 is OLMo 2 with a sliding window.
    writer = GGUFWriter(path, "olmo2" if architecture == "olmo3" else architecture)
    writer.add_name(f"tiny-{architecture}")
    _add_dimensions(writer, architecture)
    if pooling:
        writer.add_pooling_type(PoolingType[pooling.upper()])
    printable = _add_vocabulary(writer, fim, spm, splitter, extra_controls)
    if chat_template:
        writer.add_chat_template(chat_template)
    for name, tensor in _Weights(seed).model(architecture, printable).items():
        writer.add_tensor(name, tensor.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


def _add_dimensions(writer, architecture):
    writer.add_file_type(LlamaFileType.ALL_F32)
    writer.add_context_length(CONTEXT_LENGTH)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(LAYERS)
    writer.add_layer_norm_rms_eps(1e-5)
    if architecture == "mamba":
        writer.add_feed_forward_length(0)
        writer.add_head_count(0)
        writer.add_ssm_conv_kernel(4)
        writer.add_ssm_inner_size(2 * WIDTH)
        writer.add_ssm_state_size(16)
        writer.add_ssm_time_step_rank(8)
        return
    writer.add_feed_forward_length(FEED_FORWARD)
    writer.add_head_count(HEADS)
    writer.add_rope_freq_base(10000.0)
    if architecture == "lfm2":
        writer.add_head_count_kv([KV_HEADS * (layer % 2) for layer in range(LAYERS)])  # 0 means recurrent
        writer.add_shortconv_l_cache(3)
    else:
        writer.add_head_count_kv(KV_HEADS)
    if architecture == "qwen3vl":
        writer.add_rope_dimension_sections([6, 5, 5, 0])
    if architecture == "olmo3":
        writer.add_sliding_window(SLIDING_WINDOW)  # every fourth layer still sees everything


def byte_level_alphabet():
    """The character that a byte-level vocabulary writes for each byte."""
    stand_ins = map(chr, range(256, 512))
    return [chr(byte) if chr(byte).isprintable() and byte != 32 else next(stand_ins) for byte in range(256)]


def _add_vocabulary(writer, fim, spm, splitter, extra_controls):
    """Returns, for each token, whether it is printable ASCII."""
    space = "▁" if spm else byte_level_alphabet()[32]
    merges = [(space, "t"), ("h", "e"), (space + "t", "he"), ("i", "n"), (space, "a")]
    words = [left + right for left, right in merges]
    if spm:
        words += [space, *map(chr, range(33, 127))]
    controls = ["<s>", "<|endoftext|>", "<|im_start|>", "<|im_end|>", *(FIM_TOKENS.values() if fim else [])]
    controls += extra_controls
    tokens = ([f"<0x{byte:02X}>" for byte in range(256)] if spm else byte_level_alphabet()) + words + controls
    kinds = [TokenType.BYTE if spm else TokenType.NORMAL] * 256
    writer.add_token_list(tokens)
    writer.add_token_types(kinds + [TokenType.NORMAL] * len(words) + [TokenType.CONTROL] * len(controls))
    writer.add_tokenizer_model("llama" if spm else "gpt2")
    if spm:
        writer.add_token_scores([-float(index) for index in range(len(tokens))])
        writer.add_unk_token_id(tokens.index("<|endoftext|>"))
    else:
        writer.add_tokenizer_pre(splitter)
        writer.add_token_merges([" ".join(merge) for merge in merges])
    writer.add_add_bos_token(spm)
    writer.add_add_space_prefix(spm)
    writer.add_bos_token_id(tokens.index("<s>"))
    writer.add_eos_token_id(tokens.index("<|im_end|>"))
    for role, text in FIM_TOKENS.items() if fim else []:
        writer.add_uint32(f"tokenizer.ggml.fim_{role}_token_id", tokens.index(text))
    printable_bytes = [not spm and 32 <= byte < 127 for byte in range(256)]
    return np.array(printable_bytes + [True] * len(words) + [False] * len(controls))


class _Weights:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def matrix(self, rows, columns, gain=1.0):
        """With a gain of 1, outputs are as large as inputs."""
        return self.random.normal(0, gain / np.sqrt(columns), (rows, columns))

    def model(self, architecture, printable):
        gains = np.where(printable, 3.0, 0.3)[:, None]
        embeddings = self.random.normal(0, 1, (len(printable), WIDTH))
        # Each token scores itself low, or attention to a run of one token would prolong the run for ever.
        output = self.matrix(len(printable), WIDTH) - 0.5 * embeddings / np.sqrt(WIDTH)
        tensors = {
            "token_embd.weight": embeddings,
            ("token_embd_norm.weight" if architecture == "lfm2" else "output_norm.weight"): np.ones(WIDTH),
            "output.weight": output * gains,
        }
        for layer in range(LAYERS):
            for name, tensor in getattr(self, architecture)(layer).items():
                bare = name in ("ssm_a", "ssm_d") or name.endswith(".bias")
                tensors[f"blk.{layer}.{name}" + ("" if bare else ".weight")] = tensor
        return tensors

    def attention(self):
        return {
            "attn_q": self.matrix(WIDTH, WIDTH, gain=1.5),
            "attn_k": self.matrix(KV_HEADS * HEAD_SIZE, WIDTH),
            "attn_v": self.matrix(KV_HEADS * HEAD_SIZE, WIDTH),
            "attn_output": self.matrix(WIDTH, WIDTH, gain=0.7),
        }

    def feed_forward(self):
        return {
            "ffn_gate": self.matrix(FEED_FORWARD, WIDTH),
            "ffn_up": self.matrix(FEED_FORWARD, WIDTH),
            "ffn_down": self.matrix(WIDTH, FEED_FORWARD),
        }

    def llama(self, layer):
        return self.attention() | self.feed_forward() | _norms(attn_norm=WIDTH, ffn_norm=WIDTH)

    def qwen3vl(self, layer):
        return self.llama(layer) | _norms(1.25, attn_q_norm=HEAD_SIZE, attn_k_norm=HEAD_SIZE)

    def olmo3(self, layer):
        norms = _norms(1.25, attn_q_norm=WIDTH, attn_k_norm=KV_HEADS * HEAD_SIZE)
        norms |= _norms(0.3, post_attention_norm=WIDTH) | _norms(0.6, post_ffw_norm=WIDTH)
        return self.attention() | self.feed_forward() | norms

    def lfm2(self, layer):
        if layer % 2:
            return self.qwen3vl(layer)
        convolution = {
            "shortconv.conv": self.matrix(WIDTH, 3),
            "shortconv.in_proj": self.matrix(3 * WIDTH, WIDTH),
            "shortconv.out_proj": self.matrix(WIDTH, WIDTH, gain=0.5),
        }
        return convolution | self.feed_forward() | _norms(attn_norm=WIDTH, ffn_norm=WIDTH)

    def mamba(self, layer):
        inner = 2 * WIDTH
        return _norms(attn_norm=WIDTH) | {
            "ssm_in": self.matrix(2 * inner, WIDTH),
            "ssm_conv1d": self.matrix(inner, 4),
            "ssm_conv1d.bias": np.full(inner, -0.5),  # centres the input, or the state fills with its mean
            "ssm_x": self.matrix(8 + 2 * 16, inner, gain=2),
            "ssm_dt": self.matrix(inner, 8, gain=0.5),
            "ssm_dt.bias": np.full(inner, -2.0),
            # Parts of the state fade within a few tokens, and parts last for thousands.
            "ssm_a": -np.tile(np.geomspace(0.002, 4, 16), (inner, 1)),
            "ssm_d": np.ones(inner),
            "ssm_out": self.matrix(WIDTH, inner, gain=0.4),
        }


def _norms(scale=1.0, **sizes):
    return {name: np.full(size, scale) for name, size in sizes.items()}
