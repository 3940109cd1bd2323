"""Chooses the grammar of a whole output, and what is left to check when it ends."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from llguidance import regex_to_lark

from callboard.protocols.errors import CallboardError, InvalidRequestError, error_from, failure_from
from callboard.protocols.events import Failed, ToolCall
from callboard.protocols.requests import Generation

from ..chat.control import ControlTokens
from ..chat.formats import JSON, OutputLayout
from .duplicate_keys import has_duplicate_key
from .gbnf import gbnf_to_lark
from .json_grammars import Grammars, joined, json_grammars
from .lark import quoted
from .notations import argument_grammars
from .schemas import MAX_PATTERN_LENGTH, Schema, Subject, prepared_schema
from .turns import TurnGrammar

KINDS = ("json_schema", "grammar", "regex", "choice")

_ANY_ARGUMENTS = prepared_schema({"type": "object"}, Subject("tools"))


@dataclass(frozen=True)
class Checks:
    """The schemas that the grammar does not hold the output to in full."""

    answer: Schema | None = None
    tools: dict[str, Schema | Failed] = field(default_factory=dict)
    """A failure says why a tool's schema cannot be used at all."""

    def __bool__(self) -> bool:
        return bool(self.answer or self.tools)

    def passed_by(self, text: str, calls: Sequence[ToolCall]) -> bool:
        outputs = [(call.arguments, self.tools.get(call.name)) for call in calls] or [(text, self.answer)]
        for output, schema in outputs:
            if isinstance(schema, Failed):
                raise error_from(schema)
            if schema and not _passes(output, schema):
                return False
        return True


def _passes(output: str, schema: Schema) -> bool:
    if has_duplicate_key(output):
        return False
    if not schema.loosened:
        return True
    # Imported late, like all of jsonschema.
    from .checking import fits

    try:
        return fits(output, schema.whole)
    except TimeoutError:
        cause = "it took too long"
    # The schema is the caller's, and may be malformed in a part that only this check reads.
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
    path, qualifier = schema.subject
    raise CallboardError(f"{qualifier}could not be checked against the output: {cause}", path=path)


@dataclass(frozen=True)
class Grammar:
    subject: Subject
    sources: tuple[str, ...]
    """The grammars that the output has to fit. There is only one, unless an object has very many optional keys."""
    checks: Checks = Checks()
    free_text: bool = False
    """Whether the grammar only governs calls, so that the text may end anywhere."""


def _kinds_in(request: Generation) -> list[str]:
    return [kind for kind in KINDS if getattr(request, kind) is not None]


def is_constrained(request: Generation, layout: OutputLayout) -> bool:
    kinds = _kinds_in(request)
    if len(kinds) > 1:
        raise InvalidRequestError(
            f"cannot be combined with `{kinds[1]}`: give at most one constraint", path=kinds[0]
        )
    if layout.must_call and kinds not in ([], ["json_schema"]):
        raise InvalidRequestError("cannot be combined with a `tool_choice` that forces a call", path=kinds[0])
    if not kinds and not layout.must_call:
        return bool(layout.strict or layout.barred) and not request.ignore_eos
    if request.ignore_eos:
        path = kinds[0] if kinds else "tool_choice"
        raise InvalidRequestError("ends the output, so it cannot be combined with `ignore_eos`", path=path)
    return True


def grammar_for(
    request: Generation,
    layout: OutputLayout,
    control: ControlTokens,
    try_out: Callable[[Grammar], object] | None = None,
) -> Grammar:
    """The output's grammar. A tool takes any object as its arguments if `try_out` raises for the tool's grammar."""
    kind = None if layout.must_call else next(iter(_kinds_in(request)), None)
    parts: list[list[Grammars]] = []
    to_check = None
    if kind is not None:
        answer, to_check = _answer(request)
        if not layout.markers or (layout.tools and kind != "json_schema"):
            return _grammar(Subject(kind), answer, Checks(to_check))
        parts.append(answer)
    free = kind is None and not layout.must_call
    checks = Checks(to_check)
    for index, name in enumerate(layout.tools):
        write = partial(
            argument_grammars, name=f"tool_{index}", notation=layout.calls.notation, control=control
        )
        arguments = write(_ANY_ARGUMENTS)
        if not free or name in layout.strict:
            arguments, schema = _arguments(name, write, layout, try_out)
            # From free text the parser also takes calls in spellings that the grammar does not see as calls. And
            # where a string has no quotes, the parser may read it as another type than the grammar did.
            if (free or layout.calls.notation != JSON) and isinstance(schema, Schema):
                schema = replace(schema, loosened=True)
            if isinstance(schema, Failed) or schema.needs_check:
                checks.tools[name] = schema
        parts.append(arguments)
    turn = TurnGrammar(layout, control)
    lark = turn.free() if free else turn.shaped(answers=kind is not None)
    subject = (
        Subject(kind, "with the tools' parameters " if layout.tools else "") if kind else Subject("tools")
    )
    return _grammar(subject, joined([[[{"lark_grammar": lark}]], *parts]), checks, free)


def _arguments(
    name: str,
    write: Callable[[Schema], list[Grammars]],
    layout: OutputLayout,
    try_out: Callable[[Grammar], object] | None,
) -> tuple[list[Grammars], Schema | Failed]:
    """A tool's grammar, and its schema or why that cannot be used."""
    schema = None
    subject = Subject(f"tools[{layout.tool_indexes[name]}].function.parameters", f"of {name!r} ")
    try:
        schema = prepared_schema({"type": "object", **layout.tools[name]}, subject)
        arguments = write(schema)
        if try_out:
            try_out(_grammar(subject, arguments, Checks()))
    except InvalidRequestError as error:
        if len(layout.tools) == 1:
            raise
        # The request has been accepted by the time that the model calls this tool.
        error.code = "internal"
        to_check = replace(schema, loosened=True) if schema else failure_from(error, None)
        return write(_ANY_ARGUMENTS), to_check
    return arguments, schema


def _grammar(subject: Subject, variants: list[Grammars], checks: Checks, free_text: bool = False) -> Grammar:
    try:
        sources = [json.dumps({"grammars": each}, ensure_ascii=False, allow_nan=False) for each in variants]
    except ValueError as error:
        raise subject.refusal(f"not valid JSON text: {error}") from None
    return Grammar(subject, tuple(sources), checks, free_text)


def _answer(request: Generation) -> tuple[list[Grammars], Schema | None]:
    """The answer's grammar, and the schema to check it against if that is needed."""
    if request.json_schema is not None:
        schema = prepared_schema(request.json_schema, Subject("json_schema"))
        return json_grammars(schema, "answer"), schema if schema.needs_check else None
    return [[{"name": "answer", "lark_grammar": _lark(request)}]], None


def _lark(request: Generation) -> str:
    if request.grammar is not None:
        return gbnf_to_lark(request.grammar)
    if request.regex is not None:
        return f"start: {_regex(request.regex)}"
    if not request.choice:
        raise InvalidRequestError("must not be empty", path="choice")
    return f"start: CHOICE\nCHOICE: {' | '.join(map(quoted, request.choice))}"


def _regex(pattern: str) -> str:
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise InvalidRequestError(f"is longer than {MAX_PATTERN_LENGTH} characters", path="regex")
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise InvalidRequestError("is not valid: it ends with a lone backslash", path="regex")
    try:
        return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else '""'
    except ValueError as error:
        raise InvalidRequestError(f"is not valid: {error}", path="regex") from None
