"""What text handling needs to know of a model's tokens."""

from collections.abc import Mapping, Sequence
from typing import Literal, Protocol

Role = Literal["bos", "eos", "sep", "fim_pre", "fim_suf", "fim_mid", "fim_rep", "fim_sep"]

# GGUF metadata of a converted reranker: the number to add to the ids of a document's tokens.
DOCUMENT_OFFSET_KEY = "callboard.document_token_offset"


class Vocabulary(Protocol):
    """Safe to use from any thread."""

    pieces: Sequence[bytes]
    """Each token's bytes, by id. A control token's are its name, such as `<|im_end|>`."""
    control: frozenset[int]
    """Tokens that only `parse_special` produces."""
    end_of_generation: frozenset[int]
    roles: Mapping[Role, int]
    """The special tokens that this vocabulary has."""
    adds: frozenset[Role]
    """Which of bos, eos and sep the model expects around its input."""
    adds_space: bool
    """Whether the tokenizer puts a space before the text and after each control token (SentencePiece)."""

    def tokenize(self, text: str, *, add_special: bool = False, parse_special: bool = False) -> list[int]:
        """Raises `InvalidRequestError` for text that the library cannot take."""

    def detokenize(self, tokens: Sequence[int]) -> str: ...
