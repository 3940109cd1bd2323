"""Anthropic's messages."""

from typing import Any

from ..events import Done, Failed, Finished, Logprob, Tokenized, Usage
from ..replies import Choice, Reply
from ..requests import Chat, JsonObject
from .anthropic_input import read_conversation
from .constraints import read_format
from .encoding import Pieces, named_event
from .errors import STATUSES, anthropic_error
from .fields import Body, RequestBuilder
from .llama_tokens import ChatTokenization
from .options import only_one_choice, read_generation
from .parts import Events, Part, PartsTranslation

_STOP_REASONS = {"stop": "end_turn", "tool_calls": "tool_use"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class AnthropicMessage(PartsTranslation):
    id_prefix = "msg_"

    def read(self, body: Body) -> RequestBuilder[Any]:
        builder = RequestBuilder(Chat, self.context.id)
        read_conversation(body, builder, self.context.model)
        read_generation(body, builder)
        only_one_choice(builder)
        form = body.child("output_config").child("format")
        read_format(builder, form, body.child("output_format"), body.child("response_format"))
        if "timeout" not in builder.values and (minutes := body.get("server_timeout_minutes", float)):
            builder.set("timeout", minutes * 60, "server_timeout_minutes")
        return builder

    def whole(self, reply: Reply) -> JsonObject:
        self.add_whole(reply.choices[0])
        blocks = [_block(part, part.text) for part in self.parts]
        return {**self._message(reply.usage), "content": blocks, **self._ending(reply.choices[0])}

    def opening(self) -> Events:
        yield {"type": "message_start", "message": self._message(Usage(prompt_tokens=self.prompt_tokens))}

    def open_part(self, part: Part) -> Events:
        yield {"type": "content_block_start", "index": part.position, "content_block": _block(part, "")}

    def extend_part(self, part: Part, text: str, logprobs: list[Logprob]) -> Events:
        if part.kind == "call" and not next(filter(None, map(str.strip, part.pieces)), "{").startswith("{"):
            return
        kind, key = _DELTAS[part.kind]
        yield {"type": "content_block_delta", "index": part.position, "delta": {"type": kind, key: text}}

    def close_part(self, part: Part) -> Events:
        yield {"type": "content_block_stop", "index": part.position}

    def on_finished(self, end: Finished) -> Pieces:
        ending: JsonObject = {"type": "message_delta", "delta": self._ending(end), "usage": _usage(end.usage)}
        return self.emit(iter([*self.close_last_part(), ending]))

    def on_done(self, done: Done) -> Pieces:
        return named_event({"type": "message_stop"})

    def on_failed(self, failure: Failed) -> Pieces:
        return named_event(anthropic_error(failure, STATUSES[failure.code]))

    def _ending(self, end: Choice | Finished) -> JsonObject:
        reason = self._stop_reason(end)
        return {
            "stop_reason": reason,
            "stop_sequence": end.stop_string if reason == "stop_sequence" else None,
        }

    def _stop_reason(self, end: Choice | Finished) -> str:
        if end.constraint_failed:
            return "schema_enforcement_failed"
        length = end.usage.prompt_tokens + end.usage.completion_tokens
        # An answer for which old turns were dropped may pass the context's length, and then meet its own limit.
        met_its_limit = (
            isinstance(self.request, Chat) and end.usage.completion_tokens == self.request.max_tokens
        )
        if end.finish_reason == "length" and length >= self.context.model.max_length and not met_its_limit:
            return "model_context_window_exceeded"
        # The SDKs make an object of half the arguments, and under `tool_use` a client would run that.
        if any(part.is_broken_call for part in self.parts):
            return "max_tokens"
        if end.finish_reason == "stop" and end.stop_string is not None:
            return "stop_sequence"
        return _STOP_REASONS.get(end.finish_reason, "max_tokens")

    def _message(self, usage: Usage) -> JsonObject:
        return {
            "id": self.context.id,
            "type": "message",
            "role": "assistant",
            "model": self.context.model.name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(usage),
            **self.dropped,
        }


class AnthropicTokenCount(ChatTokenization):
    read_chat = read_conversation

    def whole(self, result: Tokenized) -> JsonObject:
        return {"input_tokens": len(result.tokens)}


def _block(part: Part, text: str) -> JsonObject:
    if part.kind == "text":
        return {"type": "text", "text": text}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    # The field must hold an object, even for a call that was cut short.
    arguments = (part.arguments if text else None) or {}
    return {"type": "tool_use", "id": part.call.id, "name": part.call.name, "input": arguments}


def _usage(usage: Usage) -> JsonObject:
    # Here the cached tokens are not among the input tokens: clients add them up.
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        "cache_miss": usage.cache_miss and usage.cache_miss.to_dict(),
    }
