"""The slot dispatcher: the only owner of the llama context, which a decode thread loads, runs and frees."""

from collections.abc import Callable

from callboard.engine.log import get_logger
from callboard.engine.messages import Command, KeepCached, Load, LoadFailed, Results, StepReport, Unload
from callboard.engine.step.runtime import Loaded
from callboard.protocols.events import CacheStatus, Phase, SlotStatus, Step

from ..base import Actor, Inbox
from .decode_thread import DecodeThread, ThreadEnded, ThreadLoaded, ThreadNews, ThreadPosted, ThreadStopped

log = get_logger(__name__)

SlotDispatcherMessage = Command | Load | Unload | KeepCached | ThreadNews


class SlotDispatcher(Actor[SlotDispatcherMessage]):
    """Each load of the model has a decode thread of its own, which starts when the one before has freed its memory."""

    def __init__(
        self,
        inbox: Inbox[SlotDispatcherMessage],
        new_thread: Callable[[], DecodeThread],
        to_ingress: Callable[[Loaded | LoadFailed], None],
        to_dispatcher: Callable[[StepReport], None],
        to_results: Callable[[Results], None],
        on_steps: Callable[[list[Step]], None],
        on_stop: Callable[[BaseException | None], None],
    ) -> None:
        super().__init__(inbox)
        self._new_thread = new_thread
        self._to_ingress = to_ingress
        self._to_dispatcher = to_dispatcher
        self._to_results = to_results
        self._on_steps = on_steps
        self._on_stop = on_stop
        self._is_wanted = False
        self.thread: DecodeThread | None = None
        self.slots: list[SlotStatus] = []
        self.cache = CacheStatus()
        self.threads = 0

    @property
    def phase(self) -> Phase:
        runtime = self.thread and self.thread.runtime
        return runtime.stepper.gate.phase if runtime else "idle"

    def handle(self, message: SlotDispatcherMessage) -> None:
        if isinstance(message, Load):
            self._is_wanted = True
        elif self.thread:
            self._handle_for(self.thread, message)
        if self._is_wanted and self.thread is None:
            self.thread = self._new_thread()
            self.thread.start()
            self._on_steps([])

    def show_empty(self, slots: int, cells: int, threads: int = 0) -> None:
        self.slots = [SlotStatus(id=slot) for slot in range(slots)]
        self.cache, self.threads = CacheStatus(cells=cells), threads

    def _handle_for(self, thread: DecodeThread, message: Command | Unload | KeepCached | ThreadNews) -> None:
        match message:
            case ThreadPosted():
                self._pass_on(thread)
            case ThreadLoaded(runtime):
                stepper = runtime.stepper
                self.show_empty(runtime.info.slots, stepper.backend.traits.cells, stepper.core_lock.threads)
                self._to_ingress(Loaded(runtime))
            case KeepCached(prefixes):
                if thread.runtime:
                    thread.runtime.stepper.gate.pins = prefixes
            case Unload():
                self._is_wanted, thread.is_unloading = False, True
                thread.stop()
            case ThreadStopped(error):
                if not thread.is_unloading:
                    self._on_stop(error)
            case ThreadEnded(error):
                self._see_end(thread, error)
            case _:
                # The gate raises the abort flag if this command makes the running decode not worth finishing.
                thread.post(message)

    def _see_end(self, thread: DecodeThread, error: BaseException | None) -> None:
        thread.join()
        self.thread = None
        self.show_empty(len(self.slots), self.cache.cells)
        self._on_steps([])
        if thread.is_unloading:
            log.info("model unloaded", exc_info=error)
            return
        self._is_wanted = False
        # A thread that died after loading has stopped the engine, and the supervisor ends its open choices.
        if not thread.has_loaded:
            self._to_ingress(LoadFailed(error))

    def _pass_on(self, thread: DecodeThread) -> None:
        if posted := thread.outbox.take():
            self.slots, self.cache, self.threads = posted[-1].slots, posted[-1].cache, posted[-1].threads
            self._on_steps([each.step for each in posted if each.step])
            for each in posted:
                if each.report:
                    self._to_dispatcher(each.report)
            if items := [item for each in posted for item in each.results.items]:
                self._to_results(Results(items))
