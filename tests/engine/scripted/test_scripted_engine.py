import json
import subprocess
import sys
from dataclasses import dataclass

import anyio
import pytest

from callboard import CallboardError, ContextOverflowError, InvalidRequestError, RequestTimeoutError
from callboard.protocols import Status, Subscribe
from callboard.testing import ScriptedEngine, tool_call
from tests.support.probes import PATIENCE, Stop, stepper_of

pytestmark = pytest.mark.anyio

HI = [{"role": "user", "content": "Hi"}]
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}


@dataclass
class Person:
    name: str
    age: int


async def test_a_string_answers_every_kind_of_request():
    async with ScriptedEngine("Héllo 🎭") as engine:
        replies = [await engine.chat(HI), await engine.complete("a"), await engine.infill("a", "b")]
        async with engine.stream(messages=HI) as stream:
            streamed = "".join([delta.text async for delta in stream])
    assert {(reply.text, reply.finish_reason) for reply in replies} == {("Héllo 🎭", "stop")}
    assert streamed == "Héllo 🎭"


async def test_a_list_is_used_up_by_choices():
    async with ScriptedEngine(["one", "two", "three"]) as engine:
        assert (await engine.chat(HI)).text == "one"
        assert [choice.text for choice in (await engine.chat(HI, n=2)).choices] == ["two", "three"]
        with pytest.raises(CallboardError, match="run out: it had 3"):
            await engine.chat(HI)


async def test_a_function_sees_the_prompt_and_its_error_fails_one_request():
    async with ScriptedEngine({"ping": "pong", "wrong": 5}.__getitem__) as engine:
        with pytest.raises(CallboardError):
            await engine.complete("unknown")
        with pytest.raises(CallboardError, match="must return a string"):
            await engine.complete("wrong")
        assert (await engine.complete("ping")).text == "pong"


async def test_the_options_around_the_model_are_real():
    async with ScriptedEngine("abcdef", ctx_size=256) as engine:
        cut = await engine.chat(HI, max_tokens=3, logprobs=1)
        stopped = await engine.chat(HI, stop="de")
        repeated = await engine.complete("a", ignore_eos=True, max_tokens=8)
        with pytest.raises(ContextOverflowError):
            await engine.complete("a" * 300)
        with pytest.raises(InvalidRequestError, match="embedding model"):
            await engine.embed("a")
    assert (cut.text, cut.finish_reason) == ("abc", "length")
    assert [entry.top[0].text for entry in cut.choices[0].logprobs] == ["a", "b", "c"]
    assert (stopped.text, repeated.text) == ("abc", "abcdefab")
    assert stopped.usage.cached_tokens == stopped.usage.prompt_tokens - 1


async def test_a_delay_lets_a_timeout_expire_and_a_cancel_abort():
    async with ScriptedEngine("never", token_delay=PATIENCE) as engine, engine.connect() as watcher:
        with anyio.fail_after(PATIENCE):
            await watcher.send(Subscribe(steps=True))
            # The answer says that the subscription holds, so no step can be missed.
            assert isinstance(await watcher.receive(), Status)
        stop = Stop(stepper_of(engine).backend, "decode")
        async with engine.stream(prompt="a") as stream:
            await stop.reached()
            stop.resume()
            stream.cancel()
            assert (await stream.reply()).finish_reason == "cancelled"
        with anyio.fail_after(PATIENCE):
            assert (await watcher.receive()).outcome == "aborted"
        with pytest.raises(RequestTimeoutError):
            await engine.chat(HI, timeout=0.05)


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
async def test_tool_calls(tool_choice):
    calls = tool_call("weather", {"city": "Oslo"}) + tool_call("weather", {"city": "Tromsø"})
    async with ScriptedEngine(calls) as engine:
        reply = await engine.chat(HI, tools=[WEATHER], tool_choice=tool_choice)
    assert reply.finish_reason == "tool_calls"
    assert [(call.name, json.loads(call.arguments)["city"]) for call in reply.tool_calls] == [
        ("weather", "Oslo"),
        ("weather", "Tromsø"),
    ]


async def test_reasoning():
    async with ScriptedEngine("<think>Hm.</think>Yes.") as engine:
        reply = await engine.chat(HI)
    assert (reply.reasoning, reply.text) == ("Hm.", "Yes.")


@pytest.mark.parametrize("layout", [{}, {"indent": 2}, {"separators": (",", ":")}])
async def test_a_typed_answer_may_have_any_spacing(layout):
    async with ScriptedEngine(json.dumps({"name": "A B", "age": 7}, **layout)) as engine:
        assert (await engine.chat(HI, response_format=Person)).parsed == Person("A B", 7)


@pytest.mark.parametrize("reply", ["Hello", '{"name": "A", "age": "old"}', '{"name": "A'])
async def test_a_reply_that_breaks_the_constraint_fails(reply):
    async with ScriptedEngine(reply) as engine:
        with pytest.raises(CallboardError, match="breaks the request's constraint"):
            await engine.chat(HI, response_format=Person)


async def test_embeddings_and_scores_follow_shared_words():
    texts = ["red apple", "Apple, red!", "blue boat"]
    async with ScriptedEngine(task="embed") as engine:
        first, second, third = await engine.embed(texts)
    assert first == second != third
    assert sum(value**2 for value in first) == pytest.approx(1)
    async with ScriptedEngine(task="rerank") as engine:
        ranked = await engine.rerank("blue boat", ["blue sky", *texts[::2]])
    assert [(each.index, each.score) for each in ranked] == [(2, 1.0), (0, 0.5), (1, 0.0)]


@pytest.mark.parametrize(
    "arguments", [{"replies": [1]}, {"replies": None}, {"token_delay": -1}, {"task": "sing"}, {"slots": 0}]
)
def test_bad_arguments_are_named(arguments):
    with pytest.raises((TypeError, ValueError), match=next(iter(arguments))):
        ScriptedEngine(**arguments)


def test_llama_cpp_is_not_imported():
    program = """
import asyncio, sys
from callboard.testing import ScriptedEngine

async def main():
    async with ScriptedEngine("ok") as engine:
        print((await engine.complete("a")).text, "llama_cpp" in sys.modules)

asyncio.run(main())
"""
    assert (
        subprocess.check_output([sys.executable, "-c", program], text=True, timeout=PATIENCE) == "ok False\n"
    )


@pytest.mark.anyio
async def test_a_tools_image_does_not_end_a_conversation_with_a_text_model():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    messages = [
        {"role": "user", "content": "Look"},
        {"role": "tool", "tool_call_id": "a", "content": [image]},
    ]
    async with ScriptedEngine("ok") as engine:
        assert "[image left out]" in await engine.apply_template(messages)


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("content", "shown"),
    [
        ([{"type": "text", "text": None}, {"type": "text", "text": "Hello"}], "Hello"),
        ([{"type": "tool_use", "name": "look"}], "look"),
        ([{"type": "image_url", "image_url": {"url": "data:,"}}], "[image left out]"),
        ({"answer": 42}, '{"answer": 42}'),
    ],
)
async def test_whatever_an_assistant_wrote_is_history(content, shown):
    question = {"role": "user", "content": "Hi"}
    async with ScriptedEngine() as engine:
        assert shown in await engine.apply_template(
            [question, {"role": "assistant", "content": content}, question]
        )


@pytest.mark.anyio
async def test_a_request_that_writes_nothing_uses_up_no_reply():
    async with ScriptedEngine(["first", "second"]) as engine:
        await engine.complete("a", max_tokens=0)
        assert (await engine.complete("a")).text == "first"
