"""The model's tokenizer, behind guards against the inputs that would kill the process.

A long text is cut into pieces, which llama.cpp tokenises one at a time. `prepare/cutting.py` says where and why.
"""

import ctypes
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise

from callboard.protocols.errors import InvalidRequestError, ModelError

from ..preparation import checkpoint
from ..prepare.cutting import Markers, cuts_between_words, cuts_in_runs
from ..prepare.wordpiece import Normaliser
from ..vocabulary import Role
from . import library
from .library import llama
from .model import Model

_ROLES: tuple[Role, ...] = ("bos", "eos", "sep", "fim_pre", "fim_suf", "fim_mid", "fim_rep", "fim_sep")
_CUT_BETWEEN_WORDS = (llama.LLAMA_VOCAB_TYPE_BPE, llama.LLAMA_VOCAB_TYPE_SPM, llama.LLAMA_VOCAB_TYPE_WPM)
_MARK_EVERY_WORD = (llama.LLAMA_VOCAB_TYPE_WPM, llama.LLAMA_VOCAB_TYPE_UGM)


class LlamaVocabulary:
    def __init__(self, model: Model) -> None:
        pointer = self.pointer = llama.llama_model_get_vocab(model.pointer)
        self._kind = llama.llama_vocab_type(pointer)
        if self._kind == llama.LLAMA_VOCAB_TYPE_NONE or not model.vocab_size:
            raise ModelError(f"{model.path} has no tokenizer")
        # The library ignores the splitter that a Gemma 4 file names.
        is_gemma = model.metadata("tokenizer.ggml.model") == "gemma4"
        self._splitter = "gemma4" if is_gemma else model.metadata("tokenizer.ggml.pre")
        ids = range(model.vocab_size)
        # One int object for each id. With a new one for each token, a long text would take five times the memory.
        self._interned_id = list(ids).__getitem__
        attributes = [library.token_attributes(pointer, token) for token in ids]
        special = llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_UNKNOWN
        self.pieces: Sequence[bytes] = list(self._read_pieces(ids))
        self.control = frozenset(token for token in ids if attributes[token] & special)
        self.end_of_generation = frozenset(
            token for token in ids if library.token_ends_generation(pointer, token)
        )
        roles = {role: getattr(llama, f"llama_vocab_{role}")(pointer) for role in _ROLES}
        self.roles: Mapping[Role, int] = {role: token for role, token in roles.items() if token in ids}
        self.adds = frozenset(
            role for role in _ROLES[:3] if getattr(llama, f"llama_vocab_get_add_{role}")(pointer)
        )
        if self._kind == llama.LLAMA_VOCAB_TYPE_WPM:
            # WordPiece always wraps its input, whatever the flags say.
            self.adds = frozenset({"bos", "sep"})
        sentencepiece = self._kind == llama.LLAMA_VOCAB_TYPE_SPM
        self.adds_space = sentencepiece and model.metadata("tokenizer.ggml.add_space_prefix") != "false"
        around_nothing, opens = self._tokenize("", True, False), "bos" in self.adds
        self._wrapping = (around_nothing[:opens], around_nothing[opens:])
        always = llama.LLAMA_TOKEN_ATTR_USER_DEFINED
        self._names = {
            False: self._named(attributes, always),
            True: self._named(attributes, always | special),
        }
        self._markers = {parse_special: Markers(names) for parse_special, names in self._names.items()}
        self._normaliser = self._read_normaliser(model) if self._kind == llama.LLAMA_VOCAB_TYPE_WPM else None
        self._alphabet = self._read_alphabet(attributes) if sentencepiece else None
        if self.adds_space and self._alphabet is not None and " " not in self._alphabet:
            raise ModelError(
                f"the vocabulary of {model.path} puts a space before each text, and cannot spell one"
            )

    def suppressed_tokens(self) -> list[int]:
        count = ctypes.c_int32()
        tokens = llama.llama_vocab_get_suppress_tokens(self.pointer, ctypes.byref(count))
        return (
            [token for token in tokens[: count.value] if 0 <= token < len(self.pieces)] if count.value else []
        )

    def tokenize(self, text: str, *, add_special: bool = False, parse_special: bool = False) -> list[int]:
        if self._alphabet is not None and (unknown := set(text) - self._alphabet):
            raise InvalidRequestError(f"the model's vocabulary cannot spell the character {min(unknown)!r}")
        if self._normaliser:
            text = self._normaliser.normalise(text, self._names[parse_special])
        cuts = set(self._markers[parse_special].cuts(text))
        if self._kind == llama.LLAMA_VOCAB_TYPE_BPE:
            cuts.update(cuts_in_runs(text, self._splitter))
        word_ends: set[int] = set()
        if self._kind in _CUT_BETWEEN_WORDS:
            word_ends.update(cuts_between_words(text, partial(self._keeps_tokens, parse_special)))
        if not cuts and not word_ends:
            return self._tokenize(text, add_special, parse_special)
        opening, closing = self._wrapping if add_special else ([], [])
        tokens = opening.copy()
        for start, end in pairwise([0, *sorted(cuts | word_ends), len(text)]):
            checkpoint()
            piece = self._continuation(text[start:end]) if start in word_ends else text[start:end]
            tokens += self._tokenize(piece, False, parse_special)
        return tokens + closing

    def detokenize(self, tokens: Sequence[int]) -> str:
        text = b"".join([self.pieces[token] for token in tokens]).decode(errors="replace")
        return text.removeprefix(" ") if self.adds_space or self._kind in _MARK_EVERY_WORD else text

    def _keeps_tokens(self, parse_special: bool, text: str, cut: int) -> bool:
        checkpoint()
        whole, before, after = (
            self._tokenize(part, False, parse_special)
            for part in (text, text[:cut], self._continuation(text[cut:]))
        )
        return whole == before + after

    def _continuation(self, text: str) -> str:
        """The text after a cut, less the space that SentencePiece puts back."""
        return text.removeprefix(" ") if self.adds_space else text

    def _tokenize(self, text: str, add_special: bool, parse_special: bool) -> list[int]:
        try:
            data = text.encode()
        except UnicodeEncodeError:
            raise InvalidRequestError("the text is not valid Unicode (it has a lone surrogate)") from None
        if len(data) >= 2**29:
            raise InvalidRequestError("the text is too long to tokenise", "too_large")
        count = -(len(data) + 8)
        while count < 0:
            buffer = (llama.llama_token * -count)()
            count = llama.llama_tokenize(
                self.pointer, data, len(data), buffer, len(buffer), add_special, parse_special
            )
        return list(map(self._interned_id, buffer[:count]))

    def _named(self, attributes: list[int], kinds: int) -> dict[str, bool]:
        """The names of the tokens of these kinds, and whether each takes the white space before it."""
        return {
            piece.decode(errors="replace"): bool(flags & llama.LLAMA_TOKEN_ATTR_LSTRIP)
            for piece, flags in zip(self.pieces, attributes, strict=True)
            if flags & kinds
        }

    def _read_alphabet(self, attributes: list[int]) -> frozenset[str] | None:
        """The characters that SentencePiece can spell, or None for all. It ends the process over any other.

        It looks a byte's token up by its name, so the token's type alone proves nothing.
        """
        names = [f"<0x{byte:02X}>" for byte in range(256)]
        kind = llama.LLAMA_TOKEN_ATTR_BYTE
        if self._texts(token for token, flags in enumerate(attributes) if flags & kind) >= set(names):
            return None
        texts = self._texts(range(len(attributes)))
        by_byte = {chr(byte) for byte in range(128) if names[byte] in texts}
        # A space is looked up as the mark that stands for it.
        return frozenset((texts | by_byte) - {" "} | ({" "} if "▁" in texts else set()))

    def _texts(self, tokens: Iterable[int]) -> set[str]:
        return {llama.llama_vocab_get_text(self.pointer, token).decode(errors="replace") for token in tokens}

    def _read_normaliser(self, model: Model) -> Normaliser:
        lowercase, strip_accents = (
            model.metadata(f"tokenizer.ggml.normalizer.{key}") for key in ("lowercase", "strip_accents")
        )
        if lowercase is None:
            # An older file does not say, but a cased vocabulary is full of capitalised words.
            capitalised = sum(piece.startswith(b" ") and piece[1:].istitle() for piece in self.pieces)
            lowercase = "false" if capitalised > len(self.pieces) // 100 else "true"
        return Normaliser(lowercase == "true", (strip_accents or lowercase) == "true")

    def _read_pieces(self, ids: range) -> Iterator[bytes]:
        buffer = ctypes.create_string_buffer(64)
        for token in ids:
            while (length := library.token_to_piece(self.pointer, token, buffer, len(buffer), 0, True)) < 0:
                buffer = ctypes.create_string_buffer(-length)
            yield buffer.raw[:length]
