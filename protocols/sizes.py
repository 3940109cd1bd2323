"""About how many bytes of memory a request and its events take."""

from sys import getsizeof

from msgspec import Struct
from msgspec.structs import astuple

from .events import Delta, Event, Finished, Tokenized

# What the actors and a door keep for each, whatever is in it.
REQUEST_BYTES = 4096
TASK_BYTES = 2048
CHOICE_BYTES = 512
# A prompt refers to numbers that all prompts share. Elsewhere each is an object of its own.
PROMPT_TOKEN_BYTES = 9
# Past this, the copies that are made of a request's text, by its template or as a picture's file, count too.
_SHORT_TEXT_BYTES = 256 * 1024
_NUMBER_BYTES = 32
_TOKEN_BYTES = 64
_NUMBERS = {int, float}
# An array, for one, raises when asked whether it is empty.
_WEIGHED = (str, bytes, int, float, list, tuple, dict, Struct)


def logprob_bytes(alternatives: int) -> int:
    """An alternative takes 120 bytes, or 380 the first time that a request sees its token."""
    return 400 + 200 * alternatives


def event_bytes(event: Event) -> int:
    if isinstance(event, Delta):
        logprobs = sum([logprob_bytes(len(entry.top)) for entry in event.logprobs])
        return _TOKEN_BYTES * len(event.tokens) + len(event.text) + logprobs
    if isinstance(event, Finished):
        return _NUMBER_BYTES * len(event.embedding or ())
    if isinstance(event, Tokenized):
        return _TOKEN_BYTES * len(event.tokens) + getsizeof(event.text)
    return 0


def request_bytes(request: Struct) -> int:
    """Runs on the event loop before any check, so it trusts no type, and visits nothing twice."""
    total, text, seen = REQUEST_BYTES, 0, set()
    unvisited: list[object] = [request]
    while unvisited:
        value = unvisited.pop()
        if isinstance(value, str | bytes):
            # Other text keeps its UTF-8 beside it, once that has been asked for.
            text += getsizeof(value) * (1 if value.isascii() else 2)
        elif isinstance(value, int | float):
            total += _NUMBER_BYTES
        elif isinstance(value, list | tuple | dict | Struct) and id(value) not in seen:
            seen.add(id(value))
            # Preparation makes a checked copy.
            total += 2 * getsizeof(value)
            if isinstance(value, Struct):
                unvisited += [field for field in astuple(value) if isinstance(field, _WEIGHED) and field]
            elif isinstance(value, dict):
                unvisited += value.values()
                total += sum(map(getsizeof, value))
            elif _NUMBERS.issuperset(map(type, value)):
                total += _NUMBER_BYTES * len(value)
            else:
                unvisited += value
    return total + text + max(0, text - _SHORT_TEXT_BYTES)
