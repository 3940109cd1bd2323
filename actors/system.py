"""An engine, as its owner and its doors see it. It can start again after it has closed."""

import anyio

from callboard.engine.log import get_logger
from callboard.engine.settings import Settings
from callboard.engine.step.runtime import Loader
from callboard.protocols.errors import UnavailableError
from callboard.protocols.events import ModelInfo, Status

from .ingress.channel import Channel
from .metrics import Metrics
from .supervisor import Supervisor
from .wiring import Actors

log = get_logger(__name__)

_DRAIN_POLL_SECONDS = 0.02
_NOT_STARTED = "the engine has not started"


class ActorSystem:
    """Between runs it keeps its counters, and answers `info` and `status` from the last one."""

    def __init__(self, settings: Settings, load: Loader) -> None:
        self.settings = settings
        self._load = load
        self._metrics = Metrics(self.status, lambda: self.actors.ingress.admission.budget.held)
        self._run: Supervisor | None = None
        self._actors: Actors | None = None

    @property
    def actors(self) -> Actors:
        if self._actors is None:
            raise UnavailableError(self.problem() or _NOT_STARTED)
        return self._actors

    @property
    def info(self) -> ModelInfo:
        return self.actors.info

    def status(self) -> Status:
        return self.actors.status()

    def render_metrics(self) -> bytes:
        return self._metrics.render()

    def problem(self) -> str | None:
        if (run := self._run) is None:
            return _NOT_STARTED
        if run.ended or run.actors is None:
            return run.ended or _NOT_STARTED
        return run.actors.ingress.admission.refusal or (
            "the decode thread is stuck" if run.thread.stuck else None
        )

    def count_refusal(self, code: str) -> None:
        self._metrics.count_request(code)

    def connect(self, owner: str = "", *, for_door: bool = True) -> Channel:
        if self._run is None:
            raise UnavailableError(_NOT_STARTED)
        return self._run.connect(for_door, owner)

    async def start(self) -> None:
        if (earlier := self._run) and earlier.ended:
            # Its model may not be freed yet, and two may not fit.
            await earlier.aclose()
        if self._run and not self._run.ended:
            raise RuntimeError("the engine has already started")
        self._run = Supervisor(self.settings, self._load, self._metrics)
        self._actors = await self._run.start()
        info = self.info
        log.info(
            "engine started", model=info.name, slots=info.slots, ctx_size=info.ctx_size, devices=info.devices
        )

    async def drain(self) -> None:
        """Refuses new requests, and returns when the open ones have ended."""
        admission = self.actors.ingress.admission
        admission.refusal = admission.refusal or "the engine is shutting down"
        while admission.requests:  # noqa: ASYNC110
            await anyio.sleep(_DRAIN_POLL_SECONDS)

    async def aclose(self) -> None:
        """Ends open requests with an error, and waits until the model is freed."""
        if self._run:
            await self._run.aclose()

    def abandon(self) -> bool:
        """Closes without waiting, from any thread or a finalizer. Says whether the engine was running."""
        if (run := self._run) is None or run.ended:
            return False
        run.abandon()
        return True
