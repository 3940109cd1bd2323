"""Tokenises text that an output has to hold, so that the tokens give back exactly its bytes."""

from functools import cached_property

from ..chat.control import ControlTokens
from ..vocabulary import Vocabulary


class ExactTokenizer:
    """A vocabulary in the form that llguidance takes. llguidance calls it for the text that a grammar forces."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.tokens = list(vocabulary.pieces)
        self.eos_token_id = min(vocabulary.end_of_generation, default=0)
        self.special_token_ids = sorted(vocabulary.control | vocabulary.end_of_generation)
        self._special = frozenset(self.special_token_ids)
        # SentencePiece puts a space before a text. After a line break it does not.
        self._lead = "\n" if vocabulary.adds_space else ""
        self._lead_length = len(vocabulary.tokenize(self._lead)) if self._lead else 0

    def __call__(self, data: bytes) -> list[int]:
        """Never raises, and always spells `data` exactly: anything else makes the library print a panic."""
        try:
            tokens = self._vocabulary.tokenize(self._lead + data.decode())[self._lead_length :]
        except Exception:
            return self._longest_first(data)
        exact = b"".join(self.tokens[token] for token in tokens) == data
        return tokens if exact and self._special.isdisjoint(tokens) else self._longest_first(data)

    def encode(self, text: str) -> list[int]:
        """The tokens of exactly this text, with no space before it."""
        return self(text.encode())

    def encode_special(self, text: str) -> list[int]:
        """Like `encode`, for a template's text, in which the names of control tokens count."""
        tokens = []
        for index, part in enumerate(self.control.split(text)):
            tokens += [self.control.ids[part]] if index % 2 else self.encode(part)
        return tokens

    @cached_property
    def control(self) -> ControlTokens:
        return ControlTokens(self._vocabulary)

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        return {piece: token for token, piece in enumerate(self.tokens) if token not in self._special}

    def _longest_first(self, data: bytes) -> list[int]:
        tokens, start = [], 0
        while start < len(data):
            ends = range(min(len(data), start + 32), start, -1)
            end = next((end for end in ends if data[start:end] in self._ids), None)
            if end is None:
                break
            tokens.append(self._ids[data[start:end]])
            start = end
        return tokens
