"""`http_client`: the HTTP API with no socket, as SDKs and frameworks use it."""

import gc
import json
import socket
import threading
from contextvars import ContextVar

import anthropic
import anyio
import httpx2
import openai
import pydantic
import pydantic_ai
import pytest
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from callboard import Hooks, InvalidRequestError, SyncEngine, http_client
from callboard.testing import ScriptedEngine, tool_call
from tests.support.probes import assert_at_rest, until, wait_until

pytestmark = pytest.mark.anyio

USER = [{"role": "user", "content": "Hi"}]
ENDLESS = {"messages": USER, "ignore_eos": True, "stream": True}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = tool_call("weather", {"city": "Oslo"})


class Place(pydantic.BaseModel):
    city: str


class Record(Hooks):
    def __init__(self):
        self.requests, self.ends = [], []

    def on_request(self, request):
        self.requests.append(request)

    def on_end(self, request, event):
        self.ends.append(event)

    @property
    def cancelled(self):
        return [getattr(end, "cancelled", False) for end in self.ends] == [True]


@pytest.fixture(autouse=True)
def no_connections(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *arguments: pytest.fail("a socket was used"))


@pytest.fixture
def record():
    return Record()


def slow(record, seconds=0.01):
    return ScriptedEngine("word ", token_delay=seconds, hooks=record)


async def test_the_openai_sdk_streams_calls_a_tool_and_parses():
    async with ScriptedEngine(["One two", WEATHER, "Sunny", '{"city": "Oslo"}']) as engine:
        client = openai.AsyncOpenAI(http_client=http_client(engine), api_key="unused")
        chat, tools = (
            client.chat.completions,
            [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}],
        )
        async with await chat.create(model="any", messages=USER, stream=True) as stream:
            assert "".join([chunk.choices[0].delta.content or "" async for chunk in stream]) == "One two"
        message = (await chat.create(model="any", messages=USER, tools=tools)).choices[0].message
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "sun"}
        assert json.loads(message.tool_calls[0].function.arguments) == {"city": "Oslo"}
        answer = await chat.create(model="any", messages=[*USER, message, result], tools=tools)
        assert answer.choices[0].message.content == "Sunny"
        typed = await chat.parse(model="any", messages=USER, response_format=Place)
        assert typed.choices[0].message.parsed == Place(city="Oslo")


def test_the_blocking_anthropic_sdk_streams_calls_a_tool_and_parses():
    with SyncEngine(ScriptedEngine(["One two", WEATHER, "Sunny", '{"city": "Oslo"}'])) as engine:
        client = anthropic.Anthropic(http_client=http_client(engine), api_key="unused")
        asked, tools = {"model": "any", "max_tokens": 200}, [{"name": "weather", "input_schema": SCHEMA}]
        with client.messages.stream(messages=USER, **asked) as stream:
            assert "".join(stream.text_stream) == "One two"
        (call,) = client.messages.create(messages=USER, tools=tools, **asked).content
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "sun"}
        turns = [*USER, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        assert client.messages.create(messages=turns, tools=tools, **asked).content[0].text == "Sunny"
        assert client.messages.parse(messages=USER, output_format=Place, **asked).parsed_output.city == "Oslo"
        (model,) = client.models.list()
        assert (model.lifecycle, model.max_input_tokens) == ("active", engine.model.max_length)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_pydantic_ai_streams_calls_a_tool_parses_and_cancels(anyio_backend, record):
    def agent(engine, **options):
        provider = OpenAIProvider(http_client=http_client(engine), api_key="unused")
        return pydantic_ai.Agent(OpenAIChatModel("any", provider=provider), **options)

    def weather(city: str) -> str:
        cities.append(city)
        return "sun"

    cities = []
    async with ScriptedEngine(["One two", WEATHER, tool_call("final_result", {"city": "Oslo"})]) as engine:
        async with agent(engine).run_stream("Hi") as run:
            assert await run.get_output() == "One two"
        result = await agent(engine, tools=[weather], output_type=Place).run("Hi")
        assert (result.output, cities) == (Place(city="Oslo"), ["Oslo"])
    async with ScriptedEngine("word " * 5000, token_delay=0.01, hooks=record) as engine:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(agent(engine).run, "Hi")
            await until(lambda: any(slot.generated_tokens for slot in engine.status().slots))
            tasks.cancel_scope.cancel()
        await until(lambda: record.cancelled)


async def test_chunks_arrive_as_they_are_written_and_closing_cancels(record):
    async with slow(record) as engine, http_client(engine) as http:
        async with http.stream("POST", "/v1/chat/completions", json=ENDLESS) as response:
            chunks = response.aiter_raw()
            assert b'"content":"w' in await anext(chunks) and not record.ends
            await chunks.aclose()
        await until(lambda: record.cancelled)
        await assert_at_rest(engine)


@pytest.mark.parametrize("stream", [True, False])
async def test_cancelling_the_task_cancels(record, stream):
    async with slow(record) as engine, http_client(engine) as http:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(lambda: http.post("/v1/chat/completions", json=ENDLESS | {"stream": stream}))
            await until(lambda: any(slot.generated_tokens for slot in engine.status().slots))
            tasks.cancel_scope.cancel()
        await until(lambda: record.cancelled)


async def test_the_clients_timeout_cancels(record):
    async with slow(record, 1000) as engine, http_client(engine) as http:
        with pytest.raises(httpx2.ReadTimeout):
            await http.post("/v1/chat/completions", json=ENDLESS, timeout=0.05)
        await assert_at_rest(engine)
        assert not any(isinstance(end, Exception) or not end.cancelled for end in record.ends)


async def test_a_response_that_is_dropped_cancels(record):
    async with slow(record) as engine, http_client(engine) as http:
        await http.send(http.build_request("POST", "/v1/chat/completions", json=ENDLESS), stream=True)
        await until(lambda: gc.collect() < 0 or record.cancelled)


async def test_a_reader_that_stops_is_paused_and_holds_up_nobody():
    async with ScriptedEngine("word ", slots=1) as engine, http_client(engine) as http:
        async with http.stream("POST", "/v1/chat/completions", json=ENDLESS):
            await until(lambda: engine.status().paused)
            assert (await http.post("/v1/chat/completions", json={"messages": USER})).status_code == 200
        await assert_at_rest(engine)


@pytest.mark.parametrize("route", ["chat/completions", "messages", "responses"])
async def test_a_default_priority_and_tenant_yield_to_the_bodys(record, route):
    body = {"input": "Hi"} if route == "responses" else {"messages": USER, "max_tokens": 5}
    async with slow(record, 0) as engine, http_client(engine, priority=10, tenant="jobs") as http:
        for given in ({}, {"priority": None}, {"priority": 0, "tenant": "own"}):
            await http.post(f"/v1/{route}", json=body | given)
    assert [(each.priority, each.tenant) for each in record.requests] == [
        (10, "jobs"),
        (10, "jobs"),
        (0, "own"),
    ]


async def test_a_list_of_engines_and_the_other_routes():
    async with ScriptedEngine("Yes") as chat, ScriptedEngine(task="embed") as embedder:
        http = http_client([chat, embedder])
        assert (await http.post("/v1/embeddings", json={"input": "a"})).json()["data"][0]["embedding"]
        counted = (await http.post("/v1/chat/completions/input_tokens", json={"messages": USER})).json()
        assert counted["input_tokens"] == await chat.count_tokens(USER)
        assert (await http.post("/v1/chat/completions", content=b"{")).status_code == 400
        assert (await http.get("/nothing")).status_code == 404
    assert (await http.get("/health")).status_code == 503


def test_blocking_engines_serve_many_threads_each_on_its_own_loop():
    answers = []
    with SyncEngine(ScriptedEngine("Yes")) as chat, SyncEngine(ScriptedEngine(task="embed")) as embedder:
        client = openai.OpenAI(http_client=http_client([chat, embedder]), api_key="unused")

        def ask():
            vector = client.embeddings.create(model="any", input="a", dimensions=8).data[0].embedding
            answers.append((len(vector), client.responses.create(model="any", input="Hi").output_text))

        threads = [threading.Thread(target=ask) for _ in range(4)]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
    assert answers == [(8, "Yes")] * 4


def test_an_update_finds_its_blocking_engine_and_a_closed_one_hides_no_other(record):
    with SyncEngine(ScriptedEngine(task="embed")) as embedder, SyncEngine(slow(record)) as chat:
        http = http_client([embedder, chat])
        with http.stream("POST", "/v1/chat/completions", json=ENDLESS, headers={"x-request-id": "a"}):
            assert http.post("/update", json={"id": "a", "priority": 3}).json()["found"]
        embedder.close()
        assert http.get("https://elsewhere.example/api/v1/models").json()["data"]


async def test_closing_the_client_cancels(record):
    async with slow(record) as engine:
        async with http_client(engine) as http:
            response = await http.send(
                http.build_request("POST", "/v1/chat/completions", json=ENDLESS), stream=True
            )
        await until(lambda: record.cancelled)
        assert response.status_code == 200


async def test_hooks_see_the_callers_context():
    caller, seen = ContextVar("caller", default=None), []

    class Seeing(Hooks):
        def on_request(self, request):
            seen.append(caller.get())

    async with ScriptedEngine("Yes", hooks=Seeing()) as engine:
        caller.set("Ada")
        await http_client(engine).post("/v1/chat/completions", json={"messages": USER})
    assert seen == ["Ada"]


def test_a_blocking_stream_is_cancelled_by_closing_and_by_its_timeout(record):
    with SyncEngine(slow(record)) as engine, http_client(engine) as http:
        with http.stream("POST", "/v1/chat/completions", json=ENDLESS) as response:
            assert next(response.iter_lines()).startswith("data:") and not record.ends
        wait_until(lambda: record.cancelled)
        with pytest.raises(httpx2.ReadTimeout):
            http.post("/v1/chat/completions", json=ENDLESS | {"stream": False}, timeout=0.05)
        wait_until(lambda: all(slot.state == "idle" for slot in engine.status().slots))
        engine.close()
        with pytest.raises(httpx2.ConnectError, match="closed"):
            http.get("/health")


def test_mistakes_are_refused_at_once():
    with pytest.raises(TypeError, match="one kind"):
        http_client([ScriptedEngine(), SyncEngine(ScriptedEngine())])
    with pytest.raises(ValueError, match="no engine"):
        http_client([])
    with pytest.raises(InvalidRequestError, match="priority"):
        http_client(ScriptedEngine(), priority="low")
