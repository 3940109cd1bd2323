"""Reading a GGUF's header. The gguf package builds an array for each token, which takes seconds."""

import mmap
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from callboard.protocols.errors import ModelError

UINT32, FLOAT32, STRING, ARRAY = 4, 6, 8, 9
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_MOST_DIMENSIONS = 4

Value = str | int | float | None


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    """In NumPy's order."""
    kind: int
    offset: int


@dataclass(frozen=True)
class Header:
    values: dict[str, Value]
    """Arrays are skipped, and stand here as None."""
    types: dict[str, int]
    tensors: dict[str, TensorInfo]
    data_start: int


def read_header(path: Path) -> Header:
    with _reading(path) as reader:
        return reader.header()


def read_value(path: Path, key: str) -> Value:
    """Reads no further than the key."""
    with _reading(path) as reader:
        return next((value for name, _, value in reader.entries() if name == key), None)


@contextmanager
def _reading(path: Path) -> Iterator["_Reader"]:
    try:
        with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
            yield _Reader(data)
    except (struct.error, ValueError, KeyError, OverflowError) as error:
        raise ModelError(f"{path} is not a whole GGUF file: its header cannot be read.") from error


class _Reader:
    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        if data.read(4) != b"GGUF" or self._number("I") not in (2, 3):
            raise ValueError("unknown format")
        self._tensor_count, self._key_count = self._number("Q"), self._number("Q")

    def entries(self) -> Iterator[tuple[str, int, Value]]:
        for _ in range(self._key_count):
            key, kind = self._name(), self._number("I")
            yield key, kind, self._value(kind)

    def header(self) -> Header:
        values, types = {}, {}
        for key, kind, value in self.entries():
            types[key], values[key] = kind, value
        tensors = {self._name(): self._tensor() for _ in range(self._tensor_count)}
        alignment = values.get("general.alignment", 32)
        if (
            types.get("general.alignment", UINT32) != UINT32
            or not isinstance(alignment, int)
            or not alignment
        ):
            raise ValueError("bad alignment")
        return Header(values, types, tensors, -(-self._data.tell() // alignment) * alignment)

    def _tensor(self) -> TensorInfo:
        dimensions = self._number("I")
        if dimensions > _MOST_DIMENSIONS:
            raise ValueError("too many dimensions")
        shape = [self._number("Q") for _ in range(dimensions)]
        return TensorInfo(tuple(reversed(shape)), self._number("I"), self._number("Q"))

    def _value(self, kind: int) -> Value:
        if kind == STRING:
            return self._string()
        if kind != ARRAY:
            return self._number(_SCALARS[kind])
        kind, count = self._number("I"), self._number("Q")
        if kind == STRING:
            for _ in range(count):
                self._data.seek(self._number("Q"), 1)
        else:
            self._data.seek(count * struct.calcsize(_SCALARS[kind]), 1)
        return None

    def _name(self) -> str:
        if not (name := self._string()):
            raise ValueError("an empty name")
        return name

    def _string(self) -> str:
        length = self._number("Q")
        if length > len(self._data) - self._data.tell():
            raise ValueError("a string is cut off")
        return self._data.read(length).decode(errors="replace")

    def _number(self, code: str) -> int:
        number: int = struct.unpack(f"<{code}", self._data.read(struct.calcsize(code)))[0]
        return number
