"""Real models, fetched by name and converted, give what transformers gives."""

import pytest

from callboard import Engine
from tests.conftest import EMBEDDING_MODEL, RERANK_MODEL
from tests.support import reference

pytestmark = pytest.mark.anyio


async def test_tokenisation(engine):
    assert {text: await engine.tokenize(text) for text in reference.TOKENIZED} == reference.TOKENIZED


async def test_chat_prompt_and_greedy_reply(engine):
    assert await engine.apply_template(reference.CHAT_MESSAGES) == reference.CHAT_PROMPT
    assert await engine.tokenize(reference.CHAT_PROMPT, add_special=True) == reference.CHAT_PROMPT_TOKENS
    reply = await engine.chat(reference.CHAT_MESSAGES, temperature=0, max_tokens=len(reference.GREEDY_TOKENS))
    assert (reply.choices[0].tokens, reply.text) == (reference.GREEDY_TOKENS, reference.GREEDY_TEXT)


async def test_prompt_logprobs(engine):
    reply = await engine.complete(reference.SCORED_TEXT, echo=True, logprobs=0, max_tokens=0)
    scored = reply.choices[0].logprobs
    assert [entry.token for entry in scored] == reference.SCORED_TOKENS
    expected = pytest.approx(reference.PROMPT_LOGPROBS, abs=reference.LOGPROB_TOLERANCE)
    assert [entry.logprob for entry in scored] == expected


@pytest.mark.slow
async def test_embeddings():
    async with Engine(EMBEDDING_MODEL, threads=1) as engine:
        vectors = await engine.embed(list(reference.EMBEDDINGS))
    for vector, expected in zip(vectors, reference.EMBEDDINGS.values(), strict=True):
        assert vector[:8] == pytest.approx(expected, abs=0.001)


@pytest.mark.slow
async def test_reranking():
    best_first = list(reference.RERANK_SCORES)
    async with Engine(RERANK_MODEL, threads=1) as engine:
        ranked = await engine.rerank(reference.RERANK_QUERY, best_first[::-1])
    assert [entry.document for entry in ranked] == best_first
    assert [entry.score for entry in ranked] == pytest.approx(
        list(reference.RERANK_SCORES.values()), abs=0.02
    )
