"""The checks that a request passes before any costly work is done for it."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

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

from ..chat.control import map_text

AnyRequest = TypeVar("AnyRequest", bound=Request)

_BINARY = (bytes, bytearray, memoryview)


def count_parts(request: Request, limits: Limits) -> tuple[int, int]:
    """The prompts, and the choices for each. Quick enough for the event loop, and trusts no type."""
    items: object = None
    if isinstance(request, Complete) and not is_one_prompt(request.prompt):
        items = request.prompt
    elif isinstance(request, Embed | Rerank):
        items = request.inputs if isinstance(request, Embed) else request.documents
    prompts = len(items) if isinstance(items, Collection) and not isinstance(items, str) else 1
    n = request.n if isinstance(request, Generation) else 1
    if not isinstance(n, int) or not 1 <= n <= limits.max_choices:
        raise InvalidRequestError(f"`n` must be a whole number from 1 to {limits.max_choices}, not {n!r:.40}")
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


def with_own_inputs(request: Request) -> Request:
    """Task ids are set aside by the count at admission, and the caller may go on changing its list."""
    for name in ("prompt", "inputs", "documents"):
        if isinstance(items := getattr(request, name, None), list):
            return replace(request, **{name: list(items)})
    return request


def is_one_prompt(prompt: object) -> bool:
    """A list with a token id in it is one prompt, as in llama-server, which mixes ids and text."""
    if isinstance(prompt, str) or not isinstance(prompt, Collection):
        return True
    return not len(prompt) or int in map(type, prompt) or isinstance(next(iter(prompt)), Integral)


def validated(request: AnyRequest, limits: Limits) -> AnyRequest:
    """Returns a checked copy. A message that was built in process has had none of the decoder's checks."""
    try:
        _check_free_form(request.input if isinstance(request, Tokenize) else request, limits)
        try:
            encoded = msgspec.json.encode(request, enc_hook=_as_builtin)
        except UnicodeEncodeError:
            request = _repaired(request)
            encoded = msgspec.json.encode(request, enc_hook=_as_builtin)
        if len(encoded) > limits.max_body_bytes:
            size, most = len(encoded), limits.max_body_bytes
            raise InvalidRequestError(f"the request has {size} bytes, and the limit is {most}", "too_large")
        # Left to itself, msgspec would turn bytes into base64 text.
        fields = msgspec.to_builtins(request, builtin_types=_BINARY, enc_hook=_as_builtin)
        request = msgspec.convert(fields, type(request))
    except UnicodeEncodeError:
        raise InvalidRequestError(
            "the request has text that is not valid Unicode (a lone surrogate)"
        ) from None
    except (msgspec.MsgspecError, TypeError, OverflowError, RecursionError) as error:
        raise InvalidRequestError(str(error)) from None
    most_urgent = limits.min_priority
    if isinstance(request, Scheduled) and most_urgent is not None and request.priority < most_urgent:
        raise InvalidRequestError(f"`priority` may not be lower than {most_urgent} on this server")
    if isinstance(request, Tokenize):
        check_text_size(sum(len(text.encode()) for text in _texts(request.input)), limits)
    if isinstance(request, Generation):
        _check_sizes(request, limits)
    return request


def check_text_size(size: int, limits: Limits) -> None:
    if size > limits.max_tokenize_bytes:
        raise InvalidRequestError(
            f"the text has {size} bytes, and `max_tokenize_bytes` is {limits.max_tokenize_bytes}", "too_large"
        )


def _texts(value: object) -> Iterator[str]:
    """All the strings in it, except pictures."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Chat):
        yield from _texts([value.messages, value.tools])
    elif not (isinstance(value, dict) and value.get("type") == "image_url"):
        for child in _children(value):
            yield from _texts(child)


def _repaired(request: AnyRequest) -> AnyRequest:
    """A tool's output may be cut between the halves of a character, and that must not end the conversation."""
    if isinstance(request, Tokenize) and isinstance(request.input, Chat):
        return replace(request, input=_repaired(request.input))
    if isinstance(request, Chat):
        messages = msgspec.to_builtins(request.messages, enc_hook=_as_builtin)
        return replace(request, messages=map_text(messages, _whole_characters))
    return request


def _whole_characters(text: str) -> str:
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _as_builtin(value: object) -> object:
    if hasattr(value, "tolist"):
        # NumPy's arrays, and the numbers and strings that come out of them.
        return value.tolist()
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, Mapping | Sequence):
        return dict(value) if isinstance(value, Mapping) else list(value)
    raise TypeError(f"a request cannot hold a value of type {type(value).__name__}")


def _check_free_form(request: object, limits: Limits) -> None:
    for name in ("messages", "tools", "tool_choice", "chat_template_kwargs", "json_schema"):
        level: list[Any] = [getattr(request, name, None)]
        for _ in range(limits.max_json_depth + 1):
            if any(isinstance(value, float) and not math.isfinite(value) for value in level):
                raise InvalidRequestError(f"`{name}` has a number that is not finite")
            if any(isinstance(value, _BINARY) for value in level):
                raise InvalidRequestError(
                    f"`{name}` holds bytes: decode them, or put a picture in a list of parts"
                )
            # By identity, or a structure that contains itself twice would double at every level.
            level = list({id(child): child for value in level for child in _children(value)}.values())
            if not level:
                break
        else:
            raise InvalidRequestError(f"`{name}` is nested more than {limits.max_json_depth} levels deep")


def _children(value: object) -> Iterable[object]:
    return value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()


def _check_sizes(request: Generation, limits: Limits) -> None:
    if len(request.stop) > limits.max_stop_strings:
        raise InvalidRequestError(
            f"`stop` has {len(request.stop)} strings, and the limit is {limits.max_stop_strings}"
        )
    if any(len(stop) > limits.max_stop_length for stop in request.stop):
        raise InvalidRequestError(
            f"a `stop` string is longer than the limit of {limits.max_stop_length} characters"
        )
    for name in (
        "json_schema",
        "grammar",
        "regex",
        "choice",
        *(["tools"] if isinstance(request, Chat) else []),
    ):
        size = len(msgspec.json.encode(getattr(request, name)))
        if size > limits.max_schema_bytes:
            raise InvalidRequestError(
                f"`{name}` is too large: {size} bytes, and the limit is {limits.max_schema_bytes}"
            )
