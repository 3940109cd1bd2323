"""The tokens of every kind of prompt except a chat."""

from collections.abc import Callable, Sequence
from functools import partial

from callboard.protocols.errors import InvalidRequestError
from callboard.protocols.events import ModelInfo
from callboard.protocols.requests import Infill

from ..vocabulary import Vocabulary
from .checks import PromptChecks
from .layouts import RerankLayout, infill_prompt


class Prompts:
    def __init__(
        self, info: ModelInfo, vocabulary: Vocabulary, checks: PromptChecks, rerank_layout: RerankLayout
    ) -> None:
        self._length = info.max_length
        self._vocabulary = vocabulary
        self._checks = checks
        self._rerank_layout = rerank_layout

    def plain(self, parts: Sequence[int | str | list[int]]) -> list[int]:
        self._checks.refuse_by_characters(sum(len(part) for part in parts if isinstance(part, str)))
        return self._joined(parts, truncate=False)

    def infill(self, request: Infill) -> list[int]:
        self._checks.refuse_by_characters(len(request.prefix) + len(request.suffix))
        length = self._length
        room = length - max(1, min(length // 4, length if request.max_tokens is None else request.max_tokens))
        return infill_prompt(self._vocabulary, request, room)

    def embedding(self, item: str | list[int], prefix: str, truncate: bool) -> list[int]:
        if isinstance(item, str):
            item = prefix + item
        elif prefix:
            raise InvalidRequestError(
                "puts text before each input, so they cannot be token ids", path="input_type"
            )
        if isinstance(item, str) and not truncate:
            # Most embedding vocabularies drop white space, however much there is.
            self._checks.refuse_by_characters(len(item) - sum(map(item.count, " \t\r\n")))
        if isinstance(item, list) and item and not self._are_own(item):
            raise InvalidRequestError(
                "these token ids are not from this model's tokenizer, or lack its special tokens. Send text, or "
                "tokenise with `add_special`. LangChain sends OpenAI's ids unless check_embedding_ctx_length=False"
            )
        tokens = self._joined([item], truncate)
        if not truncate or len(tokens) <= self._length:
            return tokens
        closing = tokens[-1:] if tokens[-1] in self._vocabulary.control else []
        return tokens[: self._length - len(closing)] + closing

    def pairs(self, query_text: str, truncate: bool) -> Callable[[str], list[int]]:
        """Returns a function that makes the prompt for this query and a document."""
        vocabulary, layout = self._vocabulary, self._rerank_layout
        query = self._head(query_text, vocabulary.tokenize, truncate)

        def pair_with(text: str) -> list[int]:
            document = self._head(text, vocabulary.tokenize, truncate)
            if truncate:
                return layout.cut_to_fit(vocabulary, query, document, self._length)
            return layout.prompt(vocabulary, query, document)

        return pair_with

    def _are_own(self, tokens: list[int]) -> bool:
        """Another model's ids can all be in range, and would give a vector that has nothing to do with the text."""
        vocabulary = self._vocabulary
        if min(tokens) < 0 or max(tokens) >= len(vocabulary.pieces):
            return False
        marks = vocabulary.tokenize("", add_special=True)
        opening, closing = (marks[:1], marks[1:]) if "bos" in vocabulary.adds else ([], marks)
        inner = tokens[len(opening) : len(tokens) - len(closing)]
        if opening + inner + closing != tokens:
            return False
        if opening and closing:
            return True
        # One mark may be there by chance. But our tokenizer hardly splits nonsense as another one split its text.
        start = inner[: self._length]
        return vocabulary.tokenize(vocabulary.detokenize(start), parse_special=True) == start

    def _joined(self, parts: Sequence[int | str | list[int]], truncate: bool) -> list[int]:
        tokens: list[int] = []
        for position, part in enumerate(parts):
            if isinstance(part, str):
                tokenize = partial(self._vocabulary.tokenize, add_special=not position, parse_special=True)
                tokens += self._head(part, tokenize, truncate)
            else:
                tokens += [part] if isinstance(part, int) else part
        self._checks.check_ids(tokens, "prompt")
        return tokens

    def _head(self, text: str, tokenize: Callable[[str], list[int]], truncate: bool) -> list[int]:
        """The text's tokens, or only those of its start if that is already twice too long."""
        if not truncate:
            self._checks.refuse_by_start(text, tokenize)
            return tokenize(text)
        return self._checks.overlong_start(text, tokenize) or tokenize(text)
