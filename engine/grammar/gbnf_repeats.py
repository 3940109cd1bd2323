"""Takes a repeat out of a repeat, which is the commonest way for a grammar to be ambiguous.

`(word | digit)+` with `word ::= [a-z]+` can divide its text in very many ways, and the parser follows them all, so a
mask's time grows with the square of the text. `([a-z] | digit)+` is the same language.
"""

from .gbnf_syntax import Alternatives, Node, Reference, Repeat, Rules

# No name in a grammar has a space.
_ONCE = " once"


def without_nested_repeats(rules: Rules) -> Rules:
    """Beside each rule, the result has a form of it for use inside an endless repeat."""
    plain = {name: _within(rule, False) for name, rule in rules.items()}
    return plain | {name + _ONCE: _within(rule, True) for name, rule in rules.items()}


def _within(group: Alternatives, repeated: bool) -> Alternatives:
    return Alternatives(
        tuple(
            tuple(_rewritten(item, repeated and len(option) == 1) for item in option)
            for option in group.options
        )
    )


def _rewritten(node: Node, repeated: bool) -> Node:
    """`repeated` says that the node is a whole round of a repeat that has no upper bound."""
    match node:
        case Reference(name) if repeated:
            return Reference(name + _ONCE)
        case Repeat(item, least, most) if repeated and least <= 1 and most != 0:
            return Repeat(_rewritten(item, True), least, 1)
        case Repeat(item, least, most):
            return Repeat(_rewritten(item, most is None), least, most)
        case Alternatives():
            return _within(node, repeated)
    return node
