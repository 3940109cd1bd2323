import datetime
import enum
import json
import pickle
import re
import uuid
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import pydantic
import pytest
from fastapi.encoders import jsonable_encoder

from callboard import CallboardError, InvalidOutputError, InvalidRequestError
from callboard.testing import ScriptedEngine
from callboard.tools import Function

pytestmark = pytest.mark.anyio
ASK = [{"role": "user", "content": "Hi"}]
ORDER = {"price": "1.10", "at": "2024-02-29T10:00:00Z", "tags": ["a", "a"], "file": "a/b", "sizes": {"7": 1}}
TYPED = {
    "price": Decimal("1.10"),
    "at": datetime.datetime(2024, 2, 29, 10, tzinfo=datetime.UTC),
    "tags": {"a"},
    "file": Path("a/b"),
    "sizes": {7: 1},
}
FIELDS = {
    "price": Decimal,
    "at": datetime.datetime | None,
    "tags": set[str],
    "file": Path,
    "sizes": dict[int, int],
}
KINDS = [
    msgspec.defstruct("Struct", FIELDS.items()),
    dataclass(type("Data", (), {"__annotations__": FIELDS})),
    pydantic.create_model("Model", **FIELDS),
]


@pytest.mark.parametrize("kind", KINDS)
async def test_rich_types_come_back_typed_and_the_model_cannot_write_what_they_reject(kind):
    wrong = [{"price": "about 3"}, {"at": "tomorrow"}, {"sizes": {"big": 1}}]
    answers = [json.dumps([ORDER | change]) for change in ({}, *wrong)]
    async with ScriptedEngine(answers) as engine:
        reply = await engine.chat(ASK, response_format=list[kind])
        assert reply.parsed == [kind(**TYPED)]
        assert reply.to_dict()["choices"][0]["parsed"] == [ORDER]
        for _ in wrong:
            with pytest.raises(CallboardError, match="breaks the request's constraint"):
                await engine.chat(ASK, response_format=list[kind])


class Visit(NamedTuple):
    at: datetime.datetime
    log: Path = Path("log")


class Row(msgspec.Struct, array_like=True, tag=True):
    at: datetime.datetime


Level = enum.IntEnum("Level", ["low"])
AT, ID = ORDER["at"], uuid.UUID(int=1)
NAIVE = TYPED["at"].replace(tzinfo=None)


@pytest.mark.parametrize(
    ("kind", "written", "parsed"),
    [
        (Visit | None, lambda at=AT: [at], Visit(TYPED["at"])),
        (Row, lambda at=AT: ["Row", at], Row(TYPED["at"])),
        (Annotated[datetime.datetime, msgspec.Meta(tz=False)], lambda at=AT[:-1]: at, NAIVE),
        (pydantic.NaiveDatetime, lambda at=AT[:-1]: at, NAIVE),
        (dict[datetime.datetime, int], lambda key=AT: {key: 1}, {TYPED["at"]: 1}),
        (dict[datetime.date, int], lambda key=AT[:10]: {key: 1}, {NAIVE.date(): 1}),
        (dict[datetime.timedelta, int], lambda key="P1D": {key: 1}, {datetime.timedelta(1): 1}),
        (dict[uuid.UUID, int], lambda key=ID.urn[9:]: {key: 1}, {ID: 1}),
        (dict[Level, int], lambda key="1": {key: 1}, {Level.low: 1}),
        (dict[float, int], lambda key="0.5": {key: 1}, {0.5: 1}),
        (dict[Decimal, pydantic.PositiveInt], lambda key="0.1": {key: 1}, {Decimal("0.1"): 1}),
    ],
)
async def test_formats_hold_in_tuples_and_keys(kind, written, parsed):
    async with ScriptedEngine([json.dumps(written()), json.dumps(written("soon"))]) as engine:
        assert (await engine.chat(ASK, response_format=kind)).parsed == parsed
        with pytest.raises(CallboardError, match="breaks the request's constraint"):
            await engine.chat(ASK, response_format=kind)


async def test_a_default_may_be_a_path():
    @dataclass
    class Job:
        out: Path = Path("out")
        sources: tuple[Path, ...] = (Path("src"),)

    def run(job: Job):
        return repr(job.out / job.sources[0])

    async with ScriptedEngine('{"out": "b"}') as engine:
        assert (await engine.chat(ASK, response_format=Job)).parsed == Job(Path("b"))
    tool = Function(run)
    assert tool.definition["function"]["parameters"]["$defs"]["Job"]["properties"]["out"]["default"] == "out"
    assert tool.call('{"job": {}}') == repr(Path("out/src"))


async def test_a_duration_has_only_units_that_parse():
    async with ScriptedEngine(['"P1DT30M"', '"P1Y"']) as engine:
        reply = await engine.chat(ASK, response_format=datetime.timedelta)
        assert reply.parsed == datetime.timedelta(days=1, minutes=30)
        with pytest.raises(CallboardError, match="breaks the request's constraint"):
            await engine.chat(ASK, response_format=datetime.timedelta)


async def test_a_rejected_answer_carries_the_reply():
    def even(number):
        return {0: number}[number % 2]

    kind = Annotated[int, pydantic.AfterValidator(even)]
    async with ScriptedEngine(["3", "4"]) as engine:
        with pytest.raises(InvalidOutputError) as rejected:
            await engine.chat(ASK, response_format=kind, n=2)
    assert [(each.text, each.parsed) for each in rejected.value.reply.choices] == [("3", None), ("4", 4)]


@pytest.mark.parametrize(
    ("form", "parsed"),
    [
        ({"type": "text"}, None),
        ({"type": "json_object"}, {"a": 1}),
        ({"type": "json_schema", "json_schema": {"name": "x", "schema": {"required": ["a"]}}}, {"a": 1}),
    ],
)
async def test_openais_formats(form, parsed):
    async with ScriptedEngine('{"a": 1}') as engine:
        assert (await engine.chat(ASK, response_format=form)).parsed == parsed


async def test_bytes_never_become_base64():
    async with ScriptedEngine('{"data": "abcd"}') as engine:
        assert (
            await engine.chat(ASK, response_format=pydantic.create_model("M", data=bytes))
        ).parsed.data == b"abcd"
        for call in (
            lambda: engine.chat(ASK, response_format=msgspec.defstruct("S", [("data", bytes)])),
            lambda: engine.chat([{"role": "user", "content": b"Hi"}]),
            lambda: engine.complete(b"Hi"),
            lambda: engine.count_tokens([{"role": "user", "content": [{"type": "text", "text": b"Hi"}]}]),
        ):
            with pytest.raises(InvalidRequestError, match="bytes"):
                await call()


async def test_results_can_be_encoded_and_pickled():
    async with ScriptedEngine("Hello") as engine, ScriptedEngine(task="rerank") as ranker:
        reply = await engine.chat(ASK, tools=[re.escape], request_id="mine", logprobs=1)
        ranked = await ranker.rerank("a", ["b", "a"], top_n=1)
    assert jsonable_encoder(reply) == reply.to_dict() == json.loads(msgspec.json.encode(reply))
    assert (reply.id, reply.to_dict()["choices"][0]["text"]) == ("mine", "Hello")
    assert jsonable_encoder(reply.usage)["completion_tokens"] == reply.usage.completion_tokens > 0
    assert jsonable_encoder(ranked) == [{"index": 1, "score": 1.0, "document": "a"}]
    assert pickle.loads(pickle.dumps(reply)) == reply
