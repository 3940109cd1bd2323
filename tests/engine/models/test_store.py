"""Pulling, listing and removing models."""

import pytest
from huggingface_hub import hf_hub_download

from callboard.engine.models import hub_cache, store
from callboard.engine.models.projectors import resolve_projector
from callboard.engine.models.resolve import resolve_model
from callboard.protocols.errors import ModelError
from tests.support.stand_in_hub import gguf
from tests.support.tiny_checkpoints import write_llama

pytestmark = pytest.mark.usefixtures("hub")


def names():
    return [entry.name for entry in store.stored()]


def test_a_pulled_model_has_its_projector_and_each_is_removed_alone(hub):
    shards = ["m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf"]
    hub.offer("m-Q4_K_M.gguf", *shards, "mmproj-m-F16.gguf")
    small, large = store.pull("org/repo").path, store.pull("org/repo:Q8_0").path
    hub.requests.clear()
    assert (resolve_projector("org/repo:Q8_0").name, hub.requests) == ("mmproj-m-F16.gguf", [])
    assert [(entry.name, entry.kind, entry.size) for entry in store.stored()] == [
        ("org/repo:mmproj-m-F16", "projector", len(gguf("mmproj-m-F16.gguf"))),
        ("org/repo:Q4_K_M", "downloaded", len(gguf("m-Q4_K_M.gguf"))),
        ("org/repo:Q8_0", "downloaded", 2 * len(gguf(shards[0]))),
    ]
    with pytest.raises(ModelError, match=r"nothing was removed.*org/repo:Q4_K_M, org/repo:Q8_0"):
        store.remove("org/repo")
    assert [entry.path for entry in store.remove("org/repo:q8_0")] == [large]
    assert names() == ["org/repo:mmproj-m-F16", "org/repo:Q4_K_M"]
    assert len(list((hub_cache.folder_of("org/repo") / "blobs").iterdir())) == 2
    assert small.read_bytes() == gguf("m-Q4_K_M.gguf")
    assert resolve_model("org/repo:Q8_0").read_bytes() == gguf(shards[0])


def test_contents_that_two_names_share_stay_for_the_other(hub):
    hub.files = dict.fromkeys(("m-Q4_0.gguf", "m-Q8_0.gguf"), gguf("same"))
    kept, _ = store.pull("org/repo:Q4_0").path, store.pull("org/repo:Q8_0")
    store.remove("org/repo:Q8_0")
    assert kept.read_bytes() == gguf("same")


def test_conversions_and_their_sources_are_apart(hub, tmp_path):
    hub.offer_checkpoint(tmp_path / "repo")
    store.pull("org/repo"), store.pull("org/repo:f16")
    assert names() == ["org/repo", "org/repo:F16", "org/repo:safetensors"]
    store.remove("org/repo:safetensors")
    store.remove("org/repo")
    with pytest.raises(ModelError, match="nothing was removed"):
        store.remove("org/repo")
    assert names() == ["org/repo:F16"]


def test_a_model_is_removed_by_the_name_that_pulled_it(hub):
    hub.offer("m-Q4_0.gguf")
    store.pull("org/repo")
    store.remove("org/repo")
    assert names() == []


def test_removing_a_folders_conversion_leaves_the_folder(tmp_path):
    write_llama(tmp_path / "tiny")
    converted, before = store.pull(tmp_path / "tiny").path, sorted((tmp_path / "tiny").iterdir())
    assert [entry.path for entry in store.remove(str(tmp_path / "tiny"))] == [converted]
    assert (names(), sorted((tmp_path / "tiny").iterdir())) == ([], before)


@pytest.mark.parametrize(
    "name", ["", ".", "..", "org", "org/*", "org/rep", "org/repo/..", "org/repo:Q8_0", "org/repo:", "{own}"]
)
def test_nothing_else_is_removed(hub, tmp_path, name):
    hub.offer("m-Q4_0.gguf")
    (own := tmp_path / "own.gguf").write_bytes(gguf("own"))
    store.pull("org/repo")
    with pytest.raises(ModelError, match="nothing was removed"):
        store.remove(name.format(own=own))
    assert (names(), own.exists()) == (["org/repo:Q4_0"], True)


def test_other_programs_weights_are_not_listed(hub):
    hub.offer("model.safetensors", "m-Q4_0.gguf")
    hf_hub_download("org/repo", "model.safetensors")
    assert names() == []
    store.pull("org/repo")
    assert names() == ["org/repo:Q4_0"]
