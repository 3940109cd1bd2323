"""Turns a request into tasks: checks, templates, tokens and grammars. Runs on worker threads."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import TypeVar, assert_never

from callboard.protocols.errors import InvalidRequestError
from callboard.protocols.events import ModelInfo, ModelTask, Tokenized
from callboard.protocols.limits import Limits
from callboard.protocols.requests import (
    Chat,
    Complete,
    Detokenize,
    Embed,
    Generation,
    Infill,
    Request,
    Rerank,
    Scheduled,
    Tokenize,
)

from ..chat import ChatPrompt
from ..output.sampling import Samplers
from ..tasks import Callbacks, Task
from ..vocabulary import Vocabulary
from .checks import PromptChecks
from .conversation import Conversations
from .layouts import RerankLayout, infill_prompt
from .validation import is_one_prompt, validated
from .writers import Writers

Item = TypeVar("Item")
Result = TypeVar("Result")

_NO_CALLBACKS = Callbacks()
_CANNOT: dict[ModelTask, str] = {
    "generate": "generate text",
    "infill": "fill in the middle: that needs a generating model with fill-in-the-middle tokens",
    "embed": "make embeddings: that needs an embedding model",
    "rerank": "rerank: that needs a reranking model",
}


class Preparer:
    def __init__(
        self,
        info: ModelInfo,
        vocabulary: Vocabulary,
        samplers: Samplers,
        limits: Limits,
        rerank_layout: RerankLayout | None = None,
    ) -> None:
        self._info = info
        self._vocabulary = vocabulary
        self._limits = limits
        self._rerank_layout = rerank_layout or RerankLayout()
        self._task_ids = count(1)
        self._checks = PromptChecks(info, vocabulary)
        self._conversations = Conversations(info, vocabulary, self._checks)
        self._writers = Writers(info, vocabulary, samplers, self._checks)

    def prepare(
        self, request: Request, arrival: float, callbacks: Callbacks = _NO_CALLBACKS
    ) -> list[Task] | Tokenized:
        request = validated(request, self._limits)
        match request:
            case Complete():
                return self._complete(request, arrival, callbacks)
            case Chat():
                self._require("generate")
                chat = self._conversations.prompt(request)
                return self._generation(request, [chat.tokens], arrival, callbacks, chat)
            case Infill():
                return self._infill(request, arrival, callbacks)
            case Embed():
                self._require("embed")
                inputs = _each(request.inputs, lambda item: self._embedding_input(item, request.truncate))
                return self._pooling(request, inputs, arrival)
            case Rerank():
                self._require("rerank")
                query = self._vocabulary.tokenize(request.query)
                pairs = _each(request.documents, lambda text: self._pair(query, text, request.truncate))
                return self._pooling(request, pairs, arrival)
            case Tokenize() | Detokenize():
                return self._translate(request)
            case _:
                assert_never(request)

    def _complete(self, request: Complete, arrival: float, callbacks: Callbacks) -> list[Task]:
        self._require("generate")
        prompt = request.prompt
        if isinstance(prompt, str) or is_one_prompt(prompt):
            prompts = [self._tokens([prompt] if isinstance(prompt, str) else prompt)]
        else:
            prompts = _each(prompt, lambda item: self._tokens([item]))
        return self._generation(request, prompts, arrival, callbacks)

    def _infill(self, request: Infill, arrival: float, callbacks: Callbacks) -> list[Task]:
        self._require("infill")
        self._checks.refuse_hopeless(len(request.prefix) + len(request.suffix))
        length = self._info.max_length
        room = length - max(1, min(length // 4, length if request.max_tokens is None else request.max_tokens))
        return self._generation(request, [infill_prompt(self._vocabulary, request, room)], arrival, callbacks)

    def _generation(
        self,
        request: Generation,
        prompts: list[list[int]],
        arrival: float,
        callbacks: Callbacks,
        chat: ChatPrompt | None = None,
    ) -> list[Task]:
        info = self._info
        longest = info.max_length - (request.max_tokens != 0)
        _each(prompts, lambda prompt: self._checks.check_length(len(prompt), longest))
        if request.id_slot is not None and request.id_slot >= info.slots:
            raise InvalidRequestError(
                f"`id_slot` is {request.id_slot}, but the slots are 0 to {info.slots - 1}"
            )
        writers_for = self._writers.for_request(request, chat, callbacks)
        tasks = []
        for number, prompt in enumerate(prompts):
            room = min(info.max_length - len(prompt), self._limits.max_tokens or info.max_length)
            max_tokens = room if request.max_tokens is None else min(room, request.max_tokens)
            writers = writers_for(prompt, number * request.n, max_tokens)
            task = self._new_task(request, arrival)(
                prompt=prompt,
                first_index=writers.first_index,
                n=request.n,
                max_tokens=writers.max_tokens,
                max_generation_time=request.max_generation_time,
                slot=request.id_slot,
                cache_prompt=request.cache_prompt,
                cache_salt=request.cache_salt,
                boundaries=self._message_ends(prompt),
                dropped_messages=chat.dropped_messages if chat else 0,
                progress=request.progress,
                scores_prompt=writers.scores_prompt,
                new_writer=writers.new_writer,
            )
            tasks.append(task)
        return tasks

    def _pooling(self, request: Embed | Rerank, inputs: list[list[int]], arrival: float) -> list[Task]:
        normalize = isinstance(request, Embed) and request.normalize
        _each(inputs, lambda tokens: self._checks.check_length(len(tokens), self._info.max_length))
        return [
            self._new_task(request, arrival)(prompt=tokens, first_index=index, normalize=normalize)
            for index, tokens in enumerate(inputs)
        ]

    def _new_task(self, request: Scheduled, arrival: float) -> partial[Task]:
        return partial(
            Task,
            id=next(self._task_ids),
            request_id=request.id,
            arrival=arrival,
            priority=request.priority,
            tenant=request.tenant,
            deadline=None if request.timeout is None else arrival + request.timeout,
        )

    def _embedding_input(self, item: str | list[int], truncate: bool) -> list[int]:
        limit = self._info.max_length
        if isinstance(item, str) and not truncate:
            # Most embedding vocabularies drop white space, however much there is.
            self._checks.refuse_hopeless(len(item) - sum(map(item.count, " \t\r\n")))
        tokens = self._tokens([item], early_refusal=False)
        if not truncate or len(tokens) <= limit:
            return tokens
        closing = tokens[-1:] if tokens[-1] in self._vocabulary.control else []
        return tokens[: limit - len(closing)] + closing

    def _pair(self, query: list[int], text: str, truncate: bool) -> list[int]:
        document = self._vocabulary.tokenize(text)
        lay_out = partial(self._rerank_layout.prompt, self._vocabulary)
        if truncate:
            # The longer of the two loses its end first, as in transformers.
            room = max(0, self._info.max_length - len(lay_out([], [])))
            query = query[: max(room // 2, room - len(document))]
            document = document[: room - len(query)]
        pair = lay_out(query, document)
        self._checks.check_length(len(pair), self._info.max_length)
        return pair

    def _translate(self, request: Tokenize | Detokenize) -> Tokenized:
        vocabulary = self._vocabulary
        if isinstance(request, Detokenize):
            self._checks.check_ids(request.tokens, "`tokens`")
            text, tokens = vocabulary.detokenize(request.tokens), request.tokens
        elif isinstance(request.input, Chat):
            chat = self._conversations.render(request.input)
            text, tokens = chat.text, chat.tokens
        else:
            text = request.input
            tokens = vocabulary.tokenize(
                text, add_special=request.add_special, parse_special=request.parse_special
            )
        return Tokenized(
            id=request.id, text=text, tokens=tokens, pieces=[vocabulary.pieces[id] for id in tokens]
        )

    def _tokens(self, parts: Sequence[int | str | list[int]], early_refusal: bool = True) -> list[int]:
        tokens: list[int] = []
        for position, part in enumerate(parts):
            if isinstance(part, str):
                if early_refusal:
                    self._checks.refuse_hopeless(len(part))
                tokens += self._vocabulary.tokenize(part, add_special=not position, parse_special=True)
            else:
                tokens += [part] if isinstance(part, int) else part
        self._checks.check_ids(tokens, "the prompt")
        return tokens

    def _message_ends(self, prompt: list[int]) -> tuple[int, ...]:
        ends = self._vocabulary.end_of_generation
        return tuple([position for position, token in enumerate(prompt, 1) if token in ends])

    def _require(self, task: ModelTask) -> None:
        if task not in self._info.tasks:
            raise InvalidRequestError(f"{self._info.name} cannot {_CANNOT[task]}", "unsupported")


def _each(items: Sequence[Item], work: Callable[[Item], Result]) -> list[Result]:
    results = []
    for index, item in enumerate(items):
        try:
            results.append(work(item))
        except InvalidRequestError as error:
            if len(items) > 1:
                error.args = (f"input {index}: {error}",)
            raise
    return results
