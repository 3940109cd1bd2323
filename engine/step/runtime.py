"""A loaded model, as the actors see it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

from callboard.protocols.events import ModelInfo

from ..preparation import Prepares
from ..settings import ProgressCallback, Settings
from .stepper import Stepper


class Runtime(NamedTuple):
    info: ModelInfo
    preparer: Prepares
    stepper: Stepper


Loader = Callable[[Settings, ProgressCallback], AbstractContextManager[Runtime]]
"""Entered and left on the decode thread. The callback raises to stop a load."""
