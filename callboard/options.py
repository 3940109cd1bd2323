"""The keyword options of the calls. A misspelt one is a `TypeError`, and `None` means the default."""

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
    """The options of every call that queues for the model.

    Attributes:
        model: Which model or adapter answers. By default the last that can do the task.
        priority: A lower number is more urgent, and gets most of the engine. 0 by default.
        timeout: Seconds from the call, waiting included. If the engine or server has frozen, the call raises a second
            later.
        tenant: Whose request this is. Tenants of one priority get equal shares, or those that a `Policy` gives them.
        request_id: Up to 128 characters, for `reply.id`, the log and hooks. It need not be unique. Random by default.
    """

    model: str
    priority: int
    timeout: float | None
    tenant: str
    request_id: str | None


class PromptOptions(SchedulingOptions, total=False):
    """What a prompt is computed with, and what it may share.

    Attributes:
        cache_prompt: `False` neither reads the cache nor leaves anything in it.
        cache_salt: Only requests with equal salts share prefixes. By default it is the `tenant`.
        adapter: The name of one of the engine's `adapters`.
    """

    cache_prompt: bool
    cache_salt: str
    adapter: str | None


class GenerationOptions(PromptOptions, Generic[Parsed], total=False):
    """The options of every call that writes text.

    The sampling defaults and the samplers' order are llama-server's. Settings in the model's metadata replace those
    defaults. A request takes at most one of the five constraints, from `json_schema` to `response_format`.

    `stop_when` and `logits_processor` need an engine in this process. They run on the decode thread, so every request
    waits for them, and if one raises, only its own request fails. They may call another engine. A request to their own
    raises `InvalidRequestError` after a second, or if it goes through another thread or a `Client`, waits for its
    `timeout`.

    Attributes:
        max_tokens: By default the answer runs to the end of the turn or the context. 0 only fills the cache.
        max_generation_time: Seconds after the first token, pauses aside, at which to end with "length".
        first_token_timeout: Seconds from the call within which the answer has to begin, or else `RequestTimeoutError`.
        n: How many choices to write, from one prefill. 1 by default.
        id_slot: Waits for this slot. The cache does not depend on it.
        stop: Strings that end the answer and are left out. Reasoning and tool calls are not searched.
        stop_token_ids: Tokens that end the answer, and whose text is left out.
        min_tokens: Holds off the end of the turn and every stop for this many tokens. `max_tokens` or a complete
            constraint still ends the answer.
        ignore_eos: Bans the tokens that end generation.
        logprobs: Gives each token's log probability before sampling settings, and this many alternatives, up to 100.
        seed: Each choice gets its own random numbers from it. Without it, or with -1, it is random.
        temperature: 0.8 by default. 0 is greedy.
        top_k: Keeps this many of the likeliest tokens. 40 by default, and 0 or -1 is off.
        top_p: Keeps the likeliest tokens that add up to this probability. 0.95 by default.
        min_p: Drops tokens that are less likely than this part of the likeliest. 0.05 by default.
        typical_p: Locally typical sampling. 1 by default, which is off.
        logit_bias: A number to add to the logit of each token id.
        text_bias: A number to add to the logits of every token of each text.
        repeat_penalty: Divides the logits of recent tokens. 1 by default, which is off.
        repeat_last_n: How many tokens the three penalties look back, prompt included. 64 by default, and -1 is all.
        frequency_penalty: Is subtracted from a logit for each time that its token came. 0 by default.
        presence_penalty: Is subtracted from a logit once if its token came. 0 by default.
        dry_multiplier: The strength of DRY, which penalises repeated sequences. 0 by default, which is off.
        dry_base: How fast that penalty grows with a repeat's length. 1.75 by default.
        dry_allowed_length: The longest repeat that is free. 2 by default.
        dry_penalty_last_n: How many tokens DRY looks back. 64 by default.
        dry_sequence_breakers: Texts that end a repeat. By default a newline, `:`, `"` and `*`.
        xtc_probability: How often XTC drops the likeliest tokens. 0 by default, which is off.
        xtc_threshold: The probability from which XTC drops a token. 0.1 by default.
        mirostat: Version 1 or 2 takes the place of the samplers that drop tokens. 0 by default, which is off.
        mirostat_tau: Its target entropy. 5 by default.
        mirostat_eta: Its learning rate. 0.1 by default.
        json_schema: A JSON Schema for the answer.
        grammar: GBNF, starting at `root`. Left recursion is allowed, and references to tokens are not.
        regex: A pattern for the whole answer, in the syntax of Rust's `regex` crate, without look-around, word
            boundaries or back-references. The classes of digits and of word characters are ASCII.
        choice: The strings of which the answer is one.
        response_format: A type, whose schema is enforced and which `reply.parsed` then has: a dataclass, a
            `TypedDict`, a msgspec `Struct`, a pydantic model or a container of those. `Decimal`, dates and times,
            enums, sets and paths come back typed. `bytes` works only in a pydantic model, because msgspec would read
            it as base64. OpenAI's dicts work too.
        logits_processor: `f(token_ids, logits)` returns the logits to sample from. Both are NumPy arrays, and the ids
            include the prompt.
        stop_when: `f(text so far)` ends the answer when it returns true.
    """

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
    """The options of `complete`.

    Attributes:
        echo: Includes the prompt in the answer, and with `logprobs` scores it, without the cache.
    """

    echo: bool


class TemplateOptions(TypedDict, total=False):
    """What decides a conversation's prompt.

    Attributes:
        tools: Functions, or definitions in the shape of OpenAI's chat completions.
        tool_choice: "auto", "none", "required", or OpenAI's dict that names a function or the allowed tools.
        parallel_tool_calls: `False` keeps a turn to one call.
        chat_template_kwargs: Variables for the template, such as `enable_thinking`. They cannot replace `messages`,
            `tools`, `add_generation_prompt`, `bos_token` or `eos_token`.
        continue_final_message: If the last message is the assistant's and has no tool calls, the model continues its
            content, or else its reasoning, and the reply holds only the new text. `False` starts a new turn instead.
        truncate: Whether to drop the oldest turns, in place of `ContextOverflowError`.
    """

    tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any]
    parallel_tool_calls: bool
    chat_template_kwargs: dict[str, Any]
    continue_final_message: bool | None
    truncate: bool


class TokenizeOptions(TemplateOptions, total=False):
    """The options of `apply_template` and `count_tokens`."""

    model: str


class ClassifyOptions(PromptOptions, TemplateOptions, total=False):
    """The options of `classify`."""


class PinOptions(SchedulingOptions, total=False):
    """The options of `pin`. Give those of the chats that are to find the prefix."""

    cache_salt: str
    adapter: str | None
    tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None
    chat_template_kwargs: dict[str, Any]


class ChatOptions(GenerationOptions[Parsed], TemplateOptions, total=False):
    """The options of `chat`.

    Attributes:
        reasoning_budget: Closes the model's thought after this many tokens.
    """

    reasoning_budget: int | None


class InfillOptions(GenerationOptions[Parsed], total=False):
    """The options of `infill`.

    Attributes:
        extra: Other files, each with `filename` and `text`. They are cut to fit.
    """

    extra: Sequence[dict[str, str]]


class StreamOptions(CompletionOptions[Parsed], ChatOptions[Parsed], InfillOptions[Parsed], total=False):
    """The options of `stream`, which are those of the call that it stands for."""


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
