"""Anthropic's dialect, with its SDK."""

import anthropic
import pytest
from pydantic import BaseModel

from callboard import Engine
from tests.support.http_clients import (
    QUESTION,
    REASONED_CALLS,
    THINKING_TEMPLATE,
    WEATHER_SCHEMA,
    WEATHER_TOOL,
    clients_of,
    conforms,
)

pytestmark = pytest.mark.anyio

TOOL = {"name": "weather", "input_schema": WEATHER_SCHEMA}


class Verdict(BaseModel):
    true: bool


@pytest.fixture(scope="module")
def anyio_backend():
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


def asking(messages=QUESTION, max_tokens=400, extra=None, **options):
    extra = {"temperature": 0, **(extra or {})}
    return {"model": "any", "messages": messages, "max_tokens": max_tokens, "extra_body": extra, **options}


async def test_a_message_is_answered_and_counted(api):
    system = [{"type": "text", "text": "Answer briefly.", "cache_control": {"type": "ephemeral"}}]
    message = conforms(await api.anthropic.messages.create(**asking(system=system)))
    assert "Rome" in message.content[0].text
    assert (message.stop_reason, message.id) == ("end_turn", message._request_id)
    # The beta client adds a query string.
    count = await api.anthropic.beta.messages.count_tokens(
        model="any", messages=QUESTION, system="Answer briefly."
    )
    assert count.input_tokens == message.usage.input_tokens + message.usage.cache_read_input_tokens


async def test_each_ending_has_its_reason(api):
    async with api.anthropic.messages.stream(**asking(stop_sequences=[" of"])) as stream:
        text = "".join([piece async for piece in stream.text_stream])
        message = await stream.get_final_message()
    assert (text, message.stop_reason, message.stop_sequence) == ("The capital", "stop_sequence", " of")
    message = await api.anthropic.messages.create(**asking(max_tokens=2))
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 2)
    assert message.usage.cache_read_input_tokens > message.usage.input_tokens


async def test_typed_output_parses(api):
    message = await api.anthropic.messages.parse(**asking(output_format=Verdict))
    assert isinstance(message.parsed_output, Verdict)


@pytest.mark.parametrize(
    "choice", [{"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "weather"}]
)
async def test_a_call_can_be_forced(thinker, choice):
    options = asking(tools=[TOOL], tool_choice=choice, thinking={"type": "disabled"})
    message = conforms(await thinker.anthropic.messages.create(**options))
    (block,) = message.content
    assert (message.stop_reason, block.name) == ("tool_use", "weather")
    assert block.input["city"] in ("Oslo", "Lima")


async def test_blocks_stream_in_order_and_go_back_as_the_same_prompt(thinker):
    options = asking(tools=[TOOL], extra={"choice": [REASONED_CALLS]})
    whole = conforms(await thinker.anthropic.messages.create(**options))
    events = [
        conforms(event) async for event in await thinker.anthropic.messages.create(stream=True, **options)
    ]
    assert [event.type for event in events if event.type != "content_block_delta"] == [
        "message_start",
        *["content_block_start", "content_block_stop"] * 4,
        "message_delta",
        "message_stop",
    ]
    async with thinker.anthropic.messages.stream(**options) as stream:
        streamed = await stream.get_final_message()
    for message in (whole, streamed):
        thought, text, *calls = message.content
        assert (thought.thinking, text.text, message.stop_reason) == (
            "Two cities.",
            "I will look.",
            "tool_use",
        )
        assert [call.input for call in calls] == [{"city": "Oslo"}, {"city": "Lima"}]

    calls = whole.content[2:]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "Sleet"} for call in calls]
    history = [*QUESTION, {"role": "assistant", "content": whole.content}]
    history.append({"role": "user", "content": [*results, {"type": "text", "text": "So?"}]})
    await thinker.anthropic.messages.create(**asking(history, 1, tools=[TOOL]))
    turn = {"role": "assistant", "content": "I will look.", "reasoning_content": "Two cities."}
    turn["tool_calls"] = [
        {"id": call.id, "function": {"name": call.name, "arguments": call.input}} for call in calls
    ]
    history = [
        *QUESTION,
        turn,
        *({"role": "tool", "tool_call_id": call.id, "content": "Sleet"} for call in calls),
    ]
    history.append({"role": "user", "content": "So?"})
    same = await thinker.post("/v1/chat/completions", messages=history, tools=[WEATHER_TOOL], max_tokens=1)
    assert same["timings"]["prompt_n"] == 1


async def test_a_call_that_is_cut_short_still_has_an_object(thinker):
    call = '<tool_call>{"name": "weather", "arguments": {"city": "' + "x" * 100
    message = await thinker.anthropic.messages.create(
        **asking(max_tokens=80, tools=[TOOL], extra={"choice": [call]})
    )
    assert (message.stop_reason, message.content[0].input) == ("max_tokens", {})


async def test_errors_have_anthropics_shape(api):
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as caught:
        await api.anthropic.messages.create(stream=True, **asking([{"role": "user", "content": "a " * 3000}]))
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == (
        "error",
        "invalid_request_error",
    )
