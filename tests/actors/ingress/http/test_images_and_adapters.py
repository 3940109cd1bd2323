"""Images and adapters in each dialect, on tiny real models."""

import pytest

from callboard import Engine
from tests.support.dialects import CHAT, MESSAGES, RESPONSES, ask, call, result
from tests.support.http_clients import QUESTION, clients_of
from tests.support.tiny_adapters import write_adapted
from tests.support.tiny_projectors import drawing, image_part, write_tiny_projector

pytestmark = pytest.mark.anyio

URL = image_part(drawing())["image_url"]["url"]
NOWHERE = "http://127.0.0.1:1/cat.png"


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def api(anyio_backend, tiny, tmp_path_factory):
    write_tiny_projector(projector := tmp_path_factory.mktemp("projector") / "mmproj.gguf", "gemma3")
    async with Engine(tiny(), projector=projector, threads=1) as engine, clients_of(engine) as clients:
        yield clients


def image(path, url=URL):
    if path == CHAT:
        return {"type": "image_url", "image_url": {"url": url}}
    if path == RESPONSES:
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    data = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    return {"type": "image", "source": data if url.startswith("data:") else {"type": "url", "url": url}}


def from_user(path, part):
    return [{"role": "user", "content": [part]}]


def from_tool(path, part):
    return [*QUESTION, call(path, {}), result(path, [part])]


@pytest.mark.parametrize("history", [from_user, from_tool])
async def test_an_image_makes_the_same_prompt_in_every_dialect(api, history):
    async def usage(path, url=URL):
        return (await ask(api, path, history(path, image(path, url)), max_tokens=1))["usage"]

    length = (await usage(CHAT))["prompt_tokens"]
    assert (await usage(MESSAGES))["cache_read_input_tokens"] == length - 1
    assert (await usage(RESPONSES))["input_tokens_details"]["cached_tokens"] == length - 1
    other = await usage(RESPONSES, image_part(drawing("blue"))["image_url"]["url"])
    assert other["input_tokens_details"]["cached_tokens"] < length - 16


async def test_a_tools_link_to_an_image_is_left_out_and_ends_no_conversation(api):
    rendered = await api.post("/apply-template", messages=from_tool(CHAT, image(CHAT, NOWHERE)))
    assert "[image left out]" in rendered["prompt"]


async def test_the_server_never_fetches_an_image(api):
    parts = [(path, image(path, url)) for path in (CHAT, MESSAGES, RESPONSES) for url in (NOWHERE, "cat.png")]
    parts.append((RESPONSES, {"type": "input_image", "file_id": "file-1"}))
    parts.append((MESSAGES, {"type": "image", "source": {"type": "file", "file_id": "file-1"}}))
    for path, part in parts:
        messages = from_user(path, part)
        assert "never fetches" in await api.refusal(path, messages=messages, input=messages)


async def test_every_dialect_takes_an_adapter(tmp_path):
    base, adapter, _ = write_adapted(tmp_path)
    engine = Engine(base, adapters={"sql": adapter}, threads=1)
    options = {"messages": QUESTION, "input": QUESTION, "max_tokens": 6, "temperature": 0}
    async with engine, clients_of(engine) as api:

        async def text(path, **fields):
            reply = await api.post(path, **options, **fields)
            if path == CHAT:
                return reply["choices"][0]["message"]["content"]
            return (reply["output"][0] if path == RESPONSES else reply)["content"][0]["text"]

        adapted = await text(CHAT, model="sql")
        assert adapted != await text(CHAT)
        assert [await text(path, adapter="sql") for path in (CHAT, MESSAGES, RESPONSES)] == [adapted] * 3
        refused = await api.http.post("/completion", json={"prompt": "a", "adapter": "poems"})
        assert refused.status_code == 404 and "'poems'" in refused.text and "'sql'" in refused.text
