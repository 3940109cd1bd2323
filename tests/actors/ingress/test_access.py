"""Keys, origins, host names and the limits on connections. None of it depends on what a model says."""

import os
import socket
import stat
import threading
from contextlib import AsyncExitStack, asynccontextmanager
from tempfile import TemporaryDirectory

import anyio
import httpx
import pytest
from fastapi import FastAPI
from websockets.exceptions import InvalidStatus

from callboard import Client, Limits, create_app
from callboard.actors.ingress.serving.listening import listen_on_unix
from callboard.testing import ScriptedEngine
from tests.support.peers import dial, eventually, is_idle, peer, read_to_end
from tests.support.serving import serving

pytestmark = pytest.mark.anyio
# On trio, these are the business of the ASGI server that the user chose.
our_http_server = pytest.mark.parametrize("anyio_backend", ["asyncio"], scope="module")
OTHER_SITE = "https://other.example"
COMPLETION = b'{"prompt": "Hi"}'


@asynccontextmanager
async def served(limits=None, **options):
    engine = ScriptedEngine("Hello", limits=limits)
    async with engine, serving(engine, **options) as doors, http_client(doors.url) as http:
        yield doors, http


def http_client(url, **options):
    return httpx.AsyncClient(base_url=url, trust_env=False, verify=False, timeout=60, **options)


async def test_the_key_guards_every_route_but_health_and_the_page():
    async with served(api_key="sécret") as (_, http):
        for path in ("/", "/health", "/v1/health", "/static/index.html"):
            assert (await http.get(path)).status_code == 200
        for path in ("/slots", "/metrics", "/props", "/v1/models", "/ws", "/health/x", "/static", "/unknown"):
            assert (await http.get(path)).status_code == 401
        assert (await http.get("/static/%2e%2e/slots")).status_code == 404
        assert (await http.post("/completion", content=COMPLETION)).status_code == 401
        for name, value, status in [
            ("authorization", "Bearer sécret", 200),
            ("authorization", "bearer sécret", 200),
            ("x-api-key", "sécret", 200),
            ("authorization", "sécret", 401),
            ("authorization", "Bearer sécre", 401),
            ("x-api-key", "", 401),
        ]:
            assert (await http.get("/v1/models", headers={name: value.encode()})).status_code == status
        assert (await http.post("/v1/messages")).json()["error"]["type"] == "authentication_error"


async def test_a_websocket_may_have_its_key_in_a_header():
    headers = {"authorization": "Bearer k"}
    async with (
        served(api_key="k") as (doors, _),
        peer(doors, "ws-json", additional_headers=headers) as frontend,
    ):
        await frontend.send(type="subscribe")
        assert (await frontend.receive())["type"] == "status"


async def test_a_refusal_reaches_a_client_that_is_still_sending():
    async with served(api_key="k") as (doors, http):
        response = await http.post("/v1/completions", content=b" " * 8_000_000)
        assert (response.status_code, response.headers["connection"]) == (401, "close")
        await eventually(lambda: not doors.server.connections)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": OTHER_SITE, "content-type": "text/plain"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://localhost:3000", "host": "localhost:8080"}, 403),
        ({"origin": "http://rebound.example:8080", "host": "rebound.example:8080"}, 403),
        ({"host": "rebound.example", "x-forwarded-host": "localhost"}, 403),
        ({"host": "localhost.rebound.example"}, 403),
        ({"origin": "http://localhost:8080", "host": "localhost:8080"}, 200),
        ({"origin": "http://[::1]:8080", "host": "[::1]:8080"}, 200),
        ({"host": "replica-0:8080"}, 200),
        ({"host": "host.docker.internal:8080"}, 200),
        ({"origin": "https://llm.example", "host": "LLM.example"}, 200),
        ({"origin": "https://front.example", "x-forwarded-host": "front.example"}, 200),
        ({"origin": "https://front.example", "sec-fetch-site": "same-origin"}, 200),
    ],
)
async def test_other_sites_are_kept_out_and_proxies_are_not(headers, status):
    async with served(allowed_hosts=["llm.example"]) as (_, http):
        response = await http.post("/v1/completions", content=COMPLETION, headers=headers)
    assert response.status_code == status
    assert "access-control-allow-origin" not in response.headers


async def test_a_server_with_a_key_answers_to_any_name():
    async with served(api_key="k") as (_, http):
        assert (
            await http.get("/v1/models", headers={"host": "a.example", "x-api-key": "k"})
        ).status_code == 200


async def test_on_a_network_address_only_browsers_are_asked_for_a_known_name():
    engine = ScriptedEngine()
    # In memory: the address is only what the app is told that it listens on.
    transport = httpx.ASGITransport(create_app(engine))
    router, page = {"host": "gpu.example"}, {"host": "gpu.example", "origin": "http://gpu.example"}
    async with engine, http_client("http://192.0.2.1", transport=transport) as http:
        assert [(await http.get("/slots", headers=each)).status_code for each in (router, page)] == [200, 403]


async def test_another_sites_websocket_is_refused():
    async with served() as (doors, _):
        with pytest.raises(InvalidStatus, match="403"):
            await peer(doors, "ws-json", origin=OTHER_SITE).__aenter__()
        async with peer(doors, "ws-json", origin=doors.url):
            pass


async def test_an_allowed_origin_gets_cors():
    async with served(api_key="k", allowed_origins=[f"{OTHER_SITE}/"]) as (_, http):
        asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
        preflight = await http.options("/v1/completions", headers={"origin": OTHER_SITE, **asking})
        keyless = await http.post("/v1/completions", headers={"origin": OTHER_SITE})
        stranger = await http.get("/slots", headers={"origin": "https://third.example", "x-api-key": "k"})
    assert [each.status_code for each in (preflight, keyless, stranger)] == [200, 401, 403]
    assert {each.headers["access-control-allow-origin"] for each in (preflight, keyless)} == {OTHER_SITE}


@pytest.mark.parametrize(
    "options", [{"api_key": ""}, {"allowed_origins": ["a.example"]}, {"ping_interval": 0}]
)
def test_bad_settings_are_refused(options):
    with pytest.raises(ValueError):
        create_app(ScriptedEngine(), **options)


async def test_the_app_mounts_under_a_prefix_before_its_engine_starts():
    engine, host = ScriptedEngine("Hello"), FastAPI()
    host.mount("/llm", create_app(engine, api_key="k"))
    async with serving(engine, app=host) as doors, http_client(f"{doors.url}/llm") as http:
        assert (await http.get("/health")).status_code == 503
        async with engine, Client(f"{doors.url}/llm", api_key="k") as client:
            assert [(await http.get(path)).status_code for path in ("/", "/health", "/slots")] == [
                200,
                200,
                401,
            ]
            assert (await client.complete("Hi")).text == "Hello"


@our_http_server
async def test_connections_are_limited_over_all_doors():
    async with served(Limits(max_connections=2)) as (doors, http):
        async with peer(doors, "unix-json"), peer(doors, "ws-json"):
            response = await http.post("/v1/completions", content=COMPLETION)
            assert (response.status_code, response.headers["retry-after"]) == (503, "1")
            async with peer(doors, "tcp-msgpack", hello=False) as third:
                await third.send(type="hello")
                assert (await third.receive())["code"] == "overloaded"
        await eventually(lambda: not doors.server.connections)
        assert (await http.get("/health")).status_code == 200


@pytest.mark.parametrize(
    "start",
    [
        b"",
        b"GET /health HTTP/1.1\r\nHost",
        b"POST /completion HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{",
        b'POST /completion HTTP/1.1\r\nHost: localhost\r\nContent-Length: 28\r\n\r\n{"prompt":"a","stream":true}GET',
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        b"GET /ws HTTP/1.1\r\nHost: localhost\r\nConnection: upgrade\r\nUpgrade: websocket\r\n"
        b"Sec-WebSocket-Key: a\r\nSec-WebSocket-Version: 13\r\n\r\n" + b"\x81\x80mask" * 20,
    ],
    ids=["silence", "headers", "body", "after a stream", "http2", "early frames"],
)
@our_http_server
async def test_an_unfinished_request_does_not_keep_its_connection(start):
    async with served(Limits(max_send_seconds=0.2)) as (doors, _), await dial(doors.url) as stream:
        await stream.send(start)
        await read_to_end(stream)
        await eventually(lambda: not doors.server.connections)


async def test_arriving_bodies_are_bounded_together_and_small_ones_still_pass():
    head = b"POST /completion HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100000\r\n\r\n"
    large = COMPLETION + b" " * 90_000

    async def until_it_gets(status):
        with anyio.fail_after(60):
            while (await http.post("/completion", content=large)).status_code != status:
                pass

    async with served(Limits(max_body_bytes=100_000)) as (doors, http):
        async with AsyncExitStack() as slow:
            for _ in range(8):
                await (await slow.enter_async_context(await dial(doors.url))).send(head + b" " * 99_999)
                await http.get("/health")
            await until_it_gets(503)
            assert (await http.post("/completion", content=COMPLETION)).status_code == 200
        await until_it_gets(200)


def raw_completion(headers=b""):
    start = b"POST /completion HTTP/1.1\r\nHost: localhost\r\n%bContent-Length: %d\r\n\r\n"
    return start % (headers, len(COMPLETION)) + COMPLETION


OFFER_OF_HTTP2 = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: \r\n"


@pytest.mark.parametrize(
    ("sent", "later"),
    [
        (raw_completion(OFFER_OF_HTTP2), b""),
        (raw_completion() + b"\r\n", b""),
        (raw_completion() * 2, b""),
        (raw_completion(), b"\r\n"),
    ],
    ids=["upgrade", "blank line", "pipelined", "late blank line"],
)
@our_http_server
async def test_a_disconnect_is_noticed_whatever_came_with_the_request(sent, later):
    engine = ScriptedEngine("Hello", token_delay=600)
    async with engine, serving(engine) as doors:
        async with await dial(doors.url) as stream:
            await stream.send(sent)
            await eventually(lambda: not is_idle(engine))
            await stream.send(later)
        await eventually(lambda: is_idle(engine) and not doors.server.connections)


async def test_a_disconnect_abandons_tokenising(monkeypatch, caplog):
    caplog.set_level("INFO", "callboard")
    engine, begun, may_end = ScriptedEngine(), threading.Event(), threading.Event()

    def slowly(*arguments, **options):
        begun.set()
        may_end.wait(60)
        return []

    async with engine, serving(engine) as doors:
        monkeypatch.setattr(engine._script.vocabulary, "tokenize", slowly)
        async with await dial(doors.url) as stream:
            await stream.send(raw_completion().replace(b"/completion", b"/tokenize"))
            await eventually(begun.is_set)
        await engine._system.drain()
        may_end.set()
    assert [record.outcome for record in caplog.records if hasattr(record, "outcome")] == ["cancelled"]


@our_http_server
async def test_pipelined_requests_are_all_answered():
    async with served() as (doors, _), await dial(doors.url) as stream:
        await stream.send(raw_completion(OFFER_OF_HTTP2) + raw_completion())
        await stream.send(
            raw_completion(b"Filler: %b\r\n" % (b"x" * 9000)) * 4 + raw_completion(b"Connection: close\r\n")
        )
        assert (await read_to_end(stream)).count(b'"content":"Hello"') == 7


async def test_health_fails_once_the_engine_has_died(monkeypatch):
    engine = ScriptedEngine("Hello")
    async with engine, serving(engine) as doors, http_client(doors.url) as http:
        monkeypatch.setattr(engine._system.actors.task_queue, "handle", lambda message: 1 / 0)
        assert (await http.post("/completion", content=COMPLETION)).status_code == 503
        health = await http.get("/health")
    assert health.status_code == 503 and "ZeroDivisionError" in health.text


async def test_a_slow_answer_is_not_a_slow_request():
    engine = ScriptedEngine("abc", token_delay=0.4, limits=Limits(max_send_seconds=1))
    async with engine, serving(engine) as doors, http_client(doors.url) as http:
        assert (await http.post("/completion", content=COMPLETION)).json()["content"] == "abc"


@pytest.fixture
def path():
    with TemporaryDirectory() as folder:
        yield f"{folder}/socket"


def test_the_unix_socket_is_for_its_owner_and_is_removed(path):
    with listen_on_unix(path):
        assert stat.S_IMODE(os.stat(path).st_mode) == 0o600
        with pytest.raises(OSError, match="in use"), listen_on_unix(path):
            pass
        assert os.path.exists(path)
    assert not os.path.exists(path)


def test_a_stale_socket_is_replaced_and_any_other_file_is_kept(path):
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(path)
    with listen_on_unix(path), socket.socket(socket.AF_UNIX) as caller:
        caller.connect(path)
    open(path, "x").close()
    with pytest.raises(OSError, match="not a socket"), listen_on_unix(path):
        pass
    assert os.path.isfile(path)
