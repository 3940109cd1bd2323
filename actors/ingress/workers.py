"""The threads on which the ingress prepares requests."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from callboard.engine.loan import Loan

PREPARATION_THREADS = 4

Result = TypeVar("Result")


class Workers:
    def __init__(self, model: Loan) -> None:
        self._model = model
        self._pool = ThreadPoolExecutor(PREPARATION_THREADS, "callboard-prepare")

    def submit(self, work: Callable[[], Result]) -> Future[Result]:
        def with_the_model() -> Result:
            with self._model:
                return work()

        return self._pool.submit(with_the_model)

    def stop(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def join(self) -> None:
        """Returns at once after the model is freed."""
        self._pool.shutdown()
