"""OpenAI's completions, which with `suffix` fill in the middle."""

from collections import Counter
from typing import Any

from ..events import Delta, Logprob
from ..replies import Choice
from ..requests import Complete, Infill, JsonObject
from .encoding import OneByOne
from .fields import Body, RequestBuilder, unsupported
from .openai_choices import OpenAIChoices


class Completion(OpenAIChoices):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def read(self, body: Body) -> RequestBuilder[Any]:
        builder = self._infill(body) if body.get("suffix", str) else self._complete(body)
        self.read_options(body, builder)
        # Clients that were written for chat send a boolean.
        logprobs = body.raw("logprobs")
        builder.set("logprobs", (0 if logprobs else None) if isinstance(logprobs, bool) else logprobs)
        self._shows_logprobs = "logprobs" in builder.values
        self._offsets: Counter[int] = Counter()
        return builder

    def _complete(self, body: Body) -> RequestBuilder[Any]:
        builder = RequestBuilder(Complete, self.context.id)
        builder.require(body, "prompt")
        builder.take(body, "echo")
        prompt = builder.values["prompt"]
        if isinstance(prompt, str) or str in map(type, prompt):
            body.refuse({"add_special_tokens": (True,)})
        return builder

    def _infill(self, body: Body) -> RequestBuilder[Any]:
        if body.flag("echo"):
            raise unsupported("echo", "it cannot go with `suffix`")
        builder = RequestBuilder(Infill, self.context.id)
        prompt = body.need("prompt", Any)
        builder.set(
            "prefix", prompt[0] if isinstance(prompt, list) and len(prompt) == 1 else prompt, "prompt"
        )
        builder.take(body, "suffix")
        return builder

    def whole_choice(self, choice: Choice) -> JsonObject:
        logprobs = self._logprobs(choice) if self._shows_logprobs else None
        return {"index": choice.index, "text": choice.text, "logprobs": logprobs}

    def chunk_choice(self, delta: Delta) -> JsonObject:
        logprobs = self._logprobs(delta) if delta.logprobs else None
        return {"index": delta.index, "text": delta.text, "logprobs": logprobs, "finish_reason": None}

    def _logprobs(self, part: Choice | Delta) -> JsonObject:
        offsets = []
        for entry in part.logprobs:
            offsets.append(self._offsets[part.index])
            # A prompt's first token may be one that the tokeniser added, and that the echo leaves out.
            if (
                entry.logprob is not None
                or entry.text != self.context.model.bos_token
                or part.text.startswith(entry.text)
            ):
                self._offsets[part.index] += sum(not 0x80 <= byte < 0xC0 for byte in entry.bytes)
        return {
            "tokens": [_spelling(entry) for entry in part.logprobs],
            "token_logprobs": [entry.logprob for entry in part.logprobs],
            "top_logprobs": OneByOne(_alternatives, part.logprobs),
            "text_offset": offsets,
        }


def _alternatives(entry: Logprob) -> JsonObject | None:
    return None if entry.logprob is None else {_spelling(each): each.logprob for each in (*entry.top, entry)}


def _spelling(entry: Logprob) -> str:
    """This shape has no field for bytes, so a part of a character is written as OpenAI writes it."""
    if "\ufffd" not in entry.text or entry.text.encode() == bytes(entry.bytes):
        return entry.text
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.bytes)
