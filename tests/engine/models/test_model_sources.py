"""Paths, folders and repositories all lead to a GGUF, through a cache that is never left half written."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from callboard.engine.models import store
from callboard.engine.models.cache import cache_root
from callboard.engine.models.projectors import resolve_projector
from callboard.engine.models.resolve import resolve_model
from callboard.protocols.errors import ModelError
from tests.support.stand_in_hub import gguf
from tests.support.tiny_checkpoints import edit_json, write_llama

pytestmark = pytest.mark.usefixtures("hub")


def save(folder, *names):
    for name in names:
        (folder / name).write_bytes(gguf(name))


def cached_files(cache):
    return sorted(
        file.name
        for file in cache.rglob("*")
        if file.is_file() and file.suffix not in (".lock", ".path", ".json")
    )


def python(code):
    code = f"from callboard.engine.models.resolve import resolve_model\n{code}"
    pipe = subprocess.PIPE
    return subprocess.Popen([sys.executable, "-c", code], stdout=pipe, stderr=subprocess.STDOUT, text=True)


def test_a_file_or_its_folder(tmp_path):
    save(tmp_path, "model.gguf", "mmproj-model.gguf")
    assert resolve_model(str(tmp_path / "model.gguf")) == resolve_model(tmp_path) == tmp_path / "model.gguf"
    save(tmp_path, "other.gguf")
    with pytest.raises(ModelError, match=r"several models.*model\.gguf, other\.gguf"):
        resolve_model(tmp_path)


def test_any_shard_leads_to_the_first_and_a_missing_one_is_named(tmp_path):
    first, second, third = (f"m-0000{number}-of-00003.gguf" for number in (1, 2, 3))
    save(tmp_path, first, third)
    with pytest.raises(ModelError, match=f"{second} is missing"):
        resolve_model(tmp_path / first)
    save(tmp_path, second)
    assert resolve_model(tmp_path / third) == resolve_model(tmp_path) == tmp_path / first


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"<html>", "not a GGUF"),
        (b"version https://git-lfs.github.com", "git lfs pull"),
    ],
)
def test_a_file_that_is_no_model(tmp_path, content, message):
    (tmp_path / "m.gguf").write_bytes(content)
    with pytest.raises(ModelError, match=message):
        resolve_model(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    "source", ["", "nothing", "models/typo.gguf", "a/b/c", "../b-", "a\0b", "x" * 999, None]
)
def test_a_source_that_cannot_be_a_repository_fails_without_the_network(hub, source):
    with pytest.raises(ModelError):
        resolve_model(source)
    assert hub.requests == []


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [
        ("", "m-Q4_K_M.gguf"),
        (":q8_0", "m.Q8_0.gguf"),
        (":F16", "m-f16.gguf"),
        (":Q6_K", "m-Q6_K.gguf"),
        (":UD-Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        (":Q2_K", "Q2_K/model.gguf"),
        (":m-BF16.gguf", "m-BF16.gguf"),
    ],
)
def test_a_quant_is_chosen_and_then_needs_no_network(hub, suffix, expected):
    others = [
        "m-BF16.gguf",
        "mmproj-F16.gguf",
        "m-Q6_K_L.gguf",
        "m-Q4_K_M.gguf",
        "imatrix.gguf",
        "config.json",
    ]
    hub.offer(*others, expected)
    path = resolve_model(f"org/repo{suffix}")
    assert (path.read_bytes(), hub.downloads) == (gguf(expected), [(expected, 0)])
    hub.requests.clear()
    assert (resolve_model(f"org/repo{suffix}"), hub.requests) == (path, [])


@pytest.mark.parametrize(
    ("suffix", "expected", "others"),
    [
        ("", "m-UD-Q4_K_M.gguf", ["m-Q8_0.gguf"]),
        (":Q4_K_M", "m-UD-Q4_K_M.gguf", ["m-Q8_0.gguf"]),
        (":Q4_K_M", "model-Q4_K_M.gguf", ["m-UD-Q4_K_M.gguf"]),
        (":MXFP4", "m-MXFP4_MOE.gguf", ["m-Q8_0.gguf"]),
        ("", "m-MXFP4_MOE.gguf", ["m-Q8_0.gguf"]),
        (":F16", "m-fp16.gguf", ["m-BF16.gguf"]),
        (
            ":Q8_0",
            "a-long-name-Q8_0.gguf",
            [f"{head}-m-Q8_0.gguf" for head in ("eagle3", "dflash", "dspark", "mtp")],
        ),
        ("", "eagle-7b-Q8_0.gguf", ["MTP/mtp-m-Q4_0.gguf"]),
    ],
)
def test_variants_stand_in_and_draft_heads_are_skipped(hub, suffix, expected, others):
    hub.offer(*others, expected)
    assert resolve_model(f"org/repo{suffix}").name == expected


def test_a_folder_takes_a_quant_too(tmp_path):
    save(tmp_path, "m-Q4_0.gguf", "m-Q8_0.gguf")
    assert resolve_model(f"{tmp_path}:q8_0") == tmp_path / "m-Q8_0.gguf"


def test_the_cache_of_the_first_release_opens_offline(hub, cache):
    files = {
        "downloads/org/repo/default.ref": b"Q8_0--m-Q8_0",
        "downloads/org/repo/Q8_0.ref": b"Q8_0--m-Q8_0",
        "downloads/org/repo/Q8_0--m-Q8_0/m-Q8_0-00001-of-00002.gguf": gguf("first"),
        "downloads/org/repo/Q8_0--m-Q8_0/m-Q8_0-00002-of-00002.gguf": gguf("second"),
        "converted-v1/hub/org/llama/llama-Q8_0.gguf": gguf("converted"),
    }
    for name, content in files.items():
        (cache / name).parent.mkdir(parents=True, exist_ok=True)
        (cache / name).write_bytes(content)
    for source, expected in {
        "org/repo": "first",
        "org/repo:q8_0": "first",
        "org/llama": "converted",
        "org/llama:Q8_0": "converted",
    }.items():
        assert (resolve_model(source).read_bytes(), resolve_projector(source)) == (gguf(expected), None)
    assert hub.requests == []
    assert [entry.name for entry in store.stored()] == ["org/llama", "org/repo:Q8_0"]
    store.remove("org/repo")
    assert cached_files(cache) == ["Q8_0.ref", "default.ref", "llama-Q8_0.gguf"]


def test_the_default_quant_is_cached_under_its_own_name_too(hub):
    hub.offer("m-Q4_K_M.gguf")
    path = resolve_model("org/repo")
    hub.requests.clear()
    assert (resolve_model("org/repo:Q4_K_M"), hub.requests) == (path, [])


def test_an_unknown_quant_lists_the_known(hub):
    hub.offer("m-Q8_0.gguf", "m-IQ2_XS.gguf", "mmproj-F16.gguf")
    with pytest.raises(ModelError, match=r"has no F16 file.*one of: IQ2_XS, Q8_0\.$"):
        resolve_model("org/repo:F16")


def test_a_split_repository(hub):
    shards = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
    hub.offer(shards[0])
    with pytest.raises(ModelError, match=f"lacks {shards[1]}"):
        resolve_model("org/repo")
    hub.offer(*shards)
    path = resolve_model("org/repo")
    assert path.read_bytes() == gguf(shards[0])
    assert path.with_name("m-Q8_0-00002-of-00002.gguf").read_bytes() == gguf(shards[1])


def test_an_unknown_repository_and_offline_mode(hub, monkeypatch):
    with pytest.raises(ModelError, match="org/typo is neither a local path nor a repository"):
        resolve_model("org/typo")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match=r"not in the cache.*offline mode"):
        resolve_model("org/repo")
    assert len(hub.requests) == 1


def test_a_safetensors_repository_is_converted_once(hub, cache, tmp_path):
    hub.offer_checkpoint(tmp_path / "repo", shards=2)
    stages = {}
    path = resolve_model("org/repo", lambda stage, done, total: stages.update({stage: (done, total)}))
    assert {"Downloading model-1.safetensors", "Converting repo"} < set(stages)
    assert all(done == total for done, total in stages.values())
    assert cached_files(cache) == ["repo-Q8_0.gguf"]
    assert path.is_relative_to(cache / "converted-v1")
    assert path.read_bytes() == resolve_model(tmp_path / "repo").read_bytes()
    hub.requests.clear()
    assert (resolve_model("org/repo"), hub.requests) == (path, [])


def test_another_architecture_is_refused_before_its_weights_download(hub, tmp_path):
    hub.offer_checkpoint(tmp_path / "repo", architectures=["GemmaForCausalLM"])
    with pytest.raises(ModelError, match=r"GemmaForCausalLM.*Use a GGUF"):
        resolve_model("org/repo")
    assert hub.downloads == [("config.json", 0)]


def test_a_changed_folder_is_converted_again(cache, tmp_path):
    write_llama(tmp_path / "tiny")
    before = resolve_model(tmp_path / "tiny").read_bytes()
    resolve_model(tmp_path / "tiny", lambda *_: pytest.fail("converted twice"))
    edit_json(tmp_path / "tiny" / "config.json", rope_theta=5)
    assert resolve_model(tmp_path / "tiny").read_bytes() != before
    assert cached_files(cache) == ["tiny-Q8_0.gguf"]


@pytest.mark.parametrize("when", ["Downloading model", "Converting"])
@pytest.mark.parametrize("reason", [OSError, ValueError, KeyboardInterrupt])
def test_a_raising_callback_cancels_and_leaves_nothing(hub, cache, tmp_path, when, reason):
    def cancel(stage, done, total):
        if stage.startswith(when) and done:
            raise reason("stop")

    hub.offer_checkpoint(tmp_path / "repo")
    with pytest.raises(reason, match="stop"):
        resolve_model("org/repo", cancel)
    assert cached_files(cache) == []


def test_a_second_process_waits_for_the_first_and_prints_nothing(hub, tmp_path):
    hub.offer_checkpoint(tmp_path / "repo")
    second = []

    def start_second(stage, done, total):
        if stage.startswith("Converting") and not second:
            second.append(python("resolve_model('org/repo', lambda stage, *_: print(stage, flush=True))"))
            assert next(line for line in second[0].stdout if not line.startswith("Looking up")).startswith(
                "Waiting"
            )

    resolve_model("org/repo", start_second)
    with second[0] as process:
        assert all(line.startswith("Waiting") for line in process.stdout)
    assert process.returncode == 0
    assert hub.downloads.count(("model.safetensors", 0)) == 1


def test_a_killed_run_is_not_mistaken_for_a_model(hub, cache, tmp_path):
    hub.offer_checkpoint(tmp_path / "repo")
    die = "lambda stage, done, _: stage.startswith('Converting') and done and os._exit(9)"
    process = python(f"import os; resolve_model('org/repo', {die})")
    assert (process.communicate()[0], process.returncode) == ("", 9)
    assert "repo-Q8_0.gguf" in cached_files(cache)
    path = resolve_model("org/repo")
    assert cached_files(cache) == ["repo-Q8_0.gguf"]
    assert path.read_bytes() == resolve_model(tmp_path / "repo").read_bytes()


def test_a_cached_model_imports_neither_hub_nor_converter(hub):
    hub.offer("m.gguf")
    resolve_model("org/repo")
    heavy = "{'huggingface_hub', 'gguf', 'safetensors'}"
    process = python(f"import sys; resolve_model('org/repo'); print({heavy} & set(sys.modules))")
    assert process.communicate()[0] == "set()\n"


def test_a_deleted_model_is_fetched_again(hub):
    hub.offer("m.gguf")
    os.remove(resolve_model("org/repo"))
    assert resolve_model("org/repo").read_bytes() == gguf("m.gguf")


def test_a_cache_that_cannot_be_written_is_named(cache, tmp_path):
    cache.write_text("a file, not a folder")
    write_llama(tmp_path / "tiny")
    with pytest.raises(ModelError, match=r"Could not get the model.*cache"):
        resolve_model(tmp_path / "tiny")


@pytest.mark.parametrize(
    ("platform", "variables", "parent"),
    [
        ("linux", {}, "~/.cache"),
        ("linux", {"XDG_CACHE_HOME": "~/xdg"}, "~/xdg"),
        ("darwin", {"XDG_CACHE_HOME": "/xdg"}, "~/Library/Caches"),
        ("win32", {}, "~/AppData/Local"),
        ("win32", {"LOCALAPPDATA": "~/local"}, "~/local"),
    ],
)
def test_the_cache_stays_where_users_have_their_models(monkeypatch, platform, variables, parent):
    monkeypatch.setattr("callboard.engine.models.cache.sys", SimpleNamespace(platform=platform))
    for name in ("CALLBOARD_CACHE", "XDG_CACHE_HOME", "LOCALAPPDATA"):
        monkeypatch.setenv(name, variables.get(name, ""))
    assert cache_root() == Path(parent).expanduser() / "callboard"
