"""From the bytes of a body, as people send them, to a JSON object."""

import json
from itertools import accumulate
from typing import Any

from .checking import MAX_CONTAINERS, MAX_VALUES, too_deep, too_many
from .errors import InvalidRequestError
from .limits import Limits
from .requests import JsonObject

_MOST = ((b"[{", MAX_CONTAINERS, "arrays and objects"), (b":", 300_000, "keys"), (b",", MAX_VALUES, "values"))
_SLICE_BYTES = 256 * 1024
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}:,'))
_STEPS = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))


def decode_object(data: bytes, limits: Limits) -> JsonObject:
    """`json.loads` reads UTF-8, UTF-16 and UTF-32, with or without the byte-order mark that Windows tools write."""
    try:
        value = json.loads(data, cls=_BoundedDecoder, limits=limits)
    except InvalidRequestError:
        raise
    except UnicodeError:
        raise InvalidRequestError("the body is not valid UTF-8: save or send it in that encoding") from None
    except json.JSONDecodeError as error:
        near = error.doc[max(0, error.pos - 30) : error.pos + 10]
        raise InvalidRequestError(f"the body is not valid JSON: {error}, near {near!r}") from None
    except ValueError:
        raise InvalidRequestError("the body has a number with too many digits") from None
    except RecursionError:
        raise too_deep(limits) from None
    if not isinstance(value, dict):
        raise InvalidRequestError("the body must be a JSON object")
    return value


class _BoundedDecoder(json.JSONDecoder):
    """Checks the limits on the punctuation alone, so that nothing is built for a body that is refused."""

    def __init__(self, limits: Limits) -> None:
        super().__init__()
        self._limits = limits

    def decode(self, s: str, *_: Any) -> Any:
        if not s or s.isspace():
            raise InvalidRequestError("the body is empty, and must be a JSON object")
        marks = _punctuation(s)
        brackets = marks.translate(None, b":,")[: 2 * MAX_CONTAINERS]
        if max(accumulate(map(_STEPS.__getitem__, brackets), initial=0)) > self._limits.max_json_depth:
            raise too_deep(self._limits)
        for signs, most, things in _MOST:
            if sum(map(marks.count, signs)) > most:
                raise too_many(most, things)
        return super().decode(s)


def _punctuation(text: str) -> bytes:
    """What stands outside strings. It is found a slice at a time, so that the loop's thread can run in between."""
    data = text.encode("ascii", "replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    found, in_string = [], 0
    for start in range(0, len(data), _SLICE_BYTES):
        runs = data[start : start + _SLICE_BYTES].translate(None, _NOT_STRUCTURE).split(b'"')
        found.append(b"".join(runs[in_string::2]))
        in_string = (in_string + len(runs) - 1) % 2
    return b"".join(found)
