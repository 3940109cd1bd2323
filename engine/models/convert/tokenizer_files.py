"""The parts of a model's tokenizer files that conversion reads."""

import struct
from collections.abc import Iterator
from typing import Any, TypeAlias

import msgspec

from .checkpoint import Checkpoint


class AddedToken(msgspec.Struct):
    content: str
    id: int = -1
    special: bool = False


class NamedTemplate(msgspec.Struct):
    name: str
    template: str


TokenName: TypeAlias = str | AddedToken | None


class Settings(msgspec.Struct):
    """tokenizer_config.json, or the special_tokens_map.json that older models keep beside it."""

    bos_token: TokenName = None
    eos_token: TokenName = None
    unk_token: TokenName = None
    pad_token: TokenName = None
    cls_token: TokenName = None
    sep_token: TokenName = None
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    add_prefix_space: bool | None = None
    added_tokens_decoder: dict[int, AddedToken] = {}
    chat_template: str | list[NamedTemplate] | None = None


class Step(msgspec.Struct):
    """A normaliser, pre-tokenizer or post-processor, or a sequence of them."""

    type: str
    normalizers: "list[Step]" = []
    pretokenizers: "list[Step]" = []
    processors: "list[Step]" = []
    pattern: dict[str, str] = {}
    use_regex: bool = True
    add_prefix_space: bool = False
    individual_digits: bool = False
    prepend_scheme: str | None = None
    lowercase: bool = True
    strip_accents: bool | None = None
    precompiled_charsmap: str | None = None
    single: list[dict[str, Any]] = []


class Model(msgspec.Struct):
    vocab: dict[str, int] | list[Any]
    type: str | None = None
    merges: list[str | tuple[str, str]] = []
    byte_fallback: bool = False
    ignore_merges: bool = False


class Pipeline(msgspec.Struct):
    """tokenizer.json."""

    model: Model
    added_tokens: list[AddedToken] = []
    normalizer: Step | None = None
    pre_tokenizer: Step | None = None
    post_processor: Step | None = None


class Piece(msgspec.Struct):
    text: str
    score: float
    kind: int  # SentencePiece and GGUF number their token types alike


def flatten(step: Step | None) -> list[Step]:
    if step is None or step.type != "Sequence":
        return [] if step is None else [step]
    return [
        leaf for child in step.normalizers + step.pretokenizers + step.processors for leaf in flatten(child)
    ]


def read_settings(checkpoint: Checkpoint) -> Settings:
    settings = checkpoint.read_optional("tokenizer_config.json", Settings)
    older = checkpoint.read_optional("special_tokens_map.json", Settings)
    for field in Settings.__struct_fields__:
        if getattr(settings, field) is None:
            setattr(settings, field, getattr(older, field))
    return settings


def read_pieces(checkpoint: Checkpoint) -> list[Piece]:
    """tokenizer.model is a protocol buffer. Its field 1 repeats: text (1), score (2) and type (3)."""
    content = checkpoint.require("tokenizer.model").read_bytes()
    try:
        entries = [dict(_fields(value)) for number, value in _fields(content) if number == 1]
        return [
            Piece(e[1].decode(), struct.unpack("<f", e.get(2, bytes(4)))[0], e.get(3, 1)) for e in entries
        ]
    except (LookupError, ValueError, TypeError, AttributeError, struct.error):
        checkpoint.fail("tokenizer.model is not a SentencePiece model")


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        number, wire_type = divmod(tag, 8)
        if wire_type == 0:
            value, at = _varint(message, at)
            yield number, value
        else:
            size, at = _varint(message, at) if wire_type == 2 else ({1: 8, 5: 4}[wire_type], at)
            yield number, message[at : at + size]
            at += size


def _varint(message: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        value |= (message[at + index] & 0x7F) << 7 * index
        if message[at + index] < 0x80:
            return value, at + index + 1
    raise ValueError("a number is too long")
