"""How long work reports to its caller, and how the caller stops it."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with a stage's description, the bytes done and the bytes in all (0 when unknown)."""


class Interrupted(BaseException):
    """Carries a callback's exception past the handlers that would take it for a disk or network error."""

    def __init__(self, reason: Exception) -> None:
        self.reason = reason


def interruptible(progress: Progress | None) -> Progress:
    def report(stage: str, done: int, total: int) -> None:
        try:
            if progress is not None:
                progress(stage, done, total)
        except Exception as reason:
            raise Interrupted(reason) from None

    return report
