"""`source:QUANT` converts and then quantises."""

import psutil
import pytest
from gguf import GGUFReader

from callboard.engine.llama.files import find_model
from callboard.engine.llama.quantising import quantise
from callboard.engine.models.resolve import resolve_model
from callboard.protocols.errors import ModelError
from tests.support.tiny_checkpoints import write_llama


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CALLBOARD_CACHE", str(tmp_path / "cache"))
    write_llama(tmp_path / "tiny", dtype="BF16")
    return tmp_path / "tiny"


def kind_of(path):
    return next(t.tensor_type.name for t in GGUFReader(path).tensors if t.name == "blk.0.attn_q.weight")


def files(folder):
    return sorted(file.name for file in (folder.parent / "cache").rglob("*.gguf"))


@pytest.mark.slow
def test_it_starts_from_the_published_precision_and_leaves_the_default_alone(folder, capfd):
    def spy(source, *rest):
        inputs.append(kind_of(source))
        quantise(source, *rest)

    inputs, usual = [], resolve_model(folder)
    path = resolve_model(f"{folder}:q4_0", None, spy)
    assert resolve_model(f"{folder}:Q4_0", None, spy) == path
    assert (inputs, kind_of(path), kind_of(usual)) == (["BF16"], "Q4_0", "Q8_0")
    assert (files(folder), capfd.readouterr()) == (["tiny-Q4_0.gguf", "tiny-Q8_0.gguf"], ("", ""))


@pytest.mark.slow
def test_stopping_ends_the_quantiser_and_leaves_nothing(folder):
    def stop(stage, done, total):
        if stage.startswith("Quantising") and done:
            raise KeyError("stop")

    before = psutil.Process().children()
    with pytest.raises(KeyError, match="stop"):
        find_model(f"{folder}:Q4_K_M", stop)
    assert (files(folder), psutil.Process().children()) == ([], before)


@pytest.mark.slow
def test_the_quantisers_failure_is_told(tmp_path):
    (tmp_path / "in.gguf").write_bytes(b"GGUF")
    with pytest.raises(ModelError, match=r"Could not make out\.gguf.*failed"):
        quantise(tmp_path / "in.gguf", tmp_path / "out.gguf", 2, lambda *_: None)


def test_a_quant_that_cannot_be_made_lists_those_that_can(folder):
    with pytest.raises(ModelError, match=r"cannot be converted to IQ1_S.*Q4_K_M"):
        resolve_model(f"{folder}:IQ1_S")
