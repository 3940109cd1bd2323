"""Compiles constraints for the small vocabulary, and writes under them."""

import numpy as np

from callboard.engine.grammar.constraints import ConstraintCompiler
from callboard.engine.grammar.matching import Constraint
from callboard.protocols.errors import CallboardError
from tests.support.chat_fixtures import VOCABULARY, prompt_for, request

COMPILER = ConstraintCompiler(VOCABULARY)
END = VOCABULARY.roles["eos"]
TEXT_CLOSERS = ("\n</parameter>\n", "</parameter>\n", "</｜DSML｜parameter>\n", "</arg_value>", '<|"|>')


def compiled(source=None, **options):
    new_constraint = COMPILER.compile(request(**options), prompt_for(source, **options))
    return new_constraint and new_constraint()


def another(constraint):
    """A new choice's, which shares its lexer."""
    return Constraint(constraint._position[0], constraint._compile_again, VOCABULARY.end_of_generation)


def allowed(constraint):
    logits = np.arange(len(VOCABULARY.pieces), dtype=np.float32)
    constraint.mask(logits)
    (tokens,) = np.nonzero(logits > -np.inf)
    assert (logits[tokens] == tokens).all()
    return tokens.tolist()


def follows(constraint, text):
    for token in VOCABULARY.spell(text, control=True):
        try:
            constraint.accept(token)
        except CallboardError:
            return False
    return END in allowed(constraint)


def wander(constraint, seed, most=5000):
    """What a model that picks at random writes. It likes closers, so that it comes to an end."""
    random = np.random.default_rng(seed)
    liked = VOCABULARY.spell('</think>[/THINK]<|end|>]}"', control=True)
    has_bare_text, tokens = "TEXT_0" in constraint.grammar.sources[0], []
    while not constraint.finished and len(tokens) < most:
        step = constraint.forced()
        if not step and has_bare_text and random.random() < 0.2:
            spelt = (VOCABULARY.spell(closer, control=True) for closer in TEXT_CLOSERS)
            step = next(filter(constraint.allows, spelt), [])
        if not step:
            logits = random.gumbel(size=len(VOCABULARY.pieces)).astype(np.float32)
            logits[liked] += 3
            constraint.mask(logits)
            step = [int(logits.argmax())]
        if step[0] in VOCABULARY.end_of_generation:
            break
        for token in step:
            constraint.accept(token)
        tokens += step
        if VOCABULARY.detokenize(tokens) == "<|channel>thought":
            tokens += (closer := VOCABULARY.spell("Hm<channel|>"))
            for token in closer:
                constraint.accept(token)
    return VOCABULARY.detokenize(tokens)
