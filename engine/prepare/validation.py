"""The limits that a checked request has to be within before any costly work is done for it."""

from collections.abc import Iterator

import msgspec

from callboard.protocols.checking import check_priority, is_one_prompt
from callboard.protocols.errors import InvalidRequestError
from callboard.protocols.limits import Limits
from callboard.protocols.requests import (
    Chat,
    Complete,
    Embed,
    Generation,
    Request,
    Rerank,
    Scheduled,
    Tokenize,
)


def count_parts(request: Request, limits: Limits) -> tuple[int, int]:
    """The prompts, and the choices for each. Quick enough for the event loop."""
    prompts = 1
    if isinstance(request, Scheduled):
        # Before admission, or the request could claim the room that is kept for more urgent work.
        check_priority(request.priority, limits)
    if isinstance(request, Complete) and not is_one_prompt(request.prompt):
        prompts = len(request.prompt)
    elif isinstance(request, Embed | Rerank):
        prompts = len(request.inputs if isinstance(request, Embed) else request.documents)
    n = request.n if isinstance(request, Generation) else 1
    if n > limits.max_choices:
        raise InvalidRequestError(f"must be a whole number from 1 to {limits.max_choices}, not {n}", path="n")
    if isinstance(request, Chat) and request.pin and (n > 1 or request.truncate or not request.cache_prompt):
        raise InvalidRequestError("cannot go with `n`, `truncate` or `cache_prompt=False`", path="pin")
    if not prompts:
        raise InvalidRequestError("the request has no inputs")
    if prompts > (most := min(limits.max_prompts, limits.max_queue)):
        raise InvalidRequestError(f"the request has {prompts} inputs, and the limit is {most}")
    # Ending a request costs the event loop some work for every choice.
    if prompts * n > (most := max(limits.max_prompts, limits.max_choices)):
        raise InvalidRequestError(
            f"the prompts times `n` make {prompts * n} choices, and the limit is {most}"
        )
    return prompts, n


def check_limits(request: Request, limits: Limits) -> None:
    if isinstance(request, Tokenize):
        check_text_size(sum(len(text.encode()) for text in _texts(request.input)), limits)
    if isinstance(request, Generation):
        _check_sizes(request, limits)


def check_text_size(size: int, limits: Limits) -> None:
    if size > limits.max_tokenize_bytes:
        raise InvalidRequestError(
            f"the text has {size} bytes, and `max_tokenize_bytes` is {limits.max_tokenize_bytes}", "too_large"
        )


def _texts(value: object) -> Iterator[str]:
    """All the strings in the value, except images."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Chat):
        yield from _texts([value.messages, value.tools])
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, dict) and value.get("type") != "image_url":
        yield from _texts(list(value.values()))


def _check_sizes(request: Generation, limits: Limits) -> None:
    if (count := len(request.stop)) > (most := limits.max_stop_strings):
        raise InvalidRequestError(f"has {count} strings, and the limit is {most}", path="stop")
    if any(len(stop) > limits.max_stop_length for stop in request.stop):
        raise InvalidRequestError(
            f"has a string that is longer than the limit of {limits.max_stop_length} characters", path="stop"
        )
    for name in ("json_schema", "grammar", "regex", "choice", "tools"):
        if (size := len(msgspec.json.encode(getattr(request, name, None)))) > limits.max_schema_bytes:
            raise InvalidRequestError(
                f"is too large: {size} bytes, and the limit is {limits.max_schema_bytes}", path=name
            )
