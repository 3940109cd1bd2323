"""A model fits itself to devices of a given size."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from callboard import Engine, ModelError
from callboard.engine.llama import parts
from callboard.engine.llama.files import files_of
from callboard.engine.llama.placement import Layer, Offload, read_layers, retreats, split
from tests.support.card import card
from tests.support.probes import letters, stepper_of
from tests.support.storms import OPTIONS, assert_same
from tests.support.tiny_projectors import write_tiny_projector

pytestmark = pytest.mark.anyio

MIB = 2**20
SETTINGS = {"threads": 1, "cache_type": "f32"}
# About 60 MiB each.
LARGE = {"dense": {"layers": 16, "feed_forward": 2304}, "gpt-oss": {"experts": 40}}


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def rpc():
    with card(64) as device:
        yield [device.address]


@pytest.fixture(autouse=True)
def first_plan_only(monkeypatch):
    """Trying again would hide a plan that is wrong."""
    plans = parts.sizing.plans
    monkeypatch.setattr(parts.sizing, "plans", lambda *given, **named: [next(plans(*given, **named))])


def free_mib(engine):
    return [part.device.now().free / MIB for part in stepper_of(engine).backend.model.placement.devices]


async def answer(engine):
    return (await engine.complete(letters(40), max_tokens=4, **OPTIONS)).choices[0]


async def on_the_cpu(path):
    async with Engine(path, ctx_size=512, **SETTINGS) as engine:
        return await answer(engine)


@pytest.mark.parametrize("architecture", ["dense", "gemma4", "gpt-oss", "qwen35"])
async def test_the_context_takes_all_but_the_margin(tiny, rpc, architecture):
    async with Engine(tiny(architecture), rpc=rpc, **SETTINGS) as engine:
        assert len(engine.model.devices) == 1 and engine.model.ctx_size > 8192
        assert 7 < free_mib(engine)[0] < 12


@pytest.mark.parametrize("architecture", LARGE)
async def test_a_model_that_is_larger_than_the_device_runs(tiny, rpc, architecture):
    path = tiny(architecture, **LARGE[architecture])
    async with Engine(path, rpc=rpc, **SETTINGS) as engine:
        model = engine.model
        assert model.ctx_size >= 4096 and len(model.devices) == 2 and free_mib(engine)[0] > 4
        if architecture == "gpt-oss":
            assert model.gpu_layers == 5 and 0 < model.cpu_expert_layers < 4
        else:
            assert 2 < model.gpu_layers < 17 and model.cpu_expert_layers == 0
        assert_same(await answer(engine), await on_the_cpu(path))


async def test_a_model_is_spread_over_workers_by_their_memory(tiny, rpc):
    path = tiny("dense", **LARGE["dense"])
    with card(128) as larger:
        async with Engine(path, rpc=[*rpc, larger.address], **SETTINGS) as engine:
            first, second = stepper_of(engine).backend.model.placement.devices
            assert engine.model.gpu_layers == 17 and 0 < first.layers < second.layers
            assert min(free_mib(engine)) > 4
            assert_same(await answer(engine), await on_the_cpu(path))


async def test_a_draft_model_and_a_projector_are_counted(tiny, rpc, tmp_path):
    path, draft = tiny("dense", **LARGE["dense"]), tiny("dense", layers=2)
    projector = write_tiny_projector(tmp_path / "projector.gguf", "gemma3")
    async with Engine(path, rpc=rpc, **SETTINGS) as engine:
        alone = engine.model.gpu_layers
    async with Engine(path, rpc=rpc, draft_model=draft, projector=projector, **SETTINGS) as engine:
        assert 0 < engine.model.gpu_layers < alone and engine.model.vision
        assert engine.model.ctx_size >= 4096 and free_mib(engine)[0] > 4


async def test_explicit_settings_win(tiny, rpc):
    async with Engine(tiny("dense"), rpc=rpc, gpu_layers=3, slots=5, ctx_size=1024, **SETTINGS) as engine:
        assert (engine.model.gpu_layers, engine.model.slots, engine.model.ctx_size) == (3, 5, 1024)
    async with Engine(tiny("dense"), rpc=rpc, ctx_size=16384, **SETTINGS) as engine:
        assert engine.model.ctx_size == 16384 and 0 < engine.model.gpu_layers < 9


@pytest.mark.parametrize(
    ("large", "ctx_size"), [(True, None), (False, 16384), (True, 8192)], ids=["weights", "context", "both"]
)
async def test_settings_that_cannot_fit_are_refused_with_one_that_does(tiny, rpc, large, ctx_size):
    path, settings = (
        tiny("dense", **LARGE["dense"] | {"feed_forward": 3072} if large else {}),
        {"rpc": rpc, "ctx_size": ctx_size, **SETTINGS},
    )
    with pytest.raises(
        ModelError, match=r"gpu_layers=99 does not fit: .* take \d+ MiB.* 64 MiB is free"
    ) as caught:
        await Engine(path, gpu_layers=99, **settings).start()
    advised = int(re.search(r"set gpu_layers=(\d+)", str(caught.value))[1])
    async with Engine(path, gpu_layers=advised, **settings) as engine:
        assert engine.model.gpu_layers == advised > 0


async def test_a_device_with_no_room_is_left_alone(tiny):
    with card(1) as full:
        async with Engine(tiny(), rpc=[full.address], **SETTINGS) as engine:
            assert engine.model.gpu_layers == 0 and engine.model.devices[0].startswith("CPU")


def test_the_layers_of_a_file_add_up_to_all_but_its_input(tiny):
    layers = read_layers(files_of(tiny("gpt-oss")))
    assert [layer.experts for layer in layers] == [4 * 8 * (3 * 256 * 128 + 256 + 256 + 128)] * 4 + [0]
    assert layers[-1].dense == 4 * 128 * (512 + 1)


def test_experts_leave_before_layers():
    layers = [Layer(5), Layer(1, 10), Layer(1, 10), Layer(2)]
    assert list(retreats(layers)) == [(4, 2), (4, 3), (3, 3), (2, 3), (1, 3), (0, 0)]
    assert Offload(3, 2).weights(layers) == [1, 11, 2]


@given(
    st.lists(st.integers(1, 20), min_size=1, max_size=12),
    st.lists(st.integers(-5, 80), min_size=1, max_size=3),
)
def test_a_split_fits_and_is_found_wherever_there_is_a_layers_room_to_spare(sizes, rooms):
    if (counts := split(sizes, rooms)) is None:
        assert sum(sizes) > sum(max(0, room - max(sizes)) for room in rooms)
        return
    rest = iter(sizes)
    for count, room in zip(counts, rooms, strict=True):
        assert sum(next(rest) for _ in range(count)) <= max(0, room)
    assert next(rest, None) is None
