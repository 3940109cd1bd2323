"""Every door takes and refuses the same requests."""

import enum
import json
from collections import deque
from contextlib import asynccontextmanager
from dataclasses import dataclass
from types import MappingProxyType

import httpx
import numpy as np
import pytest

from callboard import Client, Hooks, InvalidRequestError, Limits
from callboard.protocols import Chat, Complete, Delta
from callboard.protocols.checking import checked
from callboard.testing import ScriptedEngine
from tests.support.probes import events_until_ended
from tests.support.serving import serving

pytestmark = pytest.mark.anyio


class Text(str):
    pass


class Role(enum.Enum):
    USER = "user"


@dataclass
class Said:
    role: str
    content: str


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


@asynccontextmanager
async def echoing(remote=False, **options):
    async with ScriptedEngine(lambda prompt: prompt, **options) as engine, serving(engine) as doors:
        if remote:
            async with Client(doors.unix) as client:
                yield client, doors
        else:
            yield engine, doors


@pytest.mark.parametrize("remote", [False, True])
async def test_any_sequence_mapping_or_text_is_taken(remote):
    message = {"role": "user", "content": "hi"}
    async with echoing(remote) as (engine, _):
        expected = await engine.apply_template([message])
        for messages in (
            deque([message]),
            (MappingProxyType(message),),
            [{Text("role"): Role.USER, "content": Text("hi")}],
            [Said("user", np.str_("hi"))],
        ):
            assert await engine.apply_template(messages) == expected
        for prompt in (range(97, 100), np.arange(97, 100), deque(map(np.int32, b"abc")), Text("abc")):
            assert (await engine.complete(prompt, stop=deque(["z"]))).text == "abc"


@pytest.mark.parametrize("remote", [False, True])
async def test_half_a_character_is_replaced_at_every_door(remote):
    async with echoing(remote) as (engine, doors), httpx.AsyncClient(trust_env=False) as http:
        response = await http.post(f"{doors.url}/completion", content=json.dumps({"prompt": "a\ud83eb"}))
        assert (await engine.complete("a\ud83eb")).text == response.json()["content"] == "a\ufffdb"


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("content", [float("nan"), object(), {"text": b"x"}.values(), 1j])
async def test_an_error_has_the_whole_path(remote, content):
    async with echoing(remote) as (engine, _):
        with pytest.raises(InvalidRequestError, match=r"^`messages\[0\]\.content` ") as caught:
            await engine.chat([{"role": "user", "content": content}])
    assert caught.value.path == "messages[0].content"


async def test_a_number_that_is_not_finite_has_its_path_over_http():
    body = b'{"messages": [{"role": "user", "content": NaN}]}'
    async with echoing() as (_, doors), httpx.AsyncClient(trust_env=False) as http:
        response = await http.post(f"{doors.url}/v1/chat/completions", content=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "messages[0].content")


@pytest.mark.parametrize("remote", [False, True])
async def test_depth_is_counted_alike_at_every_door(remote):
    messages = [{"role": "user", "content": "hi"}]
    async with (
        echoing(remote, limits=Limits(max_json_depth=8)) as (engine, doors),
        httpx.AsyncClient(trust_env=False) as http,
    ):
        for depth, status in ((6, 200), (7, 400)):
            options = {"chat_template_kwargs": {"a": nested(depth)}, "max_tokens": 1}
            response = await http.post(
                f"{doors.url}/v1/chat/completions", json={"messages": messages, **options}
            )
            assert response.status_code == status
        await engine.chat(messages, chat_template_kwargs={"a": nested(6)}, max_tokens=1)
        with pytest.raises(InvalidRequestError, match="more than 8 levels"):
            await engine.chat(messages, chat_template_kwargs={"a": nested(7)})


def test_a_value_that_is_far_larger_than_its_memory_is_refused():
    doubled, itself = [], []
    for _ in range(50):
        doubled = [doubled, doubled]
    itself += [itself, itself]
    for value in (doubled, itself, ["x" * 2**20] * 10**5, range(10**15)):
        with pytest.raises(InvalidRequestError, match="the request"):
            checked(Chat(id="a", messages=[{"content": value}]), Limits())


async def test_a_request_is_the_engines_own_once_it_is_sent():
    async with echoing() as (engine, _), engine.connect() as channel:
        await channel.send(Complete(id="a", prompt=(prompt := [list(b"abc")])))
        prompt[0].clear()
        prompt.append("more")
        events = (await events_until_ended(channel, "a"))["a"]
    assert "".join(event.text for event in events if isinstance(event, Delta)) == "abc"


async def test_what_a_hook_leaves_is_checked():
    class Appending(Hooks):
        def on_request(self, request):
            request.messages.append(
                {"role": "user", "content": request.messages[0]["content"] * float("inf")}
            )

    async with echoing(hooks=Appending()) as (engine, _):
        with pytest.raises(InvalidRequestError, match=r"messages\[1\]\.content"):
            await engine.chat([{"role": "user", "content": 1}])


@pytest.mark.parametrize("option", ["progress", "labels", "id", "temprature"])
async def test_only_the_documented_options_are_taken(option):
    async with echoing() as (engine, _):
        with pytest.raises(TypeError, match=option):
            engine.stream(messages=[], **{option: True})
