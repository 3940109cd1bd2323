"""What a simulated caller asks for, and the text that it must get."""

from dataclasses import dataclass

from callboard.protocols.events import Delta, Logprob
from callboard.protocols.sizes import logprob_bytes

from .library import POISON, digest_of

_ALTERNATIVE = Logprob(token=0, text="", bytes=[], logprob=0.0)
_LOGPROB = Logprob(token=0, text="", bytes=[], logprob=0.0, top=[_ALTERNATIVE] * 400)
LOGPROB_BYTES = logprob_bytes(len(_LOGPROB.top))


@dataclass(slots=True, eq=False)
class Request:
    prompt: list
    max_tokens: int = 4
    at: float = 0.0
    n: int = 1
    priority: int = 0
    tenant: str = ""
    timeout: float | None = None
    slot: int | None = None
    cache_prompt: bool = True
    cache_salt: str = ""
    boundaries: tuple = ()
    progress: bool = False
    scores_prompt: bool = False
    max_generation_time: float | None = None
    quotes: float = 0.0
    """The share of its tokens that continue a copy of the prompt, and so can be guessed."""
    alphabet: int = POISON
    """How many different tokens it writes otherwise."""
    forces: int = 0
    """The longest run of tokens that its grammar forces."""
    stops: float = 0.0
    """The chance that a token ends the text."""
    breaks: tuple | None = None
    """The writer's method that raises, and after how many calls."""
    updates: tuple = ()
    """Seconds after its arrival, each with a priority and whether it is paused, or None for no change."""
    first_token_timeout: float | None = None
    cancel_after: float | None = None
    cancel_at: tuple | None = None
    """A point in a step ("planned", "decoding" or "decoded"), and how many of its own steps come first."""
    reader_away: float = 0.0
    """For how long its reader, already nearly far behind, reads nothing."""
    shares_reader: bool = False
    """It comes over the connection of the request before it."""
    joins_batch: bool = False
    """It is one more prompt of the request before it, whose `at`, `n`, priority, tenant and timeout it has."""
    preparation: tuple = ()
    """The seconds that each step of its preparation takes."""
    weight: int = 0
    """The bytes that each of those steps adds."""
    invalid: bool = False
    logprobs: bool = False
    """Whether its tokens come with heavy logprobs."""
    deferral_seconds: float = 0.0
    """What it takes to make its writer, each mask, and the check of a text that stops."""


class Writer:
    """Spells out all the logits that it reads, so that equal text means equal memory."""

    reasoning_tokens = 0

    def __init__(self, request, name, number, logits, breaks=None):
        self._request, self._name, self._number, self._logits = request, name, number, logits
        self._breaks_in, self._calls_left = breaks or (None, 0)
        self._written = 0
        self._pieces, self._tokens = [], []
        self.finish_reason = self.stop_string = self.check = None
        self.constraint_failed = False
        self._call("new")

    def score(self, row):
        self._call("score")
        self._pieces.append(f"{self._logits(row):x} ")

    def sample(self, row):
        self._call("sample")
        logits = self._logits(row)
        self._pieces.append(f"{logits:x} ")
        forces = self._request.forces
        produced = []
        for _ in range(1 + (logits // 3 % (forces + 1) if forces and logits % 3 == 0 else 0)):
            if not (self.finish_reason or self.check):
                produced.append(self._write(logits))
        return produced

    def deferral(self, slow_seconds):
        return self._request.deferral_seconds > slow_seconds and (lambda: None)

    def pause(self):
        pass

    def end(self, reason):
        if reason != "length":
            self._call("end")
        self.finish_reason = reason

    def drain(self):
        self._call("drain")
        # The last piece is held back, as the start of a stop string would be.
        ready = len(self._pieces) if self.finish_reason else max(0, len(self._pieces) - 1)
        if not (ready or self._tokens):
            return None
        delta = Delta(
            id=self._name,
            index=self._number,
            text="".join(self._pieces[:ready]),
            tokens=self._tokens,
            logprobs=[_LOGPROB] * len(self._tokens) if self._request.logprobs else [],
        )
        self._pieces, self._tokens = self._pieces[ready:], []
        return delta

    def _write(self, logits):
        request = self._request
        draw = hash((logits, self._number, self._written))
        quoted = request.prompt[self._written % len(request.prompt)]
        token = quoted if draw % 101 < 101 * request.quotes else draw // 101 % request.alphabet
        self._tokens.append(token)
        self._written += 1
        stops = draw % 997 < 997 * request.stops
        if stops and request.deferral_seconds:
            self.check = lambda: None
        elif stops:
            self.finish_reason = "stop"
        elif self._written >= request.max_tokens:
            self.finish_reason = "length"
        return token

    def _call(self, method):
        if method == self._breaks_in:
            self._calls_left -= 1
            if self._calls_left < 0:
                raise ValueError(f"the writer broke in {method}")


def cold_run(request, number=0):
    """The text, tokens and finish reason of one choice, with no scheduler and no memory."""
    writer = Writer(request, "", number, lambda digest: digest)
    digest = digest_of(request.prompt[:1] if request.scores_prompt else request.prompt)
    for token in request.prompt[1:] if request.scores_prompt else ():
        writer.score(digest)
        digest = digest_of([token], digest)
    while request.max_tokens and not (writer.finish_reason or writer.check):
        digest = digest_of(writer.sample(digest), digest)
    writer.finish_reason = "stop" if writer.check else writer.finish_reason or "length"
    delta = writer.drain() or Delta(id="", index=number)
    return delta.text, delta.tokens, writer.finish_reason
