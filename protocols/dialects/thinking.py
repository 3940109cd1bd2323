"""From a request's reasoning effort to the variables of the model's chat template.

Templates agree on no name for the switch. Two names are common and harmless where they are unknown, so every template
gets them. The others have values that differ between templates, so only a template that shows them gets them.
"""

import re
from functools import lru_cache

from ..requests import JsonObject
from .fields import Body

# Qwen and Gemma read the first. DeepSeek, Kimi and Granite read the second.
_SWITCHES = ("enable_thinking", "thinking")
# What a template's source shows, the variable that it reads, and the values for on and off. The first match counts.
_OWN_SWITCHES: tuple[tuple[str, str, object, object], ...] = (
    (r"thinking_mode == .disabled", "thinking_mode", "enabled", "disabled"),  # MiniMax
    (r"thinking_budget == 0", "thinking_budget", -1, 0),  # Seed-OSS
    (r"\bdisable_reasoning\b", "disable_reasoning", False, True),  # Muse
    (r"reasoning_effort.{0,80}[\"']no_think[\"']", "reasoning_effort", "high", "no_think"),  # Hunyuan
    (r"effort.{0,80}[\"']none[\"']", "reasoning_effort", None, "none"),  # Command, Inkling
    (r"\benable_thinking\b", "enable_thinking", True, False),
    # gpt-oss and Solar have no switch, and think least at this effort.
    (r"\breasoning_effort\b", "reasoning_effort", None, "low"),
)
# Under `between_tools` a model does not think before it answers, and a template can only leave it all out.
_OFF = ("disabled", "off", "none", "between_tools")


def template_variables(body: Body, template: str, effort: str | None) -> JsonObject:
    """`effort` is from the dialect's own field. The caller's `chat_template_kwargs` have the last word."""
    given = body.get("chat_template_kwargs", dict) or {}
    given = {name: value for name, value in given.items() if value is not None}
    effort = (
        effort or body.get("reasoning_effort", str) or body.child_if_object("reasoning").get("effort", str)
    )
    on = _switch(body)
    if on is None and effort:
        on = effort != "none"
    if on is None:
        return given
    on = next((given[name] for name in _SWITCHES if isinstance(given.get(name), bool)), on)
    implied: JsonObject = dict.fromkeys(_SWITCHES, on) | _own_switch(template, on)
    if effort and effort != "none" and (on or "reasoning_effort" not in implied):
        implied["reasoning_effort"] = effort
    return implied | given


def _switch(body: Body) -> bool | None:
    """Anthropic's and DeepSeek's `thinking`, OpenRouter's `reasoning.enabled`, or Alibaba's `enable_thinking`."""
    if isinstance(thinking := body.raw("thinking"), bool):
        return thinking
    if kind := thinking if isinstance(thinking, str) else body.child("thinking").get("type", str):
        return None if kind == "auto" else kind not in _OFF
    enabled = body.child_if_object("reasoning").get("enabled", bool)
    return body.get("enable_thinking", bool) if enabled is None else enabled


@lru_cache(maxsize=64)
def _own_switch(template: str, on: bool) -> JsonObject:
    for sign, name, when_on, when_off in _OWN_SWITCHES:
        if re.search(sign, template):
            value = when_on if on else when_off
            return {} if value is None else {name: value}
    return {}
