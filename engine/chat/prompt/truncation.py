"""Chooses which old turns to drop from a conversation that is too long.

Dropping the least that will do changes the prompt's start at every turn, and so loses the whole cache each time.
Instead the history is divided into large blocks, counted from its start, and cut only between them. A new turn
moves no earlier boundary, so the same cut is chosen again, with no state kept, until another block has to go.
"""

import json
from bisect import bisect_left
from collections.abc import Callable
from itertools import accumulate

from callboard.protocols.requests import JsonObject

from ...preparation import checkpoint
from ...vocabulary import Vocabulary
from .images import Images
from .messages import read_messages
from .order import leading_systems

# Sizes here only place the boundaries. Whether a prompt fits is found by making it.
_SAMPLE_CHARACTERS = 2000
_TOKENS_AROUND_A_MESSAGE = 5
_TOKENS_FOR_A_IMAGE = 256
_WORST_OVERESTIMATE = 3


class History:
    """A conversation's turns and their sizes. `lead` counts the first system messages, which are never dropped."""

    def __init__(self, given: list[JsonObject], vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._images = Images(can_see=lambda part: True)
        messages = read_messages(given, self._images)
        self.lead = leading_systems(messages)
        self._starts = _turn_starts(messages, self.lead)
        self._offsets = [0, *accumulate(map(self._size, messages))]

    @property
    def newest_turn(self) -> int:
        return self._starts[-1]

    @property
    def previous_turn_size(self) -> int:
        return self._offsets[self._starts[-1]] - self._offsets[self._starts[-2:][0]]

    def first_kept(self, room: int, block: int, fits: Callable[[int], bool]) -> int:
        """The earliest boundary from which the rest `fits` in `room` tokens, or else the newest turn."""
        while True:
            cuts = [cut for cut in self.boundaries(block) if self.may_fit(cut, room)]
            if (place := bisect_left(cuts, True, key=fits)) < len(cuts):
                return cuts[place]
            if block <= 1 or self.newest_turn in cuts:
                return self.newest_turn
            block //= 2

    def may_fit(self, cut: int, room: int) -> bool:
        size = self._offsets[self.lead] + self._offsets[-1] - self._offsets[cut]
        return size <= _WORST_OVERESTIMATE * room

    def fixed_size(self, tools: list[JsonObject]) -> int:
        """About how many tokens no cut can save."""
        return self._offsets[self.lead] + sum(self._tokens_in(json.dumps(tool)) for tool in tools)

    def boundaries(self, block: int) -> list[int]:
        firsts: dict[int, int] = {}
        for start in self._starts:
            firsts.setdefault((self._offsets[start] - self._offsets[self.lead]) // block, start)
        return list(firsts.values())

    def _size(self, message: JsonObject) -> int:
        checkpoint()
        texts, images = self._images.split(message["content"])
        texts += [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
        imaged = len(images) * _TOKENS_FOR_A_IMAGE
        return _TOKENS_AROUND_A_MESSAGE + imaged + self._tokens_in("".join(texts))

    def _tokens_in(self, text: str) -> int:
        sample = text[:_SAMPLE_CHARACTERS]
        return len(self._vocabulary.tokenize(sample)) * len(text) // len(sample) if sample else 0


def _turn_starts(messages: list[JsonObject], lead: int) -> list[int]:
    """A turn starts with a user's message, or the system messages before one, but never inside a call."""
    starts = [lead]
    called_at: dict[str, int] = {}
    start, latest_call = lead, len(messages)
    for index, message in enumerate(messages[lead:], lead):
        called_at.update((call["id"], index) for call in message.get("tool_calls", ()))
        if message["role"] == "assistant":
            latest_call = index if "tool_calls" in message else len(messages)
        elif message["role"] == "tool":
            while starts[-1] > called_at.get(message["tool_call_id"], latest_call):
                starts.pop()
        elif message["role"] == "user" and start > lead:
            starts.append(start)
        if message["role"] != "system":
            start = index + 1
    return starts
