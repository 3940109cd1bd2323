"""The protocol over each transport. Answers come from the real model, and limits are met with a scripted one."""

import os
import shutil

import anyio
import jsonschema
import pytest

from callboard import Limits
from callboard.protocols.schema import protocol_schema
from callboard.testing import ScriptedEngine
from tests.conftest import ROOT
from tests.support.peers import TRANSPORTS, dial, eventually, is_idle, peer, read_to_end
from tests.support.serving import serving

pytestmark = pytest.mark.anyio
every_transport = pytest.mark.parametrize("transport", TRANSPORTS)
every_door = pytest.mark.parametrize("transport", ["tcp-json", "unix-msgpack", "ws-json"])
ENDLESS = {"type": "complete", "prompt": "Once upon a time", "ignore_eos": True}
NODE_FRONTEND = ROOT / "examples" / "node_frontend.mjs"


@pytest.fixture
async def doors(engine):
    async with serving(engine) as served:
        yield served
    await eventually(lambda: is_idle(engine))


@every_transport
async def test_many_requests_share_a_connection(engine, doors, transport):
    options = {"max_tokens": 3, "temperature": 0}
    prompts = {"a": "One, two, three,", "b": "The capital of France is"}
    async with peer(doors, transport) as frontend:
        for name, prompt in prompts.items():
            await frontend.send(type="complete", id=name, prompt=prompt, seed=None, novelty=1, **options)
        events = await frontend.until("done") + await frontend.until("done")
    texts = {name: "".join(e.get("text", "") for e in events if e["id"] == name) for name in prompts}
    assert "four" in texts["a"] and "Paris" in texts["b"]


async def test_every_kind_of_event_fits_the_schema(doors):
    async with peer(doors, hello=False) as frontend:
        await frontend.send(type="hello")
        await frontend.send(type="subscribe", status=True, steps=True)
        await frontend.send(type="cancel", id="none")
        await frontend.send(type="nonsense")
        await frontend.send(type="tokenize", id="t", input="é")
        await frontend.send(type="complete", id="a", prompt="Hi", max_tokens=3, progress=True, logprobs=1)
        events = await frontend.until("done") + await frontend.until("done")
    definitions = protocol_schema()["$defs"]
    validator = jsonschema.Draft202012Validator({"$ref": "#/$defs/Event", "$defs": definitions})
    kinds = {each["$ref"].rpartition("/")[2].lower() for each in definitions["Event"]["anyOf"]}
    assert {event["type"] for event in events} == kinds
    for event in events:
        validator.validate(event)


@every_door
async def test_cancel_is_acknowledged_and_reaches_no_other_connection(doors, transport):
    async with peer(doors, transport) as owner, peer(doors, transport) as other:
        await owner.send(id="a", **ENDLESS)
        await owner.until("delta")
        await other.send(type="cancel", id="a")
        assert await other.receive() == {"type": "acknowledged", "id": "a", "found": False}
        await other.send(type="tokenize", id="a", input="Hi")
        assert [event["type"] for event in await other.until("done")] == ["tokenized", "done"]
        await owner.send(type="cancel", id="a")
        acknowledged, finished, _ = [event for event in await owner.until("done") if event["type"] != "delta"]
    assert acknowledged["found"] and finished["finish_reason"] == "cancelled"


@every_door
async def test_closing_cancels(engine, doors, transport, caplog):
    caplog.set_level("INFO", "callboard")
    async with peer(doors, transport) as frontend:
        await frontend.send(id="a", **ENDLESS)
        await frontend.until("delta")
    await eventually(lambda: any(hasattr(record, "outcome") for record in caplog.records))
    assert [record.outcome for record in caplog.records if hasattr(record, "outcome")] == ["cancelled"]
    await eventually(lambda: not doors.server.connections)


@every_transport
async def test_bad_messages_leave_other_requests_alone(transport):
    engine = ScriptedEngine("x", token_delay=600, limits=Limits(max_body_bytes=20_000))
    async with engine, serving(engine) as doors, peer(doors, transport) as frontend:
        await frontend.send(type="complete", id="open", prompt="Hi")
        await frontend.until("accepted")

        async def refusal(sending):
            await sending
            failure = await frontend.receive()
            return failure["id"], failure["code"]

        assert await refusal(frontend.send_frame(b"{oops")) == (None, "invalid_request")
        assert await refusal(frontend.send(type="dance", id="b")) == ("b", "invalid_request")
        assert await refusal(frontend.send(type="complete", id="open")) == (None, "invalid_request")
        assert await refusal(frontend.send(type="complete", id="open", prompt="")) == (
            None,
            "invalid_request",
        )
        for size in (20_000, 3_000_000):
            assert await refusal(frontend.send(type="complete", id="c", prompt="x" * size)) == (
                "c",
                "too_large",
            )
        await frontend.send(type="cancel", id="open")
        assert (await frontend.until("done"))[0] == {"type": "acknowledged", "id": "open", "found": True}


@every_door
@pytest.mark.parametrize(
    ("first", "code"),
    [
        ({"type": "hello", "version": 2, "api_key": "k"}, "unsupported"),
        ({"type": "subscribe"}, "invalid_request"),
        ({"type": "hello"}, "unauthorized"),
        ({"type": "hello", "api_key": "é"}, "unauthorized"),
        ({"type": "hello", "api_key": "k", "more": "x" * 100_000}, "invalid_request"),
    ],
)
async def test_a_bad_handshake_ends_the_connection(engine, transport, first, code):
    async with serving(engine, api_key="k") as doors, peer(doors, transport, hello=False) as frontend:
        await frontend.send(**first)
        assert (await frontend.receive())["code"] == code
        assert await frontend.receive() is None


@pytest.mark.parametrize("transport", ["tcp-json", "unix-json", "ws-json"])
async def test_hello_must_come_in_time(transport):
    engine = ScriptedEngine(limits=Limits(max_send_seconds=0.3))
    async with engine, serving(engine) as doors, peer(doors, transport, hello=False) as frontend:
        assert (await frontend.receive())["code"] == "timeout"
        assert await frontend.receive() is None


async def test_an_http_request_cannot_drive_the_protocol_port(doors):
    body = b'\n{"type":"hello"}\n{"type":"tokenize","id":"a","input":"Hi"}\n'
    async with await dial(doors.tcp) as stream:
        await stream.send(b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
        (answer,) = (await read_to_end(stream)).splitlines()
    assert b"must be `hello`" in answer


@every_door
async def test_a_closing_engine_ends_requests_and_then_the_connection(transport):
    engine = ScriptedEngine("x", token_delay=600)
    async with engine, serving(engine) as doors, peer(doors, transport) as frontend:
        await frontend.send(type="complete", id="a", prompt="Hi")
        await frontend.until("accepted")
        await engine.aclose()
        endings = [(await frontend.until("failed"))[-1] for _ in range(2)]
        assert [(each["id"], each["code"]) for each in endings] == [
            ("a", "unavailable"),
            (None, "unavailable"),
        ]
        assert await frontend.receive() is None


@pytest.mark.parametrize("transport", ["tcp-json", "unix-json"])
async def test_a_frontend_that_never_reads_is_no_longer_read(transport):
    async with ScriptedEngine() as engine, serving(engine) as doors, peer(doors, transport) as deaf:
        for number in range(5000):
            with anyio.move_on_after(0.3) as stalled:
                await deaf.send(type="tokenize", id=str(number), input="word " * 1000, padding=" " * 20_000)
            if stalled.cancelled_caught:
                break
        assert stalled.cancelled_caught
        async with peer(doors) as other:
            await other.send(type="tokenize", id="a", input="Hi")
            assert (await other.receive())["type"] == "tokenized"
        await deaf.stream.aclose()
        await eventually(lambda: not doors.server.connections)


@pytest.mark.skipif(not shutil.which("node"), reason="Node.js is not installed")
async def test_the_node_frontend(engine, anyio_backend):
    async with serving(engine, api_key="secret") as doors:
        address = doors.tcp if anyio_backend == "asyncio" else doors.unix
        questions = ["What is the capital of France? Answer in one word.", "long " * 3000]
        command = ["node", NODE_FRONTEND, address, *questions]
        answered = await anyio.run_process(
            command, env={**os.environ, "CALLBOARD_API_KEY": "secret"}, check=False
        )
        refused = await anyio.run_process(command, check=False)
    _, first, second = answered.stdout.decode().split("> ")
    assert "Paris" in first and "tokens]" in first and "context_overflow" in second
    assert refused.returncode == 1 and b"unauthorized" in refused.stderr
