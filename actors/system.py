"""An engine, as its application and its doors see it. It can start again after it has closed."""

from callboard.engine.settings import Settings
from callboard.engine.step.runtime import Loader
from callboard.protocols.errors import UnavailableError
from callboard.protocols.events import ModelInfo, Status

from .ingress.channel import LocalChannel
from .metrics import Metrics
from .supervisor import NOT_STARTED, Supervisor


class ActorSystem:
    """Has a `Supervisor` for each run. Between runs it keeps its counters, and answers from the last one."""

    def __init__(self, settings: Settings, load: Loader) -> None:
        self.settings = settings
        self.metrics = Metrics(self.status, lambda: self.actors.ingress.admission.budget.held)
        self._load = load
        self._run: Supervisor | None = None
        self._earlier_info: ModelInfo | None = None

    @property
    def actors(self) -> Supervisor:
        if self._run is None:
            raise UnavailableError(NOT_STARTED)
        return self._run

    @property
    def info(self) -> ModelInfo | None:
        """The model as it was last loaded."""
        return (self._run.ingress.info if self._run else None) or self._earlier_info

    def status(self) -> Status:
        return self.actors.status()

    def problem(self) -> str | None:
        return self._run.problem() if self._run else NOT_STARTED

    def connect(self, owner: str = "") -> LocalChannel:
        return self.actors.connect(owner)

    async def start(self) -> None:
        if (earlier := self._run) and earlier.ended:
            # Its model may not be freed yet, and two may not fit.
            await earlier.aclose()
        if self._run and not self._run.ended:
            raise RuntimeError("the engine has already started")
        self._earlier_info = self.info
        self._run = Supervisor(self.settings, self._load, self.metrics)
        await self._run.start()

    async def drain(self) -> None:
        """Refuses new requests, and returns when the open ones have ended."""
        if self._run:
            await self._run.ingress.drain()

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
