"""Helps to write a scenario by hand."""

from itertools import count
from random import Random

from .library import POISON
from .requests import cold_run

_first_tokens = count()


def text(length):
    """Tokens that begin unlike those of the last few hundred calls, and do not repeat themselves."""
    first = next(_first_tokens) % POISON
    return [first, *Random(length).choices(range(POISON), k=length - 1)]


def next_turn(call, length):
    """The conversation so far, with the answer that it got, and a new message."""
    return call.request.prompt + cold_run(call.request)[1] + text(length)


def keep_submitting(world, until, new_prompt, **options):
    """A caller that sends its next request the moment that one ends. Returns its growing list of calls."""
    calls = []

    def again():
        if not until():
            calls.append(world.submit(new_prompt(), then=again, **options))

    again()
    return calls


def cached(call):
    return call.settled.usage.cached_tokens if call.settled else 0


def computed(world):
    return sum(call.computed for call in world.calls.values())


def pauses(world):
    return sum(step.pauses for step in world.steps)


def aborts(world):
    return sum(decode.outcome == "aborted" for decode in world.decodes)
