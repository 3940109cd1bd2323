"""The engine, inside the caller's process."""

import warnings
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NoReturn, Self

from callboard.actors.system import ActorSystem
from callboard.engine.settings import EngineArguments, ProgressCallback, Settings, takes_arguments_of
from callboard.engine.step.runtime import Loader, Runtime
from callboard.engine.tasks import Callbacks
from callboard.protocols.channel import Channel
from callboard.protocols.errors import UnavailableError
from callboard.protocols.events import ModelInfo, Status
from callboard.protocols.limits import Limits
from callboard.protocols.requests import Request

from .calls import Calls, Functions, unpicklable
from .progress_bar import ProgressBar

# An engine that its owner has dropped lives on for as long as one of its channels is in use.
_ENGINE_OF: "weakref.WeakKeyDictionary[Channel, Engine]" = weakref.WeakKeyDictionary()


class Engine(Calls):
    """One model, shared by any number of tasks on one asyncio or trio event loop.

        async with Engine("HuggingFaceTB/SmolLM2-360M-Instruct") as engine:
            reply = await engine.chat([{"role": "user", "content": "Hello!"}])

    Args:
        model: A GGUF file, a safetensors folder, or a Hugging Face repo as `org/repo[:quant]`.
        slots: How many choices run at once. By default 8, or fewer where each takes much memory. A model that
            embeds or reranks takes 128 inputs.
        ctx_size: The tokens in the pool that all slots share, and one choice may use. By default sized to the model and
            to memory.
        threads: The most compute threads to use. By default the physical cores that this process may use.
        gpu_layers: Layers to offload to GPUs, or -1 for all. By default as many as fit.
        rpc: llama.cpp's RPC workers, each as `host:port`, whose devices join this machine's GPUs. The protocol has
            no authentication, and losing a worker ends the process.
        cache_type: The number format of the pool. A quantised one saves memory, and on a CPU slows long prompts.
        cache_ram: MiB of host memory for evicted sequences. By default an eighth of what is free, up to 2048.
            0 turns it off.
        step_budget: Seconds that a step may spend on prompts while streams wait. More gives throughput.
        policy: Weighs tenants, orders their requests and decides which to pause.
        chat_template: Jinja source to use in place of the model's own, or a repository's JSON that holds it.
        chat_template_kwargs: Variables for the template, such as `enable_thinking`. A request's own win.
        speculation: Whether to guess tokens ahead where that pays.
        work_ahead: Whether to compute what a conversation's next turn will need, while nothing else runs.
        draft_model: A smaller model to guess with, in place of n-grams.
        flash_attention: Whether to use llama.cpp's flash attention. By default wherever the backend has it.
            Without it, every step pays for all that is in the pool, so turn it off only for a lone conversation.
        repack: Whether to copy quantised weights into a layout that suits small batches on a CPU. By default
            small batches use such a copy, and large ones the original where that is quicker.
        mmap: Whether to map the model's file. By default only where overwriting the file can do no harm.
        cache_dir: A folder in which computed prompts outlive the process. Its files reveal the prompts.
        cache_disk: MiB that `cache_dir` may hold. By default 8192.
        projector: The GGUF file that lets the model see images. By default the one that comes with the model.
            With `False` there is none, and none is downloaded.
        adapters: LoRA adapters by name, for requests to choose with `adapter=`.
        pooling: How an embedding model's vectors are pooled, for a file that does not say. It makes the model embed.
        embedding_prompts: What each `input_type` puts before a text, as in `{"query": "query: "}`. By default what the
            model's own files give.
        idle_unload: Seconds without a request after which the model is freed. The next request loads it again.
        hooks: Sees every request, and can refuse or change it.
        limits: The bounds on requests.
        progress: Whether to show a bar on standard error while the model is downloaded and loaded.
        on_progress: Called while loading, from another thread, with a stage, the work done and its total.
    """

    @takes_arguments_of(EngineArguments)
    def __init__(self, *arguments: Any, **named: Any) -> None:
        self._system = ActorSystem(Settings.of(EngineArguments(*arguments, **named)), self._loader())
        weakref.finalize(self, _abandon, self._system).atexit = False

    async def start(self) -> None:
        """Loads the model, for where `async with` does not fit, such as a notebook. It also works after a close.

        Raises:
            ModelError: The model could not be found, converted or loaded.
        """
        await self._system.start()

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
        """The model as it was last loaded: its name, tasks, slots, context and devices."""
        if (info := self._system.info) is None:
            raise UnavailableError(self._system.problem() or "the engine has not started")
        return info

    @property
    def models(self) -> list[ModelInfo]:
        """Just `model`. A `Client` may have several."""
        return [self.model]

    def status(self) -> Status:
        """A snapshot of the slots, the queue, the cache and whether the model is loaded. It never waits."""
        return self._system.status()

    def connect(self) -> Channel:
        """A channel for protocol messages. Use it in `async with`."""
        channel = self._system.connect()
        _ENGINE_OF[channel] = self
        return channel

    @property
    def _limits(self) -> Limits:
        return self._system.settings.limits

    def _loader(self) -> Loader:
        return _load_llama

    async def _send(self, request: Request, functions: Functions) -> Channel:
        channel = self._system.connect()
        try:
            await channel.send(request, Callbacks(**functions))
        except BaseException:
            channel.close()
            raise
        return channel


def _abandon(system: ActorSystem) -> None:
    if system.abandon():
        warnings.warn(f"unclosed engine of {system.settings.model}", ResourceWarning, stacklevel=1)


@contextmanager
def _load_llama(settings: Settings, progress: ProgressCallback) -> Iterator[Runtime]:
    # A program that only has a `Client` does without these imports, which are too slow for the event loop.
    from callboard.engine.llama.starting import start

    def report(stage: str, done: int, total: int) -> None:
        progress(stage, done, total)
        if settings.progress:
            bar(stage, done, total)

    with ExitStack() as loaded:
        with closing(ProgressBar()) as bar:
            runtime = loaded.enter_context(start(settings, report))
        yield runtime
