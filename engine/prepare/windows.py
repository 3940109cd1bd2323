"""The prompts that one chat request can become, as more and more of its old turns are dropped."""

import dataclasses
from collections.abc import Callable
from functools import cache

from callboard.protocols.errors import ContextOverflowError
from callboard.protocols.requests import Chat, JsonObject

from ..chat import ChatPrompt
from ..chat.prompt.truncation import History
from ..vocabulary import Vocabulary

Holds = Callable[[list[int]], bool]
"""Whether a prompt's images are within their limits."""

# On a slow machine the next window takes several pauses to compute, so that begins this many turns before the cut.
_TURNS_AHEAD = 6


class Windows:
    """A *cut* is the first message that is kept after the leading system messages."""

    def __init__(
        self,
        request: Chat,
        write: Callable[[list[JsonObject]], ChatPrompt],
        holds: Holds,
        vocabulary: Vocabulary,
        length: int,
        max_tokens: int | None,
    ) -> None:
        self._messages = request.messages
        self._holds = holds
        self._length = length
        self._write = cache(lambda cut: write(_kept(request.messages, lead, cut)))
        self._history = history = History(request.messages, vocabulary) if request.truncate else None
        self._lead = lead = history.lead if history else 0
        fixed = history.fixed_size(request.tools) if history else 0
        self._room = length - _room_for_answer(request.max_tokens, max_tokens, length, fixed)
        # A block does not follow `max_tokens` closely, since that may change from turn to turn.
        self._block = max((length - length // 4 - fixed) * 2 // 3, length // 16, 1)
        # A block as large as the room would take the turns just before the newest with it.
        while self._block > max((self._room - fixed) * 3 // 4, 1):
            self._block //= 2

    def kept(self, cut: int) -> list[JsonObject]:
        return _kept(self._messages, self._lead, cut)

    def prompt(self, cut: int) -> ChatPrompt:
        has_older_turns = self._history is not None and cut < self._history.newest_turn
        return dataclasses.replace(
            self._write(cut), dropped_messages=cut - self._lead, has_older_turns=has_older_turns
        )

    def cut(self, written: int = 0) -> int:
        """Leaves room for the answer, or for an eighth of the context after the tokens that it has `written`."""
        if (history := self._history) is None:
            return 0
        if not history.may_fit(history.newest_turn, self._length):
            return history.newest_turn
        room = self._length - written - self._length // 8 if written else self._room
        return history.first_kept(room, self._block, lambda cut: self._length_from(cut) <= room)

    def next_cut(self) -> int | None:
        """The cut after the present one, if a few more turns like the last would call for it."""
        history, cut = self._history, self.cut()
        if (
            history is None
            or self._length_from(cut) + _TURNS_AHEAD * history.previous_turn_size <= self._room
        ):
            return None
        return next((each for each in history.boundaries(self._block) if each > cut), None)

    def _length_from(self, cut: int) -> int:
        try:
            tokens = self._write(cut).tokens
        except ContextOverflowError:
            return self._length + 1
        # Too many images call for a later cut, as too many tokens do.
        return len(tokens) if self._holds(tokens) else self._length + 1


def _kept(messages: list[JsonObject], lead: int, cut: int) -> list[JsonObject]:
    return messages[:lead] + messages[cut:]


def _room_for_answer(wanted: int | None, limit: int | None, length: int, fixed: int) -> int:
    usual = length // 4
    if wanted is None:
        return usual
    # Clients often ask for all that a context holds, or more, which is no reason to forget everything.
    most = max((length - fixed) // 2, usual)
    return max(1, min(wanted, most, limit or most))
