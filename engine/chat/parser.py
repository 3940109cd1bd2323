"""Sorts a model's output into text, reasoning and tool calls while it streams."""

import re
import secrets

from msgspec import Struct, field

from callboard.protocols.events import ToolCall

from .calls import TOOL_NAME, CallReader
from .formats import ANALYSIS, CHANNEL, MESSAGE, MESSAGE_ENDS, START, Layout, ReasoningFormat
from .scanner import Reading, Scanner, Sink, discard

_RECIPIENT = re.compile(rf"to=functions\.({TOOL_NAME.pattern})")


class Parsed(Struct, frozen=True):
    """What a piece of output added."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class _Prose:
    """Collects text, and holds back trailing spaces: before a marker they are only layout."""

    def __init__(self) -> None:
        self.ready: list[str] = []
        self.spaces: list[str] = []
        self.begun = False

    def write(self, text: str) -> None:
        if words := text.rstrip():
            self.release()
            self.ready.append(words)
            self.begun = True
        self.spaces.append(text[len(words) :])

    def release(self) -> None:
        self.ready += self.spaces
        self.spaces.clear()

    def drain(self) -> str:
        text = "".join(self.ready)
        self.ready.clear()
        return text


class OutputParser:
    """Parses one choice. However the output is cut into pieces, the joined results are the same."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._scanner = Scanner()
        self._calls = CallReader(self._scanner, layout, self._begin_call)
        self._text = _Prose()
        self._reasoning = _Prose()
        self._pieces: list[tuple[ToolCall, list[str]]] = []
        self._call_count = 0
        self.thinking = layout.reasoning is not None and layout.start == "reasoning"
        """Whether the output so far ends inside a thought."""
        self._reading = self._read_channels() if layout.channels else self._read_turn()

    @property
    def called_tools(self) -> bool:
        return self._call_count > 0

    def feed(self, text: str) -> Parsed:
        self._scanner.add(text)
        next(self._reading, None)
        calls = [
            ToolCall(index=call.index, id=call.id, name=call.name, arguments="".join(arguments))
            for call, arguments in self._pieces
        ]
        self._pieces.clear()
        return Parsed(self._text.drain(), self._reasoning.drain(), calls)

    def finish(self, *, cut_off: bool = False) -> Parsed:
        """Releases what was held back in case it began a marker, unless the output was `cut_off` inside one."""
        if cut_off:
            self._scanner.drop_unfinished(self._layout.markers)
        self._scanner.closed = True
        return self.feed("")

    def _begin_call(self, name: str) -> Sink:
        self._scanner.recording = None
        if self._call_count and not self._layout.parallel:
            return discard
        call = ToolCall(index=self._call_count, id=f"call_{secrets.token_hex(12)}", name=name)
        self._pieces.append((call, []))
        self._call_count += 1
        return self._add_arguments

    def _add_arguments(self, text: str) -> None:
        if text:
            if not self._pieces:
                self._pieces.append((ToolCall(index=self._call_count - 1), []))
            self._pieces[-1][1].append(text)

    def _read_turn(self) -> Reading[None]:
        layout, scanner = self._layout, self._scanner
        if layout.reasoning and layout.start != "answer":
            yield from self._read_reasoning(layout.reasoning)
        if layout.tools:
            yield from self._read_text_and_calls()
        if not self.called_tools:
            self._text.release()
        yield from scanner.until((), self._text.ready.append)

    def _read_reasoning(self, form: ReasoningFormat) -> Reading[None]:
        layout, scanner = self._layout, self._scanner
        if layout.start == "turn":
            if not layout.verbatim:
                yield from scanner.spaces(self._text.write)
            if not (yield from scanner.accept(form.opener)):
                return
            self._text.spaces.clear()
        self.thinking = True
        if not layout.continued:
            yield from scanner.spaces()
        yield from scanner.through((form.closer,), self._reasoning.write)
        self.thinking = False
        if not layout.verbatim:
            yield from scanner.spaces()
        elif form.gap:
            yield from scanner.accept(form.gap)

    def _read_text_and_calls(self) -> Reading[None]:
        layout, scanner = self._layout, self._scanner
        yield from scanner.spaces(self._text.write)
        if layout.calls.bare and (layout.must_call or layout.verbatim or not layout.continued):
            yield from self._attempt(self._calls.envelope(bare=True))
        if layout.verbatim and not self.called_tools and not (yield from scanner.sees(*layout.calls.openers)):
            return
        while (yield from scanner.until(layout.calls.openers, self._text.write)):
            yield from self._attempt(self._read_opened_calls())

    def _read_opened_calls(self) -> Reading[bool]:
        yield from self._scanner.accept(*self._layout.calls.openers)
        return (yield from self._calls.after_opener())

    def _attempt(self, reading: Reading[bool]) -> Reading[None]:
        """Runs a reading of calls. If it finds none, what it took was text after all."""
        scanner, form = self._scanner, self._layout.calls
        taken = scanner.recording = []
        while (yield from reading):
            if not self._text.begun:
                self._text.spaces.clear()
            yield from scanner.spaces()
            while (yield from scanner.accept(*form.closers, ";")):
                yield from scanner.spaces()
            if not form.bare:
                return
            taken = scanner.recording = []
            reading = self._calls.envelope(bare=True)
        scanner.recording = None
        self._text.write("".join(taken))

    def _read_channels(self) -> Reading[None]:
        """Reads gpt-oss's messages, each with a header that says whom it is for."""
        scanner = self._scanner
        if self._layout.start != "turn" and not (yield from scanner.accept(ANALYSIS.closer)):
            yield from self._read_message("analysis" if self._layout.start == "reasoning" else "final")
        self.thinking = False
        while (yield from scanner.peek()):
            header = "final"
            if (yield from scanner.sees(CHANNEL, START, " to=")):
                header = yield from scanner.word((MESSAGE,))
                if not (yield from scanner.accept(MESSAGE)):
                    return
            yield from self._read_message(header)

    def _read_message(self, header: str) -> Reading[None]:
        recipient = _RECIPIENT.search(header)
        if recipient and self._layout.tools:
            yield from self._calls.arguments(self._begin_call(recipient[1]))
            yield from self._scanner.through(MESSAGE_ENDS, discard)
        elif "analysis" in header or "to=" in header:
            self.thinking = True
            yield from self._scanner.through(MESSAGE_ENDS, self._reasoning.ready.append)
            self.thinking = False
        else:
            yield from self._scanner.through(
                () if self._layout.verbatim else MESSAGE_ENDS, self._text.ready.append
            )
