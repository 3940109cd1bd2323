"""From a chat request to a prompt that fits the model."""

import dataclasses
from collections.abc import Callable
from functools import cache, partial

import msgspec

from callboard.protocols.errors import ContextOverflowError, InvalidRequestError, ModelError
from callboard.protocols.events import ModelInfo
from callboard.protocols.requests import Chat, JsonObject

from ..chat import ChatFormatter, ChatPrompt, See
from ..chat.prompt.truncation import History
from ..vocabulary import Vocabulary
from .checks import PromptChecks

Holds = Callable[[list[int]], bool]
"""Whether a prompt's images are within their limits."""


def _always(prompt: list[int]) -> bool:
    return True


class Conversations:
    def __init__(
        self,
        info: ModelInfo,
        vocabulary: Vocabulary,
        checks: PromptChecks,
        max_tokens: int | None = None,
        template_kwargs: JsonObject | None = None,
    ) -> None:
        self._template_kwargs = template_kwargs or {}
        self._max_tokens = max_tokens
        self._length = info.max_length
        self._vocabulary = vocabulary
        self._checks = checks
        self._formatter: ChatFormatter | ModelError
        try:
            self._formatter = ChatFormatter(vocabulary, info.chat_template)
        except ModelError as error:
            # A model whose own template is broken can still complete text.
            self._formatter = error

    def prompt(self, request: Chat, see: See | None = None, holds: Holds = _always) -> ChatPrompt:
        """The prompt to answer. `see` is asked once for an image, also for some that are then dropped."""
        return self._make(request, see, holds, must_fit=True)

    def render(self, request: Chat, see: See | None = None, holds: Holds = _always) -> ChatPrompt:
        """The prompt to count or to show, however long."""
        return self._make(request, see, holds, must_fit=False)

    def _make(self, request: Chat, see: See | None, holds: Holds, *, must_fit: bool) -> ChatPrompt:
        formatter = self._formatter
        if isinstance(formatter, ModelError):
            raise InvalidRequestError(f"{formatter}. Give the engine a chat template.", "unsupported")
        variables = self._template_kwargs | request.chat_template_kwargs
        request = msgspec.structs.replace(request, chat_template_kwargs=variables)
        history = History(request.messages, self._vocabulary) if request.truncate else None
        lead = history.lead if history else 0
        see_once = _remembering(see, request.messages) if see else None
        tokenize = partial(self._vocabulary.tokenize, parse_special=True)
        check = partial(self._checks.refuse_by_start, tokenize=tokenize) if must_fit else None

        def kept(cut: int) -> list[JsonObject]:
            return request.messages[:lead] + request.messages[cut:]

        @cache
        def prompt_from(cut: int) -> ChatPrompt:
            return formatter.format(msgspec.structs.replace(request, messages=kept(cut)), see_once, check)

        def length_from(cut: int) -> int:
            try:
                tokens = prompt_from(cut).tokens
            except ContextOverflowError:
                return self._length + 1
            # Too many images call for a later cut, as too many tokens do.
            return len(tokens) if holds(tokens) else self._length + 1

        cut = self._first_kept(request, history, length_from) if history else 0
        if must_fit:
            self._checks.refuse_by_characters(_characters(kept(cut)), len(kept(cut)))
        return dataclasses.replace(prompt_from(cut), dropped_messages=cut - lead)

    def _first_kept(self, request: Chat, history: History, length_from: Callable[[int], int]) -> int:
        newest = history.newest_turn
        if not history.may_fit(newest, self._length):
            return newest
        fixed = history.fixed_size(request.tools)
        room = self._length - self._room_for_answer(request.max_tokens, fixed)
        # A block does not follow `max_tokens` closely, since that may change from turn to turn.
        usual_room = self._length - self._room_for_answer(None, fixed)
        block = max((usual_room - fixed) * 2 // 3, self._length // 16, 1)
        # A block as large as the room would take the turns just before the newest with it.
        while block > max((room - fixed) * 3 // 4, 1):
            block //= 2
        return history.first_kept(room, block, lambda cut: length_from(cut) <= room)

    def _room_for_answer(self, wanted: int | None, fixed: int) -> int:
        usual = self._length // 4
        if wanted is None:
            return usual
        # Clients often ask for all that a context holds, or more, which is no reason to forget everything.
        most = max((self._length - fixed) // 2, usual)
        return max(1, min(wanted, most, self._max_tokens or most))


def _remembering(see: See, messages: list[JsonObject]) -> See:
    """Reads each image once, and gives an error the path of the image's message."""
    seen: dict[int, list[int]] = {}

    def see_once(part: JsonObject) -> list[int]:
        if id(part) not in seen:
            try:
                seen[id(part)] = see(part)
            except InvalidRequestError as error:
                index = next(
                    at for at, message in enumerate(messages) if id(part) in map(id, _parts(message))
                )
                path = f"messages[{index}].content"
                raise InvalidRequestError(f"is refused: {error}", error.code, path=path) from None
        return seen[id(part)]

    return see_once


def _parts(message: JsonObject) -> list[object]:
    return content if isinstance(content := message.get("content"), list) else [content]


def _characters(messages: list[JsonObject]) -> int:
    parts = [part for message in messages for part in _parts(message)]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    return sum(len(text) for text in texts if isinstance(text, str))
