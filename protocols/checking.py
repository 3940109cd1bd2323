"""Makes a checked request of whatever a caller has sent, so that every door takes and refuses the same.

One walk copies the caller's value into plain JSON values, within the limits on depth and size. Then msgspec converts
the copy to the message's type. Code behind the ingress trusts the result, and shares nothing with the caller.
"""

import math
from collections.abc import Collection, Mapping, Sequence, Set
from numbers import Integral
from sys import getsizeof
from typing import Any, NamedTuple, TypeVar, cast

import msgspec

from .errors import InvalidRequestError
from .limits import Limits
from .requests import Tagged
from .sizes import NUMBER_BYTES, request_bytes

AnyMessage = TypeVar("AnyMessage", bound=Tagged)

# Building a value holds the GIL even on a thread, so these bound how long that can take. No context has room for more.
MAX_CONTAINERS = 200_000
MAX_VALUES = 2_200_000
_BINARY = (bytes, bytearray, memoryview)


def checked(message: AnyMessage, limits: Limits) -> tuple[AnyMessage, int]:
    """A checked copy of the message, and about how many bytes of memory it takes."""
    if not isinstance(message, Tagged):
        raise InvalidRequestError(f"expected a protocol message, not this {type(message).__name__}")
    walk = _Walk(limits)
    copy = converted(walk.copy_whole(message), type(message))
    return copy, request_bytes(walk.text_bytes, walk.other_bytes)


def plain(value: object, limits: Limits) -> Any:
    """A copy that has only JSON's values."""
    return _Walk(limits).copy_whole(value)


def converted(value: object, kind: Any, path: str = "", *, strict: bool = True) -> Any:
    """A plain value as this type. `path` is where the value stands in its request."""
    try:
        return msgspec.convert(value, kind, strict=strict, str_keys=True)
    except (msgspec.ValidationError, ValueError, OverflowError) as error:
        # msgspec gives the place only as a part of its text.
        problem, _, inside = str(error).partition(" - at `")
        path = (path + inside.rpartition("$")[2].rstrip("`")).removeprefix(".")
        subject = "is" if path else "the message is"
        raise InvalidRequestError(f"{subject} invalid: {problem:.200}", path=path) from None


def check_priority(priority: int, limits: Limits) -> None:
    if limits.min_priority is not None and priority < limits.min_priority:
        raise InvalidRequestError(
            f"may not be lower than {limits.min_priority} on this server", path="priority"
        )


def whole_characters(text: str) -> str:
    """JavaScript, or a tool that cuts its output, may leave half of a surrogate pair. That becomes U+FFFD."""
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def is_one_prompt(prompt: object) -> bool:
    """A list with a token id in it is one prompt, as in llama-server, which mixes ids and text."""
    if isinstance(prompt, str) or not isinstance(prompt, Collection):
        return True
    return not len(prompt) or int in map(type, prompt) or isinstance(next(iter(prompt)), Integral)


def too_many(most: int, things: str) -> InvalidRequestError:
    return InvalidRequestError(f"the request has more than {most} {things}", "too_large")


def too_deep(limits: Limits) -> InvalidRequestError:
    return InvalidRequestError(f"the request is nested more than {limits.max_json_depth} levels deep")


class _Place(NamedTuple):
    """Where a container stands. It becomes a path only if something in the container is refused."""

    parent: "_Place | None"
    key: object
    depth: int

    def path_to(self, key: object) -> str:
        if self.parent is None:
            return ""
        step = f"[{key}]" if isinstance(key, int) else f".{key!s:.40}"
        return (self.parent.path_to(self.key) + step).removeprefix(".")

    def refusal(self, key: object, problem: str) -> InvalidRequestError:
        path = self.path_to(key)
        return InvalidRequestError(problem if path else f"the value {problem}", path=path)


class _Walk:
    """Counts as it copies, since a value that holds one part many times can be far larger than its memory."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._containers = self._values = self._encoded_bytes = 0
        self.text_bytes = self.other_bytes = 0

    def copy_whole(self, value: object) -> Any:
        try:
            return self._copy(value, _Place(None, None, 0), None)
        except RecursionError:
            raise too_deep(self._limits) from None

    def _copy(self, value: Any, place: _Place, key: object) -> Any:
        kind = type(value)
        if kind is str:
            return self._copy_text(value)
        if kind is float and not math.isfinite(value):
            raise place.refusal(key, "is a number that is not finite")
        if value is None or kind in (bool, int, float):
            return value
        if isinstance(value, _BINARY):
            raise place.refusal(key, "holds bytes: decode them, or put an image in a list of parts")
        if kind is dict or isinstance(value, Mapping):
            return self._copy_object(value, self._enter(value, place, key))
        if kind is list or (isinstance(value, Sequence | Set) and not isinstance(value, str)):
            return self._copy_array(value, self._enter(value, place, key))
        try:
            return self._copy(_as_builtin(value), place, key)
        except TypeError:
            raise place.refusal(key, f"cannot hold a value of type {kind.__name__}") from None

    def _copy_text(self, text: str) -> str:
        size = len(text)
        if not text.isascii():
            try:
                size = len(text.encode())
            except UnicodeEncodeError:
                return self._copy_text(whole_characters(text))
            # Such text keeps its UTF-8 beside it, once that has been asked for.
            self.text_bytes += getsizeof(text)
        self.text_bytes += getsizeof(text)
        self._encoded_bytes += size
        if self._encoded_bytes > self._limits.max_body_bytes:
            raise too_many(self._limits.max_body_bytes, "bytes")
        return text

    def _copy_array(self, items: Collection[Any], place: _Place) -> list[Any]:
        kinds = set(map(type, items))
        if kinds == {int} or (kinds == {float} and all(map(math.isfinite, items))):
            return list(items)
        return [self._copy(item, place, index) for index, item in enumerate(items)]

    def _copy_object(self, fields: Mapping[Any, Any], place: _Place) -> dict[Any, Any]:
        copy = {}
        for given, value in fields.items():
            if isinstance(key := self._copy(given, place, "(a key)"), list | dict):
                raise place.refusal("(a key)", "must be text or a number")
            copy[key] = self._copy(value, place, key)
        return copy

    def _enter(self, container: Collection[Any], place: _Place, key: object) -> _Place:
        self._containers += 1
        self._values += len(container)
        self._encoded_bytes += len(container)
        # The sender's container is kept beside the copy, until the request ends.
        self.other_bytes += 2 * getsizeof(container) + NUMBER_BYTES * len(container)
        if place.depth >= self._limits.max_json_depth:
            raise too_deep(self._limits)
        if self._containers > MAX_CONTAINERS:
            raise too_many(MAX_CONTAINERS, "arrays and objects")
        if self._values > MAX_VALUES:
            raise too_many(MAX_VALUES, "values")
        return _Place(place, key, place.depth + 1)


def _as_builtin(value: Any) -> object:
    """Raises `TypeError` for a value that has no form in JSON."""
    if isinstance(value, Tagged):
        # As on the wire, `None` means a field's default.
        fields = {name: each for name, each in msgspec.structs.asdict(value).items() if each is not None}
        return {"type": value.__struct_config__.tag, **fields}
    # Dataclasses, enums, dates and their like. Left to itself, msgspec would turn bytes into base64 text.
    return cast("object", msgspec.to_builtins(value, builtin_types=_BINARY, enc_hook=_unwrapped))


def _unwrapped(value: Any) -> object:
    """For the types that msgspec does not know."""
    if hasattr(value, "tolist"):
        # NumPy's arrays, and the numbers and strings that come out of them.
        return cast("object", value.tolist())
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, Mapping | Sequence):
        return dict(value) if isinstance(value, Mapping) else list(value)
    raise TypeError
