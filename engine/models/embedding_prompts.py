"""The prompts that an embedding model's own files give. GGUF has no key for them, so our conversions have one of
ours."""

import json
from pathlib import Path

import msgspec

from callboard.protocols.errors import ModelError

from . import cache
from .header import read_value

KEY = "callboard.embedding_prompts"
FILE = "config_sentence_transformers.json"


class SentenceTransformersConfig(msgspec.Struct):
    prompts: dict[str, str | None] | None = None

    @property
    def texts(self) -> dict[str, str]:
        return {name: text or "" for name, text in (self.prompts or {}).items()}


def own_prompts(model: Path) -> dict[str, str] | None:
    """From the GGUF, or else from the file beside it. None for a conversion that is older than `KEY`."""
    source = model.with_name(FILE)
    try:
        if isinstance(stored := read_value(model, KEY), str):
            source = model
            return msgspec.json.decode(stored, type=dict[str, str])
        if source.is_file():
            return msgspec.convert(json.loads(source.read_bytes()), SentenceTransformersConfig).texts
    except (OSError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise ModelError(f"the prompts in {source} cannot be read: {error}") from None
    return None if model.is_relative_to(cache.conversions()) else {}
