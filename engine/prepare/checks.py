"""Whether a prompt suits the model."""

from collections.abc import Callable

from callboard.protocols.errors import ContextOverflowError, InvalidRequestError
from callboard.protocols.events import ModelInfo

from ..vocabulary import Vocabulary

Tokenize = Callable[[str], list[int]]

# A text with no more characters than this is tokenised whole, so an overflow gives its exact length.
_FIRST_START = 128 * 1024


class PromptChecks:
    def __init__(self, info: ModelInfo, vocabulary: Vocabulary) -> None:
        self._info = info
        self._longest_piece = max(map(len, vocabulary.pieces))

    def check_ids(self, tokens: list[int], path: str) -> None:
        size = self._info.vocab_size
        if tokens and not (min(tokens) >= 0 and max(tokens) < size):
            bad = next(token for token in tokens if not 0 <= token < size)
            raise InvalidRequestError(f"has the token id {bad}, but ids run from 0 to {size - 1}", path=path)

    def refuse_by_characters(self, characters: int, messages: int = 0) -> None:
        """Text that cannot fit is not worth tokenising."""
        at_least = messages + characters // self._longest_piece
        if at_least > self._info.max_length:
            raise self.overflow(at_least, "at least ")

    def overlong_start(self, text: str, tokenize: Tokenize) -> list[int] | None:
        """The tokens of a start of the text that is twice too long by itself, if it has one."""
        size = max(_FIRST_START, 8 * self._info.max_length)
        while size < len(text):
            if len(tokens := tokenize(text[:size])) > 2 * self._info.max_length:
                return tokens
            size *= 4
        return None

    def refuse_by_start(self, text: str, tokenize: Tokenize) -> None:
        if tokens := self.overlong_start(text, tokenize):
            # The cut may have broken a word into more tokens than it has.
            raise self.overflow(len(tokens) // 2, "at least ")

    def check_length(self, tokens: int, limit: int) -> None:
        if not tokens:
            raise InvalidRequestError("the prompt is empty")
        if tokens > limit:
            raise self.overflow(tokens)

    def overflow(self, tokens: int, bound: str = "") -> ContextOverflowError:
        # Clients recognise an overflow by OpenAI's first five words.
        advice = (
            "Leave room for the answer" if "generate" in self._info.tasks else "Shorten it, or set `truncate`"
        )
        return ContextOverflowError(
            f"This model's maximum context length is {self._info.max_length} tokens, "
            f"but the input has {bound}{tokens} tokens. {advice}.",
            prompt_tokens=tokens,
            max_length=self._info.max_length,
        )
