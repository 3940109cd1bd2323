"""llama-server's `/completion` and `/infill`."""

from collections import Counter, defaultdict
from typing import Annotated, Any

import msgspec

from ..events import Delta, Done, Failed, Finished, Logprob, Progress
from ..replies import Choice, Reply
from ..requests import Complete, Generation, Infill, JsonObject, Name
from .constraints import read_format
from .encoding import OneByOne, Pieces, data_event
from .errors import STATUSES, llama_error
from .fields import Body, RequestBuilder
from .options import read_generation
from .server_info import generation_settings
from .timings import Stopwatch, timings
from .translation import StreamTranslation

_ResponseFields = Annotated[list[Name], msgspec.Meta(max_length=64)]


class _IndentGuard:
    """`n_indent`: a choice ends at the first line after its first that is indented less."""

    def __init__(self, least: int) -> None:
        self._least = least
        self._indent = least
        self.tripped = False

    def keep(self, text: str) -> str:
        for position, character in enumerate(text):
            if character in " \t":
                self._indent += 1
            elif self._indent < self._least:
                self.tripped = True
                return text[:position]
            elif character == "\n":
                self._indent = 0
        return text


class LlamaCompletion(StreamTranslation):
    id_prefix = "cmpl-"
    request: Generation  # type: ignore[assignment]

    def read_prompt(self, body: Body) -> RequestBuilder[Any]:
        builder = RequestBuilder(Complete, self.context.id)
        builder.require(body, "prompt")
        return builder

    def read(self, body: Body) -> RequestBuilder[Any]:
        builder = self.read_prompt(body)
        read_generation(body, builder, "n_predict")
        read_format(builder, body.child("response_format"))
        builder.set("logprobs", body.get("n_probs", int) or None, "n_probs")
        self._shows_tokens = body.flag("return_tokens")
        self._fields = body.get("response_fields", _ResponseFields)
        self._least_indent = body.get("n_indent", int) or 0
        self._guards: defaultdict[int, _IndentGuard] = defaultdict(lambda: _IndentGuard(self._least_indent))
        self._generated: Counter[int] = Counter()
        self._stopwatch = Stopwatch(body, builder, self.context.clock)
        return builder

    def trimmed(self, delta: Delta) -> Delta:
        if self._least_indent <= 0:
            return delta
        guard = self._guards[delta.index]
        if guard.tripped:
            return Delta(id=delta.id, index=delta.index)
        text = guard.keep(delta.text)
        if guard.tripped:
            self.satisfied = sum(each.tripped for each in self._guards.values()) == self.choices
        return msgspec.structs.replace(delta, text=text)

    def whole(self, reply: Reply) -> object:
        choices = reply.choices
        return self._whole_choice(choices[0]) if len(choices) == 1 else OneByOne(self._whole_choice, choices)

    def on_progress(self, progress: Progress) -> Pieces:
        figures = self._stopwatch.progress(progress)
        if not self._stopwatch.shows_progress:
            return ()
        chunk = {"index": progress.index, "content": "", "tokens": [], "stop": False}
        return data_event({**chunk, "prompt_progress": figures})

    def on_delta(self, delta: Delta) -> Pieces:
        if not (delta.text or delta.tokens):
            return ()
        self._generated[delta.index] += len(delta.tokens)
        chunk = {"index": delta.index, **self._content(delta), "stop": False}
        chunk["tokens_predicted"] = self._generated[delta.index]
        if self._stopwatch.shows_timings:
            chunk["timings"] = self._stopwatch.timings_after(delta)
        return data_event(chunk)

    def on_finished(self, end: Finished) -> Pieces:
        return data_event(self._result(end, {"content": "", "tokens": []}))

    def on_done(self, done: Done) -> Pieces:
        return ()

    def on_failed(self, failure: Failed) -> Pieces:
        return data_event(llama_error(failure, STATUSES[failure.code]))

    def _whole_choice(self, choice: Choice) -> JsonObject:
        return self._result(choice, self._content(choice))

    def _content(self, part: Choice | Delta) -> JsonObject:
        content: JsonObject = {
            "content": part.text,
            "tokens": part.tokens if self.streaming or self._shows_tokens else [],
        }
        if part.logprobs:
            content["completion_probabilities"] = OneByOne(_with_alternatives, part.logprobs)
        return content

    def _result(self, end: Choice | Finished, content: JsonObject) -> JsonObject:
        model, usage = self.context.model, end.usage
        stopped = end.finish_reason == "stop" and not self._guards[end.index].tripped
        result = {
            "id": self.context.id,
            "index": end.index,
            **content,
            "stop": True,
            "stop_type": ("word" if end.stop_string else "eos") if stopped else "limit",
            "stopping_word": end.stop_string or "",
            "truncated": not stopped and usage.prompt_tokens + usage.completion_tokens >= model.max_length,
            "model": model.name,
            "tokens_predicted": usage.completion_tokens,
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_cached": usage.cached_tokens,
            "generation_settings": generation_settings(model, self.request),
            "timings": timings(usage),
        }
        return _selected(result, self._fields) if self._fields else result


class LlamaInfill(LlamaCompletion):
    def read_prompt(self, body: Body) -> RequestBuilder[Any]:
        builder = RequestBuilder(Infill, self.context.id)
        # Editors send the cursor's own line as `prompt`, which llama-server puts at the end of the prefix.
        builder.set(
            "prefix", body.need("input_prefix", str) + (body.get("prompt", str) or ""), "input_prefix"
        )
        builder.require(body, "suffix", "input_suffix")
        files = [
            {"filename": file.get("filename", str) or "tmp", "text": file.need("text", str)}
            for file in body.children("input_extra")
        ]
        builder.set("extra", files, "input_extra")
        return builder


def _token(entry: Logprob) -> JsonObject:
    return {"id": entry.token, "token": entry.text, "bytes": entry.bytes, "logprob": entry.logprob}


def _with_alternatives(entry: Logprob) -> JsonObject:
    return {**_token(entry), "top_logprobs": [_token(each) for each in entry.top]}


def _selected(result: JsonObject, paths: list[str]) -> JsonObject:
    """`response_fields`: a path such as `timings/prompt_n` is the key of its value, and a wrong one is skipped."""
    selected = {}
    for path in paths:
        value: Any = result
        for key in path.split("/", 2):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            selected[path] = value
    return selected
