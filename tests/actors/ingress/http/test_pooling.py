"""Embeddings and reranking over HTTP, on the real models."""

import pytest

from callboard import Engine
from tests.conftest import EMBEDDING_MODEL, RERANK_MODEL
from tests.support import reference
from tests.support.http_clients import QUESTION, clients_of

pytestmark = pytest.mark.anyio

TEXTS = list(reference.EMBEDDINGS)
RANKED = list(reference.RERANK_SCORES)


@pytest.fixture(scope="module")
async def embedder(anyio_backend):
    async with Engine(EMBEDDING_MODEL, threads=1) as engine, clients_of(engine) as clients:
        yield clients


@pytest.fixture(scope="module")
async def reranker(anyio_backend):
    async with Engine(RERANK_MODEL, threads=1) as engine, clients_of(engine) as clients:
        yield clients


def near(text):
    return pytest.approx(reference.EMBEDDINGS[text], abs=0.01)


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float", "dimensions": 384}])
async def test_the_sdk_gets_the_reference_vectors_in_order(embedder, options):
    # Enough of them for the answer to be encoded off the loop, and as floats to be sent in pieces.
    texts = TEXTS * 20
    reply = await embedder.openai.embeddings.create(model="any", input=texts, **options)
    assert [each.index for each in reply.data] == list(range(40))
    assert [each.embedding[:8] for each in reply.data] == [near(text) for text in texts]
    assert reply.usage.total_tokens == reply.usage.prompt_tokens > 200


async def test_every_shape_of_input_gives_the_same_vector(embedder):
    text = TEXTS[0]
    tokens = (await embedder.post("/tokenize", content=text, add_special=True))["tokens"]
    for given in (text, [text], tokens, [tokens]):
        (item,) = (await embedder.post("/v1/embeddings", input=given, encoding_format=None))["data"]
        assert item["embedding"][:8] == near(text)
    (item,) = await embedder.post("/embedding", content=text)
    assert item["embedding"][0][:8] == near(text)
    (item,) = await embedder.post("/embedding", content=text, embd_normalize=-1)
    assert sum(value**2 for value in item["embedding"][0]) > 2


async def test_what_cannot_be_embedded_is_refused(embedder):
    assert "maximum context length" in await embedder.refusal("/v1/embeddings", input="word " * 600)
    assert (await embedder.post("/v1/embeddings", input="word " * 600, truncate=True))["usage"][
        "total_tokens"
    ] <= 512
    assert "`dimensions`" in await embedder.refusal("/v1/embeddings", input="a", dimensions=640)
    assert "`input`" in await embedder.refusal("/v1/embeddings", input=[])
    assert "cannot generate" in await embedder.refusal("/v1/chat/completions", messages=QUESTION)


async def test_documents_are_ranked_in_both_shapes(reranker):
    documents = [RANKED[2], {"text": RANKED[0]}, RANKED[1]]
    query = reference.RERANK_QUERY
    reply = await reranker.post(
        "/v1/rerank", query=query, documents=documents, top_n=2, return_documents=True
    )
    assert [(each["index"], each["document"]["text"]) for each in reply["results"]] == [
        (1, RANKED[0]),
        (2, RANKED[1]),
    ]
    assert reply["results"][0]["relevance_score"] > reply["results"][1]["relevance_score"]
    bare = await reranker.post("/rerank", query=query, texts=RANKED[::-1])
    assert [(each["index"], set(each)) for each in bare] == [
        (index, {"index", "score"}) for index in (2, 1, 0)
    ]
    assert "`documents[0].image`" in await reranker.refusal(
        "/rerank", query=query, documents=[{"image": "x"}]
    )
