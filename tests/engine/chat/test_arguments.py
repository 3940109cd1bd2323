import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.chat_fixtures import TEMPLATES, decoded, parse, prompt_for

PARAMETERS = {
    "properties": {
        "text": {"type": "string"},
        "n": {"type": "integer"},
        "code": {"$ref": "#/$defs/Code"},
        "maybe": {"anyOf": [{"allOf": [{"$ref": "#/$defs/Code"}, {"title": "x"}]}, {"type": "null"}]},
        "either": {"type": ["string", "boolean"]},
        "zod": {"anyOf": [{"not": {}}, {"const": "7"}]},
        "rows": {"type": "array", "items": {"$ref": "#"}},
    },
    "$defs": {"Code": {"enum": ["1", "true", "None"]}},
}
TOOL = {"function": {"name": "f", "parameters": PARAMETERS}}
PROMPTS = {
    name: prompt_for(TEMPLATES[name], tools=[TOOL])
    for name in ("Hermes", "Qwen XML", "DeepSeek V4", "MiniMax M3", "LFM2")
}
NESTED = "<tool_call>\n<function=g>\n<parameter=n>\n1\n</parameter>\n</function>\n</tool_call>"


def arguments(name, output):
    """The one call's arguments, or None if they were left unfinished."""
    text, _, calls = parse(PROMPTS[name], [output])
    assert parse(PROMPTS[name], output)[2] == calls
    assert (text, len(calls)) == ("", 1)
    try:
        return decoded(calls)[0][1]
    except ValueError:
        return None


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ('"arguments": {"text": "say "hi", then go"}}', {"text": 'say "hi", then go'}),
        ('"arguments": {"text": "print("a", "b")"}}', {"text": 'print("a", "b")'}),
        ("'arguments': {'text': 'it's', n: 1}}", {"text": "it's", "n": 1}),
        ('"arguments": {"n": 1 "text": "a"\n"rows": (1, 2)}}}', {"n": 1, "text": "a", "rows": [1, 2]}),
        ('"arguments": {"text": """a "b"\n"""}}', {"text": 'a "b"\n'}),
        ('"args": {"n": 1}}', {"n": 1}),
        ('"text": "a", "n": 1}', {"text": "a", "n": 1}),
        ('"arguments": "ls -la"}', "ls -la"),
        ('"arguments": {"n": }}', None),
        ('"arguments": {"n": 1,000}}', None),
        ('"arguments": {"rows": [max(1, 2)]}}', None),
        ('"arguments": {"text": "a"; "n": 1}}', None),
        ('"arguments": {"text": "a, "code": "1"}}', None),
        ('"arguments": {"text": "a"}, "n": 1}', None),
    ],
)
def test_a_slip_in_json_is_mended_or_left_to_be_seen(written, expected):
    assert arguments("Hermes", f'<tool_call>{{"name": "f", {written}\n</tool_call>') == expected


@pytest.mark.parametrize(
    "written",
    [
        '```json\n{"name": "f", "arguments": {"n": 1}}\n```',
        '{"function": {"name": "f", "arguments": {"n": 1}}}',
    ],
)
def test_a_wrapped_call_is_found(written):
    assert arguments("Hermes", f"<tool_call>\n{written}\n</tool_call>") == {"n": 1}


def xml(body):
    return arguments("Qwen XML", f"</think><tool_call>\n<function=f>\n{body}\n</function>\n</tool_call>")


def parameter(key, value):
    return f"<parameter={key}>\n{value}\n</parameter>"


@pytest.mark.parametrize(
    ("key", "written", "expected"),
    [
        ("code", "1", "1"),
        ("maybe", "true", "true"),
        ("maybe", "None", "None"),
        ("maybe", "null", None),
        ("either", "True", True),
        ("either", "1.0", "1.0"),
        ("zod", "7", "7"),
        ("n", "seven", "seven"),
        ("rows", "[{n: 1}", [{"n": 1}]),
        ("unlisted", "[TODO]", "[TODO]"),
    ],
)
def test_a_tagged_value_has_its_schemas_type(key, written, expected):
    assert xml(parameter(key, written)) == {key: expected}


@pytest.mark.parametrize(
    "text",
    [
        "a </parameter> b",
        "a\n</parameter>\nb",
        "</parameter>",
        "a\n</parameter>\n</function>\nb",
        "a\n</function>",
        "<parameter=n> is a tag",
        NESTED,
        f"{NESTED}\n{NESTED}\n",
        "\n a \n",
        "  a\n  ",
        "<b>a</b>\n</text>",
        "see\n  <parameter=n>\n1\n</parameter>",
        '<parameter name="n">\n1\n</parameter>\n<parameter name="m"/>',
    ],
)
def test_a_tagged_value_may_hold_tags(text):
    assert xml(parameter("text", text)) == {"text": text}
    assert xml(f"{parameter('text', text)}\n{parameter('n', 2)}") == {"text": text, "n": 2}


def test_a_value_that_is_cut_off_after_a_quoted_call_is_unfinished():
    output = f"</think><tool_call>\n<function=f>\n<parameter=text>\n{NESTED}\nand"
    text, _, [(_, written)] = parse(PROMPTS["Qwen XML"], output, cut_off=True)
    assert (text, written.endswith("}")) == ("", False)


def test_a_closing_tag_may_be_missing():
    assert xml("<parameter=text>\na\n<parameter=n>\n2") == {"text": "a", "n": 2}


def test_arguments_in_another_notation_are_not_lost():
    assert xml('{"n": 2}') == {"n": 2}
    assert xml("<n>2</n>") is None


def test_a_call_straight_after_an_unclosed_thought_counts():
    output = "Hm.\n<tool_call>\n<function=f>\n</function>\n</tool_call>"
    assert parse(PROMPTS["Qwen XML"], output) == ("", "Hm.", [("f", "{}")])
    assert parse(PROMPTS["Qwen XML"], output, cut_off=True) == ("", output, [])


def test_deepseek_says_which_values_are_strings():
    body = "".join(
        f'<@parameter name="{key}" string="{flag}">1</@parameter>'
        for key, flag in [("a", "true"), ("b", "false"), ("n", "true")]
    )
    output = f'<@tool_calls><@invoke name="f">{body}</@invoke>'.replace("@", "｜DSML｜")
    assert arguments("DeepSeek V4", output) == {"a": "1", "b": 1, "n": 1}


def test_minimax_nests_its_values():
    rows = "@<item>@<code>1@</code>@<n>1@</n>@<rows>@</rows>@</item>@<item>@</item>"
    output = f'@<tool_call>@<invoke name="f">@<rows>{rows}@</rows>@<text><a>@</text>@</invoke>'
    assert arguments("MiniMax M3", output.replace("@", "]<]minimax[>[")) == {
        "rows": [{"code": "1", "n": 1, "rows": []}, {}],
        "text": "<a>",
    }


def python(written):
    return arguments("LFM2", f"<|tool_call_start|>[f({written})]<|tool_call_end|>")


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=4,
)


@given(VALUES, VALUES)
def test_any_python_literal_survives(first, second):
    assert python(f"a={first!r}, b={second!r}") == {"a": first, "b": second}
    assert python(f"**{json.dumps({'a': first})}") == {"a": first}


def test_python_strings_may_hold_their_quotes_as_lfm_writes_them():
    assert python('text="x = {"a": f("b", 1)}", n=1') == {"text": 'x = {"a": f("b", 1)}', "n": 1}
    assert python("n=len(text)") is None


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (r'"text": "C:\Users\tom\new.txt"', None),
        (r'"text": "\alpha + \frac{a}{b}"', None),
        (r'"text": "C:\Users\Ada"', {"text": r"C:\Users\Ada"}),
        (r'"text": "\d+\nx"', {"text": "\\d+\nx"}),
        ('"rows": [1, 2, "text": "x"', None),
        ('"rows": [1 2 3]', None),
        ('"text": "a" + "b"', None),
        ('"n": 1 // one\n', None),
        ('"n": .5', {"n": 0.5}),
        ('"n": 1_000', {"n": 1000}),
    ],
)
def test_a_slip_never_gives_another_value(written, expected):
    output = f'<tool_call>{{"name": "f", "arguments": {{{written}}}}}</tool_call>'
    assert arguments("Hermes", output) == expected


def test_neighbours_do_not_run_together():
    assert xml("<parameter=text>a<parameter=n>2</parameter>") == {"text": "a", "n": 2}
    calls = parse(PROMPTS["LFM2"], '<|tool_call_start|>[f(text="a")\nf(text="b")]<|tool_call_end|>')[2]
    assert decoded(calls) == [("f", {"text": "a"}), ("f", {"text": "b"})]


BOTH = {"text": "a", "code": "1"}


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("  <parameter=text>\n  a\n  </parameter>\n\t<parameter=code>\n\t1\n\t</parameter>", BOTH),
        ("<parameter=text> \na\n  <parameter=code>\n  1\n  </parameter>", BOTH),
        ("  <parameter=text>\n  if a:\n    b\n  </parameter>", {"text": "if a:\n  b"}),
        ("  <parameter=text>\nif a:\n  b\n  </parameter>", {"text": "if a:\n  b"}),
        ("  <parameter=n>\n    2\n  </parameter>", {"n": 2}),
        ("  <parameter=text>\n    a\n  </parameter>", None),
        ("<parameter=text>\na\n</text>\n<parameter=code>\n1\n</param>", BOTH),
        ("<parameter=text>a</parameter=text><parameter=code>1</parameter", BOTH),
        ("<parameter=text>\n<text>a</text>", {"text": "<text>a</text>"}),
        ("<parameter=text>\n<text>a</text>\n</text>", {"text": "<text>a</text>"}),
        ("<parameter=text>\na\n</div>", None),
        ("<parameter=text>\na\n</parameter>\n<param=n>\n2\n</parameter>", None),
        ("<parameter=text>\na\n</parameter>\n<n>2</n>", None),
        ('<parameter=text>\na\n<parameter name="n">\n2\n</parameter>', None),
        ("<parameter=text>\na\n<parameter=number>\n2\n</parameter>", None),
        ("<parameter=text\na\n</parameter>", None),
        (f"{parameter('text', 'a')}\n{parameter('text', 'b')}", None),
        (f"{parameter('text', 'a')}\n{parameter('text', 'a')}", {"text": "a"}),
    ],
)
def test_a_slip_in_a_tag_never_gives_another_value(written, expected):
    assert xml(written) == expected


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("n=(5)", {"n": 5}),
        ('text=("a" \'b\'\n  "c"), n=((1))', {"text": "abc", "n": 1}),
        ("a=(5,), b=(), c=((1, 2)), d=[('x')]", {"a": [5], "b": [], "c": [1, 2], "d": ["x"]}),
        ('text="x.split(" ")"', {"text": 'x.split(" ")'}),
        ('text="a" "b"', None),
        ('"a" "b"', None),
        ('rows=["a" "b"]', None),
        ('rows=("a" "b", "c")', None),
        ("n=1, n=2", None),
        ("n=" + "(" * 1000, None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_parentheses_and_neighbouring_strings_mean_what_they_do_in_python(written, expected):
    assert python(written) == expected
