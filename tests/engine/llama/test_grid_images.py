"""Images on models with M-RoPE, where an image's rows share one position."""

import pytest

from callboard.engine.llama.positions import continues_an_image
from tests.support.probes import Stop, assert_at_rest, exact_engine, gather, letters, stepper_of, until
from tests.support.seeing import asking, by_the_library, logprobs
from tests.support.small_shapes import VISION_TOKENS
from tests.support.tiny_projectors import drawing, image_part, write_tiny_projector

pytestmark = pytest.mark.anyio

OPTIONS = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "max_tokens": 6}
WIDE, TALL = drawing("red", size=(608, 256)), drawing("blue", "rectangle", size=(64, 160))
WIDE_ROWS = 38 * 16


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module", params=["qwen3vl", "qwen35"])
def files(request, tiny, tmp_path_factory):
    model = tiny("qwen35") if request.param == "qwen35" else tiny("qwen3vl", extra_controls=VISION_TOKENS)
    return model, write_tiny_projector(tmp_path_factory.mktemp("grid") / "projector.gguf", "qwen3vl_merger")


def seeing(files, **settings):
    return exact_engine(files[0], projector=files[1], **settings)


def later(messages, *content):
    return [*messages, {"role": "assistant", "content": "Red."}, {"role": "user", "content": list(content)}]


async def assert_as_if_cold(engine, messages, reply):
    cold = await engine.chat(messages, cache_prompt=False, **OPTIONS)
    assert logprobs(reply) == pytest.approx(logprobs(cold), abs=0.003)


def in_the_middle_of_an_image(rows, vectors=None, grids=()):
    return any(map(continues_an_image, grids))


@pytest.mark.parametrize("image", [WIDE, TALL], ids=["several batches", "one batch"])
async def test_logprobs_equal_the_librarys_own(files, image):
    async with seeing(files) as engine:
        assert engine.model.vision
        beside = engine.complete(letters(90), **OPTIONS | {"max_tokens": 40})
        _, reply = await gather(beside, engine.chat(asking(image), **OPTIONS | {"logprobs": 5}))
        text = await engine.apply_template(asking(image))
    expected, positions = by_the_library(*files, text, image)
    assert positions < reply.usage.prompt_tokens
    top = reply.choices[0].logprobs[0].top
    assert [each.logprob for each in top] == pytest.approx([expected[each.token] for each in top], abs=0.003)


@pytest.mark.parametrize("tier", ["pool", "host", "disk"])
async def test_a_conversation_goes_on_from_each_tier(files, tier, tmp_path):
    first = asking(WIDE, before="Look at this. " * 3)
    second = later(first, "And this?", image_part(TALL), "Well?")
    async with seeing(files, ctx_size=1024, cache_dir=tmp_path if tier == "disk" else None) as engine:
        await engine.chat(first, n=2, **OPTIONS)
        if tier == "host":
            await engine.complete(letters(1000), max_tokens=1)
        elif tier == "disk":
            await engine.aclose()
            await engine.start()
        reply = await engine.chat(second, **OPTIONS)
        assert reply.usage.cached_tokens > WIDE_ROWS
        await assert_as_if_cold(engine, second, reply)
        other = asking(TALL, before="Look at this. " * 3)
        await assert_as_if_cold(engine, other, await engine.chat(other, **OPTIONS))


async def test_a_cancel_inside_an_image_keeps_what_was_computed(files):
    async with seeing(files) as engine:
        backend = stepper_of(engine).backend
        stop = Stop(backend, "decode", in_the_middle_of_an_image)
        async with engine.stream(messages=asking(WIDE), **OPTIONS) as stream:
            await stop.reached()
            stream.cancel()
            await until(lambda: stepper_of(engine).gate.has_mail)
            stop.resume()
            assert (await stream.reply()).finish_reason == "cancelled"
        await assert_at_rest(engine)
        reply = await engine.chat(asking(WIDE), **OPTIONS)
        assert reply.usage.cached_tokens > 64
        await assert_as_if_cold(engine, asking(WIDE), reply)


async def test_a_request_that_is_paused_inside_an_image_goes_on(files):
    async with seeing(files, slots=1) as engine:
        stop = Stop(stepper_of(engine).backend, "decode", in_the_middle_of_an_image)

        async def interrupt():
            await stop.reached()
            async with engine.stream(messages=asking(TALL), priority=-1, **OPTIONS) as urgent:
                await until(lambda: stepper_of(engine).gate.has_mail)
                stop.resume()
                return await urgent.reply()

        paused, urgent = await gather(engine.chat(asking(WIDE), **OPTIONS), interrupt())
        await assert_as_if_cold(engine, asking(WIDE), paused)
        await assert_as_if_cold(engine, asking(TALL), urgent)
