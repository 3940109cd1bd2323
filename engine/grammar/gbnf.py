"""Translates GBNF to llguidance's Lark, with the same meaning.

llguidance cuts text into lexemes, always the longest, before it parses. GBNF has no such stage, and the library's
own converter changes the language: after `ws ::= [ \\n]*`, a "\\n" can never match. Two cuts are exact. A grammar
without recursion is one lexeme, which is fast. In any other, each character is a lexeme.
"""

from collections.abc import Iterator

from callboard.protocols.errors import InvalidRequestError

from .gbnf_repeats import without_nested_repeats
from .gbnf_syntax import Alternatives, Characters, GbnfParser, Node, Reference, Repeat, Rules
from .nesting import acyclic_depths, greatest_depth

_MAX_LEXEME_DEPTH = 200
_MAX_DEPTH = 500
_MAX_LEXEME_LENGTH = 1000
_MAX_SEQUENCE = 1000


def gbnf_to_lark(text: str) -> str:
    rules = _reachable(GbnfParser(text).rules())
    heights = {name: _height(rule) for name, rule in rules.items()}
    references = {name: _references(rule) for name, rule in rules.items()}
    depths = acyclic_depths(heights, references)
    if greatest_depth(heights, references) > _MAX_DEPTH:
        raise InvalidRequestError(
            f"is too complex: it may nest over {_MAX_DEPTH} levels deep", path="grammar"
        )
    if _longest_sequence(rules) > _MAX_SEQUENCE:
        raise InvalidRequestError(
            f"is too complex: a sequence has over {_MAX_SEQUENCE} items", path="grammar"
        )
    _check_that_rules_end(rules, set(depths))
    lexeme = _fits_one_lexeme(rules, depths)
    if not lexeme:
        rules = _reachable(without_nested_repeats(rules))
    names = {name: f"{'R' if lexeme else 'r'}{number}" for number, name in enumerate(rules)}
    lines = [f"{names[name]}: {_write(rule, names, lexeme)}" for name, rule in rules.items()]
    return "\n".join([f"start: {names['root']}", *lines])


def _nodes(node: Node) -> Iterator[Node]:
    yield node
    if isinstance(node, Repeat):
        yield from _nodes(node.item)
    elif isinstance(node, Alternatives):
        for option in node.options:
            for item in option:
                yield from _nodes(item)


def _references(node: Node) -> set[str]:
    return {each.name for each in _nodes(node) if isinstance(each, Reference)}


def _reachable(rules: Rules) -> Rules:
    reached: Rules = {}
    pending = ["root"]
    while pending:
        name = pending.pop()
        if name not in rules:
            raise InvalidRequestError(
                f"is not valid GBNF: the rule {name[:80]!r} is not defined", path="grammar"
            )
        if name not in reached:
            reached[name] = rules[name]
            pending += sorted(_references(rules[name]))
    return reached


def _can_end(node: Node, ending: set[str]) -> bool:
    match node:
        case Reference(name):
            return name in ending
        case Repeat(item, least, _):
            return least == 0 or _can_end(item, ending)
        case Alternatives(options):
            return any(all(_can_end(item, ending) for item in option) for option in options)
    return True


def _check_that_rules_end(rules: Rules, ending: set[str]) -> None:
    """A rule such as `a ::= "x" a` forces text for ever, and llguidance would try to collect it all."""
    doubtful = [name for name in reversed(rules) if name not in ending]
    while doubtful:
        ending.update(name for name in doubtful if _can_end(rules[name], ending))
        if ending.isdisjoint(doubtful):
            raise InvalidRequestError(
                f"is not valid GBNF: the rule {doubtful[0][:80]!r} can never end", path="grammar"
            )
        doubtful = [name for name in doubtful if name not in ending]


def _height(node: Node) -> int:
    match node:
        case Repeat(item, _, _):
            return 1 + _height(item)
        case Alternatives(options):
            return 1 + max((_height(item) for option in options for item in option), default=0)
    return 0


def _fits_one_lexeme(rules: Rules, depths: dict[str, int]) -> bool:
    """A lexeme costs the library much stack for each level, and quadratic time in its length."""
    if depths.get("root", _MAX_LEXEME_DEPTH) >= _MAX_LEXEME_DEPTH:
        return False
    lengths: dict[str, int] = {}
    for name in sorted(depths, key=depths.__getitem__):
        lengths[name] = _length(rules[name], lengths)
    return lengths["root"] <= _MAX_LEXEME_LENGTH


def _length(node: Node, lengths: dict[str, int]) -> int:
    """The most items in a row, once rules are written out in place."""
    match node:
        case Reference(name):
            return lengths[name]
        case Repeat(item, _, _):
            return _length(item, lengths)
        case Alternatives(options):
            return max(sum(_length(item, lengths) for item in option) for option in options)
    return 1


def _longest_sequence(rules: Rules) -> int:
    groups = (node for rule in rules.values() for node in _nodes(rule) if isinstance(node, Alternatives))
    return max(len(option) for group in groups for option in group.options)


def _code(point: int) -> str:
    return f"\\x{{{point:x}}}"


def _write(node: Node, names: dict[str, str], lexeme: bool) -> str:
    match node:
        case str():
            codes = [_code(ord(character)) for character in node]
            return f"/{('' if lexeme else '/ /').join(codes)}/" if node else '""'
        case Characters(ranges, negated):
            return f"/[{'^' * negated}{''.join(f'{_code(low)}-{_code(high)}' for low, high in ranges)}]/"
        case Reference(name):
            return names[name]
        case Repeat(item, least, most):
            written = _write(item, names, lexeme)
            written = f"({written})" if isinstance(item, str) else written
            return f"{written}{{{least},{'' if most is None else most}}}" if most != 0 else '""'
        case Alternatives(options):
            sequences = (
                " ".join(_write(item, names, lexeme) for item in option) or '""' for option in options
            )
            return f"({' | '.join(sequences)})"
