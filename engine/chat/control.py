"""Keeps the template's control tokens apart from look-alikes in the caller's text.

Looking for whole names in the caller's text is not enough, because templates join, trim and cut strings and put
brackets around them. So a mark goes after every character of the caller's that could begin a name, and into
every string that could finish one. A name with a mark in it is not a name. The marks come out after the text
has been split at the real names. They are digits, which survive `tojson`, `upper` and the like.
"""

import re
import secrets
from collections.abc import Callable, Iterable
from itertools import groupby, pairwise
from typing import Any

from callboard.protocols.errors import InvalidRequestError

from ..vocabulary import Vocabulary

# llama.cpp takes quadratic time in the number of control tokens in one text.
_MOST_NAMES_AT_ONCE = 256
_C_SPACES = " \t\n\r\v\f"


def new_mark() -> str:
    return str(10**15 + secrets.randbelow(9 * 10**15))


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of JSON data with every string changed, keys too."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {map_text(key, change): map_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_text(item, change) for item in value]
    return value


def _any_of(names: Iterable[str]) -> str:
    """A pattern for the longest of the names, nested as a trie: some vocabularies have thousands."""
    branches = []
    for first, group in groupby(sorted(names), lambda name: name[:1]):
        branches.append(re.escape(first) + _any_of(name[1:] for name in group) if first else "")
    return (
        branches[0] if len(branches) == 1 else f"(?:{'|'.join(reversed(branches)) if branches else '(?!)'})"
    )


def _token_in_any_text(vocabulary: Vocabulary, name: str) -> int | None:
    try:
        tokens = vocabulary.tokenize(name)
    except InvalidRequestError:
        return None
    return next((token for token in tokens if vocabulary.pieces[token] == name.encode()), None)


class ControlTokens:
    """Marks, finds and tokenises the names of a vocabulary's control tokens.

    `keywords` are strings that the template may compare against, which are never marked at their start.
    `structure` names tags that count as control tokens if they are tokens at all. llama.cpp finds some, such as
    gpt-oss's `<|start|>`, in any text.
    """

    def __init__(
        self, vocabulary: Vocabulary, keywords: Iterable[str] = (), structure: Iterable[str] = ()
    ) -> None:
        self._vocabulary = vocabulary
        self._keywords = frozenset(keywords)
        named = ((vocabulary.pieces[token].decode(errors="ignore"), token) for token in vocabulary.control)
        self.ids = {name: token for name, token in named if name}
        eager = {
            name: token for name in structure if (token := _token_in_any_text(vocabulary, name)) is not None
        }
        self.ids |= eager
        self._inside_eager = re.compile(f"(?={_any_of(eager)}).")
        self._mark = new_mark()
        self._names = re.compile(f"({_any_of(self.ids)})(?!{self._mark})")
        # A letter or a space begins too much ordinary text, so names that start with one are matched whole.
        self._starts = {name if name[0].isalnum() or name[0].isspace() else name[0] for name in self.ids}
        self._insides = {name[cut:-cut] for name in self.ids for cut in (1, 2) if name[cut:-cut]}
        self._tail = re.compile(_any_of({name[cut:] for name in self.ids for cut in (1, 2) if name[cut:]}))
        self._swallowed: dict[str, tuple[bool, bool]] = {}

    def marked(self, value: Any) -> Any:
        """A copy of JSON data in which no string can take part in a name."""
        return map_text(value, self._marked_text)

    def _marked_text(self, text: str) -> str:
        core, marked = text.strip(), text
        for start in self._starts:
            marked = marked.replace(start, start[0] + self._mark + start[1:])
        if core not in self._keywords and (core in self._insides or self._tail.match(core)):
            cut = len(marked) - len(marked.lstrip()) + 1
            return marked[:cut] + self._mark + marked[cut:]
        return marked

    def split(self, text: str) -> list[str]:
        """Plain text at the even places, and the names of control tokens at the odd ones."""
        parts = self._names.split(text)
        parts[::2] = [part.replace(self._mark, "") for part in parts[::2]]
        return parts

    def tokenize(self, parts: list[str]) -> list[int]:
        """Gives what the whole text would, except that a name inside a plain part stays plain."""
        whole = "".join(parts)
        if len(parts) < 2 * _MOST_NAMES_AT_ONCE and self._names.split(whole) == parts:
            return self._vocabulary.tokenize(whole, parse_special=True)
        tokens = []
        for index in range(0, len(parts), 2):
            text, last = parts[index], index + 1 == len(parts)
            if index and self._swallows(parts[index - 1])[1]:
                text = text.lstrip(_C_SPACES)
            if not last and self._swallows(parts[index + 1])[0]:
                text = text.rstrip(_C_SPACES)
            tokens += self._plain(text)
            tokens += [] if last else [self.ids[parts[index + 1]]]
        return tokens

    def _plain(self, text: str) -> list[int]:
        """The tokenizer cannot find a name that it is given in two halves."""
        cuts = [0, *(match.end() for match in self._inside_eager.finditer(text)), len(text)]
        pieces = (text[start:end] for start, end in pairwise(cuts) if start < end)
        return [token for piece in pieces for token in self._vocabulary.tokenize(piece)]

    def _swallows(self, name: str) -> tuple[bool, bool]:
        """Whether the tokenizer drops the spaces before, and after, this control token. Phi-3's does."""
        if name not in self._swallowed:
            before, after = (
                self._vocabulary.tokenize(text, parse_special=True) == [self.ids[name]]
                for text in (f"\n{name}", f"{name}\n")
            )
            self._swallowed[name] = before, after
        return self._swallowed[name]
