"""A host's own code, run for every request at every door."""

from inspect import iscoroutinefunction

from msgspec.structs import replace

from callboard.protocols.errors import CallboardError, InvalidRequestError
from callboard.protocols.events import Done, Failed
from callboard.protocols.requests import Request

from .log import get_logger
from .user_calls import ends_the_program

log = get_logger(__name__)


class Hooks:
    """Subclass it. Both methods run on the event loop, so they must be quick."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if iscoroutinefunction(cls.on_request) or iscoroutinefunction(cls.on_end):
            raise TypeError("the methods of `Hooks` must be plain functions, not `async def`")

    def on_request(self, request: Request) -> Request | None:
        """Raise to refuse the request, or return a changed one to run in its place, under the same id.

        One of Callboard's errors reaches the caller as it is. A `ValueError` has the code `invalid_request`, a
        `PermissionError` has `unauthorized`, and anything else has `internal`, and only the log has its text.
        """
        return None

    def on_end(self, request: Request, outcome: Done | Failed) -> None:
        """Called once for each request that `on_request` let through, before its caller sees the end."""


class GuardedHooks:
    """Keeps a failure of the host's code to the request that it was called for."""

    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks

    def on_request(self, request: Request) -> Request:
        """Raises only `CallboardError`."""
        try:
            changed = self._hooks.on_request(request)
            if not isinstance(changed, Request | None):
                raise TypeError(f"it must return a request or None, not {type(changed).__name__}")
        except (CallboardError, KeyboardInterrupt, SystemExit):
            raise
        except ValueError as error:
            raise InvalidRequestError(str(error)) from error
        except PermissionError as error:
            raise CallboardError(str(error), "unauthorized") from error
        # A plain function is never cancelled, so a cancellation from it is a failure like any other.
        except BaseException as error:
            log.exception("on_request failed", request_id=request.id)
            raise CallboardError(f"on_request failed with {type(error).__name__}") from error
        if changed is None:
            return request
        return changed if changed.id == request.id else replace(changed, id=request.id)

    def on_end(self, request: Request, outcome: Done | Failed) -> None:
        try:
            self._hooks.on_end(request, outcome)
        except BaseException as error:
            if ends_the_program(error):
                raise
            log.exception("on_end failed", request_id=request.id)
