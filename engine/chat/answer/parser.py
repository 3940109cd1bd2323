"""Sorts a model's output into text, reasoning and tool calls while it streams.

This is a recursive-descent parser whose rules are generators. A rule yields when the `Scanner` has too little text
to decide, and `feed` resumes it, so the suspended generators are the parser's whole state. A turn is optional
reasoning, then text and calls. gpt-oss writes a list of messages on channels instead.

What looks like a call is parsed speculatively while the scanner records the text. Once a tool's name has been
read, the call is committed and its arguments stream. If no name comes, the recorded text is ordinary text.
"""

import re
import secrets

from msgspec import Struct, field

from callboard.protocols.events import ToolCall

from ..formats import ANALYSIS, CHANNEL, MESSAGE, MESSAGE_ENDS, START, OutputLayout, ReasoningFormat
from .calls import FENCE, TOOL_NAME, CallReader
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

    def __init__(self, layout: OutputLayout) -> None:
        self._layout = layout
        self._scanner = Scanner()
        self._calls = CallReader(self._scanner, layout, self._begin_call)
        self._text = _Prose()
        self._reasoning = _Prose()
        self._pieces: list[tuple[ToolCall, list[str]]] = []
        self._call_count = 0
        self._lacks_arguments = False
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
        self._scanner.closed, self._scanner.cut_off = True, cut_off
        self._drop_unfinished_marker()
        next(self._reading, None)
        self._end_call()
        return self.feed("")

    def _drop_unfinished_marker(self) -> None:
        layout, scanner = self._layout, self._scanner
        if not scanner.cut_off:
            return
        if layout.must_call or self.called_tools or scanner.recording:
            scanner.drop_unfinished((*layout.markers, FENCE), shortest=1)
        else:
            # In prose, one character is too little to tell.
            scanner.drop_unfinished(layout.markers, shortest=2)

    def _end_call(self) -> None:
        if self._lacks_arguments:
            # Clients read no arguments at all as `{}`, which the model did not say.
            self._add_arguments("{")

    def _begin_call(self, name: str) -> Sink:
        self._scanner.recording = None
        self._end_call()
        if name in self._layout.barred or (self._call_count and not self._layout.parallel):
            return discard
        call = ToolCall(index=self._call_count, id=f"call_{secrets.token_hex(12)}", name=name)
        self._pieces.append((call, []))
        self._call_count += 1
        self._lacks_arguments = True
        return self._add_arguments

    def _add_arguments(self, text: str) -> None:
        if text:
            self._lacks_arguments = False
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
            # A model that may choose not to think can say so with the closer alone.
            mark = yield from scanner.accept(form.opener, *([] if layout.verbatim else [form.closer]))
            if not mark:
                return
            self._text.spaces.clear()
            if mark == form.closer:
                yield from scanner.spaces()
                return
        self.thinking = True
        if not layout.continued:
            yield from scanner.spaces()
        yield from self._read_thought(form)
        self.thinking = False
        if not layout.verbatim:
            yield from scanner.spaces()
        elif form.gap:
            yield from scanner.accept(form.gap)

    def _read_thought(self, form: ReasoningFormat) -> Reading[None]:
        """Some models go straight from a thought to a call. If no closer ever comes, that was its end."""
        layout, scanner = self._layout, self._scanner
        calls = (
            tuple(f"\n{each}" for each in layout.calls.openers)
            if layout.tools and not layout.verbatim
            else ()
        )
        if (yield from scanner.until((form.closer, *calls), self._reasoning.write)) in calls:
            held: list[str] = []
            if (yield from scanner.until((form.closer,), held.append)) or scanner.cut_off:
                self._reasoning.write("".join(held))
            else:
                scanner.give_back("".join(held))
        yield from scanner.accept(form.closer)

    def _read_text_and_calls(self) -> Reading[None]:
        layout, scanner = self._layout, self._scanner
        starts = (*layout.calls.openers, *layout.calls.fallback_openers)
        yield from scanner.spaces(self._text.write)
        if layout.calls.bare and (layout.must_call or layout.verbatim or not layout.continued):
            yield from self._attempt(self._calls.bare(), meant=layout.must_call)
        if layout.verbatim and not self.called_tools and not (yield from scanner.sees(*layout.calls.openers)):
            return
        while (yield from scanner.until(starts, self._text.write)):
            yield from self._attempt(self._calls.opened(), meant=True)

    def _attempt(self, reading: Reading[None], *, meant: bool) -> Reading[None]:
        """Reads a run of calls. Input that holds no call is text, unless it was `meant` as one and ended early."""
        scanner = self._scanner
        taken = scanner.recording = []
        while (yield from self._calls.attempt(reading)):
            if not self._text.begun:
                self._text.spaces.clear()
            closed = yield from self._calls.closers()
            # Looking ahead may have kept the end of the text out of sight until now.
            self._drop_unfinished_marker()
            taken = scanner.recording = []
            reading, meant = self._calls.following(closed=closed), True
        scanner.recording = None
        text = "".join(taken)
        starts_line = not self._text.begun or "\n" in "".join(self._text.spaces)
        lone_opener = starts_line and text.strip() in self._layout.calls.openers
        if text and meant and not (yield from scanner.peek()) and (scanner.cut_off or lone_opener):
            self._text.spaces.clear()
        else:
            self._text.write(text)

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
            yield from self._calls.attempt(self._calls.addressed(recipient[1]))
            yield from self._scanner.through(MESSAGE_ENDS, discard)
        elif "analysis" in header or "to=" in header:
            self.thinking = True
            yield from self._scanner.through(MESSAGE_ENDS, self._reasoning.ready.append)
            self.thinking = False
        else:
            yield from self._scanner.through(
                () if self._layout.verbatim else MESSAGE_ENDS, self._text.ready.append
            )
