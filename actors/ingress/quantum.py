"""One quantum of a request's preparation, as a worker takes it."""

from collections.abc import Callable

from callboard.engine.messages import Internal
from callboard.engine.preparation import Abandoned, Cost, Preparation, checkpoint, is_abandoned
from callboard.engine.tasks import Task
from callboard.protocols.errors import CallboardError, without_frames
from callboard.protocols.events import Tokenized

# A quantum for each short prompt would cost more in wake-ups of the loop than the prompt itself.
QUANTUM_SECONDS = 0.02


class Quantum(Internal, frozen=True):
    serial: int
    preparation: Preparation
    is_abandoned: Callable[[], bool]


class Prepared(Internal, frozen=True):
    """A quantum has ended. Without an outcome, the request needs another."""

    serial: int
    cost: Cost
    outcome: list[Task] | Tokenized | BaseException | None
    seconds: float = 0.0


def run_quantum(quantum: Quantum, clock: Callable[[], float]) -> Prepared:
    began, inputs, results = clock(), 0, 0
    outcome: list[Task] | Tokenized | BaseException | None = None
    before = is_abandoned.set(quantum.is_abandoned)
    try:
        while True:
            checkpoint()
            cost = next(quantum.preparation)
            inputs, results = inputs + cost.inputs, results + cost.results
            if clock() >= began + QUANTUM_SECONDS:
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
    return Prepared(quantum.serial, Cost(inputs, results), outcome, clock() - began)
