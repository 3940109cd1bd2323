"""Contexts are planned from the memory that is really spare, on the host or on a device."""

import itertools
from types import SimpleNamespace

import pytest

from callboard.engine.llama import devices, library, sizing
from callboard.engine.llama import model as models
from callboard.engine.llama.files import files_of
from callboard.engine.settings import Settings
from tests.support.probes import exact_engine

GB = 10**9
ATTENTION = sizing.ModelKind("attention", bytes_per_token=196_608)
HYBRID = sizing.ModelKind("hybrid", bytes_per_token=32_768, bytes_per_sequence=150 * 2**20)


@pytest.fixture
def plans(tiny, monkeypatch):
    with models.open_model(files_of(tiny()), 0, lambda *_: None) as opened:

        def plans(kind, free, device=None, on_host=True, **settings):
            monkeypatch.setattr(sizing, "available_memory", lambda: int(free))
            monkeypatch.setattr(devices, "free_gpu_memory", lambda: device)
            model = SimpleNamespace(
                pointer=opened.pointer, trained_length=2**17, on_gpu=bool(device), host_share=float(on_host)
            )
            return sizing.plans(model, kind, Settings(**settings), 8)

        yield plans


@pytest.mark.parametrize(
    "free_after_loading", [1.9 * GB, 2.2 * GB, 3.5 * GB], ids=["copied", "partly", "mapped"]
)
def test_weights_count_once_whether_repacked_or_mapped(plans, tiny, monkeypatch, caplog, free_after_loading):
    readings = iter([int(3.5 * GB), int(free_after_loading)])
    monkeypatch.setattr(models, "available_memory", lambda: next(readings))
    monkeypatch.setattr(library.llama, "llama_model_size", lambda pointer: int(1.6 * GB))
    others = models.mapped_weights()
    with models.open_model(files_of(tiny(seed=1)), 0, lambda *_: None, mmap=True):
        assert free_after_loading - (models.mapped_weights() - others) == pytest.approx(1.9 * GB)
        monkeypatch.setattr(sizing, "mapped_weights", lambda: models.mapped_weights() - others)
        assert next(plans(ATTENTION, free_after_loading)).ctx_size == 4096
    assert models.mapped_weights() == others
    assert "Memory is short" not in caplog.text


@pytest.mark.anyio
async def test_a_short_default_context_comes_with_a_warning(tiny, monkeypatch, caplog):
    monkeypatch.setattr(sizing, "mapped_weights", lambda: 0)
    monkeypatch.setattr(sizing, "available_memory", lambda: 5 * 2**20)
    async with exact_engine(tiny(), ctx_size=512):
        assert "Memory is short" not in caplog.text
    async with exact_engine(tiny(), ctx_size=None) as engine:
        assert engine.model.ctx_size == 1536 and "only 1536 tokens" in caplog.text


def test_memory_reserved_for_a_projector_is_not_planned_with(tiny, monkeypatch):
    monkeypatch.setattr(sizing, "mapped_weights", lambda: 0)
    monkeypatch.setattr(sizing, "available_memory", lambda: GB)
    with models.open_model(files_of(tiny()), 0, lambda *_: None) as model:
        sizes = [
            next(sizing.plans(model, ATTENTION, Settings(), 8, reserved)).ctx_size
            for reserved in (0, GB // 2)
        ]
    assert sizes == [3328, 1536]


def test_a_device_is_sized_by_its_own_memory(plans):
    plan = next(plans(HYBRID, 120 * GB, device=3 * GB, on_host=False))
    assert (plan.traits.sequence_ids, plan.ctx_size) == (12, 22784)
    assert next(plans(HYBRID, 1 * GB, device=80 * GB, on_host=False)).ctx_size == 32768
    assert next(plans(HYBRID, 1 * GB, device=80 * GB, on_host=True)).ctx_size < 8192


@pytest.mark.parametrize("ctx_size", [None, 8192])
def test_retries_lower_the_ids_and_only_a_context_that_we_chose(plans, ctx_size):
    sizes = [(plan.traits.sequence_ids, plan.ctx_size) for plan in plans(HYBRID, 120 * GB, ctx_size=ctx_size)]
    assert (sizes[0], sizes[-1]) == ((47, ctx_size or 32768), (12, ctx_size or 512))
    assert all(before > after for before, after in itertools.pairwise(sizes))


def test_several_models_share_one_budget(plans, monkeypatch):
    monkeypatch.setattr(sizing, "mapped_weights", lambda: 0)
    free = 4 * 16384 * ATTENTION.bytes_per_token
    assert [next(plans(ATTENTION, free, memory_share=share)).ctx_size for share in (1, 0.5)] == [16384, 8192]
    assert sizing.host_cache(Settings(memory_share=0.5)) == sizing.host_cache(Settings()) // 2


def test_a_build_without_a_gpu_reports_no_device():
    assert library.llama.llama_supports_gpu_offload() or devices.free_gpu_memory() is None


def test_a_model_that_is_not_mapped_outlives_its_file(tiny, tmp_path):
    (path := tmp_path / "m.gguf").write_bytes(tiny().read_bytes())
    with models.open_model(files_of(path), 0, lambda *_: None, mmap=False) as model:
        path.write_bytes(b"")
        assert sizing.examine(model, Settings(threads=1)).memory == "attention"
