"""The example applications: on the scripted model for their logic, and as a user runs them on the real one."""

import json
import os
import runpy
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest
from fastapi.testclient import TestClient
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from callboard import Hooks, OverloadedError, SyncClient
from callboard.testing import ScriptedEngine
from tests.conftest import CHAT_MODEL, ROOT
from tests.support.browsing import browser  # noqa: F401
from tests.support.probes import wait_until
from tests.support.serving import START_SECONDS, child_process
from tests.support.sites import recording, site

EXAMPLES = ROOT / "examples"
CHAT_SERVER = runpy.run_path(str(EXAMPLES / "chat_server/server.py"))
# The examples use every core that they may, so they are given one.
LAUNCH = """
import os, runpy, signal, sys
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
signal.signal(signal.SIGINT, signal.default_int_handler)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def command(name, *arguments):
    return [sys.executable, "-c", LAUNCH, EXAMPLES / name, *map(str, arguments)]


def run(name, *arguments):
    return subprocess.run(command(name, *arguments), capture_output=True, text=True, timeout=START_SECONDS)


@contextmanager
def running(name):
    """Gives the example's URL, and expects it to leave quietly on Ctrl-C."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def listens():
        assert process.poll() is None, process.stderr.read()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command(name, CHAT_MODEL, port), stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(listens, START_SECONDS)
            yield f"http://127.0.0.1:{port}"
            process.send_signal(signal.SIGINT)
            assert "Traceback" not in process.communicate(timeout=60)[1]
            assert process.returncode == 0
        finally:
            process.kill()


def visitor(url, **options):
    return connect(f"{url.replace('http', 'ws')}/talk", proxy=None, max_queue=None, **options)


def exchange(link, **command):
    """Sends a command, and returns the text and the event that ends it."""
    link.send(json.dumps(command))
    text = ""
    while not {"end", "error"} & set(event := json.loads(link.recv(60))):
        text += event.get("text", "")
    return text, event


def test_chat_server_keeps_visitors_apart():
    engine = ScriptedEngine(lambda prompt: "la " * 5000 if "Sing" in prompt else prompt, token_delay=0.002)
    with site(engine, app=CHAT_SERVER["create_app"](engine)) as url, visitor(url) as first:
        with visitor(url) as second:
            second.send(json.dumps({"say": "Sing"}))
            assert "l" in json.loads(second.recv(60))["text"]
            text, end = exchange(first, say="Hello")
            assert ("Hello" in text, "Sing" in text, end) == (True, False, {"end": "stop"})
        with visitor(url) as third:
            third.send(json.dumps({"say": "Sing"}))
            assert "Wait" in exchange(third, say="Again")[1]["error"]
            assert exchange(third, stop=True)[1] == {"end": "cancelled"}
        assert "not a command" in exchange(first, say=5)[1]["error"]
        with pytest.raises(InvalidStatus):
            visitor(url, origin="https://elsewhere.example")


def test_chat_server_cancels_for_a_visitor_who_leaves():
    engine = ScriptedEngine("never", token_delay=3600)
    with site(engine, app=CHAT_SERVER["create_app"](engine)) as url:
        with visitor(url) as link:
            link.send(json.dumps({"say": "Hello"}))
            wait_until(lambda: engine.status().phase == "decoding")
        wait_until(lambda: engine.status().phase == "idle")


def test_chat_server_chats_past_the_contexts_end_with_whole_answers_and_a_warm_cache():
    usages = []

    class Noting(Hooks):
        def on_end(self, request, outcome):
            usages.append(outcome.usage)

    engine, prompts = recording("Yes. " * 10, ctx_size=2048, hooks=Noting())
    with site(engine, app=CHAT_SERVER["create_app"](engine)) as url, visitor(url) as link:
        for number in range(40):
            assert exchange(link, say=f"Question {number}: " + "x" * 50) == ("Yes. " * 10, {"end": "stop"})
        assert [text in prompts[-1] for text in ("friendly", "Question 20:", "Question 38:")] == [
            True,
            False,
            True,
        ]
        assert sum(each.cached_tokens for each in usages) > 0.75 * sum(each.prompt_tokens for each in usages)
        assert "maximum context length" in exchange(link, say="D" * 3000)[1]["error"]
        exchange(link, say="E")
        assert "Question 39:" in prompts[-1] and "DDD" not in prompts[-1]


def test_chat_servers_page_marks_answers_and_lets_a_reader_scroll(browser):  # noqa: F811
    engine = ScriptedEngine("line\n" * 200, token_delay=0.005, ctx_size=1100)

    def say(text):
        page.fill("input", text)
        page.click("#send")

    with site(engine, app=CHAT_SERVER["create_app"](engine)) as url, browser.new_page() as page:
        page.goto(url)
        say("One")
        page.wait_for_function("scrollY > 100")
        page.evaluate("scrollTo(0, 0)")
        page.wait_for_selector(".note:text('cut short')")
        assert page.evaluate("scrollY") == 0
        say("Two")
        page.wait_for_selector(".note:text('forgotten')")
    engine = ScriptedEngine("never", token_delay=3600)
    with site(engine, app=CHAT_SERVER["create_app"](engine)) as url, browser.new_page() as page:
        page.goto(url)
        say("Three")
        page.click("#stop")
        page.wait_for_selector(".note:text('Stopped')")


@pytest.mark.slow
def test_chat_server_on_the_real_model():
    with running("chat_server/server.py") as url, visitor(url) as link:
        assert "<form>" in httpx.get(url).text
        link.send(json.dumps({"say": "Hello"}))
        assert "text" in json.loads(link.recv(60))
        assert "end" in exchange(link, stop=True)[1]


@pytest.mark.slow
def test_fastapi_app():
    with running("fastapi_app.py") as url, httpx.Client(base_url=url, timeout=60) as client:
        assert client.post("/sentiment", json={"text": "Wonderful, I loved it!"}).json() == "positive"
        assert client.post("/sentiment", json={"text": "Awful, I hated it."}).json() == "negative"
        assert client.post("/sentiment", json={"text": "long " * 20_000}).status_code == 400
        assert "/sentiment" in client.get("/").text
        assert "Callboard" in client.get("/llm/").text
        assert client.post("/llm/v1/completions", json={"prompt": "a", "max_tokens": 1}).is_success


def test_fastapi_app_serves_a_second_test_client():
    app = runpy.run_path(str(EXAMPLES / "fastapi_app.py"))["build_app"](ScriptedEngine("positive"))
    for _ in range(2):
        with TestClient(app, base_url="http://localhost") as client:
            assert client.post("/sentiment", json={"text": "Good."}).json() == "positive"
            assert client.post("/llm/v1/completions", json={"prompt": "a"}).is_success


def test_quota_and_tracing():
    provider, exported = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exported))
    hooks = runpy.run_path(str(EXAMPLES / "quota_and_tracing.py"))["Metered"](provider.get_tracer("test"), 10)
    with (
        site(ScriptedEngine("x" * 50, hooks=hooks), authenticate={"r": "red", "b": "blue"}.get) as url,
        SyncClient(url, api_key="r") as red,
        SyncClient(url, api_key="b") as blue,
    ):
        assert red.complete("a", tenant="blue", request_id="first").text == "x" * 10
        with pytest.raises(OverloadedError, match="red has used up"):
            red.complete("a")
        assert (blue.complete("a", max_tokens=2).text, red.tokenize("a")) == ("xx", [97])
    first, second = (span.attributes for span in exported.get_finished_spans())
    assert (first["tenant"], first["request.id"], first["gen_ai.usage.output_tokens"]) == ("red", "first", 10)
    assert (second["tenant"], hooks.spans) == ("blue", {})


@pytest.mark.slow
def test_completer():
    result = run("completer.py", CHAT_MODEL)
    assert (result.returncode, result.stderr) == (0, "")
    assert "return a + b" in result.stdout
    assert int(result.stdout.splitlines()[-1].split()[0]) > 0


@pytest.mark.slow
def test_batch_job_on_the_real_model(tmp_path):
    (path := tmp_path / "in.jsonl").write_text('{"id": 7, "prompt": "What is the capital of France?"}\n')
    result = run("batch_job.py", path, CHAT_MODEL, "--max-tokens", 12)
    row = json.loads(result.stdout)
    assert (row["id"], "Paris" in row["answer"], "1/1" in result.stderr) == (7, True, True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_batch_job_keeps_order_and_reports_rows_that_fail(tmp_path, encoding):
    prompts = [f"é\u2028{'x' * (50 - number)}" for number in range(20)] + ["long " * 100]
    lines = [json.dumps({"prompt": prompt}, ensure_ascii=False) for prompt in prompts]
    (path := tmp_path / "in.jsonl").write_bytes("\r\n\r\n".join(lines).encode(encoding))
    priorities = set()

    def echo(prompt):
        priorities.update(slot.priority for slot in engine.status().slots if slot.job)
        return prompt.split("\n")[1].partition("<")[0]

    with site(engine := ScriptedEngine(echo, slots=2, ctx_size=400, token_delay=0.001)) as url:
        *rows, last = map(json.loads, run("batch_job.py", path, url).stdout.splitlines())
    assert [row["answer"] for row in rows] == prompts[:-1]
    assert "maximum context length" in last["error"]
    assert priorities == {10}


@pytest.mark.slow
def test_batch_job_stops_cleanly_and_resumes(tmp_path):
    prompts, output = [f"row {number}" for number in range(40)], tmp_path / "out.jsonl"
    (path := tmp_path / "in.jsonl").write_text(
        "".join(json.dumps({"prompt": each}) + "\n" for each in prompts)
    )
    engine = ScriptedEngine(lambda prompt: "x" * 30_000 if "row 9<" in prompt else "Yes", token_delay=0.002)
    with site(engine) as url:
        arguments = command("batch_job.py", path, url, "--output", output, "--max-tokens", 30_000)
        with child_process(arguments, stderr=subprocess.PIPE) as job:
            wait_until(lambda: output.exists() and output.read_text().count("\n") == 9)
            job.send_signal(signal.SIGINT)
            said = job.communicate(timeout=60)[1]
        assert (job.returncode, "Traceback" in said, "To resume" in said) == (130, False, True)
    output.write_text(output.read_text() + '{"prompt": "row 9", "ans')
    with site(ScriptedEngine("No")) as url:
        assert run("batch_job.py", path, url, "--output", output).returncode == 0
    rows = [json.loads(line) for line in output.read_text().splitlines()]
    assert [(row["prompt"], row["answer"]) for row in rows] == list(
        zip(prompts, ["Yes"] * 9 + ["No"] * 31, strict=True)
    )


@pytest.mark.parametrize(
    "other", [b'{"prompt": "a"}', b'{"prompt": "a"}\n', b'{"prompt": "b", "answer": ""}\n', b"notes"]
)
def test_batch_job_leaves_a_file_that_is_not_its_output(tmp_path, other):
    (output := tmp_path / "out").write_bytes(other)
    with pytest.raises(ValueError):
        runpy.run_path(str(EXAMPLES / "batch_job.py"))["resume"](output, [{"prompt": "a"}])
    assert output.read_bytes() == other


@pytest.mark.parametrize("line", ['{"prompt": ', '{"text": "a"}'])
def test_batch_job_names_a_bad_line_before_it_starts(tmp_path, line):
    (path := tmp_path / "in.jsonl").write_text(f'{{"prompt": "a"}}\n{line}\n')
    result = run("batch_job.py", path, os.devnull)
    assert (result.returncode, result.stdout, "line 2" in result.stderr) == (1, "", True)


@pytest.mark.slow
def test_batch_job_keeps_a_reference_answer_and_stops_at_the_wrong_model(tmp_path):
    (path := tmp_path / "in.jsonl").write_text('{"prompt": "2 + 2", "answer": "4"}')
    with site(ScriptedEngine("5")) as url:
        row = json.loads(run("batch_job.py", path, url).stdout)
    assert (row["input_answer"], row["answer"]) == ("4", "5")
    with site(ScriptedEngine(task="embed")) as url:
        result = run("batch_job.py", path, url)
    assert (result.returncode, result.stdout) == (1, "")
