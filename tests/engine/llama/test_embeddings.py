"""An embedding model's prompts, shortened vectors, pooling, and a multilingual encoder."""

import json
import shutil

import numpy as np
import pytest

from callboard import Engine, InvalidRequestError, ModelError, http_client
from callboard.engine.models import cache, embedding_prompts
from tests.support import reference
from tests.support.probes import exact_engine
from tests.support.tiny_checkpoints import write_bert

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

PROMPTS = {"query": "query: ", "passage": "passage: ", "clustering": "group: "}


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CALLBOARD_CACHE", str(tmp_path / "cache"))


def write_prompts(folder):
    (folder / embedding_prompts.FILE).write_text(json.dumps({"prompts": PROMPTS}), encoding="utf-8-sig")


async def test_a_conversion_keeps_the_models_prompts(tmp_path, own_cache):
    write_bert(folder := tmp_path / "model")
    write_prompts(folder)
    async with Engine(folder, threads=1) as engine:
        assert engine.model.embedding_prompts == PROMPTS


async def test_input_type_applies_the_prompts_beside_a_file_or_those_that_are_given(tiny, tmp_path):
    path = shutil.copy(tiny(pooling="mean"), tmp_path)
    write_prompts(tmp_path)
    async with exact_engine(path) as engine, http_client(engine) as http:
        for input_type, prefix in (
            ("query", "query: "),
            ("document", "passage: "),
            ("clustering", "group: "),
            (None, ""),
        ):
            assert await engine.embed("text", input_type=input_type) == await engine.embed(prefix + "text")
        response = await http.post("/v1/embeddings", json={"input": "text", "input_type": "search_query"})
        assert response.json()["data"][0]["embedding"] == await engine.embed("query: text")
        with pytest.raises(
            InvalidRequestError, match="'query', 'document', 'passage', 'clustering', not 'qurey'"
        ):
            await engine.embed("text", input_type="qurey")
        with pytest.raises(InvalidRequestError, match="cannot be token ids"):
            await engine.embed([await engine.tokenize("text")], input_type="query")
    async with exact_engine(path, embedding_prompts={"query": "q: "}) as engine:
        assert await engine.embed("text", input_type="query") == await engine.embed("q: text")
        assert await engine.embed("text", input_type="document") == await engine.embed("text")
    async with exact_engine(path, embedding_prompts={"web_search_query": "q: "}) as engine:
        with pytest.raises(InvalidRequestError, match="one of 'web_search_query', not 'query'"):
            await engine.embed("text", input_type="query")


async def test_a_conversion_that_is_too_old_to_have_prompts_says_so(tiny, own_cache):
    (entry := cache.converted_entry("org/old")).mkdir(parents=True)
    async with exact_engine(shutil.copy(tiny(pooling="mean"), entry)) as engine:
        assert await engine.embed("text")
        with pytest.raises(InvalidRequestError, match="callboard rm"):
            await engine.embed("text", input_type="query")


async def test_damaged_prompts_are_named(tiny, tmp_path):
    (tmp_path / embedding_prompts.FILE).write_text('{"prompts": [1]}')
    with pytest.raises(ModelError, match=embedding_prompts.FILE):
        await exact_engine(shutil.copy(tiny(pooling="mean"), tmp_path)).start()


async def test_dimensions_shortens_and_normalises(tiny):
    async with exact_engine(tiny(pooling="mean")) as engine:
        raw = np.array(await engine.embed("text", normalize=False))
        assert await engine.embed("text", dimensions=96) == pytest.approx(raw[:96] / np.linalg.norm(raw[:96]))
        assert await engine.embed("text", dimensions=96, normalize=False) == raw[:96].tolist()
        for bad in (0, 129):
            with pytest.raises(InvalidRequestError, match="dimensions"):
                await engine.embed("text", dimensions=bad)


async def test_pooling_makes_a_model_embed_whose_file_does_not_say(tiny):
    async with exact_engine(tiny(pooling="last")) as engine:
        expected = await engine.embed("text")
    async with exact_engine(tiny(), pooling="last") as engine:
        assert engine.model.tasks == ["embed"] and await engine.embed("text") == expected
    with pytest.raises(ValueError, match="pooling must be"):
        Engine(tiny(), pooling="max")


async def test_a_multilingual_encoder_agrees_with_transformers():
    async with Engine("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2") as engine:
        for text, (tokens, start) in reference.MULTILINGUAL.items():
            assert await engine.tokenize(text, add_special=True) == tokens
            assert (await engine.embed(text))[:6] == pytest.approx(start, abs=0.002)
