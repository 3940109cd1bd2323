"""Choices that share a compiled constraint do not suffer for each other's texts."""

from itertools import count

import pytest
from llguidance import LLParserLimits

from callboard.engine.grammar import constraints, matching
from callboard.engine.grammar.constraints import ConstraintCompiler
from callboard.protocols.errors import CallboardError
from tests.support.chat_fixtures import VOCABULARY, request
from tests.support.constraints import allowed, follows

# Each text leads the lexer to states of its own.
EXPLOSIVE = "[ab]*a[ab]{30}"


def read(constraint, text):
    for token in VOCABULARY.spell(text):
        assert token in allowed(constraint)
        constraint.accept(token)


def text_of(number, length):
    return "".join("ab"[int(bit)] for bit in f"{number * 0x9E3779B97F4A7C15**80:b}"[:length])


@pytest.fixture
def new_constraint(monkeypatch):
    monkeypatch.setattr(constraints, "_LIMITS", LLParserLimits(verbose_errors=False, max_lexer_states=1000))
    return ConstraintCompiler(VOCABULARY).compile(request(regex=EXPLOSIVE), None)


def test_a_text_that_fills_the_lexer_fails_alone(new_constraint):
    guilty, beside = new_constraint(), new_constraint()
    read(beside, "ba")
    with pytest.raises(CallboardError, match="too complex"):
        read(guilty, text_of(1, 2000))
    assert follows(beside, "b" * 30) and follows(new_constraint(), "a" * 31)


def test_many_texts_do_not_fill_the_lexer_for_the_next(new_constraint):
    for number in range(1, 60):
        read(new_constraint(), text_of(number, 60))


def test_a_slow_choice_moves_to_a_lexer_of_its_own(new_constraint):
    slow, other = new_constraint(), new_constraint()
    read(slow, "ab")
    assert slow.deferral(1) is None
    slow.mask_seconds = 2
    slow.deferral(1)()
    assert slow._position[0] is not other._position[0]
    assert follows(slow, "b" * 29)


def test_a_paused_choice_holds_no_large_lexer_and_resumes_where_it_was(new_constraint):
    constraint = new_constraint()
    read(constraint, "ab")
    constraint._position[0].growth = 2 * matching.PAUSED_CONSTRAINT_BYTES
    constraint.pause()
    assert constraint._position is None
    constraint.deferral(1)()
    assert not follows(constraint, "b" * 28) and follows(constraint, "b")


def test_the_largest_lexer_stops_when_all_together_take_too_much(monkeypatch):
    touched = count()
    monkeypatch.setattr(matching, "touched_bytes", lambda: next(touched) * 2**20)
    compiler = ConstraintCompiler(VOCABULARY)
    long, short = (compiler.compile(request(regex=pattern), None)() for pattern in ("a*", "b*"))
    read(short, "b" * 10)
    with pytest.raises(CallboardError, match="bytes together"):
        read(long, "a" * 300)
    assert follows(short, "b" * 10)
