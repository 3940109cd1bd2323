"""Readies all that a request's choices need to write: samplers, constraints and stop strings."""

from collections.abc import Callable

from msgspec.structs import replace

from callboard.protocols.errors import InvalidRequestError
from callboard.protocols.events import ModelInfo
from callboard.protocols.requests import Chat, Complete, Generation

from ..chat import ChatPrompt
from ..chat.formats import FINAL_HEADER, OutputLayout
from ..grammar.constraints import ConstraintCompiler
from ..output.labels import LabelFactory, label_tokens
from ..output.logprobs import Logprobs
from ..output.sampling import Samplers
from ..output.writing import ReasoningBudget, WriterFactory
from ..tasks import Callbacks
from ..vocabulary import Vocabulary
from .checks import PromptChecks


class Writers:
    def __init__(
        self, info: ModelInfo, vocabulary: Vocabulary, samplers: Samplers, checks: PromptChecks
    ) -> None:
        self._max_length = info.max_length
        self._vocabulary = vocabulary
        self._hidden_tokens = vocabulary.control | vocabulary.end_of_generation
        self._samplers = samplers
        self._checks = checks
        self._constraints = ConstraintCompiler(vocabulary)
        if "generate" in info.tasks and vocabulary.end_of_generation:
            # Building the tokenizer holds the GIL, so it is done while loading and not beside running streams.
            self._constraints.prepare()

    def for_request(
        self, request: Generation, chat: ChatPrompt | None, callbacks: Callbacks
    ) -> Callable[[list[int], int, int], WriterFactory | LabelFactory]:
        """Returns a function that takes a prompt, the index of its first choice, and the most tokens to write."""
        if isinstance(request, Chat) and request.labels is not None:
            assert chat
            return self._for_labels(request, request.labels, chat)
        self._checks.check_ids(list(request.logit_bias), "logit_bias")
        self._checks.check_ids(request.stop_token_ids, "stop_token_ids")
        stop = [string for string in request.stop if string]
        stop_tokens = frozenset(request.stop_token_ids)
        echo = isinstance(request, Complete) and request.echo
        new_sampler = self._samplers.prepare(self._with_text_bias(request))
        new_constraint = self._constraints.compile(request, chat)
        shown_tokens = self._shown_tokens(stop, chat)
        logprobs = None if request.logprobs is None else Logprobs(self._vocabulary.pieces, request.logprobs)
        budget = self._budget(request, chat.layout) if chat and isinstance(request, Chat) else None

        def for_prompt(prompt: list[int], first_index: int, max_tokens: int) -> WriterFactory:
            return WriterFactory(
                vocabulary=self._vocabulary,
                request_id=request.id,
                new_sampler=new_sampler,
                stop=stop,
                stop_tokens=stop_tokens,
                min_tokens=request.min_tokens,
                hidden_tokens=self._hidden_tokens,
                shown_tokens=shown_tokens,
                budget=budget,
                logprobs=logprobs,
                callbacks=callbacks,
                new_constraint=new_constraint,
                new_parser=chat.new_parser if chat else None,
                first_index=first_index,
                prompt=_without_images(prompt),
                max_tokens=max_tokens,
                echo=self._vocabulary.detokenize(self._without_bos(prompt)) if echo else None,
            )

        return for_prompt

    def _for_labels(
        self, request: Chat, labels: list[str], chat: ChatPrompt
    ) -> Callable[[list[int], int, int], LabelFactory]:
        if request.n != len(labels):
            raise InvalidRequestError(
                f"must be the number of `labels`, {len(labels)}, not {request.n}", path="n"
            )
        self._checks.refuse_by_characters(max(map(len, labels)))
        lead = _up_to_the_answer(chat.layout)
        # SentencePiece models begin an answer with a space, unless white space or the caller's text is before it.
        joined = chat.layout.continued or (chat.text + lead)[-1].isspace()
        token_lists = label_tokens(
            labels, self._constraints.exact_tokenizer.encode if joined else self._vocabulary.tokenize
        )
        lead_tokens = self._constraints.exact_tokenizer.encode_special(lead)
        longest = len(lead_tokens) + max(map(len, token_lists))
        new_sampler = self._samplers.prepare(request)
        logprobs = Logprobs(self._vocabulary.pieces, request.logprobs or 0)

        def for_prompt(prompt: list[int], first_index: int, max_tokens: int) -> LabelFactory:
            self._checks.check_length(len(prompt) + longest, self._max_length)
            return LabelFactory(
                request_id=request.id,
                first_index=first_index,
                prompt=_without_images(prompt),
                max_tokens=longest,
                new_sampler=new_sampler,
                logprobs=logprobs,
                labels=labels,
                token_lists=token_lists,
                lead=lead_tokens,
                end_token=min(self._vocabulary.end_of_generation, default=0),
            )

        return for_prompt

    def _without_bos(self, prompt: list[int]) -> list[int]:
        return prompt["bos" in self._vocabulary.adds and prompt[0] == self._vocabulary.roles.get("bos") :]

    def _with_text_bias(self, request: Generation) -> Generation:
        """As in llama-server, a text's bias goes to each of its tokens."""
        offsets = dict(request.logit_bias)
        for text, offset in request.text_bias.items():
            for token in set(self._vocabulary.tokenize(text)):
                offsets[token] = offsets.get(token, 0) + offset
        return replace(request, logit_bias=offsets)

    def _budget(self, request: Chat, layout: OutputLayout) -> ReasoningBudget | None:
        if request.reasoning_budget is None or layout.reasoning is None:
            return None
        closing = layout.reasoning.closer + layout.reasoning.gap
        # Left to choose a channel, the model might begin another thought.
        closing += FINAL_HEADER if layout.channels and not layout.tools else ""
        return ReasoningBudget(
            request.reasoning_budget, self._constraints.exact_tokenizer.encode_special(closing)
        )

    def _shown_tokens(self, stop: list[str], chat: ChatPrompt | None) -> frozenset[int]:
        """Control tokens have no text, unless the parser or a stop string is looking for them."""
        wanted, pieces = {string.encode() for string in stop}, self._vocabulary.pieces
        named = [token for token in self._hidden_tokens if pieces[token] in wanted] if stop else []
        return frozenset(named).union(chat.visible_tokens if chat else ())


def _without_images(prompt: list[int]) -> list[int]:
    """An image's rows stand in a prompt as negative keys, which are no tokens."""
    return prompt if min(prompt) >= 0 else [token for token in prompt if token >= 0]


def _up_to_the_answer(layout: OutputLayout) -> str:
    """What a model that does not reason this time writes before its answer."""
    form = layout.reasoning
    if form is None or layout.start == "answer":
        return ""
    closing = form.closer + form.gap
    if layout.channels:
        return FINAL_HEADER if layout.start == "turn" else closing + FINAL_HEADER
    return form.opener + form.gap + closing if layout.start == "turn" else closing
