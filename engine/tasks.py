"""The unit of scheduling: one prompt, with its choices."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from callboard.protocols.events import Delta, FinishReason
from callboard.protocols.requests import Chat

LogitsProcessor = Callable[[NDArray[np.intc], NDArray[np.float32]], NDArray[np.float32]]
"""Takes the token ids of the prompt and the answer so far, and the logits. Returns the logits to sample from."""
StopWhen = Callable[[str], object]
"""Takes the answer so far. A true result ends it."""
Work = Callable[[], object]


class CacheKey(NamedTuple):
    """All that has to be equal, beside the tokens, for cells to be shared."""

    salt: str | int
    """The id of a task that opts out of the cache, and so shares only among its own choices."""
    adapter: str | None = None
    owner: str = ""


class Prefix(NamedTuple):
    cache_key: CacheKey
    tokens: list[int]


class Callbacks(NamedTuple):
    """A caller's own functions. They cannot travel, so they go beside an in-process request."""

    logits_processor: LogitsProcessor | None = None
    stop_when: StopWhen | None = None


class Pixels(NamedTuple):
    width: int
    height: int
    rgb: bytes


class Image(NamedTuple):
    """It keeps its file and decodes that when asked, because the pixels may be a thousand times as large."""

    digest: bytes
    read: Callable[[], Pixels]


class Slice(NamedTuple):
    """A part of an image that is encoded as one. Its rows are the prompt's negative keys from `start` to `end`."""

    start: int
    end: int
    image: Image
    number: int
    whole: bool = False
    """Its rows see each other, so no step may end among them."""


class Window(NamedTuple):
    """What is left of a conversation's prompt once old turns have been dropped."""

    prompt: list[int]
    slices: tuple[Slice, ...]
    dropped_messages: int


class Overflow(NamedTuple):
    """Lets an answer go on when its choice has come to span `length` tokens."""

    length: int
    shorten: Callable[[int], Window]
    """Takes the tokens written so far, and leaves room for them and more if it can. Any thread can do it."""


class Writer(Protocol):
    """Turns one choice's logits into tokens and text. It outlives pauses. `row` is a batch position."""

    finish_reason: FinishReason | None
    stop_string: str | None
    constraint_failed: bool
    reasoning_tokens: int

    @property
    def check(self) -> Work | None:
        """What a complete answer still needs before `end("stop")`. Any thread can do it."""

    def score(self, row: int) -> None:
        """Records the log probability of the next unscored prompt token."""

    def sample(self, row: int) -> list[int]:
        """Returns the next token, and after it any that a grammar forces. May set `finish_reason` or `check`."""

    def deferral(self, slow_seconds: float) -> Work | None:
        """The part of the next `sample` that needs no logits, if it may take this long. Any thread can do it."""

    def pause(self) -> None:
        """Lets go of what is large and can be made again."""

    def end(self, reason: FinishReason) -> None:
        """Sets `finish_reason` and releases held-back text. Raises if the answer could not be checked."""

    def drain(self) -> Delta | None:
        """Returns what was written since the last call."""


class Prerequisites(Protocol):
    """What a task's writers need and is slow to make. It is at hand for as long as anyone holds it."""

    def find(self) -> object | None: ...

    def make(self) -> object:
        """Any thread can do it."""


class Task(Struct, frozen=True, kw_only=True):
    """Valid by the time it exists: `prompt` is not empty, and with `max_tokens` it fits or has an `overflow`."""

    id: int
    request_id: str
    prompt: list[int]
    arrival: float
    first_index: int = 0
    n: int = 1
    max_tokens: int = 0
    max_generation_time: float | None = None
    priority: int = 0
    tenant: str = ""
    deadline: float | None = None
    slot: int | None = None
    cache_prompt: bool = True
    cache_salt: str = ""
    owner: str = ""
    """The tenant that the caller's key belongs to, if there is one. Unlike `tenant`, nobody can choose it."""
    adapter: str | None = None
    slices: tuple[Slice, ...] = ()
    dropped_messages: int = 0
    boundaries: tuple[int, ...] = ()
    """Where the prompt's messages end: a later prompt is likely to part from this one there."""
    progress: bool = False
    scores_prompt: bool = False
    normalize: bool = False
    dimensions: int | None = None
    new_writer: Callable[[int], Writer] | None = None
    """Takes the choice's number within this task. A task that pools, pins or works ahead has none."""
    prerequisites: Prerequisites | None = None
    choice_bytes: int = 0
    """The memory that a choice holds from its first token to its end, even while it is paused."""
    overflow: Overflow | None = None
    conversation: Chat | None = None
    """The request, if its next turn can be foreseen from the answer."""
    ahead: bool = False
    """It is the engine's own work, below every priority. What it leaves in the cache has `priority` all the same."""
    pin: bool = False

    @property
    def cache_key(self) -> CacheKey:
        return CacheKey(self.cache_salt if self.cache_prompt else self.id, self.adapter, self.owner)
