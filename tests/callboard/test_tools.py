import datetime
import enum
import threading
from functools import partial
from typing import Annotated, Literal

import anyio.lowlevel
import pydantic
import pytest

from callboard import InvalidRequestError, ToolError
from callboard.testing import ScriptedEngine, tool_call
from callboard.tools import Function

pytestmark = pytest.mark.anyio
ASK = [{"role": "user", "content": "Hi"}]


class Seat(enum.Enum):
    WINDOW = "window"


class Guest(pydantic.BaseModel):
    name: str


def weather(city: str, /, unit: Literal["C", "F"] = "C", day: Annotated[datetime.date, "When"] | None = None):
    """Tells the weather.

    Args:
        city: A city's name.
    """
    if city == "Atlantis":
        raise ToolError("no such city")
    return {"city": city, "unit": unit, "day": day, "note": "é".encode()}


async def book(user: int, guests: list[Guest], seat: Annotated[Seat, "Where to sit"]) -> Guest:
    await anyio.lowlevel.checkpoint()
    return Guest(name=f"{user} {guests[0].name} {seat.name}")


def test_the_schema_comes_from_the_signature_and_the_docstring():
    function = Function(weather).definition["function"]
    assert (function["name"], function["description"]) == ("weather", "Tells the weather.")
    properties = function["parameters"]["properties"]
    assert (list(properties), function["parameters"]["required"]) == (["city", "unit", "day"], ["city"])
    assert properties["city"] == {"type": "string", "description": "A city's name."}
    assert properties["unit"] == {"enum": ["C", "F"], "default": "C"}
    bound = Function(partial(book, user=7)).definition["function"]["parameters"]
    assert (list(bound["properties"]), bound["properties"]["seat"]["description"]) == (
        ["guests", "seat"],
        "Where to sit",
    )


async def test_an_agent_loop_reads_results_and_mistakes():
    booking = {"guests": [{"name": "Ada"}], "seat": "window"}
    cases = [
        ("weather", {"city": "Oslo", "day": "2024-02-29"}, '"unit": "C", "day": "2024-02-29", "note": "é"}'),
        ("book", booking, '{"name": "7 Ada WINDOW"}'),
        ("book", booking | {"user": 1}, "has no argument 'user'"),
        ("book", {"seat": "window"}, "guests"),
        ("weather", {"city": 5}, "Expected `str`, got `int` - at `$.city`"),
        ("weather", {"city": "Atlantis"}, "no such city"),
        ("launch", {}, "there is no tool 'launch': the tools are ['weather', 'book']"),
    ]
    script = ["".join(tool_call(name, arguments) for name, arguments, _ in cases), "Done."]
    messages, tools = list(ASK), [weather, partial(book, user=7)]
    async with ScriptedEngine(script) as engine:
        while (reply := await engine.chat(messages, tools=tools)).tool_calls:
            messages += [reply.message, *await reply.call_tools()]
        assert (reply.message, await reply.call_tools()) == ({"role": "assistant", "content": "Done."}, [])
        assert await engine.count_tokens(messages, tools=tools) == reply.usage.prompt_tokens
    for call, result, (*_, expected) in zip(messages[1]["tool_calls"], messages[2:], cases, strict=True):
        assert result["tool_call_id"] == call["id"]
        assert expected in result["content"]


async def test_a_blocking_function_runs_off_the_loop_and_a_cut_call_is_not_run():
    def thread(padding: str = "") -> int:
        return threading.get_ident()

    async with ScriptedEngine(tool_call("thread", {"padding": "x" * 50})) as engine:
        (result,) = await (await engine.chat(ASK, tools=[thread])).call_tools()
        assert int(result["content"]) != threading.get_ident()
        (result,) = await (await engine.chat(ASK, tools=[thread], max_tokens=70)).call_tools()
        assert "truncated" in result["content"]


async def test_the_applications_mistakes_are_raised():
    def opaque(lock: threading.Event): ...

    async with ScriptedEngine(tool_call("weather", {"city": "Oslo"})) as engine:
        with pytest.raises(InvalidRequestError, match=r"opaque.*Event has no JSON form"):
            await engine.chat(ASK, tools=[opaque])
        reply = await engine.chat(ASK, tools=[Function(weather).definition])
        with pytest.raises(TypeError, match="given as a dict"):
            await reply.call_tools()


def test_types_that_the_model_never_sees_need_not_exist():
    def find(session: "Session", guests: list["Guest"]) -> "Frame":  # noqa: F821
        return guests

    assert Function(partial(find, None)).call('{"guests": [{"name": "a"}]}') == [Guest(name="a")]


def test_a_pydantic_field_as_a_default_describes_its_argument():
    def find(city: str = pydantic.Field(description="A city"), days: int = pydantic.Field(3, ge=1)):
        return city, days

    tool = Function(find)
    parameters = tool.definition["function"]["parameters"]
    assert (parameters["required"], parameters["properties"]["city"]["description"]) == (["city"], "A city")
    assert tool.call('{"city": "Oslo"}') == ("Oslo", 3)
