"""An optional key that was skipped can still be written, once. Required keys keep their order."""

import json
import random
from itertools import permutations

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from callboard.engine.grammar.schemas import Subject, prepared_schema
from callboard.protocols.errors import CallboardError, InvalidRequestError
from callboard.testing import ScriptedEngine, tool_call
from tests.support.chat_fixtures import TEMPLATES, USER, VOCABULARY, decoded, parse, prompt_for, spelt
from tests.support.constraints import allowed, another, compiled, follows, wander

ONE = {"const": 1}


def shape(keys, required="", **more):
    return {"type": "object", "properties": dict.fromkeys(keys, ONE), "required": list(required), **more}


def written(keys):
    return "{" + ", ".join(f"{json.dumps(key, ensure_ascii=False)}: 1" for key in keys) + "}"


def takes(schema, *texts):
    start = compiled(json_schema=schema)
    return [follows(another(start), text) for text in texts]


def after(schema, text):
    constraint = compiled(json_schema=schema)
    for token in VOCABULARY.spell(text):
        constraint.accept(token)
    return constraint


def next_bytes(schema, text):
    return {VOCABULARY.pieces[token][:1] for token in allowed(after(schema, text))}


def is_in_order(keys, required):
    return len(set(keys)) == len(keys) and [key for key in keys if key in required] == list(required)


@pytest.mark.parametrize("required", ["", "a", "b", "d", "ab", "ac", "bc", "bd", "cd", "bcd", "abc", "abcd"])
def test_the_orders_of_four_keys(required):
    orders = [keys for count in range(5) for keys in permutations("abcd", count)]
    orders += [(*keys, keys[0]) for keys in orders[1:]]
    taken = takes(shape("abcd", required), *map(written, orders))
    assert taken == [is_in_order(keys, required) for keys in orders]


PAIR = shape("ab")
SET = {"type": "array", "items": {"$ref": "#/$defs/Colour"}, "uniqueItems": True}
TREE = {"type": "object", "properties": {"a": ONE, "b": ONE, "next": {"$ref": "#"}}}


@pytest.mark.parametrize(
    ("schema", "around"),
    [
        ({"properties": {"x": PAIR}, "required": ["x"]}, '{"x": @}'),
        ({"type": "array", "items": PAIR, "minItems": 2, "maxItems": 2}, "[@, @]"),
        ({"type": "array", "prefixItems": [ONE, PAIR], "items": False}, "[1, @]"),
        ({"type": "array", "prefixItems": [ONE], "items": PAIR}, "[1, @, @]"),
        ({"$ref": "#/$defs/Pair", "description": "x", "$defs": {"Pair": PAIR}}, "@"),
        (TREE, '{"next": {"next": @, "a": 1}, "b": 1}'),
        ({"anyOf": [{"type": "null"}, shape("a", "a"), PAIR]}, "@"),
        ({"oneOf": [shape("c", "c"), PAIR]}, "@"),
        (PAIR | {"type": ["object", "null"]}, "@"),
        ({"allOf": [shape("a"), shape("b")]}, "@"),
        ({"allOf": [{"$ref": "#/$defs/A"}], "properties": {"b": ONE}, "$defs": {"A": shape("a")}}, "@"),
        (PAIR | {"anyOf": [{"required": ["b"]}, {"required": ["c"]}]}, "@"),
        ({"type": "object", "additionalProperties": PAIR, "minProperties": 1}, '{"x": @, "y": @}'),
        ({"type": "object", "patternProperties": {"^x|(y$)": PAIR}}, r'{"x\"": @, "1y": @}'),
        ({"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": ONE}, "@"),
        (PAIR | {"additionalProperties": True}, "@"),
        (PAIR | {"patternProperties": {"^[a-c]$": {"type": "integer"}}}, "@"),
        (PAIR | {"minProperties": 1}, "@"),
        ({"prefixItems": [SET, PAIR], "$defs": {"Colour": {"enum": ["red", "tan"]}}}, '[["tan", "red"], @]'),
        ({"prefixItems": [{"patternProperties": {"(?i)^x": {"$ref": "#"}}}, PAIR]}, '[{"X": []}, @]'),
        (PAIR | {"dependentRequired": {"a": ["b"]}}, "@"),
    ],
)
def test_a_skipped_key_can_be_written_once_wherever_its_object_is(schema, around):
    texts = [around.replace("@", written(keys)) for keys in ("ab", "ba", "bab", "bb")]
    assert takes(schema, *texts) == [True, True, False, False]


def test_unlisted_keys_do_not_shut_out_listed_ones_or_repeat_them():
    schema = shape("abc", "b", additionalProperties=ONE)
    assert takes(schema, *map(written, ["bxcya", "abx", 'b"\n'])) == [True] * 3
    assert takes(schema, *map(written, ["baxa", "bxb", "x"]), r'{"b": 1, "\u0062": 1}') == [False] * 4


def test_keys_may_hold_any_character():
    keys = ["", 'a"b', "\\", "é/\n", "日本", "\x7f", "@x", "a b"]
    assert takes(shape(keys), written(keys[::-1]), written([*keys, "\\"])) == [True, False]


def test_nothing_that_cannot_be_ended_is_begun():
    never = {"type": "integer", "minimum": 2, "maximum": 1}
    properties = {"a": ONE, "b": never, "c": shape("xy") | {"required": ["z"], "additionalProperties": False}}
    schema = {"type": "object", "properties": properties | {"d": ONE, "e": ONE}}
    assert next_bytes(schema, '{"') == {b"a", b"d", b"e"}
    assert next_bytes(schema, written("eda")[:-1]) == {b"}"}


def test_required_keys_are_forced_once_no_optional_one_is_left():
    schema = shape("abcd", "abd")
    assert next_bytes(schema, '{"') == {b"a", b"c"}
    assert VOCABULARY.detokenize(after(schema, '{"c": 1').forced()).startswith(', "a": 1, "b": 1, "d": 1')


@pytest.mark.parametrize("schema", [shape("ab", "ab"), shape("a"), {"items": shape("ab", "ab")}])
def test_a_schema_with_one_order_is_left_to_llguidance(schema):
    (source,) = compiled(json_schema=schema).grammar.sources
    (grammar,) = json.loads(source)["grammars"]
    assert grammar["json_schema"] == prepared_schema(schema, Subject("")).for_grammar


@pytest.mark.parametrize("count", [63, 64, 65, 150])
@pytest.mark.parametrize("required", [[], ["k1", "k40"]])
def test_more_optional_keys_than_a_parameter_has_bits(count, required):
    keys = [f"k{number}" for number in range(count)]
    schema = shape(keys, required)
    optional = [key for key in keys if key not in required]
    random.Random(count).shuffle(optional)
    some = [*optional[:5], *required]
    assert takes(schema, written([*some, *optional[5:]]), written(some)) == [True, True]
    assert not any(takes(schema, *(written([*required, key, "k0", key]) for key in optional[::19])))
    assert next_bytes(schema, written([*some, *optional[5:]])[:-1]) == {b"}"}
    start = compiled(json_schema=schema)
    for seed in range(2):
        jsonschema.validate(
            json.loads(wander(another(start), seed), object_pairs_hook=without_repeats), schema
        )


def test_the_most_keys_that_a_schema_may_have():
    keys = [f"k{number}" for number in range(2000)]
    assert takes(shape(keys, keys[1:]), written([*keys[1:], keys[0]])) == [True]
    assert takes(shape(keys[:400]), written(keys[399::-40]), written(["k399", "k0", "k399"])) == [True, False]


def test_a_beginning_whose_many_keys_are_all_written_is_an_error_and_no_repeat():
    keys = [f"k{number}" for number in range(100)]
    with pytest.raises(CallboardError, match="every key that begins this way"):
        allowed(after(shape([*keys, "x", "y"]), written(keys)[:-1] + ', "k'))


def test_unions_that_multiply_are_refused():
    unions = [{"anyOf": [{"$ref": f"#/$defs/{side}{n}"} for side in "ab"]} for n in range(40)]
    definitions = {f"{side}{n}": shape([f"{side}{n}"]) for side in "ab" for n in range(40)}
    with pytest.raises(InvalidRequestError, match="json_schema"):
        compiled(json_schema={"allOf": unions, "$defs": definitions})


def tool(strict):
    return {"type": "function", "function": {"name": "f", "parameters": PAIR, "strict": strict}}


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize(("strict", "choice"), [(True, "auto"), (False, "required")])
def test_a_call_may_hold_a_skipped_key_in_every_format(name, strict, choice):
    options = {"tools": [tool(strict)], "tool_choice": choice}
    prompt, start = prompt_for(TEMPLATES[name], **options), compiled(TEMPLATES[name], **options)
    layout, form = prompt.layout, prompt.layout.calls
    thought = layout.reasoning.closer + layout.reasoning.gap if layout.start == "reasoning" else ""
    before, between, closer = form.delimiters
    once = spelt(form, {"b": 1, "a": 1})
    twice = spelt(form, {"b": 1, "a": 1, "z": 1}).replace("z", "b")
    good, bad = (f"{thought}{before}f{between}{each}{closer}{form.ending}" for each in (once, twice))
    assert [follows(another(start), good), follows(another(start), bad)] == [True, False]
    assert decoded(parse(prompt, good)[2]) == [("f", {"a": 1, "b": 1})]


@pytest.mark.anyio
async def test_through_the_engine():
    wide = [f"k{number}" for number in range(100)]
    replies = [written("ba"), tool_call("f", {"b": 1, "a": 1}), written(wide[::-7])]
    async with ScriptedEngine(replies) as engine:
        answer = await engine.chat([USER], json_schema=PAIR)
        call = await engine.chat([USER], tools=[tool(True)])
        long = await engine.chat([USER], tools=[tool(True)], json_schema=shape(wide))
    assert (answer.text, answer.finish_reason) == (replies[0], "stop")
    assert (call.tool_calls[0].arguments, call.finish_reason) == (replies[0], "tool_calls")
    assert (long.text, long.finish_reason) == (replies[2], "stop")


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("schema", "around"),
    [
        ({"type": "object"}, "@"),
        ({"type": "array"}, "[@]"),
        ({"type": "object", "patternProperties": {"^[xy]$": ONE}}, "@"),
        (PAIR | {"additionalProperties": ONE}, "@"),
        ({"type": "object", "properties": {"a": True}}, '{"a": @}'),
        ({"type": "object", "properties": {"a": {"description": "Any"}}}, '{"a": @}'),
    ],
)
async def test_an_answer_that_repeats_an_unlisted_key_does_not_end_with_stop(schema, around):
    replies = [around.replace("@", written(keys)) for keys in ("xy", "xyx")]
    async with ScriptedEngine(replies) as engine:
        ends = [(await engine.chat([USER], json_schema=schema)).finish_reason for _ in replies]
    assert ends == ["stop", "length"]


def test_an_answer_with_only_listed_keys_needs_no_check():
    assert not compiled(json_schema={"type": "array", "items": TREE}).grammar.checks


def without_repeats(pairs):
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


def _objects(inner):
    keys = st.sampled_from("abc")
    return st.fixed_dictionaries(
        {"properties": st.dictionaries(keys, inner, max_size=3)},
        optional={
            "type": st.sampled_from(["object", ["object", "null"]]),
            "required": st.lists(keys, max_size=2, unique=True),
            "additionalProperties": inner,
            "patternProperties": st.dictionaries(st.sampled_from(["^[ax]$", "^y"]), inner, max_size=2),
        },
    )


def _arrays(inner):
    counts = st.integers(0, 3)
    return st.fixed_dictionaries(
        {"type": st.just("array"), "items": inner},
        optional={
            "prefixItems": st.lists(inner, min_size=1, max_size=2),
            "minItems": counts,
            "maxItems": counts,
        },
    )


def _combined(inner):
    words = st.sampled_from(["anyOf", "allOf"])
    groups = st.dictionaries(words, st.lists(inner, min_size=1, max_size=2), min_size=1)
    return groups | st.builds(dict.__or__, _objects(inner), groups)


SCHEMAS = st.recursive(
    st.sampled_from(
        [False, ONE, PAIR, {"$ref": "#/$defs/Tree"}, {"enum": [1, "x", {"a": 1}]}, {"type": "boolean"}]
    ),
    lambda inner: _objects(inner) | _arrays(inner) | _combined(inner),
    max_leaves=6,
)
DEFINITIONS = {"Tree": shape("ab") | {"properties": {"a": ONE, "c": {"$ref": "#/$defs/Tree"}}}}


@given(SCHEMAS, st.integers(0, 1000))
def test_free_order_loses_no_answer_and_adds_only_valid_ones(inner, seed):
    schema = shape("yz") | {"required": ["x"], "$defs": DEFINITIONS}
    schema["properties"] = {"x": inner, **schema["properties"]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("callboard.engine.grammar.schemas.has_optional_keys", lambda node: False)
        try:
            in_order = compiled(json_schema=schema | {"title": "in order"})
        except InvalidRequestError:
            return
    free = compiled(json_schema=schema)
    assert free.grammar.sources != in_order.grammar.sources
    # A text that was cut off proves nothing.
    if follows(another(in_order), text := wander(another(in_order), seed, most=300)):
        # Beside patterns, some unlisted keys cannot hold an escape.
        assert follows(another(free), text) or ("\\" in text and "patternProperties" in str(schema))
    if follows(another(free), text := wander(another(free), seed, most=300)):
        jsonschema.validate(json.loads(text), schema)
