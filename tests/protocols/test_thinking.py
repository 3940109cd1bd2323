"""Every dialect's way to ask for thinking reaches every template's own switch."""

import jinja2
import pytest

from callboard.protocols import ModelInfo
from callboard.protocols.dialects.anthropic_messages import AnthropicMessage
from callboard.protocols.dialects.fields import Body
from callboard.protocols.dialects.openai_chat import ChatCompletion
from callboard.protocols.dialects.openai_responses import OpenAIResponse
from callboard.protocols.dialects.translation import Context

QUESTION = {"role": "user", "content": "Hi"}
# Each has the switch of one family, and prints whether the model would think.
TEMPLATES = {
    "gemma": "{{ enable_thinking | default(false) }}",
    "qwen": "{{ enable_thinking is not false }}",
    "deepseek": "{{ thinking | default(false) }}",
    "minimax": "{{ not (thinking_mode == 'disabled') }}",
    "seed": "{{ not (thinking_budget == 0) }}",
    "hunyuan": "{{ reasoning_effort | default('no_think') != 'no_think' }}",
    "command": "{{ reasoning_effort != 'none' }}",
    "solar": "{{ reasoning_effort not in ['low', 'minimal'] }}",
}


def native(dialect, template="", **body):
    sizes = dict.fromkeys(("slots", "ctx_size", "max_length", "vocab_size", "embedding_size"), 1)
    model = ModelInfo(name="m", tasks=[], memory="none", chat_template=template, **sizes)
    body = {"messages": [QUESTION], "input": [QUESTION]} | body
    return dialect(Body(body), Context("id", model, 0, float)).request


def thinks(dialect, template, **body):
    return jinja2.Template(template).render(native(dialect, template, **body).chat_template_kwargs) == "True"


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
@pytest.mark.parametrize(("effort", "kind"), [("high", "adaptive"), ("none", "disabled")])
def test_an_effort_turns_thinking_on_or_off(template, effort, kind):
    update = {"type": "configuration_update", "reasoning": {"effort": effort}}
    for dialect, body in [
        (ChatCompletion, {"reasoning_effort": effort}),
        (ChatCompletion, {"reasoning": {"effort": effort}}),
        (ChatCompletion, {"thinking": {"type": kind}}),
        (OpenAIResponse, {"reasoning": {"effort": effort}}),
        (OpenAIResponse, {"reasoning": {"effort": "medium"}, "input": [QUESTION, update]}),
        (AnthropicMessage, {"output_config": {"effort": effort}}),
        (AnthropicMessage, {"thinking": {"type": kind}, "output_config": {"effort": "high"}}),
        (AnthropicMessage, {"messages": [QUESTION, {"role": "system", "output_config": {"effort": effort}}]}),
    ]:
        assert thinks(dialect, template, **body) == (effort == "high"), body


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
def test_the_callers_own_switch_wins_and_silence_sets_nothing(template):
    off = {"enable_thinking": False}
    assert not thinks(ChatCompletion, template, reasoning_effort="high", chat_template_kwargs=off)
    assert native(ChatCompletion, template).chat_template_kwargs == {}


def test_earlier_thinking_is_cleared_on_request():
    def kept(request):
        return "".join(message.get("reasoning_content", "") for message in request.messages)

    messages, items = [], []
    for thought in "abc":
        messages += [QUESTION, {"role": "assistant", "content": [{"type": "thinking", "thinking": thought}]}]
        items += [QUESTION, {"type": "reasoning", "summary": [{"text": thought}]}]
    for keep, expected in [("all", "abc"), (None, "c"), ({"type": "thinking_turns", "value": 2}, "bc")]:
        edits = {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}
        assert kept(native(AnthropicMessage, messages=messages, context_management=edits)) == expected
    assert kept(native(OpenAIResponse, input=items, reasoning={"context": "current_turn"})) == "c"
    assert kept(native(OpenAIResponse, input=items)) == "abc"
