"""`SyncEngine` and `SyncClient`: each call is handed to the async one, on a loop in a thread of its own."""

import functools
import inspect
import os
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import (
    Any,
    Concatenate,
    Generic,
    Literal,
    NoReturn,
    ParamSpec,
    Self,
    TypeVar,
    Unpack,
    overload,
)

from callboard.bulk import Result, Tally, Window
from callboard.calls import Calls, Inputs, Item, Messages, OnProgress, Prompt, unpicklable
from callboard.client import DEFAULT_ADDRESS, Client
from callboard.engine.settings import DEFAULT_MODEL, EngineArguments, takes_arguments_of
from callboard.local import Engine
from callboard.options import (
    ChatOptions,
    CompletionOptions,
    EmbedOptions,
    InfillOptions,
    PinOptions,
    StreamOptions,
)
from callboard.pieces import listed, refuse_table
from callboard.protocols.errors import UnavailableError
from callboard.protocols.events import ModelInfo, Status, Usage
from callboard.protocols.replies import Parsed, Reply

from .loop import BackgroundLoop
from .results import SyncChannel, SyncReply, SyncResults, SyncStream, sync_reply

Arguments = ParamSpec("Arguments")
Target = TypeVar("Target", bound=Engine | Client)


def _blocking(
    call: Callable[Concatenate[Any, Arguments], Awaitable[Result]],
) -> Callable[Concatenate[Any, Arguments], Result]:
    @functools.wraps(call)
    def method(self: "SyncCalls[Any]", /, *arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        return self._loop.run(lambda: call(self._target, *arguments, **options))

    return method


class SyncCalls(Generic[Target]):
    """The calls that `SyncEngine` and `SyncClient` share."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._running: BackgroundLoop | None = None
        self._starting = threading.Lock()

    def start(self) -> None:
        """Loads the model or connects, for where `with` does not fit. It also works after a close."""
        with self._starting:
            if (earlier := self._running) and not earlier.is_inherited:
                if not earlier.is_closed:
                    raise RuntimeError(f"the {type(self).__name__} has already started")
                # Another thread may still be closing it.
                earlier.close()
            self._running = loop = BackgroundLoop()
        try:
            loop.run(self._target.start)
        except BaseException:
            self._running = None
            loop.close()
            raise

    def close(self) -> None:
        """Ends open requests with `UnavailableError`. Any thread may call it, and so may a signal handler."""
        if (loop := self._running) and loop.is_inherited:
            self._running = loop = BackgroundLoop()
        if loop:
            loop.close(self._target.aclose)

    def __getstate__(self) -> NoReturn:
        raise unpicklable(self)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def model(self) -> ModelInfo:
        """The model's name, tasks, slots, context and devices."""
        return self._target.model

    @property
    def models(self) -> list[ModelInfo]:
        """Every model that a call can pick with `model=`."""
        return self._target.models

    def chat(self, messages: Messages, **options: Unpack[ChatOptions[Parsed]]) -> SyncReply[Parsed]:
        """Answers a conversation, as `Engine.chat` does. Ctrl-C cancels the request."""
        return self._reply(lambda: self._target.chat(messages, **options))

    def complete(self, prompt: Prompt, **options: Unpack[CompletionOptions[Parsed]]) -> SyncReply[Parsed]:
        """Continues text or token ids, as `Engine.complete` does."""
        return self._reply(lambda: self._target.complete(prompt, **options))

    def infill(self, prefix: str, suffix: str, **options: Unpack[InfillOptions[Parsed]]) -> SyncReply[Parsed]:
        """Writes what goes between `prefix` and `suffix`, as `Engine.infill` does."""
        return self._reply(lambda: self._target.infill(prefix, suffix, **options))

    def stream(
        self,
        *,
        messages: Messages | None = None,
        prompt: "Prompt | None" = None,
        suffix: str | None = None,
        on_progress: OnProgress | None = None,
        **options: Unpack[StreamOptions[Parsed]],
    ) -> SyncStream[Parsed]:
        """As `Engine.stream`, for `with` and `for`."""
        stream = self._target.stream(
            messages=messages, prompt=prompt, suffix=suffix, on_progress=on_progress, **options
        )
        return SyncStream(stream, self._loop)

    @contextmanager
    def pin(self, messages: Messages, **options: Unpack[PinOptions]) -> Iterator[Usage]:
        """As `Engine.pin`, for `with`."""
        with SyncStream(stream := self._target._pinning(messages, options), self._loop):
            yield self._loop.run(stream._until_finished)

    @overload
    def embed(self, inputs: str, **options: Unpack[EmbedOptions]) -> list[float]: ...  # type: ignore[overload-overlap]

    @overload
    def embed(self, inputs: Inputs, **options: Unpack[EmbedOptions]) -> list[list[float]]: ...

    def embed(self, inputs: "str | Inputs", **options: Any) -> Any:
        """One vector for a string, or a list of them for any number of inputs, as `Engine.embed` gives."""
        many = inputs if isinstance(inputs, str | bytes) else listed(inputs, "inputs")
        return self._loop.run(lambda: self._target.embed(many, **options))

    @overload
    def map(
        self,
        work: Callable[[Item], Result],
        items: Iterable[Item],
        *,
        ordered: bool = True,
        progress: bool = False,
        return_exceptions: Literal[False] = False,
    ) -> SyncResults[Result]: ...

    @overload
    def map(
        self,
        work: Callable[[Item], Result],
        items: Iterable[Item],
        *,
        ordered: bool = True,
        progress: bool = False,
        return_exceptions: bool,
    ) -> SyncResults[Result | Exception]: ...

    def map(
        self,
        work: Callable[[Item], Any],
        items: Iterable[Item],
        *,
        ordered: bool = True,
        progress: bool = False,
        return_exceptions: bool = False,
    ) -> SyncResults[Any]:
        """Calls `work(item)` for each item, on as many threads as keep the slots full. Reads `items` lazily."""
        if inspect.iscoroutinefunction(work):
            raise TypeError("a blocking `map` takes a plain function, not an async one")
        refuse_table(items, "items")
        quota = self._target._quota()
        return SyncResults(
            work, items, Window(quota.items, ordered, return_exceptions), quota, Tally(items, progress)
        )

    def connect(self) -> SyncChannel:
        """A channel for protocol messages. Use it in `with`."""

        async def connect() -> Any:
            return self._target.connect()

        return SyncChannel(self._loop.run(connect), self._loop)

    classify = _blocking(Calls.classify)
    rerank = _blocking(Calls.rerank)
    tokenize = _blocking(Calls.tokenize)
    detokenize = _blocking(Calls.detokenize)
    apply_template = _blocking(Calls.apply_template)
    count_tokens = _blocking(Calls.count_tokens)

    def _reply(self, call: Callable[[], Awaitable[Reply[Parsed]]]) -> SyncReply[Parsed]:
        loop = self._loop
        return sync_reply(loop.run(call), loop)

    @property
    def _loop(self) -> BackgroundLoop:
        if (loop := self._running) is None:
            raise UnavailableError(
                f"the {type(self).__name__} has not started: use `with`, or call `start()`"
            )
        if loop.is_closed:
            raise UnavailableError(f"the {type(self).__name__} is closed")
        return loop


class SyncEngine(SyncCalls[Engine]):
    """An `Engine` whose calls block. It takes that class's arguments, or an engine such as a `ScriptedEngine`.

    Any number of threads may call at once, also where an event loop is running. Ctrl-C cancels the request.

        with SyncEngine("HuggingFaceTB/SmolLM2-360M-Instruct") as engine:
            print(engine.chat([{"role": "user", "content": "Hello!"}]).text)
    """

    @overload
    def __init__(self, model: Engine) -> None: ...

    @overload
    @takes_arguments_of(EngineArguments)
    def __init__(self) -> None: ...

    def __init__(self, model: Any = DEFAULT_MODEL, **arguments: Any) -> None:
        if isinstance(model, Engine) and arguments:
            raise TypeError("give the arguments to the engine itself")
        super().__init__(model if isinstance(model, Engine) else Engine(model, **arguments))

    def status(self) -> Status:
        """A snapshot of the slots, the queue, the cache and whether the model is loaded. It never waits."""
        return self._target.status()


class SyncClient(SyncCalls[Client]):
    """A `Client` whose calls block, with the same arguments. Any number of threads may call at once."""

    def __init__(
        self, address: str | os.PathLike[str] = DEFAULT_ADDRESS, *, api_key: str | None = None
    ) -> None:
        super().__init__(Client(address, api_key=api_key))

    def status(self, model: str = "") -> Status:
        """The latest that the server has pushed, of the named model or of `self.model`. It never waits."""
        return self._target.status(model)
