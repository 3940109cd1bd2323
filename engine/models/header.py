"""Reading a GGUF's header. The gguf package builds an array for each token, which takes seconds."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from callboard.protocols.errors import ModelError

UINT32, FLOAT32, STRING, ARRAY = 4, 6, 8, 9
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_MOST_DIMENSIONS = 4
# A whole tokenizer.json can be one value.
_LONGEST_STRING = 2**27

Value = str | int | float | None


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    """In NumPy's order."""
    kind: int
    offset: int


@dataclass(frozen=True)
class Header:
    values: dict[str, Value]
    """An array is skipped, and stands here as its length."""
    types: dict[str, int]
    tensors: dict[str, TensorInfo]
    data_start: int


class Outline(NamedTuple):
    """What is needed of a model before it is loaded."""

    layers: int
    vocab_size: int
    """An estimate: the number of tokens or of merges, whichever come first."""
    pools: bool
    """Whether the header says that the model embeds or reranks. Some such models do not say."""


def read_header(path: Path) -> Header:
    with _reading(path) as reader:
        return reader.header()


def read_value(path: Path, key: str) -> Value:
    """The value of one key, or None. This reads no further than the key."""
    with _reading(path) as reader:
        return next((value for name, _, value in reader.entries() if name == key), None)


def read_outline(path: Path) -> Outline:
    """Reads no further than the vocabulary, which is nearly all of a header and follows the model's sizes."""
    layers, vocab_size, pools = 0, 0, False
    with _reading(path) as reader:
        for key, kind, value in reader.entries():
            pools |= key.endswith(".pooling_type") and isinstance(value, int) and value > 0
            if key.partition(".")[2] == "block_count" and isinstance(value, int):
                layers = value
            if (
                key in ("tokenizer.ggml.tokens", "tokenizer.ggml.merges")
                and kind == ARRAY
                and isinstance(value, int)
            ):
                vocab_size = value
                break
    return Outline(layers, vocab_size, pools)


@contextmanager
def _reading(path: Path) -> Iterator["_Reader"]:
    try:
        # Not mapped: the process would die of SIGBUS if the file were cut short meanwhile.
        with path.open("rb", buffering=2**16) as stream:
            yield _Reader(stream)
    except (struct.error, ValueError, KeyError, OverflowError) as error:
        raise ModelError(f"{path} is not a whole GGUF file: its header cannot be read.") from error


class _Reader:
    def __init__(self, data: BinaryIO) -> None:
        self._data = data
        self._size = os.fstat(data.fileno()).st_size
        if data.read(4) != b"GGUF" or self._number("I") not in (2, 3):
            raise ValueError("unknown format")
        self._tensor_count, self._key_count = self._number("Q"), self._number("Q")

    def entries(self) -> Iterator[tuple[str, int, Value]]:
        for _ in range(self._key_count):
            key, kind = self._name(), self._number("I")
            if kind == ARRAY:
                item_kind, count = self._number("I"), self._length()
                yield key, kind, count
                self._skip(item_kind, count)
            else:
                yield key, kind, self._string() if kind == STRING else self._number(_SCALARS[kind])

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

    def _skip(self, kind: int, count: int) -> None:
        if kind == STRING:
            # A vocabulary has many thousands. After a wrong length, the next read fails.
            read, seek, unpack = self._data.read, self._data.seek, struct.Struct("<Q").unpack
            for _ in range(count):
                seek(min(unpack(read(8))[0], self._size), 1)
        else:
            self._data.seek(count * struct.calcsize(_SCALARS[kind]), 1)

    def _name(self) -> str:
        if not (name := self._string()):
            raise ValueError("an empty name")
        return name

    def _string(self) -> str:
        if (length := self._length()) > _LONGEST_STRING:
            raise ValueError("a string is too long")
        return self._data.read(length).decode(errors="replace")

    def _length(self) -> int:
        if (length := self._number("Q")) > self._size:
            raise ValueError("a length is beyond the file's")
        return length

    def _number(self, code: str) -> int:
        number: int = struct.unpack(f"<{code}", self._data.read(struct.calcsize(code)))[0]
        return number
