"""Readies all that a request's choices need to write: samplers, constraints and stop strings."""

from collections.abc import Callable

from callboard.protocols.events import ModelInfo
from callboard.protocols.requests import Complete, Generation

from ..chat import ChatPrompt
from ..grammar.constraints import ConstraintCompiler
from ..output.sampling import Samplers
from ..output.writing import WriterFactory
from ..tasks import Callbacks
from ..vocabulary import Vocabulary
from .checks import PromptChecks


class Writers:
    def __init__(
        self, info: ModelInfo, vocabulary: Vocabulary, samplers: Samplers, checks: PromptChecks
    ) -> None:
        self._vocabulary = vocabulary
        self._samplers = samplers
        self._checks = checks
        self._constraints = ConstraintCompiler(vocabulary)
        if "generate" in info.tasks and vocabulary.end_of_generation:
            # This holds the GIL, so it is better done while loading than beside running streams.
            self._constraints.prepare()

    def for_request(
        self, request: Generation, chat: ChatPrompt | None, callbacks: Callbacks
    ) -> Callable[[list[int], int, int], WriterFactory]:
        """The result takes a prompt, the index of its first choice, and the most tokens to write."""
        self._checks.check_ids(list(request.logit_bias), "`logit_bias`")
        stop = [string for string in request.stop if string]
        echo = isinstance(request, Complete) and request.echo
        new_sampler, constraint = self._samplers.prepare(request), self._constraints.compile(request, chat)
        hidden_tokens = self._hidden_tokens(stop, chat)

        def for_prompt(prompt: list[int], first_index: int, max_tokens: int) -> WriterFactory:
            return WriterFactory(
                vocabulary=self._vocabulary,
                request_id=request.id,
                new_sampler=new_sampler,
                stop=stop,
                hidden_tokens=hidden_tokens,
                logprobs=request.logprobs,
                constraint=constraint,
                new_parser=chat.new_parser if chat else None,
                first_index=first_index,
                prompt=prompt,
                max_tokens=max_tokens,
                echo=self._vocabulary.detokenize(self._without_bos(prompt)) if echo else None,
            )

        return for_prompt

    def _without_bos(self, prompt: list[int]) -> list[int]:
        return prompt["bos" in self._vocabulary.adds and prompt[0] == self._vocabulary.roles.get("bos") :]

    def _hidden_tokens(self, stop: list[str], chat: ChatPrompt | None) -> frozenset[int]:
        """Control tokens have no text, unless the parser or a stop string is looking for them."""
        vocabulary = self._vocabulary
        hidden = (vocabulary.control | vocabulary.end_of_generation) - (
            chat.visible_tokens if chat else frozenset()
        )
        wanted = {string.encode() for string in stop}
        return (
            frozenset(token for token in hidden if vocabulary.pieces[token] not in wanted) if stop else hidden
        )
