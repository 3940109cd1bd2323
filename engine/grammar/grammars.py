"""Writes the grammar of a whole output: room for reasoning, then the constrained answer or tool calls."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from llguidance import regex_to_lark

from callboard.protocols.errors import InvalidRequestError
from callboard.protocols.requests import Generation, JsonObject

from ..chat.control import ControlTokens
from ..chat.formats import ANALYSIS, FINAL_HEADER, Layout, ReasoningFormat
from .gbnf import gbnf_to_lark
from .schemas import MAX_PATTERN_LENGTH, prepared_schema

_KINDS = ("json_schema", "grammar", "regex", "choice")


@dataclass(frozen=True)
class Grammar:
    subject: str
    """What the caller asked for, as an error should name it."""
    source: str


def grammar_for(
    request: Generation, layout: Layout | None, control: Callable[[], ControlTokens]
) -> Grammar | None:
    kinds = [kind for kind in _KINDS if getattr(request, kind) is not None]
    layout = layout or Layout()
    if len(kinds) > 1:
        raise InvalidRequestError(f"{' and '.join(kinds)} cannot be combined: give at most one constraint")
    if layout.must_call and kinds not in ([], ["json_schema"]):
        raise InvalidRequestError(f"{kinds[0]} cannot be combined with a tool_choice that forces a call")
    if not kinds and not layout.must_call:
        return None
    answer = None if layout.must_call else _answer(request)
    subject = "tool_choice" if answer is None else kinds[0]
    if answer is not None and (not layout.markers or (layout.tools and subject != "json_schema")):
        return _grammar(subject, [answer])
    if layout.tools:
        subject = "the tools' parameters" if answer is None else "json_schema and the tools' parameters"
    return _grammar(subject, _Turn(layout, control()).grammars(answer))


def _grammar(subject: str, grammars: list[JsonObject]) -> Grammar:
    try:
        source = json.dumps({"grammars": grammars}, ensure_ascii=False, allow_nan=False)
        source.encode()
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"Cannot enforce {subject}: not valid JSON text: {error}") from None
    return Grammar(subject, source)


def _text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _answer(request: Generation) -> JsonObject:
    if request.json_schema is not None:
        return {"json_schema": prepared_schema(request.json_schema, "json_schema")}
    if request.grammar is not None:
        return {"lark_grammar": gbnf_to_lark(request.grammar)}
    if request.regex is not None:
        return {"lark_grammar": f"start: {_regex(request.regex)}"}
    if not request.choice:
        raise InvalidRequestError("choice must not be empty")
    return {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(map(_text, request.choice))}"}


def _regex(pattern: str) -> str:
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise InvalidRequestError(f"regex is longer than {MAX_PATTERN_LENGTH} characters")
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise InvalidRequestError("regex is not valid: it ends with a lone backslash")
    try:
        return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else '""'
    except ValueError as error:
        raise InvalidRequestError(f"regex is not valid: {error}") from None


class _Turn:
    """Writes the Lark grammar of an assistant's turn, in the format of the model's template."""

    def __init__(self, layout: Layout, control: ControlTokens) -> None:
        self._layout = layout
        self._control = control
        self._rules: list[str] = []

    def grammars(self, answer: JsonObject | None) -> list[JsonObject]:
        layout = self._layout
        parts, bodies = [], []
        if answer is not None:
            header = FINAL_HEADER if layout.channels and layout.start != "answer" else ""
            bodies.append(f"{self._spelt(header)} @answer")
            parts.append({"name": "answer", **answer})
        if layout.tools:
            # On channels a call is a message of its own, so one that is being continued must end first.
            ending = ANALYSIS.closer + ANALYSIS.gap if layout.channels and layout.start == "answer" else ""
            bodies.append(f"{self._spelt(ending)} {self._calls()}")
        for index, (name, parameters) in enumerate(layout.tools.items()):
            schema = prepared_schema({"type": "object", **parameters}, f"the parameters of {name!r}")
            parts.append({"name": f"tool_{index}", "json_schema": schema})
        thought = self._thought(layout.reasoning) if layout.reasoning and layout.start != "answer" else ""
        start = f"start: {thought} ({' | '.join(bodies)})"
        return [{"lark_grammar": "\n".join([start, *self._rules])}, *parts]

    def _spelt(self, text: str) -> str:
        """Fixed text, with control tokens where the vocabulary has them."""
        return " ".join(
            f"<[{self._control.ids[part]}]>" if index % 2 else _text(part)
            for index, part in enumerate(self._control.split(text))
            if part
        )

    def _thought(self, form: ReasoningFormat) -> str:
        closer = regex_to_lark(re.escape(form.closer))
        if form.closer in self._control.ids:
            # The parser reads text, so the closer must not be spelt out in ordinary tokens either.
            self._rules.append(f"THOUGHT: /(?s:.*)/ & ~/(?s:.*){closer}(?s:.*)/")
            rest = f"THOUGHT {self._spelt(form.closer + form.gap)}"
        else:
            self._rules.append(f"thought[lazy]: /(?s:.*){closer}/")
            rest = f"thought {self._spelt(form.gap)}"
        if self._layout.start == "reasoning":
            return rest
        if len(self._control.split(form.opener)) > 1:
            return f"({self._spelt(form.opener)} {rest})?"
        # Lazy, or an answer that may hold any text would swallow the opener.
        self._rules.append(f"opener[lazy]: /{regex_to_lark(re.escape(form.opener))}/")
        return f"(opener {rest})?"

    def _calls(self) -> str:
        form = self._layout.calls
        before, between, after = form.spelling
        # In a list, the opener and the bracket come only once.
        again = before[before.index("{") :] if form.ending else before
        choices = (
            f"{self._spelt(name + between)} @tool_{index}" for index, name in enumerate(self._layout.tools)
        )
        self._rules.append(f"call: ({' | '.join(choices)}) {self._spelt(after)}")
        more = ""
        if self._layout.parallel and form.separator is not None:
            more = f"({self._spelt(form.separator + again)} call)*"
        return f"{self._spelt(before)} call {more} {self._spelt(form.ending)}"
