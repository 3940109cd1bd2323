"""PEFT adapters convert to what merging them gives, and no file that would end the process gets through."""

import numpy as np
import pytest
from gguf import GGUFReader, GGUFWriter

from callboard.engine.models.adapters import resolve_adapter
from callboard.engine.models.resolve import resolve_model
from callboard.protocols.errors import ModelError
from tests.support.tiny_adapters import write_adapted, write_adapter, write_base
from tests.support.tiny_checkpoints import edit_json, write_bert, write_json, write_safetensors

pytestmark = pytest.mark.usefixtures("cache")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_base(tmp_path_factory.mktemp("base"))


def tensors(path):
    return {tensor.name: tensor.data for tensor in GGUFReader(path).tensors}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "use_rslora": True,
            "rank_pattern": {"k_proj": 2},
            "alpha_pattern": {"layers.1.self_attn.q_proj": 32},
        },
        {"modules": ("embed_tokens", "lm_head")},
    ],
)
def test_a_converted_adapter_adds_what_merging_does(tmp_path, options):
    base, adapter, merged = write_adapted(tmp_path, **options)
    pairs, weights = tensors(resolve_adapter(adapter, base)), tensors(base)
    for name, expected in tensors(merged).items():
        a, b = pairs.pop(f"{name}.lora_a", None), pairs.pop(f"{name}.lora_b", None)
        change = 0 if a is None else a @ b.T if name == "token_embd.weight" else b @ a
        np.testing.assert_allclose(weights[name] + change, expected, atol=1e-6, err_msg=name)
    assert pairs == {}


def test_an_embedders_adapter_is_renamed_and_not_permuted(tmp_path):
    write_bert(tmp_path / "bert")
    write_json(tmp_path / "lora" / "adapter_config.json", {"lora_alpha": 4})
    a, b = np.ones((2, 64), np.float32), np.arange(128, dtype=np.float32).reshape(64, 2)
    module = "base_model.model.encoder.layer.0.attention.self.query"
    pair = {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    write_safetensors(tmp_path / "lora" / "adapter_model.safetensors", pair)
    converted = tensors(resolve_adapter(tmp_path / "lora", resolve_model(tmp_path / "bert")))
    np.testing.assert_array_equal(converted["blk.0.attn_q.weight.lora_b"], 2 * b)


def test_a_repository_is_converted_once_and_is_no_model(hub, base, tmp_path):
    write_adapter(tmp_path / "repo")
    hub.offer_folder(tmp_path / "repo")
    with pytest.raises(ModelError, match="org/repo is an adapter"):
        resolve_model("org/repo")
    path = resolve_adapter("org/repo", base)
    assert path.read_bytes() == resolve_adapter(tmp_path / "repo", base).read_bytes()
    hub.requests.clear()
    assert (resolve_adapter("org/repo", base), hub.requests) == (path, [])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa_niter_4"}, "changes the base model"),
        ({"alora_invocation_tokens": [1]}, "activated LoRA"),
        ({"alpha_pattern": {"(": 1}}, "not a regular expression"),
        ({"lora_alpha": float("nan")}, "alpha is nan"),
    ],
)
def test_an_adapter_that_would_act_differently_is_refused(base, tmp_path, changes, message):
    write_adapter(tmp_path)
    edit_json(tmp_path / "adapter_config.json", **changes)
    with pytest.raises(ModelError, match=message):
        resolve_adapter(tmp_path, base)


def test_an_adapter_for_another_model_is_refused(tmp_path):
    write_adapter(tmp_path / "lora", modules=("embed_tokens", "up_proj"))
    with pytest.raises(ModelError, match=r"up_proj has the shapes.*another model"):
        resolve_adapter(tmp_path / "lora", write_base(tmp_path / "narrow", intermediate_size=32))
    with pytest.raises(ModelError, match="also uses for its output"):
        resolve_adapter(tmp_path / "lora", write_base(tmp_path / "tied", tie_word_embeddings=True))


def write_gguf_adapter(path, architecture="llama", alpha=8.0, kind="adapter", **changes):
    writer = GGUFWriter(path, architecture)
    writer.add_type(kind)
    writer.add_string("adapter.type", "lora")
    (writer.add_float32 if isinstance(alpha, float) else writer.add_uint32)("adapter.lora.alpha", alpha)
    for name, values in ({"lora_a": np.ones((4, 64)), "lora_b": np.ones((32, 4))} | changes).items():
        if values is not None:
            writer.add_tensor(f"blk.0.attn_k.weight.{name}", values.astype(np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_a_gguf_adapter_is_found_as_a_model_is(hub, base, tmp_path):
    path = write_gguf_adapter(tmp_path / "a.gguf")
    assert resolve_adapter(path, base) == resolve_adapter(tmp_path, base) == path
    hub.files = {"a.gguf": path.read_bytes()}
    assert resolve_adapter("org/repo", base).read_bytes() == path.read_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alpha": 8}, "not a finite float32"),
        ({"alpha": float("inf")}, "not a finite float32"),
        ({"architecture": "qwen3"}, "architecture qwen3"),
        ({"kind": "model"}, "not a LoRA adapter"),
        ({"lora_a": np.ones((2, 4, 64))}, "do not fit"),
        ({"lora_b": np.ones((32, 5))}, "do not fit"),
        ({"lora_b": None}, "half of the pair"),
        ({"lora_a": None, "lora_b": None}, "no LoRA weights"),
        ({"lora_b": np.full((32, 4), np.nan)}, "not all finite"),
        ({"magnitude": np.ones(32)}, "no part of a LoRA pair"),
    ],
)
def test_a_bad_gguf_adapter_says_why(base, tmp_path, options, message):
    with pytest.raises(ModelError, match=message):
        resolve_adapter(write_gguf_adapter(tmp_path / "a.gguf", **options), base)


def test_a_file_cut_anywhere_is_refused(base, tmp_path):
    whole = write_gguf_adapter(tmp_path / "a.gguf").read_bytes()
    for length in range(0, len(whole), 23):
        (tmp_path / "a.gguf").write_bytes(whole[:length])
        with pytest.raises(ModelError):
            resolve_adapter(tmp_path / "a.gguf", base)
