"""Writes the Lark grammar of an assistant's turn, in the format of the model's template."""

from ..chat.control import ControlTokens
from ..chat.formats import ANALYSIS, FINAL_HEADER, OutputLayout, ReasoningFormat
from .lark import ANY, escaped, literal, quoted


class TurnGrammar:
    """A turn's Lark rules. They refer to `@answer`, and to `@tool_0` and on for the tools' arguments."""

    def __init__(self, layout: OutputLayout, control: ControlTokens) -> None:
        self._layout = layout
        self._control = control
        self._rules: list[str] = []

    def shaped(self, *, answers: bool) -> str:
        """A grammar for calls and nothing else. With `answers`, it allows the constrained answer in their place."""
        return self._lark(self._whole_bodies("@answer" if answers else None))

    def free(self) -> str:
        """Any text, in which whatever begins a call must go on to be a valid one."""
        layout, form = self._layout, self._layout.calls
        if layout.channels:
            return self._lark(self._whole_bodies(f"/{ANY}/"))
        before, between, after = form.delimiters
        opener = next((each for each in form.openers if before.startswith(each)), "")
        # How a call with no opener begins, up to the first character after its name.
        bare = before.removeprefix(opener).lstrip()
        heads = {name: escaped(bare + name + between[:1]) for name in [*layout.tools, *sorted(layout.barred)]}
        banned = [ANY + escaped(marker) for marker in (*form.openers, *form.fallback_openers)]
        banned += [rf"\s*{head}" for head in heads.values() if form.bare]
        self._rules.append(f"TEXT: /{ANY}/ & ~/(?:{'|'.join(banned)}){ANY}/")
        bodies = ["TEXT"]
        if layout.tools and form.openers:
            calls = self._calls(before.removeprefix(opener))
            bodies.append(f"{self._text_through(opener or form.openers[0])} {calls}")
        for index, name in enumerate(layout.tools if form.bare else ()):
            self._rules.append(rf"head_{index}[lazy]: /\s*{heads[name]}/")
            closing = after.removesuffix("".join(form.closers[-1:])).rstrip() if opener else after
            rest = self._literal(closing) + " " + self._further_calls()
            bodies.append(f"head_{index} {self._literal(between[1:])} @tool_{index} {rest}")
        return self._lark(bodies)

    def _lark(self, bodies: list[str]) -> str:
        layout = self._layout
        thought = self._thought(layout.reasoning) if layout.reasoning and layout.start != "answer" else ""
        if layout.tools:
            _, between, after = layout.calls.delimiters
            choices = (
                f"{self._literal(name + between)} @tool_{index}" for index, name in enumerate(layout.tools)
            )
            self._rules.append(f"call: ({' | '.join(choices)}) {self._literal(after)}")
        return "\n".join([f"start: {thought} ({' | '.join(bodies)})", *self._rules])

    def _whole_bodies(self, answer: str | None) -> list[str]:
        layout, bodies = self._layout, []
        if answer is not None:
            header = FINAL_HEADER if layout.channels and layout.start != "answer" else ""
            bodies.append(f"{self._literal(header)} {answer}")
        if layout.tools:
            # On channels a call is a message of its own, so one that is being continued must end first.
            ending = ANALYSIS.closer + ANALYSIS.gap if layout.channels and layout.start == "answer" else ""
            bodies.append(self._calls(ending + layout.calls.delimiters[0]))
        return bodies

    def _literal(self, text: str) -> str:
        return literal(text, self._control)

    def _text_through(self, opener: str) -> str:
        """Free text and then the opener. A lexeme takes all that it can, so it must hold the opener's start."""
        start, *rest = self._control.split(opener)
        if not start:
            return f"TEXT? {self._literal(opener)}"
        self._rules.append(f"lead{'' if rest else '[lazy]'}: LEAD\nLEAD: TEXT {quoted(start)}")
        return f"lead {self._literal(''.join(rest))}"

    def _thought(self, form: ReasoningFormat) -> str:
        closer = escaped(form.closer)
        if form.closer in self._control.ids:
            # The parser reads text, so the closer must not be spelt out in ordinary tokens either.
            self._rules.append(f"THOUGHT: /{ANY}/ & ~/{ANY}{closer}{ANY}/")
            rest = f"THOUGHT {self._literal(form.closer + form.gap)}"
        else:
            self._rules.append(f"thought[lazy]: /{ANY}{closer}/")
            rest = f"thought {self._literal(form.gap)}"
        if self._layout.start == "reasoning":
            return rest
        if len(self._control.split(form.opener)) > 1:
            return f"({self._literal(form.opener)} {rest})?"
        # Lazy, or an answer that may hold any text would swallow the opener.
        self._rules.append(f"opener[lazy]: /{escaped(form.opener)}/")
        return f"(opener {rest})?"

    def _calls(self, before: str) -> str:
        return f"{self._literal(before)} call {self._further_calls()}"

    def _further_calls(self) -> str:
        form, more = self._layout.calls, ""
        if self._layout.parallel and form.separator is not None:
            more = f"({self._literal(form.separator + form.again)} call)*"
        return f"{more} {self._literal(form.ending)}"
