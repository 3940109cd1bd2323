"""The exceptions, and how they map to and from `Failed` events."""

from collections.abc import Mapping

from msgspec.structs import replace

from .events import ErrorCode, Failed, Usage
from .replies import Reply


class CallboardError(Exception):
    """The base of every error that Callboard raises.

    Attributes:
        code: What the protocol calls this kind of error.
        path: The part of the request that is at fault, such as `messages[0].content`, or "" for the whole.
            The error's text begins with it.
    """

    code: ErrorCode = "internal"

    def __init__(self, message: str, code: ErrorCode | None = None, *, path: str = "") -> None:
        super().__init__(_subject(path) + message)
        self.path = path
        if code is not None:
            self.code = code


class ModelError(CallboardError):
    """The model could not be found, converted or loaded."""

    code: ErrorCode = "unavailable"


class InvalidRequestError(CallboardError, ValueError):
    """The request cannot be served as it is."""

    code: ErrorCode = "invalid_request"


class ContextOverflowError(InvalidRequestError):
    """The prompt is longer than the context.

    `max_length` is the most tokens that one choice may span. `prompt_tokens` is the prompt's length, or a lower
    bound if the prompt was too long to be worth tokenising.
    """

    code: ErrorCode = "context_overflow"

    def __init__(
        self,
        message: str,
        code: ErrorCode | None = None,
        *,
        path: str = "",
        prompt_tokens: int = 0,
        max_length: int = 0,
    ) -> None:
        super().__init__(message, code, path=path)
        self.prompt_tokens = prompt_tokens
        self.max_length = max_length


class OverloadedError(CallboardError):
    """The queue is full. The same request may succeed later."""

    code: ErrorCode = "overloaded"


class UnavailableError(CallboardError):
    """The engine has not started, has closed or broken, or cannot be reached."""

    code: ErrorCode = "unavailable"


class RequestTimeoutError(CallboardError, TimeoutError):
    """The request's `timeout` ran out. `partial` holds what it had produced."""

    code: ErrorCode = "timeout"
    partial = Reply(choices=[], usage=Usage())


class InvalidOutputError(CallboardError):
    """The answer fits the schema, but the type in `response_format` rejected it. `reply` holds it."""

    def __init__(self, message: str, code: ErrorCode | None = None, *, reply: Reply | None = None) -> None:
        super().__init__(message, code)
        self.reply = reply or Reply(choices=[], usage=Usage())


class ToolError(CallboardError):
    """Raise it in a tool to tell the model what went wrong. Of any other exception, the model reads only the type."""


_BY_CODE: dict[ErrorCode, type[CallboardError]] = {
    "invalid_request": InvalidRequestError,
    "unsupported": InvalidRequestError,
    "not_found": InvalidRequestError,
    "too_large": InvalidRequestError,
    "context_overflow": ContextOverflowError,
    "overloaded": OverloadedError,
    "unavailable": UnavailableError,
    "timeout": RequestTimeoutError,
}


def error_from(failure: Failed, partial: Reply | None = None) -> CallboardError:
    error = _BY_CODE.get(failure.code, CallboardError)(failure.message, failure.code)
    error.path = failure.path
    if isinstance(error, RequestTimeoutError) and partial is not None:
        error.partial = partial
    if isinstance(error, ContextOverflowError):
        error.prompt_tokens, error.max_length = failure.usage.prompt_tokens, failure.max_length or 0
    return error


def failure_from(error: CallboardError, request_id: str | None) -> Failed:
    failure = Failed(id=request_id, code=error.code, message=str(error), path=error.path)
    if isinstance(error, ContextOverflowError):
        return replace(failure, usage=Usage(prompt_tokens=error.prompt_tokens), max_length=error.max_length)
    return failure


def about(path: str, error: CallboardError) -> CallboardError:
    """The same error, as one about this part of the request."""
    failure = failure_from(error, None)
    if error.path:
        return error_from(renamed(failure, {error.path: path}))
    return error_from(replace(failure, path=path, message=f"{_subject(path)}is refused: {error}"))


def renamed(failure: Failed, names: Mapping[str, str]) -> Failed:
    """The failure in the caller's own terms. `names` maps paths in the native request to the caller's."""
    old = failure.path
    starts = [name for name in names if f"{old}.".startswith((f"{name}.", f"{name}["))]
    if not starts:
        return failure
    start = max(starts, key=len)
    path = names[start] + old.removeprefix(start)
    return replace(failure, path=path, message=_subject(path) + failure.message.removeprefix(_subject(old)))


def _subject(path: str) -> str:
    return path and f"`{path}` "


def without_frames(error: CallboardError) -> CallboardError:
    """An error that is kept makes a cycle with its frames, and their text would stay until the collector runs."""
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)
