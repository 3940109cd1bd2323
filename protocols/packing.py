"""Counts the parts of a MessagePack message without building them. msgspec has no limits of its own."""

from .checking import MAX_CONTAINERS, MAX_VALUES, too_many

# By a value's first byte: its whole size if that tells it, or else the width of the length that follows.
_SIZES = {
    **dict.fromkeys([*range(0x80), *range(0xC0, 0xC4), *range(0xE0, 0x100)], 1),
    **{0xA0 + length: 1 + length for length in range(32)},
    **dict(zip(range(0xCA, 0xD9), (5, 9, 2, 3, 5, 9, 2, 3, 5, 9, 3, 4, 6, 10, 18), strict=True)),
}
_STRINGS = {0xC4: 1, 0xC5: 2, 0xC6: 4, 0xD9: 1, 0xDA: 2, 0xDB: 4}
_EXTENSIONS = {0xC7: 1, 0xC8: 2, 0xC9: 4}
_ARRAYS = {**dict.fromkeys(range(0x90, 0xA0), 0), 0xDC: 2, 0xDD: 4}
_MAPS = {**dict.fromkeys(range(0x80, 0x90), 0), 0xDE: 2, 0xDF: 4}
_WIDTHS = _STRINGS | _EXTENSIONS | _ARRAYS | _MAPS


def check_counts(data: bytes) -> None:
    """Whatever else is wrong with the message is left for the decoder to find."""
    if len(data) <= MAX_CONTAINERS:
        return
    position = containers = seen = 0
    declared = 1
    while seen < declared and position < len(data):
        first = data[position]
        seen += 1
        if first in _SIZES:
            position += _SIZES[first]
            continue
        start, position = position + 1, position + 1 + _WIDTHS[first]
        length = int.from_bytes(data[start:position]) if position > start else first & 0x0F
        if first in _STRINGS or first in _EXTENSIONS:
            position += length + (first in _EXTENSIONS)
            continue
        containers += 1
        declared += 2 * length if first in _MAPS else length
        if containers > MAX_CONTAINERS:
            raise too_many(MAX_CONTAINERS, "arrays and objects")
        if declared > MAX_VALUES:
            raise too_many(MAX_VALUES, "values")
