"""Chooses the grammar of a whole output, and what is left to check when it ends."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from llguidance import regex_to_lark

from callboard.protocols.errors import CallboardError, InvalidRequestError
from callboard.protocols.events import ToolCall
from callboard.protocols.requests import Generation

from ..chat.control import ControlTokens
from ..chat.formats import Layout
from .gbnf import gbnf_to_lark
from .json_grammars import Grammars, joined, json_grammars
from .repeats import repeats_a_key
from .schemas import MAX_PATTERN_LENGTH, Schema, prepared_schema
from .turns import Turn, quoted

KINDS = ("json_schema", "grammar", "regex", "choice")

_ANY_ARGUMENTS = prepared_schema({"type": "object"}, "")


@dataclass(frozen=True)
class Checks:
    """The schemas that the grammar does not hold the output to in full."""

    answer: Schema | None = None
    tools: dict[str, Schema | str] = field(default_factory=dict)
    """A string says why a tool's schema cannot be used at all."""

    def __bool__(self) -> bool:
        return bool(self.answer or self.tools)

    def passed_by(self, text: str, calls: Sequence[ToolCall]) -> bool:
        outputs = [(call.arguments, self.tools.get(call.name)) for call in calls] or [(text, self.answer)]
        for output, schema in outputs:
            if isinstance(schema, str):
                raise CallboardError(schema)
            if schema and not _passes(output, schema):
                return False
        return True


def _passes(output: str, schema: Schema) -> bool:
    if repeats_a_key(output):
        return False
    if not schema.loosened:
        return True
    # Imported late, like all of jsonschema.
    from .checking import fits

    return fits(output, schema.whole, schema.subject)


@dataclass(frozen=True)
class Grammar:
    subject: str
    """What the caller asked for, as an error should name it."""
    sources: tuple[str, ...]
    """The output has to fit each. There is only one, unless an object has very many optional keys."""
    checks: Checks = Checks()
    free_text: bool = False
    """Whether it only governs calls, so that the text may end anywhere."""


def is_constrained(request: Generation, layout: Layout) -> bool:
    kinds = [kind for kind in KINDS if getattr(request, kind) is not None]
    if len(kinds) > 1:
        raise InvalidRequestError(f"{' and '.join(kinds)} cannot be combined: give at most one constraint")
    if layout.must_call and kinds not in ([], ["json_schema"]):
        raise InvalidRequestError(f"{kinds[0]} cannot be combined with a tool_choice that forces a call")
    if not kinds and not layout.must_call:
        return bool(layout.strict or layout.barred) and not request.ignore_eos
    if request.ignore_eos:
        subject = kinds[0] if kinds else "tool_choice"
        raise InvalidRequestError(f"ignore_eos cannot be combined with {subject}, which ends the output")
    return True


def grammar_for(
    request: Generation,
    layout: Layout,
    control: ControlTokens,
    try_out: Callable[[Grammar], object] | None = None,
) -> Grammar:
    """With `try_out`, which raises for a grammar that cannot be used, a tool that it fails for takes any object."""
    kind = (
        None
        if layout.must_call
        else next((each for each in KINDS if getattr(request, each) is not None), None)
    )
    parts: list[list[Grammars]] = []
    to_check = None
    if kind is not None:
        answer, to_check = _answer(request)
        if not layout.markers or (layout.tools and kind != "json_schema"):
            return _grammar(kind, answer, Checks(to_check))
        parts.append(answer)
    free = kind is None and not layout.must_call
    checks = Checks(to_check)
    for index, name in enumerate(layout.tools):
        arguments = json_grammars(_ANY_ARGUMENTS, rule := f"tool_{index}")
        if not free or name in layout.strict:
            arguments, schema = _arguments(name, rule, layout, try_out)
            # From free text the parser also takes calls in spellings that the grammar does not see as calls.
            if free and isinstance(schema, Schema):
                schema = replace(schema, loosened=True)
            if isinstance(schema, str) or schema.needs_check:
                checks.tools[name] = schema
        parts.append(arguments)
    turn = Turn(layout, control)
    lark = turn.free() if free else turn.shaped(answers=kind is not None)
    subject = (
        " and ".join(filter(None, [kind, "the tools' parameters" if layout.tools else None])) or "tool_choice"
    )
    return _grammar(subject, joined([[[{"lark_grammar": lark}]], *parts]), checks, free)


def _arguments(
    name: str, rule: str, layout: Layout, try_out: Callable[[Grammar], object] | None
) -> tuple[list[Grammars], Schema | str]:
    """A tool's grammar, and its schema or why that cannot be used."""
    schema = None
    try:
        schema = prepared_schema({"type": "object", **layout.tools[name]}, f"the parameters of {name!r}")
        arguments = json_grammars(schema, rule)
        if try_out:
            try_out(_grammar(schema.subject, arguments, Checks()))
    except InvalidRequestError as error:
        if len(layout.tools) == 1:
            raise
        return json_grammars(_ANY_ARGUMENTS, rule), replace(schema, loosened=True) if schema else str(error)
    return arguments, schema


def _grammar(subject: str, variants: list[Grammars], checks: Checks, free_text: bool = False) -> Grammar:
    try:
        sources = [json.dumps({"grammars": each}, ensure_ascii=False, allow_nan=False) for each in variants]
        for source in sources:
            source.encode()
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"Cannot enforce {subject}: not valid JSON text: {error}") from None
    return Grammar(subject, tuple(sources), checks, free_text)


def _answer(request: Generation) -> tuple[list[Grammars], Schema | None]:
    """The answer's grammar, and the schema to check it against if that is needed."""
    if request.json_schema is not None:
        schema = prepared_schema(request.json_schema, "json_schema")
        return json_grammars(schema, "answer"), schema if schema.needs_check else None
    return [[{"name": "answer", "lark_grammar": _lark(request)}]], None


def _lark(request: Generation) -> str:
    if request.grammar is not None:
        return gbnf_to_lark(request.grammar)
    if request.regex is not None:
        return f"start: {_regex(request.regex)}"
    if not request.choice:
        raise InvalidRequestError("choice must not be empty")
    return f"start: CHOICE\nCHOICE: {' | '.join(map(quoted, request.choice))}"


def _regex(pattern: str) -> str:
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise InvalidRequestError(f"regex is longer than {MAX_PATTERN_LENGTH} characters")
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise InvalidRequestError("regex is not valid: it ends with a lone backslash")
    try:
        return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else '""'
    except ValueError as error:
        raise InvalidRequestError(f"regex is not valid: {error}") from None
