"""OpenAI's `/v1/embeddings` and llama-server's `/embedding`."""

import struct
from base64 import b64encode
from typing import Any

from ..errors import InvalidRequestError
from ..replies import Choice, Reply
from ..requests import Embed, JsonObject
from .encoding import OneByOne
from .fields import Body, RequestBuilder
from .options import read_scheduling
from .translation import ReplyTranslation

# Fields of llama-server, vLLM, SGLang, TEI, Cohere, Jina and Voyage that would change the vectors.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("task", "instruction"), (None, "")),
    **dict.fromkeys(("truncate_prompt_tokens", "lora_path", "embed_overrides"), ()),
    **dict.fromkeys(("stream", "late_chunking", "return_multivector"), (False,)),
    **dict.fromkeys(("truncation_side", "truncation_direction"), ("right", "Right")),
    **dict.fromkeys(("output_dtype", "embedding_type"), ("float",)),
    "embedding_types": (["float"],),
    "embed_dtype": ("float32",),
    "endianness": ("little", "native"),
    "add_special_tokens": (True,),
    "embd_normalize": (2, -1),
    "lora": ([],),
}


class Embeddings(ReplyTranslation):
    id_prefix = "embd-"

    def read(self, body: Body) -> RequestBuilder[Any]:
        body.refuse(_UNSUPPORTED)
        builder = RequestBuilder(Embed, self.context.id)
        read_scheduling(body, builder)
        key = body.alias("input", "content")
        given = body.need_items(key, str | list[Any])
        if isinstance(given, list) and isinstance(given[0], int):
            given = [body.need(key, list[int])]
        builder.set("inputs", [given] if isinstance(given, str) else given, key)
        builder.set("normalize", body.raw("embd_normalize") != -1)
        builder.take(body, "normalize", "normalize", "normalized", "use_activation")
        builder.take(body, "truncate")
        builder.take(body, "dimensions", "dimensions", "output_dimension")
        builder.take(body, "input_type", "input_type", "prompt_name")
        self._format = body.get("encoding_format", str) or "float"
        if self._format not in ("float", "base64"):
            raise InvalidRequestError(
                f"must be float or base64, not {self._format[:40]!r}", path="encoding_format"
            )
        return builder

    def whole(self, reply: Reply) -> object:
        tokens = reply.usage.prompt_tokens
        usage: JsonObject = {"prompt_tokens": tokens, "total_tokens": tokens}
        return self.listing(data=OneByOne(self.entry, reply.choices), usage=usage)

    def entry(self, choice: Choice) -> JsonObject:
        return {
            "object": "embedding",
            "index": choice.index,
            "embedding": self.encoded(choice.embedding or []),
        }

    def encoded(self, vector: list[float]) -> list[float] | str:
        if self._format == "float":
            return vector
        return b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


class LlamaEmbeddings(Embeddings):
    def whole(self, reply: Reply) -> object:
        return OneByOne(self.entry, reply.choices)

    def entry(self, choice: Choice) -> JsonObject:
        # The shape has room for a vector for each token. A pooled input has one.
        return {"index": choice.index, "embedding": [self.encoded(choice.embedding or [])]}
