"""From the bytes of a body, as people send them, to a JSON object."""

import json
import re
from itertools import accumulate

import msgspec

from .errors import InvalidRequestError
from .requests import JsonObject

# Decoding holds the GIL even on a thread, so these bound how long it can take. No context has room for more.
MAX_CONTAINERS = 200_000
_MOST = ((b"[{", MAX_CONTAINERS, "arrays and objects"), (b":", 300_000, "keys"), (b",", 2_200_000, "values"))

_SLICE_BYTES = 256 * 1024
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}:,'))
_STEPS = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))
_POSITION = re.compile(r" \(byte (\d+)\)")
_NOT_FINITE = re.compile(rb"-?(NaN|Inf)", re.IGNORECASE)
_LONE_SURROGATE = re.compile(
    rb"\\u(?i:d[89ab][0-9a-f]{2}(?!\\ud[c-f])|(?<!\\ud[89ab]..\\u)d[c-f][0-9a-f]{2})"
)


def decode_object(data: bytes, max_depth: int) -> JsonObject:
    try:
        data = _as_utf8(data)
        if not data or data.isspace():
            raise InvalidRequestError("the body is empty, and must be a JSON object")
        _check_structure(data, max_depth)
        value = _decode(data)
    except UnicodeError:
        raise InvalidRequestError("the body is not valid UTF-8: save or send it in that encoding") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidRequestError(_explain(str(error), data)) from None
    if not isinstance(value, dict):
        raise InvalidRequestError("the body must be a JSON object")
    return value


def _decode(data: bytes) -> object:
    """JavaScript cuts strings in the middle of a character, and writes the half that is left as an escape."""
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:
        # An escaped backslash starts no escape, so it is spelt another way.
        mended, halves = _LONE_SURROGATE.subn(rb"\\ufffd", data.replace(b"\\\\", rb"\u005c"))
        if not halves:
            raise
    return msgspec.json.decode(mended)


def _as_utf8(data: bytes) -> bytes:
    """Windows tools write a byte-order mark, and PowerShell writes UTF-16."""
    encoding = json.detect_encoding(data)
    return data if encoding == "utf-8" else data.decode(encoding).encode()


def _check_structure(data: bytes, max_depth: int) -> None:
    """Works on the punctuation alone, so nothing is built for a body that is refused."""
    marks = _punctuation(data)
    brackets = marks.translate(None, b":,")[: 2 * MAX_CONTAINERS]
    if max(accumulate(map(_STEPS.__getitem__, brackets), initial=0)) > max_depth:
        raise InvalidRequestError(f"the body is nested more than {max_depth} levels deep")
    for signs, most, things in _MOST:
        if sum(map(marks.count, signs)) > most:
            raise InvalidRequestError(f"the body has more than {most} {things}", "too_large")


def _punctuation(data: bytes) -> bytes:
    """What stands outside strings. It is found a slice at a time, so that the loop's thread gets its turns."""
    data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    found, in_string = [], 0
    for start in range(0, len(data), _SLICE_BYTES):
        runs = data[start : start + _SLICE_BYTES].translate(None, _NOT_STRUCTURE).split(b'"')
        found.append(b"".join(runs[in_string::2]))
        in_string = (in_string + len(runs) - 1) % 2
    return b"".join(found)


def _explain(problem: str, data: bytes) -> str:
    problem = problem.removeprefix("JSON is malformed: ")
    if found := _POSITION.search(problem):
        at = int(found[1])
        if _NOT_FINITE.match(data, at):
            problem = f"a number is not finite{found[0]}"
        problem += f", near {data[max(0, at - 30) : at + 10].decode(errors='replace')!r}"
    return f"the body is not valid JSON: {problem}"
