"""BERT's normalisation, as the models were trained with it.

llama.cpp's own keeps only the first part of a decomposed character, which garbles Korean, and takes spacing vowel
signs for accents, which garbles the scripts of India.
"""

import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple


class Normaliser(NamedTuple):
    lowercase: bool
    strip_accents: bool

    def normalise(self, text: str, names: Iterable[str]) -> str:
        """The `names` of special tokens stay as they are."""
        present = sorted((name for name in names if name and name in text), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]
        table = {ord(character): self._character(character) for character in set(text)}
        parts[::2] = [part.translate(table) for part in parts[::2]]
        return "".join(parts)

    def _character(self, character: str) -> str:
        if unicodedata.category(character) == "Cc" and character not in "\t\n\r":
            return ""
        if self.strip_accents:
            parts = unicodedata.normalize("NFD", character)
            character = "".join(part for part in parts if unicodedata.category(part) != "Mn")
        return character.lower() if self.lowercase else character
