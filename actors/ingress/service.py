"""What a door needs of the engine behind it."""

from typing import Protocol

from callboard.engine.settings import Settings
from callboard.protocols.events import ModelInfo, Status

from .channel import Channel


class Service(Protocol):
    settings: Settings

    @property
    def info(self) -> ModelInfo: ...

    def connect(self) -> Channel: ...

    def status(self) -> Status: ...

    def render_metrics(self) -> bytes: ...

    def problem(self) -> str | None:
        """Why the engine should get no traffic, or None if it is healthy."""

    def count_refusal(self, code: str) -> None:
        """For a request that a door turned away before the ingress saw it."""
