import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from callboard.engine.chat import ChatFormatter
from callboard.engine.chat.prompt.repair import arguments_of
from tests.measure.template_sweep import sweep
from tests.support.chat_fixtures import TEMPLATES, TOOLS, USER, VOCABULARY, call, prompt_for, request, said
from tests.support.histories import ANSWER, FIRST, SECOND, SYSTEM, A, B, calling, result, tool_with

HERMES = TEMPLATES["Hermes"]
# As strict as Mistral's: calls and results do not count as turns, and an answer may not be empty.
STRICT = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{% if (m.role == 'user') != (loop.index0 is even) or (m.role == 'assistant' and not m.content) %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}{% endfor %}"
) + HERMES
NEEDS_USER = "{{ (messages | selectattr('role', 'eq', 'user') | first).content[:0] }}" + HERMES
# Like Hermes's own, this never comes to an end on a type that it does not know.
WALKS_TYPES = (
    "{% macro kind(t) %}{% if t not in ('string', 'integer', 'array', 'object') %}"
    "{% for each in t %}{{ kind(each) }}{% endfor %}{% endif %}{% endmacro %}"
    "{% for t in tools %}{% for p in t.function.parameters.properties.values() %}{{ kind(p.type) }}"
    "{{ 'default: ' + p.default if p.default is defined }}{% endfor %}{% endfor %}"
) + HERMES


@pytest.mark.parametrize("source", [HERMES, STRICT, NEEDS_USER, WALKS_TYPES])
def test_a_fussy_template_passes_the_sweep(source):
    assert sweep(source) == ("Hermes", {})


FORMATTERS = [
    ChatFormatter(VOCABULARY, source)
    for source in (STRICT, TEMPLATES["gpt-oss"], TEMPLATES["Kimi K2"], TEMPLATES["LFM2"], None)
]
TURNS = [SYSTEM, FIRST, ANSWER, said("assistant", ""), calling(A), calling(A, B), result("a"), result("b")]


@given(st.sampled_from(FORMATTERS), st.lists(st.sampled_from(TURNS), max_size=7))
def test_turns_may_come_in_any_order_and_a_new_one_keeps_the_earlier_prompt(formatter, turns):
    before, after = (
        formatter.format(request([*turns, FIRST, *more], tools=TOOLS)) for more in ([], [ANSWER, SECOND])
    )
    assert after.text.startswith(before.text)
    assert after.layout.calls is formatter.format(request(tools=TOOLS)).layout.calls
    assert before.text.count("WORD") == str(turns).count("WORD") + 1


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ('{"text": "two pin', {"text": "two pin"}),
        ('{"a": [1, {"b": "\\u00', {"a": [1, {"b": ""}]}),
        ('{"a": "\\\\', {"a": "\\"}),
        ('{"a": 1, "b": tr', {"a": 1}),
        ("{", {}),
        ("{'a': True}", {"a": True}),
        ('"{\\"a\\": 1}"', {"a": 1}),
        ('{"a": "\\ud83e"}', {"a": "\ufffd"}),
        ("[1]", {"arguments": [1]}),
        ("a=1", {"arguments": "a=1"}),
        ("[" * 5000, {"arguments": "[" * 5000}),
    ],
    ids=lambda value: str(value)[:20],
)
def test_any_arguments_become_an_object(written, expected):
    assert arguments_of(written) == expected


def test_a_call_may_be_cut_off_anywhere():
    whole = json.dumps({"a": ['é"\\', -1.5e-9, {"b": None}], "c d": True})
    assert all(set(arguments_of(whole[:end])) <= {"a", "c d"} for end in range(len(whole)))


def test_results_are_put_in_the_order_of_their_calls():
    messages = [USER, calling(A, B, call("c", "f", "")), result("b", "Noon"), result("a", "Rain")]
    text = prompt_for(HERMES, messages).text
    assert text.index("Raina") < text.index("Noonb") < text.index("(no result)c")


@pytest.mark.parametrize(
    "fields",
    [{"reasoning": "Hm"}, {"thinking": "Hm"}, {"content": [{"type": "thinking", "thinking": "Hm"}, "Yes"]}],
)
@pytest.mark.parametrize("read_as", ["reasoning_content", "thinking"])
def test_reasoning_reaches_the_template_under_its_own_name(fields, read_as):
    source = HERMES.replace("reasoning_content", read_as)
    assert "HmYes" in prompt_for(source, [USER, said("assistant", "Yes") | fields, USER]).text


def test_a_template_that_cannot_show_a_schema_at_all_gets_it_as_text():
    source = "{% for t in tools %}{{ t.function.parameters.properties.key.type }}{% endfor %}" + HERMES
    prompt = prompt_for(source, tools=[tool_with({"const": "rare"})])
    assert (prompt.layout.calls.name, "rare" in prompt.text) == ("generic", True)


def test_kimi_sees_ids_of_its_own_kind():
    text = prompt_for(TEMPLATES["Kimi K2"], [USER, calling(A), result("a"), calling(B), result("b")]).text
    assert text.count("functions.weather:0") == text.count("functions.clock:1") == 2


def test_what_a_template_leaves_to_its_caller_is_written_with_real_tokens():
    lfm = prompt_for(TEMPLATES["LFM2"], [USER, calling(A), result("a")], tools=TOOLS)
    assert '<|tool_call_start|>[weather(city="Oslo")]<|tool_call_end|>' in lfm.text
    assert VOCABULARY.ids[b"<|tool_call_start|>"] in lfm.tokens
    deepseek = prompt_for(TEMPLATES["DeepSeek V3.1"], tools=TOOLS)
    assert "Tells the weather" in deepseek.text
    assert VOCABULARY.ids["<｜tool▁sep｜>".encode()] in deepseek.tokens
