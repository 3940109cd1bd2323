"""A model's projector is found by itself, or by name."""

import numpy as np
import pytest
from gguf import GGUFReader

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
