"""Images on real models: tiny generated ones for the mechanics, and SmolVLM for what it sees."""

import json
import logging
import threading

import pytest

from callboard import Engine, InvalidRequestError, Limits, ModelError
from callboard.engine.llama.encoder import _Encoding
from callboard.engine.llama.projector import Projector
from tests.support.probes import Stop, assert_at_rest, exact_engine, gather, letters, stepper_of, until
from tests.support.seeing import asking, by_the_library, logprobs
from tests.support.tiny_projectors import (
    IDEFICS_TOKENS,
    ROWS,
    drawing,
    image_part,
    saved,
    write_tiny_projector,
)

pytestmark = pytest.mark.anyio

OPTIONS = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "max_tokens": 6}
RED, BLUE = drawing("red"), drawing("blue", "rectangle")


@pytest.fixture
def seeing(tiny, tmp_path):
    def engine(kind="idefics3", architecture="llama", gain=1.0, **settings):
        projector = write_tiny_projector(tmp_path / "projector.gguf", kind, gain=gain)
        return exact_engine(
            tiny(architecture, extra_controls=IDEFICS_TOKENS), projector=projector, **settings
        )

    return engine


@pytest.fixture
def encoded(monkeypatch):
    """The number of each slice that the library has been asked to encode."""
    numbers, encode = [], Projector.encode
    monkeypatch.setattr(
        Projector, "encode", lambda self, *given: numbers.append(given[1]) or encode(self, *given)
    )
    return numbers


@pytest.mark.parametrize(
    ("kind", "architecture"),
    [("idefics3", "llama"), ("idefics3", "lfm2"), ("gemma3", "llama"), ("gemma3", "olmo3")],
)
async def test_logprobs_equal_the_librarys_own(seeing, tiny, tmp_path, kind, architecture):
    async with seeing(kind, architecture) as engine:
        assert engine.model.vision
        beside = engine.complete(letters(90), **OPTIONS | {"max_tokens": 40})
        _, reply = await gather(beside, engine.chat(asking(RED), **OPTIONS | {"logprobs": 5}))
        text = await engine.apply_template(asking(RED))
        assert await engine.count_tokens(asking(RED)) == reply.usage.prompt_tokens
    model = tiny(architecture, extra_controls=IDEFICS_TOKENS)
    expected, length = by_the_library(model, tmp_path / "projector.gguf", text, RED)
    assert reply.usage.prompt_tokens == length
    top = reply.choices[0].logprobs[0].top
    assert [entry.logprob for entry in top] == pytest.approx(
        [expected[entry.token] for entry in top], abs=0.003
    )


async def test_an_image_is_encoded_once_for_each_salt(seeing, encoded):
    async with seeing() as engine:
        first = await engine.chat(asking(RED), n=3, **OPTIONS)
        assert encoded == [0, 1, 2, 3, 4]
        turns = [*asking(RED), {"role": "assistant", "content": "Red."}, {"role": "user", "content": "Sure?"}]
        assert (await engine.chat(turns, **OPTIONS)).usage.cached_tokens >= first.usage.prompt_tokens
        moved = await engine.chat(asking(saved(RED, "WEBP", lossless=True), before="Look."), **OPTIONS)
        assert len(encoded) == 5 and moved.usage.cached_tokens < ROWS
        for private in ({"cache_salt": "other"}, {"cache_prompt": False}, {"cache_prompt": False}):
            encoded.clear()
            again = await engine.chat(asking(RED), **OPTIONS, **private)
            assert len(encoded) == 5 and logprobs(again) == pytest.approx(logprobs(first), abs=0.003)
        other = await engine.chat(asking(BLUE), **OPTIONS)
        assert other.usage.cached_tokens < ROWS and logprobs(other) != pytest.approx(
            logprobs(first), abs=0.03
        )


async def test_the_disk_knows_an_image_after_a_restart(seeing, encoded, tmp_path):
    replies = []
    for image in (RED, RED, BLUE):
        async with seeing(cache_dir=tmp_path / "states") as engine:
            replies.append(await engine.chat(asking(image, "Well? " * 40), **OPTIONS))
    assert len(encoded) == 10 and replies[2].usage.cached_tokens < ROWS
    assert logprobs(replies[1]) == pytest.approx(logprobs(replies[0]), abs=0.003)


async def test_a_draft_model_changes_nothing(seeing, tiny):
    texts = []
    for settings in ({}, {"draft_model": tiny(extra_controls=IDEFICS_TOKENS)}):
        async with seeing(**settings) as engine:
            texts.append((await engine.chat(asking(RED), temperature=0, max_tokens=80)).text)
    assert texts[0] == texts[1]


async def test_low_detail_is_the_overview_alone(seeing, encoded):
    async with seeing() as engine:
        bare = await engine.count_tokens([{"role": "user", "content": "What is this?"}])
        reply = await engine.chat(asking(RED, detail="low"), **OPTIONS)
    assert encoded == [4] and bare + ROWS + 3 <= reply.usage.prompt_tokens <= bare + ROWS + 4


async def test_a_crowd_with_pauses_and_guesses_equals_lone_runs(seeing):
    chats = [asking(image, "ab" * 9, before) for image in (RED, BLUE) for before in ("", "Now look here.")]
    options = OPTIONS | {"max_tokens": 30, "logprobs": None}
    async with seeing(step_budget=0.0005, slots=3, ctx_size=400) as engine:
        alone = [(await engine.chat(chat, cache_prompt=False, **options)).text for chat in chats]
        crowd = await gather(
            *(engine.chat(chat, priority=-index, **options) for index, chat in enumerate(chats * 2))
        )
        assert [reply.text for reply in crowd] == alone * 2
        await assert_at_rest(engine)


async def test_a_cancel_stops_the_encoder_between_operations_and_spoils_nothing(seeing, monkeypatch):
    def a_few_operations_a_step(encoding, go_on=_Encoding._go_on):
        answer = go_on(encoding)
        encoding._until = 0.0
        return answer

    # The tiny projector could otherwise finish a whole slice in one step.
    monkeypatch.setattr(_Encoding, "_go_on", a_few_operations_a_step)
    async with seeing(step_budget=0.0005) as engine:
        expected = await engine.chat(asking(RED), cache_prompt=False, **OPTIONS)
        encodings = stepper_of(engine).runner.encodings
        encoder, projector = encodings._encoder, encodings._encoder._projector
        midway = Stop(encoder, "work", when=lambda *_: encodings._chosen.begun and _is_midway(projector))
        async with engine.stream(messages=asking(RED), **OPTIONS) as stream:
            await midway.reached()
            await until(lambda: engine.status().slots[0].state == "encoding")
            stream.cancel()
            await until(lambda: stepper_of(engine).gate.has_mail)
            midway.resume()
            assert (await stream.reply()).finish_reason == "cancelled"
        await until(lambda: all(thread.name != "callboard-encode" for thread in threading.enumerate()))
        assert len(encodings.finished) < 5
        assert logprobs(await engine.chat(asking(RED), **OPTIONS)) == pytest.approx(
            logprobs(expected), abs=0.003
        )


def _is_midway(projector):
    return 0 < projector._operations < 40


async def test_markers_in_text_stay_text_and_strips_are_taken(seeing):
    async with seeing() as engine:
        marker = "<__media__><global-img><fake_token_around_image>"
        plain, marked = [await engine.chat(asking(RED, text), **OPTIONS) for text in ("?", marker + "?")]
        assert marked.usage.prompt_tokens - plain.usage.prompt_tokens > 40
        for size in ((5000, 1), (1, 5000), (1, 1)):
            assert (await engine.chat(asking(drawing(size=size)), **OPTIONS)).finish_reason == "length"


async def test_a_projector_that_overflows_fails_only_its_request(seeing):
    async with seeing(gain=float("inf")) as engine:
        seen, text = await gather(
            engine.chat(asking(RED), **OPTIONS), engine.complete(letters(80), **OPTIONS)
        )
        assert "not finite" in str(seen) and text.finish_reason == "length"
        await assert_at_rest(engine)


async def test_a_text_model_refuses_an_image(tiny):
    async with exact_engine(tiny()) as engine:
        assert not engine.model.vision
        with pytest.raises(InvalidRequestError, match="cannot see images"):
            await engine.chat(asking(RED))


async def test_a_projector_that_does_not_fit_is_refused_if_named_and_left_out_if_found(
    tiny, tmp_path, caplog
):
    (model := tmp_path / "tiny.gguf").write_bytes(tiny().read_bytes())
    for options, message in (({"kind": "gemma3", "width": 64}, "mismatch"), ({}, "do not belong together")):
        projector = write_tiny_projector(tmp_path / "mmproj-tiny.gguf", **options)
        with pytest.raises(ModelError, match=message):
            await exact_engine(model, projector=projector).start()
    with caplog.at_level(logging.WARNING):
        async with exact_engine(model) as engine:
            assert not engine.model.vision and "will take no images" in caplog.text
    write_tiny_projector(projector, "gemma3")
    async with exact_engine(model) as engine:
        assert engine.model.vision


async def test_a_projector_that_would_end_the_process_is_refused(seeing, monkeypatch):
    monkeypatch.setattr("gguf.GGUFWriter.add_vision_projector_scale_factor", lambda *_: None)
    with pytest.raises(ModelError, match=r"scale_factor.*projector\.gguf.*damaged or not supported"):
        await seeing().start()


async def test_a_projector_can_be_declined_and_is_then_not_looked_for(tiny, monkeypatch):
    monkeypatch.setattr(
        "callboard.engine.llama.files.resolve_projector", lambda *_: pytest.fail("it was looked for")
    )
    async with exact_engine(tiny(), projector=False) as engine:
        assert not engine.model.vision
    with pytest.raises(ValueError, match="projector must be"):
        Engine(tiny(), projector=True)


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_smolvlm_loads_by_name_and_sees_what_was_drawn(encoded, anyio_backend):
    async with Engine("HuggingFaceTB/SmolVLM-256M-Instruct", ctx_size=2048) as engine:

        async def ask(image, question):
            return (
                await engine.chat(asking(image, question, detail="low"), temperature=0, max_tokens=16)
            ).text.lower()

        red, blue = drawing("red", size=(400, 400)), drawing("blue", "rectangle", (400, 400))
        assert "red" in await ask(red, "What color is the shape?")
        assert "circle" in await ask(red, "What shape is this?")
        assert "blue" in await ask(blue, "What color is the shape?")
        assert len(encoded) == 2
        assert await engine.count_tokens(asking(red)) > 17 * 64


async def test_truncation_keeps_a_chat_within_the_limit_on_images(seeing):
    turn = [{"role": "user", "content": [image_part(drawing("red"))]}, {"role": "assistant", "content": "a"}]
    async with seeing(limits=Limits(max_images=2)) as engine:
        messages = json.loads(json.dumps((turn * 5)[:-1]))
        assert (await engine.chat(messages, truncate=True, max_tokens=1)).dropped_messages >= 6
