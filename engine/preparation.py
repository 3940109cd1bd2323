"""What the ingress and the code on its workers know of each other."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Protocol

from callboard.protocols.events import Tokenized
from callboard.protocols.requests import Request

from .tasks import Callbacks, Task

is_abandoned: ContextVar[Callable[[], bool]] = ContextVar("is_abandoned", default=bool)
"""Set by a worker, for the request that it is preparing."""


class Abandoned(BaseException):
    """Passes through `except Exception`, which would take it for the request's fault."""


def checkpoint() -> None:
    """Call it between the pieces of long work. It stops the work if nobody wants the result any more."""
    if is_abandoned.get()():
        raise Abandoned


class Prepares(Protocol):
    def prepare(self, request: Request, arrival: float, callbacks: Callbacks = ...) -> list[Task] | Tokenized:
        """Runs on a worker thread."""
