import json
from contextlib import suppress
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.chat_fixtures import TEMPLATES, TOOLS, USER, decoded, parse, prompt_for, spelt

PROMPTS = {name: prompt_for(source, tools=TOOLS) for name, source in TEMPLATES.items()}
OSLO = ("weather", {"city": "Oslo", "days": 2})
CLOCK = ("clock", {})
ARGUMENTS = '{"city": "Oslo", "days": 2}'
CALL = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"


def dsml(section):
    return (
        f'\n\n<@{section}>\n<@invoke name="weather">\n<@parameter name="city" string="true">Oslo</@parameter>\n'
        '<@parameter name="days" string="false">2</@parameter>\n</@invoke>\n<@invoke name="clock">\n\n</@invoke>\n'
        f"</@{section}>"
    ).replace("@", "｜DSML｜")


BOTH_CALLS = [
    (
        "DeepSeek V3.1",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{ARGUMENTS}<｜tool▁call▁end｜>"
        "<｜tool▁call▁begin｜>clock<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        "DeepSeek R1",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n```json\n{ARGUMENTS}\n```"
        "<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>clock\n```json\n{}\n```<｜tool▁call▁end｜>",
    ),
    ("DeepSeek V3.2", dsml("function_calls")),
    ("DeepSeek V4", dsml("tool_calls")),
    (
        "Kimi K2",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>"
        f"{ARGUMENTS}<|tool_call_end|><|tool_call_begin|> clock:1 <|tool_call_argument_begin|><|tool_call_end|>"
        "<|tool_calls_section_end|>",
    ),
    ("MiniMax M1", f'<tool_calls>\n{CALL}\n{{"name": "clock", "arguments": {{}}}}\n</tool_calls>'),
    (
        "MiniMax M2",
        '<minimax:tool_call>\n<invoke name="weather">\n<parameter name="city">Oslo</parameter>\n'
        "<parameter name=days>2\n</invoke>\n<invoke name='clock'>\n</invoke>\n</minimax:tool_call>",
    ),
    (
        "MiniMax M3",
        '</mm:think>@<tool_call>\n@<invoke name="weather">@<city>Oslo@</city>@<days>2@</days>@</invoke>\n'
        '@<invoke name="clock">@</invoke>\n@</tool_call>'.replace("@", "]<]minimax[>["),
    ),
    ("LFM2", "<|tool_call_start|>[weather(city='Oslo', days=2), clock()]<|tool_call_end|>"),
    ("Llama 4", '[weather("Oslo", days = 2), clock()]'),
    ("Llama 4 JSON", '<|python_start|>[weather(city="Oslo", days=2), clock()]<|python_end|>'),
    ("Nemotron", f'<TOOLCALL>[{CALL}, {{"name": "clock"}}]</TOOLCALL>'),
    (
        "Command",
        f'<|START_ACTION|>[\n{{"tool_call_id": "0", "tool_name": "weather", "parameters": {ARGUMENTS}}},\n'
        '{"tool_call_id": "1", "tool_name": "clock", "parameters": {}}\n]<|END_ACTION|>',
    ),
]

OUTPUTS = [
    (
        "Hermes",
        f"<think>\nHm.\n</think>\n\nOne moment.\n{TAGGED}\n{TAGGED}\n",
        "One moment.",
        "Hm.",
        [OSLO] * 2,
    ),
    ("Hermes", f"Before\n{TAGGED}\nafter", "Before\nafter", "", [OSLO]),
    ("Hermes", f'<tool_call>{{"arguments": {ARGUMENTS}, "name": "weather"}}</tool_call>', "", "", [OSLO]),
    ("Hermes", f'<tool_call>{{"name": "weather", "arguments": {json.dumps(ARGUMENTS)}}}', "", "", [OSLO]),
    ("Hermes", '<tool_call>{"name": "clock"}</tool_call>', "", "", [CLOCK]),
    ("Hermes", '<tool_call>{"name": "clock", "arguments": null}</tool_call>', "", "", [CLOCK]),
    (
        "Hermes",
        "<tool_call>{'name':'weather','arguments':{'city':'Oslo','days':2,</tool_call>",
        "",
        "",
        [OSLO],
    ),
    (
        "Hermes",
        '<tool_call>{"name": "weather", "arguments": {"city": "}</tool_call>\\"\\u00e9\n\\d"}}</tool_call>',
        "",
        "",
        [("weather", {"city": '}</tool_call>"é\n\\d'})],
    ),
    ("Hermes", f"<think>Maybe {TAGGED}</think>No.", "No.", f"Maybe {TAGGED}", []),
    ("Hermes", "<think>Cut off </thi", "", "Cut off </thi", []),
    (
        "Qwen XML",
        "Hm.\n</think>\n\n<tool_call>\n<function=weather>\n<parameter=city>\n42\n</parameter>\n"
        "<parameter=days>\n2\n</parameter>\n<parameter=more>\n[True, {'a': null}]\n</parameter>\n</function>\n"
        "</tool_call>\n<tool_call>\n<function=clock>\n</function>\n</tool_call>",
        "",
        "Hm.",
        [("weather", {"city": "42", "days": 2, "more": [True, {"a": None}]}), CLOCK],
    ),
    (
        "GLM",
        "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value><arg_key>days</arg_key>"
        "<arg_value>2</arg_value></tool_call><tool_call>clock</tool_call>",
        "",
        "",
        [OSLO, CLOCK],
    ),
    ("Llama 3", f'{{"name": "weather", "parameters": {ARGUMENTS}}}', "", "", [OSLO]),
    (
        "Llama 3",
        f'<|python_tag|>{CALL}; {{"type": "function", "name": "clock", "parameters": {{}}}}',
        "",
        "",
        [OSLO, CLOCK],
    ),
    (
        "Mistral",
        f"[THINK]Hm.[/THINK][TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{ARGUMENTS}[TOOL_CALLS]clock[ARGS]{{}}",
        "",
        "Hm.",
        [OSLO, CLOCK],
    ),
    (
        "Mistral list",
        f'[TOOL_CALLS] [{CALL}, {{"name": "clock", "arguments": {{}}, "id": "x"}}]',
        "",
        "",
        [OSLO, CLOCK],
    ),
    (
        "Gemma 4",
        '<|channel>thought\nHm.\n<channel|><|tool_call>call:weather{city:<|"|>"O",\\n}<|"|>,more:[1.5,{a:true}]}'
        "<tool_call|><|tool_call>call:clock{}<tool_call|>",
        "",
        "Hm.",
        [("weather", {"city": '"O",\\n}', "more": [1.5, {"a": True}]}), CLOCK],
    ),
    (
        "gpt-oss",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.weather "
        f"<|constrain|>json<|message|>{ARGUMENTS}",
        "",
        "Hm.",
        [OSLO],
    ),
    ("gpt-oss", " to=functions.clock<|channel|>commentary json<|message|>{}<|call|>", "", "", [CLOCK]),
    (
        "gpt-oss",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.",
        "Yes.",
        "Hm.",
        [],
    ),
    *((name, output, "", "", [OSLO, CLOCK]) for name, output in BOTH_CALLS),
    (
        "Qwen XML",
        "Hm.\n<tool_call>\n<function=clock>\n</function>\n</tool_call>\n</think>No",
        "No",
        "Hm.\n<tool_call>\n<function=clock>\n</function>\n</tool_call>",
        [],
    ),
    ("Qwen XML", "</think>Sure.\n<function=clock>\n</function>\n</tool_call>", "Sure.", "", [CLOCK]),
    ("generic", TAGGED, "", "", [OSLO]),
    ("generic", f"\n{CALL}", "", "", [OSLO]),
]


def cut(text, places):
    bounds = [0, *sorted(places), len(text)]
    return [text[start:end] for start, end in pairwise(bounds)]


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_format_comes_from_the_template(name):
    assert PROMPTS[name].layout.calls.name == name


@pytest.mark.parametrize(("name", "output", "text", "reasoning", "calls"), OUTPUTS)
def test_output_is_parsed_wherever_it_is_cut(name, output, text, reasoning, calls):
    whole = parse(PROMPTS[name], [output])
    assert (whole[0], whole[1], decoded(whole[2])) == (text, reasoning, calls)
    assert parse(PROMPTS[name], output) == whole


@pytest.mark.parametrize(("name", "output", "text", "reasoning", "calls"), OUTPUTS[10:-1])
def test_output_that_is_cut_off_leaks_no_marker_and_finishes_no_call_wrongly(
    name, output, text, reasoning, calls
):
    for end in range(2, len(output), 3) if not output.startswith(("{", "[w", " ")) else ():
        shown, _, begun = parse(PROMPTS[name], [output[:end]], cut_off=True)
        assert text.startswith(shown.rstrip("<[]\n")), output[:end]
        for (called, arguments), expected in zip(begun, calls, strict=False):
            with suppress(ValueError):
                assert (called, json.loads(arguments)) == expected


@pytest.mark.parametrize(
    "output",
    [
        "  a < b, and <think> is a tag \n",
        "Write <tool_call> and then JSON.",
        '<tool_call>{"city": 1}</tool_call> <tool_ca',
        '{"name": "Ada", "parameters": {}}',
        '{"name": "weather", "age": 3}',
        "[TOOL_CALLS]not a name{}",
        "[1] and [other(a=1)] are text, as is <function=other>",
    ],
)
@pytest.mark.parametrize("name", ["Hermes", "Llama 3", "Mistral", "gpt-oss", "Llama 4", "generic"])
def test_what_is_no_call_stays_text(name, output):
    assert parse(PROMPTS[name], output) == (output, "", [])


@settings(max_examples=max(400, settings().max_examples))
@given(st.sampled_from(OUTPUTS), st.data())
def test_damaged_output_gives_one_result_for_every_split(case, data):
    name, output = case[:2]
    prompt = PROMPTS[name]
    noise = st.sampled_from([*filter(None, prompt.layout.markers), *"{}[]\"',:\\ \n<é", "\\u12", CALL, ""])
    for _ in range(data.draw(st.integers(0, 4))):
        place = data.draw(st.integers(0, len(output)))
        output = output[:place] + data.draw(noise) + output[place + data.draw(st.integers(0, 9)) :]
    whole = parse(prompt, [output])
    assert parse(prompt, cut(output, data.draw(st.lists(st.integers(0, len(output)))))) == whole
    assert parse(prompt, output) == whole
    assert parse(prompt, output, cut_off=True) == parse(prompt, [output], cut_off=True)
    assert all(arguments for _, arguments in whole[2])


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


@given(st.dictionaries(st.text(), JSON, max_size=3), st.booleans(), st.sampled_from([None, 2]))
def test_any_json_arguments_survive(arguments, escaped, indent):
    call = json.dumps({"name": "weather", "arguments": arguments}, ensure_ascii=escaped, indent=indent)
    assert decoded(parse(PROMPTS["Hermes"], f"<tool_call>{call}</tool_call>")[2]) == [("weather", arguments)]


def test_text_and_arguments_stream_as_they_come():
    parser = PROMPTS["Hermes"].new_parser()
    assert parser.feed("Hello <tool").text == "Hello"
    (first,) = parser.feed('_call>{"name": "weather", "arguments": {"city": "Os').tool_calls
    assert (first.name, first.arguments) == ("weather", '{"city": "Os')
    (second,) = parser.feed("lo").tool_calls
    assert (second.index, second.id, second.name, second.arguments) == (0, "", "", "lo")
    assert parser.finish().tool_calls == [], "a call that is cut off must not look complete"


@pytest.mark.parametrize("arguments", [r'{"\ud800": 1}', r'"{\"\ud800\": 1}"'])
def test_half_a_surrogate_pair_stays_an_escape(arguments):
    output = f'<tool_call>{{"name": "clock", "arguments": {arguments}}}</tool_call>'
    assert parse(PROMPTS["Hermes"], output)[2] == [("clock", r'{"\ud800": 1}')]


def test_deep_nesting_is_no_error():
    output = '<tool_call>{"name": "clock", "arguments": {"a": ' + "[" * 5000 + "</tool_call>"
    assert parse(PROMPTS["Hermes"], [output])[2][0][0] == "clock"


def test_without_parallel_calls_only_the_first_counts():
    prompt = prompt_for(None, tools=TOOLS, parallel_tool_calls=False)
    assert parse(prompt, TAGGED * 2) == ("", "", [("weather", ARGUMENTS)])


def test_plain_output_needs_no_parser():
    assert prompt_for(None).new_parser is None
    assert prompt_for(None, tools=TOOLS, tool_choice="none").new_parser is None


@pytest.mark.parametrize(
    ("final", "expected"),
    [
        ({"content": "It is"}, (" so</think> yes", "", [])),
        ({"content": "<think>It is"}, ("yes", " so", [])),
        ({"reasoning_content": "It is"}, ("yes", " so", [])),
    ],
)
def test_a_continued_message_goes_on_where_it_stopped(final, expected):
    prompt = prompt_for(TEMPLATES["Hermes"], [USER, {"role": "assistant", **final}])
    assert parse(prompt, " so</think> yes") == expected


@pytest.mark.parametrize("name", TEMPLATES)
def test_what_a_grammar_spells_is_read_back(name):
    layout = PROMPTS[name].layout
    form, thought = layout.calls, layout.reasoning.closer if layout.start == "reasoning" else ""
    before, between, after = form.delimiters
    second = (
        ""
        if form.separator is None
        else f"{form.separator}{form.again}clock{between}{spelt(form, {})}{after}"
    )
    output = f"{thought}{before}weather{between}{spelt(form, OSLO[1])}{after}{second}{form.ending}"
    text, _, calls = parse(PROMPTS[name], output)
    assert (text, decoded(calls)) == ("", [OSLO, CLOCK] if second else [OSLO])
