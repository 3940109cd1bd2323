"""`/v1/classify`, which is Callboard's own: a chat's `messages`, and the `labels` to weigh as its answer."""

import math
from typing import Any

from ..replies import Choice, Reply
from ..requests import Chat, JsonObject
from .fields import Body, RequestBuilder
from .openai_chat import read_conversation
from .openai_choices import openai_usage
from .options import read_scheduling
from .translation import ReplyTranslation


def ranked_labels(choices: list[Choice]) -> list[tuple[int, float]]:
    """Each label's index and its probability among these labels, the likeliest first."""
    scores = [sum(each.logprob or 0.0 for each in choice.logprobs) for choice in choices]
    weights = [math.exp(score - max(scores)) for score in scores]
    return sorted(enumerate(weight / sum(weights) for weight in weights), key=lambda pair: -pair[1])


class Classification(ReplyTranslation):
    id_prefix = "classify-"

    def read(self, body: Body) -> RequestBuilder[Any]:
        builder = RequestBuilder(Chat, self.context.id)
        read_conversation(body, builder, self.context.model)
        read_scheduling(body, builder)
        for field in ("cache_prompt", "cache_salt", "adapter"):
            builder.take(body, field)
        self._labels: list[str] = body.need_items("labels", list[str])
        builder.set("labels", self._labels)
        builder.set("n", len(self._labels), "labels")
        # Nothing is generated, and a label must not be cut short.
        builder.values.pop("max_tokens", None)
        return builder

    def whole(self, reply: Reply) -> JsonObject:
        results = [
            {"index": index, "label": self._labels[index], "probability": probability}
            for index, probability in ranked_labels(reply.choices)
        ]
        return self.listing(results=results, usage=openai_usage(reply.usage), **self.dropped)
