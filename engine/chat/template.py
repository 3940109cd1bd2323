"""Runs a Jinja chat template in a sandbox, and finds out by trial what it can show."""

import re
from collections.abc import Mapping

from jinja2 import TemplateSyntaxError

from callboard.protocols.errors import InvalidRequestError, ModelError
from callboard.protocols.requests import JsonObject

from .formats import ANALYSIS, CALL_FORMATS, GENERIC, GPT_OSS, REASONING_FORMATS, CallFormat
from .sandbox import Sandbox

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

_PROBE_TOOL = {
    "name": "probe",
    "description": "probe description",
    "parameters": {
        "type": "object",
        "properties": {"key": {"type": "string", "description": "A key"}},
        "required": ["key"],
    },
}
_PROBE_CALL = {
    "id": "a1b2c3d4e",
    "type": "function",
    "function": {"name": "probe", "arguments": {"key": "x"}},
}


def _turn(role: str, content: str = "text", **fields: object) -> JsonObject:
    return {"role": role, "content": content, **fields}


class Template:
    """`constants` are the variables that every rendering gets, such as `bos_token`."""

    def __init__(self, source: str, constants: Mapping[str, str]) -> None:
        self._constants = constants
        self._sandbox = Sandbox()
        try:
            self._compiled = self._sandbox.from_string(source)
        except TemplateSyntaxError as error:
            raise ModelError(f"The chat template does not compile: line {error.lineno}: {error}") from None
        except (SyntaxError, RecursionError, MemoryError, ValueError) as error:
            raise ModelError(f"The chat template does not compile: {error}") from None
        system, user = _turn("system", "probe system"), _turn("user")
        thinker = _turn("assistant", reasoning_content="")
        self.needs_reasoning = not self._try([user, _turn("assistant"), user]) and bool(
            self._try([user, thinker, user])
        )
        self.shows_first_system = "probe system" in self._try([system, user])
        later = self._try([system, user, _turn("assistant"), _turn("system", "probe later"), user])
        self.shows_later_system = "probe system" in later and "probe later" in later
        self.calls = self._call_format()
        known = (form for form in REASONING_FORMATS if form.closer in source or form.opener in source)
        self.reasoning = ANALYSIS if self.calls is GPT_OSS else next(known, None)

    def render(self, variables: JsonObject) -> str:
        self._sandbox.start_clock()
        try:
            return self._compiled.render({**variables, **self._constants})
        except Exception as error:
            # A template is a program, and can fail in any way that Python can.
            raise InvalidRequestError(f"The chat template refused the request: {str(error)[:500]}") from None

    def _try(self, messages: list[JsonObject], **variables: object) -> str:
        try:
            return self.render({"messages": messages, "add_generation_prompt": True, **variables})
        except InvalidRequestError:
            return ""

    def _call_format(self) -> CallFormat:
        """A format is the template's own only if the tools, a call and its result all reach the prompt."""
        messages = [
            _turn("user"),
            _turn("assistant", "", tool_calls=[_PROBE_CALL]),
            _turn("tool", "probe result", name="probe", tool_call_id=_PROBE_CALL["id"]),
        ]
        text = self._try(messages, tools=[{"type": "function", "function": _PROBE_TOOL}])
        if "probe description" in text and "probe result" in text:
            return next((form for form in CALL_FORMATS if re.search(form.sign, text)), GENERIC)
        return GENERIC
