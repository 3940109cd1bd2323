"""llama-server's `/tokenize`, `/detokenize` and `/apply-template`."""

from collections.abc import Callable
from typing import Any, ClassVar

from ..events import ModelInfo, Tokenized
from ..requests import Chat, Detokenize, JsonObject, Tokenize
from .encoding import OneByOne
from .fields import Body, RequestBuilder
from .openai_chat import read_conversation
from .options import read_length
from .translation import TokenTranslation


class ChatTokenization(TokenTranslation):
    """A route that counts or shows a conversation's prompt. The answer's length decides how much `truncate` drops."""

    read_chat: ClassVar[Callable[[Body, RequestBuilder[Chat], ModelInfo], object]]
    length_keys: ClassVar[tuple[str, ...]] = ()

    def read(self, body: Body) -> RequestBuilder[Any]:
        chat = RequestBuilder(Chat, self.context.id)
        type(self).read_chat(body, chat, self.context.model)
        read_length(body, chat, *self.length_keys)
        builder = RequestBuilder(Tokenize, self.context.id)
        builder.set("input", chat.build())
        builder.names, builder.origins = chat.names, chat.origins
        return builder


class Tokenization(TokenTranslation):
    def read(self, body: Body) -> RequestBuilder[Any]:
        builder = RequestBuilder(Tokenize, self.context.id)
        # The second name of each is vLLM's.
        key = body.alias("content", "prompt")
        builder.set("input", body.need(key, str), key)
        builder.take(body, "add_special", "add_special", "add_special_tokens")
        builder.take(body, "parse_special")
        self._shows_pieces = body.flag("with_pieces")
        return builder

    def whole(self, result: Tokenized) -> JsonObject:
        if not self._shows_pieces:
            return {"tokens": result.tokens, "count": len(result.tokens)}
        return {"tokens": OneByOne(_with_piece, zip(result.tokens, result.pieces, strict=True))}


class Detokenization(TokenTranslation):
    def read(self, body: Body) -> RequestBuilder[Any]:
        builder = RequestBuilder(Detokenize, self.context.id)
        builder.require(body, "tokens")
        return builder

    def whole(self, result: Tokenized) -> JsonObject:
        return {"content": result.text}


class TemplateApplication(ChatTokenization):
    read_chat = read_conversation
    length_keys = ("max_completion_tokens",)

    def whole(self, result: Tokenized) -> JsonObject:
        return {"prompt": result.text}


class ChatRendering(TemplateApplication):
    """vllm-router asks for a chat's tokens here, and without them cannot route by cache."""

    def whole(self, result: Tokenized) -> JsonObject:
        return {"token_ids": result.tokens}


class ChatTokenCount(TemplateApplication):
    def whole(self, result: Tokenized) -> JsonObject:
        return {"object": "response.input_tokens", "input_tokens": len(result.tokens)}


def _with_piece(pair: tuple[int, bytes]) -> JsonObject:
    token, piece = pair
    return {"id": token, "piece": _text_or_bytes(piece)}


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
