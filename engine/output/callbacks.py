"""Runs a caller's own functions on the decode thread, where nothing that they do may reach another request."""

import inspect
from array import array
from collections.abc import Callable

import numpy as np

from callboard.protocols.errors import CallboardError

from ..user_calls import calling
from .sampling import Logits

# Stands for infinity, and stays finite when it is divided by the lowest temperature.
_HIGHEST_LOGIT = 1e30


def _call(name: str, function: Callable[..., object], *arguments: object) -> object:
    try:
        with calling(name):
            result = function(*arguments)
    # `sys.exit()` would otherwise end the decode thread.
    except BaseException as error:
        raise CallboardError(f"raised {type(error).__name__}: {error}", path=name) from error
    if inspect.iscoroutine(result):
        result.close()
        raise CallboardError("must be a plain function, not an async one", path=name)
    return result


class Processor:
    """One choice's `logits_processor`. It is given copies, because the row is the library's memory."""

    def __init__(self, function: Callable[..., object], prompt: list[int]) -> None:
        self._function = function
        self._tokens = array("i", prompt)

    def accept(self, token: int) -> None:
        self._tokens.append(token)

    def apply(self, logits: Logits) -> None:
        returned = _call("logits_processor", self._function, np.array(self._tokens, np.intc), logits.copy())
        values = np.asarray(returned)
        if values.shape != logits.shape or values.dtype.kind not in "fiu":
            raise CallboardError(
                f"must return an array of {len(logits)} numbers, "
                f"not {type(returned).__name__} of shape {values.shape}",
                path="logits_processor",
            )
        if np.isnan(values).any():
            raise CallboardError("returned a logit that is not a number", path="logits_processor")
        with np.errstate(over="ignore"):
            logits[:] = values
        np.minimum(logits, _HIGHEST_LOGIT, out=logits)


class StopCondition:
    """One choice's `stop_when`, which is asked whenever the answer has grown."""

    def __init__(self, function: Callable[[str], object]) -> None:
        self._function = function
        self._answer = ""
        self._asked_at = 0

    def add(self, text: str) -> None:
        self._answer += text

    def is_met(self) -> bool:
        if len(self._answer) == self._asked_at:
            return False
        self._asked_at = len(self._answer)
        verdict = _call("stop_when", self._function, self._answer)
        return bool(_call("stop_when", bool, verdict))
