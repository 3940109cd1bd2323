"""Asks the installed library what it was built with. A child process does that, in case the library cannot run here."""

import re

import msgspec

from .child import call_in_child

_SECONDS = 120


class Library(msgspec.Struct, frozen=True):
    version: str
    backends: list[str]
    features: list[str]
    """The instruction sets and options of its CPU backend, by llama.cpp's names."""
    gpus: list[tuple[str, int, int]]
    """Each one's name, free bytes and total bytes."""


def inspect_library() -> Library:
    """Raises `ModelError` if the library is missing, has another version or dies."""
    return msgspec.convert(call_in_child("inspection:describe", None, lambda line: None, _SECONDS), Library)


def describe(_: None) -> object:
    """The child's part."""
    from . import binding, devices
    from .library import llama

    backends = devices.backends()
    # The text reads "CUDA : ARCHS = 890 | CPU : SSE3 = 1 | AVX = 1 | ".
    of_cpu = llama.llama_print_system_info().decode().partition("CPU : ")[2].partition(" : ")[0]
    gpus = [(gpu.name, gpu.free, gpu.total) for gpu in devices.gpus()]
    return msgspec.to_builtins(Library(binding.VERSION, backends, re.findall(r"(\w+) = 1 ", of_cpu), gpus))
