"""The engine, inside the caller's process."""

import os
import warnings
import weakref
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, NoReturn, Self

import msgspec

from callboard.actors.ingress.channel import Channel
from callboard.actors.system import ActorSystem
from callboard.engine.hooks import Hooks
from callboard.engine.policy import Policy
from callboard.engine.settings import (
    DEFAULT_MODEL,
    DEFAULT_STEP_BUDGET,
    CacheType,
    ModelSource,
    ProgressCallback,
    Settings,
)
from callboard.engine.step.runtime import Loader, Runtime
from callboard.engine.tasks import Callbacks
from callboard.protocols.events import ModelInfo, Status
from callboard.protocols.limits import Limits
from callboard.protocols.requests import Request

from .calls import Calls, Functions, unpicklable
from .progress_bar import ProgressBar

# An engine that its owner has dropped lives on for as long as one of its channels is in use.
_ENGINE_OF: "weakref.WeakKeyDictionary[Channel, Engine]" = weakref.WeakKeyDictionary()


class Engine(Calls):
    """One model, shared by any number of tasks on one asyncio or trio event loop.

    Args:
        model: A GGUF file, a safetensors folder, or a Hugging Face repo as `org/repo[:quant]`.
        slots: How many choices run at once. By default 8, or 128 inputs for a model that embeds or reranks.
        ctx_size: The tokens in the pool that all slots share. By default sized to the model and to memory.
        threads: The most compute threads to use. By default the physical cores that this process may use.
        gpu_layers: Layers to offload, if the build has a GPU backend. By default all.
        cache_type: The number format of the pool.
        cache_ram: MiB of host memory for evicted sequences. By default an eighth of what is free, up to 2048.
        step_budget: Seconds that a step may spend on prompts while streams wait. More gives throughput.
        policy: Replaces the order of waiting requests and the choice of which to pause.
        chat_template: Jinja source to use in place of the model's own, or a repository's JSON that holds it.
        chat_template_kwargs: Variables for the template, such as `enable_thinking`. A request's own win.
        speculation: Whether to guess tokens ahead where that pays.
        draft_model: A smaller model to guess with, in place of n-grams.
        flash_attention: Whether to use llama.cpp's flash attention. By default wherever the backend has it.
        repack: Whether to copy quantised weights into a layout that suits small batches on a CPU. By default
            small batches use such a copy, and large ones the original where that is quicker.
        mmap: Whether to map the model's file. By default only where overwriting the file can do no harm.
        cache_dir: A folder in which computed prompts outlive the process. Its files reveal the prompts.
        cache_disk: MiB that `cache_dir` may hold.
        projector: The GGUF file that lets the model see pictures. By default the one that comes with the model.
        adapters: LoRA adapters by name, for requests to choose with `adapter=`.
        hooks: Sees every request, and can refuse or change it.
        limits: The bounds on requests.
        progress: Whether to show a bar on standard error while the model is downloaded and loaded.
        on_progress: Called while loading, from another thread, with a stage, the work done and its total.
    """

    def __init__(
        self,
        model: ModelSource = DEFAULT_MODEL,
        *,
        slots: int | None = None,
        ctx_size: int | None = None,
        threads: int | None = None,
        gpu_layers: int | None = None,
        cache_type: CacheType = "f16",
        cache_ram: int | None = None,
        step_budget: float = DEFAULT_STEP_BUDGET,
        policy: Policy | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        speculation: bool = True,
        draft_model: ModelSource | None = None,
        flash_attention: bool | None = None,
        repack: bool | None = None,
        mmap: bool | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_disk: int | None = None,
        projector: ModelSource | None = None,
        adapters: Mapping[str, ModelSource] | None = None,
        hooks: Hooks | None = None,
        limits: Limits | None = None,
        progress: bool = False,
        on_progress: ProgressCallback | None = None,
    ) -> None:
        if progress and on_progress:
            raise TypeError("give `progress` or `on_progress`, not both")
        self._bar = ProgressBar()
        settings = Settings(
            model=model,
            slots=slots,
            ctx_size=ctx_size,
            threads=threads,
            gpu_layers=gpu_layers,
            cache_type=cache_type,
            cache_ram=cache_ram,
            step_budget=step_budget,
            policy=policy,
            chat_template=chat_template,
            chat_template_kwargs=_as_json(chat_template_kwargs),
            speculation=speculation,
            draft_model=draft_model,
            flash_attention=flash_attention,
            repack=repack,
            mmap=mmap,
            cache_dir=cache_dir,
            cache_disk=cache_disk,
            projector=projector,
            adapters=dict(adapters or {}),
            hooks=hooks,
            limits=limits or Limits(),
            on_progress=self._bar if progress else on_progress,
        )
        self._system = ActorSystem(settings, self._loader())
        weakref.finalize(self, _abandon, self._system).atexit = False

    async def start(self) -> None:
        """Loads the model, for where `async with` does not fit, such as a notebook. Also after a close."""
        try:
            await self._system.start()
        finally:
            self._bar.close()

    async def aclose(self) -> None:
        """Ends open requests with `UnavailableError` and frees the model. Any task may call it."""
        await self._system.aclose()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __getstate__(self) -> NoReturn:
        raise unpicklable(self)

    @property
    def model(self) -> ModelInfo:
        return self._system.info

    @property
    def models(self) -> list[ModelInfo]:
        """Just `model`. A `Client` may have several."""
        return [self.model]

    def status(self) -> Status:
        """A snapshot. It never waits for a decode."""
        return self._system.status()

    def connect(self) -> Channel:
        """A channel for protocol messages. Use it in `async with`."""
        channel = self._system.connect(for_door=False)
        _ENGINE_OF[channel] = self
        return channel

    @property
    def _limits(self) -> Limits:
        return self._system.settings.limits

    def _loader(self) -> Loader:
        return _load_llama

    async def _send(self, request: Request, functions: Functions) -> Channel:
        channel = self._system.connect(for_door=False)
        try:
            await channel._send(request, Callbacks(**functions))
        except BaseException:
            channel.close()
            raise
        return channel


def _as_json(variables: Mapping[str, Any] | None) -> dict[str, Any]:
    """A copy with only JSON's values, as a request's variables have."""
    try:
        return msgspec.json.decode(msgspec.json.encode(dict(variables or {})), type=dict[str, Any])
    except (TypeError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise ValueError(f"chat_template_kwargs must map names to JSON values: {error}") from None


def _abandon(system: ActorSystem) -> None:
    if system.abandon():
        warnings.warn(f"unclosed engine of {system.settings.model}", ResourceWarning, stacklevel=1)


def _load_llama(settings: Settings, progress: ProgressCallback) -> AbstractContextManager[Runtime]:
    # A program that only has a `Client` does without these imports, which are too slow for the event loop.
    from callboard.engine.llama.starting import start

    return start(settings, progress)
