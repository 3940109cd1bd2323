"""BERT's normalisation, as the models were trained with it.

llama.cpp's own keeps only the first part of a decomposed character, which garbles Korean, and takes spacing vowel
signs for accents, which garbles the scripts of India.
"""

import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

# BERT takes a word of over 100 characters as one unknown token. Each ideograph is a word of its own.
_LETTER = r"[^\W_\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f]"
_OVERLONG = re.compile(f"(?<!{_LETTER}){_LETTER}{{101,}}")
_UNKNOWN = "\N{SHAVIAN LETTER PEEP}"


class Normaliser(NamedTuple):
    lowercase: bool
    strip_accents: bool

    def normalise(self, text: str, names: Iterable[str]) -> str:
        """The `names` of special tokens stay as they are."""
        present = sorted((name for name in names if name and name in text), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]
        table = {ord(character): self._character(character) for character in set(text)}
        parts[::2] = [_OVERLONG.sub(_UNKNOWN, part.translate(table)) for part in parts[::2]]
        return "".join(parts)

    def _character(self, character: str) -> str:
        if unicodedata.category(character) == "Cc" and character not in "\t\n\r":
            return ""
        if self.strip_accents:
            parts = unicodedata.normalize("NFD", character)
            character = "".join(part for part in parts if unicodedata.category(part) != "Mn")
        return character.lower() if self.lowercase else character
