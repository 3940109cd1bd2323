"""Carries a conversation's images through its template, as marks in the text."""

from collections.abc import Callable
from typing import Any

from callboard.protocols.requests import JsonObject

from ..control import map_text, new_mark

See = Callable[[JsonObject], list[int]]
"""Gives the keys that stand for an `image_url` part: tokens, and negative numbers for the image's rows."""

SHOWN_AS = "<__media__>"


class Images:
    """The images of one request. In a text, each is its number between two marks."""

    def __init__(self, can_see: Callable[[JsonObject], bool]) -> None:
        self.can_see = can_see
        self.parts: list[JsonObject] = []
        self._mark = new_mark()
        self._guard = new_mark()

    def add(self, part: JsonObject) -> str:
        self.parts.append(part)
        return self._placeholder(len(self.parts) - 1)

    def split(self, text: str) -> tuple[list[str], list[int]]:
        """The texts around the images, and the images' numbers."""
        pieces = text.split(self._mark)
        return pieces[::2], [int(number) for number in pieces[1::2]]

    def render_as_parts(self, variables: JsonObject, tag: str, render: Callable[[JsonObject], str]) -> str:
        """Lets a template that knows images lay out the user's, and puts each one where it wrote its tag."""
        numbers: list[int] = []
        guarded = map_text(variables, lambda text: text.replace(tag, tag[0] + self._guard + tag[1:]))
        guarded["messages"] = [self._with_parts(message, numbers) for message in guarded["messages"]]
        first, *rest = render(guarded).split(tag)
        if len(rest) != len(numbers):
            # The template left an image out, so there is no telling which tag is whose.
            return render(variables)
        placed = (self._placeholder(number) + text for number, text in zip(numbers, rest, strict=True))
        return "".join([first, *placed]).replace(self._guard, "")

    def _placeholder(self, number: int) -> str:
        return f"{self._mark}{number}{self._mark}"

    def _with_parts(self, message: JsonObject, numbers: list[int]) -> JsonObject:
        (first, *rest), own = self.split(message["content"])
        if message["role"] != "user" or not own:
            return message
        numbers += own
        parts: list[Any] = [{"type": "text", "text": first}]
        for text in rest:
            parts += [{"type": "image"}, {"type": "text", "text": text}]
        return message | {"content": [part for part in parts if part.get("text") != ""]}
