"""OpenAI's responses, without state."""

from itertools import count
from typing import Any

from msgspec import Raw, json

from ..events import Done, Failed, Finished, FinishReason, Logprob, Tokenized, Usage
from ..replies import Reply
from ..requests import Chat, JsonObject
from .constraints import read_format
from .encoding import OneByOne, Pieces, named_event
from .errors import STATUSES, openai_error
from .fields import Body, RequestBuilder
from .llama_tokens import ChatTokenization
from .openai_chat import token_logprob
from .options import only_fills_cache, only_one_choice, read_generation
from .parts import Events, Part, PartsTranslation
from .responses_input import read_conversation
from .responses_settings import settings_used

_ITEM_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_STREAMS = {
    # OpenAI and Open Responses name the events of raw reasoning differently, and agree on those of a summary.
    "reasoning": "response.reasoning_summary_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}
_PART_EVENTS = {"reasoning": "response.reasoning_summary_part", "text": "response.content_part"}
_PART_INDEXES = {"reasoning": "summary_index", "text": "content_index"}


class OpenAIResponse(PartsTranslation):
    id_prefix = "resp_"

    def read(self, body: Body) -> RequestBuilder[Any]:
        builder = RequestBuilder(Chat, self.context.id)
        read = read_conversation(body, builder, self.context.model)
        self._tools = read.tools
        read_generation(body, builder, "max_output_tokens")
        only_one_choice(builder)
        read_format(builder, read.form)
        alternatives = body.get("top_logprobs", int) or 0
        if alternatives or "message.output_text.logprobs" in (body.get("include", list[str]) or ()):
            builder.set("logprobs", alternatives, "top_logprobs")
        self._echo = settings_used(body, read, builder.values, self.context.model)
        # The request shares the text of `instructions`. The rest takes far less memory as JSON.
        for key, value in self._echo.items():
            if not (key == "instructions" and isinstance(value, str)):
                self._echo[key] = Raw(encoded := json.encode(value))
                self.kept_bytes += len(encoded)
        self._numbers = count()
        self._status = "in_progress"
        self._only_fills_cache = only_fills_cache(body)
        self._began = self.context.clock()
        return builder

    def whole(self, reply: Reply) -> JsonObject:
        self.add_whole(reply.choices[0])
        self._status = self._status_after(reply.finish_reason)
        return self._response(self._status, reply.usage)

    def encoded(self, event: JsonObject) -> Pieces:
        return named_event({**event, "sequence_number": next(self._numbers)})

    def opening(self) -> Events:
        for kind in ("response.created", "response.in_progress"):
            yield {"type": kind, "response": self._response("in_progress")}

    def open_part(self, part: Part) -> Events:
        item = self._item(part, "in_progress", "", [])
        yield {"type": "response.output_item.added", "output_index": part.position, "item": item}
        if part.kind != "call":
            yield {
                "type": f"{_PART_EVENTS[part.kind]}.added",
                **self._place(part),
                "part": _content(part.kind, "", []),
            }

    def extend_part(self, part: Part, text: str, logprobs: list[Logprob]) -> Events:
        if self._is_custom(part):
            # A custom call's text is inside JSON, and is sent when the JSON is whole.
            return
        event = {"type": f"{_STREAMS[part.kind]}.delta", **self._place(part), "delta": text}
        yield {**event, "logprobs": _logprobs(logprobs)} if part.kind == "text" else event

    def close_part(self, part: Part) -> Events:
        item, place = self._finished_item(part), self._place(part)
        done = {"type": f"{_STREAMS[part.kind]}.done", **place}
        if self._is_custom(part):
            yield {"type": "response.custom_tool_call_input.delta", **place, "delta": item["input"]}
            yield {"type": "response.custom_tool_call_input.done", **place, "input": item["input"]}
        elif part.kind == "call":
            yield {**done, "name": item["name"], "arguments": item["arguments"]}
        else:
            content = item["summary" if part.kind == "reasoning" else "content"][0]
            yield {**done, **{key: content[key] for key in ("text", "logprobs") if key in content}}
            yield {"type": f"{_PART_EVENTS[part.kind]}.done", **place, "part": content}
        yield {"type": "response.output_item.done", "output_index": part.position, "item": item}

    def on_finished(self, end: Finished) -> Pieces:
        self._status = self._status_after(end.finish_reason)
        return self.emit(self.close_last_part())

    def on_done(self, done: Done) -> Pieces:
        event = {"type": f"response.{self._status}", "response": self._response(self._status, done.usage)}
        return self.emit(iter([event]))

    def on_failed(self, failure: Failed) -> Pieces:
        self._status = "incomplete"
        error = {"code": "server_error", "message": failure.message}
        # The specification has the fields at the top, but it takes a nested `error` to make the SDK raise.
        nested = openai_error(failure, STATUSES[failure.code])
        events: list[JsonObject] = [
            {"type": "error", **error, "param": failure.path or None, **nested},
            {
                "type": "response.failed",
                "response": {**self._response("failed", failure.usage), "error": error},
            },
        ]
        return self.emit(iter(events))

    def _status_after(self, reason: FinishReason) -> str:
        whole = reason in ("stop", "tool_calls") or (self._only_fills_cache and reason == "length")
        return "completed" if whole else "incomplete"

    def _response(self, status: str, usage: Usage | None = None) -> JsonObject:
        now = self.context.created + int(self.context.clock() - self._began)
        return {
            "id": self.context.id,
            "object": "response",
            "created_at": self.context.created,
            "completed_at": now if status == "completed" else None,
            "model": self.context.model.name,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [self._finished_item(part) for part in self.parts] if usage else [],
            "usage": _usage(usage) if usage else None,
            **self._echo,
            **self.dropped,
        }

    def _item_id(self, part: Part) -> str:
        return f"{_ITEM_PREFIXES[part.kind]}_{self.context.id.removeprefix(self.id_prefix)}{part.position}"

    def _place(self, part: Part) -> JsonObject:
        place = {"item_id": self._item_id(part), "output_index": part.position}
        return place if part.kind == "call" else {**place, _PART_INDEXES[part.kind]: 0}

    def _finished_item(self, part: Part) -> JsonObject:
        cut_short = part.is_broken_call or (self._status == "incomplete" and part is self.parts[-1])
        content = [] if part.kind == "call" else [_content(part.kind, part.text, part.logprobs)]
        return self._item(part, "incomplete" if cut_short else "completed", part.text, content)

    def _item(self, part: Part, status: str, arguments: str, content: list[JsonObject]) -> JsonObject:
        item = {"id": self._item_id(part), "status": status}
        if part.kind == "call":
            return {**item, **self._call(part, arguments)}
        if part.kind == "reasoning":
            raw = [{**each, "type": "reasoning_text"} for each in content]
            return {**item, "type": "reasoning", "summary": content, "content": raw}
        return {**item, "type": "message", "role": "assistant", "content": content}

    def _is_custom(self, part: Part) -> bool:
        return part.kind == "call" and self._tools.callee(part.call.name).custom

    def _call(self, part: Part, arguments: str) -> JsonObject:
        callee = self._tools.callee(part.call.name)
        call = {"call_id": part.call.id, "name": callee.name}
        if callee.namespace:
            call["namespace"] = callee.namespace
        if not callee.custom:
            return {"type": "function_call", **call, "arguments": arguments}
        text = (part.arguments or {}).get("input") if arguments else ""
        return {"type": "custom_tool_call", **call, "input": text if isinstance(text, str) else arguments}


class ResponseTokenCount(ChatTokenization):
    read_chat = read_conversation
    length_keys = ("max_output_tokens",)

    def whole(self, result: Tokenized) -> JsonObject:
        return {"object": "response.input_tokens", "input_tokens": len(result.tokens)}


def _content(kind: str, text: str, logprobs: list[Logprob]) -> JsonObject:
    if kind == "reasoning":
        return {"type": "summary_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": _logprobs(logprobs)}


def _logprobs(entries: list[Logprob]) -> OneByOne:
    return OneByOne(token_logprob, entries)


def _usage(usage: Usage) -> JsonObject:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
