"""Ordinary mistakes that would otherwise give a wrong result, or tell a secret."""

import logging

import anyio
import pytest
from fastapi import FastAPI

from callboard import (
    CallboardError,
    Engine,
    Hooks,
    InvalidRequestError,
    Limits,
    RequestTimeoutError,
    SyncEngine,
    ToolError,
    create_app,
)
from callboard.testing import ScriptedEngine, tool_call
from tests.conftest import EMBEDDING_MODEL
from tests.support.probes import PATIENCE, exact_engine, until

pytestmark = pytest.mark.anyio
ASK = [{"role": "user", "content": "Hi"}]
SECRET = "postgres://app:hunter2@db"


class DataFrame:
    """As pandas has it, iterating gives the columns' names."""

    columns = property(lambda self: ["text"])
    shape = property(lambda self: (3, 1))

    def __iter__(self):
        return iter(self.columns)


async def test_a_table_is_refused_wherever_its_columns_names_would_be_used():
    async with ScriptedEngine(task="embed") as engine:
        for call in (engine.embed, engine.complete, lambda table: engine.rerank("a", table)):
            with pytest.raises(InvalidRequestError, match=r"DataFrame\. Pass one column"):
                await call(DataFrame())
        with pytest.raises(InvalidRequestError, match="only its keys"):
            await engine.embed({"text": ["a", "b"]})
        with pytest.raises(InvalidRequestError, match="one column"):
            engine.map(engine.embed, DataFrame())
    with SyncEngine(ScriptedEngine(task="embed")) as blocking:
        for call in (blocking.embed, lambda table: blocking.map(str, table)):
            with pytest.raises(InvalidRequestError, match="one column"):
                call(DataFrame())


# In range for the model, but without its [CLS] and [SEP], as LangChain sends them.
FOREIGN_IDS = [791, 4062, 14198, 927, 279, 16053, 5679]


@pytest.mark.slow
async def test_another_models_token_ids_are_refused():
    async with Engine(EMBEDDING_MODEL, threads=1) as engine:
        for ids in (FOREIGN_IDS, [*FOREIGN_IDS, 99_999]):
            with pytest.raises(InvalidRequestError, match="check_embedding_ctx_length=False"):
                await engine.embed([ids])
        own = await engine.tokenize("The quick brown fox", add_special=True)
        assert await engine.embed([own]) == await engine.embed(["The quick brown fox"])
        with pytest.raises(InvalidRequestError, match="add_special"):
            await engine.embed([own[1:-1]])


@pytest.mark.parametrize("spm", [False, True])
async def test_ids_are_judged_by_their_split_where_a_vocabulary_does_not_mark_both_ends(tiny, spm):
    async with exact_engine(tiny(pooling="last", spm=spm)) as engine:
        own = await engine.tokenize("in the end, é", add_special=True)
        assert await engine.embed([own]) == await engine.embed(["in the end, é"])
        with pytest.raises(InvalidRequestError, match="not from this model"):
            await engine.embed([[own[0], *b"in the end"]])


async def test_the_model_reads_only_a_tool_errors_text(caplog):
    def fail(how: str):
        raise {
            "meant": ToolError("No such order"),
            "leak": ConnectionError(SECRET),
            "value": ValueError(SECRET),
        }[how]

    calls = [tool_call("fail", {"how": how}) for how in ("meant", "leak", "value", 7)]
    async with ScriptedEngine("".join(calls)) as engine:
        results = [each["content"] for each in await (await engine.chat(ASK, tools=[fail])).call_tools()]
    assert results[0] == "No such order" and "ConnectionError" in results[1] and "hunter2" not in str(results)
    assert [str(record.exc_info[1]) for record in caplog.records if record.exc_info][:2] == [SECRET] * 2


async def test_a_hooks_failure_is_told_only_to_the_log(caplog):
    class Failing(Hooks):
        def on_request(self, request):
            raise ConnectionError(SECRET)

    async with ScriptedEngine(hooks=Failing()) as engine:
        with pytest.raises(CallboardError, match="ConnectionError") as failure:
            await engine.complete("a")
    assert "hunter2" not in str(failure.value) and "hunter2" in caplog.text


async def test_a_hook_can_tell_a_cancelled_request_from_a_whole_one():
    class Watching(Hooks):
        def on_end(self, request, outcome):
            cancelled.append(outcome.cancelled)

    cancelled = []
    async with ScriptedEngine("ab", token_delay=PATIENCE, hooks=Watching()) as engine:
        await engine.tokenize("a")
        for is_running in (False, True):
            stream = engine.stream(prompt="a")
            if not is_running:
                stream.cancel()
            async with stream:
                stream.cancel()
                await stream.reply()
    async with ScriptedEngine("ab", hooks=Watching()) as engine:
        await engine.complete("a")
    assert cancelled == [False, True, True, False]


async def test_a_timeout_counts_the_wait_for_room_in_a_map():
    async def work(timeout):
        await until(lambda: not timeout or engine.status().queue)
        return await engine.complete(["a"] * 8, timeout=timeout)

    engine = ScriptedEngine("a", token_delay=10 * PATIENCE, slots=2, limits=Limits(max_queue=32))
    async with engine, engine.map(work, [None, 0.01], ordered=False, return_exceptions=True) as results:
        with anyio.fail_after(PATIENCE):
            assert isinstance(await anext(results), RequestTimeoutError)


@pytest.mark.parametrize(
    "limit", [{"min_priority": "0"}, {"min_priority": 0.5}, {"max_queue": True}], ids=str
)
def test_a_limit_of_the_wrong_type_is_refused_at_once(limit):
    with pytest.raises(ValueError, match=next(iter(limit))):
        Limits(**limit)


@pytest.mark.parametrize("moment", ["in the body", "waiting", "streaming"])
async def test_a_client_that_leaves_is_no_error_to_the_hosts_middleware(moment, caplog):
    async def receive():
        if parts:
            return {"type": "http.request", "body": parts.pop(), "more_body": moment == "in the body"}
        await until(
            lambda: {"waiting": engine.status().slots[0].job, "streaming": len(sent) > 1}.get(moment, True)
        )
        return {"type": "http.disconnect"}

    async def send(message):
        sent.append(message)

    engine = ScriptedEngine("a" * 30_000, token_delay=0.01 if moment == "streaming" else PATIENCE)
    parts, sent = [b'{"prompt": "a", "stream": %s}' % (b"true" if moment == "streaming" else b"false")], []
    app = FastAPI()

    @app.middleware("http")
    async def passing(request, call_next):
        return await call_next(request)

    app.mount("/", create_app(engine))
    scope = {"type": "http", "method": "POST", "path": "/completion", "query_string": b"", "headers": []}
    async with engine:
        with caplog.at_level(logging.WARNING):
            await app(scope, receive, send)
    assert sent[0]["status"] == (200 if moment == "streaming" else 499) and not caplog.text
