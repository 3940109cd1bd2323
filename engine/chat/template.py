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

_TAG = re.compile(r"<[^<>\s]+>|\[[^][\s]+\]")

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


def _turn(role: str, content: object = "text", **fields: object) -> JsonObject:
    return {"role": role, "content": content, **fields}


def _text_part(text: str) -> JsonObject:
    return {"type": "text", "text": text}


def _with_parts(message: JsonObject) -> JsonObject:
    content = message["content"]
    return message | {"content": [_text_part(content)]} if isinstance(content, str) else message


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
        self._wants_parts = False
        if "probe text" not in self._try([_turn("user", "probe text")]):
            self._wants_parts = "probe text" in self._try([_turn("user", [_text_part("probe text")])])
        self.picture_tag = self._picture_tag()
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
        if self._wants_parts:
            variables = variables | {"messages": [_with_parts(each) for each in variables["messages"]]}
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

    def _picture_tag(self) -> str:
        """What the template writes for a picture, without the spaces around it. Empty if it knows none."""
        words = _text_part("probe text")
        plain, pictured = (
            self._try([_turn("user", parts)]) for parts in ([words], [{"type": "image"}, words])
        )
        if not plain or "'type'" in pictured or '"type"' in pictured:
            return ""
        # Tags such as `<|vision_start|><|image_pad|><|vision_end|>` or `[IMG]`, that only the picture brings.
        new = [match for match in _TAG.finditer(pictured) if match[0] not in plain]
        return pictured[new[0].start() : new[-1].end()] if new else ""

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
