"""The models behind the doors, and which of them a request goes to."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import anyio
from msgspec.structs import replace

from callboard.engine.log import get_logger
from callboard.engine.settings import Settings
from callboard.protocols.errors import CallboardError, UnavailableError
from callboard.protocols.events import ModelInfo, ModelTask, Status
from callboard.protocols.requests import Embed, Generation, Infill, Request, Rerank, Tokenize

from ...metrics import Metrics
from ..channel import LocalChannel
from ..naming import is_name_of, unknown_name, with_adapter
from .arriving import ArrivingBytes

log = get_logger(__name__)

# A door applies these before it knows the model.
_DOOR_LIMITS = ("max_body_bytes", "max_json_depth", "max_connections", "max_send_seconds")
_TASKS: dict[type, ModelTask] = {Infill: "infill", Embed: "embed", Rerank: "rerank", Generation: "generate"}


class ServedEngine(Protocol):
    """What a door needs of an `ActorSystem`."""

    settings: Settings
    metrics: Metrics

    @property
    def info(self) -> ModelInfo | None: ...

    def connect(self, owner: str = "") -> LocalChannel:
        """`owner` is the tenant that the caller's key belongs to."""

    def status(self) -> Status: ...

    def problem(self) -> str | None:
        """Why the engine should get no traffic, or None if it is healthy."""

    async def start(self) -> None: ...

    async def drain(self) -> None: ...

    async def aclose(self) -> None: ...


class Model(NamedTuple):
    """An engine under a name that no other has. `known` is None until it has loaded once."""

    name: str
    engine: ServedEngine
    known: ModelInfo | None
    source: str
    """What the operator gave, as an absolute path. For a link, `name` is that of its target."""

    @property
    def info(self) -> ModelInfo:
        if self.known is None:
            raise UnavailableError(self.engine.problem() or "the engine has not started")
        return self.known

    @property
    def adapters(self) -> list[str]:
        return self.known.adapters if self.known else list(self.engine.settings.adapters)

    def can(self, task: ModelTask) -> bool:
        return self.known is not None and task in self.known.tasks


class Target(NamedTuple):
    """Where a request goes. `adapter` is set if the request named one in place of a model."""

    model: Model
    adapter: str | None = None

    def addressed(self, request: Request) -> Request:
        if self.adapter and isinstance(request, Generation):
            request = with_adapter(request, self.adapter)
        return replace(request, model=(self.model.engine.info or self.model.info).name)


class Service:
    def __init__(self, engines: Sequence[ServedEngine]) -> None:
        if not engines:
            raise ValueError("there is no engine to serve")
        self._engines = list(dict.fromkeys(engines))
        self._source_names = {engine: _name_of(engine.settings) for engine in engines}
        self._sources = {engine: os.path.abspath(engine.settings.model) for engine in engines}
        for engine in self._engines:
            share = min(engine.settings.memory_share, 1 / len(self._engines))
            engine.settings = replace(engine.settings, memory_share=share)
        self._starting = False
        limits = [engine.settings.limits for engine in engines]
        widest = {name: max(getattr(each, name) for each in limits) for name in _DOOR_LIMITS}
        self.limits = replace(limits[-1], **widest)
        self.http_requests: dict[tuple[str, str], list[LocalChannel]] = {}
        """The channels of the open ones, by their owner and id, for `POST /update`."""
        self.arriving = ArrivingBytes(self.limits)

    def models(self) -> list[Model]:
        """In the order given. A model that has failed keeps its place, so its requests go to no other."""
        if self._starting:
            raise UnavailableError("the engine has not started")
        models: dict[str, Model] = {}
        for engine in self._engines:
            info = engine.info
            name = plain = info.name if info else self._source_names[engine]
            copies = 1
            while name in models:
                copies += 1
                name = f"{plain}-{copies}"
            models[name] = Model(name, engine, info and replace(info, name=name), self._sources[engine])
        return list(models.values())

    def find(self, name: str, task: ModelTask | None, adapter: str | None = None) -> Target:
        """The model or adapter of that name. Without a `task`, any model could answer.

        Any name will do where only one could, and no name means the last that can. Otherwise this raises.
        """
        models = self.models()[::-1]
        named = _named(name, models) if name else []
        if len(named) == 1:
            return named[0]
        # A model that has not loaded might have been able to, and its problem is then the better answer.
        able = [model for model in models if model.known is None or task is None or model.can(task)]
        able = [model for model in able if adapter in model.adapters] or able
        targets = [Target(model) for model in able]
        if task in (None, "generate", "infill") and not adapter:
            targets += [Target(model, each) for model in able for each in model.adapters]
        if name and (named or len(targets) > 1):
            raise unknown_name(name, sorted(each.adapter or each.model.name for each in named or targets))
        best = [*(model for model in able if model.can(task or "generate")), *able, *models]
        return Target(best[0])

    def route(self, request: Request) -> Target:
        asked = request.input if isinstance(request, Tokenize) else request
        task = next((task for kind, task in _TASKS.items() if isinstance(asked, kind)), None)
        name = request.model or getattr(asked, "model", "")
        return self.find(name, task, getattr(asked, "adapter", None))

    def count_refusal(self, code: str, target: Target | None) -> None:
        """For a request that a door turned away, perhaps before its model was known."""
        (target.model.engine if target else self._engines[-1]).metrics.count_request(code)

    async def start(self) -> None:
        """Loads one model after another, so that each sees what memory is left. Raises only if all fail."""
        self._starting, failures = True, []
        for engine in self._engines:
            try:
                await engine.start()
            except CallboardError as error:
                failures.append(error)
                if len(failures) == len(self._engines):
                    raise
                log.error("model failed to load", model=self._source_names[engine], error=str(error))
        self._starting = False

    async def drain(self) -> None:
        """Refuses new requests, and returns when the open ones have ended."""
        async with anyio.create_task_group() as tasks:
            for engine in self._engines:
                tasks.start_soon(engine.drain)

    async def aclose(self) -> None:
        async with anyio.create_task_group() as tasks:
            for engine in self._engines:
                tasks.start_soon(engine.aclose)


def _name_of(settings: Settings) -> str:
    """A local path is the operator's business."""
    source = os.fspath(settings.model)
    return Path(source).name if os.path.isabs(source) or os.path.exists(source) else source


def _named(name: str, models: list[Model]) -> list[Target]:
    """Those that fit the name best. There are several if it leaves out what tells them apart."""
    return (
        [Target(model) for model in models if name == model.name]
        or [Target(model, name) for model in models if name in model.adapters]
        or [
            Target(model)
            for model in models
            if is_name_of(name, model.source) or os.path.abspath(name) == model.source
        ]
        or [Target(model) for model in models if is_name_of(name, model.name)]
    )
