import asyncio
import json
import select
import socket
import sys
import threading
from contextlib import suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import combinations, pairwise
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from callboard.bench import servers, texts
from callboard.bench.catalog import GROUPS, NAMES, REPLAYS
from callboard.bench.chart import render_chart
from callboard.bench.client import BenchError, Client, Trace
from callboard.bench.natural import fidelity
from callboard.bench.plan import Options, plan
from callboard.bench.results import Hardware, Results, Run, load, save
from callboard.bench.rows import ROWS
from callboard.bench.runner import Runner
from callboard.bench.stats import percentile
from callboard.bench.summary import summarise
from callboard.bench.table import render_table
from callboard.cli.bench import bench
from tests.conftest import CHAT_MODEL

SVG = "{http://www.w3.org/2000/svg}"


class Handler(BaseHTTPRequestHandler):
    """Speaks the wire format and notes what it is asked. A token is a word, and a chunk holds two."""

    def log_message(self, *args):
        pass

    def do_GET(self):
        self.answer({"data": [{"id": "toy"}]} if self.path == "/v1/models" else None)

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        server.keys.add(self.headers["authorization"])
        if self.path == "/tokenize" and server.tokenizes:
            words = body["content"].split()
            self.answer({"tokens": [server.ids.setdefault(word, len(server.ids)) for word in words]})
        elif self.path == "/v1/completions":
            server.bodies.append(body)
            with suppress(ConnectionError):
                self.complete(body)
        else:
            self.answer(None)

    def answer(self, content):
        self.send_response(404 if content is None else 200)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def event(self, **content):
        self.wfile.write(b"data: " + json.dumps(content).encode() + b"\r\n\r\n")

    def complete(self, body):
        self.send_response(200)
        self.end_headers()
        shape = (len(body["prompt"]), body["max_tokens"])
        self.event(choices=[{"text": ""}])
        if shape in self.server.broken:
            self.event(error={"message": "out of cells"})
        elif shape in self.server.held:
            if select.select([self.connection], [], [], 30)[0]:
                self.server.hung_up.set()
        else:
            for sent in range(0, shape[1], 2):
                self.event(choices=[{"text": " word" * min(2, shape[1] - sent)}])
            self.event(choices=[{"text": "", "finish_reason": "length"}])
            self.event(choices=[], usage={"prompt_tokens": shape[0], "completion_tokens": shape[1]})
            self.wfile.write(b"data: [DONE]\n\n")


class Toy(ThreadingHTTPServer):
    """Requests whose (tokens in, tokens out) are in `broken` fail, and those in `held` never get text."""

    request_queue_size = 128
    daemon_threads = False

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.ids, self.bodies, self.keys = {}, [], set()
        self.tokenizes, self.broken, self.held = True, [], []
        self.hung_up = threading.Event()

    def prompts(self, length):
        return [body["prompt"] for body in self.bodies if len(body["prompt"]) == length]


@pytest.fixture
def toy():
    with Toy() as server:
        thread = threading.Thread(target=partial(server.serve_forever, poll_interval=0.01))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def run_bench(*arguments):
    return CliRunner().invoke(bench, [str(argument) for argument in arguments], catch_exceptions=False)


def results_of(**sides):
    """Each side is a list of metrics, one for each pair."""
    runs = [
        Run(pair=pair, group="any", side=side, seed=0, metrics=metrics)
        for side, pairs in sides.items()
        for pair, metrics in enumerate(pairs)
    ]
    hardware = Hardware(cpu="A <fast> & small CPU", cores=2, memory_gb=1, system="any", load_at_start=0)
    return Results(
        started="", hardware=hardware, versions={}, model="toy", url=None, threads=2, pairs=3, runs=runs
    )


def summary_of(results, metric):
    return next(each for each in summarise(results) if each.row.metric == metric)


def test_percentiles_are_by_nearest_rank():
    values = list(range(200, 0, -1))
    assert [percentile(values, rank) for rank in (0, 50, 99, 100)] == [1, 100, 198, 200]
    assert percentile([7], 99) == 7


def test_a_ratio_agrees_with_the_figures_beside_it():
    results = results_of(
        subject=[{"solo": 50}, {"solo": 90}, {"solo": 120}, {"solo": 999}],
        peer=[{"solo": 50}, {"solo": 100}, {"solo": 100}],
    )
    assert "| 90.0 tok/s | 100 tok/s    | 0.900 (0.900 to 1.20) | 3 " in render_table(results)


def test_one_failed_run_is_not_hidden_by_the_median():
    results = results_of(subject=[{"solo": 100}, {}], peer=[{"solo": 50}] * 2)
    results.runs[1].errors["solo"] = "it broke"
    assert summary_of(results, "solo").flaw == "failed"
    assert "solo failed on Callboard in 1 run: it broke" in render_table(results)


def test_looping_text_wins_nothing():
    passage = texts.EDIT_PASSAGE
    assert fidelity(passage, f"```python\n{passage.replace('0.2', '0.25')}") > 0.95
    assert fidelity(passage, passage[: len(passage) // 2]) < 0.6
    looped = fidelity(passage, passage + "\nreturn total" * 40)
    results = results_of(
        subject=[{"edit": 900, "edit.fidelity": looped, "solo": 1}], peer=[{"edit": 90, "edit.fidelity": 1}]
    )
    assert summary_of(results, "edit").flaw == "void"
    assert "Edit" not in render_chart(results)


def test_sides_alternate_and_extra_sides_run_only_their_rows():
    jobs = plan(Options(peer=Path("peer"), pairs=2, only=("urgent", "cancel", "returning")))
    latency = [("subject", ["urgent", "cancel"]), ("peer", ["urgent", "cancel"]), ("tuned", ["cancel"])]
    order = [(job.side, [workload.name for workload in job.workloads]) for job in jobs]
    assert order == [*latency, ("subject", ["returning"]), *latency]


def test_the_peers_other_settings_run_less_often():
    jobs = plan(Options(peer=Path("peer"), pairs=4, only=("chat", "edit")))
    names = [[workload.name for workload in job.workloads] for job in jobs if job.side == "ngram"]
    assert names == [["chat", "edit"], ["chat", "edit"]]


def test_every_workload_has_a_row_and_every_row_a_workload():
    assert {row.workload for row in ROWS} == {*NAMES, *REPLAYS, "clients"}


def test_both_sides_get_the_same_model_threads_slots_and_pool():
    group = next(group for group in GROUPS if group.name == "pressure")
    own = " ".join(servers.own_command(group, Path("m.gguf"), 3))
    peer = " ".join(servers.peer_command(Path("peer"), "tuned", group, Path("m.gguf"), 3))
    assert own.endswith("serve --model m.gguf --threads 3 --slots 4 --ctx-size 1024 --no-speculation")
    assert peer == "peer -m m.gguf -t 3 -np 4 -c 1024 --kv-unified -b 64 -ub 64"


@given(st.lists(st.integers(0, 200), max_size=6))
def test_a_stream_reads_the_same_however_it_is_cut(cuts):
    stream = (
        ': ping\n\ndata: {"choices":[{"delta":{"role":"assistant"}}]}\r\n\r\n'
        'data:{"choices":[{"delta":{"content":"né né"},"finish_reason":"stop"}]}\n\n'
        'data: {"choices":[],"usage":{"completion_tokens":4}}\n\ndata: [DONE]\n\n'
    ).encode()
    trace, edges = Trace(), [0, *sorted(cuts), len(stream)]
    for start, end in pairwise(edges):
        trace.feed(stream[start:end])
    assert (trace.text, trace.tokens, len(trace.arrivals), trace.finish_reason) == ("né né", 4, 1, "stop")


def test_a_url_is_measured_and_reported_again_from_its_json(toy, tmp_path):
    saved, drawn, redrawn = tmp_path / "r.json", tmp_path / "a.svg", tmp_path / "b.svg"
    options = ["--pairs", 2, "--only", "solo,batch", "--only", "prefill", "--api-key", "sesame"]
    first = run_bench("--url", f"{toy.url}/v1/", *options, "--json", saved, "--chart", drawn)
    assert first.exit_code == 0
    assert "pair 2/2" in first.stderr
    assert [sorted(run.metrics) for run in load(saved).runs] == [["batch", "solo"], ["prefill"]] * 2
    assert toy.keys == {"Bearer sesame"}
    assert "sesame" not in saved.read_text()
    shapes = [(len(body["prompt"]), body["max_tokens"]) for body in toy.bodies]
    assert [shapes.count(shape) for shape in [(16, 192), (32, 96), (1500, 1)]] == [2, 16, 2]
    assert all(body["temperature"] == 0 and body["ignore_eos"] for body in toy.bodies)
    assert len({tuple(prompt) for prompt in toy.prompts(32)}) == 16

    toy.bodies.clear()
    again = run_bench("--load", saved, "--chart", redrawn)
    assert (again.stdout, redrawn.read_bytes(), toy.bodies) == (first.stdout, drawn.read_bytes(), [])


def test_prompts_share_only_what_their_workload_says(toy):
    assert run_bench("--url", toy.url, "--pairs", 1, "--only", "solo,batch,prefix,turns").exit_code == 0
    for length, shared, count in [(812, 800, 8), (424, 400, 12)]:
        prompts = toy.prompts(length)
        assert len(prompts) == count
        assert all(a[:shared] == b[:shared] and a[shared] != b[shared] for a, b in combinations(prompts, 2))
    for before, after in [(424, 460), (460, 496)]:
        assert sorted(prompt[:before] for prompt in toy.prompts(after)) == sorted(toy.prompts(before))
    alone = [body["prompt"] for body in toy.bodies if len(body["prompt"]) < 400]
    openers = [prompt[0] for prompt in [*alone, toy.prompts(812)[0], toy.prompts(424)[0]]]
    assert len(set(openers)) == len(openers)


def test_conversations_return_after_all_others_have_come(toy, tmp_path):
    run_bench("--url", toy.url, "--pairs", 1, "--only", "returning", "--json", tmp_path / "r.json")
    prompts = [body["prompt"] for body in toy.bodies[-24:]]
    assert [prompt[:1000] for prompt in prompts[12:]] == prompts[:12]
    metrics = load(tmp_path / "r.json").runs[0].metrics
    assert metrics["returning"] == metrics["returning.warm"] / metrics["returning.cold"]


def test_clients_share_a_system_prompt_and_get_percentiles(toy):
    result = run_bench("--url", toy.url, "--pairs", 1, "--clients", 3)
    asked = [body["prompt"] for body in toy.bodies if len(body["prompt"]) > 256]
    assert (len(asked), len({tuple(prompt[:256]) for prompt in asked})) == (12, 1)
    assert "First token, p99" in result.stdout
    assert "Between tokens, p50" in result.stdout


def test_a_server_that_cannot_tokenize_gets_words(toy):
    toy.tokenizes = False
    result = run_bench("--url", toy.url, "--pairs", 1, "--only", "prefill")
    assert len(toy.bodies[-1]["prompt"].split()) == 1500
    assert "counted in words" in result.stdout


def test_cancel_closes_the_connection(toy):
    toy.held = [(3000, 16)]
    assert run_bench("--url", toy.url, "--pairs", 1, "--only", "cancel").exit_code == 0
    assert toy.hung_up.wait(10)


def test_a_failed_workload_is_reported_and_the_rest_go_on(toy, tmp_path):
    toy.broken = [(32, 96), (100, 300)]
    saved = tmp_path / "r.json"
    result = run_bench("--url", toy.url, "--pairs", 1, "--only", "batch,prefix,pressure", "--json", saved)
    assert result.exit_code == 1
    assert "batch failed on server in 1 run" in result.stdout
    assert "out of cells" in result.stdout
    throughput, pressure = load(saved).runs
    assert (list(throughput.metrics), pressure.metrics, pressure.errors) == (["prefix"], {"pressure": 0}, {})


def test_a_server_that_hangs_is_given_up_on(toy):
    toy.held = [(16, 192)]
    options = Options(url=toy.url, pairs=1, only=("solo",), workload_seconds=1.5)
    jobs = plan(options)
    run = Runner(options, jobs, Path()).execute(jobs[0], lambda *_: None)
    assert run.errors == {"solo": "not finished after 1.5 s"}


def test_tokens_are_counted_from_usage_when_chunks_hold_several(toy):
    body = {"prompt": [1], "max_tokens": 10}
    trace = asyncio.run(Client(toy.url).stream("/v1/completions", body, Trace()))
    assert (trace.tokens, len(trace.arrivals)) == (10, 5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "sollo"], "no workload is called sollo"),
        (["--url", "127.0.0.1:80"], "is not a URL"),
        (["--url", "http://127.0.0.1:port"], "is not a valid URL"),
        (["--url", "http://127.0.0.1", "--only", "memory"], "cannot be measured through --url"),
        (["--load", __file__], "does not hold benchmark results"),
        (["--peer", __file__], "the peer does not run"),
        (["--json", "no/such/folder.json"], "no such folder"),
    ],
)
def test_mistakes_are_named_before_anything_runs(arguments, message):
    result = run_bench(*arguments)
    assert result.exit_code == 1
    assert message in result.stderr


def test_a_url_that_nobody_serves_is_named():
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unserved.getsockname()[1]}"
        assert url in run_bench("--url", url).stderr


def test_a_server_that_dies_at_start_shows_its_last_words():
    command = [sys.executable, "-c", "raise SystemExit('no such model')"]
    with pytest.raises(BenchError, match="no such model"), servers.serving(command):
        pass


def test_the_chart_draws_bars_to_scale_and_shows_losses(tmp_path):
    results = results_of(
        subject=[{"cancel": 0.5, "solo": 80}], peer=[{"cancel": 5, "solo": 100}], tuned=[{"cancel": 1}]
    )
    save(results, tmp_path / "r.json")
    assert load(tmp_path / "r.json") == results
    chart = ElementTree.fromstring(render_chart(results))
    bars = [rect for rect in chart.iter(f"{SVG}rect") if rect.get("height") == "10"]
    longest = max(float(bar.get("width")) for bar in bars)
    drawn = [(bar.get("class"), round(float(bar.get("width")) / longest, 2)) for bar in bars]
    assert drawn == [("subject", 0.1), ("peer", 1), ("tuned", 0.2), ("subject", 0.8), ("peer", 1)]
    labels = {text.text for text in chart.iter(f"{SVG}text")}
    assert {"500 ms", "10× faster", "1.25× slower", "llama-server -b 64 -ub 64"} <= labels


def test_the_chart_claims_no_win_that_its_bars_contradict():
    results = results_of(
        subject=[{"solo": rate} for rate in (70, 80, 110)], peer=[{"solo": rate} for rate in (60, 90, 100)]
    )
    labels = {text.text for text in ElementTree.fromstring(render_chart(results)).iter(f"{SVG}text")}
    assert "level" in labels


@pytest.mark.slow
def test_a_real_run_starts_and_stops_its_own_server(tmp_path):
    before = psutil.Process().children()
    saved = tmp_path / "r.json"
    result = run_bench("-m", CHAT_MODEL, "-t", 1, "--pairs", 1, "--only", "solo", "--json", saved)
    assert result.exit_code == 0, result.output
    [run] = load(saved).runs
    assert run.metrics["solo"] > 0
    assert run.resident_mb > 100
    assert "--no-speculation" in run.command
    assert set(psutil.Process().children()) <= set(before)
