"""Tools that are strict or ruled out while the model is free to answer, and tools whose schemas are bad."""

import pytest

from callboard import CallboardError, InvalidRequestError
from callboard.engine.chat.formats import FINAL_HEADER
from callboard.engine.grammar import constraints
from callboard.testing import ScriptedEngine, tool_call
from tests.support.chat_fixtures import (
    TEMPLATES,
    TOOLS,
    USER,
    VOCABULARY,
    parse,
    prompt_for,
    request,
    written,
)
from tests.support.constraints import compiled, follows


def tool(name, strict=False, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


COUNT, NOTE = tool("count", strict=True, to={"type": "integer"}), tool("note", text={"type": "string"})
ONLY_NOTE = {
    "type": "allowed_tools",
    "allowed_tools": {"mode": "auto", "tools": [{"type": "function", "function": {"name": "note"}}]},
}


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize(
    ("tool_choice", "possible"),
    [("auto", {"text", "count", "note"}), (ONLY_NOTE, {"text", "note"}), ("none", {"text"})],
    ids=["strict", "allowed", "none"],
)
def test_free_text_leads_only_to_calls_that_may_be_made(name, tool_choice, possible):
    options = {"tools": [COUNT, NOTE], "tool_choice": tool_choice}
    prompt = prompt_for(TEMPLATES[name], **options)
    layout, form = prompt.layout, prompt.layout.calls
    thought = layout.reasoning.closer + layout.reasoning.gap if layout.start == "reasoning" else ""

    def call(name, arguments):
        return thought + written(form, name, arguments)

    outputs = {
        "text": thought + FINAL_HEADER * layout.channels + '{"name": "Ada"} is <b>[here]',
        "count": call("count", {"to": 3}),
        "note": call("note", {"anything": 1}),
        "bad count": call("count", {"to": "three"}),
    }
    assert {key for key in outputs if follows(compiled(TEMPLATES[name], **options), outputs[key])} == possible
    if "note" in possible and form.openers and form.delimiters[0].startswith(form.openers):
        output = thought + "Let me <see.\n" + outputs["note"].removeprefix(thought)
        assert follows(compiled(TEMPLATES[name], **options), output)
        assert parse(prompt, output) == ("Let me <see.", "", [("note", '{"anything": 1}')])


@pytest.mark.anyio
async def test_a_strict_call_that_slips_past_the_grammar_does_not_end_as_a_call():
    replies = [tool_call("count", {"to": 3}), '{"name":"count","arguments":{"to":"x"}}', "One. Two."]
    async with ScriptedEngine(replies) as engine:
        ends = [(await engine.chat([USER], tools=[COUNT], stop=["."])).finish_reason for _ in replies]
    assert ends == ["tool_calls", "length", "stop"]


@pytest.mark.anyio
@pytest.mark.parametrize("bad", [{"type": "strin"}, {"$ref": "elsewhere.json"}])
async def test_a_tool_with_a_bad_schema_fails_only_when_it_is_called(bad):
    broken = tool("broken", value=bad)
    async with ScriptedEngine([tool_call("count", {"to": 3}), tool_call("broken", {"value": 1})]) as engine:
        assert (await engine.chat([USER], tools=[broken, COUNT], tool_choice="required")).tool_calls
        with pytest.raises(CallboardError, match="'broken'"):
            await engine.chat([USER], tools=[broken, COUNT], tool_choice="required")
        with pytest.raises(InvalidRequestError, match="'broken'"):
            await engine.chat([USER], tools=[broken], tool_choice="required")


@pytest.mark.anyio
async def test_an_answer_that_fails_its_check_does_not_end_with_stop():
    async with ScriptedEngine(["[1, 2]", "<think>[]</think>\n\n[1, 1]"]) as engine:
        schema = {"type": "array", "uniqueItems": True}
        assert (await engine.chat([USER], json_schema=schema)).finish_reason == "stop"
        reply = await engine.chat([USER], json_schema=schema)
    assert (reply.finish_reason, reply.text) == ("length", "[1, 1]")


def test_identical_constraints_are_compiled_once_and_those_that_wait_are_bounded(monkeypatch):
    monkeypatch.setattr(constraints, "_CACHE_BYTES", 2**20)
    compiler = constraints.ConstraintCompiler(VOCABULARY)
    first, second = (compiler.compile(request(tools=TOOLS, choice=["a"]), None) for _ in range(2))
    grammar = first().grammar
    assert second().grammar is grammar
    waiting = [compiler.compile(request(choice=[str(number)]), None) for number in range(10)]
    assert sum(map(constraints._size, compiler._cache.kept.values())) <= 2**20
    assert first().grammar is not grammar
    assert all(follows(new(), str(number)) for number, new in enumerate(waiting))
