"""How an HTTP request ends early: disconnects, timeouts, overload and an engine that stops."""

import json
import socket
from contextlib import asynccontextmanager

import anthropic
import anyio
import anyio.abc
import openai
import pytest

from callboard import Engine, Limits
from tests.conftest import CHAT_MODEL
from tests.support.http_clients import PATIENCE, QUESTION, clients_of, events_in, until

pytestmark = pytest.mark.anyio

ROUTES = ["/v1/chat/completions", "/v1/completions", "/completion", "/v1/messages", "/v1/responses"]


def body_for(path, **options):
    content = {"input": "Hi"} if path == "/v1/responses" else {"prompt": "Hi", "messages": QUESTION}
    return {**content, "ignore_eos": True, **options}


@pytest.fixture(scope="module")
async def api(engine):
    async with clients_of(engine, ping_interval=None) as clients:
        yield clients


@asynccontextmanager
async def sent(api, path, body, missing_bytes=0):
    """Sends a request on a connection of its own, and drops the connection at the end of the block."""
    content = json.dumps(body).encode()
    head = (
        f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(content) + missing_bytes}\r\n\r\n"
    )
    # The server shares this loop, so its wait for the head cannot run out between these two lines.
    plain = socket.create_connection(("127.0.0.1", api.port))
    plain.sendall(head.encode() + content)
    async with await anyio.abc.SocketStream.from_socket(plain) as connection:
        yield connection


def busy(api):
    return sum(slot.state != "idle" for slot in api.engine.status().slots)


@asynccontextmanager
async def every_slot_taken(api):
    await until(lambda: not busy(api))
    async with sent(api, "/completion", body_for("/completion", n=4, tenant="holder")):
        await until(lambda: busy(api) == 4)
        yield
    await until(lambda: not busy(api))


def cancelled(api):
    registry = api.engine._system.metrics.registry
    return registry.get_sample_value("callboard_requests_total", {"outcome": "cancelled"}) or 0


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", [[5], [5] * 1900], ids=["generating", "prefill"])
async def test_a_disconnect_cancels(api, stream, prompt):
    before = cancelled(api)
    async with sent(api, "/v1/completions", {"prompt": prompt, "ignore_eos": True, "stream": stream}):
        await until(lambda: busy(api))
        assert any(slot["is_processing"] for slot in (await api.http.get("/slots")).json())
    await until(lambda: cancelled(api) == before + 1 and not busy(api))


async def test_a_disconnect_cancels_a_queued_request(api):
    before = cancelled(api)
    async with every_slot_taken(api):
        async with sent(api, "/v1/messages", body_for("/v1/messages", priority=100)):
            await until(lambda: api.engine.status().queue == 1)
        await until(lambda: cancelled(api) == before + 1 and not api.engine.status().queue)


async def test_a_timeout_before_any_output_is_a_status_and_urgent_work_goes_ahead(api):
    async with every_slot_taken(api):
        assert (await api.http.get("/slots?fail_on_no_slot=1")).status_code == 503
        for path in ROUTES:
            for stream in (False, True):
                response = await api.http.post(
                    path, json=body_for(path, stream=stream, timeout=0.02, priority=100)
                )
                assert (response.status_code, response.headers["x-should-retry"]) == (504, "false")
                assert "timeout" in response.json()["error"]["message"]
        assert (await api.post("/completion", prompt="Hi", n_predict=1, priority=-1))["tokens_predicted"] == 1


async def test_a_timeout_after_pings_is_a_legal_finish_reason(api):
    async def ending(path):
        response = await pinged.http.post(path, json=body_for(path, stream=True, timeout=0.3, priority=100))
        assert response.text.startswith(":\n\n")
        endings[path] = events_in(response.text)

    endings = {}
    async with (
        clients_of(api.engine, ping_interval=0.001) as pinged,
        every_slot_taken(api),
        anyio.create_task_group() as tasks,
    ):
        for path in ROUTES:
            tasks.start_soon(ending, path)
    chat, completion, llama, messages, responses = (endings[path] for path in ROUTES)
    for chunk, done in (chat, completion):
        assert (chunk["choices"][0]["finish_reason"], done) == ("length", "[DONE]")
    assert llama[0]["stop_type"] == "limit"
    assert [event["type"] for event in messages] == ["message_start", "message_delta", "message_stop"]
    assert messages[1]["delta"]["stop_reason"] == "max_tokens"
    assert responses[-1]["type"] == "response.incomplete"


async def test_a_full_queue_is_a_503_and_a_slow_body_a_408(anyio_backend):
    limits = Limits(max_queue=1, max_send_seconds=1)
    async with (
        Engine(CHAT_MODEL, ctx_size=2048, threads=1, limits=limits) as engine,
        clients_of(engine) as api,
    ):
        async with sent(api, "/completion", body_for("/completion")):
            await until(lambda: busy(api))
            response = await api.http.post("/v1/messages", json=body_for("/v1/messages", stream=True))
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
        assert response.json()["error"]["type"] == "overloaded_error"
        async with sent(api, "/completion", {}, missing_bytes=1) as connection:
            with anyio.fail_after(PATIENCE):
                assert (await connection.receive()).startswith(b"HTTP/1.1 408")


# The SDKs drop unfinished async generators when a stream fails, which trio warns of.
@pytest.mark.parametrize("anyio_backend", ["asyncio"], scope="module")
async def test_an_engine_that_stops_mid_stream_sends_each_dialects_error(tiny):
    async with Engine(tiny(), ctx_size=16384, threads=1) as engine, clients_of(engine) as api:
        options = {"model": "any", "stream": True, "extra_body": {"temperature": 0}}
        streams = [
            await api.openai.chat.completions.create(messages=QUESTION, **options),
            await api.openai.responses.create(input="Hi", **options),
            await api.anthropic.messages.create(messages=QUESTION, max_tokens=4000, **options),
        ]
        async with api.http.stream(
            "POST", "/completion", json=body_for("/completion", stream=True)
        ) as response:
            await engine.aclose()
            assert events_in((await response.aread()).decode())[-1]["error"]["type"] == "unavailable_error"
        for stream in streams:
            with pytest.raises((openai.APIError, anthropic.APIError), match="the engine is closed"):
                async for _ in stream:
                    pass
        for response in (
            await api.http.get("/health"),
            await api.http.post("/completion", json={"prompt": "a"}),
        ):
            assert (response.status_code, response.json()["error"]["message"]) == (
                503,
                "the engine is closed",
            )
