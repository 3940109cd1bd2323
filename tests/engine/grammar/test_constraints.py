import json
import re

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from callboard.engine.grammar.constraints import ConstraintCompiler
from callboard.protocols.errors import InvalidRequestError
from tests.support.chat_fixtures import (
    TEMPLATES,
    TOOLS,
    USER,
    VOCABULARY,
    WEATHER,
    SmallVocabulary,
    decoded,
    parse,
    prompt_for,
    request,
    spelt,
)
from tests.support.constraints import END, allowed, another, compiled, follows, wander

PLACE = WEATHER["function"]["parameters"]


def test_an_ordinary_request_has_no_constraint():
    assert compiled() is None
    assert compiled(tools=TOOLS, ignore_eos=True) is None


@pytest.mark.parametrize(
    "schema",
    [
        PLACE,
        {"type": "object"},
        {"type": "array", "items": {"type": "integer", "minimum": -(2**63), "maximum": 7}, "maxItems": 3},
        {"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}},
        {
            "allOf": [
                PLACE,
                {"properties": {"when": {"type": "string", "format": "date"}}, "required": ["when"]},
            ]
        },
        {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a", "b"]},
        {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"const": None}},
        {"type": "array", "items": {"type": "boolean"}, "uniqueItems": False},
        {"type": "string", "pattern": "^[a-c]{2}\\d$", "x-guidance": {"lenient": True}},
    ],
)
def test_whatever_is_sampled_validates(schema):
    start = compiled(json_schema=schema)
    for seed in range(15):
        jsonschema.validate(json.loads(wander(another(start), seed)), schema)


def test_a_null_keyword_is_absent():
    schema = PLACE | {"required": None, "additionalProperties": None}
    assert follows(compiled(json_schema=schema), "{}")
    assert not follows(compiled(json_schema=schema), '{"other": 1}')


def test_listed_properties_are_the_only_ones_unless_the_schema_says_otherwise():
    text = '{"city": "Oslo", "other": 1}'
    assert not follows(compiled(json_schema=PLACE), text)
    assert follows(compiled(json_schema=PLACE | {"additionalProperties": True}), text)
    assert "additionalProperties" not in PLACE


@pytest.mark.parametrize(
    ("options", "good", "bad"),
    [
        ({"choice": ["a", "ab", 'é"\\/\n']}, ["a", "ab", 'é"\\/\n'], ["", "b"]),
        ({"regex": r"^\d{2}/\w+$"}, ["12/a_"], ["1/a", "١٢/a"]),
        ({"grammar": 'root ::= word "s"\nword ::= [a-z]+'}, ["cats"], ["cat"]),
        (
            {"grammar": '\ufeff# sums\r\nroot ::= root "+" N\r\n  | N\r\nN ::= [0-9]{1,2}'},
            ["1+22+3"],
            ["1+", "123"],
        ),
        ({"grammar": 'root ::= ("(" root ")" | "x") ws "\\n"\nws ::= [ \\n]*'}, ["(x\n) \n\n"], ["(x)\n"]),
        ({"grammar": r'root ::= "\u00e9\x41"{2} [^\]a-c-] . ("" | "z"{0})'}, ["éAéAd\n"], ["éAéA-x", "éAdx"]),
    ],
)
def test_the_language_is_exactly_the_one_given(options, good, bad):
    assert [text for text in good + bad if follows(compiled(**options), text)] == good


@pytest.mark.parametrize("adds_space", [False, True])
def test_forced_tokens_are_spelt_as_the_tokenizer_would(adds_space):
    compiler = ConstraintCompiler(SmallVocabulary(adds_space=adds_space))
    constraint = compiler.compile(
        request(json_schema=PLACE | {"required": list(PLACE["properties"])}), None
    )()
    # The quote that follows is forced too, but the model may want it as part of a longer token.
    assert [VOCABULARY.pieces[token] for token in constraint.forced()] == [b'{"', b"city", b'":']
    for token in constraint.forced():
        constraint.accept(token)
    assert constraint.forced() == []


def test_copies_are_independent_and_end_with_any_end_token():
    first = compiled(choice=["a", "b"])
    second = another(first)
    first.accept(ord("a"))
    assert first.finished
    assert set(allowed(first)) == VOCABULARY.end_of_generation
    first.accept(END)
    assert not second.finished
    assert allowed(second) == [ord("a"), ord("b")]


def test_text_never_holds_a_control_token():
    assert set(allowed(compiled(regex="(?s).+"))).isdisjoint(VOCABULARY.control)
    assert wander(compiled(choice=["<|im_end|>"]), 0) == "<|im_end|>"


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_required_call_is_valid_in_every_format(name):
    options = {"tools": TOOLS, "tool_choice": "required"}
    prompt, start = prompt_for(TEMPLATES[name], **options), compiled(TEMPLATES[name], **options)
    for seed in range(4):
        text, _, calls = parse(prompt, wander(another(start), seed))
        assert text == "" and calls
        for tool, arguments in decoded(calls):
            jsonschema.validate(arguments, {"weather": PLACE, "clock": {"const": {}}}[tool])
    layout, form = prompt.layout, prompt.layout.calls
    thought = layout.reasoning.closer + layout.reasoning.gap if layout.start == "reasoning" else ""
    before, between, after = form.delimiters
    call = f"clock{between}{spelt(form, {})}{after}"
    twice = thought + before + call + (form.separator or "") + form.again + call + form.ending
    assert follows(another(start), twice) == (form.separator is not None)


@pytest.mark.parametrize("schema", [None, PLACE])
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_required_call_may_follow_a_continued_message(name, schema):
    messages = [USER, {"role": "assistant", "content": "Let me see."}]
    options = {"messages": messages, "tools": TOOLS[1:], "tool_choice": "required", "json_schema": schema}
    output = wander(compiled(TEMPLATES[name], **options), 0)
    text, _, calls = parse(prompt_for(TEMPLATES[name], **options), output)
    assert (text, set(calls)) == ("", {("clock", "{}")})


@pytest.mark.parametrize(
    "options",
    [
        {"tool_choice": {"function": {"name": "clock"}}},
        {"tool_choice": "required", "parallel_tool_calls": False},
    ],
)
def test_one_call_is_enforced(options):
    call = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
    assert follows(compiled(tools=TOOLS, **options), call)
    assert not follows(compiled(tools=TOOLS, **options), call * 2)
    assert follows(compiled(tools=TOOLS, tool_choice="required"), call * 2)


@pytest.mark.parametrize(
    ("name", "before", "reasoning"),
    [
        ("Hermes", "", ""),
        ("Hermes", "<think>Hm.\n</think>\n\n", "Hm."),
        ("Qwen XML", "Hm.</think>\n\n", "Hm."),
        ("Mistral", "[THINK]Hm.[/THINK]", "Hm."),
        ("Gemma 4", "<|channel>thought\nHm.<channel|>", "Hm."),
        ("gpt-oss", "<|channel|>final<|message|>", ""),
        (
            "gpt-oss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>",
            "Hm.",
        ),
    ],
)
def test_reasoning_may_come_before_the_answer(name, before, reasoning):
    source, options = TEMPLATES[name], {"regex": "[^.]*!\\s"}
    assert follows(compiled(source, **options), before + " yes! ")
    assert not follows(compiled(source, **options), before + "no")
    assert parse(prompt_for(source, **options), before + " yes! ") == (" yes! ", reasoning, [])


def test_a_schema_with_tools_allows_an_answer_or_a_call():
    options = {"tools": TOOLS, "json_schema": PLACE}
    answer, call = '{"city": "<tool_call>"}', '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
    assert [follows(compiled(**options), text) for text in (answer, call, "Hello")] == [True, True, False]
    assert parse(prompt_for(None, **options), answer) == (answer, "", [])
    assert parse(prompt_for(None, **options), call) == ("", "", [("clock", "{}")])


def chained_schema(length):
    links = {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


def chained_grammar(length):
    return (
        "root ::= r0\n" + "".join(f'r{n} ::= "a" r{n + 1}\n' for n in range(length)) + f"r{length} ::= root?"
    )


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"regex": "a", "choice": ["a"]}, "`regex` cannot be combined with `choice`"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos"),
        ({"regex": "a", "tools": TOOLS, "tool_choice": "required"}, "tool_choice"),
        ({"choice": []}, "must not be empty"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "a(?=b)"}, "look-around"),
        ({"regex": r"[^\s\S]"}, "no text can satisfy"),
        ({"regex": "a{1000000000}"}, "too complex"),
        ({"regex": "a?" * 100_000}, "longer than"),
        ({"json_schema": {"type": "strin"}}, "strin"),
        ({"json_schema": {"pattern": "(?=a"}}, "brackets do not match"),
        ({"json_schema": {"pattern": "(?!b)(a{9999}){9999}"}}, "too complex"),
        ({"json_schema": {"$dynamicRef": "#a", "x-guidance": {"lenient": True}}}, "$dynamicRef"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "Unsatisfiable"),
        ({"json_schema": {"minimum": float("nan")}}, "not valid JSON"),
        ({"json_schema": {"$ref": "other.json"}}, "local pointer"),
        ({"json_schema": {"$ref": "#/$defs/Gone"}}, "points to nothing"),
        ({"json_schema": {"$ref": "#"}}, "no text can satisfy"),
        ({"json_schema": {"items": {"$id": "inner", "$ref": "#"}}}, "inner $id"),
        ({"json_schema": chained_schema(7000)}, "too complex"),
        ({"json_schema": nested(100)}, "nests deeper"),
        ({"json_schema": {"required": list(map(str, range(30_000)))}}, "more than 2000 properties"),
        (
            {"tools": [{"function": {"name": "f", "parameters": {"not": {}}}}], "tool_choice": "required"},
            "`tools[0].function.parameters` of 'f'",
        ),
        ({"grammar": 'root ::= "a"\nb ::= [z-a]'}, "line 2"),
        ({"grammar": 'root ::= "a'}, "left open"),
        ({"grammar": "root ::= other"}, "'other' is not defined"),
        ({"grammar": 'start ::= "a"'}, "'root' is not defined"),
        ({"grammar": 'root ::= "a" root'}, "can never end"),
        ({"grammar": "root ::= " + "(" * 9999}, "nest deeper"),
        ({"grammar": "root ::= " + '"a"? ' * 5000}, "too complex"),
        ({"grammar": chained_grammar(5000)}, "too complex"),
    ],
)
def test_a_bad_constraint_is_refused_silently_with_its_cause(options, cause, capfd):
    with pytest.raises(InvalidRequestError, match=re.escape(cause)):
        compiled(**options)
    assert capfd.readouterr() == ("", "")


def _sequence(items):
    return " ".join(item[0] for item in items), "".join(item[1] for item in items)


def _options(items):
    return f"({' | '.join(item[0] for item in items)})", f"(?:{'|'.join(item[1] for item in items)})"


def _repeat(item, count):
    return f"({item[0]}){count}", f"(?:{item[1]}){count}"


# Each is one language, spelt in GBNF and as a Python pattern.
LANGUAGES = st.recursive(
    st.sampled_from([('""', ""), ('"a"', "a"), (r'"a\n"', "a\n"), (r'"\u00e9"', "é"), (".", "(?s:.)")])
    | st.sampled_from(["[a-b]", "[^a]", r"[\né]"]).map(lambda both: (both, both)),
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(_sequence)
        | st.lists(inner, min_size=2, max_size=3).map(_options)
        | st.builds(_repeat, inner, st.sampled_from(["*", "+", "?", "{0}", "{2}", "{1,2}", "{2,}"]))
    ),
    max_leaves=6,
)


@given(LANGUAGES, st.booleans(), st.lists(st.text("ab\né", max_size=4), min_size=1, max_size=8))
def test_gbnf_means_what_the_same_pattern_does(language, recursive, texts):
    rule, pattern = language
    grammar = f"root ::= {rule}" + ' | "(" root ")"' * recursive
    for text in texts:
        assert follows(compiled(grammar=grammar), text) == bool(re.fullmatch(pattern, text))


@given(
    LANGUAGES,
    st.sampled_from(["*", "+", "{2,}", "{1,2}"]),
    st.lists(st.text("ab\né", max_size=4), max_size=8),
)
def test_a_repeat_of_rules_that_repeat_keeps_its_meaning(language, count, texts):
    rule, pattern = language
    grammar = f'root ::= item{count}\nitem ::= word | "(" root ")"\nword ::= {rule}'
    for text in texts:
        assert follows(compiled(grammar=grammar), text) == bool(re.fullmatch(f"(?:{pattern}){count}", text))


def test_a_repeat_inside_a_repeat_is_taken_out():
    grammar = compiled(grammar='root ::= item+\nitem ::= word | "(" root ")"\nword ::= [a-z]+').grammar
    assert grammar.sources[0].count("{1,}") == 1


@given(
    LANGUAGES, st.integers(0, 40), st.integers(0, 3), st.text('"\\[]^-(){},|*#:=<ux09 \nrootéa', max_size=4)
)
def test_damaged_gbnf_is_enforced_or_refused(language, place, length, noise):
    sound = f"root ::= {language[0]}"
    try:
        constraint = compiled(grammar=sound[:place] + noise + sound[place + length :])
    except InvalidRequestError as error:
        assert "grammar" in str(error)
    else:
        assert allowed(constraint)
