"""The envelope that OpenAI's completions and chat completions share."""

from abc import abstractmethod
from typing import Any, ClassVar

from ..events import Accepted, Delta, Done, Failed, Finished, FinishReason, Progress, Usage
from ..replies import Choice, Reply
from ..requests import JsonObject
from .constraints import read_format
from .encoding import OneByOne, Pieces, data_event
from .errors import STATUSES, openai_error
from .fields import Body, RequestBuilder, unsupported
from .options import read_generation
from .server_info import fingerprint
from .timings import Stopwatch, timings
from .translation import StreamTranslation


def _finish_reason(reason: FinishReason) -> str:
    return reason if reason in ("stop", "tool_calls") else "length"


def openai_usage(usage: Usage) -> JsonObject:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


class OpenAIChoices(StreamTranslation):
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    @abstractmethod
    def whole_choice(self, choice: Choice) -> JsonObject: ...

    @abstractmethod
    def chunk_choice(self, delta: Delta) -> JsonObject: ...

    def empty_choice(self, index: int) -> JsonObject:
        return self.chunk_choice(Delta(id=self.context.id, index=index))

    def read_options(self, body: Body, builder: RequestBuilder[Any]) -> None:
        read_generation(body, builder, "max_completion_tokens")
        read_format(builder, body.child("response_format"))
        if body.get("best_of", int) not in (None, 1, builder.values.get("n")):
            raise unsupported("best_of", "leave it out, or make it equal to `n`")
        self._shows_usage = body.child("stream_options").flag("include_usage")
        self._stopwatch = Stopwatch(body, builder, self.context.clock)
        self._envelope: JsonObject = {
            "id": self.context.id,
            "object": self.chunk_object if self.streaming else self.whole_object,
            "created": self.context.created,
            "model": self.context.model.name,
            "system_fingerprint": fingerprint(self.context.model),
        }

    def accept(self, accepted: Accepted) -> None:
        super().accept(accepted)
        self._envelope |= self.dropped

    def whole(self, reply: Reply) -> JsonObject:
        return {
            **self._envelope,
            "choices": OneByOne(self._finished_choice, reply.choices),
            "usage": openai_usage(reply.usage),
            "timings": timings(reply.usage),
        }

    def on_progress(self, progress: Progress) -> Pieces:
        figures = self._stopwatch.progress(progress)
        if not self._stopwatch.shows_progress:
            return ()
        return self._chunk(self.empty_choice(progress.index), prompt_progress=figures)

    def on_delta(self, delta: Delta) -> Pieces:
        extras = {"timings": self._stopwatch.timings_after(delta)} if self._stopwatch.shows_timings else {}
        if not (delta.text or delta.reasoning or delta.tool_calls or delta.logprobs):
            return ()
        return self._chunk(self.chunk_choice(delta), **extras)

    def on_finished(self, end: Finished) -> Pieces:
        choice = {**self.empty_choice(end.index), "finish_reason": _finish_reason(end.finish_reason)}
        return self._chunk(choice, timings=timings(end.usage))

    def on_done(self, done: Done) -> Pieces:
        usage = {
            **self._envelope,
            "choices": [],
            "usage": openai_usage(done.usage),
            "timings": timings(done.usage),
        }
        return [*(data_event(usage) if self._shows_usage else ()), b"data: [DONE]\n\n"]

    def on_failed(self, failure: Failed) -> Pieces:
        return data_event(openai_error(failure, STATUSES[failure.code]))

    def _finished_choice(self, choice: Choice) -> JsonObject:
        return {**self.whole_choice(choice), "finish_reason": _finish_reason(choice.finish_reason)}

    def _chunk(self, choice: JsonObject, **extras: object) -> Pieces:
        return data_event({**self._envelope, "choices": [choice], **extras})
