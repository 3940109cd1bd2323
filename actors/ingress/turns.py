"""One turn of a request's preparation, as a worker takes it."""

from collections.abc import Callable

from callboard.engine.messages import Internal
from callboard.engine.preparation import Abandoned, Cost, Preparation, checkpoint, is_abandoned
from callboard.engine.tasks import Task
from callboard.protocols.errors import CallboardError, without_frames
from callboard.protocols.events import Tokenized

# A turn for each short prompt would cost more in wake-ups of the loop than the prompt itself.
TURN_SECONDS = 0.02


class Turn(Internal, frozen=True):
    serial: int
    preparation: Preparation
    is_abandoned: Callable[[], bool]


class Prepared(Internal, frozen=True):
    """A turn has ended. Without an outcome, the request needs another."""

    serial: int
    cost: Cost
    outcome: list[Task] | Tokenized | BaseException | None


def take_turn(turn: Turn, clock: Callable[[], float]) -> Prepared:
    ends, inputs, results = clock() + TURN_SECONDS, 0, 0
    outcome: list[Task] | Tokenized | BaseException | None = None
    before = is_abandoned.set(turn.is_abandoned)
    try:
        while True:
            checkpoint()
            cost = next(turn.preparation)
            inputs, results = inputs + cost.inputs, results + cost.results
            if clock() >= ends:
                break
    except StopIteration as finished:
        outcome = finished.value
    except Abandoned:
        pass
    except CallboardError as error:
        outcome = without_frames(error)
    except BaseException as error:
        # Also a panic in a Rust library, which is no `Exception`.
        outcome = error
    is_abandoned.reset(before)
    return Prepared(turn.serial, Cost(inputs, results), outcome)
