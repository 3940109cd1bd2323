"""Tiny models with random weights, in the files that transformers would save."""

import json

import numpy as np

from tests.support.tiny_models import byte_level_alphabet

WIDTH, HEAD_SIZE, VOCABULARY = 64, 16, 272


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=2), encoding="utf-8")


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_bytes()) | changes)


def write_safetensors(path, tensors, dtype="F32"):
    """Written by hand because the safetensors package cannot take bfloat16 from NumPy."""
    header, data = {}, b""
    for name, values in tensors.items():
        stored = (values.view("<u4") >> 16).astype("<u2") if dtype == "BF16" else values
        raw = stored.astype("<f2").tobytes() if dtype == "F16" else stored.tobytes()
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": [len(data), len(data + raw)]}
        data += raw
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def _random(shapes):
    random = np.random.default_rng(0)
    return {
        name: random.normal(len(shape) == 1 and "norm.weight" in name.lower(), 0.15, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


def byte_level_tokenizer():
    tokens = [*byte_level_alphabet(), "he", "Ġt", "Ġthe"]
    added = [("<s>", True), ("<|im_end|>", True), ("<think>", False), ("<stop>", True)]
    return {
        "added_tokens": [
            {"id": len(tokens) + index, "content": text, "special": special}
            for index, (text, special) in enumerate(added)
        ],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
        "model": {
            "type": "BPE",
            "vocab": {text: index for index, text in enumerate(tokens)},
            "merges": [["h", "e"], ["Ġ", "t"], ["Ġt", "he"]],
        },
    }


def sentencepiece_tokenizer():
    tokens = ["<unk>", "<s>", "<|im_end|>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += ["▁", "t", "h", "e", "th", "he"]
    return {
        "added_tokens": [{"id": i, "content": tokens[i], "special": True} for i in range(3)],
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}]},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
        },
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "vocab": {text: index for index, text in enumerate(tokens)},
            "merges": ["h e", "t h"],
        },
    }


def write_llama(folder, *, dtype="F32", shards=1, tokenizer=None, **config):
    """Returns the weights."""
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-05,
        "rope_theta": 10000.0,
    } | config
    write_json(folder / "config.json", config)
    write_json(folder / "tokenizer.json", tokenizer or byte_level_tokenizer())
    settings = {
        "bos_token": "<s>",
        "eos_token": {"content": "<|im_end|>"},
        "chat_template": "é{{ messages }}",
    }
    write_json(folder / "tokenizer_config.json", settings)
    tensors = _random(llama_shapes(config))
    files = {name: f"model-{index % shards}.safetensors" for index, name in enumerate(tensors)}
    if shards == 1:
        files = dict.fromkeys(tensors, "model.safetensors")
    else:
        write_json(folder / "model.safetensors.index.json", {"weight_map": files})
    for file in set(files.values()):
        write_safetensors(folder / file, {k: v for k, v in tensors.items() if files[k] == file}, dtype)
    return tensors


def llama_shapes(config):
    inner, head = config["intermediate_size"], config.get("head_dim", HEAD_SIZE)
    shapes = {"model.embed_tokens.weight": (VOCABULARY, WIDTH), "model.norm.weight": (WIDTH,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (VOCABULARY, WIDTH)
    for layer in range(2):
        for name, shape in {
            "input_layernorm": (WIDTH,),
            "post_attention_layernorm": (WIDTH,),
            "self_attn.q_proj": (4 * head, WIDTH),
            "self_attn.k_proj": (2 * head, WIDTH),
            "self_attn.v_proj": (2 * head, WIDTH),
            "self_attn.o_proj": (WIDTH, 4 * head),
            "mlp.gate_proj": (inner, WIDTH),
            "mlp.up_proj": (inner, WIDTH),
            "mlp.down_proj": (WIDTH, inner),
        }.items():
            shapes[f"model.layers.{layer}.{name}.weight"] = shape
            if config.get("attention_bias") and "self_attn" in name:
                shapes[f"model.layers.{layer}.{name}.bias"] = shape[:1]
    return shapes


def write_bert(folder, *, lowercase=True, **config):
    """Returns the weights, which include a reranker's head."""
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "cat", "##s"]
    sizes = {"hidden_size": WIDTH, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 4}
    write_json(folder / "config.json", {"architectures": ["BertModel"], "vocab_size": 6} | sizes | config)
    model = {"type": "WordPiece", "vocab": {text: index for index, text in enumerate(tokens)}}
    normalizer = {"type": "BertNormalizer", "lowercase": lowercase}
    write_json(folder / "tokenizer.json", {"model": model, "normalizer": normalizer})
    tables = {"word": 6, "position": 512, "token_type": 2}
    shapes = {f"bert.embeddings.{name}_embeddings.weight": (rows, WIDTH) for name, rows in tables.items()}
    layer = "bert.encoder.layer.0"
    modules = {f"{layer}.attention.self.{name}": (WIDTH, WIDTH) for name in ("query", "key", "value")} | {
        "bert.embeddings.LayerNorm": (WIDTH,),
        f"{layer}.attention.output.dense": (WIDTH, WIDTH),
        f"{layer}.attention.output.LayerNorm": (WIDTH,),
        f"{layer}.intermediate.dense": (96, WIDTH),
        f"{layer}.output.dense": (WIDTH, 96),
        f"{layer}.output.LayerNorm": (WIDTH,),
        "bert.pooler.dense": (WIDTH, WIDTH),
        "classifier": (1, WIDTH),
    }
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    tensors = _random(shapes)
    write_safetensors(folder / "model.safetensors", tensors)
    return tensors


def write_idefics(folder):
    """`write_llama`'s model with an image encoder. Returns the encoder's weights."""
    text = {
        name.replace("model.", "model.text_model."): values for name, values in write_llama(folder).items()
    }
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = {
        "architectures": ["Idefics3ForConditionalGeneration"],
        "text_config": json.loads((folder / "config.json").read_bytes()),
        "vision_config": sizes | {"image_size": 16, "patch_size": 4},
    }
    write_json(folder / "config.json", config)
    write_json(folder / "preprocessor_config.json", {"size": {"longest_edge": 32}})
    layer = "encoder.layers.0"
    modules = {f"{layer}.self_attn.{name}_proj": (32, 32) for name in ("q", "k", "v", "out")} | {
        "embeddings.patch_embedding": (32, 3, 4, 4),
        f"{layer}.layer_norm1": (32,),
        f"{layer}.layer_norm2": (32,),
        f"{layer}.mlp.fc1": (48, 32),
        f"{layer}.mlp.fc2": (32, 48),
        "post_layernorm": (32,),
    }
    shapes = {
        "model.connector.modality_projection.proj.weight": (WIDTH, 128),
        "model.vision_model.embeddings.position_embedding.weight": (16, 32),
    }
    for name, shape in modules.items():
        shapes |= {f"model.vision_model.{name}.weight": shape, f"model.vision_model.{name}.bias": shape[:1]}
    vision = _random(shapes)
    write_safetensors(folder / "model.safetensors", text | vision)
    return vision
