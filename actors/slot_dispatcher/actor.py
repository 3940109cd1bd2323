"""The slot dispatcher: the only owner of the llama context, through its decode thread."""

from collections.abc import Callable

from callboard.engine.messages import Command, Internal, Results, StepReport
from callboard.engine.step.runtime import Runtime
from callboard.protocols.events import CacheStatus, Phase, SlotStatus, Step

from ..base import Actor, Inbox
from .decode_thread import DecodeThread


class ThreadPosted(Internal, frozen=True):
    """The decode thread's outbox is no longer empty."""


SlotDispatcherMessage = Command | ThreadPosted


class SlotDispatcher(Actor[SlotDispatcherMessage]):
    def __init__(
        self,
        inbox: Inbox[SlotDispatcherMessage],
        thread: DecodeThread,
        runtime: Runtime,
        to_dispatcher: Callable[[StepReport], None],
        to_results: Callable[[Results], None],
        on_steps: Callable[[list[Step]], None],
    ) -> None:
        super().__init__(inbox)
        self._thread = thread
        self._gate = runtime.stepper.gate
        self._to_dispatcher = to_dispatcher
        self._to_results = to_results
        self._on_steps = on_steps
        self.slots = [SlotStatus(id=slot) for slot in range(runtime.info.slots)]
        self.cache = CacheStatus(cells=runtime.stepper.backend.traits.cells)
        self.threads = runtime.stepper.turn.threads
        thread.on_posted = lambda: inbox.send(ThreadPosted())
        # The disk cache may have woken the thread, which then posted before anyone listened.
        inbox.send(ThreadPosted())

    @property
    def phase(self) -> Phase:
        return self._gate.phase

    def handle(self, message: SlotDispatcherMessage) -> None:
        if not isinstance(message, ThreadPosted):
            # The gate raises the abort flag if this command makes the running decode not worth finishing.
            self._gate.post(message)
        elif posted := self._thread.outbox.take():
            self.slots, self.cache, self.threads = posted[-1].slots, posted[-1].cache, posted[-1].threads
            self._on_steps([each.step for each in posted if each.step])
            for each in posted:
                if each.report:
                    self._to_dispatcher(each.report)
            if items := [item for each in posted for item in each.results.items]:
                self._to_results(Results(items))
