"""A host's own code, run for every request at every door."""

from callboard.protocols.events import Done, Failed
from callboard.protocols.requests import Request


class Hooks:
    """Subclass it. Both methods run on the event loop, so they must be quick."""

    def on_request(self, request: Request) -> Request | None:
        """Raise to refuse the request, or return a changed one to run in its place."""
        return None

    def on_end(self, request: Request, outcome: Done | Failed) -> None:
        """Called once for each request that `on_request` let through."""
