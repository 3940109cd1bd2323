"""Writes the Lark rules for an object's members: required keys in order, and optional ones in any order, once each.

Optional keys are offered wherever the schema has one, and wherever one has been skipped. Elsewhere the next required
key is the only way on, so its tokens are forced.

The rule `next` has a 64-bit parameter, with a bit for each optional key and a count of the required keys so far. An
object with more keys than bits gets several variants of its rules. Each variant keeps one group of the keys from
repeating, and the output has to fit them all.
"""

from dataclasses import dataclass
from itertools import groupby

_BITS = 64
COMMA = '", "'


@dataclass(frozen=True)
class Member:
    key: str
    rule: str
    """The Lark for the key, the colon and the value."""
    required: bool


def unordered_rules(members: list[Member], unlisted: str) -> list[str]:
    """The variants of a grammar. `unlisted` is the Lark for a member with any other key, or empty."""
    first = next(index for index, member in enumerate(members) if not member.required)
    optional = [member.key for member in members if not member.required]
    room = _BITS - _width(len(members) - first - len(optional))
    groups = [optional] if len(optional) <= room else _groups(optional, room - _width(len(optional)))
    return [_Variant(members[:first], members[first:], unlisted, group).lark() for group in groups]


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
    """`leading` are the required members before the first optional one. `group` are the keys that get a bit."""

    def __init__(self, leading: list[Member], rest: list[Member], unlisted: str, group: list[str]) -> None:
        self._leading = leading
        self._rest = rest
        self._unlisted = unlisted
        self._required = [member for member in rest if member.required]
        self._optional = [member for member in rest if not member.required]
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
            rules["unlisted"] = [f"({COMMA} {self._unlisted})*"]
            rules["last::_"] = ['"}"', self._offer(len(self._required), len(self._optional))]
        return "\n".join(f"{name}: " + "\n | ".join(options) for name, options in rules.items())

    def _start(self) -> list[str]:
        if self._leading:
            return ['"{" ' + f" {COMMA} ".join(member.rule for member in self._leading) + " next::0x0"]
        options = []
        for member in self._optional:
            bit = 1 << self._bits[member.key] if member.key in self._bits else 0
            options.append(f"{member.rule} next::{bit | self._one_optional:#x}")
        if self._required:
            options.append(f"{self._required[0].rule} next::{self._one_required:#x}")
        else:
            options += ['"}"', *([f"{self._unlisted} next::0x0"] if self._unlisted else [])]
        return [f'"{{" {option}' for option in options]

    def _next(self) -> list[str]:
        options: list[str] = []
        position = passed = 0
        follows_optional = False
        for member in self._rest:
            if member.required:
                options.append(f"{COMMA} {member.rule} next::incr({self._position}) %if {self._at(position)}")
                options.append(self._offer(position, len(self._optional) if follows_optional else passed))
                position += 1
            else:
                passed += 1
            follows_optional = not member.required
        if self._unlisted:
            return [*options, f"unlisted last::_ %if {self._at(position)}"]
        return [*options, f'"}}" %if {self._at(position)}', self._offer(position, passed)]

    def _any_optional(self) -> list[str]:
        return [
            f"{COMMA} {member.rule} next::"
            + ("_" if (bit := self._bits.get(member.key)) is None else f"set_bit({bit}) %if bit_clear({bit})")
            for member in self._optional
        ]

    def _at(self, position: int) -> str:
        return f"eq({self._position}, {position})"

    def _offer(self, position: int, count: int) -> str:
        """Any optional key, if one of the first `count` is unwritten. A partial variant can only ask that of all."""
        if self._is_whole:
            return f"optional::_ %if and({self._at(position)}, not(is_ones([0:{count}])))"
        any_left = f"lt({self._written}, {len(self._optional)})"
        return f"optional::incr({self._written}) %if and({self._at(position)}, {any_left})"
