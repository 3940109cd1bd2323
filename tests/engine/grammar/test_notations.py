"""An enforced call is written as the model's own template would write it, and still fits its schema."""

import ipaddress
import json
import re
import uuid

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from callboard.engine.grammar.formats import BUILT_IN
from tests.support.chat_fixtures import NOT_JSON, TEMPLATES, decoded, parse, prompt_for, written
from tests.support.constraints import another, compiled, follows, wander

ONE_OF_EACH = ["Qwen XML", "GLM 4.7", "DeepSeek V4", "Gemma 4", "LFM2"]
ORDER = {
    "type": "object",
    "properties": {
        "address": {"type": "string", "minLength": 2, "maxLength": 30},
        "code": {"type": "string", "pattern": "^[A-Z]{2}[0-9]$"},
        "count": {"type": "integer", "minimum": 1, "maximum": 9},
        "day": {"type": "string", "format": "date"},
        "gift": {"type": "boolean"},
        "id": {"type": "string", "format": "uuid"},
        "items": {"type": "array", "items": {"$ref": "#/$defs/Item"}, "maxItems": 2},
        "note": {"anyOf": [{"type": "string", "maxLength": 8}, {"type": "null"}]},
        "size": {"enum": ["small", "smaller", 3, None, [1, "a"], {"a": True}]},
    },
    "required": ["address", "count"],
    "$defs": {
        "Item": {
            "type": "object",
            "properties": {"fresh": {"type": "boolean"}, "name": {"type": "string", "maxLength": 6}},
            "required": ["name"],
        }
    },
}
LEAST = {"address": "Elm Street", "count": 2}
FULL = {
    "address": ' "A" \\ 1\n<b>é</b>\n',
    "code": "AB1",
    "count": 9,
    "day": "2024-02-29",
    "gift": True,
    "id": "123e4567-e89b-12d3-a456-426614174000",
    "items": [{"fresh": False, "name": "fig"}, {"name": ""}],
    "note": None,
    "size": "smaller",
}


def enforced(family, parameters):
    """The constraint, the prompt, and a function that writes a call."""
    tools = [{"type": "function", "function": {"name": "order", "parameters": parameters}}]
    options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    prompt = prompt_for(TEMPLATES[family], **options)
    layout = prompt.layout
    thought = layout.reasoning.closer + layout.reasoning.gap if layout.start == "reasoning" else ""
    return (
        compiled(TEMPLATES[family], **options),
        prompt,
        lambda given: thought + written(layout.calls, "order", given),
    )


@pytest.mark.parametrize("family", NOT_JSON)
def test_the_familys_own_spelling_is_the_only_one_and_reads_back(family):
    start, prompt, write = enforced(family, ORDER)
    for arguments in (LEAST, FULL, LEAST | {"size": [1, "a"]}, LEAST | {"size": {"a": True}}):
        assert follows(another(start), write(arguments))
        assert decoded(parse(prompt, write(arguments))[2]) == [("order", arguments)]
    before, between, after = prompt.layout.calls.delimiters
    as_json = write({}).replace(written(prompt.layout.calls, "order", {}), "")
    as_json += f"{before}order{between}{json.dumps(LEAST)}{after}{prompt.layout.calls.ending}"
    assert not follows(another(start), as_json)


@pytest.mark.parametrize("family", ONE_OF_EACH)
@pytest.mark.parametrize(
    "wrong",
    [
        {"address": "x"},
        {"address": "x" * 31},
        {"count": 0},
        {"count": "many"},
        {"code": "AB12"},
        {"day": "2023-02-29"},
        {"id": "1"},
        {"gift": 1},
        {"items": [{"fresh": True}]},
        {"size": "large"},
        {"unlisted": 1},
    ],
    ids=str,
)
def test_what_breaks_the_schema_cannot_be_written(family, wrong):
    start, _, write = enforced(family, ORDER)
    assert not follows(start, write(LEAST | wrong))


@pytest.mark.parametrize("family", NOT_JSON)
def test_whatever_the_grammar_allows_is_read_as_arguments_that_fit(family):
    start, prompt, _ = enforced(family, ORDER)
    for seed in range(6):
        ((name, arguments),) = decoded(parse(prompt, wander(another(start), seed))[2])
        assert name == "order"
        jsonschema.validate(arguments, ORDER)


@pytest.mark.parametrize("family", ONE_OF_EACH)
@settings(max_examples=40)
@given(
    st.lists(
        st.sampled_from(["a", " ", "\n", "\t", "<", ">", "</", '"', "\\", "{", "}", ",", "<b>", "1"])
    ).map("".join)
)
def test_a_string_reads_back_as_it_was_written(family, text):
    schema = {"properties": {"a": {"type": "string"}, "b": {"type": "string"}}, "required": ["a", "b"]}
    start, prompt, write = enforced(family, schema)
    assert follows(start, output := write({"a": text, "b": text}))
    assert decoded(parse(prompt, output)[2]) == [("order", {"a": text, "b": text})]


@pytest.mark.parametrize("family", ONE_OF_EACH)
@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        ({"properties": {}}, {}),
        ({"additionalProperties": True}, {"any": [1, {"b": None}], "other": "text"}),
        ({"additionalProperties": {"type": "integer"}}, {"a": 1, "b": 2}),
        (
            {"properties": {"next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}, "required": ["next"]},
            {"next": {"next": None}},
        ),
        ({"anyOf": [{"properties": {key: {"const": key}}, "required": [key]} for key in "ab"]}, {"b": "b"}),
    ],
    ids=["none", "any", "unlisted", "recursive", "union"],
)
def test_other_shapes_of_arguments(family, schema, arguments):
    start, prompt, write = enforced(family, schema)
    assert follows(start, write(arguments))
    assert decoded(parse(prompt, write(arguments))[2]) == [("order", arguments)]


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_arguments_that_the_notation_cannot_express_are_json(family):
    schema = {"properties": {"a<b": {"const": 1}}, "required": ["a<b"]}
    start, prompt, _ = enforced(family, schema)
    assert decoded(parse(prompt, wander(start, 0))[2]) == [("order", {"a<b": 1})]


@pytest.mark.parametrize("family", ["Qwen XML", "GLM 4.7", "MiniMax M2", "DeepSeek V4"])
@settings(max_examples=60)
@given(data=st.data())
def test_a_string_with_the_formats_own_marks_is_refused_or_reads_back(family, data):
    start, prompt, write = enforced(family, {"properties": {"a": {"type": "string"}}, "required": ["a"]})
    form = prompt.layout.calls
    marks = [*filter(None, form.markers), *form.fallback_openers, "\n", "x", '<parameter name="x">\n']
    text = "".join(data.draw(st.lists(st.sampled_from(marks), max_size=4)))
    if follows(start, output := write({"a": text})):
        assert decoded(parse(prompt, output)[2]) == [("order", {"a": text})]


def test_a_string_in_a_union_does_not_begin_as_its_other_options_do():
    union = {
        "anyOf": [{"type": "string", "maxLength": 8}, {"type": "array", "items": {"enum": ["alpha", "beta"]}}]
    }
    start, _, write = enforced("Qwen XML", {"properties": {"a": union}, "required": ["a"]})
    assert [follows(another(start), write({"a": each})) for each in (["alpha", "beta"], "text", ["x"])] == [
        True,
        True,
        False,
    ]


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_an_unlisted_key_that_cannot_be_spelt_can_be_json(family):
    start, prompt, write = enforced(family, {"additionalProperties": {"type": "integer"}})
    form, arguments = prompt.layout.calls, {"og:title <a>": 1}
    before, between, after = form.delimiters
    output = (
        write({}).replace(written(form, "order", {}), "")
        + f"{before}order{between}{form.notation.before_json}"
    )
    output += f"{json.dumps(arguments)}{after}{form.ending}"
    assert follows(start, output) and decoded(parse(prompt, output)[2]) == [("order", arguments)]


@pytest.mark.parametrize(
    ("name", "read"), [("ipv4", ipaddress.IPv4Address), ("ipv6", ipaddress.IPv6Address), ("uuid", uuid.UUID)]
)
@settings(max_examples=30)
@given(data=st.data())
def test_the_patterns_of_formats_allow_only_what_can_be_read(name, read, data):
    value = read(data.draw(st.from_regex(BUILT_IN[name], fullmatch=True)))
    assert re.fullmatch(BUILT_IN[name], str(value))
