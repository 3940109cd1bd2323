"""What requests hold, at the doors and in the engine, and when they let go of it."""

import gc
import json
import tracemalloc
from contextlib import AsyncExitStack

import pytest

from callboard import ContextOverflowError, Limits, OverloadedError
from callboard.actors.ingress import budget
from callboard.actors.ingress.preparation import PreparationQueue, Unprepared
from callboard.actors.ingress.serving.arriving import ALWAYS_ROOM_BYTES
from callboard.actors.result_queue.delivery import MAX_HELD_ONE_BY_ONE
from callboard.engine.fair import Flow
from callboard.engine.grammar.matching import PAUSED_CONSTRAINT_BYTES
from callboard.protocols import Complete, Delta, Done
from callboard.protocols.dialects.encoding import OneByOne, json_pieces
from callboard.protocols.sizes import logprob_bytes
from callboard.testing import ScriptedEngine
from tests.measure.memory import UPGRADE, saying, text_frame_head
from tests.support.peers import TRANSPORTS, dial, http_client, peer
from tests.support.probes import Stop, admission_of, events_until_ended, stepper_of, until
from tests.support.serving import serving, serving_one_service

pytestmark = pytest.mark.anyio

MIB = 2**20
SCORED = {"prompt": "a" * 1500, "echo": True, "logprobs": 100, "max_tokens": 0}
ENDLESS = {"prompt": "a", "max_tokens": 20_000, "ignore_eos": True}


def stopped_decoding(engine):
    return Stop(stepper_of(engine).backend, "decode")


async def test_large_requests_leave_room_for_ordinary_ones():
    engine = ScriptedEngine("x", slots=1, limits=Limits(max_held_bytes=8 * MIB))
    async with engine, engine.connect() as channel:
        decoding, large = stopped_decoding(engine), ["a" * 30_000] * 5
        for number in range(4):
            await channel.send(Complete(id=str(number), prompt=large))
        await until(lambda: all(opened.open_tasks for opened in admission_of(engine).requests.values()))
        with pytest.raises(OverloadedError, match=r"requests of over .* `max_held_bytes`"):
            await engine.complete(large)
        await channel.send(Complete(id="ordinary", prompt="a" * 30_000))
        decoding.resume()
        events = await events_until_ended(channel, "ordinary", *"0123")
    assert {name: each[-1] for name, each in events.items() if not isinstance(each[-1], Done)} == {}


async def test_results_that_nobody_reads_end_no_ordinary_answer():
    engine = ScriptedEngine("x", limits=Limits(max_held_bytes=8 * MIB))
    async with engine, engine.connect() as unread:
        # Or it would write on while its end is on the way, and might fill the whole budget.
        too_many = 7.25 * MIB / logprob_bytes(100)
        decoding = Stop(stepper_of(engine).backend, "decode", lambda rows: rows[0].start > too_many)
        await unread.send(Complete(id="heavy", logprobs=100, **ENDLESS))
        await until(lambda: admission_of(engine).budget.held > MIB)
        await until(lambda: all(opened.failure for opened in admission_of(engine).requests.values()))
        await until(lambda: stepper_of(engine).gate.has_mail or not admission_of(engine).requests)
        decoding.resume()
        await until(lambda: not admission_of(engine).requests)
        assert admission_of(engine).budget.held > budget.HEADROOM * budget.LARGE_SHARE * 8 * MIB
        assert len((await engine.complete(**ENDLESS | {"max_tokens": 1100})).text) == 1100
        assert "`max_held_bytes`" in (await events_until_ended(unread, "heavy"))["heavy"][-1].message


async def test_a_reader_that_stays_away_has_few_requests_begun_and_they_count():
    begun = []
    async with ScriptedEngine(lambda prompt: begun.append(prompt) or "a" * 1200) as engine:
        admission, names = admission_of(engine), [str(number) for number in range(200)]
        async with engine.connect() as channel:
            decoding = stopped_decoding(engine)
            for name in names:
                await channel.send(Complete(id=name, prompt=name, regex="a+"))
            await until(lambda: engine.status().queue == 200 - engine.model.slots)
            decoding.resume()
            await until(lambda: engine.status().queue == 200 and engine.status().phase == "idle")
            assert MAX_HELD_ONE_BY_ONE < len(begun) < 150
            assert admission.budget.held > MAX_HELD_ONE_BY_ONE * PAUSED_CONSTRAINT_BYTES
            for name in names[:-1]:
                channel.cancel(name)
            await until(lambda: len(admission.requests) == 1)
            assert admission.budget.held < 2 * MIB
            events = await events_until_ended(channel, *names)
        assert "".join(event.text for event in events["199"] if isinstance(event, Delta)) == "a" * 1200
        assert not admission.budget.held


async def test_a_response_counts_until_it_has_been_sent():
    body = json.dumps(SCORED | {"n": 8}).encode()
    async with ScriptedEngine() as engine, serving(engine) as doors:
        admission = admission_of(engine)
        async with await dial(doors.url) as stream:
            head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
            await stream.send(head % len(body) + body)
            assert (await stream.receive()).startswith(b"HTTP/1.1 200")
            assert not admission.requests and admission.budget.held > 100 * MIB
        await until(lambda: not admission.budget.held)


async def test_a_long_response_is_the_same_whole_streamed_and_on_a_socket():
    async with ScriptedEngine() as engine, serving(engine) as doors, http_client(doors) as http:
        expected = [entry.logprob for entry in (await engine.complete(**SCORED)).choices[0].logprobs]
        whole = await http.post("/v1/completions", json=SCORED)
        assert "content-length" not in whole.headers
        streamed = await http.post("/v1/completions", json=SCORED | {"stream": True})
        for payload in (whole.json(), json.loads(streamed.text.partition("\n")[0].removeprefix("data: "))):
            logprobs = payload["choices"][0]["logprobs"]
            assert logprobs["token_logprobs"] == expected and len(logprobs["top_logprobs"]) == 1500
        async with peer(doors, "tcp-msgpack") as frontend:
            await frontend.send(type="complete", id="a", **SCORED)
            deltas = [event for event in await frontend.until("done") if event["type"] == "delta"]
            await until(lambda: not admission_of(engine).budget.held)
        assert len(deltas) > 1 and "".join(delta.get("text", "") for delta in deltas) == SCORED["prompt"]
        assert [entry["logprob"] for delta in deltas for entry in delta["logprobs"]] == expected


def test_text_is_not_taken_for_the_place_of_a_list():
    payload = {"\0": "\0", "lists": OneByOne(lambda n: [OneByOne(str, range(n)), "\0"], [0, 2])}
    expected = {"\0": "\0", "lists": [[[], "\0"], [["0", "1"], "\0"]]}
    assert json.loads(b"".join(json_pieces(payload))) == expected


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_unfinished_frames_are_bounded_together_and_the_connection_goes_on(transport):
    engine = ScriptedEngine("x", limits=Limits(max_body_bytes=200_000))
    large = {"type": "complete", "id": "large", "prompt": "a", "cache_salt": "a", "junk": "a" * 190_000}
    async with engine, serving_one_service(engine) as (doors, arriving), peer(doors, transport) as frontend:
        async with AsyncExitStack() as stalled:
            for _ in range(8):
                await (await stalled.enter_async_context(peer(doors))).stream.send(b" " * 199_000)
            await until(lambda: arriving.held >= 8 * 199_000)
            await frontend.send(**large)
            refusal = await frontend.receive()
            assert (refusal["id"], refusal["code"]) == ("large", "overloaded")
            await frontend.send(type="complete", id="small", prompt="a")
            assert (await frontend.until("done", "failed"))[-1]["type"] == "done"
        await until(lambda: arriving.held < ALWAYS_ROOM_BYTES)
        await frontend.send(**large)
        assert (await frontend.until("done", "failed"))[-1].get("code") != "overloaded"


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_websocket_frame_counts_before_it_is_whole(anyio_backend):
    hello = b'{"type": "hello"}'
    async with ScriptedEngine() as engine, serving_one_service(engine) as (doors, arriving):
        async with await dial(doors.url) as stream:
            await stream.send(UPGRADE)
            await stream.receive()
            await stream.send(text_frame_head(len(hello)) + hello + text_frame_head(MIB + 1) + b" " * MIB)
            await until(lambda: arriving.held == MIB)
        await until(lambda: not arriving.held)


@pytest.mark.parametrize("transport", ["tcp-json", "tcp-msgpack"])
async def test_a_large_frame_that_stalls_is_dropped_and_the_connection_goes_on(transport):
    engine = ScriptedEngine("x", limits=Limits(max_send_seconds=1))
    async with engine, serving(engine) as doors, peer(doors, transport) as frontend:
        sent, send = [], frontend.stream.send

        async def keep(data):
            sent.append(data)

        frontend.stream.send = keep
        await frontend.send(type="complete", id="stalled", prompt="a" * 100_000)
        await frontend.send(type="complete", id="next", prompt="a")
        await send(sent[0][:-10])
        refusal = await frontend.receive()
        assert (refusal["id"], refusal["code"]) == ("stalled", "timeout")
        await send(sent[0][-10:] + sent[1])
        assert (await frontend.until("done", "failed"))[-1]["id"] == "next"


async def test_frontends_that_read_nothing_do_not_keep_the_room_for_frames():
    engine = ScriptedEngine(limits=Limits(max_body_bytes=1_100_000, max_send_seconds=1))
    async with engine, serving_one_service(engine) as (doors, arriving), AsyncExitStack() as opened:
        frontends = [await opened.enter_async_context(peer(doors, "unix-json")) for _ in range(5)]
        for frontend in frontends:
            await frontend.send(type="tokenize", id="first", input="a" * 200_000)
            await frontend.reader.receive(1)
        for frontend in frontends:
            await frontend.send(type="tokenize", id="second", input="a" * 1_000_000)
        await until(lambda: arriving.is_crowded)
        await until(lambda: not arriving.is_crowded)
        ends = []
        for frontend in frontends:
            await frontend.receive_frame()
            ends += [(await frontend.until("done", "failed"))[-1] for _ in range(2)]
        assert {(end["id"], end.get("code")) for end in ends} == {
            ("first", None),
            ("second", None),
            ("second", "overloaded"),
        }


@pytest.mark.parametrize(
    "fields",
    [
        saying("a" * 4 * MIB),
        saying("a", extra="a" * 4 * MIB),
        saying("a", extra="a" * 4 * MIB) | {"regex": "("},
        saying("a", extra="a" * 4 * MIB) | {"temperature": "hot"},
        saying("a", extra="a" * 4 * MIB) | {"logprobs": True, "top_logprobs": 100, "n": 128, "timeout": 1e-6},
    ],
    ids=["too long", "answered", "refused on a worker", "refused at the door", "timed out"],
)
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_text_of_an_ended_request_does_not_wait_for_the_collector(anyio_backend, fields):
    body = json.dumps(fields).encode()
    head = b"POST /v1/chat/completions HTTP/1.0\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body)
    async with ScriptedEngine("x") as engine, serving(engine) as doors, AsyncExitStack() as cleanup:
        cleanup.callback(gc.enable)
        cleanup.callback(tracemalloc.stop)
        gc.disable()
        tracemalloc.start()
        for _ in range(3):
            async with await dial(doors.url) as stream:
                await stream.send(head + body)
                assert [chunk async for chunk in stream]
        # An idle thread may keep its last result.
        await until(lambda: tracemalloc.get_traced_memory()[0] < 10 * MIB)


def test_large_requests_are_prepared_a_few_at_once_and_leave_room_for_more_urgent_ones():
    queue = PreparationQueue(lambda tenant: 1)
    for serial, (tenant, size) in enumerate([("a", 30 * MIB), ("b", 2 * MIB), ("c", 100)]):
        queue.add(serial, Unprepared(Flow(0, tenant), size))
    assert list(iter(queue.begin_quantum, None)) == [0, 2]
    for serial, size in ((3, 2 * MIB), (4, 2 * MIB), (5, 30 * MIB), (6, 100)):
        queue.add(serial, Unprepared(Flow(-serial, ""), size))
        assert queue.begin_quantum() == serial
    queue.add(7, Unprepared(Flow(-7, ""), 30 * MIB))
    assert queue.begin_quantum() is None
    queue.end_quantum(0, 0.02)
    assert list(iter(queue.begin_quantum, None)) == [7]


@pytest.mark.parametrize("truncate", [False, True])
async def test_a_chat_that_is_far_too_long_is_not_tokenised_whole(monkeypatch, truncate):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {"a": "a" * 4 * MIB}}}
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": [call]}]
    messages.append({"role": "tool", "tool_call_id": "1", "content": "a"})
    async with ScriptedEngine("x") as engine:
        vocabulary, lengths = engine._system.actors.ingress._runtime.preparer._vocabulary, []
        tokenize = vocabulary.tokenize
        monkeypatch.setattr(
            vocabulary, "tokenize", lambda text, **flags: lengths.append(len(text)) or tokenize(text, **flags)
        )
        with pytest.raises(ContextOverflowError, match="at least"):
            await engine.chat(messages, truncate=truncate)
    assert max(lengths) < MIB
