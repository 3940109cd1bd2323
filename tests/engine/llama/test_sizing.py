"""Contexts are planned from the memory that is really spare, on the host or on a device."""

import itertools
from types import SimpleNamespace

import pytest

from callboard.engine.llama import kinds, library, sizing
from callboard.engine.llama import model as models
from callboard.engine.llama.devices import Device
from callboard.engine.llama.files import files_of
from callboard.engine.llama.kinds import ModelKind
from callboard.engine.settings import Settings
from tests.support.probes import exact_engine

GB, GIB, MIB = 10**9, 2**30, 2**20
ATTENTION = ModelKind("attention", bytes_per_token=196_608)
HYBRID = ModelKind("hybrid", bytes_per_token=65_536, bytes_per_sequence=150 * MIB, can_roll_back=True)
WINDOW = ModelKind("sliding_window", bytes_per_token=220 * 1024, bytes_per_window_token=200 * 1024)


@pytest.fixture
def plans(monkeypatch):
    monkeypatch.setattr(Device, "now", lambda self: self)

    def plans(kind, free, device=None, share=1.0, is_shared=False, reserved=0, **settings):
        """`device` is what is free there beyond the margin."""
        monkeypatch.setattr(sizing, "available_memory", lambda: int(free))
        parts = [] if device is None else [Device(1, "card", int(device) + GIB, 24 * GIB, is_shared)]
        placement = models.Placement(tuple(models.OnDevice(each, 1, share) for each in parts))
        model = SimpleNamespace(
            trained_length=2**18, on_gpu=bool(parts), placement=placement, window=1024, uses_mrope=False
        )
        return sizing.plans([sizing.Examined(model, kind)], Settings(**settings), sizing.Reserved(reserved))

    return plans


def chosen(plans):
    plan = next(plans)
    return plan.ctx_size, plan.slots, plan.traits.sequence_ids, plan.traits.rollback


@pytest.mark.parametrize(
    "free_after_loading", [1.9 * GB, 2.2 * GB, 3.5 * GB], ids=["copied", "partly", "mapped"]
)
def test_weights_count_once_whether_repacked_or_mapped(plans, tiny, monkeypatch, caplog, free_after_loading):
    readings = iter([int(3.5 * GB), int(free_after_loading)])
    monkeypatch.setattr(models, "available_memory", lambda: next(readings))
    monkeypatch.setattr(library.llama, "llama_model_size", lambda pointer: int(1.6 * GB))
    others = models.mapped_weights()
    with models.open_model(files_of(tiny(seed=1)), mmap=True):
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


@pytest.fixture
def no_other_models(monkeypatch):
    monkeypatch.setattr(sizing, "mapped_weights", lambda: 0)


def test_memory_reserved_for_a_projector_is_not_planned_with(plans, no_other_models):
    assert [next(plans(ATTENTION, GB, reserved=each)).ctx_size for each in (0, GB // 2)] == [3328, 1536]


def test_a_dedicated_card_is_filled_and_shared_memory_is_not(plans, no_other_models):
    assert chosen(plans(ATTENTION, GB, device=6 * GIB)) == (32768, 8, 64, 0)
    assert chosen(plans(ATTENTION, GB, device=80 * GIB)) == (131072, 8, 64, 0)
    assert chosen(plans(ATTENTION, 6 * GIB, device=6 * GIB, is_shared=True))[0] == 8192
    assert chosen(plans(ATTENTION, 6 * GIB, device=80 * GIB, share=0.5))[0] == 16384


@pytest.mark.parametrize("kind", [HYBRID, WINDOW], ids=["hybrid", "window"])
@pytest.mark.parametrize("mebibytes", [1200, 1536, 2048, 3072, 4096, 6144, 8192, 16384])
def test_ids_take_at_most_a_fifth_from_the_context_that_four_would_leave(
    plans, no_other_models, kind, mebibytes
):
    ctx_size, slots, ids, rollback = chosen(plans(kind, 64 * GIB, device=mebibytes * MIB))
    per_token = kind.bytes_per_token - kind.bytes_per_window_token

    def fixed(ids, rollback=0):
        return (
            ids * kind.bytes_per_sequence * (1 + rollback) + (1024 * ids + 512) * kind.bytes_per_window_token
        )

    assert ctx_size >= 0.8 * min(131072, (mebibytes * MIB - fixed(4)) / per_token)
    assert ctx_size * per_token + fixed(ids, rollback) <= (mebibytes + 512) * MIB
    assert 2 <= slots <= ids - 2


def test_rollback_comes_only_after_the_context_and_the_slots(plans, no_other_models):
    assert chosen(plans(HYBRID, GB, device=3 * GIB)) == (34560, 3, 6, 0)
    assert chosen(plans(HYBRID, GB, device=14 * GIB))[1:] == (8, 12, 3)
    assert chosen(plans(HYBRID, GB, device=14 * GIB, speculation=False))[3] == 0
    assert chosen(plans(HYBRID, GB, device=40 * GIB))[::3] == (131072, 7)


@pytest.mark.parametrize("ctx_size", [None, 8192])
@pytest.mark.parametrize("kind", [ATTENTION, HYBRID], ids=["attention", "hybrid"])
def test_retries_lower_the_ids_and_only_a_context_that_we_chose(plans, no_other_models, kind, ctx_size):
    made = list(plans(kind, 120 * GB, ctx_size=ctx_size))
    assert (made[0].ctx_size, made[-1].ctx_size) == (ctx_size or 32768, ctx_size or 512)
    assert made[-1].traits.sequence_ids <= 12 < made[0].traits.sequence_ids
    assert all(before.ctx_size >= after.ctx_size for before, after in itertools.pairwise(made))


def test_several_models_share_one_budget(plans, monkeypatch):
    monkeypatch.setattr(sizing, "mapped_weights", lambda: 0)
    free = 4 * 16384 * ATTENTION.bytes_per_token
    assert [next(plans(ATTENTION, free, memory_share=share)).ctx_size for share in (1, 0.5)] == [16384, 8192]
    assert sizing.host_cache(Settings(memory_share=0.5)) == sizing.host_cache(Settings()) // 2


def test_a_model_that_is_not_mapped_outlives_its_file(tiny, tmp_path):
    (path := tmp_path / "m.gguf").write_bytes(tiny().read_bytes())
    with models.open_model(files_of(path), mmap=False) as model:
        path.write_bytes(b"")
        assert kinds.examine(model, Settings(threads=1)).memory == "attention"
