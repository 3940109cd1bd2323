"""The ingress's record of one request."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from callboard.engine.preparation import Arrival, Preparation
from callboard.protocols.errors import CallboardError
from callboard.protocols.events import Done, Failed, Usage
from callboard.protocols.mailbox import Mailbox
from callboard.protocols.requests import Request

from .budget import Holding


class Sender(NamedTuple):
    """The channel that a request came through."""

    mailbox: Mailbox
    on_end: Callable[[str], object]
    """Takes a request's id, just before its last event is written."""
    owner: str = ""


@dataclass(slots=True, eq=False)
class OpenRequest:
    """One request, from its arrival until its last event has been read."""

    id: str
    arrival: Arrival
    sender: Sender
    prompts: int
    """The places that it takes in the queue."""
    choices: int
    holding: Holding
    request: Request | None
    """As it was given. Hooks may know it by its identity."""
    checked: Request | None
    size: int
    admitted_priority: int
    paused: bool = False
    is_updated: bool = False
    """Its caller has changed its priority, or paused it, at some time."""
    update_is_due: bool = False
    preparation: Preparation | None = None
    has_reader: bool = True
    cancelled_at: float | None = None
    is_cut_short: bool = False
    """A cancel that comes after the last token cuts nothing short."""
    only_holds_a_pin: bool = False
    open_tasks: set[int] = field(default_factory=set)
    usages: list[Usage] = field(default_factory=list)
    failure: CallboardError | None = None
    last_event: Done | Failed | None = None

    @property
    def serial(self) -> int:
        return self.arrival.serial

    @property
    def priority(self) -> int:
        return self.holding.flow.priority

    @property
    def is_ahead(self) -> bool:
        """It is the engine's own, and neither hooks, usage nor the log see it."""
        return self.arrival.foresight is not None

    @property
    def needs_the_model(self) -> bool:
        return not (self.is_ahead or self.only_holds_a_pin)
