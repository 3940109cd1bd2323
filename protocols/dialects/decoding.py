"""From the bytes of a body, as people send them, to a JSON object."""

import json
import re
from itertools import accumulate

import msgspec

from ..errors import InvalidRequestError
from ..requests import JsonObject

# Decoding holds the GIL, and containers are what makes it slow. No context has room for this many.
MAX_CONTAINERS = 200_000

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))
_POSITION = re.compile(r" \(byte (\d+)\)")
_NOT_FINITE = re.compile(rb"-?(NaN|Inf)", re.IGNORECASE)


def decode_object(data: bytes, max_depth: int) -> JsonObject:
    try:
        data = _as_utf8(data)
        if not data or data.isspace():
            raise InvalidRequestError("the body is empty, and must be a JSON object")
        _check_structure(data, max_depth)
        value = msgspec.json.decode(data)
    except UnicodeError:
        raise InvalidRequestError("the body is not valid UTF-8: save or send it in that encoding") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidRequestError(_explain(str(error), data)) from None
    if not isinstance(value, dict):
        raise InvalidRequestError("the body must be a JSON object")
    return value


def _as_utf8(data: bytes) -> bytes:
    """Windows tools write a byte-order mark, and PowerShell writes UTF-16."""
    encoding = json.detect_encoding(data)
    return data if encoding == "utf-8" else data.decode(encoding).encode()


def _check_structure(data: bytes, max_depth: int) -> None:
    """Works on the brackets outside strings, so nothing is built for a body that is refused."""
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    if len(marks) <= max_depth:
        return
    brackets = b"".join(marks.replace(b'""', b"").split(b'"')[::2])
    if max(accumulate(map(_STEPS.__getitem__, brackets[: 2 * MAX_CONTAINERS]), initial=0)) > max_depth:
        raise InvalidRequestError(f"the body is nested more than {max_depth} levels deep")
    if len(brackets) > 2 * MAX_CONTAINERS:
        raise InvalidRequestError(f"the body has more than {MAX_CONTAINERS} arrays and objects", "too_large")


def _explain(problem: str, data: bytes) -> str:
    problem = problem.removeprefix("JSON is malformed: ")
    if found := _POSITION.search(problem):
        at = int(found[1])
        if _NOT_FINITE.match(data, at):
            problem = f"a number is not finite{found[0]}"
        problem += f", near {data[max(0, at - 30) : at + 10].decode(errors='replace')!r}"
    return f"the body is not valid JSON: {problem}"
