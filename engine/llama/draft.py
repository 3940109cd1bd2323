"""Speculative decoding with a draft model: a second, smaller model proposes tokens greedily."""

from callboard.protocols.errors import ModelError

from ..backend import Row
from ..cache.prefix_tree import common_length
from ..step.speculation import Guess
from ..vocabulary import Vocabulary
from .context import LlamaContext
from .sizing import Examined

MAX_DRAFT = 8
# A long prompt is read over several steps, so that no stream stalls for it.
_CATCH_UP_TOKENS = 64
# Models of one family pad their vocabularies to different sizes.
_MAX_PADDING = 1024


def check_draft(target: Vocabulary, examined: Examined, draft: Vocabulary) -> None:
    """Raises unless the `examined` model, with the vocabulary `draft`, can draft for the vocabulary `target`."""
    _check_vocabularies(target, draft)
    if examined.kind.pooling is not None:
        raise ModelError(f"{examined.model.path} does not generate text, so it cannot be a draft model")
    if examined.kind.memory not in ("attention", "sliding_window"):
        raise ModelError("a draft model has to take tokens back, which recurrent state cannot")


def _check_vocabularies(target: Vocabulary, draft: Vocabulary) -> None:
    sizes = len(target.pieces), len(draft.pieces)
    if abs(sizes[0] - sizes[1]) > _MAX_PADDING:
        raise ModelError(
            f"the draft model's vocabulary has {sizes[1]} tokens, but the model's has {sizes[0]}"
        )
    for token, (ours, theirs) in enumerate(zip(target.pieces, draft.pieces, strict=False)):
        if ours != theirs and ours and theirs and not (token in target.control and token in draft.control):
            raise ModelError(
                f"the draft model's vocabulary differs: token {token} is {theirs!r}, not {ours!r}"
            )


class ModelDrafter:
    """Drafts in a context of its own, where each slot's sequence is kept in step with the main model's."""

    def __init__(self, context: LlamaContext, vocab_size: int, max_length: int) -> None:
        self.context = context
        self._vocab_size = vocab_size
        self._max_length = max_length
        self._held: dict[int, list[int]] = {}
        self._reading = False
        # Not zero, which would say that drafts are free.
        self.seconds_per_token = 1e-6

    def guess(self, slot: int, tokens: list[int]) -> Guess | None:
        self._reading = False
        others = sum(len(held) for other, held in self._held.items() if other != slot)
        fits = len(tokens) + MAX_DRAFT <= min(self._max_length, self.context.traits.cells - others)
        return Guess(0, MAX_DRAFT) if fits else None

    def draft(self, slot: int, tokens: list[int], count: int) -> list[int]:
        held = self._held.setdefault(slot, [])
        del held[min(common_length(held, tokens), len(tokens) - 1) :]
        self.context.truncate(slot, len(held))
        if len(tokens) - len(held) > MAX_DRAFT:
            if self._reading:
                return []
            self._reading = True
        known = tokens[len(held) : len(held) + _CATCH_UP_TOKENS]
        # The draft model knows neither an image's rows nor the main model's padding. A wrong guess does no harm.
        pending = [min(max(token, 0), self._vocab_size - 1) for token in known]
        drafted: list[int] = []
        while len(drafted) < count and self._feed(slot, pending):
            held += known
            if len(held) < len(tokens):
                break
            known = pending = [int(self.context.logits(len(pending) - 1)[: self._vocab_size].argmax())]
            drafted += pending
        return drafted

    def forget(self, slot: int) -> None:
        self._held.pop(slot, None)
        self.context.truncate(slot, 0)

    def _feed(self, slot: int, tokens: list[int]) -> bool:
        outcome, seconds = self.context.decode([Row(slot, len(self._held[slot]), tokens, 1)])
        if outcome == "failed":
            self.context.clear()
            self._held.clear()
        elif outcome == "aborted":
            self.forget(slot)
        elif len(tokens) <= 2:
            self.seconds_per_token += (seconds - self.seconds_per_token) / 4
        return outcome == "ok"
