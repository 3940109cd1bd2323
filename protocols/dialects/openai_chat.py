"""OpenAI's chat completions."""

from typing import Any

from ..errors import InvalidRequestError
from ..events import Delta, Logprob, ModelInfo, ToolCall
from ..replies import Choice
from ..requests import Chat, JsonObject
from .conversation import read_chat_options, without_billing_header
from .encoding import OneByOne
from .fields import Body, RequestBuilder, unsupported
from .openai_choices import OpenAIChoices

_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "functions": ([],),
    "function_call": ("none",),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
    "moderation": (),
    "echo": (False,),
    "reasoning_format": ("auto", "deepseek"),
}


def read_conversation(body: Body, builder: RequestBuilder[Chat], model: ModelInfo) -> None:
    """The fields that decide the prompt. Messages and tools already have the native shape."""
    body.refuse(_UNSUPPORTED)
    builder.require(body, "messages")
    messages = builder.values["messages"]
    if messages and messages[0].get("role") in ("system", "developer"):
        messages[0] = messages[0] | {"content": without_billing_header(messages[0].get("content"))}
    for field in ("tools", "tool_choice", "parallel_tool_calls"):
        builder.take(body, field)
    read_chat_options(body, builder, model)
    if body.get("add_generation_prompt", bool) is False and not body.flag("continue_final_message"):
        raise unsupported("add_generation_prompt", "it may be false only with `continue_final_message`")


def token_logprob(entry: Logprob) -> JsonObject:
    top = [{"token": each.text, "logprob": each.logprob, "bytes": each.bytes} for each in entry.top]
    return {"token": entry.text, "logprob": entry.logprob, "bytes": entry.bytes, "top_logprobs": top}


class ChatCompletion(OpenAIChoices):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def read(self, body: Body) -> RequestBuilder[Any]:
        builder = RequestBuilder(Chat, self.context.id)
        read_conversation(body, builder, self.context.model)
        self.read_options(body, builder)
        builder.take(body, "pin")
        if body.flag("pin") and not self.streaming:
            raise InvalidRequestError(
                "needs `stream`, since it lasts as long as the response is open", path="pin"
            )
        alternatives = body.get("top_logprobs", int) or 0
        self._shows_logprobs = body.flag("logprobs")
        if self._shows_logprobs:
            builder.set("logprobs", alternatives, "top_logprobs")
        elif alternatives:
            raise InvalidRequestError("needs `logprobs` to be true", path="top_logprobs")
        self._introduced: set[int] = set()
        return builder

    def whole_choice(self, choice: Choice) -> JsonObject:
        content = choice.text or (None if choice.tool_calls else "")
        message: JsonObject = {"role": "assistant", "content": content, "refusal": None}
        if choice.reasoning:
            message["reasoning_content"] = choice.reasoning
        if choice.tool_calls:
            message["tool_calls"] = [_call(call) for call in choice.tool_calls]
        logprobs = _logprobs(choice.logprobs) if self._shows_logprobs else None
        return {"index": choice.index, "message": message, "logprobs": logprobs}

    def chunk_choice(self, delta: Delta) -> JsonObject:
        change: JsonObject = {}
        # Benchmarks time the first chunk, so the role waits for something to go with.
        if delta.index not in self._introduced:
            self._introduced.add(delta.index)
            change = {"role": "assistant", "content": None if delta.tool_calls else ""}
        if delta.text:
            change["content"] = delta.text
        if delta.reasoning:
            change["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            change["tool_calls"] = [_call_piece(piece) for piece in delta.tool_calls]
        logprobs = _logprobs(delta.logprobs) if delta.logprobs else None
        return {"index": delta.index, "delta": change, "logprobs": logprobs, "finish_reason": None}


def _logprobs(entries: list[Logprob]) -> JsonObject:
    return {"content": OneByOne(token_logprob, entries), "refusal": None}


def _call(call: ToolCall) -> JsonObject:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _call_piece(piece: ToolCall) -> JsonObject:
    """Clients join every string of the pieces, so only the first has the id, the type and the name."""
    return {
        "index": piece.index,
        **(_call(piece) if piece.id else {"function": {"arguments": piece.arguments}}),
    }
