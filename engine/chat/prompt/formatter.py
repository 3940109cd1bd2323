"""Turns a chat request into a prompt.

The messages and tools are checked (`messages`), adapted to what the template can show (`adapt`) and rendered. The
caller's text is escaped first (`control`), so that only the template can write a control token. The text is then
split at images and control tokens, and tokenised. An `OutputLayout` tells the parser and the grammar what may follow.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from callboard.protocols.errors import InvalidRequestError, ModelError
from callboard.protocols.requests import Chat, JsonObject

from ...log import get_logger
from ...vocabulary import Role, Vocabulary
from ..answer.parser import OutputParser
from ..control import ControlTokens, new_mark
from ..formats import GENERIC, GPT_OSS, CallFormat, OutputLayout
from .adapt import adapted
from .images import SHOWN_AS, Images, See
from .messages import read_messages, read_tool_choice, read_tools, strict_names
from .plain_schemas import plain_tool
from .template import CHATML, RefusalError, Template

log = get_logger("callboard.chat")

_RESERVED = ("messages", "tools", "add_generation_prompt", "bos_token", "eos_token")
# Templates build control tokens out of roles, so these must reach them as they are.
_ROLES = ("system", "user", "assistant", "tool")
# A conversation is fitted to the template after it has been marked, and these must still be found in it.
_FIELDS = (
    "role", "content", "reasoning_content", "name", "tool_calls", "tool_call_id", "id", "function", "arguments",
)  # fmt: skip


# The runs of text around the images, each split at the template's own control tokens, and the images' numbers.
_Rendered = tuple[list[list[str]], list[int]]


@dataclass(frozen=True)
class ChatPrompt:
    text: str
    tokens: list[int]
    """The text's tokens, with each image's keys in its place."""
    new_parser: Callable[[], OutputParser] | None
    """Makes the parser for one choice. None when the output is plain text."""
    visible_tokens: frozenset[int]
    """The control tokens whose text the parser needs to see."""
    layout: OutputLayout
    dropped_messages: int = 0
    has_older_turns: bool = False
    """Whether `truncate` could drop more."""


class ChatFormatter:
    """Writes prompts with one template, by default ChatML. Safe to use from any thread."""

    def __init__(self, vocabulary: Vocabulary, template: str | None) -> None:
        self.source = CHATML if template is None else template.removeprefix("\ufeff")
        self._vocabulary = vocabulary
        self._template = Template(
            self.source, {"bos_token": self._name("bos"), "eos_token": self._name("eos")}
        )
        quoted_words = re.findall(r"""(?<=['".])\w\w+""", self.source)
        self._control = ControlTokens(
            vocabulary, [*_ROLES, *_FIELDS, *quoted_words], self._template.structure
        )
        self._warned = False
        self._end_mark = new_mark()

    def check(self, variables: JsonObject) -> None:
        """Raises `ModelError` if the text is no chat template. Any text compiles as Jinja."""
        if self._template.loses_messages(variables):
            raise ModelError(
                f"The chat template leaves a trial message out of the prompt, so it is not one: {self.source[:80]!r}"
            )

    def format(
        self, request: Chat, see: See | None = None, check: Callable[[str], None] | None = None
    ) -> ChatPrompt:
        """The prompt for a request. `check` sees the prompt's text before it is tokenised, and may refuse it."""
        images = Images(partial(_can_see, see))
        messages = read_messages(request.messages, images)
        if images.parts and see is None:
            raise InvalidRequestError(
                "hold an image (image_url), but this model cannot see images: "
                "that needs a vision model with its projector",
                "unsupported",
                path="messages",
            )
        tools = read_tools(request.tools)
        names, must_call, only_one = read_tool_choice(request.tool_choice, tools)
        final = _message_to_continue(messages, request.continue_final_message)
        if final is not None:
            messages.pop()
            final = final if final["content"] or "reasoning_content" in final else None
        if final is not None:
            field = "content" if final["content"] else "reasoning_content"
            messages.append(final | {field: final[field] + self._end_mark})
        if not messages:
            raise InvalidRequestError("must hold more than an empty assistant message", path="messages")
        variables = extra_variables(request.chat_template_kwargs) | {
            "messages": messages,
            "add_generation_prompt": final is None,
        }
        # The conversation itself describes a deferred tool, so loading one leaves the earlier prompt as it was.
        pairs = zip(tools.values(), request.tools, strict=True)
        listed = [tool for tool, given in pairs if given.get("defer_loading") is not True]
        form, (runs, numbers) = self._render_with_fallbacks(variables, listed, images)
        if tools and form is GENERIC and not self._warned:
            self._warned = True
            log.warning("the chat template has no known format for these tools, so the generic one is used")
        text = SHOWN_AS.join(map("".join, runs))
        if check:
            check(text)
        tokens = self._control.tokenize(runs[0])
        for number, run in zip(numbers, runs[1:], strict=True):
            assert see is not None
            tokens += [*see(images.parts[number]), *self._control.tokenize(run)]
        shaped = any(each is not None for each in (request.grammar, request.regex, request.choice))
        layout = OutputLayout(
            calls=form,
            tools={name: tools[name]["function"]["parameters"] for name in names},
            tool_indexes={name: index for index, name in enumerate(tools)},
            strict=strict_names(request.tools).intersection(names),
            barred=frozenset(tools).difference(names),
            must_call=must_call,
            parallel=request.parallel_tool_calls and not only_one,
            reasoning=self._template.reasoning,
            continued=final is not None,
            verbatim=request.json_schema is not None or (shaped and not names),
        )
        return self._prompt(text, tokens, _placed(layout, text, final))

    def _name(self, role: Role) -> str:
        token = self._vocabulary.roles.get(role)
        return "" if token is None else self._vocabulary.pieces[token].decode(errors="replace")

    def _render_with_fallbacks(
        self, variables: JsonObject, tools: list[JsonObject], images: Images
    ) -> tuple[CallFormat, _Rendered]:
        """A template that fails on the tools gets them spelt more plainly, and then as text."""
        form = self._template.calls
        try:
            return form, self._render(variables | {"tools": tools}, form, images)
        except RefusalError:
            if tools and form is not GENERIC:
                with suppress(RefusalError):
                    return form, self._render(variables | {"tools": [*map(plain_tool, tools)]}, form, images)
            # On channels, the parser needs the format for plain answers too.
            if form not in (GENERIC, GPT_OSS):
                with suppress(RefusalError):
                    return GENERIC, self._render(variables | {"tools": tools}, GENERIC, images)
            raise

    def _render(self, variables: JsonObject, form: CallFormat, images: Images) -> _Rendered:
        marked = {name: self._control.marked(value) for name, value in variables.items()}
        guarded = self._render_once(marked, form, images)
        if marked != variables:
            # Marks can hide text that a template looks for, such as `</think>`, so they stay only if needed.
            with suppress(RefusalError):
                plain = self._render_once(variables, form, images)
                return plain if _control_names(plain) == _control_names(guarded) else guarded
        return guarded

    def _render_once(self, given: JsonObject, form: CallFormat, images: Images) -> _Rendered:
        template, variables = self._template, dict(given)
        variables |= adapted(variables["messages"], variables.pop("tools"), template, form)
        if images.parts and template.image_tag:
            text = images.render_as_parts(variables, template.image_tag, template.render)
        else:
            text = template.render(variables)
        if not variables["add_generation_prompt"]:
            text, found, _ = text.partition(self._end_mark)
            if not found:
                raise InvalidRequestError(
                    "The chat template leaves out the final message, so it cannot go on"
                )
        texts, numbers = images.split(text)
        return [self._control.split(each) for each in texts], numbers

    def _prompt(self, text: str, tokens: list[int], layout: OutputLayout) -> ChatPrompt:
        bos = self._vocabulary.roles.get("bos")
        if bos is not None and "bos" in self._vocabulary.adds and tokens[:1] != [bos]:
            tokens = [bos, *tokens]
        if not text:
            raise InvalidRequestError("The chat template made an empty prompt of these messages")
        names = (name for marker in layout.markers for name in self._control.split(marker)[1::2])
        visible = frozenset(self._control.ids[name] for name in names)
        return ChatPrompt(
            text, tokens, partial(OutputParser, layout) if layout.markers else None, visible, layout
        )


def _can_see(see: See | None, part: JsonObject) -> bool:
    """Whether the model can take this image. A limit still refuses the request, because the caller can send less."""
    try:
        return see is not None and bool(see(part))
    except InvalidRequestError as error:
        if error.code == "too_large":
            raise
        return False


def extra_variables(given: JsonObject) -> JsonObject:
    for name in _RESERVED:
        if name in given:
            raise InvalidRequestError(f"must not set {name!r}", path="chat_template_kwargs")
    return {name: value for name, value in given.items() if value is not None}


def _control_names(rendered: _Rendered) -> list[list[str]]:
    return [run[1::2] for run in rendered[0]]


def _message_to_continue(messages: list[JsonObject], wanted: bool | None) -> JsonObject | None:
    last = messages[-1]
    possible = last["role"] == "assistant" and "tool_calls" not in last
    if wanted and not possible:
        raise InvalidRequestError(
            "needs a final assistant message without tool calls", path="continue_final_message"
        )
    return last if possible and wanted is not False else None


def _placed(layout: OutputLayout, prompt: str, final: JsonObject | None) -> OutputLayout:
    """The layout, with where the prompt leaves off."""
    form = layout.reasoning
    if form is None:
        return layout
    if final is not None:
        content = final["content"].lstrip()
        thinking = not final["content"] or (content.startswith(form.opener) and form.closer not in content)
        return replace(layout, start="reasoning" if thinking else "answer")
    if prompt.rstrip().endswith(form.opener):
        return replace(layout, start="reasoning")
    return replace(layout, start="answer") if prompt.rstrip().endswith(form.closer) else layout
