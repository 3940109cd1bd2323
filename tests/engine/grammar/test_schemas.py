"""Schemas as pydantic and zod write them: what the grammar holds, and what is checked at the end."""

import json
from datetime import date, datetime, time
from itertools import chain, count
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Literal

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from callboard.engine.grammar import checking
from callboard.protocols.errors import CallboardError, InvalidRequestError
from tests.support.constraints import another, compiled, follows, wander


def text(pattern, **more):
    return {"type": "string", "pattern": pattern, **more}


def keyed(names):
    return {"type": "object", "propertyNames": names, "additionalProperties": {"type": "null"}}


INTEGERS = {"type": "array", "items": {"type": "integer"}}
PAIR = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}


@pytest.mark.parametrize(
    ("schema", "valid", "never_written", "caught_at_the_end"),
    [
        ({"anyOf": [{"not": {}}, {"enum": ["left", "right"]}]}, ["left", "right"], ["up", None], []),
        ({"type": "object", "properties": {"a": {"not": {}}}}, [{}], [{"a": 1}], []),
        ({"type": "integer", "not": {"const": 3}}, [2], ["a"], [3]),
        (text(r"^(?=.*[A-Z])(?=.*\d)\w{3,}$"), ["aB3"], ["ab3", "aBc", "B3"], []),
        (text(r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"), ["-1.5"], ["x"], ["", "-."]),
        (text(r"^[a-z-]+(?<!-)$"), ["a-b"], ["A"], ["a-"]),
        (text(r"^(?<q>['`])a\k<q>\b"), [], ["b"], ["'a`"]),
        (text(r"^(a|b)\1$"), ["aa"], ["c"], ["ab"]),
        (text(r"^\<[^/[]\>{x}[^]$"), ["<a>{x}\n"], ["<[>{x}a"], []),
        (text(r"^(?=a)\p{L}+$", format="starts_with"), ["aé"], ["a1", "b"], []),
        ({"type": "string", "format": "path"}, ["/a b"], [1], []),
        ({"type": "string", "format": "decimal"}, ["-1.50"], ["", "1,5"], []),
        ({"type": "string", "format": "date"}, ["2024-02-29"], ["2023-02-29", "0000-01-01"], []),
        ({"type": "number", "multipleOf": 0.07}, [0.21, 7], [0.22, 1], []),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, [1], [0], []),
        (INTEGERS | {"uniqueItems": True}, [[1, 2]], [["a"]], [[1, 2, 1]]),
        (
            {"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": True},
            [["b", "a"], []],
            [["a", "a"]],
            [],
        ),
        ({"type": "array", "uniqueItems": True}, [[1, True, [1]]], [], [[{"a": 1}, {"a": 1.0}]]),
        (INTEGERS | {"contains": {"const": 1}}, [[2, 1]], [], [[2]]),
        ({"type": "array", "items": [{"const": 1}], "additionalItems": False}, [[1]], [[1, 1]], []),
        (keyed({"enum": ["a", "b"]}), [{"b": None}], [{"c": None}, {"a": 1}], []),
        (keyed({"pattern": "^-?[0-9]+$"}), [{"-1": None, "2": None}], [{"a": None}], []),
        (keyed({"format": "date"}), [{"2024-01-31": None}], [{"a": None}], []),
        (keyed({"pattern": "^(?!b)", "maxLength": 2}), [{"a": None}], [], [{"b": None}, {"aaa": None}]),
        (PAIR | {"minProperties": 1}, [{"b": 1}], [{"a": "x"}], [{}]),
        (PAIR | {"dependencies": {"a": ["b"]}}, [{"a": 1, "b": 1}], [], [{"a": 1}]),
        (PAIR | {"if": {"required": ["a"]}, "then": {"required": ["b"]}}, [{"b": 1}], [], [{"a": 1}]),
        ({"oneOf": [{"type": "string"}, {"type": "string", "minLength": 2}]}, ["a"], [1], ["ab"]),
        (
            {"prefixItems": [keyed({"const": "a"}), {"$ref": "#/prefixItems/0/additionalProperties"}]},
            [[{"a": None}, None]],
            [[{}, 1]],
            [],
        ),
    ],
)
def test_only_valid_output_passes_both_grammar_and_check(schema, valid, never_written, caught_at_the_end):
    def fate(value):
        constraint, output = compiled(json_schema=schema), json.dumps(value, ensure_ascii=False)
        if not follows(constraint, output):
            return "never written"
        return "valid" if constraint.grammar.checks.passed_by(output, []) else "caught"

    assert list(map(fate, valid)) == ["valid"] * len(valid)
    assert list(map(fate, never_written)) == ["never written"] * len(never_written)
    assert list(map(fate, caught_at_the_end)) == ["caught"] * len(caught_at_the_end)


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


@pytest.mark.parametrize(
    "kind",
    [
        *(date, time, datetime, Path, bytes, pydantic.UUID4, set[Literal["a", "b"]]),
        dict[Literal["a", "b"], bool],
        dict[Annotated[str, pydantic.Field(pattern="^k[0-9]$")], bool],
        Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
    ],
    ids=str,
)
def test_whatever_is_sampled_converts_to_its_type(kind):
    adapter = pydantic.TypeAdapter(kind)
    start = compiled(json_schema=adapter.json_schema())
    for seed in range(5):
        adapter.validate_json(wander(another(start), seed))


def doubling(levels):
    return {"anyOf": [{"$ref": f"#/$defs/{levels}"}] * 2} if levels >= 0 else {"const": 1}


@pytest.mark.parametrize(
    "schema",
    [
        text(r"^(?!b)(a|aa)+\1$"),
        {"not": doubling(39), "$defs": {str(level): doubling(level - 1) for level in range(40)}},
    ],
)
def test_a_check_that_would_take_for_ever_is_given_up(schema, monkeypatch):
    monkeypatch.setattr(checking, "_MAX_SECONDS", 0.02)
    with pytest.raises(CallboardError, match="too long"):
        compiled(json_schema=schema).grammar.checks.passed_by(json.dumps("a" * 80 + "!"), [])


def test_a_collection_of_the_hosts_garbage_does_not_count_against_a_check(monkeypatch):
    moments = chain([0.0], count(60.0, 1e-6))
    monkeypatch.setattr(checking, "time", SimpleNamespace(thread_time=moments.__next__))
    assert checking.fits('"ab"', {"const": "ab", "not": {"pattern": "c"}})


KEYWORDS = [
    *("type", "enum", "const", "items", "prefixItems", "uniqueItems", "maxItems", "properties", "required"),
    *("patternProperties", "propertyNames", "additionalProperties", "anyOf", "oneOf", "allOf", "not", "$ref"),
    *("discriminator", "propertyName", "dependencies", "pattern", "format", "multipleOf", "minimum"),
    *("exclusiveMinimum", "minLength", "minProperties"),
]
NONSENSE = st.recursive(
    st.sampled_from([None, True, False, 0, 2, 0.07, "", "#", "#/items", "string", "(", "(?!a)", "date"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS), inner, max_size=4),
    max_leaves=8,
)


@given(st.dictionaries(st.sampled_from(KEYWORDS), NONSENSE, max_size=4))
def test_a_malformed_schema_is_enforced_or_refused(schema):
    try:
        assert compiled(json_schema=schema)
    except InvalidRequestError as error:
        assert "json_schema" in str(error)
