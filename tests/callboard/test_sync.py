import gc
import inspect
import signal
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import anyio
import anyio.lowlevel
import pytest

from callboard import Client, Engine, Hooks, ModelError, SyncClient, SyncEngine, UnavailableError
from callboard.protocols import Complete, Done
from callboard.sync.calls import EngineArguments
from callboard.testing import ScriptedEngine, tool_call
from tests.support.probes import wait_until
from tests.support.sites import site

ASK = [{"role": "user", "content": "Hi"}]


def our_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("callboard")}


@pytest.fixture(params=["engine", "client"])
def blocking(request):
    """Starts a scripted engine, and gives the blocking way to it."""
    with ExitStack() as opened:

        def start(*arguments, **options):
            engine = ScriptedEngine(*arguments, **options)
            if request.param == "engine":
                return opened.enter_context(SyncEngine(engine))
            return opened.enter_context(SyncClient(opened.enter_context(site(engine))))

        yield start


def test_every_call_and_argument_has_a_blocking_twin():
    for twin, original in ((SyncEngine, Engine), (SyncClient, Client)):
        assert {name for name in dir(original) if name[0] != "_"} - set(dir(twin)) == {"aclose"}
    assert {"model", *EngineArguments.__annotations__} == set(inspect.signature(Engine).parameters)


def test_threads_call_at_once(blocking):
    engine = blocking(lambda prompt: prompt)
    with ThreadPoolExecutor(8) as threads:
        replies = threads.map(lambda number: engine.complete(str(number), request_id="same"), range(16))
        assert [(reply.text, reply.id) for reply in replies] == [
            (str(number), "same") for number in range(16)
        ]
    with engine.stream(prompt="[1]", response_format=list[int]) as stream:
        assert ("".join(delta.text for delta in stream), stream.reply().parsed) == ("[1]", [1])
    with engine.connect() as channel:
        channel.send(Complete(id="a", prompt="b"))
        assert any(isinstance(event, Done) for event in channel)
    assert engine.detokenize(engine.tokenize("é")) == "é"


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
def test_it_works_where_a_loop_is_running(loop):
    async def cell():
        with SyncEngine(ScriptedEngine("Hello")) as engine:
            return engine.chat(ASK).text

    assert anyio.run(cell, backend=loop) == "Hello"


@pytest.mark.parametrize("how", ["call", "map"])
def test_ctrl_c_cancels_the_request(blocking, how):
    engine = blocking("x", token_delay=3600)

    def interrupt():
        wait_until(lambda: engine.status().phase == "decoding")
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with ThreadPoolExecutor(1) as thread, pytest.raises(KeyboardInterrupt):
            thread.submit(interrupt)
            if how == "call":
                engine.complete("a")
            with engine.map(engine.complete, "a" * 100) as results:
                next(results)
    finally:
        signal.signal(signal.SIGINT, before)
    wait_until(lambda: engine.status().phase == "idle" and not engine.status().queue)
    assert engine.count_tokens("abc") == 3


def test_items_and_tools_stay_on_the_callers_thread(blocking):
    def rows() -> int:
        return database.execute("select 5").fetchone()[0]

    async def later() -> str:
        await anyio.lowlevel.checkpoint()
        return "done"

    engine = blocking(lambda prompt: prompt if prompt.isdigit() else tool_call("rows") + tool_call("later"))
    with closing(sqlite3.connect(":memory:")) as database:
        cursor = database.execute("values ('1'), (''), ('3')")
        with engine.map(lambda row: engine.complete(row[0]).text, cursor, return_exceptions=True) as results:
            assert list(map(str, results)) == ["1", "the prompt is empty", "3"]
        results = engine.chat(ASK, tools=[rows, later]).call_tools()
    assert [result["content"] for result in results] == ["5", "done"]


def test_closing_ends_other_threads_calls_and_it_starts_again(blocking):
    engine = blocking("x", token_delay=3600)
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(engine.complete, "a")
        wait_until(lambda: engine.status().phase == "decoding")
        engine.close()
        assert isinstance(call.exception(), UnavailableError)
    with pytest.raises(UnavailableError, match="closed"):
        engine.tokenize("a")
    with engine:
        assert engine.tokenize("a") == [97]


@pytest.mark.slow
def test_a_forks_child_is_told_to_start_its_own_and_can():
    program = """if True:
        import os, sys
        from callboard import SyncClient, UnavailableError

        with SyncClient(sys.argv[1]) as client:
            if not os.fork():
                try:
                    client.complete("a")
                except UnavailableError as error:
                    print(error)
                client.close()
                with client:
                    print(client.complete("child").text, flush=True)
                os._exit(0)
            os.wait()
            print(client.complete("parent").text)
    """
    with site(ScriptedEngine(lambda prompt: prompt)) as url:
        command = [sys.executable, "-c", program, url]
        refusal, *answers = subprocess.check_output(command, text=True, timeout=60).splitlines()
    assert ("forked" in refusal, answers) == (True, ["child", "parent"])


def test_a_hook_that_calls_its_own_engine_fails_instead_of_hanging(caplog):
    class Calling(Hooks):
        def on_request(self, request):
            engine.tokenize("a")

    with SyncEngine(ScriptedEngine(hooks=Calling())) as engine, pytest.raises(Exception, match="on_request"):
        engine.complete("a")
    assert "a hook or an async tool" in caplog.text


def test_no_thread_outlives_a_close_a_failed_start_or_a_drop(tmp_path):
    before = our_threads()
    with SyncEngine(ScriptedEngine("a")) as engine:
        engine.complete("a")
    with pytest.raises(ModelError):
        SyncEngine(tmp_path / "missing.gguf").start()
    assert our_threads() <= before
    engine.start()
    engine.complete("a")
    with pytest.warns(ResourceWarning, match="unclosed engine"):
        del engine
        gc.collect()
    wait_until(lambda: our_threads() <= before)


@pytest.mark.slow
def test_it_serves_other_threads_after_the_main_one_has_ended():
    script = """
import threading
from callboard import SyncEngine
from callboard.testing import ScriptedEngine
engine = SyncEngine(ScriptedEngine("yes"))
engine.start()
def work():
    threading.main_thread().join()
    with engine.map(engine.complete, "ab") as replies:
        print(*(reply.text for reply in replies))
threading.Thread(target=work).start()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert result.stdout == "yes yes\n", result.stderr
