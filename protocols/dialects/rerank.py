"""`/v1/rerank` as llama-server has it: Jina's shape for `documents`, and a bare list for `texts`."""

import math
from typing import Any

from ..replies import Reply
from ..requests import Count, JsonObject, Rerank
from .fields import Body, RequestBuilder
from .options import read_scheduling
from .translation import ReplyTranslation

# Fields of vLLM, SGLang, TEI and Cohere that would change the scores.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("instruct", "instruction"), (None, "")),
    **dict.fromkeys(("max_tokens_per_doc", "max_tokens_per_query"), (None, 0)),
    **dict.fromkeys(("truncation_side", "truncation_direction"), ("right", "Right")),
    "truncate_prompt_tokens": (),
    "chat_template_kwargs": ({},),
    "rank_fields": ([], ["text"]),
}


class Reranking(ReplyTranslation):
    id_prefix = "rerank-"
    request: Rerank

    def read(self, body: Body) -> RequestBuilder[Any]:
        body.refuse(_UNSUPPORTED)
        builder = RequestBuilder(Rerank, self.context.id)
        read_scheduling(body, builder)
        builder.set("query", _text(body.need("query", str | JsonObject), "query"))
        key = body.alias("documents", "texts")
        documents = body.need_items(key, list[str | JsonObject])
        builder.set(
            "documents", [_text(each, f"{key}[{index}]") for index, each in enumerate(documents)], key
        )
        builder.take(body, "truncate")
        self._bare = key == "texts"
        self._top_n = body.get(body.alias("top_n", "top_k"), Count)
        self._sigmoid = body.flag("use_activation") or body.get("raw_scores", bool) is False
        self._shows_text = body.flag(body.alias("return_documents", "return_text"))
        return builder

    def whole(self, reply: Reply) -> object:
        best = sorted(reply.choices, key=lambda choice: -(choice.score or 0.0))[: self._top_n]
        results = [self._result(choice.index, choice.score) for choice in best]
        if self._bare:
            return results
        tokens = reply.usage.prompt_tokens
        return self.listing(results=results, usage={"prompt_tokens": tokens, "total_tokens": tokens})

    def _result(self, index: int, score: float | None) -> JsonObject:
        if self._sigmoid and score is not None:
            # The logistic function, in a form that cannot overflow.
            score = (1 + math.tanh(score / 2)) / 2
        text = {"text": self.request.documents[index]} if self._shows_text else {}
        if self._bare:
            return {"index": index, "score": score, **text}
        return {"index": index, "relevance_score": score, **({"document": text} if text else {})}


def _text(given: str | JsonObject, place: str) -> Any:
    if isinstance(given, str):
        return given
    holder = Body(given, place)
    holder.refuse({"image": ()})
    return holder.need("text", str)
