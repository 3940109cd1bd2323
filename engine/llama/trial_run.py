"""The child's part of a trial: loads a model as an engine would, and runs each kind of work on it."""

import logging
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from callboard.protocols.errors import InvalidRequestError

from ..backend import Row
from ..settings import Settings
from .child import tell
from .files import ModelFiles, files_of
from .trial import STAGE

# A sentence, and characters that between them have every byte of UTF-8.
_TEXTS = ("A trial, of\t12 kinds of  text.\n", *map(chr, [*range(0x801), *range(0x1400, 0x110000, 0x1001)]))
_SMALL_BATCH = 8
_IMAGE_SIDE = 64


def run(arguments: dict[str, Any]) -> None:
    """`arguments` are those of `Settings`, with every source a file."""
    # A mapped file takes the least memory beside the host, and may do what it likes to this process.
    settings = replace(Settings(**arguments), mmap=arguments["mmap"] is not False)
    files = ModelFiles(
        files_of(Path(settings.model)),
        files_of(Path(settings.draft_model)) if settings.draft_model else None,
        files_of(Path(settings.projector)) if settings.projector else None,
        {name: files_of(Path(source)) for name, source in settings.adapters.items()},
    )
    _announce("loading its library")
    # llama.cpp's last error can explain its death.
    logging.getLogger("callboard.llama").addHandler(_Errors(logging.ERROR))
    from .parts import open_parts
    from .sizing import MAX_BATCH

    with ExitStack() as cleanup:
        parts = open_parts(files, settings, lambda *progress: None, cleanup, _announce)
        _announce("tokenising")
        tokens = [0]
        for text in _TEXTS:
            with suppress(InvalidRequestError):  # Not every vocabulary can spell every text.
                tokens += parts.vocabulary.tokenize(text, add_special=True, parse_special=True)
        for context in parts.contexts:
            longest = min(
                MAX_BATCH, context.traits.max_batch, parts.plan.ctx_size, context.model.trained_length
            )
            known = [min(token, context.model.vocab_size - 1) for token in tokens]
            for count in (1, min(_SMALL_BATCH, longest), longest):
                _announce(f"decoding a batch of {count} with {context.model.path.name}")
                context.try_decoding([Row(0, 0, (known * count)[:count], 1)])
                context.clear()
        if projector := parts.projector:
            _announce(f"encoding an image with {projector.path.name}")
            projector.try_encoding(_IMAGE_SIDE)
        _announce("freeing the model")


def _announce(stage: str) -> None:
    tell(f"\n{STAGE}{stage}")


class _Errors(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell(record.getMessage())
