"""Reads a schema's `pattern`, which is written for JavaScript or Python, for engines that are neither."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

_ESCAPE = r"\\(?:[pPxu]\{[^}]*\}|k<\w+>|.)"
_PART = re.compile(
    rf"{_ESCAPE}|\[\^\]|\[\^?\]?(?:\[:\w+:\]|\\.|[^\]\\])*\]|\(\?P=\w+\)"
    r"|\((?:\?(?:<?[=!]|P?<\w+>|[a-zA-Z-]*:|>|[a-zA-Z-]+(?=\))))?|\{\d*,?\d*\}|.",
    re.DOTALL,
)
_CLASS_PART = re.compile(rf"{_ESCAPE}|\[:\w+:\]|.", re.DOTALL)
_COUNT = re.compile(r"\{(?:(\d+),?\d*|,\d+)\}")
_BACK_REFERENCE = re.compile(r"\\[1-9]|\\k<|\(\?P=")
_LOOK_AROUND = ("(?=", "(?!", "(?<=", "(?<!")
_ANCHORS = frozenset(("^", "$", r"\A", r"\z"))
_RESPELT = {r"\<": "<", r"\>": ">", r"\0": r"\x00", r"\Z": "$", "[^]": r"[\s\S]", "{": r"\{", "}": r"\}"}
_RESPELT_IN_CLASS = {
    r"\<": "<",
    r"\>": ">",
    r"\0": r"\x00",
    r"\b": r"\x08",
    "[": r"\[",
    "&": r"\&",
    "~": r"\~",
}
_MAX_DEPTH = 64


@dataclass
class _Group:
    opener: str
    parts: "list[str | _Group]" = field(default_factory=list)


class Pattern:
    """Raises `ValueError` if its brackets do not match."""

    def __init__(self, source: str) -> None:
        groups = [_Group("")]
        for part in _PART.findall(source):
            if part.startswith("(") and not part.endswith(")"):
                groups.append(_Group(part))
                groups[-2].parts.append(groups[-1])
            elif part == ")":
                groups.pop()
            else:
                groups[-1].parts.append(_respelt(part))
            if not 0 < len(groups) <= _MAX_DEPTH:
                break
        if len(groups) != 1:
            raise ValueError("its brackets do not match, or nest too deeply")
        self._parts = groups[0].parts

    def exact(self) -> str:
        """For the `regex` package."""
        return "".join(_exact(self._parts))

    def size(self) -> int:
        """The pattern's length once its repeats are written out, as the `regex` package does to compile it."""
        return _size(self._parts)

    def regular(self) -> list[str]:
        """Patterns without look-around, which together allow all that this one does and may allow more."""
        found = ["".join(_regular(self._parts))]
        if self._parts[:1] == ["^"] and "|" not in self._parts:
            # A look-ahead at the very start is one more pattern for the same text.
            for part in self._parts[1:]:
                if isinstance(part, str) or part.opener not in _LOOK_AROUND:
                    break
                if part.opener == "(?=":
                    found.append(f"^(?:{''.join(_regular(part.parts))})")
        return found

    def whole(self) -> str:
        """A pattern for the whole of each text in which this one is found. Raises `ValueError` for an inner anchor."""
        return _whole(self._parts)


def _respelt(part: str) -> str:
    if part in _RESPELT:
        return _RESPELT[part]
    if part.startswith("["):
        return "[" + "".join(_RESPELT_IN_CLASS.get(each, each) for each in _CLASS_PART.findall(part[1:]))
    if part.startswith("{"):
        return part.replace("{,", "{0,") if _COUNT.fullmatch(part) else re.escape(part)
    return part


def _exact(parts: list[str | _Group]) -> Iterator[str]:
    for part in parts:
        if isinstance(part, _Group):
            yield from (part.opener, *_exact(part.parts), ")")
        else:
            # Python's `$` also matches before a last line break.
            yield r"\Z" if part == "$" else part.replace(r"\k<", r"\g<")


def _regular(parts: list[str | _Group]) -> Iterator[str]:
    for part in parts:
        if isinstance(part, _Group):
            if part.opener not in _LOOK_AROUND:
                yield from ("(?:" if part.opener.endswith(">") else part.opener, *_regular(part.parts), ")")
        elif _BACK_REFERENCE.match(part):
            yield "(?:.*)"
        elif part not in (r"\b", r"\B"):
            yield part


def _whole(parts: list[str | _Group]) -> str:
    branches: list[list[str | _Group]] = [[]]
    for part in parts:
        if part == "|":
            branches.append([])
        else:
            branches[-1].append(part)
    patterns = []
    for branch in branches:
        if len(branch) == 1 and isinstance(branch[0], _Group) and branch[0].opener in ("(", "(?:"):
            pattern = _whole(branch[0].parts)
        else:
            starts, ends = branch[:1] in (["^"], [r"\A"]), branch[-1:] in (["$"], [r"\z"])
            middle = list(_regular(branch[starts : len(branch) - ends]))
            pattern = f"{'(?s:.*)' * (not starts)}(?:{''.join(middle)}){'(?s:.*)' * (not ends)}"
            if not _ANCHORS.isdisjoint(middle):
                raise ValueError("it has an anchor in its middle")
        patterns.append(pattern)
    return "|".join(patterns)


def _size(parts: list[str | _Group]) -> int:
    sizes = [1]
    for part in parts:
        if isinstance(part, _Group):
            sizes.append(_size(part.parts))
        elif count := _COUNT.fullmatch(part):
            sizes[-1] *= int(count[1] or 0) + 1
        elif part == "+":
            sizes[-1] *= 2
        elif part not in "*?":
            sizes.append(1)
    return sum(sizes)
