"""Several engines behind the same doors, and who a request is said to come from."""

from contextlib import AsyncExitStack, asynccontextmanager

import httpx
import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from callboard import CallboardError, Client, Engine, Hooks, InvalidRequestError, OverloadedError, create_app
from callboard.actors.ingress.serving.models import Service
from callboard.testing import ScriptedEngine
from tests.support.peers import PATIENCE, peer
from tests.support.probes import gather
from tests.support.serving import serving

pytestmark = pytest.mark.anyio
HI = {"prompt": "Hi", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9}


class Recorder(Hooks):
    def __init__(self):
        self.requests = []

    def on_request(self, request):
        self.requests.append(request)


@asynccontextmanager
async def served(names, **options):
    """`names` maps each engine to what its `ModelInfo` should say."""
    async with AsyncExitStack() as stack:
        for engine, info in names.items():
            await stack.enter_async_context(engine)
            engine._system.actors.ingress.info = replace(engine.model, **info)
        doors = await stack.enter_async_context(serving(list(names), **options))
        http = httpx.AsyncClient(base_url=doors.url, trust_env=False, verify=False, timeout=PATIENCE)
        yield doors, await stack.enter_async_context(http)


def three_models(**options):
    return {
        ScriptedEngine("first", **options): {"name": "org/First"},
        ScriptedEngine("second", **options): {"name": "second.gguf", "tasks": ["generate"]},
        ScriptedEngine(task="embed"): {"name": "embedder"},
    }


async def test_a_request_goes_to_the_model_it_names_else_the_last_that_can():
    async with served(three_models()) as (doors, http), peer(doors, "unix-json") as frontend:
        for name, expected in [
            ("org/First", "first"),
            ("first", "first"),
            ("SECOND", "second"),
            (None, "second"),
        ]:
            reply = (await http.post("/v1/completions", json={**HI, "model": name})).json()
            assert (reply["choices"][0]["text"], expected in reply["model"].lower()) == (expected, True)
            await frontend.send(type="complete", id="a", prompt="Hi", model=name)
            assert "".join(event.get("text", "") for event in await frontend.until("done")) == expected
        for path, body, expected in [
            ("/v1/embeddings", {"input": "a", "model": 7}, "embedder"),
            ("/v1/completions", {"prompt": "a", "suffix": "b"}, "org/First"),
            ("/v1/messages", {**HI, "model": "org/First"}, "org/First"),
            ("/v1/responses", {"input": "Hi"}, "second.gguf"),
        ]:
            assert (await http.post(path, json=body)).json()["model"] == expected
        assert (await http.post("/apply-template", json=HI)).status_code == 200
        refused = await http.post("/v1/completions", json={**HI, "model": "embedder"})
        assert refused.status_code == 400 and "cannot generate" in refused.text


async def test_an_unknown_name_is_refused_wherever_more_than_one_could_answer():
    engines = three_models() | {ScriptedEngine(task="embed"): {"name": "org/all-MiniLM-L6-v2:Q8_0"}}
    async with served(engines) as (doors, http), Client(doors.unix) as client:
        for path, body, listed in [
            ("/v1/embeddings", {"input": "a", "model": "all-MiniLM-L6v2"}, "'embedder', 'org/all-MiniLM"),
            ("/v1/embeddings", {"input": "a", "model": "all-MiniLM-L6-v2:Q4_0"}, "'embedder'"),
            ("/v1/chat/completions", {**HI, "model": "gpt-4"}, "'org/First', 'second.gguf'"),
            ("/v1/messages", {**HI, "model": "other-org/First", "stream": True}, "'org/First'"),
            ("/completion", {**HI, "model": "elsewhere/second.gguf"}, "'second.gguf'"),
            ("/tokenize", {"content": "a", "model": "embeder"}, "'embedder'"),
        ]:
            response = await http.post(path, json=body)
            assert response.status_code == 404 and listed in response.text, path
        for path in ("/v1/models/frist", "/props?model=frist", "/health?model=frist"):
            assert (await http.get(path)).status_code == 404
        with pytest.raises(InvalidRequestError, match="org/First") as refused:
            await client.complete("Hi", model="frist")
        assert refused.value.code == "not_found"
        assert await client.embed("a", model="ALL-minilm-l6-v2")


async def test_any_name_does_where_only_one_could_answer():
    engines = {ScriptedEngine("a"): {}, ScriptedEngine(task="embed"): {"name": "e"}}
    async with served(engines) as (_, http):
        for path in ("/v1/chat/completions", "/v1/messages/count_tokens", "/v1/embeddings"):
            assert (await http.post(path, json={**HI, "input": "a", "model": "gpt-4"})).status_code == 200


async def test_a_name_that_fits_two_models_is_refused():
    engines = {ScriptedEngine(quant): {"name": f"org/repo:{quant}"} for quant in ("Q4_0", "Q8_0")}
    async with served(engines) as (_, http):
        assert (await http.post("/completion", json={**HI, "model": "repo"})).status_code == 404
        assert (await http.post("/completion", json={**HI, "model": "repo:q4_0"})).json()["content"] == "Q4_0"


async def test_a_misspelt_adapter_is_refused_in_process_too():
    engine = ScriptedEngine("a", hooks=(seen := Recorder()))
    async with served({engine: {"adapters": ["sql"]}}) as (doors, _), Client(doors.url) as client:
        for caller in (engine, client):
            with pytest.raises(InvalidRequestError, match="'scripted', 'sql'"):
                await caller.complete("Hi", model="SQL")
            with pytest.raises(InvalidRequestError, match="but `adapter` is"):
                await caller.complete("Hi", model="sql", adapter="other")
            await gather(*(caller.complete("Hi", model=name) for name in ("sql", "scripted")))
    assert [request.adapter for request in seen.requests].count("sql") == 2 == len(seen.requests) - 2


async def test_text_is_tokenised_by_the_model_that_a_chat_would_go_to():
    hooks = [Recorder(), Recorder()]
    engines = {
        ScriptedEngine(hooks=hooks[0]): {},
        ScriptedEngine(task="embed", hooks=hooks[1]): {"name": "e"},
    }
    async with served(engines) as (doors, http), Client(doors.tcp) as client:
        await http.post("/tokenize", json={"content": "Hi"})
        await http.post("/detokenize", json={"tokens": [9]})
        await client.detokenize(await client.tokenize("Hi"))
        await http.post("/tokenize", json={"content": "Hi", "model": "e"})
    assert [len(each.requests) for each in hooks] == [4, 1]


async def test_the_reports_know_every_model():
    engines = three_models()
    async with served(engines, api_key="k") as (_, http):
        assert (await http.get("/health")).json() == {"status": "ok"}
        http.headers["x-api-key"] = "k"
        names = [info["name"] for info in engines.values()]
        assert (await http.get("/health")).json()["models"] == dict.fromkeys(names, "ok")
        assert [card["id"] for card in (await http.get("/v1/models")).json()["data"]] == names
        assert (await http.get("/v1/models/org/First")).json()["id"] == "org/First"
        assert (await http.get("/props")).json()["model_alias"] == "second.gguf"
        assert (await http.get("/props?model=embedder")).json()["tasks"] == ["embed"]
        await http.post("/v1/completions", json={**HI, "model": "first"})
        families = list(text_string_to_metric_families((await http.get("/metrics")).text))
    assert len({family.name for family in families}) == len(families)
    (tokens,) = (family for family in families if family.name == "callboard_completion_tokens")
    assert {each.labels["model_name"]: each.value > 0 for each in tokens.samples} == {
        name: name == "org/First" for name in names
    }


async def test_equal_names_are_told_apart():
    async with served({ScriptedEngine("a"): {}, ScriptedEngine("b"): {}}) as (_, http):
        names = [card["id"] for card in (await http.get("/v1/models")).json()["data"]]
        replies = [(await http.post("/completion", json={**HI, "model": name})).json() for name in names]
    assert (names, [reply["content"] for reply in replies]) == (["scripted", "scripted-2"], ["a", "b"])


async def test_a_model_is_found_by_what_the_operator_gave(tiny, tmp_path):
    first, second, link = tmp_path / "a/model.gguf", tmp_path / "b/model.gguf", tmp_path / "chat.gguf"
    for path in (first, second):
        path.parent.mkdir()
        path.write_bytes(tiny().read_bytes())
    link.symlink_to(tiny())
    engines = [Engine(path, threads=1, ctx_size=256) for path in (first, second, link)]
    systems = [each._system for each in (*engines, Engine("org/repo:Q4_0"), ScriptedEngine())]
    service = Service(systems)
    expected = {str(second): 1, "b/model.gguf": 1, "chat.gguf": 2, "chat": 2, "org/repo": 3, "": 4}
    try:
        for system in (*systems[:3], systems[4]):
            await system.start()
        found = {name: systems.index(service.find(name, "generate").model.engine) for name in expected}
    finally:
        await service.aclose()
    assert found == expected


async def test_an_adapter_is_named_like_a_model():
    engine = ScriptedEngine("a", hooks=(seen := Recorder()))
    async with served({engine: {"adapters": ["sql"]}, ScriptedEngine("b"): {"name": "b"}}) as (doors, http):
        cards = (await http.get("/v1/models")).json()["data"]
        assert [(card["id"], card["parent"]) for card in cards][:2] == [
            ("scripted", None),
            ("sql", "scripted"),
        ]
        for naming in ({"model": "sql"}, {"adapter": "sql"}):
            await http.post("/v1/completions", json={**HI, **naming})
            async with peer(doors) as frontend:
                await frontend.send(type="complete", id="a", prompt="Hi", **naming)
                await frontend.until("done", "failed")
    assert [(request.model, request.adapter) for request in seen.requests] == [("scripted", "sql")] * 4


async def test_one_connection_follows_several_models_and_outlives_one(monkeypatch):
    engines = three_models(token_delay=600)
    async with served(engines) as (doors, http), peer(doors, hello=False) as frontend:
        await frontend.send(type="hello")
        welcome = await frontend.receive()
        assert (welcome["model"]["name"], len(welcome["models"])) == ("second.gguf", 3)
        for name, expected in (("embedder", "embedder"), ("", "second.gguf")):
            await frontend.send(type="subscribe", model=name)
            assert (await frontend.receive())["model"] == expected
        for name in ("first", "second"):
            await frontend.send(type="complete", id=name, model=name, prompt="Hi")
            await frontend.until("accepted")
        monkeypatch.setattr(list(engines)[1]._system.actors.task_queue, "handle", lambda message: 1 / 0)
        assert (await http.post("/completion", json=HI)).status_code == 503
        assert (await frontend.until("failed"))[-1]["id"] == "second"
        await frontend.send(type="complete", id="again", prompt="Hi")
        assert "ZeroDivisionError" in (await frontend.receive())["message"]
        await frontend.send(type="cancel", id="first")
        assert (await frontend.until("done"))[-2]["finish_reason"] == "cancelled"
        assert (await http.post("/v1/embeddings", json={"input": "a"})).status_code == 200
        assert (await http.get("/health")).json()["status"] == "degraded"
        assert (await http.get("/health?model=second")).status_code == 503
        assert 'callboard_model_up{model_name="second.gguf"} 0' in (await http.get("/metrics")).text


def test_the_models_divide_the_memory_budget():
    create_app(engines := list(three_models()))
    assert sum(engine._system.settings.memory_share for engine in engines) == pytest.approx(1)


@pytest.mark.parametrize(("engines", "error"), [([], ValueError), ("model.gguf", TypeError)])
def test_the_app_needs_engines(engines, error):
    with pytest.raises(error, match="ngine"):
        create_app(engines)


async def look_up(key):
    return {"a-key": "ann", "odd": True}[key]


@pytest.mark.parametrize("authenticate", [{"a-key": "ann", "odd": True}.get, look_up], ids=["sync", "async"])
async def test_a_key_fixes_the_tenant_at_every_door(authenticate):
    engine = ScriptedEngine("a", hooks=(seen := Recorder()))
    async with served({engine: {}}, authenticate=authenticate, api_key="operator") as (doors, http):
        body = {**HI, "tenant": "bob", "user": "bob"}
        for key, status in [("a-key", 200), ("operator", 200), ("other", 401), ("", 401), ("odd", 500)]:
            response = await http.post("/v1/completions", json=body, headers={"x-api-key": key})
            assert response.status_code == status
        for address in (doors.url, doors.tcp, doors.unix):
            async with Client(address, api_key="a-key") as client:
                await client.complete("Hi", tenant="bob")
            with pytest.raises(CallboardError, match="api_key"):
                await Client(address, api_key="other").start()
        async with peer(doors, "ws-json", additional_headers={"authorization": "Bearer a-key"}) as frontend:
            await frontend.send(type="complete", id="a", prompt="Hi", tenant="bob")
            await frontend.until("done")
    assert [request.tenant for request in seen.requests] == ["ann", "bob", "ann", "ann", "ann", "ann"]


async def test_a_callers_request_id_is_kept():
    engine = ScriptedEngine("a", hooks=(seen := Recorder()))
    async with served({engine: {}}) as (_, http):
        kept, replaced = [
            await http.post("/v1/chat/completions", json=HI, headers={"x-request-id": given})
            for given in ("trace 7", "x" * 200)
        ]
    assert (kept.headers["x-request-id"], kept.json()["id"]) == ("trace 7", "chatcmpl-trace 7")
    assert [request.id for request in seen.requests] == ["trace 7", replaced.json()["id"]]


async def test_a_hooks_refusal_has_a_fitting_status():
    errors = {400: InvalidRequestError, 403: PermissionError, 503: OverloadedError, 500: RuntimeError}

    class Refusing(Hooks):
        def on_request(self, request):
            raise errors[int(request.tenant)]("not today")

    async with served({ScriptedEngine(hooks=Refusing()): {}}) as (_, http):
        for status in errors:
            response = await http.post("/v1/completions", json={**HI, "tenant": str(status), "stream": True})
            assert response.status_code == status and (status == 500 or "not today" in response.text)
