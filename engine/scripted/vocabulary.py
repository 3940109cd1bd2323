"""A tokenizer in which every byte is a token."""

import re
from collections.abc import Mapping, Sequence

from callboard.protocols.errors import InvalidRequestError

from ..vocabulary import Role

_NAMES = ("<|im_end|>", "<|im_start|>", "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
_IDS = {name: token for token, name in enumerate(_NAMES, 256)}
_ANY_NAME = re.compile(f"({'|'.join(map(re.escape, _NAMES))})")

END = _IDS["<|im_end|>"]
SIZE = 256 + len(_NAMES)


class ByteVocabulary:
    def __init__(self) -> None:
        self.pieces: Sequence[bytes] = [*(bytes([byte]) for byte in range(256)), *map(str.encode, _NAMES)]
        self.control = frozenset(_IDS.values())
        self.end_of_generation = frozenset({END})
        self.roles: Mapping[Role, int] = {
            "eos": END,
            "fim_pre": _IDS["<|fim_prefix|>"],
            "fim_suf": _IDS["<|fim_suffix|>"],
            "fim_mid": _IDS["<|fim_middle|>"],
        }
        self.adds: frozenset[Role] = frozenset()
        self.adds_space = False

    def tokenize(self, text: str, *, add_special: bool = False, parse_special: bool = False) -> list[int]:
        tokens: list[int] = []
        try:
            for position, part in enumerate(_ANY_NAME.split(text) if parse_special else [text]):
                tokens += [_IDS[part]] if position % 2 else part.encode()
        except UnicodeEncodeError:
            raise InvalidRequestError("the text is not valid Unicode (it has a lone surrogate)") from None
        return tokens

    def detokenize(self, tokens: Sequence[int]) -> str:
        return b"".join([self.pieces[token] for token in tokens]).decode(errors="replace")
