"""What a frontend sends."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

PROTOCOL_VERSION = 1

_INT32_MAX = 2**31 - 1

RequestId = Annotated[str, Meta(min_length=1, max_length=128)]
Name = Annotated[str, Meta(max_length=256)]
Count = Annotated[int, Meta(ge=0, le=_INT32_MAX)]
CountOrAll = Annotated[int, Meta(ge=-1, le=_INT32_MAX)]
Probability = Annotated[float, Meta(ge=0, le=1)]
# Bounds on both sides also turn away NaN and the infinities.
Magnitude = Annotated[float, Meta(ge=0, le=1e6)]
Offset = Annotated[float, Meta(ge=-1e6, le=1e6)]
Seconds = Annotated[float, Meta(gt=0, le=1e9)]
Priority = Annotated[int, Meta(ge=-_INT32_MAX, le=_INT32_MAX)]
JsonObject = dict[str, Any]


class Tagged(Struct, frozen=True, kw_only=True, tag_field="type", tag=str.lower):
    """Anything that travels on a connection. Its `type` is its class name in lower case."""


class Hello(Tagged, frozen=True, kw_only=True):
    """Opens a socket connection. Answered by `welcome` or `failed`."""

    version: int = PROTOCOL_VERSION
    api_key: str | None = None


class Cancel(Tagged, frozen=True, kw_only=True):
    """Stops a request of this connection. Answered by `acknowledged`."""

    id: RequestId


class Update(Tagged, frozen=True, kw_only=True):
    """Gives a request of this connection another priority, or pauses or resumes it. Answered by `acknowledged`."""

    id: RequestId
    priority: Priority | None = None
    paused: bool | None = None


class Subscribe(Tagged, frozen=True, kw_only=True):
    """Chooses the broadcasts that this connection gets, of one `model` or of all. Always answered by one `status`."""

    status: bool = False
    steps: bool = False
    model: Name = ""


class Scheduled(Tagged, frozen=True, kw_only=True):
    """A request that queues for the model. You choose its `id`, and the rest is as in `SchedulingOptions`."""

    id: RequestId
    model: Name = ""
    priority: Priority = 0
    timeout: Seconds | None = None
    tenant: Name = ""


class Generation(Scheduled, frozen=True, kw_only=True):
    """The fields of every request for text, which mean the same as in `GenerationOptions`.

    `None` means the model's default, else llama-server's. `progress` asks for `progress` events.
    """

    max_tokens: Count | None = None
    max_generation_time: Seconds | None = None
    first_token_timeout: Seconds | None = None
    n: Annotated[int, Meta(ge=1)] = 1
    id_slot: Count | None = None
    cache_prompt: bool = True
    cache_salt: Name = ""
    adapter: Name | None = None
    progress: bool = False

    stop: list[str] = field(default_factory=list)
    stop_token_ids: list[Count] = field(default_factory=list)
    min_tokens: Count = 0
    ignore_eos: bool = False
    logprobs: Annotated[int, Meta(ge=0, le=100)] | None = None

    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    temperature: Magnitude | None = None
    top_k: CountOrAll | None = None
    top_p: Probability | None = None
    min_p: Probability | None = None
    typical_p: Probability | None = None
    logit_bias: dict[int, Offset] = field(default_factory=dict)
    text_bias: Annotated[dict[Name, Offset], Meta(max_length=1024)] = field(default_factory=dict)
    repeat_penalty: Annotated[float, Meta(ge=1e-6, le=1e6)] | None = None
    repeat_last_n: CountOrAll | None = None
    frequency_penalty: Offset | None = None
    presence_penalty: Offset | None = None
    dry_multiplier: Magnitude | None = None
    dry_base: Annotated[float, Meta(ge=1, le=1e6)] | None = None
    dry_allowed_length: Count | None = None
    dry_penalty_last_n: CountOrAll | None = None
    dry_sequence_breakers: Annotated[list[Name], Meta(max_length=32)] | None = None
    xtc_probability: Probability | None = None
    xtc_threshold: Probability | None = None
    mirostat: Literal[0, 1, 2] | None = None
    mirostat_tau: Annotated[float, Meta(ge=0, le=100)] | None = None
    mirostat_eta: Annotated[float, Meta(ge=0, le=10)] | None = None

    json_schema: JsonObject | None = None
    grammar: str | None = None
    regex: str | None = None
    choice: list[str] | None = None


class Complete(Generation, frozen=True, kw_only=True):
    """Continues a prompt: text, token ids, or a list of prompts. Choice `i * n + j` answers prompt `i`."""

    prompt: str | list[int | str | list[int]]
    echo: bool = False


class Chat(Generation, frozen=True, kw_only=True):
    """Answers a conversation. Messages and tools have the shape of OpenAI's chat completions.

    With `labels`, `n` is their number and nothing is sampled: choice `i` is label `i`, and its logprobs add up
    to the log probability that the answer begins with that label and does not go on into a longer one.

    With `pin`, nothing is written. What any longer conversation would begin with is computed, its one choice finishes,
    and that prefix then stays cached until the request is cancelled.
    """

    messages: list[JsonObject]
    tools: list[JsonObject] = field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | JsonObject = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: JsonObject = field(default_factory=dict)
    continue_final_message: bool | None = None
    reasoning_budget: Count | None = None
    labels: list[str] | None = None
    truncate: bool = False
    pin: bool = False


class Infill(Generation, frozen=True, kw_only=True):
    """Fills the gap between `prefix` and `suffix`. `extra` holds other files, as `filename` and `text`."""

    prefix: str
    suffix: str
    extra: list[dict[str, str]] = field(default_factory=list)


class Embed(Scheduled, frozen=True, kw_only=True):
    """Embeds each input, text or token ids. Each is one choice, whose `finished` holds the vector.

    `input_type` puts the model's prompt for "query" or "document" before each text. `dimensions` keeps only the first
    so many values.
    """

    inputs: list[str | list[int]]
    input_type: Name | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    normalize: bool = True
    truncate: bool = False


class Rerank(Scheduled, frozen=True, kw_only=True):
    """Scores each document against the query. Each is one choice, whose `finished` holds the score."""

    query: str
    documents: list[str]
    truncate: bool = False


class Tokenize(Tagged, frozen=True, kw_only=True):
    """Turns text, or the prompt of a chat request, into tokens. Answered by `tokenized`, then `done`."""

    id: RequestId
    model: Name = ""
    tenant: Name = ""
    input: str | Chat
    add_special: bool = False
    parse_special: bool = True


class Detokenize(Tagged, frozen=True, kw_only=True):
    """Turns tokens into text. Answered by `tokenized`, then `done`."""

    id: RequestId
    model: Name = ""
    tenant: Name = ""
    tokens: list[int]


Request = Complete | Chat | Infill | Embed | Rerank | Tokenize | Detokenize
Message = Hello | Cancel | Update | Subscribe | Request
