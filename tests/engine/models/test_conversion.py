"""What the converter writes for each kind of checkpoint, and what it refuses."""

import struct

import numpy as np
import pytest
from gguf import GGUFReader, PoolingType, TokenType, dequantize

from callboard.engine.models.convert import weights
from callboard.engine.models.resolve import resolve_model
from callboard.engine.vocabulary import DOCUMENT_OFFSET_KEY
from callboard.protocols.errors import ModelError
from tests.support.tiny_checkpoints import (
    VOCABULARY,
    byte_level_tokenizer,
    edit_json,
    sentencepiece_tokenizer,
    write_bert,
    write_json,
    write_llama,
    write_safetensors,
)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CALLBOARD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "tiny"


def convert(folder):
    reader = GGUFReader(resolve_model(folder))
    metadata = {key.removeprefix("tokenizer.ggml."): field.contents() for key, field in reader.fields.items()}
    return metadata, {tensor.name: dequantize(tensor.data, tensor.tensor_type) for tensor in reader.tensors}


@pytest.mark.parametrize(("dtype", "shards"), [("F32", 1), ("F16", 1), ("BF16", 3)])
def test_weights_survive_and_rotary_rows_are_interleaved(folder, monkeypatch, dtype, shards):
    monkeypatch.setattr(weights, "_CHUNK_VALUES", 1500)  # several chunks a tensor, as in a real model
    source = write_llama(folder, dtype=dtype, shards=shards, attention_bias=True, intermediate_size=80)
    _, tensors = convert(folder)
    assert len(tensors) == len(source)
    order = [head * 16 + row + half for head in range(2) for row in range(8) for half in (0, 8)]
    for name, expected in {
        "output.weight": source["lm_head.weight"],
        "blk.1.ffn_down.weight": source["model.layers.1.mlp.down_proj.weight"],  # 80 is not whole blocks
        "blk.1.attn_v.weight": source["model.layers.1.self_attn.v_proj.weight"],
        "blk.1.attn_k.weight": source["model.layers.1.self_attn.k_proj.weight"][order],
        "blk.1.attn_k.bias": source["model.layers.1.self_attn.k_proj.bias"][order],
    }.items():
        np.testing.assert_allclose(tensors[name], expected, atol=0.008, err_msg=name)


def test_tied_embeddings_are_stored_once(folder):
    write_llama(folder, tie_word_embeddings=True)
    assert "output.weight" not in convert(folder)[1]


def test_llama3_scaling_slows_only_the_long_wavelengths(folder):
    rope = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 128}
    write_llama(folder, rope_scaling=rope)
    # Wavelengths are 6, 20, 63, 199... tokens. Those under 128/4 are kept, and those over 128 are divided.
    np.testing.assert_allclose(
        convert(folder)[1]["rope_freqs.weight"], [1, 1, 2.339, 8, 8, 8, 8, 8], atol=1e-3
    )


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("kind", ["linear", "yarn"])
def test_other_rope_scaling_becomes_metadata(folder, key, kind):
    write_llama(folder, **{key: {"type": kind, "factor": 4, "rope_theta": 500.0}})
    metadata, _ = convert(folder)
    rope = [metadata[f"llama.rope.{name}"] for name in ("scaling.type", "scaling.factor", "freq_base")]
    assert rope == [kind, 4, 500]


def test_byte_level_vocabulary(folder):
    write_llama(folder, eos_token_id=[262, 260])
    metadata, _ = convert(folder)
    assert (metadata["model"], metadata["pre"], metadata["add_bos_token"]) == ("gpt2", "gpt-2", False)
    assert metadata["merges"] == ["h e", "Ġ t", "Ġt he"]
    assert [metadata[f"{role}_token_id"] for role in ("bos", "eos", "eot")] == [259, 260, 262]
    kinds = [TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.CONTROL, TokenType.UNUSED]
    assert metadata["token_type"][260:264] == kinds


def test_a_repeated_token_is_written_once(folder):
    tokenizer = byte_level_tokenizer()
    tokenizer["added_tokens"].append({"id": 270, "content": "he"})
    write_llama(folder, tokenizer=tokenizer)
    assert len(set(convert(folder)[0]["tokens"])) == VOCABULARY


def test_sentencepiece_scores_follow_the_merges(folder):
    write_llama(folder, tokenizer=sentencepiece_tokenizer())
    metadata, _ = convert(folder)
    assert (metadata["model"], metadata["add_bos_token"], metadata["add_space_prefix"]) == (
        "llama",
        True,
        True,
    )
    scores = dict(zip(metadata["tokens"], metadata["scores"], strict=True))
    assert scores["he"] > scores["th"]
    assert metadata["token_type"][3:259] == [TokenType.BYTE] * 256


def test_a_sentencepiece_model_stands_in_for_tokenizer_json(folder):
    write_llama(folder)
    (folder / "tokenizer.json").unlink()
    tokens = list(sentencepiece_tokenizer()["model"]["vocab"])
    content = b""
    for index, text in enumerate(token.encode() for token in tokens):
        piece = bytes([0x0A, len(text)]) + text + b"\x15" + struct.pack("<f", -index)
        piece += b"\x18\x03" * (index < 3)
        content += bytes([0x0A, len(piece)]) + piece
    (folder / "tokenizer.model").write_bytes(content)
    metadata, _ = convert(folder)
    assert metadata["tokens"][: len(tokens)] == tokens
    assert (metadata["scores"][260], metadata["token_type"][1]) == (-260, TokenType.CONTROL)


def test_chat_templates(folder):
    write_llama(folder)
    assert convert(folder)[0]["tokenizer.chat_template"] == "é{{ messages }}"
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    edit_json(folder / "tokenizer_config.json", chat_template=named)
    assert convert(folder)[0]["tokenizer.chat_template.tool_use"] == "tools"
    (folder / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfone\r\ntwo")
    assert convert(folder)[0]["tokenizer.chat_template"] == "one\ntwo"


def test_only_the_models_own_sampling_defaults_are_written(folder):
    def sampling():
        return {key: value for key, value in convert(folder)[0].items() if "sampling" in key}

    write_llama(folder)
    assert sampling() == {}
    write_json(folder / "generation_config.json", {"temperature": 0.5, "top_k": 20})
    assert sampling() == {"general.sampling.temp": 0.5, "general.sampling.top_k": 20}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_on_windows_converts_the_same(folder, encoding):
    write_llama(folder)
    expected = resolve_model(folder).read_bytes()
    for file in folder.glob("*.json"):
        file.write_text(file.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    assert resolve_model(folder).read_bytes() == expected


def write_modules(folder, pooling, *extra):
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": "1"} for kind in ("Pooling", *extra)]
    write_json(folder / "modules.json", modules)
    write_json(folder / "1" / "config.json", pooling)


def test_an_embedder_keeps_its_pooling_length_and_case(folder):
    write_bert(folder, lowercase=False)
    assert convert(folder)[0]["bert.pooling_type"] == PoolingType.MEAN
    write_modules(folder, {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False})
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 128})
    metadata, tensors = convert(folder)
    assert (metadata["bert.pooling_type"], metadata["normalizer.lowercase"]) == (PoolingType.CLS, False)
    assert metadata["bert.context_length"] == len(tensors["position_embd.weight"]) == 128
    assert metadata["tokens"][2:] == ["[CLS]", "[SEP]", "▁cat", "s"]
    assert "cls.weight" not in tensors


def test_a_reranker_keeps_its_head_and_its_second_token_type(folder):
    source = write_bert(folder, architectures=["BertForSequenceClassification"], id2label={"0": "score"})
    metadata, tensors = convert(folder)
    assert metadata["bert.pooling_type"] == PoolingType.RANK
    np.testing.assert_allclose(tensors["cls.weight"], source["bert.pooler.dense.weight"], atol=1e-3)
    np.testing.assert_allclose(tensors["cls.output.weight"], source["classifier.weight"], atol=1e-3)
    as_run = tensors["token_embd.weight"][metadata[DOCUMENT_OFFSET_KEY] :] + tensors["token_types.weight"][0]
    words, types = (source[f"bert.embeddings.{name}_embeddings.weight"] for name in ("word", "token_type"))
    np.testing.assert_allclose(as_run, words + types[1], atol=1e-3)


def test_xlm_roberta_counts_positions_from_its_padding_and_has_its_own_head(folder):
    kind = {"architectures": ["XLMRobertaForSequenceClassification"], "model_type": "xlm-roberta"}
    source = write_bert(folder, **kind, pad_token_id=1, id2label={"0": "score"})
    renamed = {
        name.replace("classifier", "classifier.out_proj")
        .replace("bert.pooler", "classifier")
        .replace("bert.", "roberta."): values
        for name, values in source.items()
    }
    write_safetensors(folder / "model.safetensors", renamed)
    metadata, tensors = convert(folder)
    assert metadata["bert.context_length"] == 510
    for name, expected in {
        "position_embd.weight": renamed["roberta.embeddings.position_embeddings.weight"][2:],
        "cls.weight": renamed["classifier.dense.weight"],
        "cls.output.weight": renamed["classifier.out_proj.weight"],
    }.items():
        np.testing.assert_allclose(tensors[name], expected, atol=1e-3, err_msg=name)


def test_berts_that_would_give_other_numbers_are_refused(folder):
    write_bert(folder)
    write_modules(folder, {"pooling_mode": "max"})
    with pytest.raises(ModelError, match="its pooling is max"):
        resolve_model(folder)
    write_modules(folder, {"pooling_mode": "mean"}, "Dense")
    with pytest.raises(ModelError, match="a Dense layer"):
        resolve_model(folder)
    edit_json(folder / "config.json", architectures=["BertForSequenceClassification"])
    with pytest.raises(ModelError, match="2 labels"):
        resolve_model(folder)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"architectures": ["Qwen3ForCausalLM"]}, "Qwen3ForCausalLM.*Use a GGUF"),
        ("config.json", {"quantization_config": {"bits": 4}}, "already quantised.*Use a GGUF"),
        ("config.json", {"rope_scaling": {"type": "longrope"}}, "longrope.*Use a GGUF"),
        ("config.json", {"num_attention_heads": 0}, "config.json is not valid.*num_attention_heads"),
        ("config.json", {"num_key_value_heads": 3}, "attention heads"),
        ("config.json", {"num_hidden_layers": 10**9}, "layers.2.input_layernorm.weight is missing"),
        ("config.json", {"intermediate_size": 32}, r"gate_proj.weight has the shape \(96, 64\)"),
        ("config.json", {"vocab_size": 100}, "has token 100"),
        ("tokenizer_config.json", {"chat_template": "\ud800"}, "not valid Unicode"),
        ("tokenizer.json", {"pre_tokenizer": {"type": "Whitespace"}}, "tokenizer.*Use a GGUF"),
        ("model.safetensors.index.json", {"weight_map": {"x": "../x"}}, "outside its folder"),
        ("model.safetensors.index.json", {"weight_map": {"x": "gone"}}, "gone is missing"),
    ],
)
def test_a_checkpoint_that_cannot_be_converted_says_why(folder, file, changes, message):
    write_llama(folder, shards=2)
    edit_json(folder / file, **changes)
    with pytest.raises(ModelError, match=message):
        resolve_model(folder)


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_truncated_file_is_named(folder, file):
    write_llama(folder)
    (folder / file).write_bytes((folder / file).read_bytes()[:-10])
    with pytest.raises(ModelError, match=f"{file} is (not valid|damaged)"):
        resolve_model(folder)


def test_weights_that_are_not_numbers_are_refused(folder):
    tensors = write_llama(folder)
    tensors["lm_head.weight"][3, 3] = np.nan
    write_safetensors(folder / "model.safetensors", tensors)
    with pytest.raises(ModelError, match="not all finite"):
        resolve_model(folder)
