"""An engine that is freed when idle, and loaded again for the next request."""

import gc
import time

import anyio
import anyio.to_thread
from msgspec.structs import replace

from callboard.engine.log import get_logger
from callboard.engine.machine import return_freed_memory
from callboard.engine.settings import Settings
from callboard.protocols.errors import CallboardError, UnavailableError
from callboard.protocols.events import ModelInfo, Status
from callboard.protocols.loop import HostLoop

from .lasting_channel import Demand, LastingChannel
from .serving.models import EngineChannel, ServedEngine

log = get_logger(__name__)

_POLL_SECONDS = 0.02


class OnDemand:
    """Its channels outlive an unload. All requests must come through them, or it would miss their use."""

    def __init__(self, engine: ServedEngine, idle_seconds: float) -> None:
        self._engine = engine
        self._demand = Demand(engine.settings.limits, self.status, self.count_refusal)
        self._idle_seconds = idle_seconds
        self._asleep = False
        self._handing_over = False
        self._load_failure: str | None = None
        self._keeper: anyio.CancelScope | None = None

    @property
    def settings(self) -> Settings:
        return self._engine.settings

    @settings.setter
    def settings(self, settings: Settings) -> None:
        self._engine.settings = settings

    @property
    def info(self) -> ModelInfo:
        return self._engine.info

    def status(self) -> Status:
        status = self._engine.status()
        return replace(status, queue=self._demand.waiting_prompts) if self._asleep else status

    def render_metrics(self) -> bytes:
        return self._engine.render_metrics()

    def problem(self) -> str | None:
        return (self._demand.refusal or self._load_failure) if self._asleep else self._engine.problem()

    def count_refusal(self, code: str) -> None:
        self._engine.count_refusal(code)

    def connect(self, owner: str = "") -> EngineChannel:
        if self._asleep and self._keeper is None:
            raise UnavailableError("the engine is closed")
        return LastingChannel(self._demand, None if self._asleep else self._engine.connect(owner), owner)

    async def start(self) -> None:
        await self._engine.start()
        self._stopped = anyio.Event()
        scope = self._keeper = anyio.CancelScope()
        HostLoop().spawn(lambda: self._keep(scope))

    async def drain(self) -> None:
        self._demand.refusal = "the engine is shutting down"
        while self._handing_over or (self._asleep and self._demand.waiting_prompts):  # noqa: ASYNC110
            await anyio.sleep(_POLL_SECONDS)
        if not self._asleep:
            await self._engine.drain()

    async def aclose(self) -> None:
        self._demand.refusal = "the engine is closed"
        if keeper := self._keeper:
            self._keeper = None
            keeper.cancel()
            await self._stopped.wait()
        await self._engine.aclose()
        for channel in list(self._demand.channels):
            channel.fail_waiting(self._demand.refusal)
            channel.close()

    async def _keep(self, scope: anyio.CancelScope) -> None:
        try:
            with scope:
                while True:
                    await self._until_idle()
                    async with anyio.create_task_group() as tasks:
                        tasks.start_soon(self._expire_waiting)
                        await self._unload()
                        await self._load_when_wanted()
                        tasks.cancel_scope.cancel()
        except Exception as error:
            log.exception("idle unloading failed")
            self._demand.refusal = f"the model could not be unloaded or loaded again: {error!r}"
            for channel in self._demand.channels:
                channel.fail_waiting(self._demand.refusal)
        finally:
            self._stopped.set()

    async def _until_idle(self) -> None:
        self._demand.last_used = time.monotonic()
        while True:
            busy = self._demand.refusal or any(channel.open for channel in self._demand.channels)
            left = self._idle_seconds - (0 if busy else time.monotonic() - self._demand.last_used)
            if left <= 0:
                return
            await anyio.sleep(left)

    async def _unload(self) -> None:
        self._asleep = True
        for channel in self._demand.channels:
            channel.detach()
        await self._engine.aclose()
        # Cycles hold the host cache, and an idle process might not collect them for hours.
        gc.collect()
        await anyio.to_thread.run_sync(return_freed_memory)
        for channel in self._demand.channels:
            channel.report_status()
        log.info("model unloaded", model=self.info.name, idle_seconds=self._idle_seconds)

    async def _load_when_wanted(self) -> None:
        while self._asleep:
            await self._demand.wanted.wait()
            try:
                await self._engine.start()
            except CallboardError as error:
                # The next request tries again: the file may be back by then, or the memory free.
                log.error("model failed to load", model=self.info.name, error=str(error))
                self._load_failure = f"the model could not be loaded again: {error}"
                for channel in self._demand.channels:
                    channel.fail_waiting(self._load_failure)
            else:
                self._asleep, self._load_failure = False, None
                await self._hand_over()
            self._demand.wanted = anyio.Event()

    async def _hand_over(self) -> None:
        """A drain has to wait for this, or the engine would refuse the requests that waited for it."""
        self._handing_over = True
        try:
            for channel in list(self._demand.channels):
                await channel.attach(self._engine)
        finally:
            self._handing_over = False

    async def _expire_waiting(self) -> None:
        while True:
            await self._demand.wanted.wait()
            await anyio.sleep(_POLL_SECONDS)
            for channel in self._demand.channels:
                channel.expire_waiting()
