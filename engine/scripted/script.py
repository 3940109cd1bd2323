"""Samplers that recite replies."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np

from callboard.protocols.errors import CallboardError
from callboard.protocols.requests import Chat, Generation

from ..output.sampling import Logits, Sampler
from ..user_calls import calling
from .vocabulary import END, SIZE, ByteVocabulary

Replies = str | Sequence[str] | Callable[[str], str]

_SPACES = b" \t\r\n"
_CERTAIN = 20.0


class Script:
    def __init__(self, replies: Replies) -> None:
        self._reply_to = _as_function(replies)
        self.vocabulary = ByteVocabulary()

    def prepare(self, request: Generation) -> Callable[[list[int], int], Sampler]:
        if isinstance(request, Chat) and request.labels is not None:
            return self._one_reply_for_all()
        return lambda prompt, number: Recital(
            partial(self._reply, prompt), repeats=request.ignore_eos, least=request.min_tokens
        )

    def _one_reply_for_all(self) -> Callable[[list[int], int], Sampler]:
        """Every label is scored against the same reply."""
        reply = None

        def new_sampler(prompt: list[int], number: int) -> Sampler:
            nonlocal reply
            if reply is None:
                reply = self._reply(prompt)
            return Preference(partial(bytes, reply), repeats=False)

        return new_sampler

    def _reply(self, prompt: list[int]) -> bytes:
        with calling("replies"):
            reply = self._reply_to(self.vocabulary.detokenize(prompt))
        if not isinstance(reply, str):
            raise CallboardError(f"the script's function must return a string, not {type(reply).__name__}")
        return reply.encode()


def _as_function(replies: Replies) -> Callable[[str], str]:
    if isinstance(replies, str):
        return lambda prompt: replies
    if callable(replies):
        return replies
    if not isinstance(replies, Sequence) or not all(isinstance(reply, str) for reply in replies):
        raise TypeError("replies must be a string, a list of strings, or a function of the prompt")
    remaining, count = iter(list(replies)), len(replies)

    def next_reply(prompt: str) -> str:
        reply = next(remaining, None)
        if reply is None:
            raise CallboardError(f"the script has run out: it had {count} replies")
        return reply

    return next_reply


class Recital:
    """One choice's reply. Under a constraint it gives way on whitespace, and fails on anything else."""

    def __init__(self, next_reply: Callable[[], bytes], *, repeats: bool, least: int = 0) -> None:
        self._next_reply = next_reply
        self._least = least
        self._repeats = repeats
        self._position = 0
        self._added_space = False
        self._logits: Logits | None = None

    @cached_property
    def _reply(self) -> bytes:
        """Taken only when it is needed, so that a request that writes nothing uses none up."""
        return self._next_reply() or b" " * self._repeats

    def logits(self, row: int) -> Logits:
        if self._logits is None:
            self._logits = np.zeros(SIZE, np.float32)
            self._logits[self._wanted()] = _CERTAIN
        return self._logits

    def pick(self, row: int) -> int:
        logits, self._logits = self._logits, None
        if logits is not None and logits.max() > max(logits[self._wanted()], 0):
            # A caller's processor prefers another token, which takes this one's place.
            self._position += 1
            return int(logits.argmax())
        return self._advance(lambda token: logits is None or bool(logits[token] > -np.inf))

    def accept(self, token: int) -> None:
        self._advance(lambda candidate: candidate == token)

    def interrupt(self, tokens: list[int]) -> None:
        closer = bytes(tokens).strip()
        found = self._reply.find(closer, max(0, self._position - len(closer)))
        self._position, self._logits = len(self._reply) if found < 0 else found + len(closer), None

    def _wanted(self) -> int:
        if self._repeats:
            self._position %= len(self._reply)
        return self._reply[self._position] if self._position < len(self._reply) else END

    def _advance(self, allowed: Callable[[int], bool]) -> int:
        while not allowed(wanted := self._wanted()) and wanted != END and wanted in _SPACES:
            self._position += 1
        if allowed(wanted):
            self._position, self._added_space = self._position + 1, False
            return wanted
        space = next(filter(allowed, _SPACES), None)
        if wanted == END and space is not None and self._position < self._least:
            self._position += 1
            return space
        if space is None or self._added_space:
            raise CallboardError(
                f"the scripted reply breaks the request's constraint at byte {self._position}"
            )
        self._added_space = True
        return space


class Preference(Recital):
    """Lets any label be written, and finds likely only what agrees with the reply."""

    def accept(self, token: int) -> None:
        self._position, self._logits = self._position + 1, None
