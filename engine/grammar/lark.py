"""Fixed text, as llguidance's Lark spells it."""

import json
import re

from llguidance import regex_to_lark

from ..chat.control import ControlTokens

ANY = "(?s:.*)"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def escaped(text: str) -> str:
    """The text as a part of a regular expression."""
    return regex_to_lark(re.escape(text))


def literal(text: str, control: ControlTokens) -> str:
    """The text as a part of a rule, with control tokens where the vocabulary has them."""
    return " ".join(
        f"<[{control.ids[part]}]>" if index % 2 else quoted(part)
        for index, part in enumerate(control.split(text))
        if part
    )
