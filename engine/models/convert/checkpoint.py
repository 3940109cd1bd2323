"""A transformers model's files. A remote one is downloaded when it is first read."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Annotated, NoReturn, TypeVar

import msgspec

from callboard.protocols.errors import ModelError

T = TypeVar("T")

Size = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
Positive = Annotated[float, msgspec.Meta(gt=0, lt=1e30)]


@dataclass(frozen=True)
class Checkpoint:
    source: str
    name: str
    locate: Callable[[str], Path | None]

    @classmethod
    def in_folder(cls, folder: Path) -> "Checkpoint":
        return cls(
            str(folder), folder.name, lambda name: folder / name if (folder / name).is_file() else None
        )

    def find(self, file: str) -> Path | None:
        # Some names come from the model's own JSON. Windows' rules catch both kinds of separator.
        path = PureWindowsPath(file)
        if path.anchor or ".." in path.parts or "\0" in file:
            self.fail(f"it refers to {file!r}, which is outside its folder")
        return self.locate(file)

    def require(self, file: str) -> Path:
        return self.find(file) or self.fail(f"{file} is missing")

    def read(self, file: str, shape: type[T]) -> T:
        content = self.require(file).read_bytes()
        try:
            # Given bytes, the standard parser copes with byte order marks and UTF-16.
            return msgspec.convert(json.loads(content), shape, strict=False)
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            self.fail(f"{file} is not valid: {error}")

    def read_optional(self, file: str, shape: type[T]) -> T:
        return self.read(file, shape) if self.find(file) else shape()

    def read_text(self, file: str) -> str:
        try:
            return self.require(file).read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            self.fail(f"{file} is not UTF-8: {error}")

    def fail(self, problem: str) -> NoReturn:
        raise ModelError(f"Cannot convert {self.source}: {problem}.")

    def unsupported(self, feature: str) -> NoReturn:
        self.fail(f"{feature}. Use a GGUF of this model instead: a .gguf file, or org/repo[:quant]")
