"""What the ingress and the code on its workers know of each other."""

from collections.abc import Callable, Generator, Sequence
from contextvars import ContextVar
from typing import NamedTuple, Protocol

from callboard.protocols.events import Tokenized
from callboard.protocols.requests import Request

from .tasks import Callbacks, Task


class Foresight(NamedTuple):
    """Makes a chat into work ahead: its task computes what the conversation's next prompt will begin with."""

    after_cut: bool
    """It is for the prompt after `truncate` next drops old turns, if that is near."""
    cached: Sequence[int] = ()
    """Tokens that the cache is known to hold. If they leave little to gain, there is no task."""


class Arrival(NamedTuple):
    """What is fixed when a request is admitted. Its tasks are numbered from `serial`."""

    serial: int
    time: float
    callbacks: Callbacks = Callbacks()
    owner: str = ""
    """The authenticated tenant. It travels beside the request, so that no hook can lose it."""
    foresight: Foresight | None = None


class Cost(NamedTuple):
    """The bytes that one more prompt takes, and that its results are sure to take."""

    inputs: int = 0
    results: int = 0


Preparation = Generator[Cost, None, list[Task] | Tokenized]
"""Yields after each prompt. There it may be put aside for more urgent work, or dropped."""


class Prepares(Protocol):
    def prepare(self, request: Request, arrival: Arrival) -> Preparation:
        """Does nothing until a worker runs the result."""


is_abandoned: ContextVar[Callable[[], bool]] = ContextVar("is_abandoned", default=bool)
"""Set by a worker, for the request that it is preparing."""


class Abandoned(BaseException):
    """Passes through `except Exception`, which would take it for the request's fault."""


def checkpoint() -> None:
    """Call it between the pieces of long work. It stops the work if nobody wants the result any more."""
    if is_abandoned.get()():
        raise Abandoned
