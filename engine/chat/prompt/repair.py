"""Makes an object of whatever a model once wrote as a call's arguments, so that a template can show it."""

import json
import re

from callboard.protocols.checking import whole_characters
from callboard.protocols.requests import JsonObject

from ..answer.arguments import as_json
from ..control import map_text

_MAX_DEPTH = 64
# Strings, the last of which may be open, and punctuation outside them.
_STRUCTURE = re.compile(r'"(?:[^"\\]++|\\.)*+(?P<shut>")?|[][{},]', re.DOTALL)
_HALF_ESCAPE = re.compile(r"(?<!\\)((?:\\\\)*+)\\(u[0-9a-fA-F]{0,3})?\Z")


def arguments_of(given: object) -> JsonObject:
    """A call that was cut off is closed where it stops, so the prompt agrees with the cache up to there."""
    value = given
    # Some clients encode twice.
    for _ in range(2):
        value = _decoded(value) if isinstance(value, str) else value
    if value is None:
        return {}
    repaired: JsonObject = map_text(
        value if isinstance(value, dict) else {"arguments": value}, whole_characters
    )
    return repaired


def _decoded(text: str) -> object:
    if not text.strip():
        return None
    closers: list[str] = []
    endings, quote = [], ""
    for piece in _STRUCTURE.finditer(text):
        mark = piece[0][0]
        if mark == '"':
            quote = "" if piece["shut"] else '"'
        elif mark in "}]":
            del closers[-1:]
        else:
            closers += {"{": "}", "[": "]"}.get(mark, "")
            # The last place at which a member that is only begun can be cut away.
            endings = [(piece.start() if mark == "," else piece.end(), "".join(reversed(closers)))]
        if len(closers) > _MAX_DEPTH:
            return text
    candidates = [text]
    if closers:
        candidates.append(_HALF_ESCAPE.sub(r"\1", text) + quote + "".join(reversed(closers)))
        candidates += [text[:end] + ending for end, ending in endings if _is_member(text[end:])]
    for candidate in candidates:
        try:
            return json.loads(candidate, strict=False)
        except ValueError:
            pass
    try:
        return json.loads(as_json(text))
    except (ValueError, RecursionError):
        return text


def _is_member(tail: str) -> bool:
    """Whether `tail` is no more than the start of a key, or a key and the start of a literal."""
    return bool(re.fullmatch(r',?\s*+(?:"[^"]*+"?\s*+:?\s*+)?[\w.+-]{0,24}', tail))
