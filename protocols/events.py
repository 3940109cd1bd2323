"""What the engine sends back.

A request that is refused gets one `Failed`. Any other gets `Accepted`, then for each choice any number of
`Delta`s and exactly one `Finished`, and at last one `Done` or `Failed`.
"""

from collections.abc import Iterator
from typing import Any, Literal, cast

from msgspec import Struct, field, to_builtins

from .limits import Limits
from .requests import Tagged

FinishReason = Literal["stop", "length", "tool_calls", "cancelled", "timeout", "error"]
ErrorCode = Literal[
    "invalid_request",
    "context_overflow",
    "unsupported",
    "not_found",
    "too_large",
    "unauthorized",
    "overloaded",
    "timeout",
    "unavailable",
    "internal",
]
Phase = Literal["idle", "decoding", "aborting"]
ModelState = Literal["loaded", "loading", "unloaded"]
ModelTask = Literal["generate", "infill", "embed", "rerank"]
MemoryKind = Literal["attention", "sliding_window", "hybrid", "recurrent", "none"]


class Record(Struct, frozen=True, kw_only=True):
    """A part of an event."""

    def to_dict(self) -> dict[str, Any]:
        """The fields, as plain JSON values."""
        return cast("dict[str, Any]", to_builtins(self))

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        """Makes `dict(record)` work, which is how FastAPI encodes what a route returns."""
        return iter(self.to_dict().items())


class ModelInfo(Record, frozen=True, kw_only=True):
    """The loaded model. `ctx_size` is the shared pool, and `max_length` the most that one choice may span.

    `devices` says what it runs on, such as "CUDA0: NVIDIA GeForce RTX 4090" or "CPU: Apple M2". `gpu_layers` of
    its layers are on GPUs, counting the output as one, and the first `cpu_expert_layers` have their experts on the CPU.
    `embedding_prompts` is what each `input_type` puts before a text, or None if that is not known.
    """

    name: str
    tasks: list[ModelTask]
    memory: MemoryKind
    slots: int
    ctx_size: int
    max_length: int
    vocab_size: int
    embedding_size: int
    chat_template: str | None = None
    bos_token: str = ""
    eos_token: str = ""
    sampling_defaults: dict[str, float] = field(default_factory=dict)
    vision: bool = False
    adapters: list[str] = field(default_factory=list)
    devices: list[str] = field(default_factory=list)
    gpu_layers: int = 0
    cpu_expert_layers: int = 0
    embedding_prompts: dict[str, str] | None = field(default_factory=dict)


class CacheMiss(Record, frozen=True, kw_only=True):
    """Why the rest of a prompt was computed. It speaks only of earlier prompts that this one may share a cache with.

    Attributes:
        reason: "new" if nothing like the rest was seen, "diverged" if an earlier prompt went on differently from
            `token`, "evicted" if the prompt had been computed as far as `token` and was dropped, "not_resumable" if
            that much is cached but this kind of memory cannot go on from there, and "off" if the request opted out.
        token: A position in the prompt, counted from 0.
    """

    reason: Literal["new", "diverged", "evicted", "not_resumable", "off"]
    token: int


class Usage(Record, frozen=True, kw_only=True):
    """Token counts, with each prompt counted once, and where the time went."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    queue_seconds: float = 0.0
    prompt_seconds: float = 0.0
    generation_seconds: float = 0.0
    paused_seconds: float = 0.0
    """The time without a slot or cells after it had begun, which the other three leave out."""
    cache_miss: CacheMiss | None = None
    """None if the whole prompt was cached. Of several prompts, it is the first miss."""


class Logprob(Record, frozen=True, kw_only=True):
    """A token's log probability before sampling settings apply. A prompt's first token has none."""

    token: int
    text: str
    bytes: list[int]
    logprob: float | None
    top: "list[Logprob]" = field(default_factory=list)


class ToolCall(Record, frozen=True, kw_only=True):
    """A call, or in a `Delta` a piece of one: `id` and `name` come once, and `arguments` are to be joined."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""


class Welcome(Tagged, frozen=True, kw_only=True):
    """Answers `hello`. `model` is the one of `models` that a request without a name goes to.

    `model_limits` has the limits of each model whose own differ from `limits`, by its name.
    """

    version: int
    model: ModelInfo
    models: list[ModelInfo]
    limits: Limits
    model_limits: dict[str, Limits] = field(default_factory=dict)


class Accepted(Tagged, frozen=True, kw_only=True):
    """The request is valid and has this many choices."""

    id: str
    choices: int
    prompt_tokens: int
    dropped_messages: int = 0


class Progress(Tagged, frozen=True, kw_only=True):
    """How much of a choice's prompt is in memory. `processed` includes `cached`."""

    id: str
    index: int
    total: int
    cached: int
    processed: int


class Delta(Tagged, frozen=True, kw_only=True):
    """More of one choice: append each field to what came before. A reader that falls behind gets several merged."""

    id: str
    index: int
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)


class Finished(Tagged, frozen=True, kw_only=True):
    """The end of one choice, with that choice's own usage.

    `constraint_failed` says that a `length` was for an answer that breaks its constraint, and not for a limit.
    `dropped_messages` replaces the count in `accepted`, if more went to let the answer go on.
    """

    id: str
    index: int
    finish_reason: FinishReason
    usage: Usage = Usage()
    stop_string: str | None = None
    embedding: list[float] | None = None
    score: float | None = None
    constraint_failed: bool = False
    dropped_messages: int = 0


class Tokenized(Tagged, frozen=True, kw_only=True):
    """Answers `tokenize` and `detokenize`. `pieces` are the tokens' bytes. An image's rows are -1."""

    id: str
    text: str
    tokens: list[int]
    pieces: list[bytes]


class Done(Tagged, frozen=True, kw_only=True):
    """The last event of a request that ran to its end or was `cancelled` before it."""

    id: str
    usage: Usage = Usage()
    cancelled: bool = False


class Failed(Tagged, frozen=True, kw_only=True):
    """The last event of a request that was refused, expired or broke. Without `id`, no request ended."""

    id: str | None
    code: ErrorCode
    message: str
    usage: Usage = Usage()
    max_length: int | None = None
    """Of a `context_overflow`, whose `usage` has the prompt's length."""
    path: str = ""
    """The part of the request that is at fault, such as `messages[0].content`. `message` begins with it."""


class Acknowledged(Tagged, frozen=True, kw_only=True):
    """Answers `cancel` and `update`, and says whether the request was `found` still open."""

    id: str
    found: bool


class SlotStatus(Record, frozen=True, kw_only=True):
    """One slot. `job` is a serial number that tells occupants apart and says nothing else of them.

    `ahead` marks the engine's own work for a conversation's next turn, which gives way to any request.
    """

    id: int
    state: Literal["idle", "waiting", "restoring", "encoding", "prefill", "generating"] = "idle"
    job: int | None = None
    priority: int = 0
    prompt_tokens: int = 0
    computed_tokens: int = 0
    generated_tokens: int = 0
    ahead: bool = False


class CacheStatus(Record, frozen=True, kw_only=True):
    """The pool: `active` cells belong to running requests, and `cached` ones can be evicted."""

    cells: int = 0
    active: int = 0
    cached: int = 0
    host_bytes: int = 0
    disk_bytes: int = 0


class Status(Tagged, frozen=True, kw_only=True):
    """The engine now. `queue` counts prompts without a slot, of which `paused` once had one.

    `model_state` says whether the model is in memory. Requests wait for it to be loaded, and `queue` counts them.
    """

    phase: Phase
    slots: list[SlotStatus]
    queue: int
    paused: int
    cache: CacheStatus
    threads: int = 0
    model: str = ""
    model_state: ModelState = "loaded"


class StepPart(Record, frozen=True, kw_only=True):
    """What one slot had in a step's batch. Of `drafted` tokens, `accepted` were right."""

    slot: int
    job: int
    kind: Literal["encode", "prefill", "generate"]
    tokens: int
    drafted: int = 0
    accepted: int = 0
    ahead: bool = False


class Step(Tagged, frozen=True, kw_only=True):
    """One decode. The counts are of what happened since the step before.

    Of the `cached_tokens` that requests found, `ahead_tokens_used` had been computed ahead for them.
    """

    number: int
    started: float
    seconds: float
    outcome: Literal["ok", "aborted", "failed"]
    parts: list[StepPart]
    cached_tokens: int = 0
    ahead_tokens_used: int = 0
    pauses: int = 0
    model: str = ""


RequestEvent = Accepted | Progress | Delta | Finished | Tokenized | Done | Failed
Event = Welcome | Acknowledged | Status | Step | RequestEvent
