"""The keyword options of the calls. `docs/python.md` says what each one does."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict


class SchedulingOptions(TypedDict, total=False):
    model: str
    priority: int
    timeout: float | None
    tenant: str


class GenerationOptions(SchedulingOptions, total=False):
    max_tokens: int | None
    max_generation_time: float | None
    n: int
    id_slot: int | None
    cache_prompt: bool
    cache_salt: str
    adapter: str | None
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
    response_format: Any


class CompletionOptions(GenerationOptions, total=False):
    echo: bool


class TemplateOptions(TypedDict, total=False):
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any]
    parallel_tool_calls: bool
    chat_template_kwargs: dict[str, Any]
    continue_final_message: bool | None
    truncate: bool


class ChatOptions(GenerationOptions, TemplateOptions, total=False):
    reasoning_budget: int | None


class InfillOptions(GenerationOptions, total=False):
    extra: Sequence[dict[str, str]]


class StreamOptions(CompletionOptions, ChatOptions, InfillOptions, total=False):
    pass
