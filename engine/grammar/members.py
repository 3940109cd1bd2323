"""Writes the Lark rules for an object's members: required keys in order, and optional ones in any order, once each.

An optional key may stand anywhere. A model that was made to write a required key first would give it the value that it
had in mind for the optional one.

The rule `next` has a 64-bit parameter, with a bit for each optional key and a count of the required keys so far. An
object with more keys than bits gets several variants of its rules. Each variant keeps one group of the keys from
repeating, and the output has to fit them all.
"""

from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

_BITS = 64


class Punctuation(NamedTuple):
    """The Lark for each mark of an object."""

    opening: str
    comma: str
    closing: str


@dataclass(frozen=True)
class Member:
    key: str
    rule: str
    """The Lark for the key, the colon and the value."""
    required: bool


def unordered_rules(members: list[Member], unlisted: str, marks: Punctuation) -> list[str]:
    """The variants of a grammar. `unlisted` is the Lark for a member with any other key, or empty."""
    optional = [member.key for member in members if not member.required]
    room = _BITS - _width(len(members) - len(optional))
    groups = [optional] if len(optional) <= room else _groups(optional, room - _width(len(optional)))
    return [_Variant(members, unlisted, marks, group).lark() for group in groups]


def _width(count: int) -> int:
    return max(count.bit_length(), 1)


def _groups(keys: list[str], size: int) -> list[list[str]]:
    """Keys that begin alike stay together, so that one variant can tell when that beginning leads to no new key."""
    groups: list[list[str]] = []
    pending = [(sorted(keys), 0)]
    while pending:
        alike, length = pending.pop()
        if len(alike) > size:
            branches = groupby(alike, lambda key: key[length : length + 1])  # noqa: B023
            pending += [(list(branch), length + 1) for _, branch in branches]
        elif roomy := next((group for group in groups if len(group) + len(alike) <= size), None):
            roomy += alike
        else:
            groups.append(alike)
    return groups


class _Variant:
    """One variant of an object's rules. `group` are the keys that get a bit."""

    def __init__(self, members: list[Member], unlisted: str, marks: Punctuation, group: list[str]) -> None:
        self._marks = marks
        self._unlisted = unlisted
        self._required = [member for member in members if member.required]
        self._optional = [member for member in members if not member.required]
        self._bits = {key: bit for bit, key in enumerate(group)}
        self._is_whole = len(group) == len(self._optional)
        # The parameter's top bits count required keys. Below them, a partial variant counts optional keys.
        low = _BITS - _width(len(self._required))
        lower = low - _width(len(self._optional))
        self._position, self._written = f"[{low}:{_BITS}]", f"[{lower}:{low}]"
        self._one_required = 1 << low
        self._one_optional = 0 if self._is_whole else 1 << lower

    def lark(self) -> str:
        rules = {"start": self._start(), "next::_": self._next(), "optional::_": self._any_optional()}
        if self._unlisted:
            # Unlisted members repeat on the left, since each step of a right recursion costs more than the last.
            rules["unlisted"] = [f"({self._marks.comma} {self._unlisted})*"]
            rules["last::_"] = self._last()
        return "\n".join(f"{name}: " + "\n | ".join(options) for name, options in rules.items())

    def _start(self) -> list[str]:
        options = []
        for member in self._optional:
            bit = 1 << self._bits[member.key] if member.key in self._bits else 0
            options.append(f"{member.rule} next::{bit | self._one_optional:#x}")
        if self._required:
            options.append(f"{self._required[0].rule} next::{self._one_required:#x}")
        else:
            options += [self._marks.closing, *([f"{self._unlisted} next::0x0"] if self._unlisted else [])]
        return [f"{self._marks.opening} {option}" for option in options]

    def _next(self) -> list[str]:
        count = len(self._required)
        options = [
            f"{self._marks.comma} {member.rule} next::incr({self._position}) %if {self._at(position)}"
            for position, member in enumerate(self._required)
        ]
        if count:
            options.append(self._offer(f"lt({self._position}, {count})"))
        if self._unlisted:
            return [*options, f"unlisted last::_ %if {self._at(count)}"]
        return [*options, *self._last()]

    def _last(self) -> list[str]:
        """The ways on after the last required key."""
        at_end = self._at(len(self._required))
        return [f"{self._marks.closing} %if {at_end}", self._offer(at_end)]

    def _any_optional(self) -> list[str]:
        return [
            f"{self._marks.comma} {member.rule} next::"
            + ("_" if (bit := self._bits.get(member.key)) is None else f"set_bit({bit}) %if bit_clear({bit})")
            for member in self._optional
        ]

    def _at(self, position: int) -> str:
        return f"eq({self._position}, {position})"

    def _offer(self, where: str) -> str:
        """Any optional key, if one is unwritten. A partial variant knows that only from its count."""
        count = len(self._optional)
        if self._is_whole:
            return f"optional::_ %if and({where}, not(is_ones([0:{count}])))"
        return f"optional::incr({self._written}) %if and({where}, lt({self._written}, {count}))"
