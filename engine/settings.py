"""How an engine is set up."""

import inspect
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Concatenate, Literal, NamedTuple, ParamSpec, Self, get_args, get_origin

from msgspec import Struct, field
from msgspec.structs import asdict, fields

from callboard.protocols.checking import converted, plain
from callboard.protocols.limits import Limits

from .hooks import Hooks
from .policy import GuardedPolicy, Policy
from .progress import Progress

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_STEP_BUDGET = 0.1
# The library has 256 sequence ids, and the cache needs some.
MAX_SLOTS = 192

CacheType = Literal["f32", "f16", "bf16", "q8_0", "q4_0"]
Pooling = Literal["mean", "cls", "last"]
ModelSource = str | os.PathLike[str]
ProgressCallback = Progress
Parameters = ParamSpec("Parameters")


class Range(NamedTuple):
    """The bounds of a whole number, as a field's annotation."""

    low: int
    high: int


class _Model(Struct, frozen=True):
    model: ModelSource = DEFAULT_MODEL


class EngineArguments(_Model, frozen=True, kw_only=True):
    """The one list of `Engine`'s arguments. Its signature, `SyncEngine`'s and the flags are derived from it."""

    slots: Annotated[int | None, Range(1, MAX_SLOTS)] = None
    ctx_size: Annotated[int | None, Range(8, 2**24)] = None
    threads: Annotated[int | None, Range(1, 512)] = None
    gpu_layers: Annotated[int | None, Range(-1, 2**16)] = None
    rpc: Sequence[str] | None = None
    cache_type: CacheType = "f16"
    cache_ram: Annotated[int | None, Range(0, 2**30)] = None
    step_budget: float = DEFAULT_STEP_BUDGET
    policy: Policy | None = None
    chat_template: str | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    speculation: bool = True
    work_ahead: bool = True
    draft_model: ModelSource | None = None
    flash_attention: bool | None = None
    repack: bool | None = None
    mmap: bool | None = None
    cache_dir: str | os.PathLike[str] | None = None
    cache_disk: Annotated[int | None, Range(1, 2**30)] = None
    projector: ModelSource | Literal[False] | None = None
    adapters: Mapping[str, ModelSource] | None = None
    pooling: Pooling | None = None
    embedding_prompts: Mapping[str, str] | None = None
    idle_unload: float | None = None
    hooks: Hooks | None = None
    limits: Limits | None = None
    progress: bool = False
    on_progress: ProgressCallback | None = None


RANGES = {
    each.name: each.type.__metadata__[0]
    for each in fields(EngineArguments)
    if get_origin(each.type) is Annotated
}


class Settings(EngineArguments, frozen=True, kw_only=True):
    """The arguments, checked, and with an empty value in place of each that was left out."""

    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    adapters: Mapping[str, ModelSource] = field(default_factory=dict)
    rpc: Sequence[str] = ()
    limits: Limits = field(default_factory=Limits)
    memory_share: float = 1.0
    """The part of the machine's memory that defaults may count on, where several engines are served together."""

    @classmethod
    def of(cls, given: EngineArguments) -> Self:
        try:
            variables = plain(dict(given.chat_template_kwargs or {}), Limits())
            variables = converted(variables, dict[str, Any])
        except (TypeError, ValueError) as error:
            raise ValueError(f"chat_template_kwargs must map names to JSON values: {error}") from None
        copies: dict[str, Any] = {"adapters": dict(given.adapters or {}), "limits": given.limits or Limits()}
        copies |= {"chat_template_kwargs": variables, "rpc": _workers(given.rpc)}
        if given.embedding_prompts is not None:
            copies["embedding_prompts"] = converted(
                given.embedding_prompts, dict[str, str], "embedding_prompts"
            )
        return cls(**asdict(given) | copies)

    def __post_init__(self) -> None:
        for name, (low, high) in RANGES.items():
            if (value := getattr(self, name)) is not None and not (
                isinstance(value, int) and low <= value <= high
            ):
                raise ValueError(f"{name} must be a whole number from {low} to {high}, not {value!r}")
        for name in ("step_budget", "idle_unload"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be a positive number of seconds, not {value!r}")
        if self.cache_type not in get_args(CacheType):
            raise ValueError(f"cache_type must be one of {get_args(CacheType)}, not {self.cache_type!r}")
        if self.pooling not in (None, *get_args(Pooling)):
            raise ValueError(f"pooling must be one of {get_args(Pooling)}, not {self.pooling!r}")
        if not isinstance(self.chat_template, str | None):
            raise TypeError("chat_template is the template's text, and not its file")
        if self.projector is not None and not (self.projector is False or _is_source(self.projector)):
            raise ValueError(f"projector must be a file, a repository, False or None, not {self.projector!r}")
        if self.draft_model is not None and not self.speculation:
            raise ValueError("draft_model needs speculation to be on")
        if self.progress and self.on_progress:
            raise TypeError("give `progress` or `on_progress`, not both")

    def scheduling_policy(self) -> Policy:
        return GuardedPolicy(self.policy) if self.policy else Policy()


def _is_source(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and bool(os.fspath(value))


def _workers(addresses: Sequence[str] | None) -> list[str]:
    if isinstance(addresses, str):
        raise TypeError(f"rpc must be a list, such as [{addresses!r}]")
    for address in addresses or ():
        found = isinstance(address, str) and re.fullmatch(r"[\w.-]+:(\d{1,5})", address, re.ASCII)
        if not (found and 0 < int(found[1]) < 2**16):
            raise ValueError(
                f"each of rpc must be HOST:PORT, with a name or an IPv4 address, not {address!r}"
            )
    return list(dict.fromkeys(addresses or ()))


def takes_arguments_of(
    source: Callable[Parameters, object],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, Parameters], None]]:
    """Gives a constructor the signature of `source`, for type checkers, editors and `help`."""

    def decorate(method: Any) -> Any:
        this = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        method.__signature__ = inspect.Signature([this, *inspect.signature(source).parameters.values()])
        return method

    return decorate
