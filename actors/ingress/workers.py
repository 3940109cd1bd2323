"""The threads on which the ingress prepares requests."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from callboard.engine.loan import Loan
from callboard.engine.preparation import Cost
from callboard.protocols.errors import OverloadedError, UnavailableError, without_frames
from callboard.protocols.loop import HostLoop

from ..threads import Threads
from .rota import MAX_TURNS
from .turns import Prepared, Turn, take_turn


class Workers:
    """There is a thread for every turn that the rota allows, so nothing queues here."""

    def __init__(self, model: Loan, loop: HostLoop, to_ingress: Callable[[Prepared], None]) -> None:
        self._model = model
        self._loop = loop
        self._to_ingress = to_ingress
        self._pool = Threads(MAX_TURNS, "callboard-prepare")

    def send(self, turn: Turn) -> None:
        try:
            self._pool.submit(partial(self._work, turn))
        except OverloadedError as error:
            self._to_ingress(Prepared(turn.serial, Cost(0, 0), without_frames(error)))

    def stop(self) -> None:
        self._pool.stop()

    def join(self) -> None:
        """Returns at once after the model is freed."""
        self._pool.join()

    def _work(self, turn: Turn) -> None:
        # Without the model the engine is stopping, and the supervisor ends every request with the reason.
        with suppress(UnavailableError), self._model:
            prepared = take_turn(turn, time.monotonic)
            self._loop.call_from_thread(lambda: self._to_ingress(prepared))
