"""Nothing waits for ever: callbacks that call engines, signal handlers, `sys.exit`, and threads that do not start."""

import asyncio
import copy
import pickle
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from callboard import (
    CallboardError,
    Client,
    Engine,
    Hooks,
    ModelError,
    OverloadedError,
    Policy,
    RequestTimeoutError,
    SyncClient,
    SyncEngine,
    UnavailableError,
    streams,
)
from callboard.actors.ingress import channel
from callboard.engine.cores import lock
from callboard.engine.llama import starting
from callboard.engine.threads import ThreadPool
from callboard.testing import ScriptedEngine, tool_call
from tests.support.probes import PATIENCE, exact_engine, stepper_of, until, wait_until
from tests.support.serving import serving

ASK = [{"role": "user", "content": "Hi"}]


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(channel, "DEADLOCK_SECONDS", 0.05)
    monkeypatch.setattr(lock, "_shared", lock.Cores(1))


@pytest.mark.parametrize("through", ["a call", "another thread"])
def test_a_callback_gets_another_engines_answer(tiny, through):
    vectors = []

    def embed(text):
        call = lambda: embedder.embed(text, timeout=PATIENCE)  # noqa: E731
        vectors.append(call() if through == "a call" else thread.submit(call).result())

    with (
        SyncEngine(exact_engine(tiny())) as writer,
        SyncEngine(exact_engine(tiny(pooling="mean"))) as embedder,
        ThreadPoolExecutor(1) as thread,
    ):
        reply = writer.complete("a", max_tokens=3, temperature=0, stop_when=embed, priority=-1)
        assert len(vectors) == 3 and vectors[-1] == embedder.embed(reply.text)


@pytest.mark.anyio
async def test_a_callback_that_waits_for_its_own_engine_fails_alone():
    token = anyio.lowlevel.current_token()

    def ask(call, *arguments):
        return lambda text: anyio.from_thread.run(call, *arguments, token=token) is None

    async with ScriptedEngine("yes") as engine:
        with pytest.raises(CallboardError, match="`stop_when` cannot wait for this engine"):
            await engine.complete("a", stop_when=ask(engine.complete, "b"))
        assert (await engine.complete("a", stop_when=ask(engine.tokenize, "b"))).text == "yes"


def test_a_callback_may_start_a_request_that_it_does_not_wait_for(monkeypatch):
    monkeypatch.setattr(channel, "DEADLOCK_SECONDS", PATIENCE)

    async def main():
        def start(text):
            later.append(asyncio.run_coroutine_threadsafe(engine.complete("b"), loop))

        loop, later = asyncio.get_running_loop(), []
        async with ScriptedEngine("yes") as engine:
            await engine.complete("a", stop_when=start)
            return [(await asyncio.wrap_future(each)).text for each in later]

    assert asyncio.run(main()) == ["yes"] * 3


def test_two_callbacks_that_wait_for_each_other_end():
    both = threading.Barrier(2, timeout=PATIENCE)

    def ask(one, other):
        return one.complete("a", stop_when=lambda text: (both.wait(), other.complete("b")))

    with (
        SyncEngine(ScriptedEngine("x")) as a,
        SyncEngine(ScriptedEngine("y")) as b,
        ThreadPoolExecutor(2) as pool,
    ):
        errors = [call.exception(PATIENCE) for call in (pool.submit(ask, a, b), pool.submit(ask, b, a))]
        assert any("cannot wait" in str(error) for error in errors) and a.complete("a").text == "x"


def test_a_timeout_holds_while_the_decode_thread_is_blocked(monkeypatch):
    monkeypatch.setattr(streams, "GRACE_SECONDS", 0.05)
    released = threading.Event()
    with SyncEngine(ScriptedEngine("yes")) as engine:
        with engine.stream(prompt="a", stop_when=lambda text: released.wait(PATIENCE)):
            with pytest.raises(RequestTimeoutError):
                engine.complete("b", timeout=0.05)
            released.set()
        assert engine.complete("a").text == "yes"


@pytest.mark.anyio
async def test_an_answer_that_came_in_time_outlasts_a_blocked_loop():
    async def block():
        """Until the deadline and its grace are over. The answer is written meanwhile."""
        await until(lambda: engine.status().phase == "decoding")
        released.set()
        while anyio.current_time() < stream._deadline + streams.GRACE_SECONDS:
            time.sleep(0.01)  # noqa: ASYNC251

    released = threading.Event()
    async with (
        ScriptedEngine("y") as engine,
        anyio.create_task_group() as tasks,
        engine.stream(prompt="a", timeout=PATIENCE, stop_when=lambda text: released.wait(PATIENCE)) as stream,
    ):
        stream._deadline = anyio.current_time() + 1
        tasks.start_soon(block)
        assert (await stream.reply()).text == "y"


def test_a_start_from_another_engines_progress_is_an_error(tiny, monkeypatch, caplog):
    monkeypatch.setattr(starting, "DEADLOCK_SECONDS", 0)

    def start_once(*progress):
        if not caplog.text:
            SyncEngine(tiny(seed=1)).start()

    with SyncEngine(tiny(), threads=1, on_progress=start_once):
        assert "one at a time" in caplog.text


def test_a_callback_can_close_its_engine(tiny):
    with SyncEngine(ScriptedEngine("yes")) as engine, pytest.raises(UnavailableError, match="closed"):
        engine.complete("a", stop_when=lambda text: engine.close())
    loading = SyncEngine(tiny(), on_progress=lambda *progress: loading.close())
    with pytest.raises(UnavailableError, match="closed"):
        loading.start()
    for each in (engine, loading):
        wait_until(
            lambda each=each: not each._target._system.actors.slot_dispatcher.thread._thread.is_alive()
        )


def test_a_signal_handler_can_close_at_any_line_of_a_stream_or_of_another_close():
    def run_with_a_signal_at(chosen):
        lines = 0

        def trace(frame, event, argument):
            nonlocal lines
            lines += event == "line"
            if event == "line" and lines == chosen:
                signal.raise_signal(signal.SIGTERM)
                assert not loop._thread.is_alive() or frame.f_code.co_filename == threading.__file__
            return trace

        engine.start()
        loop = engine._running
        sys.settrace(trace)
        try:
            with engine.stream(prompt="a") as stream:
                next(stream)
            engine.close()
        except UnavailableError:
            pass
        finally:
            sys.settrace(None)
        engine.close()
        return lines >= chosen

    engine = SyncEngine(ScriptedEngine("yes"))
    before = signal.signal(signal.SIGTERM, lambda *_: engine.close())
    try:
        line = 1
        while run_with_a_signal_at(line):
            line += 1
    finally:
        signal.signal(signal.SIGTERM, before)
    assert line > 100


@pytest.mark.parametrize("error", [SystemExit, KeyboardInterrupt])
@pytest.mark.parametrize("in_a_task", [False, True])
def test_the_caller_gets_an_async_tools_exit_and_the_engine_lives(error, in_a_task):
    async def leave():
        raise error(3)

    async def tool():
        await (asyncio.create_task(leave()) if in_a_task else leave())

    with SyncEngine(ScriptedEngine([tool_call("tool"), "alive"])) as engine:
        with pytest.raises(error, match="3"):
            engine.chat(ASK, tools=[tool]).call_tools()
        assert engine.chat(ASK).text == "alive"


def test_an_exit_in_a_hook_or_a_policy_does_not_end_a_blocking_engine(caplog):
    class Leaving(Hooks, Policy):
        def on_end(self, request, outcome):
            sys.exit()

        def rank(self, job):
            sys.exit()

    with SyncEngine(ScriptedEngine("yes", hooks=Leaving(), policy=Leaving())) as engine:
        assert [engine.complete("a").text for _ in range(2)] == ["yes", "yes"]
    assert "on_end failed" in caplog.text and "policy failed" in caplog.text


@pytest.fixture
def no_threads(monkeypatch):
    """The beginnings of the names of the threads that cannot be started."""
    names, start = [], threading.Thread.start

    def failing(thread):
        if thread.name.startswith(tuple(names)):
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", failing)
    return names


@pytest.mark.anyio
async def test_a_thread_that_cannot_be_started_costs_at_most_its_request(tiny, no_threads):
    engine = exact_engine(tiny(), threads=2)
    for name, message in (("callboard-decode", "start new thread"), ("callboard-probe", "2 compute threads")):
        no_threads[:] = [name]
        with pytest.raises(ModelError, match=message):
            await engine.start()
    no_threads.clear()
    async with engine:
        no_threads[:] = ["callboard"]
        with pytest.raises(OverloadedError, match="no thread"):
            await engine.complete("a")
        no_threads[:] = ["callboard-cores", "callboard-probe"]
        # The worker that prepares the request would be free again for its final check.
        stepper_of(engine).runner._setup.submit = ThreadPool(1, "callboard-probe").submit
        reply = await engine.complete(
            "a", json_schema={"type": "string", "enum": ["ab"], "not": {"const": "c"}}
        )
        assert reply.text == '"ab"'


@pytest.mark.anyio
async def test_a_large_frame_that_gets_no_thread_leaves_its_connection_open(monkeypatch):
    async def no_thread(*arguments, **options):
        raise RuntimeError("can't start new thread")

    async with ScriptedEngine("yes") as engine, serving(engine) as doors, Client(doors.unix) as client:
        shared = client._shared
        with monkeypatch.context() as patch, pytest.raises(OverloadedError, match="no thread"):
            patch.setattr(anyio.to_thread, "run_sync", no_thread)
            await client.tokenize("x" * 100_000)
        assert (await client.complete("a")).text == "yes" and client._shared is shared


def test_an_item_that_gets_no_thread_fails_alone(no_threads):
    def items():
        no_threads[:] = ["callboard-map"]
        yield "a"
        no_threads.clear()
        yield "b"

    with SyncEngine(ScriptedEngine()) as engine, engine.map(str, items(), return_exceptions=True) as results:
        first, second = results
    assert isinstance(first, OverloadedError) and second == "b"


@pytest.mark.parametrize("new", [Engine, SyncEngine, ScriptedEngine, SyncClient])
@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.deepcopy])
def test_an_engine_says_why_it_cannot_be_pickled(new, duplicate):
    with pytest.raises(TypeError, match="Start one in each process"):
        duplicate(new())
