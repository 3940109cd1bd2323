"""Checks that host memory is there before it is taken. Past a container's limit, the process would be killed."""

from callboard.protocols.errors import ModelError

from ..machine import obtainable_memory
from .files import GgufFiles

# What has to be left for the first requests.
_HEADROOM_BYTES = 16 * 2**20
# Beside its weights a model takes a little, and its vocabulary is held by llama.cpp, by us and by llguidance.
_BYTES_PER_MODEL = 16 * 2**20
_BYTES_PER_TOKEN = 768


def require_memory(size: int, what: str, advice: str = "") -> None:
    needed, there = size + _HEADROOM_BYTES, obtainable_memory()
    if needed > there:
        raise ModelError(
            f"{what} needs {needed / 2**20:,.0f} MiB of memory, and only {there / 2**20:,.0f} MiB is available. "
            f"Free some memory or raise the limit{advice and f', or {advice}'}."
        )


def model_overhead(weights: GgufFiles) -> int:
    """The bytes that loading this model takes, apart from its weights and its context."""
    return _BYTES_PER_MODEL + _BYTES_PER_TOKEN * weights.outline.vocab_size
