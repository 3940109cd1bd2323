"""Models of real shapes with random weights."""

import json
import math
from dataclasses import replace

import pytest
from click.testing import CliRunner

from callboard import SyncEngine
from callboard.bench.random_models import write_random_model
from callboard.bench.shapes import SHAPES
from callboard.cli.bench import bench
from tests.support.small_shapes import SMALL_SHAPES

BILLIONS = {
    "llama-8b": 8.03,
    "gemma-4-26b": 25.2,
    "gpt-oss-20b": 20.9,
    "qwen3.5-9b": 8.95,
    "qwen3.5-27b": 26.9,
}


@pytest.mark.parametrize("name", SHAPES)
def test_a_shape_has_as_many_weights_as_its_models_text_part(name):
    assert sum(map(math.prod, SHAPES[name].tensors().values())) / 1e9 == pytest.approx(
        BILLIONS[name], abs=0.06
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL_SHAPES)
def test_quantised_random_weights_give_logits_that_depend_on_the_prompt(tmp_path, name):
    path = write_random_model(tmp_path / "model.gguf", replace(SMALL_SHAPES[name], layers=12))
    with SyncEngine(path, ctx_size=256, threads=1) as engine:
        reply = engine.complete(["one text", "another text"], max_tokens=1, temperature=0, logprobs=0)
    first, second = (choice.logprobs[0].logprob for choice in reply.choices)
    assert -7 < first < 0 and first != second


@pytest.mark.slow
def test_the_benchmark_runs_on_one_with_no_download(monkeypatch, tmp_path):
    monkeypatch.setitem(SHAPES, "small", SMALL_SHAPES["qwen35"])
    arguments = [
        "--model",
        "random:small",
        "--only",
        "solo",
        "--pairs",
        "1",
        "-t",
        "1",
        "--json",
        tmp_path / "r.json",
    ]
    assert CliRunner().invoke(bench, list(map(str, arguments))).exit_code == 0
    assert json.loads((tmp_path / "r.json").read_text())["runs"][0]["metrics"]["solo"] > 0


def test_an_unknown_shape_is_refused_with_the_known_ones():
    result = CliRunner().invoke(bench, ["--model", "random:huge", "--only", "solo"])
    assert result.exit_code == 1 and "random:qwen3.5-9b" in result.output
