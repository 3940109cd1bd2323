"""A model's projector is found by itself, or by name."""

import numpy as np
import pytest
from gguf import GGUFReader, GGUFWriter

from callboard.engine.models.projectors import resolve_projector
from callboard.engine.models.resolve import resolve_model
from callboard.protocols.errors import ModelError
from tests.support.stand_in_hub import gguf
from tests.support.tiny_checkpoints import edit_json, write_idefics, write_llama

pytestmark = pytest.mark.usefixtures("hub")


@pytest.mark.parametrize(
    ("projectors", "expected"),
    [
        ([], None),
        (["mmproj-F32.gguf", "mmproj-BF16.gguf", "mmproj-F16.gguf"], "mmproj-F16.gguf"),
        (["mmproj-model-f16.gguf"], "mmproj-model-f16.gguf"),
        (["mmproj-m-7b-F16.gguf", "m-2b.mmproj-Q8_0.gguf"], "m-2b.mmproj-Q8_0.gguf"),
        (["mmproj-a-F16.gguf", "mmproj-b-F16.gguf"], None),
    ],
)
def test_a_repositorys_or_a_folders_own(hub, tmp_path, projectors, expected):
    hub.offer("m-2b-Q4_K_M.gguf", *projectors)
    for name, content in hub.files.items():
        (tmp_path / name).write_bytes(content)
    for source in ("org/repo", tmp_path):
        found = resolve_projector(source)
        assert (found and found.read_bytes()) == (expected and gguf(expected))
    hub.requests.clear()
    resolve_projector("org/repo")
    assert hub.requests == []


def test_a_file_takes_only_a_projector_that_bears_its_name(tmp_path):
    for name in ("a-Q4_0.gguf", "b-Q4_0.gguf", "mmproj-a-F16.gguf"):
        (tmp_path / name).write_bytes(gguf(name))
    assert resolve_projector(tmp_path / "a-Q4_0.gguf") == tmp_path / "mmproj-a-F16.gguf"
    assert resolve_projector(tmp_path / "b-Q4_0.gguf") is None


def write_titled(path, title):
    writer = GGUFWriter(path, "llama")
    if title:
        writer.add_name(title)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


@pytest.mark.parametrize(
    ("model", "projector", "is_used"),
    [
        (("llama-3-Q4_0", None), ("mmproj-gemma-3-F16", None), False),
        (("llama-3-Q4_0", "Llama 3"), ("mmproj-gemma-3-F16", "Gemma 3"), False),
        (("llama-3-Q4_0", "Llama 3"), ("mmproj-F16", "Gemma 3"), False),
        (("model", "Llama 3"), ("mmproj-model-f16", "Gemma 3"), False),
        (("llama-3-Q4_0", "Model"), ("mmproj-gemma-3-F16", "Model"), False),
        (("gemma-3-Q4_0", "Gemma-3"), ("mmproj-F16", "Gemma 3"), True),
        (("gemma-3-Q4_0", "Gemma 3"), ("mmproj-F16", None), True),
        (("renamed", "Gemma 3"), ("mmproj-gemma-3-F16", "Gemma 3"), True),
        (("gemma-3-Q4_0", "Text half"), ("mmproj-gemma-3-F16", "Image half"), True),
    ],
)
def test_a_folder_takes_only_a_projector_that_is_its_models(tmp_path, caplog, model, projector, is_used):
    for name, title in (model, projector):
        write_titled(tmp_path / f"{name}.gguf", title)
    assert resolve_projector(tmp_path) == (tmp_path / f"{projector[0]}.gguf" if is_used else None)
    assert ("will take no images" in caplog.text) != is_used


@pytest.mark.parametrize("projector", ["mmproj-F16.gguf", "mmproj-b-F16.gguf"])
def test_one_of_several_models_in_a_folder_takes_no_projector_by_chance(tmp_path, projector):
    for name in ("a-Q4_0.gguf", "b-Q8_0.gguf", projector):
        (tmp_path / name).write_bytes(gguf(name))
    assert resolve_projector(f"{tmp_path}:Q4_0") is None


def test_a_repositorys_model_does_not_take_its_siblings_projector(hub):
    hub.offer("m-1b-Q4_0.gguf", "m-4b-Q8_0.gguf", "mmproj-m-4b-F16.gguf")
    assert resolve_projector("org/repo:Q4_0") is None
    assert resolve_projector("org/repo:Q8_0").name == "mmproj-m-4b-F16.gguf"


def test_smolvlm_converts_to_its_llama_and_a_projector(hub, tmp_path):
    source = write_idefics(tmp_path / "repo")
    write_llama(tmp_path / "text" / "repo")
    hub.offer_folder(tmp_path / "repo")
    assert resolve_model("org/repo").read_bytes() == resolve_model(tmp_path / "text" / "repo").read_bytes()
    projector = resolve_projector("org/repo")
    tensors = {tensor.name: tensor.data for tensor in GGUFReader(projector).tensors}
    assert len(tensors) == len(source)
    expected = source["model.vision_model.encoder.layers.0.mlp.fc1.weight"]
    np.testing.assert_allclose(tensors["v.blk.0.ffn_up.weight"], expected, atol=1e-3)
    for named in (projector, projector.parent, "org/repo", tmp_path / "repo"):
        assert resolve_projector("unused", named).read_bytes() == projector.read_bytes()
    with pytest.raises(ModelError, match="is not a projector"):
        resolve_projector("unused", resolve_model("org/repo"))
    with pytest.raises(ModelError, match="holds no projector"):
        resolve_projector("unused", tmp_path / "text" / "repo")
    edit_json(tmp_path / "repo" / "config.json", text_config={"model_type": "qwen2"})
    with pytest.raises(ModelError, match="its text model is a qwen2"):
        resolve_model(tmp_path / "repo")
