"""Checks that RPC workers answer, before this process connects to them.

llama.cpp waits for a worker for ever, and ends its process over a wrong answer. So a child process asks first.
"""

import time
from collections.abc import Sequence

from callboard.protocols.errors import ModelError

from ..settings import ProgressCallback
from .child import ChildDiedError, call_in_child, tell

ANSWER_SECONDS = 10.0
_CONNECTING = "callboard connects to "
_START_SECONDS = 120.0


def check_workers(addresses: Sequence[str], progress: ProgressCallback) -> None:
    """Raises `ModelError` for the first that does not answer."""
    address, asked_at = "", 0.0

    def follow(line: str) -> bool:
        nonlocal address, asked_at
        progress("Connecting to the workers", 0, 0)
        if is_ours := line.startswith(_CONNECTING):
            address, asked_at = line.removeprefix(_CONNECTING), time.monotonic()
        if address and time.monotonic() > asked_at + ANSWER_SECONDS:
            raise ModelError(
                f"the worker at {address} has not answered in {ANSWER_SECONDS:g} s. "
                "A worker serves one engine at a time, so it may be in use."
            )
        return is_ours

    try:
        call_in_child(
            "workers:connect", list(addresses), follow, _START_SECONDS + ANSWER_SECONDS * len(addresses)
        )
    except ChildDiedError as error:
        raise ModelError(f"the worker at {address or addresses[0]} cannot be used: {error}") from None


def connect(addresses: list[str]) -> None:
    """The child's part."""
    from .devices import of_workers

    for address in addresses:
        tell(f"\n{_CONNECTING}{address}")
        of_workers([address])
