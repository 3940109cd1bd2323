"""LoRA adapters on a tiny real model, against the same weights merged."""

import pytest

from callboard import CallboardError, InvalidRequestError, ModelError
from callboard.engine.llama.library import llama
from tests.support.probes import assert_at_rest, exact_engine, gather, letters, record_decodes
from tests.support.tiny_adapters import write_adapter, write_base

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

OPTIONS = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "max_tokens": 12}
PROMPT = letters(70)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The base model, the adapters, and for each name the model that should answer alike."""
    folder = tmp_path_factory.mktemp("adapters")
    changes = {
        "qk": write_adapter(folder / "qk", modules=("q_proj", "k_proj"), lora_alpha=64),
        "all": write_adapter(folder / "all", seed=2),
    }
    merged = {name: write_base(folder / f"merged-{name}", change) for name, change in changes.items()}
    base = write_base(folder / "base")
    return base, {name: folder / name for name in changes}, merged | {None: base}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CALLBOARD_CACHE", str(tmp_path))


def logprobs(reply):
    return [entry.logprob for entry in reply.choices[0].logprobs]


def about(reply):
    return pytest.approx(logprobs(reply), abs=0.003)


async def test_requests_side_by_side_equal_the_merged_weights(files):
    base, adapters, merged = files
    expected = {}
    for name, path in merged.items():
        async with exact_engine(path) as engine:
            expected[name] = await engine.complete(PROMPT, **OPTIONS)
    assert all(logprobs(expected[name]) != about(expected[None]) for name in adapters)
    async with exact_engine(base, adapters=adapters, slots=6) as engine:
        assert engine.model.adapters == ["qk", "all"]
        decodes, names = record_decodes(engine), [*merged, *merged]
        replies = await gather(*(engine.complete(PROMPT, adapter=name, n=2, **OPTIONS) for name in names))
        for name, reply in zip(names, replies, strict=True):
            assert logprobs(reply) == about(expected[name])
        assert max(len(decode.rows) for decode in decodes) >= 2


@pytest.mark.parametrize("settings", [{}, {"ctx_size": 100, "cache_ram": 8}], ids=["pool", "host"])
async def test_cells_are_reused_under_one_adapter_only(files, settings):
    base, adapters, merged = files
    async with exact_engine(base, adapters=adapters, **settings) as engine:
        first = [await engine.complete(PROMPT, adapter=name, **OPTIONS) for name in merged]
        again = [await engine.complete(PROMPT, adapter=name, **OPTIONS) for name in merged]
    assert [reply.usage.cached_tokens for reply in first] == [0, 0, 0]
    assert any(reply.usage.cached_tokens for reply in again)
    assert [logprobs(reply) for reply in again] == [about(reply) for reply in first]


async def test_the_disk_keeps_adapters_apart_by_content_and_not_by_name(files, tmp_path):
    base, adapters, _ = files
    cached = []
    for source, names in (("qk", ["mine"]), ("all", ["mine", None]), ("qk", ["mine"])):
        async with exact_engine(
            base, adapters={"mine": adapters[source]}, cache_dir=tmp_path / "states"
        ) as engine:
            for name in names:
                cached.append(
                    (await engine.complete(letters(300), adapter=name, **OPTIONS)).usage.cached_tokens
                )
    assert cached[:3] == [0, 0, 0] and cached[3] > 250


async def test_a_caller_can_only_name_an_adapter_that_is_loaded(files):
    base, adapters, _ = files
    async with exact_engine(base, adapters={"qk": adapters["qk"]}) as engine:
        with pytest.raises(InvalidRequestError, match=r"no adapter named .*'qk'"):
            await engine.complete(PROMPT, adapter=str(adapters["all"]))


def spoil_adapters(monkeypatch):
    """A file with a weight that is not finite is refused, so this stands in for one that overflows."""
    set_adapters = llama.llama_set_adapters_lora

    def with_a_bad_scale(context, pointers, count, scales):
        scales[0] = float("nan")
        return set_adapters(context, pointers, count, scales)

    monkeypatch.setattr(llama, "llama_set_adapters_lora", with_a_bad_scale)


async def test_an_adapter_that_breaks_the_model_at_once_is_refused(files, monkeypatch):
    spoil_adapters(monkeypatch)
    with pytest.raises(ModelError, match=r"'qk'.*not finite"):
        await exact_engine(files[0], adapters=files[1]).start()


async def test_logits_that_are_not_finite_end_their_own_request_and_reach_no_other(files, monkeypatch):
    base, adapters, _ = files
    prompts, guilty = [letters(100, seed) for seed in range(4)], letters(900, seed=9)
    # Without flash attention, every decode reads cells that are not its own.
    async with exact_engine(base, adapters=adapters, flash_attention=False) as engine:
        alone = [await engine.complete(prompt, cache_prompt=False, **OPTIONS) for prompt in prompts]
        spoil_adapters(monkeypatch)
        decodes = record_decodes(engine)
        with pytest.raises(CallboardError, match="not finite"):
            await engine.complete(guilty, adapter="all", **OPTIONS)
        # Its first chunk needs no logits, and is caught all the same.
        assert [decode.outcome for decode in decodes] == ["failed", "failed"]
        after = await engine.complete(prompts[0], **OPTIONS)
        assert {decode.outcome for decode in decodes[2:]} == {"ok"}
        *beside, failure = await gather(
            *(engine.complete(prompt, **OPTIONS) for prompt in prompts[1:]),
            engine.complete(guilty, adapter="all", **OPTIONS),
        )
        assert "not finite" in str(failure)
        for reply, expected in zip([after, *beside], alone, strict=True):
            assert logprobs(reply)[0] == pytest.approx(logprobs(expected)[0], abs=0.05)
        await assert_at_rest(engine)
        monkeypatch.undo()
        assert (await engine.complete(guilty, adapter="all", **OPTIONS)).usage.cached_tokens == 0


async def test_a_model_that_embeds_takes_no_adapter(tiny, files):
    with pytest.raises(ModelError, match="does not generate text"):
        await exact_engine(tiny(pooling="mean"), adapters=files[1]).start()
