"""The bytes that admitted requests hold, from their arrival until their results have been read."""

from dataclasses import dataclass

from callboard.engine.preparation import Cost
from callboard.protocols.errors import InvalidRequestError, OverloadedError

# Answers grow after they are admitted. Without room for that, a full queue would end the ones that are running.
HEADROOM = 1.25


@dataclass(slots=True)
class Holding:
    inputs: int = 0
    reserved: int = 0
    """For results that are sure to come."""
    written: int = 0

    @property
    def size(self) -> int:
        return self.inputs + max(self.reserved, self.written)


class Budget:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.held = 0

    @property
    def overdrawn(self) -> bool:
        return self.held > HEADROOM * self._limit

    def reserve(self, holding: Holding, cost: Cost) -> None:
        """Raises if there is no room."""
        more = cost.inputs + cost.results
        if holding.size + more > self._limit:
            raise InvalidRequestError(
                f"the request and its results need at least {holding.size + more} bytes of memory, and "
                f"`max_held_bytes` is {self._limit}: send fewer prompts, or lower `n` or `logprobs`",
                "too_large",
            )
        if more and self.held + more > self._limit:
            raise OverloadedError(
                f"the queue is full: its requests and unread results hold `max_held_bytes`, {self._limit} bytes"
            )
        holding.inputs += cost.inputs
        holding.reserved += cost.results
        self.held += more

    def write(self, holding: Holding, size: int) -> None:
        self.held -= holding.size
        holding.written += size
        self.held += holding.size

    def release_inputs(self, holding: Holding) -> None:
        self.held -= holding.inputs
        holding.inputs = 0

    def release(self, holding: Holding) -> None:
        self.held -= holding.size
        holding.inputs = holding.reserved = holding.written = 0

    def overdraft(self) -> OverloadedError:
        return OverloadedError(
            f"results have outgrown `max_held_bytes`, {self._limit} bytes, and this request's were the "
            "largest: lower `max_tokens`, `n` or `logprobs`"
        )
