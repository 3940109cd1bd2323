"""A pull brings a model up to date, and does no harm if it cannot."""

import shutil
from unittest.mock import Mock

import pytest
from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

from callboard.engine.models import cache as model_cache
from callboard.engine.models import hub_cache, store
from callboard.engine.models.projectors import resolve_projector
from callboard.engine.models.resolve import resolve_model
from callboard.protocols.errors import ModelError
from tests.support.probes import exact_engine, letters
from tests.support.stand_in_hub import gguf
from tests.support.tiny_checkpoints import edit_json, write_llama

MODEL, PROJECTOR = "m-Q4_K_M.gguf", "mmproj-m-F16.gguf"


@pytest.fixture(params=["links", "no links"])
def any_disk(hub, request, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", request.param == "no links")


def loaded(hub, source="org/repo"):
    """The contents that an engine would start with, which it finds without the hub."""
    hub.requests.clear()
    model, projector = resolve_model(source), resolve_projector(source)
    assert hub.requests == []
    return model.read_bytes(), projector and projector.read_bytes()


def pull(hub, source="org/repo"):
    """Whether it updated, and what it downloaded."""
    hub.downloads.clear()
    return store.pull(source).is_updated, [name for name, _ in hub.downloads]


@pytest.mark.usefixtures("any_disk")
def test_a_gguf_and_its_projector_follow_the_hub(hub):
    hub.offer(MODEL)
    assert pull(hub) == (False, [MODEL])
    for changes, expected in [
        ({PROJECTOR: gguf("eyes")}, (gguf(MODEL), gguf("eyes"))),
        ({MODEL: gguf("new")}, (gguf("new"), gguf("eyes"))),
        ({PROJECTOR: gguf("new eyes")}, (gguf("new"), gguf("new eyes"))),
        ({MODEL: None, "m2-Q4_K_M.gguf": gguf("renamed"), PROJECTOR: None}, (gguf("renamed"), None)),
    ]:
        before = loaded(hub)
        hub.commit(changes)
        assert loaded(hub) == before
        assert pull(hub) == (True, [name for name, body in changes.items() if body])
        assert loaded(hub) == loaded(hub, "org/repo:q4_k_m") == expected


@pytest.mark.usefixtures("any_disk")
@pytest.mark.parametrize("kind", ["gguf", "safetensors"])
def test_nothing_is_done_if_the_model_is_the_same(hub, tmp_path, kind):
    hub.offer(MODEL, PROJECTOR) if kind == "gguf" else hub.offer_checkpoint(tmp_path / "repo")
    path = store.pull("org/repo").path
    before = store.stored(), path.stat().st_ino
    hub.requests.clear()
    assert (pull(hub), len(hub.requests)) == ((False, []), 1)
    hub.commit({"README.md": b"Read me"})
    assert pull(hub) == (False, [])
    assert (store.stored(), resolve_model("org/repo").stat().st_ino) == before


def test_only_the_changed_shard_is_downloaded(hub):
    first, second = (f"Q8_0/m-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2))
    hub.offer(first, second)
    pull(hub)
    hub.commit({second: gguf("new")})
    assert pull(hub) == (True, [second])
    shards = sorted(resolve_model("org/repo").parent.iterdir())
    assert [shard.read_bytes() for shard in shards] == [gguf(first), gguf("new")]


def test_every_name_of_the_file_follows_and_another_quantisation_keeps_its_projector(hub):
    hub.offer(MODEL, "m-Q8_0.gguf", PROJECTOR)
    for source in ("org/repo", f"org/repo:{MODEL}", "org/repo:Q8_0"):
        pull(hub, source)
    hub.commit({name: gguf(f"new {name}") for name in hub.files})
    pull(hub, "org/repo:Q4_K_M")
    assert loaded(hub) == loaded(hub, f"org/repo:{MODEL}") == (hub.files[MODEL], hub.files[PROJECTOR])
    assert loaded(hub, "org/repo:Q8_0") == (gguf("m-Q8_0.gguf"), gguf(PROJECTOR))


def test_a_projector_that_was_named_by_its_repository_follows(hub, monkeypatch):
    header = Mock(values={"general.architecture": "clip"})
    monkeypatch.setattr("callboard.engine.models.projectors.read_header", lambda path: header)
    hub.offer(MODEL, PROJECTOR, "mmproj-m-Q8_0.gguf")
    resolve_projector("unused", "org/repo:Q8_0")
    hub.commit({"mmproj-m-Q8_0.gguf": gguf("new")})
    pull(hub)
    assert resolve_projector("unused", "org/repo:Q8_0").read_bytes() == gguf("new")


def test_another_programs_old_copy_is_not_taken_for_the_latest(hub):
    hub.offer(MODEL)
    hf_hub_download("org/repo", MODEL)
    hub.commit({MODEL: gguf("new")})
    path = store.pull("org/repo").path
    assert (path.read_bytes(), str(path)) == (gguf("new"), try_to_load_from_cache("org/repo", MODEL))


@pytest.mark.parametrize(
    ("faults", "projector"), [(["damage"], gguf("eyes")), ([None, 404], gguf("eyes")), ([], b"<html>")]
)
def test_a_failed_update_leaves_the_old_pair(hub, faults, projector):
    hub.offer(MODEL, PROJECTOR)
    pull(hub)
    hub.commit({MODEL: gguf("new"), PROJECTOR: projector})
    hub.faults = list(faults)
    with pytest.raises(ModelError):
        pull(hub)
    assert loaded(hub) == (gguf(MODEL), gguf(PROJECTOR))


@pytest.mark.parametrize("kind", ["gguf", "safetensors"])
def test_without_the_hub_the_old_model_stays(hub, tmp_path, monkeypatch, kind):
    hub.offer(MODEL, PROJECTOR) if kind == "gguf" else hub.offer_checkpoint(tmp_path / "repo")
    path = store.pull("org/repo").path
    if kind == "safetensors":
        store.remove("org/repo:safetensors")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert store.pull("org/repo") == store.Pulled(path, is_unchecked=True)


@pytest.mark.usefixtures("any_disk")
@pytest.mark.parametrize("quant", ["", ":Q8_0", ":F16"])
def test_a_conversion_is_made_again_when_a_file_changes_or_appears(hub, tmp_path, quant):
    hub.offer_checkpoint(folder := tmp_path / "repo")
    pull(hub), pull(hub, source := f"org/repo{quant}")
    edit_json(folder / "config.json", rope_theta=5)
    for name, body in [("config.json", None), ("chat_template.jinja", b"{{ messages[0].content }}")]:
        before = loaded(hub, source)
        (folder / name).write_bytes(body := body or (folder / name).read_bytes())
        hub.commit({name: body})
        assert pull(hub, source)[0]
        assert before != loaded(hub, source) == loaded(hub, f"{folder}{quant}")
        assert pull(hub, source) == (False, [])


def test_a_conversion_that_fails_leaves_the_old_one(hub, tmp_path):
    hub.offer_checkpoint(tmp_path / "repo")
    pull(hub)
    before = loaded(hub)
    hub.commit({"model.safetensors": hub.files["model.safetensors"][:-100]})
    with pytest.raises(ModelError):
        pull(hub)
    assert loaded(hub) == before


def test_a_repository_that_changes_its_format_is_followed(hub, tmp_path):
    hub.offer_checkpoint(tmp_path / "repo")
    pull(hub)
    checkpoint, conversion = hub.files, loaded(hub)
    hub.commit(dict.fromkeys(checkpoint) | {MODEL: gguf(MODEL)})
    assert (pull(hub)[0], loaded(hub)) == (True, (gguf(MODEL), None))
    hub.commit(checkpoint | {MODEL: None})
    assert (pull(hub)[0], loaded(hub)) == (True, conversion)


@pytest.mark.parametrize("has_sources", [True, False])
def test_a_conversion_with_no_record_is_kept_only_if_its_commit_is_known(hub, tmp_path, has_sources):
    hub.offer_checkpoint(tmp_path / "repo")
    store.pull("org/repo").path.with_name("origin.json").unlink()
    if not has_sources:
        shutil.rmtree(hub_cache.folder_of("org/repo"))
    assert pull(hub)[0] != has_sources
    edit_json(tmp_path / "repo" / "config.json", rope_theta=5)
    hub.commit({"config.json": (tmp_path / "repo" / "config.json").read_bytes()})
    assert (pull(hub), loaded(hub)) == ((True, ["config.json"]), loaded(hub, tmp_path / "repo"))


def test_a_gguf_of_the_first_release_gains_its_projector_and_is_updated(hub, cache):
    (folder := cache / "downloads/org/repo/m-Q4_K_M").mkdir(parents=True)
    (folder / MODEL).write_bytes(gguf(MODEL))
    for key in ("default", "Q4_K_M"):
        (folder.parent / f"{key}.ref").write_text(folder.name)
    hub.offer(MODEL, PROJECTOR)
    assert (pull(hub)[1], loaded(hub)) == ([PROJECTOR], (gguf(MODEL), gguf(PROJECTOR)))
    hub.commit({MODEL: gguf("new")})
    assert pull(hub, "org/repo:Q4_K_M") == (True, [MODEL])
    assert loaded(hub) == (gguf("new"), gguf(PROJECTOR))


def test_the_projector_note_of_an_earlier_release_is_read(hub):
    hub.offer(MODEL, PROJECTOR)
    resolve_model("org/repo")
    note = model_cache.downloads() / "org/repo" / f"PROJECTOR-{model_cache.digest('M').upper()}.path"
    note.write_text(hf_hub_download("org/repo", PROJECTOR))
    assert loaded(hub) == (gguf(MODEL), gguf(PROJECTOR))


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("kind", ["gguf", "safetensors"])
async def test_a_running_engine_keeps_the_old_model(hub, tiny, tmp_path, anyio_backend, kind):
    def publish(seed):
        if kind == "gguf":
            return hub.commit({MODEL: tiny(seed=seed).read_bytes()})
        write_llama(folder := tmp_path / str(seed), rope_theta=10.0**seed)
        hub.commit({file.name: file.read_bytes() for file in folder.iterdir()})

    async def answer(engine):
        reply = await engine.complete(
            letters(30), max_tokens=2, temperature=0, logprobs=0, cache_prompt=False
        )
        return [entry.logprob for entry in reply.choices[0].logprobs]

    publish(1)
    async with exact_engine("org/repo") as engine:
        before = await answer(engine)
        publish(4)
        assert pull(hub)[0]
        assert await answer(engine) == pytest.approx(before)
    async with exact_engine("org/repo") as engine:
        assert await answer(engine) != pytest.approx(before)
