"""The choice of kernels, and filled batches, change the speed and nothing else."""

import math

import numpy as np
import pytest

from callboard.engine.llama import repacking
from callboard.engine.llama.quantising import quantise
from tests.support.probes import exact_engine, letters, record_decodes, stepper_of

pytestmark = pytest.mark.anyio
Q4_K_S = 14


@pytest.fixture(scope="module")
def quantised(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("quantised") / "tiny.gguf"
    quantise(tiny(), path, Q4_K_S, lambda *progress: None)
    return path


async def answer(engine, prompt, tokens=8):
    reply = await engine.complete(prompt, max_tokens=tokens, temperature=0, logprobs=0)
    return reply.text, np.array([entry.logprob for entry in reply.choices[0].logprobs])


async def test_large_batches_use_the_files_weights_and_small_ones_the_copy(quantised, monkeypatch):
    monkeypatch.setattr(repacking, "_WORTHWHILE", math.inf)
    results = {}
    for repack in (None, True, False):
        async with exact_engine(quantised, repack=repack) as engine:
            results[repack] = [(await answer(engine, letters(size, size), 1))[1] for size in (100, 8, 200)]
            weights = stepper_of(engine).backend.layouts._weights
            if repack is None and not weights:
                pytest.skip("the library does not repack these weights on this processor")
            assert bool(weights) == (repack is None)
    assert results[None][1] == results[True][1]
    assert np.allclose(results[None], results[False], atol=0.1)


async def test_without_a_mapped_file_there_is_only_the_copy(quantised, monkeypatch):
    monkeypatch.setattr(repacking, "_WORTHWHILE", math.inf)
    async with exact_engine(quantised, mmap=False) as engine:
        assert not stepper_of(engine).backend.layouts._weights


async def test_flash_attention_changes_no_answer(tiny):
    answers = []
    for flash_attention in (True, False):
        async with exact_engine(tiny(), flash_attention=flash_attention) as engine:
            answers.append(await answer(engine, letters(100)))
    assert answers[0][0] == answers[1][0]
    assert np.allclose(answers[0][1], answers[1][1], atol=0.01)


@pytest.mark.parametrize("beside_a_stream", [False, True])
async def test_filling_changes_no_output_and_leaves_nothing_behind(tiny, beside_a_stream):
    answers = []
    for fills in (False, True):
        async with exact_engine(tiny(), speculation=False) as engine:
            decodes = record_decodes(engine)
            stepper_of(engine).costs.filler = lambda tokens, start, fills=fills: max(0, 64 - tokens) * fills
            async with engine.stream(
                prompt="a", max_tokens=1000 * beside_a_stream + 1, ignore_eos=True
            ) as stream:
                await anext(stream)
                answers.append([await answer(engine, letters(200)[:size]) for size in (20, 50, 70)])
            assert any(row.filler for decode in decodes for row in decode.rows) == fills
            assert all(decode.outcome != "failed" for decode in decodes)
    for (text, logprobs), (filled_text, filled_logprobs) in zip(*answers, strict=True):
        assert text == filled_text
        assert np.allclose(logprobs, filled_logprobs, atol=0.01)
