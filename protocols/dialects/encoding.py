"""JSON and server-sent events, in pieces.

A response with logprobs can take hundreds of megabytes. Made whole, it would take that several times over, and one
call to the encoder would hold the GIL for seconds.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec

from ..requests import JsonObject

Pieces = Iterable[bytes]

# JSON spells this byte as an escape, so no text can be taken for it.
_GAP = b"\0"


class OneByOne:
    """Stands in a payload for the list of `show(item)`, each of which is made only when it is encoded."""

    def __init__(self, show: Callable[[Any], object], items: Iterable[Any]) -> None:
        self._show = show
        self._items = items

    def pieces(self) -> Iterator[bytes]:
        yield b"["
        for position, item in enumerate(self._items):
            yield from json_pieces(self._show(item), before=b"," if position else b"")
        yield b"]"


def json_pieces(payload: object, before: bytes = b"", after: bytes = b"") -> Iterator[bytes]:
    lists: list[OneByOne] = []

    def leave_a_gap(value: OneByOne) -> msgspec.Raw:
        lists.append(value)
        return msgspec.Raw(_GAP)

    rest = msgspec.json.encode(payload, enc_hook=leave_a_gap)
    for each in lists:
        piece, _, rest = rest.partition(_GAP)
        yield before + piece
        yield from each.pieces()
        before = b""
    yield before + rest + after


def data_event(payload: object) -> Pieces:
    return json_pieces(payload, b"data: ", b"\n\n")


def named_event(payload: JsonObject) -> Pieces:
    return json_pieces(payload, b"event: %b\ndata: " % payload["type"].encode(), b"\n\n")
