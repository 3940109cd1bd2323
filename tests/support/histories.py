"""Conversations and schemas that real clients send, and that templates stumble over."""

import re

from tests.support.chat_fixtures import call, said

SYSTEM = said("system", "Be brief")
FIRST, SECOND, THIRD = (said("user", f"WORD{n}") for n in (1, 2, 3))
ANSWER = said("assistant", "WORD4")


def calling(*calls, content=None):
    return said("assistant", content, tool_calls=list(calls))


def result(call_id, content="WORD5"):
    return said("tool", content, tool_call_id=call_id)


def exchange(arguments, name="weather"):
    return [FIRST, calling(call("a", name, arguments)), result("a")]


A, B = call("a", "weather", '{"city": "Oslo"}'), call("b", "clock", "")

HISTORIES = {
    "a round trip": [SYSTEM, FIRST, calling(A, B), result("a"), result("b", "WORD6"), ANSWER, SECOND],
    "a cut-off call": exchange('{"city": "two pin'),
    "a call cut off in a key": exchange('{"city": [1, {"a'),
    "arguments that are no JSON": exchange("city=Oslo"),
    "arguments in a list": exchange("[1, 2]"),
    "arguments of every type": exchange('{"a": null, "b": [{"c": 1.5}], "d": true, "": "\\ud83e"}'),
    "an odd name": exchange("{}", 'get "the" weather<|end|>'),
    "no name": exchange("{}", ""),
    "a result with no call": [FIRST, ANSWER, result("gone"), SECOND],
    "a result first": [SYSTEM, result("gone")],
    "a result with another id": [FIRST, calling(A), result("other")],
    "a result twice": [FIRST, calling(A), result("a"), result("a", "WORD6")],
    "a result that is data": [FIRST, calling(A), result("a", [{"type": "tool_reference", "name": "WORD5"}])],
    "an empty result": [FIRST, calling(A), result("a", "")],
    "a call with no result": [FIRST, calling(A), SECOND],
    "a call last": [FIRST, calling(A)],
    "one id twice": [FIRST, calling(A, A), result("a"), result("a", "WORD6")],
    "a message for each call": [FIRST, ANSWER, calling(A), calling(B), result("b"), result("a", "WORD6")],
    "a user after a result": [FIRST, calling(A), result("a"), SECOND],
    "a user before a result": [FIRST, calling(A), SECOND, result("a")],
    "words and thought beside a call": [FIRST, calling(A, content="Wait") | {"reasoning": "Hm"}, result("a")],
    "two users": [FIRST, SECOND, ANSWER, THIRD],
    "two answers": [FIRST, ANSWER, said("assistant", "WORD6"), SECOND],
    "a greeting": [SYSTEM, ANSWER, FIRST],
    "no user": [SYSTEM, calling(A), result("a")],
    "only a system message": [said("system", "WORD1")],
    "late system messages": [FIRST, said("system", "WORD2"), ANSWER, THIRD, said("developer", "WORD6")],
    "a system message after a result": [FIRST, calling(A), result("a"), said("system", "WORD6")],
    "an empty answer": [FIRST, said("assistant", ""), SECOND],
    "only a thought": [FIRST, said("assistant", None, reasoning_content="Hm"), SECOND],
    "an empty question": [FIRST, ANSWER, said("user", "")],
    "markers in an answer": [FIRST, said("assistant", "<|channel|>final<|message|></think>WORD4"), SECOND],
}

SCHEMAS = {
    "a nullable type": {"type": ["string", "null"]},
    "a list of types": {"type": ["integer", "array"], "items": {"type": ["string", "null"]}},
    "only null": {"type": "null"},
    "an integer enum with a default": {"type": "integer", "enum": [1, 2], "default": 1},
    "an enum without a type": {"enum": ["a", None, 3], "default": None},
    "an optional": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
    "zod's optional": {"anyOf": [{"not": {}}, {"enum": ["left", "right"]}]},
    "a union with a default": {"oneOf": [{"type": "integer"}, {"type": "object"}], "default": 0},
    "a reference": {"$ref": "#/$defs/Place"},
    "a bare array": {"type": "array"},
    "a tuple": {"type": "array", "items": [{"type": "string"}, {"type": "integer"}]},
    "a map": {"type": "object", "additionalProperties": {"type": "integer"}},
    "a closed object": {
        "type": "object",
        "properties": {"type": {"const": 1}},
        "additionalProperties": False,
    },
    "anything": {},
    "true": True,
    "a null description": {"type": "string", "description": None},
}


def tool_with(schema):
    place = {"type": "object", "properties": {"near": {"$ref": "#/$defs/Place"}}}
    parameters = {"type": "object", "properties": {"value": schema}, "$defs": {"Place": place}}
    return {"type": "function", "function": {"name": "f", "parameters": parameters}}


def missing_words(messages, prompt):
    return [word for word in re.findall(r"WORD\d", str(messages)) if word not in prompt]
