"""How an engine is set up."""

import math
import os
from collections.abc import Mapping
from typing import Any, Literal, get_args

from msgspec import Struct, field

from callboard.protocols.limits import Limits

from .hooks import Hooks
from .policy import GuardedPolicy, Policy
from .progress import Progress

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_STEP_BUDGET = 0.1
# The library has 256 sequence ids, and the cache needs some.
MAX_SLOTS = 192

CacheType = Literal["f32", "f16", "bf16", "q8_0", "q4_0"]
ModelSource = str | os.PathLike[str]
ProgressCallback = Progress


class Settings(Struct, frozen=True, kw_only=True):
    """The arguments of `Engine`, which documents them."""

    model: ModelSource = DEFAULT_MODEL
    slots: int | None = None
    ctx_size: int | None = None
    threads: int | None = None
    gpu_layers: int | None = None
    cache_type: CacheType = "f16"
    cache_ram: int | None = None
    step_budget: float = DEFAULT_STEP_BUDGET
    policy: Policy | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    speculation: bool = True
    draft_model: ModelSource | None = None
    flash_attention: bool | None = None
    repack: bool | None = None
    mmap: bool | None = None
    memory_share: float = 1.0
    cache_dir: str | os.PathLike[str] | None = None
    cache_disk: int | None = None
    projector: ModelSource | None = None
    adapters: Mapping[str, ModelSource] = field(default_factory=dict)
    hooks: Hooks | None = None
    limits: Limits = field(default_factory=Limits)
    on_progress: ProgressCallback | None = None

    def __post_init__(self) -> None:
        _check_range("slots", self.slots, 1, MAX_SLOTS)
        _check_range("ctx_size", self.ctx_size, 8, 2**24)
        _check_range("threads", self.threads, 1, 512)
        _check_range("gpu_layers", self.gpu_layers, -1, 2**16)
        _check_range("cache_ram", self.cache_ram, 0, 2**30)
        _check_range("cache_disk", self.cache_disk, 1, 2**30)
        if not 0 < self.step_budget < math.inf:
            raise ValueError(f"step_budget must be a positive number of seconds, not {self.step_budget!r}")
        if not 0 < self.memory_share <= 1:
            raise ValueError(f"memory_share must be above 0 and at most 1, not {self.memory_share!r}")
        if self.cache_type not in get_args(CacheType):
            raise ValueError(f"cache_type must be one of {get_args(CacheType)}, not {self.cache_type!r}")
        if not isinstance(self.chat_template, str | None):
            raise TypeError("chat_template is the template's text, and not its file")
        if self.draft_model is not None and not self.speculation:
            raise ValueError("draft_model needs speculation to be on")

    def scheduling_policy(self) -> Policy:
        return GuardedPolicy(self.policy) if self.policy else Policy()


def _check_range(name: str, value: int | None, low: int, high: int) -> None:
    if value is not None and not (isinstance(value, int) and low <= value <= high):
        raise ValueError(f"{name} must be a whole number from {low} to {high}, not {value!r}")
