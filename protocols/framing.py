"""From bytes to messages, with no I/O: where a frame ends, and what it says."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal

import msgspec
from msgspec import Struct

from .decoding import decode_object
from .errors import CallboardError, InvalidRequestError
from .events import ErrorCode, Failed
from .limits import Limits
from .packing import check_counts
from .requests import Message, RequestId, Tagged

Encoding = Literal["json", "msgpack"]

HEAD_BYTES = 1024
_LENGTH_BYTES = 4
_MAX_ERROR_LENGTH = 400
_JSON_ID = re.compile(rb'\s*\{\s*(?:"type"\s*:\s*"\w*"\s*,\s*)?"id"\s*:\s*("(?:[^"\\]|\\.)*")')
_MSGPACK_ID = re.compile(
    rb"(?:[\x80-\x8f]|\xde..)(?:\xa4type[\xa0-\xbf][a-z]*)?\xa2id([\xa0-\xbf]|\xd9.)", re.DOTALL
)


class Oversized(Struct, frozen=True):
    """Stands for a frame that is past the limit. Only its start is kept."""

    head: bytes


class Dropped(Struct, frozen=True):
    """Stands for a frame that there was no room or no time for."""

    head: bytes
    error: CallboardError


Frame = bytes | Oversized | Dropped


class Splitter:
    """Cuts a byte stream into frames. `max_bytes` may be changed between two frames."""

    def __init__(self, encoding: Encoding, max_bytes: int) -> None:
        self.encoding = encoding
        self.max_bytes = max_bytes
        self._buffer = bytearray()
        self._searched = 0
        self._skip_line = False
        self._skip_bytes = 0

    def feed(self, data: bytes) -> Iterator[Frame]:
        """Yields the frames that `data` completes. Take them all, here or singly, before feeding more."""
        self._buffer += data
        return iter(self.take_frame, None)

    def take_frame(self) -> Frame | None:
        return self._next_line() if self.encoding == "json" else self._next_prefixed()

    @property
    def buffered(self) -> int:
        return len(self._buffer)

    def drop_frame(self) -> bytes:
        """Skips the unfinished frame, which is longer than `HEAD_BYTES`, and returns its start."""
        if self.encoding == "json":
            self._searched, self._skip_line = 0, True
        else:
            size = int.from_bytes(self._take(_LENGTH_BYTES), "big")
            self._skip_bytes = size - len(self._buffer)
        head = self._take(HEAD_BYTES)
        self._buffer.clear()
        return head

    def _next_line(self) -> Frame | None:
        while (end := self._buffer.find(b"\n", self._searched)) >= 0:
            line, skipped = self._take(end), self._skip_line
            del self._buffer[:1]
            self._searched, self._skip_line = 0, False
            if not skipped and len(line) > self.max_bytes:
                return Oversized(line[:HEAD_BYTES])
            if not skipped and line.strip():
                return line
        if self._skip_line:
            self._buffer.clear()
        self._searched = len(self._buffer)
        return Oversized(self.drop_frame()) if len(self._buffer) > self.max_bytes else None

    def _next_prefixed(self) -> Frame | None:
        skipped = min(self._skip_bytes, len(self._buffer))
        del self._buffer[:skipped]
        self._skip_bytes -= skipped
        size = int.from_bytes(self._buffer[:_LENGTH_BYTES], "big")
        wanted = size if size <= self.max_bytes else min(self.max_bytes, HEAD_BYTES)
        if len(self._buffer) < _LENGTH_BYTES + wanted:
            return None
        del self._buffer[:_LENGTH_BYTES]
        self._skip_bytes = size - wanted
        return Oversized(self._take(wanted)) if self._skip_bytes else self._take(wanted)

    def _take(self, count: int) -> bytes:
        with memoryview(self._buffer) as view:
            taken = bytes(view[:count])
        del self._buffer[:count]
        return taken


def encode(message: Tagged, encoding: Encoding) -> bytes:
    return msgspec.json.encode(message) if encoding == "json" else msgspec.msgpack.encode(message)


def framed(payload: bytes, encoding: Encoding) -> bytes:
    return payload + b"\n" if encoding == "json" else len(payload).to_bytes(_LENGTH_BYTES, "big") + payload


def decode_message(frame: Frame, encoding: Encoding, limits: Limits) -> Message | Failed:
    """Never raises: a bad frame becomes its refusal, with its id if that can be read."""
    if isinstance(frame, Oversized):
        reason = f"the message is larger than the limit of {limits.max_body_bytes} bytes"
        return _refusal(_leading_id(frame.head, encoding), reason, "too_large")
    if isinstance(frame, Dropped):
        return _refusal(_leading_id(frame.head, encoding), str(frame.error), frame.error.code)
    too_deep = f"the message is nested more than {limits.max_json_depth} levels deep"
    try:
        fields = _decode(frame, encoding, limits)
    except InvalidRequestError as error:
        return _refusal(_leading_id(frame, encoding), str(error), error.code)
    except RecursionError:
        return _refusal(_leading_id(frame, encoding), too_deep)
    except (ValueError, TypeError, OverflowError, msgspec.MsgspecError) as error:
        return _refusal(_leading_id(frame, encoding), f"the message cannot be read: {error}")
    if not isinstance(fields, dict):
        return _refusal(None, "a message must be an object with a `type`")
    if _deeper_than(fields, limits.max_json_depth):
        return _refusal(fields.get("id"), too_deep)
    try:
        message: Message = msgspec.convert(_without_nulls(fields), Message, str_keys=True)
    except (ValueError, OverflowError, msgspec.MsgspecError) as error:
        return _refusal(fields.get("id"), str(error))
    return message


def _decode(frame: bytes, encoding: Encoding, limits: Limits) -> Any:
    """A frame of millions of empty lists would hold the loop for seconds, so its parts are counted first."""
    if encoding == "json":
        return decode_object(frame, limits.max_json_depth)
    check_counts(frame)
    return msgspec.msgpack.decode(frame)


def _without_nulls(fields: dict[Any, Any]) -> dict[Any, Any]:
    present = {name: value for name, value in fields.items() if value is not None}
    if isinstance(chat := present.get("input"), dict):
        present["input"] = {name: value for name, value in chat.items() if value is not None}
    return present


def _deeper_than(fields: dict[Any, Any], most: int) -> bool:
    level: list[Any] = [fields]
    for _ in range(most):
        members = (each.values() if type(each) is dict else each for each in level)
        level = [value for values in members for value in values if type(value) in (dict, list)]
        if not level:
            return False
    return True


def _leading_id(frame: bytes, encoding: Encoding) -> object:
    """The id of a frame that cannot be decoded, if it is the first field or follows `type`."""
    head = frame[:HEAD_BYTES]
    with suppress(ValueError, msgspec.MsgspecError):
        if encoding == "json" and (found := _JSON_ID.match(head)):
            return msgspec.json.decode(found[1])
        if encoding == "msgpack" and (found := _MSGPACK_ID.match(head)):
            length = found[1][1] if len(found[1]) == 2 else found[1][0] & 0x1F
            return msgspec.msgpack.decode(head[found.start(1) : found.end(1) + length])
    return None


def _refusal(request_id: object, reason: str, code: ErrorCode = "invalid_request") -> Failed:
    # The decoder quotes what it rejects, at any length, and ends with where that was.
    if len(reason) > _MAX_ERROR_LENGTH:
        reason = f"{reason[: _MAX_ERROR_LENGTH // 2]} ... {reason[-_MAX_ERROR_LENGTH // 2 :]}"
    try:
        return Failed(id=msgspec.convert(request_id, RequestId), code=code, message=reason)
    except msgspec.ValidationError:
        return Failed(id=None, code=code, message=reason)
