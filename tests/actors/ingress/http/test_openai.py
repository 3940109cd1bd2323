"""OpenAI's dialects, with its SDK and the real chat model."""

import json
import logging

import openai
import pytest
from pydantic import BaseModel

from callboard import Engine
from tests.conftest import CHAT_MODEL
from tests.support import reference
from tests.support.http_clients import (
    QUESTION,
    REASONED_CALLS,
    THINKING_TEMPLATE,
    WEATHER_SCHEMA,
    WEATHER_TOOL,
    clients_of,
    conforms,
)

# The SDK warns of every use of `completions`.
pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")]

GREEDY = {"model": "any", "temperature": 0}
FLAT_TOOL = {"type": "function", "name": "weather", "parameters": WEATHER_SCHEMA, "strict": False}


class Verdict(BaseModel):
    true: bool


@pytest.fixture(scope="module")
def anyio_backend():
    """Dialects are the same on both loops. What is not, test_http_lifecycle.py runs on both."""
    return "asyncio"


@pytest.fixture(scope="module")
async def api(engine):
    async with clients_of(engine) as clients:
        yield clients


@pytest.fixture(scope="module")
async def thinker(anyio_backend, tiny):
    model = tiny(chat_template=THINKING_TEMPLATE)
    async with Engine(model, threads=1) as engine, clients_of(engine) as clients:
        yield clients


@pytest.mark.slow
async def test_a_chat_is_answered_under_the_id_that_the_log_has(api, caplog):
    caplog.set_level(logging.INFO, "callboard")
    reply = conforms(await api.openai.chat.completions.create(messages=QUESTION, max_tokens=20, **GREEDY))
    (choice,) = reply.choices
    assert "Rome" in choice.message.content
    assert (choice.finish_reason, reply.model) == ("stop", CHAT_MODEL)
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + reply.timings["predicted_n"]
    assert reply.id == reply._request_id
    assert reply.id in [getattr(record, "request_id", None) for record in caplog.records]


async def test_a_stream_has_the_role_with_the_first_text_and_usage_only_when_asked(api):
    for usage in (False, True):
        stream = await api.openai.chat.completions.create(
            messages=QUESTION,
            max_completion_tokens=3,
            stream=True,
            stream_options={"include_usage": usage},
            **GREEDY,
        )
        chunks = [conforms(chunk) async for chunk in stream]
        if usage:
            last = chunks.pop()
            assert (last.choices, last.usage.completion_tokens) == ([], 3)
        *texts, end = [chunk.choices[0] for chunk in chunks]
        assert [each.delta.role for each in texts] == ["assistant"] + [None] * (len(texts) - 1)
        assert all(each.delta.content for each in texts)
        assert end.finish_reason == "length"
        assert not any(chunk.usage for chunk in chunks)


async def test_the_stream_helper_gathers_several_choices(api):
    options = {"messages": QUESTION, "n": 2, "stop": " of", **GREEDY}
    async with api.openai.chat.completions.stream(**options) as stream:
        reply = await stream.get_final_completion()
    assert [(each.message.role, each.message.content) for each in reply.choices] == [
        ("assistant", "The capital")
    ] * 2


async def test_typed_output_parses(api):
    reply = await api.openai.chat.completions.parse(messages=QUESTION, response_format=Verdict, **GREEDY)
    assert isinstance(reply.choices[0].message.parsed, Verdict)
    response = await api.openai.responses.parse(input=QUESTION, text_format=Verdict, **GREEDY)
    assert isinstance(response.output_parsed, Verdict)
    loose = await api.openai.chat.completions.create(
        messages=QUESTION, response_format={"type": "json_object"}, max_tokens=2, **GREEDY
    )
    assert loose.choices[0].message.content.startswith("{")


async def test_a_forced_call_streams_and_its_result_goes_back(api):
    options = {"tools": [WEATHER_TOOL], **GREEDY}
    forced = {"type": "function", "function": {"name": "weather"}}
    async with api.openai.chat.completions.stream(messages=QUESTION, tool_choice=forced, **options) as stream:
        (choice,) = (await stream.get_final_completion()).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == (
        "tool_calls",
        None,
        "weather",
    )
    assert json.loads(call.function.arguments)["city"] in ("Oslo", "Lima")
    result = {"role": "tool", "tool_call_id": call.id, "content": "Sleet"}
    history = [*QUESTION, choice.message.to_dict(), result]
    prompt = (await api.post("/apply-template", messages=history, tools=[WEATHER_TOOL]))["prompt"]
    assert "Sleet" in prompt


async def test_a_call_whose_tokens_are_forced_several_at_a_time_streams_as_one_call(api):
    options = {"tool_choice": "required", "parallel_tool_calls": False, **GREEDY}
    *chunks, _ = await api.events("/v1/chat/completions", messages=QUESTION, tools=[WEATHER_TOOL], **options)
    pieces = [chunk["choices"][0]["delta"]["tool_calls"] for chunk in chunks[:-1]]
    assert [["id" in piece for piece in each] for each in pieces] == [[True]] + [[False]] * (len(pieces) - 1)
    async with api.openai.responses.stream(input=QUESTION, tools=[FLAT_TOOL], **options) as stream:
        (call,) = (await stream.get_final_response()).output
    assert (call.name, list(json.loads(call.arguments))) == ("weather", ["city"])


async def test_reasoning_text_and_parallel_calls_are_the_same_streamed_and_whole(thinker):
    options = {
        "messages": QUESTION,
        "tools": [WEATHER_TOOL],
        "extra_body": {"choice": [REASONED_CALLS]},
        **GREEDY,
    }
    whole = conforms(await thinker.openai.chat.completions.create(**options))
    async with thinker.openai.chat.completions.stream(**options) as stream:
        streamed = await stream.get_final_completion()
    for choice in (whole.choices[0], streamed.choices[0]):
        message = choice.message
        assert (message.reasoning_content, message.content) == ("Two cities.", "I will look.")
        calls = [
            (call.type, call.function.name, json.loads(call.function.arguments))
            for call in message.tool_calls
        ]
        assert calls == [("function", "weather", {"city": city}) for city in ("Oslo", "Lima")]
        assert choice.finish_reason == "tool_calls"


async def test_no_reasoning_effort_reaches_the_template(thinker):
    prompt = (await thinker.post("/apply-template", messages=QUESTION, reasoning_effort="none"))["prompt"]
    assert prompt.endswith("<think></think>")


async def test_logprobs_have_the_true_bytes_of_split_characters(thinker):
    options = {"extra_body": {"choice": ["a日b"]}, **GREEDY}
    chat = {"messages": QUESTION, "logprobs": True, "top_logprobs": 2, **options}
    whole = conforms(await thinker.openai.chat.completions.create(**chat))
    async with thinker.openai.chat.completions.stream(**chat) as stream:
        streamed = await stream.get_final_completion()
    for reply in (whole, streamed):
        entries = reply.choices[0].logprobs.content
        assert b"".join(bytes(entry.bytes) for entry in entries).decode() == "a日b"
        assert all(len(entry.top_logprobs) == 2 for entry in entries)
    legacy = (
        conforms(await thinker.openai.completions.create(prompt="x", logprobs=0, **options))
        .choices[0]
        .logprobs
    )
    assert legacy.tokens == ["a", r"bytes:\xe6", r"bytes:\x97", r"bytes:\xa5", "b"]
    assert (legacy.text_offset[1], legacy.text_offset[-1]) == (1, 2)
    response = conforms(
        await thinker.openai.responses.create(
            input="x", top_logprobs=1, reasoning={"effort": "none"}, **options
        )
    )
    assert len(response.output[0].content[0].logprobs) == 5


async def test_many_token_prompts_are_scored_with_echo(api):
    prompts = [reference.SCORED_TOKENS, reference.SCORED_TOKENS[:3]]
    reply = await api.openai.completions.create(prompt=prompts, echo=True, logprobs=1, max_tokens=0, **GREEDY)
    first, second = reply.choices
    assert (first.text, second.index, len(second.logprobs.tokens)) == (reference.SCORED_TEXT, 1, 3)
    scores = first.logprobs
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    assert scores.token_logprobs[1:] == pytest.approx(
        reference.PROMPT_LOGPROBS[1:], abs=reference.LOGPROB_TOLERANCE
    )
    assert all(
        first.text.startswith(token, at) for token, at in zip(scores.tokens, scores.text_offset, strict=True)
    )


async def test_a_streamed_completion_equals_the_whole_one(thinker):
    options = {"prompt": ["one", "two"], "max_tokens": 8, **GREEDY}
    whole = conforms(await thinker.openai.completions.create(**options))
    texts = ["", ""]
    async for chunk in await thinker.openai.completions.create(stream=True, **options):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in whole.choices]
    assert all(texts)


async def test_the_cache_is_reported_and_obeys_the_request(thinker):
    async def cached(**options):
        reply = await thinker.post("/v1/completions", prompt="z" * 100, max_tokens=1, **options)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert await cached(cache_salt="a") == 0
    assert await cached(cache_salt="a") >= 90
    assert await cached(cache_salt="b") == 0
    assert await cached(cache_salt="a", cache_prompt=False) == 0


async def test_an_overflow_is_a_400_with_both_sizes_before_any_stream(api):
    with pytest.raises(
        openai.BadRequestError, match=r"maximum context length is 2048 .* 3000 tokens"
    ) as caught:
        await api.openai.completions.create(prompt=[5] * 3000, stream=True, **GREEDY)
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.slow
async def test_models_are_listed_for_both_sdks(api):
    (model,) = (await api.openai.models.list()).data
    assert conforms(model).id == (await api.openai.models.retrieve(CHAT_MODEL)).id == CHAT_MODEL
    assert [each.display_name async for each in api.anthropic.models.list()] == [CHAT_MODEL]


async def test_a_response_is_answered_or_cut_short(api):
    options = {"input": QUESTION[0]["content"], **GREEDY}
    response = conforms(await api.openai.responses.create(max_output_tokens=20, **options))
    assert "Rome" in response.output_text
    assert response.status == "completed"
    stream = await api.openai.responses.create(max_output_tokens=2, stream=True, **options)
    *_, last = [conforms(event) async for event in stream]
    assert (last.type, last.response.incomplete_details.reason) == (
        "response.incomplete",
        "max_output_tokens",
    )
    assert (last.response.output[0].status, last.response.usage.output_tokens) == ("incomplete", 2)


async def test_response_items_stream_and_go_back_as_one_turn(thinker):
    options = {"input": QUESTION, "tools": [FLAT_TOOL], "extra_body": {"choice": [REASONED_CALLS]}, **GREEDY}
    whole = conforms(await thinker.openai.responses.create(**options))
    events = [
        conforms(event) async for event in await thinker.openai.responses.create(stream=True, **options)
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[
        -1
    ].response.output
    async with thinker.openai.responses.stream(**options) as stream:
        streamed = await stream.get_final_response()
    for response in (whole, streamed):
        thought, _, *calls = response.output
        assert (thought.content[0].text, response.output_text) == ("Two cities.", "I will look.")
        assert [json.loads(call.arguments)["city"] for call in calls] == ["Oslo", "Lima"]

    calls = whole.output[2:]
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Sleet"} for call in calls]
    after = await thinker.openai.responses.create(
        input=[*QUESTION, *whole.output, *results], instructions="Be brief.", max_output_tokens=1, **GREEDY
    )
    turn = {"role": "assistant", "content": "I will look.", "reasoning_content": "Two cities."}
    turn["tool_calls"] = [{"function": {"name": call.name, "arguments": call.arguments}} for call in calls]
    history = [{"role": "developer", "content": "Be brief."}, *QUESTION, turn]
    history += [{"role": "tool", "tool_call_id": f"call_2_{number}", "content": "Sleet"} for number in (0, 1)]
    same = await thinker.openai.chat.completions.create(messages=history, max_tokens=1, **GREEDY)
    assert (
        after.usage.input_tokens
        == same.usage.prompt_tokens
        == same.usage.prompt_tokens_details.cached_tokens + 1
    )


async def test_a_bias_takes_text_and_the_end_can_be_set_by_tokens(thinker):
    async def completed(**options):
        reply = await thinker.post("/v1/completions", prompt="x", max_tokens=5, temperature=0, **options)
        assert reply["system_fingerprint"].startswith("fp_")
        return reply["choices"][0]["text"], reply["usage"]["completion_tokens"]

    assert await completed(logit_bias={"~": 100}) == await completed(logit_bias=[["~", 100]]) == ("~" * 5, 5)
    token = (await thinker.post("/tokenize", content="~"))["tokens"][-1]
    stopping = {"logit_bias": {str(token): 100}, "stop_token_ids": [token]}
    assert await completed(**stopping) == ("", 1)
    assert (await completed(**stopping, min_tokens=3))[1] == 4


async def test_earlier_reasoning_is_taken_under_either_name(thinker):
    for field in ("reasoning", "reasoning_content"):
        messages = [*QUESTION, {"role": "assistant", "content": "Rome.", field: "Easy."}, *QUESTION]
        assert "<think>Easy.</think>" in (await thinker.post("/apply-template", messages=messages))["prompt"]
