"""What coding agents send, in each dialect, against the scripted engine."""

from contextlib import asynccontextmanager

import pytest

from callboard.testing import tool_call
from tests.support.dialects import CHAT, MESSAGES, RESPONSES, ask, call, calls_in, result, tool
from tests.support.http_clients import QUESTION, clients_of, conforms
from tests.support.sites import recording

pytestmark = pytest.mark.anyio

OSLO = tool_call("weather", {"city": "Oslo"})
HALF = '{"city": "two pin'


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@asynccontextmanager
async def scripted(*replies, **options):
    engine, prompts = recording(*replies, **options)
    async with engine, clients_of(engine) as api:
        yield api, prompts


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
async def test_history_is_never_refused_for_what_a_model_or_a_tool_wrote(path):
    whole = call(path, {"city": "Oslo"})
    greeting = {"role": "assistant", "content": "Welcome"}
    async with scripted("Fine.") as (api, prompts):
        for history, shown in [
            ([*QUESTION, call(path, HALF), result(path, "Bad JSON")], '{"city": "two pin"}'),
            ([*QUESTION, call(path, [1], name="no such/tool!"), result(path, "")], "no such/tool!"),
            ([*QUESTION, call(path, None, name=None), result(path, None)], "<tool_response>"),
            ([*QUESTION, whole, result(path, "cut \ud83e")], "cut \ufffd"),
            ([*QUESTION, whole, result(path, {"degrees": 3})], '{"degrees": 3}'),
            ([*QUESTION, whole, result(path, [{"type": "chart", "bars": 2}])], '"bars": 2'),
            ([*QUESTION, whole, result(path, [{"type": "document", "source": {}}])], "[document left out]"),
            ([*QUESTION, whole, *QUESTION], "(no result)"),
            ([result(path, "Sleet")], "Sleet"),
            ([greeting, *QUESTION, *QUESTION], "Welcome"),
        ]:
            await ask(api, path, history, tools=[tool(path)])
            assert shown in prompts[-1]


async def test_what_another_servers_own_tools_did_is_history_too():
    blocks = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": []},
        {"type": "redacted_thinking", "data": "x"},
        {"type": "text", "text": "Found it."},
    ]
    items = [
        {"type": "reasoning", "summary": [], "encrypted_content": "x"},
        {"type": "web_search_call", "id": "s", "status": "completed"},
        {"type": "local_shell_call", "call_id": "a", "action": {"command": ["ls"]}},
        {"type": "local_shell_call_output", "call_id": "a", "output": "Found it."},
    ]
    read = result(MESSAGES, "Found it.")
    read["content"].append({"type": "document", "source": {"type": "base64", "data": "JVBE"}})
    async with scripted("Fine.") as (api, prompts):
        history = [*QUESTION, {"role": "assistant", "content": blocks}, *QUESTION]
        await ask(api, MESSAGES, history, tools=[{"type": "web_search_20250305", "name": "web_search"}])
        await ask(api, MESSAGES, [*QUESTION, call(MESSAGES, {}), read])
        await ask(api, RESPONSES, [*QUESTION, *items])
        await ask(api, MESSAGES, [{"role": "user", "content": [{"type": "notice", "says": "Found it."}]}])
    assert ["Found it." in prompt for prompt in prompts] == [True] * 4
    assert '"name": "local_shell", "arguments": {"command": ["ls"]}' in prompts[2]


async def test_codex_gets_calls_back_under_its_own_names_and_keeps_its_cache():
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "definition": "start: /.+/"}}
    home = {"type": "namespace", "name": "home", "description": "The house.", "tools": [tool(RESPONSES)]}
    extra = {"type": "additional_tools", "role": "developer", "tools": [patch]}
    options = {"model": "any", "input": [extra, *QUESTION], "tools": [{"type": "web_search"}, home]}
    calls = tool_call("home__weather", {"city": "Oslo"}) + tool_call("patch", {"input": '+ "a"\n'})
    async with scripted(calls) as (api, prompts):
        whole = await api.openai.responses.create(**options)
        events = [event async for event in await api.openai.responses.create(stream=True, **options)]
        streamed = [conforms(event).item for event in events if event.type == "response.output_item.done"]
        for first, second in (whole.output, streamed):
            assert (first.type, first.namespace, first.name) == ("function_call", "home", "weather")
            assert (second.type, second.name, second.input) == ("custom_tool_call", "patch", '+ "a"\n')
        outputs = [
            {"type": f"{item.type}_output", "call_id": item.call_id, "output": "Done"} for item in streamed
        ]
        await api.openai.responses.create(**options | {"input": [*options["input"], *streamed, *outputs]})
    assert all(words in prompts[0] for words in ("The house.", "start: /.+/"))
    assert "web_search" not in prompts[0]
    assert prompts[2].replace("\n", "").startswith((prompts[0] + calls).replace("\n", ""))


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
async def test_the_billing_header_does_not_reach_the_prompt(path):
    header = "x-anthropic-billing-header: cc_version=2.1; cc_entrypoint=cli; cch=1a2b3;"
    blocks = [{"type": "text", "text": text} for text in (header, "Be brief; very.")]
    async with scripted("Fine.") as (api, prompts):
        for system in ("Be brief; very.", blocks, f"{header}\nBe brief; very.", f"{header}Be brief; very."):
            if path == MESSAGES:
                await ask(api, path, system=system)
            else:
                await ask(api, path, [{"role": "system", "content": system}, *QUESTION])
    assert prompts == prompts[:1] * 4


async def test_a_tool_that_claude_code_loads_is_described_where_it_is_loaded():
    search = tool(MESSAGES, "search")
    reference = {"type": "tool_reference", "tool_name": "weather"}
    addition = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "weather"}}
    async with scripted("Fine.", OSLO) as (api, prompts):
        await ask(api, MESSAGES, tools=[search])
        for loading in (result(MESSAGES, [reference]), {"role": "system", "content": [addition]}):
            history = [*QUESTION, call(MESSAGES, {}, "search"), loading]
            reply = await ask(api, MESSAGES, history, tools=[tool(MESSAGES, defer_loading=True), search])
            assert calls_in(reply) == [("weather", {"city": "Oslo"})]
            assert 'this function: {"name": "weather"' in prompts[-1]
            assert prompts[-1].startswith(prompts[0])


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
async def test_the_choice_of_tool_leaves_the_prompt_as_it_is(path):
    tools = [tool(path), tool(path, "time")]
    allowed = {"mode": "required", "tools": [tool(path, "time")]}
    choices = {
        CHAT: ["none", {"type": "allowed_tools", "allowed_tools": allowed}],
        RESPONSES: ["none", {"type": "allowed_tools", **allowed}],
        MESSAGES: [{"type": "none"}, {"type": "tool", "name": "time"}],
    }[path]
    async with scripted(OSLO, "No call.", tool_call("time", {"city": "Lima"}), OSLO) as (api, prompts):
        replies = [await ask(api, path, tools=tools, tool_choice=each) for each in (None, *choices)]
        assert [[name for name, _ in calls_in(each)] for each in replies] == [["weather"], [], ["time"]]
        assert prompts == prompts[:1] * 3
        body = {"input": QUESTION, "messages": QUESTION, "tools": tools, "tool_choice": choices[1]}
        assert "breaks the request's constraint" in (await api.http.post(path, json=body)).text


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
async def test_only_a_strict_tool_is_enforced(path):
    async with scripted(tool_call("weather", {"city": "Bonn"})) as (api, _):
        assert calls_in(await ask(api, path, tools=[tool(path)])) == [("weather", {"city": "Bonn"})]
        body = {"input": QUESTION, "messages": QUESTION, "tools": [tool(path, strict=True)]}
        assert "breaks the request's constraint" in (await api.http.post(path, json=body)).text


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
async def test_schemas_as_zod_and_pydantic_write_them_are_enforced(path):
    properties = {
        "side": {"anyOf": [{"not": {}}, {"enum": ["left", "right"]}]},
        "tags": {"type": "array", "items": {"type": "string", "format": "path"}, "uniqueItems": True},
        "step": {"type": "number", "multipleOf": 0.07},
    }
    arguments = {"side": "left", "tags": ["a", "b"], "step": 0.14}
    tools = [
        tool(path, "move", {"type": "object", "properties": properties}, strict=True),
        tool(path, "wait", {}),
    ]
    async with scripted(tool_call("move", arguments) + tool_call("wait")) as (api, _):
        assert calls_in(await ask(api, path, tools=tools)) == [("move", arguments), ("wait", {})]


@pytest.mark.parametrize("arguments", [HALF, "[1]}\n</tool_call>"])
async def test_a_broken_call_is_not_offered_as_one_to_run(arguments):
    options = {"model": "any", "messages": QUESTION, "max_tokens": 500, "tools": [tool(MESSAGES)]}
    async with scripted(f'<tool_call>\n{{"name": "weather", "arguments": {arguments}') as (api, _):
        whole = await api.anthropic.messages.create(**options)
        async with api.anthropic.messages.stream(**options) as stream:
            streamed = await stream.get_final_message()
        (item,) = (await ask(api, RESPONSES, tools=[tool(RESPONSES)]))["output"]
    assert [(each.stop_reason, each.content[0].input) for each in (whole, streamed)] == [
        ("max_tokens", {})
    ] * 2
    assert item["status"] == "incomplete"


async def test_a_reasoning_budget_closes_the_thought_and_usage_counts_it():
    async with scripted(f"<think>Task: {'hm ' * 50}</think>Rome. Task: none") as (api, _):
        chat = await ask(api, CHAT, reasoning_budget=20, stop=["Task:"])
        response = await ask(api, RESPONSES, reasoning_budget=20)
        message = await ask(api, MESSAGES, thinking={"type": "enabled", "budget_tokens": 20})
        free = await ask(api, CHAT, reasoning_budget=-1)
    assert chat["choices"][0]["message"]["content"] == "Rome. "
    spent = chat["usage"]["completion_tokens_details"]["reasoning_tokens"]
    assert 20 <= spent < 40 < 150 < free["usage"]["completion_tokens_details"]["reasoning_tokens"]
    assert response["usage"]["output_tokens_details"] == {"reasoning_tokens": spent}
    assert message["usage"]["output_tokens_details"] == {"thinking_tokens": spent}


@pytest.mark.parametrize(
    ("path", "counter", "field"),
    [
        (CHAT, "/v1/chat/completions/render", {"truncate": True}),
        (MESSAGES, "/v1/messages/count_tokens", {"truncate": True}),
        (RESPONSES, "/v1/responses/input_tokens", {"truncation": "auto"}),
    ],
)
async def test_a_long_conversation_is_truncated_in_the_clients_own_count(path, counter, field):
    history = []
    for number in range(12):
        history += [{"role": "user", "content": f"Turn {number}."}, call(path, {}), result(path, "x" * 40)]
        if path == RESPONSES:
            history.insert(-2, {"role": "assistant", "content": "One moment."})
        elif path == MESSAGES:
            history[-1]["content"] *= 2
    body = {"input": history, "messages": history, "max_tokens": 600, "system": "S", "instructions": "S"}
    async with scripted("Fine.", ctx_size=1500) as (api, prompts):
        error = (await api.http.post(path, json=body)).json()["error"]
        assert error["n_prompt_tokens"] > error["n_ctx"] == 1500
        reply = await api.post(path, **body, **field)
        first, *_ = await api.events(path, **body, **field)
        count = await api.post(counter, **body, **field)
    dropped = reply["dropped_messages"]
    assert dropped == first.get("message", first.get("response", first))["dropped_messages"] > 0
    assert prompts[0].partition("Turn")[2].startswith(history[dropped]["content"].removeprefix("Turn"))
    usage = reply["usage"]
    assert usage.get("prompt_tokens", usage.get("input_tokens")) == count.get(
        "input_tokens", len(count.get("token_ids", ()))
    )


async def test_labels_are_weighed_as_in_python():
    labels = ["spam", "not spam"]
    async with scripted("not spam") as (api, _):
        reply = await api.post("/v1/classify", messages=QUESTION, labels=labels, max_tokens=1)
        expected = await api.engine.classify(QUESTION, labels)
    assert [each["index"] for each in reply["results"]] == [1, 0]
    assert {each["label"]: each["probability"] for each in reply["results"]} == pytest.approx(expected)


async def test_a_tools_image_does_not_end_a_conversation_with_a_text_model():
    image = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    async with scripted("Fine.") as (api, prompts):
        await ask(api, RESPONSES, [*QUESTION, call(RESPONSES, {}), result(RESPONSES, [image])])
        assert "cannot see" in await api.refusal(RESPONSES, input=[{"role": "user", "content": [image]}])
    assert "[image left out]" in prompts[0]
