"""About how many bytes of memory a request and its events take."""

from sys import getsizeof

from .events import Delta, Event, Finished, Tokenized

# What the actors and a door keep for each, whatever is in it.
_REQUEST_BYTES = 4096
TASK_BYTES = 2048
CHOICE_BYTES = 512
# A prompt refers to numbers that all prompts share. Elsewhere each is an object of its own.
PROMPT_TOKEN_BYTES = 9
# Past this, the copies that are made of a request's text, by its template or as an image's file, count too.
_SHORT_TEXT_BYTES = 256 * 1024
NUMBER_BYTES = 32
_TOKEN_BYTES = 64


def logprob_bytes(alternatives: int) -> int:
    """An alternative takes 120 bytes, or 380 the first time that a request sees its token."""
    return 400 + 200 * alternatives


def event_bytes(event: Event) -> int:
    if isinstance(event, Delta):
        logprobs = sum([logprob_bytes(len(entry.top)) for entry in event.logprobs])
        return _TOKEN_BYTES * len(event.tokens) + len(event.text) + logprobs
    if isinstance(event, Finished):
        return NUMBER_BYTES * len(event.embedding or ())
    if isinstance(event, Tokenized):
        return _TOKEN_BYTES * len(event.tokens) + getsizeof(event.text)
    return 0


def request_bytes(text_bytes: int, other_bytes: int) -> int:
    return _REQUEST_BYTES + other_bytes + text_bytes + max(0, text_bytes - _SHORT_TEXT_BYTES)
