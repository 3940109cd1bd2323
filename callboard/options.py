"""The keyword options of the calls. `docs/python.md` says what each one does."""

from collections.abc import Callable, Mapping, Sequence
from types import UnionType
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, TypeAlias

from typing_extensions import TypedDict

from callboard.protocols.replies import Parsed

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray


class _Subscripted(Protocol):
    def __getitem__(self, arguments: Any, /) -> Any: ...


# Dicts, and types that are not classes. Beside `Any` or `object`, mypy would infer nothing for those that are.
MYPY: Literal[False] = False
if MYPY:
    _OtherFormat: TypeAlias = Mapping[str, Any] | UnionType | _Subscripted | None
else:
    _OtherFormat: TypeAlias = object


class SchedulingOptions(TypedDict, total=False):
    model: str
    priority: int
    timeout: float | None
    tenant: str
    request_id: str | None


class PromptOptions(SchedulingOptions, total=False):
    cache_prompt: bool
    cache_salt: str
    adapter: str | None


class GenerationOptions(PromptOptions, Generic[Parsed], total=False):
    max_tokens: int | None
    max_generation_time: float | None
    first_token_timeout: float | None
    n: int
    id_slot: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int]
    min_tokens: int
    ignore_eos: bool
    logprobs: int | None
    seed: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    typical_p: float | None
    logit_bias: dict[int, float] | None
    text_bias: dict[str, float] | None
    repeat_penalty: float | None
    repeat_last_n: int | None
    frequency_penalty: float | None
    presence_penalty: float | None
    dry_multiplier: float | None
    dry_base: float | None
    dry_allowed_length: int | None
    dry_penalty_last_n: int | None
    dry_sequence_breakers: Sequence[str] | None
    xtc_probability: float | None
    xtc_threshold: float | None
    mirostat: Literal[0, 1, 2] | None
    mirostat_tau: float | None
    mirostat_eta: float | None
    json_schema: dict[str, Any] | None
    grammar: str | None
    regex: str | None
    choice: Sequence[str] | None
    response_format: type[Parsed] | _OtherFormat
    logits_processor: "Callable[[NDArray[np.intc], NDArray[np.float32]], ArrayLike] | None"
    stop_when: Callable[[str], object] | None


class CompletionOptions(GenerationOptions[Parsed], total=False):
    echo: bool


class TemplateOptions(TypedDict, total=False):
    tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any]
    parallel_tool_calls: bool
    chat_template_kwargs: dict[str, Any]
    continue_final_message: bool | None
    truncate: bool


class TokenizeOptions(TemplateOptions, total=False):
    model: str


class ClassifyOptions(PromptOptions, TemplateOptions, total=False):
    pass


class PinOptions(SchedulingOptions, total=False):
    cache_salt: str
    adapter: str | None
    tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None
    chat_template_kwargs: dict[str, Any]


class ChatOptions(GenerationOptions[Parsed], TemplateOptions, total=False):
    reasoning_budget: int | None


class InfillOptions(GenerationOptions[Parsed], total=False):
    extra: Sequence[dict[str, str]]


class StreamOptions(CompletionOptions[Parsed], ChatOptions[Parsed], InfillOptions[Parsed], total=False):
    pass


class EmbedOptions(SchedulingOptions, total=False):
    """The options of `embed`.

    Attributes:
        input_type: "query" or "document", which puts the model's prompt for that before each text.
        dimensions: Keeps only the first so many values of each vector. Models that were trained for it lose least.
        normalize: Whether to scale each vector to length 1. True by default.
        truncate: Whether to cut an input that is too long, in place of `ContextOverflowError`.
    """

    input_type: str | None
    dimensions: int | None
    normalize: bool
    truncate: bool
