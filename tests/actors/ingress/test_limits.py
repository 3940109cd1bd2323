"""Each limit on a request lets through what is at it and refuses what is past it, at every door."""

import pytest

from callboard import Client, InvalidRequestError, Limits, OverloadedError
from callboard.testing import ScriptedEngine
from tests.support.peers import PATIENCE, http_client
from tests.support.serving import serving

pytestmark = pytest.mark.anyio

# The limit, its value, and the fields of a completion that are at it and past it.
CASES = [
    ("max_prompts", 2, {"prompt": ["a"] * 2}, {"prompt": ["a"] * 3}),
    ("max_choices", 2, {"n": 2}, {"n": 3}),
    ("max_stop_strings", 2, {"stop": ["x", "y"]}, {"stop": ["x", "y", "z"]}),
    ("max_stop_length", 2, {"stop": ["éé"]}, {"stop": ["xxx"]}),
    ("max_schema_bytes", 20, {"grammar": 'root ::= "1"'}, {"grammar": 'root ::= "1"' + " " * 20}),
    ("max_schema_bytes", 20, {"json_schema": {"const": 1}}, {"json_schema": {"const": 1, "title": "x" * 20}}),
    ("max_json_depth", 4, {"json_schema": {"enum": [1, [2]]}}, {"json_schema": {"enum": [1, [[[2]]]]}}),
    ("max_body_bytes", 2000, {"prompt": "a" * 1000}, {"prompt": "a" * 2000}),
    ("min_priority", -2, {"priority": -2}, {"priority": -3}),
]


@pytest.mark.parametrize(("name", "value", "allowed", "refused"), CASES, ids=[case[0] for case in CASES])
async def test_a_limit_holds_at_every_door(name, value, allowed, refused):
    allowed, refused = ({"prompt": "a", **fields} for fields in (allowed, refused))
    engine = ScriptedEngine("1", limits=Limits(**{name: value}))
    async with engine, serving(engine) as doors, http_client(doors) as http:
        assert (await http.post("/v1/completions", json=allowed)).json()["choices"][0]["text"] == "1"
        response = await http.post("/v1/completions", json=refused)
        assert response.status_code == (413 if name == "max_body_bytes" else 400)
        assert f" {value}" in response.json()["error"]["message"]
        async with Client(doors.url) as websocket, Client(doors.unix) as socket:
            for door in (engine, websocket, socket):
                assert (await door.complete(**allowed)).text == "1"
                with pytest.raises(InvalidRequestError, match=f" {value}"):
                    await door.complete(**refused)


async def test_the_queue_counts_prompts_from_every_door():
    engine = ScriptedEngine("1", token_delay=PATIENCE, slots=1, limits=Limits(max_queue=3))
    async with (
        engine,
        serving(engine) as doors,
        http_client(doors) as http,
        Client(doors.tcp) as client,
        engine.stream(prompt="a"),
        client.stream(prompt=["b", "c"]),
    ):
        response = await http.post("/v1/completions", json={"prompt": "d"})
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
        for door in (engine, client):
            with pytest.raises(OverloadedError, match="at most 3"):
                await door.complete("d")
        assert (await http.get("/health")).status_code == 200
