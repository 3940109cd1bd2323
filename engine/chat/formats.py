"""Describes how models write reasoning and tool calls, for the parser and the grammars. See also `families`."""

from dataclasses import dataclass, field
from typing import Literal

from callboard.protocols.requests import JsonObject


@dataclass(frozen=True)
class ReasoningFormat:
    opener: str
    closer: str
    gap: str = ""
    """What the model writes between the closer and its answer."""


@dataclass(frozen=True)
class Tags:
    """Arguments written as tagged text, one after another."""

    key_start: str
    key_end: str
    value_start: str
    value_end: str
    padding: str = ""


@dataclass(frozen=True)
class Notation:
    """How a grammar writes an object and its values. The defaults are JSON's."""

    braces: tuple[str, str] = ("{", "}")
    comma: str = ", "
    around_key: tuple[str, str] = ("", ": ")
    bare_key: str = ""
    """The pattern for keys, if they have no quotes."""
    around_text: tuple[str, str] | None = None
    """What encloses a string, if strings have no escapes."""
    not_in_text: tuple[str, ...] = ()
    around_other: tuple[str, str] = ("", "")
    """What encloses any other value."""
    constants: tuple[tuple[str, str, str], ...] = (("true", "false", "null"),)
    """Each way to spell these three."""
    inner: "Notation | None" = None
    """The notation inside a value that is an object or a list, if it is another."""
    sorts_keys: bool = False
    before_json: str = ""
    """What lets JSON stand in for arguments that this notation cannot express."""


JSON = Notation()


@dataclass(frozen=True)
class CallFormat:
    """After an opener comes JSON with a name and arguments, a list of such, or a name and then arguments."""

    name: str
    signature: str
    """A pattern for the way that a template of this family renders a call to `probe`."""
    delimiters: tuple[str, str, str]
    """What a grammar writes before the name, before the arguments and after them."""
    notation: Notation = JSON
    separator: str | None = "\n"
    """What a grammar writes between calls. None if a turn holds only one."""
    ending: str = ""
    """What a grammar writes after the last call."""
    first_only: str = ""
    """The start of `delimiters[0]` that opens the whole run of calls, and is not written again."""
    openers: tuple[str, ...] = ()
    fallback_openers: tuple[str, ...] = ()
    """What begins a call to a known tool even when the model has left the opener out."""
    closers: tuple[str, ...] = ()
    bare: bool = False
    """Whether an answer may be a call with no opener."""
    name_start: str | None = None
    name_ends: tuple[str, ...] = ()
    arguments_start: str = ""
    tags: Tags | None = None
    tag_prefix: str = ""
    """If set, arguments are nested elements with this before every tag."""
    python: bool = False
    """Whether calls may be written as in Python: `[f(key="value")]`."""
    other_markers: tuple[str, ...] = ()
    short_ids: bool = False
    """Whether the template insists on ids of nine letters and digits."""
    numbered_ids: bool = False
    """Whether a call's id is `functions.name:number`, and the model writes that in place of the name."""
    needs_listing: bool = False
    """Whether the family's own template leaves it to the caller to list the tools."""

    @property
    def again(self) -> str:
        """What a grammar writes before the name of each later call, after the separator."""
        return self.delimiters[0].removeprefix(self.first_only)

    @property
    def markers(self) -> tuple[str, ...]:
        tags = vars(self.tags).values() if self.tags else ()
        inner = (self.name_start or "", *self.name_ends, self.arguments_start, *tags)
        return (*self.openers, *self.closers, *inner, *self.other_markers)


RAW_QUOTE = '<|"|>'

CHANNEL = "<|channel|>"
MESSAGE = "<|message|>"
START = "<|start|>"
MESSAGE_ENDS = ("<|end|>", "<|call|>", "<|return|>")
FINAL_HEADER = f"{CHANNEL}final{MESSAGE}"
ANALYSIS = ReasoningFormat(f"{CHANNEL}analysis{MESSAGE}", "<|end|>", f"{START}assistant")

REASONING_FORMATS = (
    ReasoningFormat("<think>", "</think>", "\n\n"),
    ReasoningFormat("[THINK]", "[/THINK]"),
    ReasoningFormat("<|channel>thought", "<channel|>"),
    ReasoningFormat("<seed:think>", "</seed:think>"),
    ReasoningFormat("<mm:think>", "</mm:think>"),
    ReasoningFormat("<ifm|think>", "</ifm|think>"),
    ReasoningFormat("<|START_THINKING|>", "<|END_THINKING|>"),
)

HERMES_DELIMITERS = ('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>")

GPT_OSS = CallFormat(
    "gpt-oss",
    signature=r"to=functions\.probe.*<\|message\|>",
    delimiters=(f"{CHANNEL}commentary to=functions.", f" <|constrain|>json{MESSAGE}", ""),
    separator=None,
    closers=MESSAGE_ENDS,
    other_markers=(CHANNEL, MESSAGE, START, "<|constrain|>"),
)
GENERIC = CallFormat(
    "generic",
    signature="",
    delimiters=HERMES_DELIMITERS,
    # An untrained model likes to start a new line, and if that committed it to another call it would never stop.
    separator="",
    openers=("<tool_call>",),
    closers=("</tool_call>",),
    bare=True,
)


@dataclass(frozen=True)
class OutputLayout:
    """What the output that follows one prompt may hold."""

    calls: CallFormat = GENERIC
    tools: dict[str, JsonObject] = field(default_factory=dict)
    """The parameters of each tool that may be called."""
    tool_indexes: dict[str, int] = field(default_factory=dict)
    """Each tool's place in the request's `tools`, for the path of an error."""
    strict: frozenset[str] = frozenset()
    """Those of `tools` whose arguments must fit their schema even when the model chooses to call."""
    barred: frozenset[str] = frozenset()
    """The tools that the prompt shows but `tool_choice` rules out. Hiding them would lose the cache."""
    must_call: bool = False
    parallel: bool = True
    reasoning: ReasoningFormat | None = None
    start: Literal["turn", "reasoning", "answer"] = "turn"
    """Where the prompt leaves off: before any reasoning, inside it, or past it."""
    continued: bool = False
    """Whether the output carries on from the caller's text, so that its first spaces count."""
    verbatim: bool = False
    """Whether a constraint shapes the answer, so that it must come through untouched."""

    @property
    def channels(self) -> bool:
        return self.calls is GPT_OSS

    @property
    def markers(self) -> tuple[str, ...]:
        """All that the parser looks for. Empty if the output is plain text."""
        calls = self.calls.markers if self.tools or self.channels else ()
        if self.reasoning is None or self.start == "answer":
            return calls
        return (*calls, self.reasoning.opener, self.reasoning.closer)
