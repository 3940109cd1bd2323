"""A loaded model, as the actors see it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

from callboard.protocols.events import ModelInfo

from ..messages import Internal
from ..preparation import Prepares
from ..settings import ProgressCallback, Settings
from ..threads import ThreadPool
from .stepper import Stepper

# The preparation queue and the deferrals each bound their own work, and this is a thread for all of it.
_MOST_WORKERS = 24


def new_workers() -> ThreadPool:
    return ThreadPool(_MOST_WORKERS, "callboard-worker")


class Runtime(NamedTuple):
    info: ModelInfo
    preparer: Prepares
    stepper: Stepper
    workers: ThreadPool
    """Every other thread that uses the model. The decode thread closes the pool before it frees the model."""


class Loaded(Internal, frozen=True):
    runtime: Runtime


Loader = Callable[[Settings, ProgressCallback], AbstractContextManager[Runtime]]
"""Entered and left on the decode thread. The callback raises to stop a load."""
