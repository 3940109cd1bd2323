"""Runs a Jinja chat template in a sandbox, and probes what it can show by rendering sample conversations."""

import re
from collections.abc import Mapping

from jinja2 import TemplateSyntaxError

from callboard.protocols.errors import InvalidRequestError, ModelError
from callboard.protocols.requests import JsonObject

from ..control import map_text
from ..families import CALL_FORMATS
from ..formats import ANALYSIS, GENERIC, GPT_OSS, REASONING_FORMATS, CallFormat
from .messages import REASONING_FIELDS
from .sandbox import Sandbox, TooSlowError

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

_TAG = re.compile(r"<[^<>\s]+>|\[[^][\s]+\]")
_XML_TAG = re.compile(r"</?[\w:=]+>")

_PROBE_TOOL = {
    "name": "probe",
    "description": "probe description",
    "parameters": {
        "type": "object",
        "properties": {"key": {"type": "string", "description": "A key"}},
        "required": ["key"],
    },
}
_PROBE_TOOLS = [{"type": "function", "function": _PROBE_TOOL}]
_PROBE_CALL = {
    "id": "a1b2c3d4e",
    "type": "function",
    "function": {"name": "probe", "arguments": {"key": "probe value"}},
}


def _turn(role: str, content: object = "text", **fields: object) -> JsonObject:
    return {"role": role, "content": content, **fields}


def _text_part(text: str) -> JsonObject:
    return {"type": "text", "text": text}


def _with_parts(message: JsonObject) -> JsonObject:
    content = message["content"]
    return message | {"content": [_text_part(content)]} if isinstance(content, str) else message


class RefusalError(InvalidRequestError):
    """The template failed on this conversation, and might take it in another shape."""


class Template:
    """A compiled template. `constants` are the variables that every rendering gets, such as `bos_token`."""

    def __init__(self, source: str, constants: Mapping[str, str]) -> None:
        self._constants = constants
        self._sandbox = Sandbox()
        try:
            self._compiled = self._sandbox.load(source)
        except TemplateSyntaxError as error:
            raise ModelError(f"The chat template does not compile: line {error.lineno}: {error}") from None
        except (SyntaxError, RecursionError, MemoryError, ValueError) as error:
            raise ModelError(f"The chat template does not compile: {error}") from None
        self._wants_parts = self.needs_reasoning = False
        if "probe text" not in self._try([_turn("user", "probe text")]):
            self._wants_parts = "probe text" in self._try([_turn("user", [_text_part("probe text")])])
        self.image_tag = self._image_tag()
        self._learn_order()
        exchange = self._learn_calls()
        known = (form for form in REASONING_FORMATS if form.closer in source or form.opener in source)
        self.reasoning = ANALYSIS if self.calls is GPT_OSS else next(known, None)
        self.structure = self._structure(exchange)

    def render(self, variables: JsonObject) -> str:
        variables = map_text(variables, str)
        if self._wants_parts:
            variables["messages"] = [_with_parts(each) for each in variables["messages"]]
        self._sandbox.start_clock()
        try:
            return self._compiled.render({**variables, **self._constants})
        except Exception as error:
            # A template is a program, and can fail in any way that Python can.
            kind = InvalidRequestError if isinstance(error, TooSlowError) else RefusalError
            raise kind(f"The chat template refused the request: {str(error)[:500]}") from None

    def loses_messages(self, variables: JsonObject) -> bool:
        """Whether a user's message is missing from the prompt. A template that refuses it says why by itself."""
        try:
            given = {**variables, "messages": [_turn("user", "probe text")], "add_generation_prompt": True}
            return "probe text" not in self.render(given).lower()
        except InvalidRequestError:
            return False

    def _shows(self, *roles: str, **variables: object) -> bool:
        """Whether turns in this order all reach the prompt."""
        text = self._try([_turn(role, f"probe {at}") for at, role in enumerate(roles)], **variables)
        return all(f"probe {at}" in text for at in range(len(roles)))

    def _learn_order(self) -> None:
        user = _turn("user")
        if not self._shows("user", "assistant", "user"):
            self.needs_reasoning = bool(self._try([user, _turn("assistant", reasoning_content=""), user]))
        self.shows_first_system = self._shows("system", "user")
        self.shows_later_system = self._shows("system", "user", "assistant", "system", "user")
        odd_orders = [("user", "user"), ("assistant", "user"), ("user", "assistant", "assistant", "user")]
        self.needs_alternation = self._shows("user") and not all(self._shows(*each) for each in odd_orders)
        self.needs_user = not self._shows("system", tools=_PROBE_TOOLS)
        self.needs_words = not self._try([user, _turn("assistant", ""), user])

    def _learn_calls(self) -> str:
        """A format is the template's own only if the tools, a call and its result all reach the prompt."""

        def exchange(**fields: object) -> str:
            result = _turn("tool", "probe result", name="probe", tool_call_id=_PROBE_CALL["id"])
            call = _turn("assistant", "", tool_calls=[_PROBE_CALL], **fields)
            return self._try([_turn("user"), call, result], tools=_PROBE_TOOLS)

        text = exchange()
        self.shows_tools, self.shows_calls = "probe description" in text, "probe value" in text
        self.calls: CallFormat = GENERIC
        for form in CALL_FORMATS if "probe result" in text else ():
            if (self.shows_tools or form.needs_listing) and re.search(form.signature, text):
                self.calls = form
                break
        fields = (
            field for field in REASONING_FIELDS if "probe thought" in exchange(**{field: "probe thought"})
        )
        self.reasoning_field = next(fields, "thinking" if self.calls is GPT_OSS else "reasoning_content")
        return text

    def _structure(self, exchange: str) -> set[str]:
        """The tags that give a prompt its turns. Those like `<think>` and `<tool_call>` are written by hand too."""
        turns = self._try([_turn("user"), _turn("assistant"), _turn("user")])
        thought = (self.reasoning.opener, self.reasoning.closer) if self.reasoning else ()
        others = _TAG.findall(
            " ".join([exchange, self._try([_turn("system"), _turn("user")]), *self.calls.markers])
        )
        found = {
            *_TAG.findall(turns + self.image_tag),
            *(tag for tag in others if not _XML_TAG.fullmatch(tag)),
        }
        return found if self.calls is GPT_OSS else found.difference(thought)

    def _try(self, messages: list[JsonObject], **variables: object) -> str:
        if self.needs_reasoning:
            messages = [{"reasoning_content": ""} | message for message in messages]
        try:
            return self.render({"messages": messages, "add_generation_prompt": True, **variables})
        except InvalidRequestError:
            return ""

    def _image_tag(self) -> str:
        """What the template writes for an image, without the spaces around it. Empty if it knows none."""
        words = _text_part("probe text")
        plain, imaged = (self._try([_turn("user", parts)]) for parts in ([words], [{"type": "image"}, words]))
        if not plain or "'type'" in imaged or '"type"' in imaged:
            return ""
        # Tags such as `<|vision_start|><|image_pad|><|vision_end|>` or `[IMG]`, that only the image brings.
        new = [match for match in _TAG.finditer(imaged) if match[0] not in plain]
        return imaged[new[0].start() : new[-1].end()] if new else ""
