"""Turns a request into tasks, a prompt at a time: checks, templates, tokens and grammars. Runs on the workers."""

from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import TypeVar, assert_never

from callboard.protocols.checking import is_one_prompt
from callboard.protocols.errors import InvalidRequestError, about
from callboard.protocols.events import ModelInfo, ModelTask, Tokenized
from callboard.protocols.limits import Limits
from callboard.protocols.requests import (
    Chat,
    Complete,
    Detokenize,
    Embed,
    Generation,
    Infill,
    JsonObject,
    Request,
    Rerank,
    Scheduled,
    Tokenize,
)
from callboard.protocols.sizes import PROMPT_TOKEN_BYTES, TASK_BYTES, event_bytes, logprob_bytes

from ..cache.prefix_tree import common_length
from ..chat import ChatPrompt
from ..output.sampling import Samplers
from ..preparation import Arrival, Cost, Preparation
from ..tasks import Overflow, Task, Window
from ..vocabulary import Vocabulary
from .checks import PromptChecks
from .conversation import Conversations
from .images import Images, PromptImages, Slicer
from .input_types import prompt_for
from .layouts import RerankLayout
from .prompts import Prompts
from .validation import check_limits, check_text_size
from .writers import Writers

Item = TypeVar("Item")

_RESERVED_FROM_BYTES = 2**20
# Fewer tokens than this add next to nothing to the step of the next message.
_LEAST_GAIN = 16
_PROMPT_FIELDS: dict[type, str] = {Complete: "prompt", Embed: "inputs", Rerank: "documents"}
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
        slicer: Slicer | None = None,
        template_kwargs: JsonObject | None = None,
    ) -> None:
        self._info = info
        self._vocabulary = vocabulary
        self._limits = limits
        self._checks = PromptChecks(info, vocabulary)
        self._prompts = Prompts(info, vocabulary, self._checks, rerank_layout or RerankLayout())
        self._conversations = Conversations(
            info, vocabulary, self._checks, limits.max_tokens, template_kwargs
        )
        self._writers = Writers(info, vocabulary, samplers, self._checks)
        self._images = Images(slicer, limits)
        self._ids = list(range(info.vocab_size))

    def prepare(self, request: Request, arrival: Arrival) -> Preparation:
        check_limits(request, self._limits)
        match request:
            case Complete():
                self._require("generate")
                return (
                    yield from self._generation(request, arrival, _prompts_of(request), self._prompts.plain)
                )
            case Chat() if request.pin or arrival.foresight:
                self._require("generate")
                return (yield from self._opening(request, arrival))
            case Chat():
                self._require("generate")
                prompt_images = PromptImages(self._images, truncates=request.truncate)
                chat = self._conversations.prompt(request, prompt_images.see, prompt_images.holds)
                return (
                    yield from self._generation(request, arrival, [chat.tokens], list, chat, prompt_images)
                )
            case Infill():
                self._require("infill")
                return (yield from self._generation(request, arrival, [request], self._prompts.infill))
            case Embed():
                self._require("embed")
                if (request.dimensions or 0) > (size := self._info.embedding_size):
                    raise InvalidRequestError(
                        f"is more than the {size} of this model's vectors", path="dimensions"
                    )
                prefix = prompt_for(request.input_type, self._info)
                tokens_of = partial(self._prompts.embedding, prefix=prefix, truncate=request.truncate)
                return (yield from self._pooling(request, arrival, request.inputs, tokens_of))
            case Rerank():
                self._require("rerank")
                pair_with = self._prompts.pairs(request.query, request.truncate)
                return (yield from self._pooling(request, arrival, request.documents, pair_with))
            case Tokenize() | Detokenize():
                tokenized = self._translate(request)
                yield Cost(results=event_bytes(tokenized))
                return tokenized
            case _:
                assert_never(request)

    def _generation(
        self,
        request: Generation,
        arrival: Arrival,
        items: Sequence[Item],
        tokens_of: Callable[[Item], list[int]],
        chat: ChatPrompt | None = None,
        prompt_images: PromptImages | None = None,
    ) -> Preparation:
        info = self._info
        self._check_placement(request)
        prompts = yield from self._tokenise(
            request, items, tokens_of, info.max_length - (request.max_tokens != 0)
        )
        writers_for = self._writers.for_request(request, chat, arrival.callbacks)
        caps = [cap for cap in (request.max_tokens, self._limits.max_tokens) if cap is not None]
        tasks = []
        for number, tokens in enumerate(prompts):
            # Images are decoded only now that the prompt is known to fit.
            prompt, slices = prompt_images.fill(tokens) if prompt_images else (tokens, ())
            room, overflow, conversation = info.max_length - len(prompt), None, None
            if isinstance(request, Chat) and chat and request.labels is None:
                if chat.has_older_turns and min([info.max_length, *caps]) > room:
                    room, overflow = (
                        info.max_length,
                        Overflow(info.max_length, partial(self._shorten, request)),
                    )
                if (
                    request.cache_prompt
                    and request.n == 1
                    and request.messages[-1].get("role") != "assistant"
                ):
                    conversation = request
            writers = writers_for(prompt, number * request.n, min([room, *caps]))
            task = _cached_task(request, arrival, number)(
                prompt=prompt,
                first_index=writers.first_index,
                n=request.n,
                max_tokens=writers.max_tokens,
                max_generation_time=request.max_generation_time,
                slot=request.id_slot,
                slices=slices,
                boundaries=self._message_ends(prompt),
                dropped_messages=chat.dropped_messages if chat else 0,
                progress=request.progress,
                scores_prompt=writers.scores_prompt,
                new_writer=writers.new_writer,
                prerequisites=writers.prerequisites,
                choice_bytes=writers.choice_bytes,
                overflow=overflow,
                conversation=conversation,
            )
            tasks.append(task)
            scored_tokens = task.n * len(prompt) if task.scores_prompt else 0
            # A small result counts as it is written, so that a long queue of them waits at little cost.
            if (results := scored_tokens * logprob_bytes(request.logprobs or 0)) > _RESERVED_FROM_BYTES:
                yield Cost(results=results)
        return tasks

    def _shorten(self, request: Chat, written: int) -> Window:
        images = PromptImages(self._images, truncates=True)
        chat = self._conversations.prompt(request, images.see, images.holds, written)
        return Window(*images.fill(chat.tokens), chat.dropped_messages)

    def _opening(self, request: Chat, arrival: Arrival) -> Preparation:
        """A task that only computes what the conversation's next prompt will begin with."""
        self._check_placement(request)
        foresight, images = arrival.foresight, PromptImages(self._images, truncates=request.truncate)
        tokens = self._conversations.opening(
            request, images.see, images.holds, bool(foresight and foresight.after_cut)
        )
        if foresight and len(tokens) - self._reusable(foresight.cached, tokens) < _LEAST_GAIN:
            return []
        (tokens,) = yield from self._tokenise(request, [tokens], list, self._info.max_length - 1)
        prompt, slices = images.fill(tokens)
        return [
            _cached_task(request, arrival, 0)(
                prompt=prompt, slices=slices, ahead=bool(foresight), pin=request.pin
            )
        ]

    def _reusable(self, cached: Sequence[int], tokens: list[int]) -> int:
        """Only plain attention can go on from the middle of what it has computed."""
        common = common_length(_masked(cached), _masked(tokens))
        return common if self._info.memory == "attention" or common == len(cached) else 0

    def _check_placement(self, request: Generation) -> None:
        info = self._info
        if request.id_slot is not None and request.id_slot >= info.slots:
            raise InvalidRequestError(
                f"is {request.id_slot}, but the slots are 0 to {info.slots - 1}", path="id_slot"
            )
        if request.adapter is not None and request.adapter not in info.adapters:
            known = ", ".join(map(repr, info.adapters)) or "none"
            raise InvalidRequestError(
                f"there is no adapter named {request.adapter!r:.80}. This engine has: {known}", "not_found"
            )

    def _pooling(
        self,
        request: Embed | Rerank,
        arrival: Arrival,
        items: Sequence[Item],
        tokens_of: Callable[[Item], list[int]],
    ) -> Preparation:
        prompts = yield from self._tokenise(request, items, tokens_of, self._info.max_length)
        normalize, dimensions = (
            (request.normalize, request.dimensions) if isinstance(request, Embed) else (False, None)
        )
        return [
            _new_task(request, arrival, number)(
                prompt=prompt, first_index=number, normalize=normalize, dimensions=dimensions
            )
            for number, prompt in enumerate(prompts)
        ]

    def _tokenise(
        self, request: Scheduled, items: Sequence[Item], tokens_of: Callable[[Item], list[int]], longest: int
    ) -> Generator[Cost, None, list[list[int]]]:
        prompts, ids = [], self._ids
        for index, item in enumerate(items):
            try:
                tokens = tokens_of(item)
                self._checks.check_length(len(tokens), longest)
            except InvalidRequestError as error:
                if len(items) > 1:
                    raise about(f"{_PROMPT_FIELDS[type(request)]}[{index}]", error) from None
                raise
            # With a number of its own for each token, a waiting prompt would take five times the memory.
            prompts.append([ids[token] if token >= 0 else token for token in tokens])
            yield Cost(inputs=TASK_BYTES + PROMPT_TOKEN_BYTES * len(tokens))
        return prompts

    def _translate(self, request: Tokenize | Detokenize) -> Tokenized:
        vocabulary = self._vocabulary
        if isinstance(request, Detokenize):
            self._checks.check_ids(request.tokens, "tokens")
            check_text_size(sum([len(vocabulary.pieces[id]) for id in request.tokens]), self._limits)
            text, tokens = vocabulary.detokenize(request.tokens), request.tokens
        elif isinstance(request.input, Chat):
            prompt_images = PromptImages(self._images, truncates=request.input.truncate)
            chat = self._conversations.render(request.input, prompt_images.see, prompt_images.holds)
            text, tokens = chat.text, _masked(chat.tokens)
        else:
            text = request.input
            tokens = vocabulary.tokenize(
                text, add_special=request.add_special, parse_special=request.parse_special
            )
        return Tokenized(
            id=request.id,
            text=text,
            tokens=tokens,
            pieces=[vocabulary.pieces[id] if id >= 0 else b"" for id in tokens],
        )

    def _message_ends(self, prompt: list[int]) -> tuple[int, ...]:
        ends = self._vocabulary.end_of_generation
        return tuple([position for position, token in enumerate(prompt, 1) if token in ends])

    def _require(self, task: ModelTask) -> None:
        if task not in self._info.tasks:
            raise InvalidRequestError(f"{self._info.name} cannot {_CANNOT[task]}", "unsupported")


def _prompts_of(request: Complete) -> list[Sequence[int | str | list[int]]]:
    """Each prompt as its parts."""
    prompt = request.prompt
    if isinstance(prompt, str):
        return [[prompt]]
    return [prompt] if is_one_prompt(prompt) else [[item] for item in prompt]


def _masked(tokens: Sequence[int]) -> list[int]:
    """With -1 for every row of an image."""
    return [max(token, -1) for token in tokens]


def _cached_task(request: Generation, arrival: Arrival, number: int) -> partial[Task]:
    return partial(
        _new_task(request, arrival, number),
        cache_prompt=request.cache_prompt,
        cache_salt=request.cache_salt or request.tenant,
        owner=arrival.owner,
        adapter=request.adapter,
    )


def _new_task(request: Scheduled, arrival: Arrival, number: int) -> partial[Task]:
    return partial(
        Task,
        id=arrival.serial + number,
        request_id=request.id,
        arrival=arrival.time,
        priority=request.priority,
        tenant=request.tenant,
        deadline=None if request.timeout is None else arrival.time + request.timeout,
    )
