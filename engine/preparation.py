"""What the ingress and the code on its workers know of each other."""

from typing import Protocol

from callboard.protocols.events import Tokenized
from callboard.protocols.requests import Request

from .tasks import Callbacks, Task


class Prepares(Protocol):
    def prepare(self, request: Request, arrival: float, callbacks: Callbacks = ...) -> list[Task] | Tokenized:
        """Runs on a worker thread."""
