"""Downloads go to the Hugging Face cache, resume, can be stopped, and print nothing."""

import logging
import subprocess
import sys
import threading
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from huggingface_hub import constants, file_download, hf_hub_download, try_to_load_from_cache

from callboard.engine.models import download, hub_cache, store
from callboard.engine.models.resolve import resolve_model
from callboard.protocols.errors import ModelError
from tests.support.stand_in_hub import gguf

LARGE = b"GGUF" + bytes(range(256)) * 400


@pytest.fixture(autouse=True)
def no_waiting(hub, monkeypatch):
    monkeypatch.setattr(download, "RETRY_DELAYS", (0, 0))
    monkeypatch.setattr(file_download, "time", SimpleNamespace(sleep=lambda seconds: None))
    hub.files = {"m.gguf": LARGE}


def blobs():
    return sorted(file.stat().st_size for file in (hub_cache.folder_of("org/repo") / "blobs").iterdir())


def test_an_outage_that_outlasts_the_hubs_own_retries_loses_nothing(hub, monkeypatch):
    monkeypatch.setattr(
        handler := logging.getLogger("huggingface_hub").handlers[0], "emit", (printed := []).append
    )
    hub.faults = ["drop", 503, 503]
    assert resolve_model("org/repo").read_bytes() == LARGE
    assert [start for _, start in hub.downloads] == [0, 50_000, 50_000, 50_000]
    assert (blobs(), printed, handler.filters) == ([len(LARGE)], [], [])


@pytest.mark.parametrize("spoilt", [False, True])
def test_the_next_run_resumes_unless_what_was_kept_is_wrong(hub, spoilt):
    hub.faults = ["drop", 503, 503, 503]
    with pytest.raises(ModelError, match="HTTP 503"):
        resolve_model("org/repo")
    [partial] = store.stored()
    assert (partial.name, partial.size) == ("org/repo:partial", 50_000)
    if spoilt:
        partial.path.write_bytes(bytes(50_000))
    hub.downloads.clear()
    assert resolve_model("org/repo").read_bytes() == LARGE
    assert [start for _, start in hub.downloads] == [50_000, 0][: 1 + spoilt]
    assert blobs() == [len(LARGE)]


def test_a_stalled_download_stops_at_once_and_resumes(hub):
    def stop(stage, done, total):
        assert threading.current_thread() is threading.main_thread()
        if done == 50_000:
            raise KeyError(stage, total)

    hub.faults = ["stall"]
    with pytest.raises(KeyError) as stopped:
        resolve_model("org/repo", stop)
    assert stopped.value.args == ("Downloading m.gguf", len(LARGE))
    hub.released.set()
    assert resolve_model("org/repo").read_bytes() == LARGE
    assert hub.downloads == [("m.gguf", 0), ("m.gguf", 50_000)]


@pytest.mark.slow
def test_a_killed_download_resumes(hub):
    hub.faults = ["stall"]
    program = (
        "import os, huggingface_hub.constants as hub; hub.DOWNLOAD_CHUNK_SIZE = 10_000\n"
        "from callboard.engine.models.resolve import resolve_model\n"
        "resolve_model('org/repo', lambda stage, done, total: done == 50_000 and os._exit(9))"
    )
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (process.returncode, process.stdout, process.stderr) == (9, b"", b"")
    assert resolve_model("org/repo").read_bytes() == LARGE
    assert hub.downloads[1][1] > 0
    assert blobs() == [len(LARGE)]


@pytest.mark.parametrize(
    ("fault", "message"), [("damage", "checksum"), (403, "gated.*HF_TOKEN"), (404, "404")]
)
def test_a_failed_download_says_why_and_leaves_no_model(hub, fault, message):
    hub.faults = [fault]
    with pytest.raises(ModelError, match=message):
        resolve_model("org/repo")
    assert (blobs(), store.stored()) == ([], [])


@pytest.mark.parametrize("fault", [None, "damage"])
def test_a_repository_whose_git_uses_sha256_downloads_and_is_checked(hub, tmp_path, fault):
    hub.offer_checkpoint(tmp_path / "repo")
    hub.git_hash, hub.revision, hub.faults = "sha256", "a" * 64, [fault]
    if fault:
        with pytest.raises(ModelError, match=r"config\.json of org/repo arrived damaged"):
            resolve_model("org/repo")
    assert resolve_model("org/repo").read_bytes() == resolve_model(tmp_path / "repo").read_bytes()


@pytest.mark.parametrize("offline", [False, True])
def test_what_another_program_downloaded_is_used_even_after_a_new_commit(hub, monkeypatch, offline):
    theirs = hf_hub_download("org/repo", "m.gguf")
    hub.revision, hub.files = "b" * 40, {"m.gguf": gguf("newer")}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    assert (str(resolve_model("org/repo")), len(hub.downloads)) == (theirs, 1)


def test_their_safetensors_convert_offline_and_stay(hub, tmp_path, monkeypatch):
    hub.offer_checkpoint(tmp_path / "repo")
    theirs = [hf_hub_download("org/repo", name) for name in hub.files]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert resolve_model("org/repo").read_bytes() == resolve_model(tmp_path / "repo").read_bytes()
    store.remove("org/repo")
    assert [try_to_load_from_cache("org/repo", name) for name in hub.files] == theirs


def test_other_programs_find_what_we_downloaded():
    assert str(resolve_model("org/repo")) == try_to_load_from_cache("org/repo", "m.gguf")


def test_a_choice_made_offline_is_not_kept(hub, monkeypatch):
    hub.offer("m-Q4_K_M.gguf", "m-Q8_0.gguf")
    resolve_model("org/repo:Q8_0")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert resolve_model("org/repo").name == "m-Q8_0.gguf"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert resolve_model("org/repo").name == "m-Q4_K_M.gguf"


def test_a_disk_without_links_works_too(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", True)
    monkeypatch.setattr("os.link", Mock(side_effect=PermissionError))
    hub.faults = ["drop", 503]
    assert resolve_model("org/repo").read_bytes() == LARGE
    assert [entry.size for entry in store.remove("org/repo")] == [len(LARGE)]
    assert store.stored() == []
