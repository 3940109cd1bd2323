"""A loaded model, as the actors see it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

from callboard.protocols.events import ModelInfo

from .preparation import Preparer
from .scheduling.stepper import Stepper
from .settings import ProgressCallback, Settings


class Runtime(NamedTuple):
    info: ModelInfo
    preparer: Preparer
    stepper: Stepper
    takes_every_core: bool = False


Loader = Callable[[Settings, ProgressCallback], AbstractContextManager[Runtime]]
"""Entered and left on the decode thread. The callback raises to stop a load."""


def load_llama(settings: Settings, progress: ProgressCallback) -> AbstractContextManager[Runtime]:
    # Importing the binding loads the library, which is too slow for the event loop.
    from .llama.loading import load

    return load(settings, progress)
