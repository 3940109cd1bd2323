"""From bytes to messages, with no I/O: where a frame ends, and what it says."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal

import msgspec
from msgspec import Struct

from .checking import converted, plain, too_deep
from .decoding import decode_object
from .errors import CallboardError, InvalidRequestError, failure_from
from .events import Failed
from .limits import Limits
from .packing import check_counts
from .requests import JsonObject, Message, RequestId, Tagged

Encoding = Literal["json", "msgpack"]

HEAD_BYTES = 1024
_LENGTH_BYTES = 4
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
        frame = Dropped(frame.head, InvalidRequestError(reason, "too_large"))
    if isinstance(frame, Dropped):
        return refusal(frame.error, _leading_id(frame.head, encoding))
    fields: JsonObject = {}
    try:
        fields = decode_object(frame, limits) if encoding == "json" else _unpack(frame, limits)
        message: Message = converted(_without_nulls(plain(fields, limits)), Message)
    except InvalidRequestError as error:
        return refusal(error, fields.get("id") or _leading_id(frame, encoding))
    return message


def refusal(error: CallboardError, request_id: object) -> Failed:
    """It names the request only if the id is a valid one."""
    try:
        return failure_from(error, converted(request_id, RequestId))
    except InvalidRequestError:
        return failure_from(error, None)


def _unpack(frame: bytes, limits: Limits) -> JsonObject:
    """A frame of millions of empty lists would hold the loop for seconds, so its parts are counted first."""
    check_counts(frame)
    try:
        fields = msgspec.msgpack.decode(frame)
    except RecursionError:
        raise too_deep(limits) from None
    except (ValueError, TypeError, OverflowError, msgspec.MsgspecError) as error:
        raise InvalidRequestError(f"the message cannot be read: {error!s:.200}") from None
    if not isinstance(fields, dict):
        raise InvalidRequestError("a message must be an object with a `type`")
    return fields


def _without_nulls(fields: dict[Any, Any]) -> dict[Any, Any]:
    present = {name: value for name, value in fields.items() if value is not None}
    if isinstance(chat := present.get("input"), dict):
        present["input"] = {name: value for name, value in chat.items() if value is not None}
    return present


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
